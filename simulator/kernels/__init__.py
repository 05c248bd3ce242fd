"""Whole kernels: many ops in loops, recorded as they are called and run as tasks."""
