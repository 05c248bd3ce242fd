"""The tiles and core counts that the library takes, where profiles show its rule."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Shape, ceil_div, pad_rank
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.stack import Tiling

# These give every block its share of the work, though fewer would fetch their code sooner.
_SPREAD_EVENLY = ("elementwise", "layout")


def library_tiling(call: Call, device: Device, options: Options) -> Tiling:
    tile = None
    if call.op.family == "normalisation" or call.op.by_rows:
        options = replace(options, buffers=options.buffers or device.library.row_buffers)
        tile = _row_tile(Problem(call, device, replace(options, force=True)))
    elif options.in_a_model and not options.cores:
        options = replace(options, cores=_cores(call, device))
    spreads = options.cache == "in-model" and call.op.family in _SPREAD_EVENLY
    own = replace(options, force=True, cache="in-loop" if spreads else options.cache)
    return Tiling(options, tile, own)


def _cores(call: Call, device: Device) -> int | None:
    """The library launches a block for every so many elements. Further blocks queue up."""
    sizes, library = {x.elements for x in call.tensors} - {1}, device.library
    if not sizes or call.op.family != "elementwise":
        return None
    each = library.flat_core_elements if len(sizes) == 1 else library.broadcast_core_elements
    return min(device.vector_cores, ceil_div(max(sizes), each)) if each else None


def _row_tile(problem: Problem) -> Shape | None:
    """The library's tile, or None if it is the best one or UB cannot hold a row."""
    pipeline, elements = problem.plan().pipeline, problem.device.library.row_tile_elements
    if (
        pipeline is None
        or not elements
        or any(a != len(pipeline.space) - 1 for a in pipeline.reduced)
    ):
        return None
    *outer, columns = pipeline.space
    rows = min(max(1, elements // columns), ceil_div(prod(outer), problem.plan().cores))
    tile = pad_rank((rows, columns), len(pipeline.space))[-len(pipeline.space) :]
    return tile if problem.is_clean(tile) else None
