"""Ops on the cube cores."""
