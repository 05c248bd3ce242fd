"""PyPTO's compiler and runtime."""
