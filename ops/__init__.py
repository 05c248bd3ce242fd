"""What each op is: its shapes, rules and graph, and its lowering to a tile program."""
