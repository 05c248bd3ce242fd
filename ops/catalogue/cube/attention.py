"""Flash attention: the cube multiplies while its vector cores keep an online softmax.

A tile's m is query rows, its n the keys of one step, and its k the depth of one multiply.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import FLOATS, parse_real
from ascendsim.ops.catalogue.cube.attention_layouts import LAYOUTS, layout_keywords
from ascendsim.ops.catalogue.cube.attention_operands import (
    BATCH,
    DEPTH,
    KEY,
    ROW,
    Heads,
    reading,
    too_many_heads,
)
from ascendsim.ops.catalogue.cube.attention_plan import Steps, merge_stage, plan, tiles
from ascendsim.ops.catalogue.cube.numbers import numbers_keyword
from ascendsim.ops.ir.algorithm import Algorithm, Job
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, Page, declare
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.program import Array, Constant, Coordinate, Operand, Source, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec
from ascendsim.ops.ir.tile_builder import TileBuilder, part

FP32 = DType.FP32
_ZERO = Constant(0, FP32, FP32)
_VALUES_LAG, _UPDATE_LAG = 2, 3  # In steps: the cube has other work while a softmax is under way.
# A row's state is its peak, the factor by which what went before now fades, and its total.
_FIRST_STATE = np.array([np.finfo(np.float32).min, 0, 0], np.float32, ndmin=10)


def _softmax_step(t: TileBuilder, heads: Heads, scores: Operand, state: Operand) -> Operand:
    """Brings the state up to date, and gives the weights of these keys."""

    def masked(s: Array, batch: Array, row: Array, key: Array) -> Array:
        return np.where(key < heads.seen(batch, row), s * np.float32(heads.scale), -np.inf)

    def weights(state: Array, *seen: Array) -> Array:
        return np.asarray(np.exp(masked(*seen) - state[..., :1]))

    def next_state(state: Array, *seen: Array) -> Array:
        peak = np.maximum(state[..., :1], masked(*seen).max(-3, keepdims=True))
        fade, added = np.exp(state[..., :1] - peak), weights(peak, *seen).sum(-3, keepdims=True)
        return np.concatenate([peak, fade, state[..., 2:] * fade + added], -1)

    shape = scores.shape
    places = [Coordinate(axis, shape[axis]) for axis in (BATCH, ROW, KEY)]
    reads: tuple[Source, ...] = state, scores, *places
    peaks = t.along_rows(np.maximum, shape) + t.each("max add exp mul add dup*8", shape[:KEY])
    t.vector("state", next_state, reads, state.spec, t.each("muls", shape), peaks)
    work = t.each("add exp cvt", shape) + t.along_rows(np.add, shape)
    return t.vector("P", weights, reads, Spec(shape, heads.q.dtype), work)


def _tile(t: TileBuilder, job: Job, heads: Heads, rows: int, steps: Steps) -> None:
    dtype, keys, width = heads.q.dtype, steps.keys, heads.width
    peers = partial(t.peers, ROW, rows, t.share_of(steps.rows))
    q, state, mixed, p = t.load("Q", heads.rows_of(heads.q, rows), "L1"), {}, {}, {}
    for own in peers():
        t.lag, few, wide = 0, Spec((1, 1, own, 1, 3), FP32), Spec((1, 1, own, 1, width), FP32)
        # Only the step on the diagonal is masked, so that is paid for once, here.
        masking = (t.each("mask", few.shape) + t.each("sel", (own, keys))) * heads.causal
        state[t.peer] = t.vector("state", _FIRST_STATE.__add__, (_ZERO,), few, "dup", masking)
        t.lag = _UPDATE_LAG
        mixed[t.peer] = t.vector("mixed", None, (_ZERO,), wide, "dup")

    with t.repeated(KEY, 0, keys, steps.count, pipelined=True, count_at=steps.count_at):
        t.lag = 0
        k = v = t.load("K", heads.keys_of(heads.k, keys), "L1", (1, 1, 1, keys, heads.depth))
        scores = t.sums("S", dtype, (1, 1, rows, keys, 1))
        for depth in t.loop(DEPTH, heads.depth, job.tile.k[0]):
            left = t.move("Q", part(q, DEPTH, depth), "L0A", summed=DEPTH)
            t.multiply(left, t.move("K", part(k, DEPTH, depth), "L0B", summed=DEPTH), scores, DEPTH)
        for own in peers():
            t.lag = 0
            s = t.move("S", part(scores, ROW, own), "UB")
            weights = _softmax_step(t, heads, s, state[t.peer])
            p[t.peer] = t.move("P", weights, "L1", arrives=_VALUES_LAG)

        if not heads.values_are_keys:
            v = t.load("V", heads.keys_of(heads.v, keys), "L1", (1, 1, 1, keys, width))
        added = t.sums("O", dtype, (1, 1, rows, 1, width))
        for some in t.loop(KEY, keys, steps.keys_in_l0):
            right = t.move("V", part(part(v, DEPTH, width), KEY, some), "L0B", summed=KEY)
            for _ in peers():
                left = t.move("P", part(p[t.peer], KEY, some), "L0A", summed=KEY)
                t.multiply(left, right, added, KEY)
        for own in peers():
            t.lag = _VALUES_LAG
            new = t.move("O", part(added, ROW, own), "UB", arrives=_UPDATE_LAG)
            t.vector("mixed", _faded_sum, (mixed[t.peer], state[t.peer], new), new.spec, "mul add")

    for own in peers():
        (result, logs), reads = steps.targets(own), (mixed[t.peer], state[t.peer])
        like = Spec(reads[0].shape, result.view.dtype)
        t.store("result", t.vector("result", _normalised, reads, like, "div cvt"), result)
        if logs is not None:
            like = Spec(logs.shape, FP32)
            t.store("log", t.vector("log", _log_total, reads[1:], like, "ln add"), logs)


def _faded_sum(old: Array, state: Array, new: Array) -> Array:
    return np.asarray(old * state[..., 1:2] + new)


def _normalised(mixed: Array, state: Array) -> Array:
    return np.where(state[..., 2:] == 0, 0, mixed / state[..., 2:])  # A row may see no key.


def _log_total(state: Array) -> Array:
    return np.asarray(state[..., :1] + np.log(state[..., 2:]))


def _write(job: Job) -> Iterator[Stage]:
    heads, t = Heads(job.node.call), job.builder()
    tile, boxes, partials = plan(job, heads)
    written = [
        (TileClass(*box, t.body(_tile, t, job, heads, box[2][ROW], steps)), steps)
        for box, steps in boxes
    ]
    longest_first = sorted(written, key=lambda pair: (-pair[1].count, -pair[0].shape[ROW]))
    yield t.stage("cube", job.cores, tile, [x for x, _ in longest_first], tile_by_tile=True)
    if partials:
        yield merge_stage(job, heads, *partials)


def _geometry(call: Call) -> Geometry:
    shape = Heads(call).result_shape
    return Geometry((Spec(shape, call.dtype),), shape)


def _sizes(call: Call) -> Shape:
    heads = Heads(call)
    return heads.rows, heads.depth, heads.keys


declare(Op(
    name="attention", family="attention", operands=("q", "k", "v"), optional=("v",),
    uniform=("q", "k", "v"), kinds="f", geometry=_geometry, unit="cube", cube_tiled=True,
    page=Page(dtypes=FLOATS, rank=(3, 4), any_size=True),
    algorithm=Algorithm(_write, _sizes, tiles), objections=too_many_heads, reading=reading,
    keywords={
        "causal": Keyword(False, parse_flag),
        "scale": Keyword(None, parse_real),
        "kv_lengths": numbers_keyword(1, "[1024, 77]"),
        "page_size": Keyword(None, parse_count),
        "block_table": numbers_keyword(2, "[[0, 2], [1, 3]]"),
        "value_size": Keyword(None, parse_count),
        **layout_keywords(LAYOUTS),
    },
))  # fmt: skip
