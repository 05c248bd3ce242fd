"""Flash attention's gradient. A step finds its weights again, so no score reaches global memory.

Tiles and steps are those of the forward pass. The cube adds each step's three gradients to fp32
totals with atomic stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.attention_layouts import TRAINING_LAYOUTS, layout_keywords
from ascendsim.ops.catalogue.cube.attention_operands import (
    BATCH,
    DEPTH,
    KEY,
    ROW,
    Heads,
    reading,
    too_many_heads,
)
from ascendsim.ops.catalogue.cube.attention_plan import Steps, plan
from ascendsim.ops.catalogue.fused.composites import widened
from ascendsim.ops.catalogue.library.declaring import library_op, plain_keywords
from ascendsim.ops.catalogue.library.moves import zeroed
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import PARTS, Call, MeaninglessCallError, find_op
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, Coordinate, Operand, Region, Source, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec, View, round_up, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder, part
from ascendsim.ops.ir.valid import views_of

_ATTENTION = find_op("attention")
_GRADIENTS_LAG = 2  # In steps: the cube has other work while the vector cores weigh a step.


def _heads(call: Call) -> Heads:
    return Heads(make_call(_ATTENTION, *call.arguments[:3], **call.keywords))


def _weights(
    heads: Heads, scores: Array, log: Array, batch: Array, row: Array, key: Array
) -> Array:
    return np.where(key < heads.seen(batch, row), np.exp(scores * heads.scale - log), 0)


def _score_slopes(heads: Heads, weights: Array, slopes: Array, mean: Array) -> Array:
    return np.asarray(weights.astype(np.float32) * (slopes - mean) * heads.scale)


def _multiply(t: TileBuilder, a: Operand, b: Operand, sums: Operand, summed: int) -> None:
    left, right = (
        t.move(f"left {t.lag}", a, "L0A", summed=summed),
        t.move(f"right {t.lag}", b, "L0B", summed=summed),
    )
    t.multiply(left, right, sums, summed)


def _tile(t: TileBuilder, job: Job, heads: Heads, rows: int, steps: Steps) -> None:
    by_query = *views_of(job.node.call)[3:], job.node.outputs[0]
    dy, log, mean, dq = map(heads.like_queries, by_query)
    (dk, dv), dtype, keys = map(heads.like_keys, job.node.outputs[1:]), heads.q.dtype, steps.keys
    peers = partial(t.peers, ROW, rows, t.share_of(steps.rows))

    def opened(shape: Shape, frame_rows: int = steps.rows) -> Operand:
        return t.sums(f"sums {t.lag}", dtype, shape, frame=with_extent(shape, ROW, frame_rows))

    def add_to(name: str, sums: Operand, total: Region) -> None:
        t.emit(f"store {name}", "FIXP", (sums,), total, combine=np.add)

    q = t.load("Q", heads.rows_of(heads.q, rows), "L1")
    slopes = t.load("dY", heads.rows_of(dy, rows), "L1")
    logs, means, weights, score_slopes = (dict[int, Operand]() for _ in range(4))
    for own in peers():
        logs[t.peer] = t.load("log", heads.rows_of(log, own), "UB")
        means[t.peer] = t.load("mean", heads.rows_of(mean, own), "UB")

    with t.repeated(KEY, 0, keys, steps.count, pipelined=True, count_at=steps.count_at):
        t.lag, arrived = 0, {}
        k = t.load("K", heads.keys_of(heads.k, keys), "L1", (1, 1, 1, keys, heads.depth))
        v = t.load("V", heads.keys_of(heads.v, keys), "L1", (1, 1, 1, keys, heads.width))
        for name, left, right in (("S", q, k), ("dP", slopes, v)):
            sums = opened((1, 1, rows, keys, 1))
            _multiply(t, left, right, sums, DEPTH)
            for own in peers():
                arrived[name, t.peer] = t.move(name, part(sums, ROW, own), "UB")
        for own in peers():
            t.lag, like = 0, Spec((1, 1, own, keys, 1), dtype)
            places = [Coordinate(axis, like.shape[axis]) for axis in (BATCH, ROW, KEY)]
            scores: tuple[Source, ...] = arrived["S", t.peer], logs[t.peer], *places
            p = t.vector("P", partial(_weights, heads), scores, like, "muls add exp cvt")
            reads = p, arrived["dP", t.peer], means[t.peer]
            ds = t.vector("dS", partial(_score_slopes, heads), reads, like, "add mul muls cvt")
            weights[t.peer] = t.move("P", p, "L1", arrives=_GRADIENTS_LAG)
            t.lag = 0
            score_slopes[t.peer] = t.move("dS", ds, "L1", arrives=_GRADIENTS_LAG)

        for name, lefts, right, total in (("dV", weights, slopes, dv), ("dK", score_slopes, q, dk)):
            sums = opened((1, 1, 1, keys, total.shape[3]), frame_rows=1)
            for own in peers():
                _multiply(t, lefts[t.peer], part(right, ROW, own), sums, ROW)
            add_to(name, sums, replace(heads.keys_of(total, keys), weights=False))
        sums = opened((1, 1, rows, 1, heads.depth))
        right = t.move(f"right {t.lag}", k, "L0B", summed=KEY)
        for _ in peers():
            t.multiply(
                t.move(f"left {t.lag}", score_slopes[t.peer], "L0A", summed=KEY), right, sums, KEY
            )
        add_to("dQ", sums, heads.rows_of(dq, rows))


def _largest_block(heads: Heads, rows: int, keys: int, unit: int) -> int:
    """The elements of any operand or result of a step's five products."""
    _, second, longest = sorted(round_up(n, unit) for n in (rows, keys, _depth(heads)))
    return second * longest


def _depth(heads: Heads) -> int:
    return int(max(heads.depth, heads.width))


def _write(job: Job) -> Iterator[Stage]:
    heads, t, memory = _heads(job.node.call), job.builder(), job.device.memory
    tile, boxes, _ = plan(job, heads)
    block = _largest_block(heads, tile[ROW], boxes[0][1].keys, job.device.cube.fractal_rows)
    for name, place, size_bytes, room_bytes in (
        ("left", "L0A", heads.q.dtype.bytes_of(block), memory.l0a_bytes),
        ("right", "L0B", heads.q.dtype.bytes_of(block), memory.l0b_bytes),
        ("sums", "L0C", DType.FP32.bytes_of(block), memory.l0c_bytes),
    ):
        for lag in (0, _GRADIENTS_LAG):  # Slots rotate in step order, so lags cannot share them.
            t.reserve(f"{name} {lag}", place, size_bytes, 1 + (4 * size_bytes <= room_bytes))
    written = [
        (TileClass(*box, t.body(_tile, t, job, heads, box[2][ROW], steps)), steps)
        for box, steps in boxes
    ]
    longest_first = sorted(written, key=lambda pair: (-pair[1].count, -pair[0].shape[ROW]))
    yield t.stage("cube", job.cores, tile, [x for x, _ in longest_first], tile_by_tile=True)


def _sizes(call: Call) -> Shape:
    heads = _heads(call)
    return heads.rows, heads.depth, heads.keys


def _tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    """The largest that leaves L0 a slot for each lag, or else the smallest."""
    heads, unit = _heads(call), device.cube.fractal_rows
    for most in sorted(product((128, 64, 32, 16), repeat=2), key=lambda x: -x[0] * x[1]):
        rows, keys = even_extent(heads.rows, most[0], unit), even_extent(heads.keys, most[1], unit)
        block_bytes = call.dtype.bytes_of(_largest_block(heads, rows, keys, unit))
        if 2 * block_bytes <= device.memory.l0a_bytes or max(most) == unit:
            yield cube_tile(rows, round_up(heads.depth, unit), keys)
            return


_STEPS = PARTS["the steps of attention's gradient"] = replace(
    _ATTENTION, name="the steps of attention's gradient", listed=False, optional=(),
    operands=("q", "k", "v", "dy", "log", "mean"), algorithm=Algorithm(_write, _sizes, _tiles),
    keywords=plain_keywords("causal layout num_heads"),
)  # fmt: skip


@library_op(
    "attention", "causal", parsed=layout_keywords(TRAINING_LAYOUTS), cube_tiled=True, kinds="f",
    uniform=("q", "k", "v", "dy"), objections=too_many_heads, reading=reading,
)  # fmt: skip
def attention_grad(
    graph: Builder, q: View, k: View, v: View, dy: View, y: View, log: View, causal: bool | None,
    layout: str, num_heads: int | None,
) -> tuple[View, ...]:  # fmt: skip
    """`y` is the forward pass's result. `log` is each row's log-sum-exp, which lies as a result
    with heads of size 1 would."""
    keywords: dict[str, Any] = {"causal": bool(causal), "layout": layout, "num_heads": num_heads}
    heads = _heads(make_call(_STEPS, q, k, v, **keywords))  # It refuses shapes that disagree.
    for name, tensor, size in (("dy", dy, heads.width), ("y", y, heads.width), ("log", log, 1)):
        wanted = heads.layout.shape(heads.batch, heads.queries, heads.query_heads, size)
        if tensor.shape != wanted:
            message = f"{name} must have the shape {wanted}, not {tensor.shape}."
            raise MeaninglessCallError("shape", f"{message} {heads.layout.mend}")
    terms = (widened(graph, heads.layout.with_heads_apart(x, heads.query_heads)) for x in (dy, y))
    mean = graph.reshape(graph("sum", graph("mul", *terms), dim=-1, keepdim=True), log.shape)
    totals = [zeroed(graph, x.shape, DType.FP32) for x in (q, k, v)]
    graph.place(_STEPS, [q, k, v, dy, log, mean], totals, q.shape, **keywords)
    return tuple(graph.cast(total, q.dtype) for total in totals)
