"""PyPTO's rules, as small named items apart from execution."""
