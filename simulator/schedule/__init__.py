"""Gives stages to cores as tasks: the one place where times add up."""
