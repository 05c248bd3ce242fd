"""Ops that stand for several others."""
