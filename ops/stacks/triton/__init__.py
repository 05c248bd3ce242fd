"""Triton-Ascend: a kernel is a grid of programs, each of which works on whole blocks."""
