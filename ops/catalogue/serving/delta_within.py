"""The stages of the chunked gated delta rule in which chunks are independent of one another.

Within a chunk, let c be the running sum of g, and F[i, j] = exp(c[i] - c[j]) for j <= i. Each token
corrects the ones before it, which T = (I + beta F * k k^T below the diagonal)^-1 resolves at once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.serving.delta_operands import (
    BATCH,
    HEAD,
    KEY,
    RANK,
    TOKEN,
    VALUE,
    DeltaHeads,
    shape_with,
)
from ascendsim.ops.ir.algorithm import Job, picked, spread
from ascendsim.ops.ir.program import Array, Compute, Operand, Region, VectorWork
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder

FP32 = DType.FP32


class Prepared(NamedTuple):
    """The workspace between the stages. Each is [B, Hv, S, columns]."""

    decays: View  # c
    scores: View  # q k^T
    queries: View  # q exp(c) scale
    keys: View  # k exp(c[-1] - c)
    erasing: View  # -T (k beta exp(c)), which the state turns into a correction of the values.
    values: View  # T (v beta)
    new_values: View  # With that correction.

    @staticmethod
    def allocated(job: Job, heads: DeltaHeads, chunk: int) -> Prepared:
        (batch, tokens, count, values), keys = heads.v.shape, heads.k.shape[3]
        widths = chunk, keys, keys, keys, values, values
        specs = [(1, FP32), *((width, heads.q.dtype) for width in widths)]
        return Prepared(*(job.allocate(Spec((batch, count, tokens, n), x)) for n, x in specs))


def rows_of(tensor: View, tokens: int, axis: int = VALUE, width: int = 0) -> Region:
    """Of a tensor of the workspace, whose columns lie along `axis`."""
    shape = with_extent(shape_with(tokens), axis, width or tensor.shape[3])
    return Region(spread(tensor, RANK, BATCH, HEAD, TOKEN, axis), shape)


def _on_matrices(compute: Callable[..., Array], shape: Shape) -> Compute:
    """Lets `compute` see tiles as fp32 matrices of one row for each token, and lays what it gives
    out as `shape`."""

    def on_tiles(*tiles: Array) -> Array:
        matrices = (x.reshape(x.shape[2 * TOKEN + 1], -1).astype(np.float32) for x in tiles)
        found: Array = compute(*matrices)
        return found.reshape([n for extent in shape for n in (1, extent)])

    return on_tiles


def _stacked(*blocks: Array) -> Array:
    return np.concatenate(blocks)


def _fading(decays: Array, rows: slice) -> Array:
    """Some rows of F. Above the diagonal the exponent could overflow, so it is masked first."""
    later = np.arange(len(decays))[rows, None] < np.arange(len(decays))
    return np.asarray(np.exp(np.where(later, -np.inf, decays[rows] - decays.T)))


def _own_rows(rows: slice, products: Array, decays: Array, beta: Array) -> Array:
    """Of T, the block on the diagonal. To its left is the negative of the matrix to invert."""
    found: Array = -np.tril(products * beta * _fading(decays, rows), rows.start - 1)
    block = found[:, rows]
    for row in range(1, len(block)):  # Forward substitution.
        block[row, :row] += block[row, :row] @ block[:row, :row]
    block += np.eye(len(block), dtype=block.dtype)
    return found


def _substitution(t: TileBuilder, rows: int) -> tuple[VectorWork, ...]:
    """A step for each row, in turn. It adds a column times that row to the rows below, which on
    average are half of them."""
    below = (ceil_div(rows * rows, 2),)
    around = t.each("gather add", (rows,)) + t.stretching(below)
    return rows * t.each("copy madd", below) + tuple(
        x._replace(rows=rows, issues=rows) for x in around
    )


class _Side(NamedTuple):
    """An operand of the cube: the matrix that `compute` makes of some tiles in L1."""

    compute: Callable[..., Array]
    tiles: tuple[Operand, ...]


def _product(t: TileBuilder, left: _Side, right: _Side, m: int, k: int, n: int) -> Operand:
    dtype, sides = left.tiles[0].dtype, []
    for side, memory, shape in (
        (left, "L0A", shape_with(m, k)),
        (right, "L0B", shape_with(1, k, n)),
    ):
        first, *more = side.tiles
        compute, like = _on_matrices(side.compute, shape), Spec(shape, dtype)
        sides.append(t.move("side", first, memory, compute, *more, like=like, summed=KEY))
    sums = t.sums("product", dtype, shape_with(m, 1, n), frame=shape_with(m, 1, n))
    t.multiply(sides[0], sides[1], sums, KEY)
    return sums


def _vector(
    t: TileBuilder,
    name: str,
    compute: Callable[..., Array],
    like: Spec,
    *reads: Operand,
    work: tuple[VectorWork, ...],
) -> Operand:
    return t.vector(name, _on_matrices(compute, like.shape), reads, like, work)


def _scale_rows(
    t: TileBuilder, heads: DeltaHeads, made: Prepared, rows: slice, decays: Operand, beta: Operand
) -> tuple[Operand, Operand]:
    """Stores the faded q and k, and gives in L1 what T multiplies."""
    own = rows.stop - rows.start
    q, k, v = (t.load(x, heads.by_token(getattr(heads, x), own), "UB") for x in "qkv")
    t.buffer("fp32 copies", "UB", FP32, (2 * own, max(k.shape[VALUE], v.shape[VALUE])))

    def scaled(name: str, x: Operand, factor: Callable[[Array, Array], Array]) -> Operand:
        work = t.each("add exp mul", (own,)) + t.stretching(x.shape)
        work += t.each("cvt mul cvt", x.shape)
        return _vector(
            t, name, lambda x, c, beta: x * factor(c, beta), x.spec, x, decays, beta, work=work
        )

    erasing = t.move("erasing", scaled("erasing", k, lambda c, b: -b * np.exp(c[rows])), "L1")
    values = t.move("values", scaled("values", v, lambda c, b: b), "L1")
    keys = scaled("keys", k, lambda c, b: np.exp(c[-1] - c[rows]))
    t.store("keys", keys, rows_of(made.keys, own))
    queries = scaled("queries", q, lambda c, b: np.exp(c[rows]) * np.float32(heads.scale))
    t.store("queries", queries, rows_of(made.queries, own))
    return erasing, values


def _inverse(t: TileBuilder, halves: list[Operand]) -> _Side:
    """T. If two vector cores had a block each, the cube finds the block below the first."""
    if len(halves) == 1:
        return _Side(_stacked, tuple(halves))
    (upper, lower), dtype = halves, halves[0].dtype
    first, second = upper.shape[TOKEN], lower.shape[TOKEN]

    def to_l1(name: str, sums: Operand) -> Operand:
        return t.move(name, sums, "L1", like=Spec(sums.shape, dtype))

    left, top = (_Side(lambda x: x[:, :first], (x,)) for x in (lower, upper))
    partway = _Side(_stacked, (to_l1("partway", _product(t, left, top, second, first, first)),))
    bottom = _Side(lambda x: x[:, first:], (lower,))
    corner = to_l1("corner", _product(t, bottom, partway, second, second, first))
    return _Side(lambda a, b, c: np.block([[a], [c, b[:, first:]]]), (upper, lower, corner))


def prepare(heads: DeltaHeads, made: Prepared, t: TileBuilder, shape: Shape) -> None:
    tokens, dtype = shape[TOKEN], heads.q.dtype
    chunk, keys, values = (x.shape[3] for x in (made.scores, made.keys, made.values))
    widest = max(chunk, keys, values)
    for name, memory, held in (
        ("side", "L0A", dtype),
        ("side", "L0B", dtype),
        ("product", "L0C", FP32),
    ):
        t.buffer(name, memory, held, (chunk, widest))
    q, k = (t.load(x, heads.by_token(getattr(heads, x), tokens), "L1") for x in "qk")
    turned = _Side(np.transpose, (k,))
    scores = _product(t, _Side(_stacked, (q,)), turned, tokens, keys, tokens)
    t.store("scores", scores, rows_of(made.scores, tokens, VALUE, tokens))
    products = _product(t, _Side(_stacked, (k,)), turned, tokens, keys, tokens)

    share = max(t.share_of(chunk), ceil_div(chunk, 2))  # At most two blocks.
    halves, scaled = [], []
    for own in t.peers(TOKEN, tokens, share):
        rows = slice(start := (t.peer - 1) * share, start + own)
        with t.repeated(TOKEN, -start, 1, 1):  # Each needs the whole chunk's.
            g = t.load("g", heads.by_token(heads.g, tokens), "UB")
            running = t.each(f"add*{tokens.bit_length()} exp", g.shape)
            decays = _vector(t, "decays", np.cumsum, Spec(g.shape, FP32), g, work=running)
            if not start:
                t.store("decays", decays, rows_of(made.decays, tokens))
        beta = t.load("beta", heads.by_token(heads.beta, own), "UB")
        like = Spec(shape_with(own, 1, tokens), FP32)
        cut = _on_matrices(itemgetter(rows), like.shape)
        mine = t.move("products", products, "UB", cut, like=like)
        work = 2 * t.stretching(mine.shape) + t.each("add exp mul*3 cvt", mine.shape)
        work += _substitution(t, own)
        compute, like = partial(_own_rows, rows), Spec(mine.shape, dtype)
        half = _vector(t, "inverse", compute, like, mine, decays, beta, work=work)
        halves.append(t.move("inverse", half, "L1"))
        scaled.append(_scale_rows(t, heads, made, rows, decays, beta))

    inverse = _inverse(t, halves)
    for name, tiles in zip(("erasing", "values"), zip(*scaled, strict=True), strict=True):
        target = getattr(made, name)
        sums = _product(t, inverse, _Side(_stacked, tiles), tokens, tokens, target.shape[3])
        t.store(name, sums, rows_of(target, tokens))


def add_within(
    heads: DeltaHeads, made: Prepared, result: View, t: TileBuilder, shape: Shape
) -> None:
    """result += (F * q k^T) new_values. As in the vendor's kernel, one vector core masks."""
    tokens, values = shape[TOKEN], result.shape[3]

    def masked(scores: Array, decays: Array) -> Array:
        return np.asarray(scores * _fading(decays, slice(None)) * np.float32(heads.scale))

    new_values = t.load("new v", rows_of(made.new_values, tokens), "L1")
    for _ in t.peers(TOKEN, tokens, tokens):
        decays = t.load("decays", rows_of(made.decays, tokens), "UB")
        scores = t.load("scores", rows_of(made.scores, tokens, VALUE, tokens), "UB")
        work = t.stretching(scores.shape) + t.each("cvt add exp mul*2 muls cvt", scores.shape)
        held = t.move("P", _vector(t, "P", masked, scores.spec, scores, decays, work=work), "L1")
    left, right = (_Side(_stacked, (x,)) for x in (held, new_values))
    sums = _product(t, left, right, tokens, tokens, values)
    view = spread(result, RANK, BATCH, TOKEN, HEAD, VALUE)
    target = picked(
        result, view.shape, view.strides, sums.shape,
        lambda at: ((at[BATCH], at[TOKEN], at[HEAD], at[VALUE]), True),
    )  # fmt: skip
    t.emit("add to result", "FIXP", (sums,), target, combine=np.add)
