"""Tensors, ops, graphs and tile programs: the terms that everything else is written in."""
