"""conv, as a matmul: a patch of the input goes to L1, and is unfolded on its way to L0.

A tile's m is output pixels, its n output channels, and its k input channels times taps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import FLOATS, dtype_keyword
from ascendsim.ops.catalogue.move.parts import extents_keyword
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent, picked
from ascendsim.ops.ir.cube import fixpipe
from ascendsim.ops.ir.op import (
    Call,
    Geometry,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    declare,
)
from ascendsim.ops.ir.options import CubeTile, parse_count, parse_flag
from ascendsim.ops.ir.program import Array, Region, Stage
from ascendsim.ops.ir.tensors import (
    Shape,
    Spec,
    View,
    ceil_div,
    clip,
    pad_rank,
    round_up,
    with_extent,
)
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes

# The space. A kernel's depth counts among the input channels, and the output's among the images.
CHANNEL, IMAGE, GROUP, ROW, COLUMN, FILTER = range(6)
_PACKED_CHANNELS = 16  # Small groups share a multiply, with zeros between their weights.


def _need(holds: Any, message: str, code: str = "attr") -> None:
    if not holds:
        raise MeaninglessCallError(code, message)


class Window:
    """Any conv as one of three dimensions."""

    def __init__(self, call: Call) -> None:
        (x, w, *bias), keywords = call.tensors, call.keywords
        rank, self.groups = len(x.shape) - 2, keywords["groups"]
        _need(
            1 <= rank <= 3 and len(w.shape) == rank + 2,
            "conv takes an input [N, C, ...] and weights [Cout, C / groups, ...] of 3 to 5 axes.",
            "rank",
        )
        given = {
            name: keywords[name] or (int(name != "paddings"),) * rank * (1 + (name == "paddings"))
            for name in ("strides", "dilations", "paddings")
        }
        for name, each, least in (("strides", 1, 1), ("dilations", 1, 1), ("paddings", 2, 0)):
            _need(
                len(given[name]) == each * rank and min(given[name]) >= least,
                f"{name} must be {each * rank} numbers from {least} up, not {list(given[name])}.",
            )
        self.filters, self.channels = w.shape[0] // self.groups, w.shape[1]
        _need(
            x.shape[1] == self.channels * self.groups,
            f"The input has {x.shape[1]} channels, and the weights take {self.channels} in each of "
            f"{self.groups} groups. Make them agree.",
            "shape",
        )
        _need(
            w.shape[0] % self.groups == 0,
            f"The {w.shape[0]} filters must be a multiple of groups.",
            "shape",
        )
        _need(
            all(b.shape == w.shape[:1] for b in bias),
            f"The bias must have the shape {w.shape[:1]}.",
            "shape",
        )
        _need(not keywords["transposed"], "PyPTO has no transposed conv. Leave it out.")
        self.size, self.kernel = pad_rank(x.shape[2:], 3), pad_rank(w.shape[2:], 3)
        self.strides, self.dilations = (
            pad_rank(given["strides"], 3),
            pad_rank(given["dilations"], 3),
        )
        pads = (0,) * (6 - 2 * rank) + given["paddings"]
        self.before, self.reach = (
            pads[::2],
            [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)],
        )
        axes = zip(self.size, pads[::2], pads[1::2], self.reach, self.strides, strict=True)
        self.result = tuple((n + a + b - reach) // stride + 1 for n, a, b, reach, stride in axes)
        _need(
            min(self.result) > 0,
            "The kernel is larger than the padded input. Pad it more.",
            "shape",
        )
        self.result_shape = x.shape[0], w.shape[0], *self.result[3 - rank :]
        self.taps = prod(self.kernel[1:])
        self.packed = min(
            self.groups, max(1, _PACKED_CHANNELS // max(self.channels, self.filters, 1))
        )
        self.space = (
            self.packed * self.channels * self.kernel[0], x.shape[0] * self.result[0],
            ceil_div(self.groups, self.packed), *self.result[1:], self.packed * self.filters,
        )  # fmt: skip

    def patch(self, x: View, shape: Shape) -> tuple[Region, Shape]:
        spans = [
            (n - 1) * s + r
            for n, s, r in zip(shape[ROW:FILTER], self.strides[1:], self.reach[1:], strict=True)
        ]

        def index(at: Sequence[Array]) -> Any:
            (channel, tap), (image, plane) = (
                np.divmod(at[CHANNEL], self.kernel[0]),
                np.divmod(at[IMAGE], self.result[0]),
            )
            channel = channel + at[GROUP] * self.packed * self.channels
            places = [plane * self.strides[0] + tap * self.dilations[0] - self.before[0]]
            for axis, stride, before in zip(
                (ROW, COLUMN), self.strides[1:], self.before[1:], strict=True
            ):
                places.append(at[axis] + at[axis].min() * (stride - 1) - before)
            inside = [
                (place >= 0) & (place < n) for place, n in zip(places, self.size, strict=True)
            ]
            exists = (channel < x.shape[1]) & inside[0] & inside[1] & inside[2]
            return (image, channel, *places), exists

        image, channel, plane, row, column = x.strides
        sizes = (
            self.packed * self.channels,
            x.shape[0] * self.size[0],
            self.space[GROUP],
            *self.size[1:],
            1,
        )
        tile = shape[CHANNEL], 1, 1, *spans, 1
        region = picked(
            x, sizes, (channel, plane or image, channel * sizes[0], row, column, 0), tile, index
        )
        return replace(region, shape=with_extent(region.shape, CHANNEL, shape[CHANNEL])), tile

    def unfolded(self, patch: Array) -> Array:
        (down, across), (tall, wide) = self.strides[1:], self.dilations[1:]
        windows = sliding_window_view(
            patch.reshape(patch.shape[1], patch.shape[7], -1), self.reach[1:], (1, 2)
        )
        taps = windows[:, ::down, ::across, ::tall, ::wide].transpose(0, 3, 4, 1, 2)
        return np.asarray(taps.reshape(1, -1, 1, 1, 1, 1, 1, taps.shape[3], 1, taps.shape[4], 1, 1))

    def _filter(self, at: Sequence[Array]) -> tuple[Array, Array]:
        number = at[GROUP] * self.space[FILTER] + at[FILTER]
        return number, number < self.filters * self.groups

    def weights(self, w: View, shape: Shape) -> Region:
        def index(at: Sequence[Array]) -> Any:
            first = at[CHANNEL].min()
            channel, tap = np.divmod(
                at[CHANNEL] + first * (self.taps - 1), self.taps * self.kernel[0]
            )
            (group, channel), (number, exists) = np.divmod(channel, self.channels), self._filter(at)
            return (number, channel, *np.unravel_index(tap, self.kernel)), exists & (
                group == at[FILTER] // self.filters
            )

        depth = self.channels * self.kernel[0] * self.taps
        sizes = depth, 1, self.space[GROUP], 1, 1, self.space[FILTER]
        region = picked(w, sizes, (1, 0, depth * sizes[FILTER], 0, 0, depth), shape, index, True)
        return replace(region, view=replace(region.view, format="NZ"))  # As the library packs them.

    def bias(self, bias: View, shape: Shape) -> Region:
        sizes = 1, 1, self.space[GROUP], 1, 1, self.space[FILTER]
        return picked(
            bias,
            sizes,
            (0, 0, sizes[FILTER], 0, 0, 1),
            shape,
            lambda at: (self._filter(at)[:1], self._filter(at)[1]),
        )

    def output(self, y: View, shape: Shape) -> Region:
        def index(at: Sequence[Array]) -> Any:
            (image, plane), (number, exists) = (
                np.divmod(at[IMAGE], self.result[0]),
                self._filter(at),
            )
            return (image, number, plane, at[ROW], at[COLUMN]), exists

        image, channel, plane, row, column = y.strides
        return picked(
            y,
            (1, *self.space[1:]),
            (0, plane or image, channel * self.space[FILTER], row, column, channel),
            shape,
            index,
        )

    def pixels(self, most: int) -> tuple[int, int]:
        """A block of whole rows, or a piece of one."""
        columns = even_extent(self.result[2], most, 1)
        return even_extent(self.result[1], max(1, most // columns), 1), columns


def _rate(call: Call) -> str:
    return "hf32" if call.keywords["hf32"] and call.dtype is DType.FP32 else call.dtype


def in_3d(view: View) -> View:
    return view if len(view.shape) == 5 else in_3d(view.unsqueezed(2))


def as_stored(region: Region, device: Device) -> Region:
    """Where the library keeps images in blocks of channels, a load has nothing to convert."""
    is_blocked = "Conv" in device.library.formats
    return replace(region, view=replace(region.view, format="NZ")) if is_blocked else region


def _block(t: TileBuilder, job: Job, window: Window, shape: Shape) -> None:
    x, w, bias = cast(tuple[Any, ...], job.node.call.arguments)
    block, result = with_extent(shape, CHANNEL, 1), job.node.outputs[0]
    start = t.table("bias", window.bias(bias, block), "BT") if bias else None
    sums = t.sums("C", x.dtype, block, start, block)
    # The chip steps through whole blocks of channels, a few taps at a time, and so pads no step.
    pads_k = bool(x.dtype.bytes_of(shape[CHANNEL]) % job.device.memory.block_bytes)
    for channels in t.loop(CHANNEL, shape[CHANNEL], max(1, job.tile.k[0] // window.taps)):
        depth = channels * window.taps
        region, spanned = window.patch(in_3d(x), with_extent(shape, CHANNEL, channels))
        patch, filters = (
            t.load("patch", as_stored(region, job.device), "L1", spanned, spanned),
            (depth, 1, 1, 1, 1, shape[FILTER]),
        )
        weights = t.load("weights", window.weights(in_3d(w), filters), "L1", filters, filters)
        pixels = Spec((depth, *block[1:FILTER], 1), x.dtype)
        t.multiply(
            t.move("patch", patch, "L0A", window.unfolded, like=pixels, pads_k=pads_k),
            t.move("weights", weights, "L0B", pads_k=pads_k),
            sums,
            CHANNEL,
            _rate(job.node.call) == "hf32",
            pads_k=pads_k,
        )
    t.store(
        "C",
        sums,
        window.output(in_3d(result), block),
        partial(fixpipe, result.dtype, job.node.call.keywords["relu"]),
    )


def _write(job: Job) -> Iterator[Stage]:
    yield conv_stage(job, Window(job.node.call))


def conv_stage(job: Job, window: Window) -> Stage:
    t = job.builder()
    tile = clip(
        (window.space[CHANNEL], 1, 1, *window.pixels(job.tile.m[0]), job.tile.n[0]), window.space
    )
    classes = tile_classes(window.space, tile, partial(t.body, _block, t, job, window))
    return t.stage("cube", job.cores, tile, classes, tile_by_tile=True)


def conv_sizes(call: Call) -> Shape:
    window = Window(call)
    return prod(window.result[1:]), window.space[CHANNEL] * window.taps, window.space[FILTER]


def conv_tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    window, (pixels, depth, filters), unit = (
        Window(call),
        conv_sizes(call),
        device.cube.fractal_rows,
    )

    def rough_cycles(block: Shape) -> float:
        """Of the arithmetic or the moves to L0, with a fixed cost for each block."""
        (rows, columns), n = window.pixels(block[0]), block[1]
        count, m = (
            prod(map(ceil_div, window.space[1:], (1, 1, rows, columns, n))),
            round_up(rows * columns, unit),
        )
        moves = call.dtype.bytes_of(m + n) / device.cube.l0b_bytes_per_cycle
        return ceil_div(count, cores) * (
            depth * max(m * n / device.cube.rate(_rate(call)), moves) + 300
        )

    extents = 1024, 512, 256, 128, 64, 32, 16
    blocks = {
        (min(m, round_up(pixels, unit)), even_extent(filters, n, unit))
        for m in extents
        for n in extents
    }
    for slots in (2, 1):
        for m, n in sorted(
            (x for x in sorted(blocks) if 4 * prod(x) <= device.memory.l0c_bytes), key=rough_cycles
        ):
            most = device.memory.l0a_bytes // slots // call.dtype.bytes_of(max(m, n)) // unit * unit
            if most >= window.taps:
                channels = even_extent(window.space[CHANNEL], most // window.taps, 1)
                yield cube_tile(m, round_up(channels * window.taps, unit), n)


def _geometry(call: Call) -> Geometry:
    shape = Window(call).result_shape
    return Geometry((Spec(shape, call.keywords["out_dtype"] or call.dtype),), shape)


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    if call.keywords["out_dtype"] not in (None, call.dtype):
        yield Objection("dtype", f"conv gives its input's dtype, {call.dtype}. Cast after it.")


declare(Op(
    name="conv", family="conv", operands=("input_conv", "weight", "bias"), optional=("bias",),
    order=("input_conv", "weight", "out_dtype", "strides", "paddings", "dilations"), kinds="f",
    uniform=("input_conv", "weight"), geometry=_geometry, page=Page(dtypes=FLOATS, rank=(3, 5)),
    unit="cube", cube_tiled=True, algorithm=Algorithm(_write, conv_sizes, conv_tiles),
    cube_setter="set_conv_tile_shapes",
    objections=_objections,
    keywords={
        "out_dtype": dtype_keyword(), "strides": extents_keyword("(1, 1)"),
        "paddings": extents_keyword("(1, 1, 1, 1)"), "dilations": extents_keyword("(1, 1)"),
        "groups": Keyword(1, parse_count), "transposed": Keyword(False, parse_flag),
        "relu": Keyword(False, parse_flag), "hf32": Keyword(False, parse_flag),
    },
))  # fmt: skip
