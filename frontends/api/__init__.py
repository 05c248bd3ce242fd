"""The verbs, and the one path that takes a subject to its report."""
