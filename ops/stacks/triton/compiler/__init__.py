"""What ascendnpu-ir 1.2.0 makes of that code: instructions, and buffers with addresses."""
