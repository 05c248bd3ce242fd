"""The fused operators that a server launches for a model's layers."""
