"""The ways in which the library's kernels share out their work. Each gives a tile, or None where
it does not apply."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ascendsim.ops.ir.algorithm import even_extent
from ascendsim.ops.ir.cube import ACCUMULATOR_BYTES, fractal
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.tensors import Shape, ceil_div, clip, pad_rank, round_up
from ascendsim.ops.lowering.candidates import cut_into, default_tile, element_bytes, runs_along_rows
from ascendsim.ops.lowering.cube_candidates import with_depth
from ascendsim.ops.lowering.vector import Pipeline
from ascendsim.ops.stacks.algorithm_space import AlgorithmSpace
from ascendsim.ops.stacks.library.table import Block, Cut, rows_and_columns
from ascendsim.ops.stacks.problem import Problem

_KEPT_BYTES = 1024  # Of UB, by the kernels that count their rows.
_OVERLAPPING_STEPS, _LEAST_STEP_BYTES = 4, 8192


def cores_for(units: int, cores: int) -> int:
    """The library's common rule. Each core takes a whole share, so 64 rows use 32 of 48 cores."""
    return ceil_div(units, ceil_div(units, cores))


def launched_cores(cut: Cut, problem: Problem) -> int | None:
    if cut.by in ("rows", "library rows") and (sizes := rows_and_columns(problem)):
        is_cut = problem.plan().pipeline.reduced or sizes[0] > 1  # type: ignore[union-attr]
        return cores_for(sizes[0], problem.device.vector_cores) if is_cut else None
    device, elements = problem.device, {x.elements for x in problem.call.tensors} - {1}
    if cut.by == "bytes" and elements and (pipeline := problem.plan().pipeline):
        each = cut.core_bytes // element_bytes(pipeline)
    elif cut.by == "blocks of elements" and elements and problem.options.in_a_model:
        library = device.library
        each = library.flat_core_elements if len(elements) == 1 else library.broadcast_core_elements
    else:
        return None
    return min(device.vector_cores, ceil_div(max(elements), each)) if each else None


def _least_steps(share_bytes: float) -> int:
    """On the chip a core computes while others still wait for their first load. Here all loads end
    together, so a share that fits UB at once is timed in a few steps."""
    return max(1, min(_OVERLAPPING_STEPS, int(share_bytes // _LEAST_STEP_BYTES)))


def _shaped(pipeline: Pipeline, rows: int, columns: int) -> Shape:
    """So many rows and columns, on the pipeline's axes."""
    first, tile = len(pipeline.space) - max(1, len(pipeline.reduced)), []
    for axes, left in ((pipeline.space[first:], columns), (pipeline.space[:first], rows)):
        for extent in reversed(axes):
            tile.append(min(extent, max(1, left)))
            left //= extent
    return tuple(reversed(tile))


def _by_rows(cut: Cut, problem: Problem) -> Tile | None:
    if not (sizes := rows_and_columns(problem)) or not (pipeline := problem.plan().pipeline):
        return None
    (rows, columns), memory = sizes, problem.device.memory
    unit = max(1, memory.block_bytes // element_bytes(pipeline))
    share = ceil_div(rows, problem.plan().cores)
    width = even_extent(columns, cut.most_columns or columns + unit, unit)
    each_bytes = width * (cut.element_bytes or element_bytes(pipeline)) + cut.row_bytes
    height = min(
        share, cut.most_rows or share, max(1, (memory.ub_bytes - _KEPT_BYTES) // each_bytes)
    )
    if cut.buffers == 2:
        height = min(
            height, ceil_div(share, _least_steps(share * columns * element_bytes(pipeline)))
        )
    if width < columns:
        height = min(share, cut.rows_a_pass or 1)
        width = round_up(ceil_div(width, height), unit)
    if rows == 1 and not pipeline.reduced:
        return default_tile(pipeline, problem.plan().cores, cut.buffers)
    # Our buffers are not quite the library's, so a step may have to be a little smaller.
    while True:
        tile = _shaped(pipeline, even_extent(share, height, 1), width)
        if pipeline.layout(tile, cut.buffers or 2).ub_bytes <= pipeline.capacity_bytes:
            return tile
        # Packed tightly, single buffers would wait for one another, which costs more than a cut.
        may_be_packed = width >= columns and cut.buffers != 1
        if height > 1 and width >= columns:
            height = height * 3 // 4
        elif may_be_packed and pipeline.fit(tile, cut.buffers).ub_bytes <= pipeline.capacity_bytes:
            return tile
        elif width > unit:
            width = even_extent(columns, width * 3 // 4, unit)
        else:
            return None


def _by_library_rows(cut: Cut, problem: Problem) -> Tile | None:
    """With the device's figures, for kernels whose source is closed."""
    pipeline, elements = problem.plan().pipeline, problem.device.library.row_tile_elements
    if not pipeline or not elements or not (sizes := rows_and_columns(problem)):
        return None
    rows = min(max(1, elements // sizes[1]), ceil_div(sizes[0], problem.plan().cores))
    tile = _shaped(pipeline, rows, sizes[1])
    return tile if problem.is_clean(tile) else None


def _in_steps(cut: Cut, problem: Problem) -> Tile | None:
    if not (pipeline := problem.plan().pipeline):
        return None
    *outer, columns = pipeline.space
    return (
        (*clip(pad_rank(cut.step, len(outer))[-len(outer) :], tuple(outer)), columns)
        if outer
        else None
    )


def _filling_ub(cut: Cut, problem: Problem) -> Tile | None:
    """Each core takes an equal share, in steps of what UB holds twice."""
    pipeline, cores = problem.plan().pipeline, problem.plan().cores
    if not pipeline or pipeline.reduced or not runs_along_rows(pipeline):
        return None
    total_bytes = prod(pipeline.space) * element_bytes(pipeline)
    waves = max(
        ceil_div(total_bytes, cores * pipeline.capacity_bytes // 4),
        _least_steps(total_bytes / cores),
    )
    while True:
        tile = cut_into(pipeline, waves * cores)
        if pipeline.layout(tile, 2).ub_bytes <= pipeline.capacity_bytes:
            return tile
        if waves * cores > prod(pipeline.space):
            return None
        waves += 1 + waves // 8


def _evened(block: Block, m: int, n: int, cores: int, unit: int) -> Block:
    """The axis with more blocks is cut further, to give each core one."""
    rows, columns = block
    if ceil_div(m, rows) < ceil_div(n, columns):
        columns = min(columns, max(1, n // max(1, cores // ceil_div(m, rows))))
    else:
        rows = min(rows, max(1, m // max(1, cores // ceil_div(n, columns))))
    return round_up(min(m, rows), unit), round_up(min(n, columns), unit)


def _base_blocks(cut: Cut, problem: Problem) -> Tile | None:
    """Of a few blocks, the one with which the busiest core loads least."""
    if problem.rules.written or not problem.rules.on_cube:
        return None
    product, cores = problem.plan().product, problem.plan().cores
    (_, *batch, m, n), unit = product.space, fractal(product.dtype, problem.device)

    def count(block: Block) -> int:
        return prod(batch) * ceil_div(m, block[0]) * ceil_div(n, block[1])

    blocks = [(round_up(min(m, a), unit), round_up(min(n, b), unit)) for a, b in cut.blocks]
    if cut.small_blocks and (count(blocks[0]) < cores or min(m, n) < max(cut.blocks[0])):
        blocks = [_evened(x, m, n, max(1, cores // prod(batch)), unit) for x in cut.small_blocks]
    best = min(blocks, key=lambda block: sum(block) * ceil_div(count(block), cores))
    if cores < count(best) < cut.filled_waves * cores:
        down = round_up(count(best), cores) // (prod(batch) * ceil_div(n, best[1]))
        best = round_up(ceil_div(m, down), unit), best[1]
    return with_depth(product, *best, problem.device)


def _by_columns(cut: Cut, problem: Problem) -> Tile | None:
    """All the rows, and for each core one share of the columns."""
    if problem.rules.written or not problem.rules.on_cube:
        return None
    product, device = problem.plan().product, problem.device
    (*_, m, n), unit = product.space, fractal(product.dtype, device)
    share = ceil_div(n, problem.plan().cores)
    share = round_up(share, max(unit, next(x for most, x in cut.units if share <= most)))
    rows = round_up(m, unit)
    room = min(device.memory.l0c_bytes // (ACCUMULATOR_BYTES * rows), 3 * cut.units[-1][1] // 2)
    for columns in (even_extent(share, room, unit), cut.units[-1][1]):
        if tile := with_depth(product, rows, min(columns, round_up(n, unit)), device):
            return tile
    return None


def _listed(cut: Cut, problem: Problem) -> Tile | None:
    if not problem.rules.written or not problem.rules.on_cube:
        return None
    within = (
        x
        for x in AlgorithmSpace(problem).likely()
        if x.m[1] <= cut.block[0] and x.n[1] <= cut.block[1]
    )
    return next(filter(problem.is_clean, within), None)


CUTS: dict[str, Callable[[Cut, Problem], Tile | None]] = {
    "rows": _by_rows,
    "library rows": _by_library_rows,
    "blocks of elements": _filling_ub,
    "bytes": _filling_ub,
    "base blocks": _base_blocks,
    "columns": _by_columns,
    "listed": _listed,
    "steps": _in_steps,
}
