"""The vendor's operator library, which `runtime="static"` imitates."""
