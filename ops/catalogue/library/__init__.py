"""Kernels of the vendor's library that profiles and torch modules call. None is listed."""
