"""From a graph to a tile program."""
