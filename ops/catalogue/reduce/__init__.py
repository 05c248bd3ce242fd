"""Ops whose elements meet along an axis."""
