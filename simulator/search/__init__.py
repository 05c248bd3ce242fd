"""Finds good tiles."""
