"""Ops between dies."""
