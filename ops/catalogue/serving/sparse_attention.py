"""Attention to the keys that each query has picked, and to a sliding window, in one softmax.

As in the library, a tile is one query, and its keys are never shared out among cores. A cube tile's
m is the heads of a tile, its n the keys of one multiply, and its k the depth of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import FLOATS, parse_real
from ascendsim.ops.catalogue.cube.attention_operands import CACHE_CODES
from ascendsim.ops.catalogue.cube.attention_quantised import lacked_dtypes
from ascendsim.ops.catalogue.cube.attention_steps import Blocks, Flash, Walk
from ascendsim.ops.catalogue.serving.reach import evened
from ascendsim.ops.catalogue.serving.sparse_operands import Keys, Sparse, rows_of
from ascendsim.ops.catalogue.serving.sparse_steps import Cut, Query
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, Page, declare
from ascendsim.ops.ir.options import CubeTile, parse_count, parse_flag
from ascendsim.ops.ir.program import Operand, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, round_up, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import Stretch, stretches

# The library's step, and the keys that it gathers at a time, in multiplies of the tile's n.
_MULTIPLIES_OF_A_STEP, _GATHERS_OF_A_MULTIPLY = 4, 4
_BLOCK = 128  # The side of the library's multiplies.

Walks = Sequence[tuple[Cut, int]]  # Each with its steps.


def _cut(t: TileBuilder, tile: CubeTile, keys: Keys) -> Cut:
    most = tile.n[0]
    share = t.share_of(min(keys.most, _MULTIPLIES_OF_A_STEP * most))
    in_l1, peers = min(most, share), t.device.vector_cores // t.device.cube_cores
    share = round_up(share, in_l1)
    # Keys that are widened lie in UB twice.
    gathered = min(share, ceil_div(most, _GATHERS_OF_A_MULTIPLY * (1 + keys.is_quantised)))
    return Cut(
        keys=keys, step=peers * share, share=share, gathered=gathered, in_l1=in_l1,
        columns=tile.k[0],
    )  # fmt: skip


def _rows(t: TileBuilder, job: Job, sparse: Sparse) -> int:
    """Of a whole tile. The next must begin at a multiple of a vector core's share."""
    return int(min(round_up(job.tile.m[0], t.share_of(job.tile.m[0])), sparse.heads))


def _is_direct(sparse: Sparse, device: Device) -> bool:
    """Keys that need no gathering, where scores need no workspace, are plain flash attention."""
    return bool(device.transfer.path("L0C", "UB")) and not any(x.passes_ub for x in sparse.keys)


def _by_workspace(t: TileBuilder, job: Job, sparse: Sparse, rows: int, walks: Walks) -> None:
    query = Query(t, sparse, _rows(t, job, sparse), rows)
    query.begin()
    for cut, count in walks:
        query.walk(cut, count)
    query.end(job.node.outputs[0])


def _directly(t: TileBuilder, job: Job, sparse: Sparse, rows: int, walks: Walks) -> None:
    step, unit = walks[0][0].step, job.device.cube.fractal_rows
    most_keys = job.device.memory.l0b_bytes // 2 // sparse.q.dtype.bytes_of(sparse.width)
    blocks = Blocks(
        dtype=sparse.q.dtype, scale=sparse.scale, rows=_rows(t, job, sparse), keys=step,
        depth=sparse.depth, width=sparse.width, depth_in_l0=job.tile.k[0],
        keys_in_l0=even_extent(step, most_keys, unit), edges=0,  # Its heads see the same keys.
    )  # fmt: skip

    def fetch(keys: Keys) -> list[Operand]:
        return [
            t.load("K", keys.in_turn(step, sparse.queries), "L1", (1, 1, 1, step, sparse.depth))
        ]

    flash = Flash(t, blocks, rows)
    flash.begin(partial(rows_of, sparse.q), sparse.sinks_of if sparse.sinks else None)
    for cut, count in walks:
        flash.walk(Walk(count, cut.count_at, cut.keys.sees, partial(fetch, cut.keys)))
    flash.end(lambda own: (rows_of(job.node.outputs[0], own), None))


def _write(job: Job) -> Iterator[Stage]:
    sparse, t = Sparse(job.node.call), job.builder()
    cuts, rows = [_cut(t, job.tile, x) for x in sparse.keys], _rows(t, job, sparse)
    write = _by_workspace
    if _is_direct(sparse, job.device):
        write, cuts = _directly, [replace(x, step=job.tile.n[0]) for x in cuts]
    is_one_wave = sparse.batch * sparse.queries * ceil_div(sparse.heads, rows) <= job.cores
    classes, tile = [], (1, 1, rows, sparse.longest, sparse.depth)
    for heads, (queries, count) in product(
        stretches(sparse.heads, rows),
        evened(Stretch(0, sparse.queries, 1), cuts[0].steps, is_one_wave),
    ):
        counts = [count, *(int(x.steps(queries.start + queries.count // 2)) for x in cuts[1:])]
        origin, shape = (0, queries.start, heads.start, 0, 0), with_extent(tile, 2, heads.extent)
        number = sparse.batch, queries.count, heads.count, 1, 1
        body = t.body(write, t, job, sparse, heads.extent, list(zip(cuts, counts, strict=True)))
        classes.append(TileClass(origin, number, shape, body))
    yield t.stage(
        "cube", job.cores, tile, classes, tile_by_tile=True, timed_by_sample=True,
        fed_by_helpers=cuts[0].keys.passes_ub,
    )  # fmt: skip


def _tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    """The library's, which gives each of its two products half of every L0, or else smaller."""
    sparse, unit = Sparse(call), device.cube.fractal_rows
    for halved in range(_is_direct(sparse, device), 4):
        side, depth = _BLOCK >> halved, min(_BLOCK << halved, round_up(sparse.depth, unit))
        yield cube_tile(even_extent(sparse.heads, side, unit), depth, side)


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
    unit="cube", cube_tiled=True, algorithm=Algorithm(_write, _sizes, _tiles, candidates=1),
    page=Page(dtypes=FLOATS, rank=(1, 4), any_size=True),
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
