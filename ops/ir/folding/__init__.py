"""Runs one iteration of a loop for all that are like it."""
