"""Executes programs, for their values."""
