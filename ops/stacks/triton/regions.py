"""The part of global memory that one transfer of a Triton kernel moves, as the pipes cost it."""

from __future__ import annotations

from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import Region
from ascendsim.ops.ir.tensors import Shape, View, dense_strides, with_extent
from ascendsim.ops.stacks.triton.compiler.machine import Step
from ascendsim.ops.stacks.triton.compiler.transfers import last_axis
from ascendsim.ops.stacks.triton.launch import Footprint, Moved


def footprint_view(found: Footprint, storage: int, grid: Shape) -> View:
    """All that the launch moves, with an axis for each of the grid's that it follows."""
    size_bytes = min(found.moved_bytes, found.end_byte - found.first_byte)
    counts = tuple(n if axis in found.axes else 1 for axis, n in enumerate(grid))
    counts = counts if prod(counts) <= size_bytes else (1,) * len(grid)
    shape = (*counts, max(1, round(size_bytes / prod(counts))))
    return View(shape, DType.UINT8, "ND", storage, dense_strides(shape))


def region_of(step: Step, moved: Moved, pattern: str, footprint: View) -> tuple[Region, int]:
    """With the number of such transfers that the step takes."""
    assert step.access is not None
    access, extents, transfers = step.access.detail, moved.extents or (1,), 1
    size_bytes = access.dtype.size_bytes
    strides = tuple(abs(x) // size_bytes for x in moved.strides_bytes) or (1,)
    held = step.buffers[-1 if step.write else 0].elements if step.buffers else 0
    if held == 2 * prod(access.shape):  # It wants every other element, and moves both of each pair.
        axis = last_axis(access)
        extents = with_extent(extents, axis, 2 * extents[axis])
        strides = with_extent(strides, axis, 1)
    elif pattern == "rows":
        inner = max(axis for axis, n in enumerate(access.scattered.shape) if n > 1) + 1
        transfers, extents, strides = prod(extents[:inner]), extents[inner:], strides[inner:]
    elif pattern == "strided" and strides[last_axis(access)] != 1:
        extents, strides = (prod(extents),), (max(2, strides[last_axis(access)]),)
    strides = tuple(0 if n == 1 else x for x, n in zip(strides, extents, strict=True))
    offset = moved.alignment_bytes // size_bytes
    view = View(extents, access.dtype, "ND", moved.storage, strides, offset)
    return Region(view, extents, footprint=footprint), transfers
