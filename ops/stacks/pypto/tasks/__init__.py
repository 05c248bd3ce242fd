"""Makes tasks of a block's stages, as PyPTO 9.2 does. docs/runtime.md has the rules."""
