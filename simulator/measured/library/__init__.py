"""The table from the vendor library's op types to calls, one file a family."""
