"""Ops that move, index and lay out data."""
