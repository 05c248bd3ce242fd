"""Measured kernels: reading them, replaying them and fitting a device to them."""
