"""A Triton kernel after its front end: typed statements on scalars and blocks."""
