"""What compiling a subject's kernels costs."""

from __future__ import annotations

from collections.abc import Iterable

from ascendsim.configs.model import Device
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.stack import CompileCost, stack_of


def compile_cost_of(kernels: Iterable[Kernel], device: Device) -> CompileCost | None:
    """Of those that the user wrote, one after another. Launches of one function that cost the same
    are taken to share a compile, as those do that differ only in a dynamic size."""
    written = (x for x in kernels if not x.is_an_op)
    each = dict.fromkeys((x.name, stack_of(x.options).compile_cost(x, device)) for x in written)
    if not (costs := [cost for _, cost in each if cost]):
        return None
    return CompileCost(sum(x.seconds for x in costs), max(x.memory_bytes for x in costs))
