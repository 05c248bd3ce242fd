"""The lightning indexer: each query scores the keys before it, and keeps the places of the best.

A vector core has one query at a time. It sorts the scores of a run of keys and merges them into
the best so far, so no score outlives its step. A cube tile's m is the heads, its n the keys of one
multiply, and its k the depth of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.attention_operands import BATCH, DEPTH, KEY, ROW
from ascendsim.ops.catalogue.cube.attention_plan import parts_of_keys
from ascendsim.ops.catalogue.cube.attention_quantised import lacked_dtypes
from ascendsim.ops.catalogue.reduce.records import RECORD
from ascendsim.ops.catalogue.serving.best_keys import Best, merge_stage
from ascendsim.ops.catalogue.serving.reach import Reach, evened, need
from ascendsim.ops.catalogue.serving.sparse_operands import QUERY
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent, picked, spread
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Objection, Op, Page, declare, everywhere
from ascendsim.ops.ir.options import CubeTile, parse_count
from ascendsim.ops.ir.program import Array, Operand, Region, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, round_up, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder, part
from ascendsim.ops.ir.tiling import stretches

FP16, FP32 = DType.FP16, DType.FP32
_RUN = 512  # The keys that the library sorts at once.
_INTO_FP16 = 2**-10  # It keeps sums of int8 products within fp16, and leaves their order alone.


class _Indexer:
    def __init__(self, call: Call) -> None:
        q, k, weights, k_scale = cast(tuple[Any, ...], call.arguments)
        self.q, self.k, self.weights, self.k_scale = q, k, weights, k_scale
        need(
            all(x.elements for x in call.tensors),
            "lightning_indexer takes no empty tensor.",
            "size",
        )
        need(len(q.shape) == 4, f"q must be [batch, tokens, heads, head size], not {q}.", "rank")
        self.batch, self.queries, self.heads, self.depth = q.shape
        need(
            len(k.shape) == 3 and k.shape[::2] == q.shape[::3],
            f"k must be [{self.batch}, tokens, {self.depth}] to suit q, not {k}.",
        )
        self.keys, self.top = k.shape[1], call.keywords["top"]
        for name, x, shape in (
            ("weights", weights, q.shape[:3]),
            ("k_scale", k_scale, k.shape[:2]),
        ):
            need(
                not x or (x.shape == shape and x.dtype.kind == "f" and x.dtype.bits >= 16),
                f"{name} must be floats of the shape {shape}, not {x}.",
            )
        need(self.keys < 2**31, f"int32 cannot index {self.keys:,} keys. Split the call.", "size")
        ratio, context = call.keywords["ratio"], call.keywords["context"]
        self.reach = Reach.of(self.queries, self.keys, ratio, context)

    def of_query(self, tensor: View) -> Region:
        """Of q or the weights."""
        view = spread(tensor, 5, *(BATCH, QUERY, ROW, DEPTH)[: len(tensor.shape)])
        return Region(view, (1, 1, *view.shape[ROW:]))

    def of_keys(self, tensor: View, keys: int) -> Region:
        """Of k or its scales. A step may reach past their end."""
        axes = (BATCH, KEY, DEPTH)[: len(tensor.shape)]

        def index(at: Sequence[Array]) -> Any:
            return tuple(at[axis] for axis in axes), at[KEY] < self.keys

        view, is_cache = spread(tensor, 5, *axes), self.queries < self.keys
        return picked(
            tensor, view.shape, view.strides, (1, 1, 1, keys, self.depth), index, is_cache
        )


def _rectified(factor: float, sums: Array) -> Array:
    return np.asarray(np.maximum(sums, 0) * np.float32(factor))


def _weighted_sum(scores: Array, weights: Array) -> Array:
    return np.asarray((scores * weights.astype(np.float32)).sum(2 * ROW + 1, keepdims=True))


@dataclass(frozen=True)
class _Tiles:
    t: TileBuilder
    job: Job
    indexer: _Indexer
    piece: int  # The keys of a multiply.
    step: int  # Those of a sort.
    chunk: int  # Those of a tile.
    partials: View | None

    @property
    def _weighs_on_cube(self) -> bool:
        """Where scores reach UB only through a workspace, the library's int8 kernel sums the heads
        by a second multiply."""
        return self.indexer.q.dtype is DType.INT8 and not self.t.device.transfer.path("L0C", "UB")

    @property
    def _late(self) -> int:
        """The lag of that multiply, and of all that follows it."""
        return int(self._weighs_on_cube)

    def steps_at(self, queries: int, key: Any, query: Any) -> Any:
        seen = self.indexer.reach.seen(query + queries - 1)
        return -(-np.clip(seen - key, 1, self.chunk) // self.step)

    def _products(self, q: Operand, k: Operand, in_l0: Operand | None) -> Operand:
        t = self.t
        sums = t.sums("S", q.dtype, (1, 1, self.indexer.heads, self.piece, 1))
        for depth in t.loop(DEPTH, self.indexer.depth, self.job.tile.k[0]):
            right = in_l0 or t.move("K", part(k, DEPTH, depth), "L0B", summed=DEPTH)
            t.multiply(t.move("Q", part(q, DEPTH, depth), "L0A", summed=DEPTH), right, sums, DEPTH)
        return sums

    def _by_vector(self, name: str, sums: Operand, weights: Operand) -> Operand:
        t, shape = self.t, sums.shape
        scores = t.move("S", sums, "UB", partial(_rectified, 1), like=Spec(shape, FP32))
        work = t.each("mul", shape) + t.each("add", with_extent(shape, ROW, max(1, shape[ROW] - 1)))
        like = Spec(with_extent(shape, ROW, 1), FP32)
        return t.vector(name, _weighted_sum, (scores, weights), like, work)

    def _by_cube(self, name: str, scores: Operand, weights: Operand) -> Operand:
        t = self.t
        sums = t.sums("weighted", FP16, with_extent(scores.shape, ROW, 1))
        left = t.move("weights", weights, "L0A", summed=ROW)
        t.multiply(left, t.move("S", scores, "L0B", summed=ROW), sums, ROW)
        return t.move(name, sums, "UB")

    def _scores(self, queries: int, q: dict[int, Operand], weights: dict[int, Operand]) -> Any:
        """Of one step: for each vector core, a row for each piece."""
        t, indexer, found = self.t, self.indexer, {peer: list[Operand]() for peer in q}
        k = t.load(
            "K", indexer.of_keys(indexer.k, self.step), "L1", (1, 1, 1, self.step, indexer.depth)
        )
        piece, starts = part(k, KEY, self.piece), range(0, self.step, self.piece)
        for start in starts:
            with t.repeated(KEY, start, self.piece, 1):
                is_whole = indexer.depth <= self.job.tile.k[0]  # Then the queries share it.
                in_l0 = t.move("K", piece, "L0B", summed=DEPTH) if is_whole else None
                for _ in t.peers(QUERY, queries, 1):
                    sums, name = self._products(q[t.peer], piece, in_l0), f"scores from {start}"
                    if self._weighs_on_cube:
                        narrowed, like = partial(_rectified, _INTO_FP16), Spec(sums.shape, FP16)
                        found[t.peer].append(
                            t.move(name, sums, "L1", narrowed, like=like, arrives=1)
                        )
                        t.lag = 0
                    else:
                        found[t.peer].append(self._by_vector(name, sums, weights[t.peer]))
        t.lag = self._late
        for number, start in enumerate(starts if self._weighs_on_cube else ()):
            for _ in t.peers(QUERY, queries, 1):
                scores = found[t.peer]
                scores[number] = self._by_cube(
                    f"sums from {start}", scores[number], weights[t.peer]
                )
        return found

    def write(self, queries: int, count: int) -> None:
        t, indexer, q, weights = self.t, self.indexer, {}, {}
        best = Best(t, indexer.top, indexer.keys)
        for _ in t.peers(QUERY, queries, 1):
            t.lag = 0
            q[t.peer] = t.load(f"Q {t.peer}", indexer.of_query(indexer.q), "L1")
            held = t.load("weights", indexer.of_query(indexer.weights), "UB")
            like = Spec(held.shape, FP16 if self._weighs_on_cube else FP32)
            held = t.vector("cast weights", np.asarray, (held,), like, "cvt")
            weights[t.peer] = (
                t.move("weights", held, "L1", arrives=1) if self._weighs_on_cube else held
            )
            best.clear()

        def count_at(at: Sequence[int]) -> int:
            return int(self.steps_at(queries, at[KEY], at[QUERY]))

        with t.repeated(KEY, 0, self.step, count, count_at=count_at, pipelined=True):
            t.lag = 0
            scores = self._scores(queries, q, weights)
            for _ in t.peers(QUERY, queries, 1):
                scales = None
                if indexer.k_scale:
                    region = indexer.of_keys(indexer.k_scale, self.step)
                    scales = t.load("k scale", region, "UB", (1, 1, 1, self.step, 1))
                best.take(scores[t.peer], scales, indexer.reach)
        for _ in t.peers(QUERY, queries, 1):
            if self.partials:
                best.store_records(self.partials, self.chunk)
            else:
                best.store_indices(self.job.node.outputs[0])


def _write(job: Job) -> Iterator[Stage]:
    indexer, t, device = _Indexer(job.node.call), job.builder(), job.device
    piece = min(job.tile.n[0], round_up(indexer.keys, device.cube.fractal_rows))
    step = round_up(min(_RUN, indexer.keys), piece)
    queries = min(indexer.queries, device.vector_cores // device.cube_cores)
    tiles, steps = indexer.batch * ceil_div(indexer.queries, queries), ceil_div(indexer.keys, step)
    chunk = step * ceil_div(steps, parts_of_keys(tiles, steps, job.cores))
    parts, kept = ceil_div(indexer.keys, chunk), min(indexer.top, indexer.keys)
    shape = indexer.batch, indexer.queries, 1, parts, kept
    partials = job.allocate(Spec(shape, RECORD)) if parts > 1 else None
    writer, classes = _Tiles(t, job, indexer, piece, step, chunk, partials), []
    for of_queries, keys in product(
        stretches(indexer.queries, queries), stretches(indexer.keys, chunk)
    ):
        starts = keys.start + chunk * np.arange(keys.count)[:, None]
        steps_at = partial(writer.steps_at, of_queries.extent, starts)
        for (start, number, own), count in evened(of_queries, steps_at, tiles * parts <= job.cores):
            origin, counts = (0, start, 0, keys.start, 0), (indexer.batch, number, 1, keys.count, 1)
            extents = 1, own, indexer.heads, keys.extent, indexer.depth
            classes.append(TileClass(origin, counts, extents, t.body(writer.write, own, count)))
    tile = 1, queries, indexer.heads, chunk, indexer.depth
    yield t.stage("cube", job.cores, tile, classes, tile_by_tile=True, timed_by_sample=True)
    if partials:
        yield merge_stage(job, partials, indexer.top)


def _tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    """Those that leave L0C and L0B room for a second block."""
    indexer, unit, memory = _Indexer(call), device.cube.fractal_rows, device.memory
    heads = round_up(indexer.heads, unit)
    for most_keys in (256, 128, 64, 32, 16):
        keys = even_extent(indexer.keys, most_keys, unit)
        if 2 * FP32.bytes_of(heads * keys) <= memory.l0c_bytes:
            fits = memory.l0b_bytes // call.dtype.bytes_of(max(heads, keys))
            yield cube_tile(heads, even_extent(indexer.depth, fits, unit), keys)


def _geometry(call: Call) -> Geometry:
    indexer = _Indexer(call)
    shape = indexer.batch, indexer.queries, indexer.top
    return Geometry((Spec(shape, DType.INT32),), shape)


def _sizes(call: Call) -> Shape:
    indexer = _Indexer(call)
    return indexer.heads, indexer.depth, indexer.keys


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    taken = call.op.page.dtypes[device.architecture]
    if (
        call.dtype not in taken
        and call.dtype.kind in call.op.kinds
        and not call.dtype.is_low_precision
    ):
        message = f"lightning_indexer takes {', '.join(taken)}, not {call.dtype}. Cast q and k."
        yield Objection("dtype", message, despite_force=True)
    yield from lacked_dtypes(call, device)


declare(Op(
    name="lightning_indexer", family="attention", operands=("q", "k", "weights", "k_scale"),
    optional=("k_scale",), uniform=("q", "k"), kinds="fi", geometry=_geometry, unit="cube",
    cube_tiled=True, algorithm=Algorithm(_write, _sizes, _tiles, candidates=1),
    objections=_objections,
    page=Page(dtypes=everywhere("fp16 bf16 int8", "fp8e4m3"), rank=(2, 4), any_size=True),
    keywords={
        "top": Keyword(2048, parse_count),
        "ratio": Keyword(1, parse_count),
        "context": Keyword(None, parse_count),
    },
))  # fmt: skip
