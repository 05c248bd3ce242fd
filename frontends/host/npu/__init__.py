"""What a script expects of a machine with an NPU: torch_npu and torch.npu, on the CPU."""
