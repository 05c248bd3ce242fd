"""Runs the code of a Triton kernel with NumPy, many programs of its grid at a time."""
