"""Vector tiles worth trying: each fills whole waves of cores with long bursts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from ascendsim.ops.ir.tensors import Shape, View, ceil_div, clip, round_up
from ascendsim.ops.lowering.vector import Pipeline

SMALLEST_USEFUL_TILE_BYTES = 256
_WORTH_A_CORE_BYTES = 16 * 1024


def _views(pipeline: Pipeline) -> list[View]:
    return [v.view for v in pipeline.fused.values if v.view] + [v for _, v in pipeline.fused.stores]


def runs_along_rows(pipeline: Pipeline) -> bool:
    return all(view.strides[-1] < 2 for view in _views(pipeline))


def element_bytes(pipeline: Pipeline) -> int:
    """The size of the narrowest type that moves along the last axis."""
    views = _views(pipeline)
    along = [view for view in views if view.shape[-1] == pipeline.space[-1]] or views
    return min(view.dtype.size_bytes for view in along)


def cut_into(pipeline: Pipeline, tiles: int, columns: int | None = None) -> Shape:
    """The most even tile that gives at most `tiles`. Reduced and inner axes are cut last."""
    space, last = pipeline.space, len(pipeline.space) - 1
    tile = list(space)
    if columns is not None:
        tile[last] = min(columns, space[last])
        tiles = max(1, tiles // ceil_div(space[last], columns))
    for axis in sorted(range(last), key=lambda axis: axis in pipeline.reduced):
        tile[axis] = ceil_div(space[axis], min(tiles, space[axis]))
        tiles = max(1, tiles // space[axis])
    size, device = element_bytes(pipeline), pipeline.device
    extent = ceil_div(tile[last], tiles)
    whole_lines = extent < space[last] and extent * size > device.transfer.line_bytes
    unit_bytes = device.transfer.line_bytes if whole_lines else device.memory.block_bytes
    tile[last] = round_up(extent, max(1, unit_bytes // size))
    return tuple(tile)


def column_choices(pipeline: Pipeline) -> list[int | None]:
    """Narrow tiles pay only if an outer axis is reduced, or the tensors disagree on the order."""
    last = len(pipeline.space) - 1
    line = max(1, pipeline.device.transfer.line_bytes // element_bytes(pipeline))
    if all(axis == last for axis in pipeline.reduced) and runs_along_rows(pipeline):
        # With few rows to a core, pieces of rows share out more evenly than whole ones.
        few = (
            pipeline.space[-1] > 4 * line
            and prod(pipeline.space[:-1]) < 8 * pipeline.device.vector_cores
        )
        return [
            None,
            *(round_up(ceil_div(pipeline.space[-1], n), line) for n in (3, 6) if few and last),
        ]
    widths = (4 * line, line, line // 2, line // 4)
    return [None, *(width for width in widths if 0 < width < pipeline.space[-1])]


def _tile_counts(fewest: int, cores: int) -> Iterator[int]:
    shares = (0, 1 / 24, 1 / 12, 1 / 6, 1 / 3, 1 / 2, 3 / 4)
    yield from sorted({n for share in shares if (n := max(1, round(cores * share))) >= fewest})
    waves = ceil_div(fewest, cores)
    while True:
        yield waves * cores
        waves += 1 + waves // 8


def vector_candidates(
    pipeline: Pipeline, cores: int, buffers: int | None, legal: Callable[[Shape], bool]
) -> list[Shape]:
    """From the largest tile that fits down to small ones; empty if no tile is legal."""
    total_bytes = prod(pipeline.space) * element_bytes(pipeline)
    found: dict[Shape, None] = {}
    for columns in column_choices(pipeline):
        taken = doubled = 0
        for tiles in _tile_counts(ceil_div(total_bytes, pipeline.capacity_bytes), cores):
            if tiles > 2 * prod(pipeline.space) + cores or (
                doubled and tiles > (8 if columns is None else 2) * doubled
            ):
                break
            if taken and total_bytes < tiles * SMALLEST_USEFUL_TILE_BYTES:
                break
            if tiles > cores and doubled and tiles < 1.9 * taken:
                continue
            tile = cut_into(pipeline, tiles, columns)
            fit = pipeline.fit(tile, buffers)
            if fit.ub_bytes > pipeline.capacity_bytes:
                continue
            roomy = fit.slots == (buffers or 2)
            if (roomy or not taken or tiles <= cores) and legal(tile):
                found[tile], taken = None, tiles
                doubled = doubled or (max(tiles, cores) if roomy else 0)
    return list(found)


def default_tile(pipeline: Pipeline, cores: int, buffers: int | None) -> Shape:
    """A fair tile, chosen without simulating: the largest that is roomy and keeps cores busy."""
    columns = column_choices(pipeline)[-3:][0]
    total_bytes = prod(pipeline.space) * element_bytes(pipeline)
    useful = min(cores, ceil_div(total_bytes, _WORTH_A_CORE_BYTES))
    for tiles in _tile_counts(max(useful, ceil_div(total_bytes, pipeline.capacity_bytes)), cores):
        tile = cut_into(pipeline, tiles, columns)
        fits = pipeline.layout(tile, buffers or 2).ub_bytes <= pipeline.capacity_bytes
        if fits or tiles > 2 * prod(pipeline.space):
            break
    return tile


def halved(pipeline: Pipeline, tile: Shape) -> Shape | None:
    """`tile` with its outermost axis halved, reduced axes last; None if it is one element."""
    tile = clip(tile, pipeline.space)
    for axis in sorted(range(len(tile)), key=lambda axis: axis in pipeline.reduced):
        if tile[axis] > 1:
            return (*tile[:axis], ceil_div(tile[axis], 2), *tile[axis + 1 :])
    return None
