"""A step as its class in transformers launches it, traced on the meta device."""
