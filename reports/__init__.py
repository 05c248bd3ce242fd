"""Views of a result: terminal, JSON, CSV, trace and HTML."""
