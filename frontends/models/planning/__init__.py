"""The search for the dies, layout and batch that serve most tokens within a latency."""
