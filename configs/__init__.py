"""Devices and dtypes: the hardware as frozen data."""
