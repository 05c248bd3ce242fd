"""All that patches the Python process, so that a script runs as if it had an NPU."""
