"""Attention to the keys that each query has picked, and to a sliding window, in one softmax.

As in the library, a tile is one query, and its keys are never shared out among cores. The vector
cores gather them, once for all of the query's heads. A cube tile's m is the heads of one block,
its n the keys of one step, and its k the depth of one multiply.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import parse_real
from ascendsim.ops.catalogue.cube.attention_operands import CACHE_CODES, KEY, ROW
from ascendsim.ops.catalogue.cube.attention_quantised import (
    lacked_dtypes,
    scales_in_ub,
    through_peers,
    widen,
)
from ascendsim.ops.catalogue.cube.attention_steps import Blocks, Flash, Walk
from ascendsim.ops.catalogue.serving.reach import evened
from ascendsim.ops.catalogue.serving.sparse_operands import QUERY, Keys, Sparse, rows_of
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, Page, declare, everywhere
from ascendsim.ops.ir.options import CubeTile, parse_count, parse_flag
from ascendsim.ops.ir.program import Operand, Region, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec, round_up, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import Stretch

# For each key the scalar unit reads its index, reads the table of pages, and issues a copy.
_ADDRESSING = "scalar*3"


def _steps(keys: Keys, step: int, query: Any) -> Any:
    return np.maximum(1, -(-keys.length(query) // step))


@dataclass(frozen=True)
class _Supply:
    """Brings one step of `keys` into L1."""

    t: TileBuilder
    sparse: Sparse
    blocks: Blocks
    keys: Keys

    def _shape(self, keys: int) -> Shape:
        return 1, 1, 1, keys, self.sparse.depth

    def _kept(self, own: int) -> Operand:
        """Where a vector core leaves all that it brings, for the later blocks of heads."""
        t, dtype, name = self.t, self.blocks.dtype, f"kept {self.keys.name} {self.t.peer}"
        whole = self._shape(round_up(self.keys.most, self.blocks.keys))
        return t.ledger(name, dtype, self._shape(own), whole)

    def _bring(self, own: int) -> Operand:
        t, keys, queries, name = self.t, self.keys, self.sparse.queries, self.keys.name
        if keys.indices:
            picks = t.load("picks", keys.picks(own), "UB", (1, 1, 1, own, 1))
            work = t.each(_ADDRESSING, picks.shape, DType.INT32)
            places = t.vector("places", keys.places, (picks,), picks.spec, work)
            held = t.buffer(name, "UB", keys.cache.dtype, self._shape(own))
            t.emit(f"gather {name}", "MTE2", (keys.gathered(own, queries), places), held)
        else:
            held = t.load(name, keys.in_turn(own, queries), "UB", self._shape(own))
        if keys.is_quantised:
            scales = scales_in_ub(t, "scale", self.sparse.scales)
            held = widen(t, "K", held, scales, self.blocks.dtype)
        if self.sparse.heads > self.blocks.rows:
            t.emit(f"keep {name}", "MTE3", (held,), self._kept(own))
        return held

    def fetch(self, is_first_block: bool) -> list[Operand]:
        t, keys, step, queries = self.t, self.keys, self.blocks.keys, self.sparse.queries
        if not self.sparse.passes_ub:
            return [t.load("K", keys.in_turn(step, queries), "L1", self._shape(step))]
        if keys.passes_ub and is_first_block:
            return through_peers(t, "K", step, self._bring)
        pieces = []  # In the buffers that the vector cores fill.
        for own in t.peers(KEY, step, t.share_of(step)):
            source = self._kept(own) if keys.passes_ub else keys.in_turn(own, queries)
            shape = self._shape(own)
            pieces.append(t.buffer(f"K {t.peer}", "L1", self.blocks.dtype, shape, shape))
            t.emit("K to L1", "MTE2", (source,), pieces[-1])
        return pieces

    def marks(self, rows: int) -> Operand:
        step = self.blocks.keys
        return self.t.load("all picks", self.keys.picks(step), "UB", (1, 1, 1, step, 1))


def _tile(t: TileBuilder, job: Job, sparse: Sparse, blocks: Blocks, counts: list[int]) -> None:
    def targets(rows: int) -> tuple[Region, None]:
        return rows_of(job.node.outputs[0], rows), None

    def block(rows: int, is_first: bool) -> None:
        flash = Flash(t, blocks, rows)
        flash.begin(partial(rows_of, sparse.q), sparse.sinks_of if sparse.sinks else None)
        for keys, count in zip(sparse.keys, counts, strict=True):
            supply, steps_at = _Supply(t, sparse, blocks, keys), partial(_steps, keys, blocks.keys)
            flash.walk(Walk(
                count, lambda at, steps_at=steps_at: int(steps_at(at[QUERY])), keys.sees,  # type: ignore[misc]
                partial(supply.fetch, is_first), marks=supply.marks if keys.indices else None,
            ))  # fmt: skip
        flash.end(targets)

    block(blocks.rows, is_first=True)
    with t.repeated(ROW, blocks.rows, blocks.rows, 1):
        for rows in t.loop(ROW, sparse.heads - blocks.rows, blocks.rows):
            if rows:
                block(rows, is_first=False)


def _key_unit(device: Device) -> int:
    """The vector cores take equal shares of a step."""
    return device.cube.fractal_rows * device.vector_cores // device.cube_cores


def _write(job: Job) -> Iterator[Stage]:
    sparse, t, unit = Sparse(job.node.call), job.builder(), job.device.cube.fractal_rows
    step = round_up(min(job.tile.n[0], sparse.longest), _key_unit(job.device))
    row_bytes = sparse.q.dtype.bytes_of(round_up(sparse.width, unit))
    blocks = Blocks(
        dtype=sparse.q.dtype, scale=sparse.scale, rows=min(job.tile.m[0], sparse.heads), keys=step,
        depth=sparse.depth, width=sparse.width, depth_in_l0=job.tile.k[0],
        keys_in_l0=even_extent(step, job.device.memory.l0b_bytes // 2 // row_bytes, unit),
        edges=0, head_start=sparse.passes_ub,  # A query's heads all see the same keys.
    )  # fmt: skip
    main, *others = (partial(_steps, keys, step) for keys in sparse.keys)
    whole, is_one_wave = Stretch(0, sparse.queries, 1), sparse.batch * sparse.queries <= job.cores
    tile, classes = (1, 1, sparse.heads, sparse.longest, sparse.depth), []
    for (start, queries, _), count in evened(whole, main, is_one_wave):
        counts = [count, *(int(steps_at(start + queries // 2)) for steps_at in others)]
        body = t.body(_tile, t, job, sparse, blocks, counts)
        classes.append(TileClass((0, start, 0, 0, 0), (sparse.batch, queries, 1, 1, 1), tile, body))
    fed = sparse.passes_ub
    yield t.stage("cube", job.cores, tile, classes, tile_by_tile=True, fed_by_helpers=fed)


def _tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    """The largest that the memories are likely to hold, and then smaller ones."""
    sparse, unit, memory = Sparse(call), device.cube.fractal_rows, device.memory
    for most_rows, most_keys in sorted(
        product((128, 64, 32, 16), (512, 256, 128, 96, 64, 32)),
        key=lambda x: -(min(x[0], sparse.heads) ** 1.5) * min(x[1], sparse.longest),
    ):
        rows = even_extent(sparse.heads, most_rows, unit)
        keys = even_extent(sparse.longest, most_keys, _key_unit(device))
        step_bytes = call.dtype.bytes_of(keys * sparse.depth)
        if (
            4 * rows * (keys + sparse.width) <= memory.l0c_bytes
            and step_bytes <= memory.l1_bytes // 4
        ):
            fits = memory.l0b_bytes // 2 // call.dtype.bytes_of(max(rows, keys))
            yield cube_tile(rows, even_extent(sparse.depth, fits, unit), keys)


def _geometry(call: Call) -> Geometry:
    sparse = Sparse(call)
    shape = with_extent(sparse.q.shape, 3, sparse.width)
    return Geometry((Spec(shape, call.dtype),), shape)


def _sizes(call: Call) -> Shape:
    sparse = Sparse(call)
    return sparse.heads, sparse.depth, sparse.longest


def _has_quantised_cache(call: Call) -> bool:
    """The window may be left unquantised."""
    q, first, *others = (x.dtype for x in call.uniform if isinstance(x, Spec))
    return first in CACHE_CODES and set(others) <= {q, first}


_OPTIONAL = "k", "indices", "recent", "k_scale", "sinks"
declare(Op(
    name="sparse_attention", family="attention", operands=("q", *_OPTIONAL), optional=_OPTIONAL,
    uniform=("q", "k", "recent"), mixes=_has_quantised_cache, kinds="f", geometry=_geometry,
    unit="cube", cube_tiled=True, algorithm=Algorithm(_write, _sizes, _tiles),
    page=Page(dtypes=everywhere("fp16 bf16 fp32"), rank=(1, 4), any_size=True),
    objections=lacked_dtypes,
    keywords={
        "value_size": Keyword(None, parse_count),
        "scale": Keyword(None, parse_real),
        "causal": Keyword(False, parse_flag),
        "window": Keyword(None, parse_count),
        "ratio": Keyword(None, parse_count),
        "context": Keyword(None, parse_count),
    },
))  # fmt: skip
