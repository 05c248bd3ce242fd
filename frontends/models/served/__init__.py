"""A step as vllm-ascend launches it, built from a few kinds of block."""
