"""What compiling a trace's kernels costs."""

from __future__ import annotations

from ascendsim.configs.model import Device
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.stack import CompileCost, stack_of


def compile_cost_of(trace: Trace, device: Device) -> CompileCost | None:
    """Of those that the user wrote, one after another."""
    written = (kernel for kernel in trace.kernels if not kernel.is_an_op)
    costs = [cost for x in written if (cost := stack_of(x.options).compile_cost(x, device))]
    if not costs:
        return None
    return CompileCost(sum(x.seconds for x in costs), max(x.memory_bytes for x in costs))
