"""A matmul whose rows fall into groups, each with weights of its own.

Weights narrower than the activations are widened by the vector cores on their way to the cube,
unless there are few rows. The cube applies block scales itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise, product
from math import prod
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import EVERY_DTYPE
from ascendsim.ops.catalogue.cube import few_rows
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent, picked
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.cube import MX_BLOCK, fixpipe, fractal
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import PARTS, Call, Geometry, Keyword, Op, Page
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, Constant, Operand, Region, Stage, TileClass
from ascendsim.ops.ir.tensors import (
    Scalar,
    Shape,
    Spec,
    View,
    ceil_div,
    dense_strides,
    round_up,
    with_extent,
)
from ascendsim.ops.ir.tile_builder import TileBuilder, part
from ascendsim.ops.ir.tiling import Stretch, bands, stretches

K, ROW, COLUMN = range(3)
FP32 = DType.FP32
_TAIL_BANDS = 3  # The groups' last blocks fall into so many classes, each as tall as its tallest.


class _Blocks:
    """The groups' rows in blocks of one height, tallest first. The space lays them end to end."""

    def __init__(self, sizes: Array, height: int, depth: int) -> None:
        counts = -(-sizes // height)
        group = np.repeat(np.arange(len(sizes)), counts)
        within = (np.arange(len(group)) - (counts.cumsum() - counts)[group]) * height
        rows = np.minimum(height, sizes[group] - within)
        order = np.argsort(-rows, kind="stable")
        self.height, self.depth, self.active = height, depth, int(np.count_nonzero(sizes))
        self.group, self.rows = group[order], rows[order]
        self.first_row = ((sizes.cumsum() - sizes)[group] + within)[order]

    def bands(self, fractal_rows: int) -> Iterator[Stretch]:
        """Those that are as many fractals tall are one class, which keeps the cores in step."""
        whole = int(np.count_nonzero(self.rows == self.height))
        starts = [0, *(whole + x.start for x in bands(len(self.rows) - whole, 1, _TAIL_BANDS))]
        alike = groupby(starts, lambda start: ceil_div(int(self.rows[start]), fractal_rows))
        for start, stop in pairwise([*(next(run) for _, run in alike), len(self.rows)]):
            yield Stretch(start * self.height, stop - start, int(self.rows[start]))

    def rows_of(self, tensor: View, axis: int, shape: Shape) -> Region:
        """Of a tensor [M, length], whose last axis lies along `axis`."""

        def index(at: Sequence[Array]) -> Any:
            block, within = np.divmod(at[ROW], self.height)
            place = self.first_row[block] + within, at[axis] % tensor.shape[1]
            return place, within < self.rows[block]

        sizes, strides = (
            with_extent((n, x[0], n), axis, x[1])
            for x, n in ((tensor.shape, 1), (tensor.strides, 0))
        )
        return picked(tensor, sizes, strides, shape, index)

    def weights_of(self, tensor: View, shape: Shape) -> Region:
        """Of a tensor [G, K, N]. One entry may serve all groups, or several steps of k."""
        (groups, steps, columns), depth = tensor.shape, self.depth

        def index(at: Sequence[Array]) -> Any:
            group = self.group[at[ROW] // self.height]
            return (group % groups, at[K] * steps // depth, at[COLUMN] % columns), True

        sizes, (group, k, n) = (steps, min(groups, self.active), columns), tensor.strides
        moved = ceil_div(shape[K] * steps, depth), 1, shape[COLUMN]
        return picked(tensor, sizes, (k, group, n), moved, index, weights=True)

    def block_scales_of(self, tensor: View, shape: Shape) -> Region:
        """Of a tensor [M, pairs, 2] for x, or [G, pairs, N, 2] for the weights."""
        of_weights = len(tensor.shape) == 4

        def index(at: Sequence[Array]) -> Any:
            block, within = np.divmod(at[ROW], self.height)
            pair, member = np.divmod(at[K] // MX_BLOCK, 2)
            if of_weights:
                return (self.group[block], pair, at[COLUMN], member), True
            return (self.first_row[block] + within, pair, member), within < self.rows[block]

        rows, columns = (self.active, tensor.shape[2]) if of_weights else (tensor.shape[0], 1)
        sizes = 2 * tensor.shape[1], rows, columns
        moved = with_extent(shape, K, ceil_div(shape[K], MX_BLOCK))
        region = picked(tensor, sizes, dense_strides(sizes), moved, index, of_weights)
        # The cube reads them in blocks that are laid out for it.
        return replace(region, view=replace(region.view, format="NZ"))


def _widen(weights: Array, scales: Array | None = None) -> Array:
    wide = weights.astype(np.float32)
    return wide if scales is None else np.asarray(wide * scales.astype(np.float32))


def _dequantised(relu: bool, dtype: DType, sums: Array, *rows: Array) -> Array:
    """`rows` are the scale, the token scale and the bias."""
    scale, token_scale, bias = (x.astype(np.float32) for x in rows)
    return fixpipe(dtype, relu, sums.astype(np.float32) * scale * token_scale + bias)


def _widened(t: TileBuilder, job: Job, blocks: _Blocks, tile: Shape, share: int) -> Operand:
    """One peer's share of a panel of narrow weights, in L1. For 16 bits it is scaled too."""
    x, w, _, scale, *_ = cast(tuple[Any, ...], job.node.call.arguments)
    reads = [t.load("B", blocks.weights_of(w, tile), "UB")]
    if x.dtype.bits > 8:
        steps = tile if scale.shape[1] > 1 else with_extent(tile, K, 1)
        reads.append(t.load("scale", blocks.weights_of(scale, tile), "UB", steps))
        directly = job.device.vector.has("mul", x.dtype)
        work = t.each("cvt mul", tile, x.dtype) if directly else t.each("cvt*2.5 mul", tile)
    else:  # An estimate: going from 4 bits to 8 is costed as one conversion in 16-bit lanes.
        work = t.each("cvt", tile, DType.FP16)
    wide = t.vector("wide B", _widen, tuple(reads), Spec(tile, x.dtype), work)
    return t.move("B", wide, "L1", frame=with_extent(tile, K, share))


def _is_widened(x: View, w: View, device: Device) -> bool:
    """A cube that has int4 takes each int8 as two of those, at the rate of int8."""
    as_halves = x.dtype is DType.INT8 and w.dtype in device.cube.macs_per_cycle
    return w.dtype.bits < x.dtype.bits and not as_halves


def _block(t: TileBuilder, job: Job, blocks: _Blocks, shape: Shape) -> None:
    x, w, bias, scale, token_scale, *block_scales = cast(tuple[Any, ...], job.node.call.arguments)
    (depth, rows, columns), result = shape, job.node.outputs[0]
    relu, line = job.node.call.keywords["relu"], (1, 1, columns)
    widens = _is_widened(x, w, job.device)
    late_bias = bias if bias and x.dtype.kind != "f" and bias.dtype.kind == "f" else None
    start = t.table("bias", blocks.weights_of(bias, line), "BT") if bias and not late_bias else None
    sums = t.sums("C", x.dtype, (1, rows, columns), start)
    panel = min(job.tile.k[1], depth)
    share = round_up(t.share_of(panel), job.tile.k[0]) if widens else panel
    for k in t.loop(K, depth, round_up(panel, share)):
        wide = {}
        for own in t.peers(K, k, share) if widens else ():
            wide[t.peer] = _widened(t, job, blocks, (own, 1, columns), share)
        a = t.load("A", blocks.rows_of(x, K, (k, rows, 1)), "L1", (k, rows, 1))
        plain = None if widens else t.load("B", blocks.weights_of(w, (k, 1, columns)), "L1")
        frame, scales = (round_up(panel, share), blocks.height, job.tile.n[0]), []
        for name, given, axis in zip("AB", filter(None, block_scales), (COLUMN, ROW), strict=False):
            spanned, whole = (with_extent(y, axis, 1) for y in ((k, rows, columns), frame))
            region = blocks.block_scales_of(given, spanned)
            scales.append(t.load(f"{name} scales", region, "MX", spanned, whole))
        for own in t.peers(K, k, share):
            b, t.peer = plain or wide[t.peer], 0
            for step in t.loop(K, own, job.tile.k[0]):
                left = t.move("A", part(a, K, step), "L0A")
                right = t.move("B", part(b, K, step), "L0B")
                t.multiply(left, right, sums, K, scales=[part(y, K, step) for y in scales])

    scale = None if widens and x.dtype.bits > 8 else scale
    if not (token_scale or late_bias):
        scales = [t.table("scale", blocks.weights_of(scale, line), "FB")] if scale else []
        target = blocks.rows_of(result, COLUMN, sums.shape)
        t.store("C", sums, target, partial(fixpipe, result.dtype, relu), *scales)
        return
    for own in t.peers(ROW, rows, t.share_of(blocks.height)):  # The fixpipe scales by column only.
        regions = {
            "scale": scale and blocks.weights_of(scale, line),
            "token scale": token_scale and blocks.rows_of(token_scale, COLUMN, (1, own, 1)),
            "bias": late_bias and blocks.weights_of(late_bias, line),
        }
        factors = [
            t.load(f"row of {name}", x, "UB") if x else Constant(int(name != "bias"), FP32, FP32)
            for name, x in regions.items()
        ]
        held = t.move("C", part(sums, ROW, own), "UB")
        compute, like = partial(_dequantised, relu, result.dtype), Spec(held.shape, result.dtype)
        final = t.vector("result", compute, (held, *factors), like, "cvt*2 mul*2 add")
        t.store("C", final, blocks.rows_of(result, COLUMN, held.shape))


def _write(job: Job) -> Iterator[Stage]:
    call, t = job.node.call, job.builder()
    if digits := few_rows.digits_of(call, job.device):
        yield from few_rows.stages(job, digits)
        return
    most_rows, depth, length = _sizes(call)
    blocks = _Blocks(call.keywords["group_sizes"].values, min(job.tile.m[0], most_rows), depth)
    tile = depth, blocks.height, min(job.tile.n[0], length)
    classes = []
    rows = blocks.bands(job.device.cube.fractal_rows)
    for box in product(stretches(depth, depth), rows, stretches(length, tile[COLUMN])):
        origin, counts, shape = zip(*box, strict=True)
        classes.append(TileClass(origin, counts, shape, t.body(_block, t, job, blocks, shape)))
    yield t.stage("cube", job.cores, tile, classes, tile_by_tile=True)


def _sizes(call: Call) -> Shape:
    return int(call.keywords["group_sizes"].values.max()), *call.tensors[1].shape[1:]


def _tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    if digits := few_rows.digits_of(call, device):
        yield from few_rows.tiles(call, digits, device, cores)
        return
    (most_rows, depth, length), sizes = _sizes(call), call.keywords["group_sizes"].values
    unit, dtype, memory = fractal(call.dtype, device), call.dtype, device.memory

    def rough_cycles(block: Shape) -> float:
        """Of the arithmetic, or of loads at 64 bytes a cycle. Narrow rows waste lines."""
        m, n = block
        waves = ceil_div(int((-(-sizes // m)).sum()) * ceil_div(length, n), cores)
        return waves * max(m * n / device.cube.rate(dtype), dtype.bytes_of(m + n + 64) / 64)

    extents = 512, 256, 192, 128, 64, 32
    shapes = {
        (even_extent(most_rows, m, 16), min(n, round_up(length, unit)))
        for m in extents
        for n in extents
    }
    for m, n in sorted(
        (x for x in sorted(shapes) if 4 * prod(x) <= memory.l0c_bytes), key=rough_cycles
    ):
        most = max(1, memory.l0a_bytes // 2 // dtype.bytes_of(max(m, n) * unit))
        k = min(unit << most.bit_length() - 1, round_up(depth, unit))
        fitting = (
            p
            for p in (8, 4, 2)
            if 2 * dtype.bytes_of(p * k * (m + n)) <= memory.l1_bytes
            and p * k <= max(2 * k, depth // 2)
        )
        for panels in (*fitting, 1):
            yield cube_tile(m, k, n, panels * k)


def _geometry(call: Call) -> Geometry:
    shape = call.tensors[0].shape[0], call.tensors[1].shape[2]
    return Geometry((Spec(shape, call.keywords["out_dtype"]),), shape)


_EXTRAS = "bias", "scale", "token_scale", "scale_a", "scale_b"
# Its operands are x [M, K], w [G, K, N], a bias and a scale like w, a token scale [M, 1], and the
# block scales of x and w.
GROUPED = PARTS["the grouped product"] = Op(
    name="the grouped product", family="matmul", operands=("x", "w", *_EXTRAS), optional=_EXTRAS,
    geometry=_geometry, page=Page(dtypes=EVERY_DTYPE, any_size=True), unit="cube", cube_tiled=True,
    listed=False, algorithm=Algorithm(_write, _sizes, _tiles),
    keywords=dict.fromkeys(("group_sizes", "out_dtype", "relu"), Keyword(None, lambda _, x: x)),
)  # fmt: skip


def grouped_product(
    graph: Builder,
    x: View,
    w: View,
    bias: View | None,
    scale: View | Scalar | None,
    token_scale: View | None,
    *block_scales: View | None,
    **keywords: Any,
) -> View:
    if isinstance(scale, int | float):
        scale = graph("full", size=(1, 1, 1), fill_value=scale, dtype=DType.FP32)
    token_scale = token_scale and graph.reshape(token_scale, (token_scale.elements, 1))
    operands = x, w, bias, scale, token_scale, *block_scales
    return graph.add(make_call(GROUPED, *operands, **keywords))[0]
