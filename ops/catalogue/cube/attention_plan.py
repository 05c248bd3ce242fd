"""Shares attention out over the cores, and merges what several have found for one row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.attention_operands import BATCH, KEY, ROW, Heads
from ascendsim.ops.catalogue.cube.attention_quantised import terms_of, widens
from ascendsim.ops.ir.algorithm import Job, cube_tile, even_extent
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, Region, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, clip, round_up, with_extent
from ascendsim.ops.ir.tiling import bands, stretches, tile_classes

_BANDS = 4  # Tiles of unequal length fall into so many classes, each timed at its mean.
_SAMPLES = 64  # On an axis, for that mean.
_LONG_RUN_WAVES, _LONG_RUN_QUERIES = 32, 1 << 15
_STAGED_KEYS, _PIECE_KEYS = 512, 128  # The library's step, and what its cube takes at once.
_STEPS_OF_A_DIAGONAL = 4
_STEPS_OF_A_TILE = 2  # What beginning and ending a tile costs, in steps over keys.
_STEPS_OF_A_MERGE = 3  # What a stage that merges split keys costs, in the same steps.

Box = tuple[Shape, Shape, Shape]  # Of a class: its origin, counts and shape.


class Steps(NamedTuple):
    """How one class of tiles walks along its keys."""

    rows: int  # Of a whole tile.
    keys: int
    keys_in_l0: int
    count: int  # type: ignore[assignment]
    count_at: Callable[[Sequence[int]], int]
    # For so many rows: where the result goes, and if it is partial, the log of its total.
    targets: Callable[[int], tuple[Region, Region | None]]


def parts_of_keys(tiles: int, steps: int, cores: int) -> int:
    """Into how many the keys are split, where there are too few rows to fill the cores."""

    def rough_steps(parts: int) -> int:
        each = ceil_div(steps, parts) + _STEPS_OF_A_TILE
        return ceil_div(tiles * parts, cores) * each + _STEPS_OF_A_MERGE * (parts > 1)

    return min(range(1, min(steps, cores) + 1), key=rough_steps) if tiles < 4 * cores else 1


def key_unit(heads: Heads, device: Device) -> int:
    """A step's keys are a multiple of this. Vector cores that widen them take equal shares."""
    peers = device.vector_cores // device.cube_cores
    return device.cube.fractal_rows * (peers if heads.is_quantised else 1)


def can_stage(heads: Heads, device: Device) -> bool:
    """Whether a step may be longer than L0C holds, since it passes through a workspace anyway."""
    is_one_term = heads.rounds_queries or not heads.is_quantised
    return is_one_term and device.transfer.path("L0C", "UB") is None


def is_staged(heads: Heads, tile: CubeTile, device: Device) -> bool:
    is_tall = min(tile.m[0], heads.rows) > device.cube.fractal_rows
    return can_stage(heads, device) and (is_tall or tile.n[1] > tile.n[0])


def plan(job: Job, heads: Heads) -> tuple[Shape, list[tuple[Box, Steps]], tuple[View, ...]]:
    """The stage's tile, its classes with the whole tiles first, and the partial results if any."""
    unit, memory = job.device.cube.fractal_rows, job.device.memory
    rows = min(job.tile.m[0], heads.rows)
    span = heads.span(rows)
    keys = min(job.tile.n[is_staged(heads, job.tile, job.device)], round_up(span, unit))
    keys = round_up(keys, key_unit(heads, job.device)) if heads.is_quantised else keys
    steps, tiles = ceil_div(span, keys), heads.batch * heads.heads * ceil_div(heads.rows, rows)
    chunk = keys * ceil_div(steps, parts_of_keys(tiles, steps, job.cores))
    parts = ceil_div(span, chunk)
    shape = heads.batch, heads.heads, heads.rows, parts
    partials = tuple(
        job.allocate(Spec((*shape, n), DType.FP32)) for n in (heads.width, 1) if parts > 1
    )

    def targets(own: int) -> tuple[Region, Region | None]:
        if not partials:
            return heads.rows_of(heads.like_queries(job.node.outputs[0]), own), None
        result, logs = (
            Region(x, (1, 1, own, 1, x.shape[-1]), (1, 1, 1, chunk, 1)) for x in partials
        )
        return result, logs

    def counts(batch: Any, row: Any, key: Any) -> Any:
        """Steps past the last key that the tile's last row sees are skipped."""
        seen = heads.seen(batch, np.minimum(row + rows, heads.rows) - 1)
        return -(-np.clip(seen - heads.first_key(batch, row, rows) - key, 1, chunk) // keys)

    in_l0 = heads.k.dtype if terms_of(heads, job.device) else heads.q.dtype
    most_keys = memory.l0b_bytes // 2 // in_l0.bytes_of(round_up(heads.width, unit))
    walk = partial(
        Steps, rows, keys, even_extent(keys, most_keys, unit), targets=targets,
        count_at=lambda at: int(counts(at[BATCH], at[ROW], at[KEY])),
    )  # fmt: skip
    tile = 1, 1, rows, chunk, max(heads.depth, heads.width)
    # Over many waves the cores even out, whatever the order.
    coarse = tiles > _BANDS * job.cores or (heads.is_ragged and heads.causal and heads.rows > rows)
    most = _BANDS // 2 if coarse else _BANDS
    # In a long run, bands of whole waves keep the cores in step, so that one stands for all.
    is_long = tiles >= _LONG_RUN_WAVES * job.cores or heads.queries >= _LONG_RUN_QUERIES
    to_a_wave = job.cores // gcd(job.cores, heads.batch * heads.heads * parts) if is_long else 1
    axes = (
        bands(heads.batch, 1, most if heads.is_ragged else 1), stretches(heads.heads, 1),
        bands(heads.rows, rows, most if heads.causal else 1, to_a_wave),
        stretches(span, chunk),
        stretches(tile[4], tile[4]),
    )  # fmt: skip
    boxes, owed = list[tuple[Box, Steps]](), 0.0  # Means are rounded so that the sum stays right.
    for box in product(*axes):
        origin, number, extents = zip(*box, strict=True)
        places = (
            origin[a]
            + tile[a] * np.linspace(0, number[a] - 1, min(number[a], _SAMPLES)).round().astype(int)
            for a in (BATCH, ROW, KEY)
        )
        mean = float(counts(*np.ix_(*places)).mean())
        count = max(
            1, round(mean + float(np.clip(owed / prod(number), -0.5, 0.5)) * (mean % 1 > 0))
        )
        owed += (mean - count) * prod(number)
        boxes.append(((origin, number, extents), walk(count=count)))
    return tile, boxes, partials


def _merged(results: Array, logs: Array) -> Array:
    axis = 2 * KEY + 1
    weights = np.exp(logs - logs.max(axis, keepdims=True).clip(np.finfo(np.float32).min))
    total = weights.sum(axis, keepdims=True)
    return np.where(total == 0, 0, (results * weights).sum(axis, keepdims=True) / total)


def merge_stage(job: Job, heads: Heads, results: View, logs: View) -> Stage:
    t, space, cores = job.builder(), results.shape, job.device.vector_cores
    room = job.device.memory.ub_usable_bytes // 4 // results.dtype.bytes_of(prod(space[KEY:]))
    rows = max(1, min(room, heads.rows, ceil_div(prod(space[:KEY]), cores)))

    def write(shape: Shape) -> None:
        reads = tuple(
            t.load(name, Region(x, clip(shape, x.shape)), "UB")
            for name, x in (("results", results), ("logs", logs))
        )
        like = Spec(with_extent(shape, KEY, 1), heads.q.dtype)
        work = (
            t.each("max add exp add div", reads[1].shape),
            t.each("mul add", shape),
            t.each("cvt", like.shape),
        )
        t.store(
            "result",
            t.vector("merged", _merged, reads, like, *work),
            heads.rows_of(heads.like_queries(job.node.outputs[0]), shape[ROW]),
        )

    tile = 1, 1, rows, *space[KEY:]
    return t.stage(
        "vector", cores, tile, tile_classes(space, tile, partial(t.body, write)), tile_by_tile=True
    )


def tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    """The largest first. Rows count for more, since each tile of them loads all of K and V."""
    heads, unit, memory = Heads(call), device.cube.fractal_rows, device.memory
    terms = terms_of(heads, device)
    terms, dtype = (terms, heads.k.dtype) if terms else (1, call.dtype)
    for most_rows in (128, 64, 32) if can_stage(heads, device) and heads.rows > unit else ():
        rows = even_extent(heads.rows, most_rows, unit)
        span, most = heads.span(rows), memory.l1_bytes // 6 // dtype.bytes_of(heads.depth)
        piece = even_extent(span, min(_PIECE_KEYS, most), unit)
        # The library cuts a causal block's last step short. Shorter steps stand in for that.
        is_ragged = heads.causal and heads.queries > _PIECE_KEYS
        step = min(
            _STAGED_KEYS, max(_PIECE_KEYS, span // _STEPS_OF_A_DIAGONAL) if is_ragged else span
        )
        pieces = ceil_div(even_extent(span, round_up(step, piece), piece), piece)
        depth = even_extent(
            heads.depth, memory.l0b_bytes // 2 // dtype.bytes_of(max(rows, piece)), unit
        )
        if 4 * rows // 2 * heads.width <= memory.ub_usable_bytes // 3:  # A vector core's results.
            yield CubeTile((rows, rows), (depth, depth), (piece, pieces * piece))
    for most_rows, most_keys in sorted(
        product((128, 64, 32, 16), (1024, 512, 256, 128, 64, 32, 16)),
        key=lambda x: -(min(x[0], heads.rows) ** 1.5) * min(x[1], heads.span(x[0])),
    ):
        rows = even_extent(heads.rows, most_rows, unit)
        keys = even_extent(heads.span(rows), most_keys, key_unit(heads, device))
        fits = memory.l0b_bytes // 2 // dtype.bytes_of(max(rows, keys))
        # A vector core holds half of the keys that it widens, in 8 bits and in 16.
        widened_bytes = 3 * keys // 2 * (heads.depth + heads.width * (not heads.values_are_keys))
        if (
            4 * round_up(terms * min(rows, heads.rows), unit) * (keys + heads.width)
            <= memory.l0c_bytes
            and dtype.bytes_of(keys * heads.depth) <= memory.l1_bytes // 4
            and widened_bytes * widens(heads, device) <= memory.ub_usable_bytes // 2
        ):
            yield cube_tile(rows, even_extent(heads.depth, fits, unit), keys)
