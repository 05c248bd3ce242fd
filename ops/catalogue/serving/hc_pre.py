"""The kernel before each block of DeepSeek-V4, whose residual is M streams.

It projects a token's normalised streams to three sets of weights: `pre` sums the streams into the
block's input, and `post` and `comb` are for `hc_post`. As in vllm-ascend's kernel, the vector cores
first widen the streams for the cube, which multiplies in hf32, with K split where tokens are few.
A second stage adds the parts and does the rest. A tile's m is tokens and its k the depth of a step.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.signatures import (
    EPSILON,
    FLOAT_PAGE,
    all_floats,
    extents,
    refuse,
)
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, spread
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, declare
from ascendsim.ops.ir.options import CubeTile, parse_count
from ascendsim.ops.ir.program import Array, Constant, Region, Stage, VectorWork
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, clip, round_up
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.ops.ir.vector_algorithm import roomy_tile

FP32 = DType.FP32
K, ROW, MIX = range(3)  # The first stage's space.
TOKEN, STREAM, COLUMN = range(3)  # The second's. Along STREAM lie the parts of K too.
_TOKENS_OF_A_GROUP = 256  # Cores that would get fewer split K among them.
_MOST_ITERATIONS = 1000


class _Parts(NamedTuple):
    """What each part of K gives."""

    products: View  # [T, parts, (2 + M) * M]
    squares: View  # [T, parts, 1]
    depth: int


def _geometry(call: Call) -> Geometry:
    tokens, streams, hidden = extents(call, x="T M hidden").values()
    known = {"(2+M)*M": (2 + streams) * streams, "M*hidden": streams * hidden}
    extents(call, known, weight="(2+M)*M M*hidden", scale="3", base="(2+M)*M")
    if call.tensors[1].dtype is not FP32:
        refuse(f"hc_pre's weight must be fp32, not {call.tensors[1].dtype}. Cast it.", "dtype")
    if call.keywords["iterations"] > _MOST_ITERATIONS:
        refuse(f"hc_pre takes at most {_MOST_ITERATIONS:,} iterations. Use fewer.", "attr")
    weights = Spec((tokens, streams), FP32), Spec((tokens, streams, streams), FP32)
    return Geometry((Spec((tokens, hidden), call.dtype), *weights), (tokens, hidden))


def _copy(x: Array) -> Array:
    return x


def _with_squares(total: Array, x: Array) -> Array:
    return np.asarray(total + np.square(x).sum(2 * K + 1, keepdims=True))


def _project(t: TileBuilder, job: Job, parts: _Parts, shape: Shape) -> None:
    (x, weight, *_), (depth, rows, mixes) = cast(list[View], job.node.call.tensors), shape
    flat = spread(cast(View, x.reshaped((x.shape[0], weight.shape[1]))), 3, ROW, K)
    peers = partial(t.peers, ROW, rows, t.share_of(min(job.tile.m[0], x.shape[0])))

    def target(tensor: View, shape: Shape) -> Region:
        return Region(spread(tensor, 3, ROW, K, MIX), shape, (parts.depth, 1, 1))

    sums, zero = t.sums("products", FP32, (1, rows, mixes)), Constant(0, FP32, FP32)
    squares = {}
    for own in peers():
        squares[t.peer] = t.vector("squares", None, (zero,), Spec((1, own, 1), FP32), "dup")
    for k in t.loop(K, depth, job.tile.k[0]):
        region = Region(spread(weight, 3, MIX, K), (k, 1, mixes), weights=True)
        right = t.move("weight", t.load("weight", region, "L1"), "L0B")
        for own in peers():
            held, plane = t.load("x", Region(flat, (k, own, 1)), "UB"), (own, k)
            wide = t.vector("wide", _copy, (held,), Spec(held.shape, FP32), t.each("cvt", plane))
            left, total = t.move("x", wide, "L1"), squares[t.peer]
            work = t.each("mul", plane) + t.along_rows(np.add, plane)
            t.vector("squares", _with_squares, (total, wide), total.spec, work, "add")
            t.multiply(t.move("x", left, "L0A"), right, sums, K, hf32=True)
    t.store("products", sums, target(parts.products, sums.shape))
    for _ in peers():
        t.store("squares", squares[t.peer], target(parts.squares, squares[t.peer].shape))


def _logits(call: Call, products: Array, squares: Array, scale: Array, base: Array) -> Array:
    (_, streams, hidden), along = call.tensors[0].shape, 2 * STREAM + 1
    mean = squares.sum(along, keepdims=True) / np.float32(streams * hidden)
    normed = products.sum(along, keepdims=True) / np.sqrt(
        mean + np.float32(call.keywords["epsilon"])
    )
    scales = np.repeat(scale.astype(np.float32), [streams, streams, streams**2], -1)
    return np.asarray(normed * scales + base.astype(np.float32))


def _gates(first: int, streams: int, factor: float, offset: float, logits: Array) -> Array:
    gates = factor / (1 + np.exp(-logits[..., first : first + streams])) + offset
    return np.asarray(gates.swapaxes(-1, 2 * STREAM + 1))


def _balanced(streams: int, iterations: int, epsilon: float, logits: Array) -> Array:
    """Sinkhorn's iteration, which makes rows and columns add up to 1. It begins with a softmax."""
    comb = logits[..., 2 * streams :].reshape(*logits.shape[: 2 * STREAM + 1], streams, 1, streams)
    comb = np.exp(comb - comb.max(-1, keepdims=True))
    comb = comb / comb.sum(-1, keepdims=True) + epsilon
    for axis in [2 * STREAM + 1, -1] * (iterations - 1) + [2 * STREAM + 1]:
        comb = comb / (comb.sum(axis, keepdims=True) + epsilon)
    return np.asarray(comb)


def _collapsed(x: Array, pre: Array) -> Array:
    return np.asarray((x.astype(np.float32) * pre).sum(2 * STREAM + 1, keepdims=True))


def _iteration_work(t: TileBuilder, tokens: int, streams: int) -> tuple[VectorWork, ...]:
    """Each row of a matrix is padded to a block."""
    padded = (tokens * streams * round_up(streams, t.device.memory.block_bytes // 4),)
    by_row = t.along_rows(np.add, (tokens * streams, streams)) + t.stretching(padded)
    return by_row + t.each(f"adds div add*{max(1, streams - 1)} adds div", padded)


def _finish(t: TileBuilder, job: Job, parts: _Parts, step: int, shape: Shape) -> None:
    call, tokens, (mixed, post, comb) = job.node.call, shape[TOKEN], job.node.outputs
    x, _, scale, base = cast(list[View], call.tensors)
    (_, streams, hidden), floor = x.shape, call.keywords["hc_epsilon"]

    def whole(view: View) -> Region:
        return Region(view, (min(tokens, view.shape[TOKEN]), *view.shape[1:]))

    given = {
        "products": parts.products, "squares": parts.squares,
        "scale": spread(scale, 3, COLUMN), "base": spread(base, 3, COLUMN),
    }  # fmt: skip
    reads = tuple(t.load(name, whole(view), "UB") for name, view in given.items())
    summing = t.each("add", reads[0].shape) + t.each("add muls adds sqrt div", (tokens,))
    like = Spec((tokens, 1, *base.shape), FP32)
    logits = t.vector("logits", partial(_logits, call), reads, like, summing, "mul muls add")
    like, sigmoid = Spec((tokens, streams, 1), FP32), "muls exp adds div adds"
    pre = t.vector("pre", partial(_gates, 0, streams, 1, floor), (logits,), like, sigmoid)
    for columns in t.loop(COLUMN, hidden, step):
        held = t.load("x", Region(x, (tokens, streams, columns)), "UB")
        t.buffer("fp32 copies", "UB", FP32, (tokens * (streams + 1), columns))
        row, work = Spec((tokens, 1, columns), x.dtype), t.each("cvt mul add", held.shape)
        done = t.vector("mixed", _collapsed, (held, pre), row, work, "cvt")
        t.store("mixed", done, Region(spread(mixed, 3, TOKEN, COLUMN), row.shape))
    gates = t.vector("post", partial(_gates, streams, streams, 2, 0), (logits,), like, sigmoid)
    t.store("post", gates, whole(spread(post, 3, TOKEN, STREAM)))
    iterations, like = call.keywords["iterations"], Spec((tokens, streams, streams), FP32)
    work = t.along_rows(np.maximum, like.shape) + iterations * _iteration_work(t, tokens, streams)
    compute = partial(_balanced, streams, iterations, floor)
    t.store("comb", t.vector("comb", compute, (logits,), like, "add exp", work), whole(comb))


def _write(job: Job) -> Iterator[Stage]:
    (tokens, depth, mixes), t = _sizes(job.node.call), job.builder()
    sharing = max(1, job.cores // ceil_div(tokens, _TOKENS_OF_A_GROUP))
    space = depth, tokens, mixes
    tile = clip((round_up(ceil_div(depth, sharing), job.tile.k[0]), job.tile.m[0], mixes), space)
    count = ceil_div(depth, tile[K])
    products, squares = (job.allocate(Spec((tokens, count, n), FP32)) for n in (mixes, 1))
    parts = _Parts(products, squares, tile[K])
    classes = tile_classes(space, tile, partial(t.body, _project, t, job, parts))
    yield t.stage("cube", job.cores, tile, classes, tile_by_tile=True)

    def second(buffers: int | None, tile: Shape) -> Stage:
        t, whole = TileBuilder(job.device, job.node.source, buffers), (tile[0], 1, 1)
        classes = tile_classes(
            (tokens, 1, 1), whole, partial(t.body, _finish, t, job, parts, tile[1])
        )
        return t.stage("vector", cores, whole, classes)

    cores = max(1, job.cores * job.device.vector_cores // job.device.cube_cores)
    shared_out = ceil_div(tokens, cores), job.node.outputs[0].shape[1]
    yield second(job.buffers, roomy_tile(shared_out, partial(second, 1), job.device))


def _sizes(call: Call) -> Shape:
    return call.tensors[0].shape[0], *call.tensors[1].shape[::-1]


def _tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    """Deep steps first, for their long bursts."""
    mixes = round_up(_sizes(call)[2], device.cube.fractal_rows)
    for k in (256, 128, 64, 32, 16):
        yield cube_tile(64, k, mixes)


declare(Op(
    name="hc_pre", family="residual", kinds="f", unit="cube", cube_tiled=True,
    operands=("x", "weight", "scale", "base"), uniform=("x",), geometry=_geometry, page=FLOAT_PAGE,
    objections=all_floats, algorithm=Algorithm(_write, _sizes, _tiles),
    keywords={"iterations": Keyword(20, parse_count), "epsilon": EPSILON, "hc_epsilon": EPSILON},
))  # fmt: skip
