"""What PyPTO refuses or advises against in an op's operands and tile."""
