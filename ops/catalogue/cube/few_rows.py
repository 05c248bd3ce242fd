"""A few 16-bit rows times narrow weights, as the library runs that on A2 and A3.

Widening the weights would take them through a workspace, at twice their size or more. So the rows
are narrowed instead: each becomes a few terms of the weights' type, like the digits of a number.
The cube multiplies those with the weights as they are, and the vector cores join the sums.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.algorithm import Job, cube_tile, even_extent, spread
from ascendsim.ops.ir.cube import ACCUMULATOR_BYTES, fixpipe
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, Constant, Operand, Region, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, round_up, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder, part
from ascendsim.ops.ir.tiling import tile_classes

TERM, ROW, K, COLUMN = AXES = range(4)
FP32 = DType.FP32
_ZERO = Constant(0, FP32, FP32)
_MOST_ROWS, _GROUPS = 64, (64, 128)  # With a scale for each column, and the groups that it takes.
_PIECE = 4096  # Of a row, in UB.


@dataclass(frozen=True)
class Digits:
    dtype: DType
    count: int
    largest: int

    def of(self, x: Array, peak: Array) -> Array:
        """What a term leaves is at most a half, so the next is on twice the scale."""
        with np.errstate(invalid="ignore"):  # A peak that is not finite spoils its row later.
            left, terms = np.nan_to_num(x.astype(np.float32) / peak) * self.largest, []
        for _ in range(self.count):
            terms.append(np.rint(left))
            left = (left - terms[-1]) * 2 * self.largest
        return np.concatenate(terms, 2 * TERM + 1).astype(np.int8)

    def joined(self, sums: Array) -> Array:
        terms = np.split(sums.astype(np.float32), self.count, 2 * TERM + 1)
        total = sum(x / (2 * self.largest) ** n for n, x in enumerate(terms))
        return np.asarray(total / self.largest)


def digits_of(call: Call, device: Device) -> Digits | None:
    """For a grouped product, if the library takes this way (weight_quant_batch_matmul_v2)."""
    x, w, _, scale, token_scale, *_ = cast(tuple[Any, ...], call.arguments)
    (rows, depth), (matrices, _, columns) = x.shape, w.shape
    is_narrow = x.dtype.bits == 16 and w.dtype.kind == "i" and not token_scale
    if not is_narrow or matrices > 1 or scale.shape[2] == 1 or device.transfer.path("UB", "L1"):
        return None
    if w.dtype is DType.INT8:
        fits = scale.shape[1] == 1 and rows <= _MOST_ROWS and not (depth % 32 or columns % 32)
        return Digits(w.dtype, 2, 127) if fits else None
    group = depth // scale.shape[1]
    fits = group in _GROUPS and rows <= group // 8 and not columns % 64
    return Digits(w.dtype, 3, 7) if fits else None


def _laid(tensor: View, *axes: int) -> View:
    """Without the axis of the one matrix, if it has that."""
    own = replace(tensor, shape=tensor.shape[-len(axes) :], strides=tensor.strides[-len(axes) :])
    return spread(own, len(AXES), *axes)


def _greater(peak: Array, x: Array) -> Array:
    return np.asarray(np.maximum(peak, np.abs(x.astype(np.float32)).max(2 * K + 1, keepdims=True)))


def _narrowing(t: TileBuilder, digits: Digits, x: View, terms: View, peaks: View, _: Shape) -> None:
    """Of one row, which is read twice."""
    one = Spec((1,) * len(AXES), FP32)
    peak = t.vector("peak", None, (_ZERO,), one, "dup")
    for k in t.loop(K, x.shape[K], _PIECE):
        piece = t.load("A", Region(x, (1, 1, k, 1)), "UB")
        work = t.each("cvt abs", piece.shape) + t.along_rows(np.maximum, piece.shape)
        t.vector("peak", _greater, (peak, piece), one, work)
    t.store("peak", peak, Region(peaks, one.shape))
    for k in t.loop(K, x.shape[K], _PIECE):
        piece = t.load("A", Region(x, (1, 1, k, 1)), "UB")
        work = t.each("cvt*3 muls add", (digits.count, k))
        like = Spec((digits.count, 1, k, 1), digits.dtype)
        made = t.vector("terms", digits.of, (piece, peak), like, work)
        t.store("terms", made, Region(terms, made.shape))


def _block(
    t: TileBuilder, job: Job, digits: Digits, terms: View, peaks: View, shape: Shape
) -> None:
    _, w, bias, scale, *_ = cast(tuple[Any, ...], job.node.call.arguments)
    (count, rows, depth, columns), result = shape, job.node.outputs[0]
    group, totals = depth // scale.shape[1], dict[int, Operand]()
    peers = partial(t.peers, COLUMN, columns, t.share_of(job.tile.n[0]))
    for own in peers():
        totals[t.peer] = t.vector("total", None, (_ZERO,), Spec((1, rows, 1, own), FP32), "dup")

    def panels() -> Iterator[tuple[Operand, Operand]]:
        for k in t.loop(K, depth, round_up(job.tile.k[1], group if group < depth else 1)):
            a = t.load("A", Region(terms, (count, rows, k, 1)), "L1")
            yield (
                a,
                t.load("B", Region(_laid(w, K, COLUMN), (1, 1, k, columns), weights=True), "L1"),
            )

    def multiply(a: Operand, b: Operand, k: int, sums: Operand) -> None:
        for step in t.loop(K, k, job.tile.k[0]):
            left = t.move("A", part(a, K, step), "L0A", summed=K)
            t.multiply(left, t.move("B", part(b, K, step), "L0B", summed=K), sums, K)

    def scaled(total: Array, sums: Array, scales: Array) -> Array:
        return np.asarray(total + digits.joined(sums) * scales.astype(np.float32))

    def add(sums: Operand) -> None:
        for own in peers():
            line = Region(_laid(scale, K, COLUMN), (1, 1, 1, own), (1, 1, group, 1), weights=True)
            factors, held = t.load("scale", line, "UB"), t.move("C", part(sums, COLUMN, own), "UB")
            total, work = totals[t.peer], t.each("cvt muls add", held.shape)
            t.vector("total", scaled, (total, held, factors), total.spec, work, "mul")

    opened = partial(t.sums, "C", digits.dtype, with_extent(shape, K, 1))
    if group == depth:
        sums = opened()
        for a, b in panels():
            multiply(a, b, a.shape[K], sums)
        add(sums)
    else:
        for a, b in panels():
            for k in t.loop(K, a.shape[K], group):
                multiply(a, b, k, sums := opened())
                add(sums)

    def final(total: Array, peak: Array, added: Array) -> Array:
        relu = job.node.call.keywords["relu"]
        return fixpipe(result.dtype, relu, total * peak + added.astype(np.float32))

    for own in peers():
        peak = t.load("peak", Region(peaks, (1, rows, 1, 1)), "UB")
        added = (
            t.load("bias", Region(_laid(bias, K, COLUMN), (1, 1, 1, own)), "UB") if bias else _ZERO
        )
        like = Spec(totals[t.peer].shape, result.dtype)
        done = t.vector("result", final, (totals[t.peer], peak, added), like, "mul add cvt")
        t.store("C", done, Region(_laid(result, ROW, COLUMN), like.shape))


def stages(job: Job, digits: Digits) -> Iterator[Stage]:
    x, w = cast(tuple[View, ...], job.node.call.tensors[:2])
    (rows, depth), columns = x.shape, w.shape[2]
    terms = _laid(job.allocate(Spec((digits.count, rows, depth), digits.dtype)), TERM, ROW, K)
    peaks = _laid(job.allocate(Spec((rows,), FP32)), ROW)
    t, tile = job.builder(), (digits.count, 1, depth, 1)
    write = partial(t.body, _narrowing, t, digits, _laid(x, ROW, K), terms, peaks)
    classes = tile_classes(with_extent(tile, ROW, rows), tile, write)
    yield t.stage("vector", job.device.vector_cores, tile, classes, tile_by_tile=True)
    t, space = job.builder(), (digits.count, rows, depth, columns)
    tile = digits.count, min(rows, job.tile.m[0]), depth, min(columns, job.tile.n[0])
    classes = tile_classes(space, tile, partial(t.body, _block, t, job, digits, terms, peaks))
    yield t.stage("cube", job.cores, tile, classes, tile_by_tile=True)


def tiles(call: Call, digits: Digits, device: Device, cores: int) -> Iterator[CubeTile]:
    """All the rows, and for each core a share of the columns."""
    (x, w, *_), memory = call.tensors, device.memory
    (rows, depth), columns = x.shape, w.shape[2]
    unit = memory.block_bytes * 8 // digits.dtype.bits
    height = round_up(digits.count * rows, device.cube.fractal_rows)
    most = memory.l0c_bytes // 2 // (ACCUMULATOR_BYTES * height)
    # Rows of ND weights are read in whole lines.
    whole = unit if w.format == "NZ" else device.transfer.line_bytes // 2
    for limit, multiple in ((512, whole), (256, unit), (128, unit)):
        room = min(most, limit)
        n = even_extent(ceil_div(columns, cores), room, multiple if multiple <= room else unit)
        k = memory.l0b_bytes // 2 // digits.dtype.bytes_of(max(n, height))
        k = min(1 << k.bit_length() - 1, round_up(depth, unit))
        yield cube_tile(round_up(rows, device.cube.fractal_rows), k, n, 4 * k)
