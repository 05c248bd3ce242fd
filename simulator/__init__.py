"""Runs tile programs: their costs, their timeline and their values. Results are plain data."""
