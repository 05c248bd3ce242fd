"""conv's two gradients, with its own patches and blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.convolution import (
    CHANNEL,
    COLUMN,
    FILTER,
    GROUP,
    IMAGE,
    ROW,
    Window,
    as_stored,
    conv_sizes,
    conv_stage,
    conv_tiles,
    in_3d,
)
from ascendsim.ops.catalogue.library.declaring import library_op, plain_keywords
from ascendsim.ops.catalogue.library.moves import zeroed
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile, even_extent
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import PARTS, Call, MeaninglessCallError, Op, find_op
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, CubeWork, Picks, Region, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, clip, round_up
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes

_CONV = find_op("conv")
_KEYWORDS = "shape strides paddings dilations groups hf32"  # `shape` is the result's.


def _forward(call: Call, x: Shape, w: Shape) -> Call:
    keywords = {name: given for name, given in call.keywords.items() if name != "shape"}
    forward = make_call(_CONV, Spec(x, call.dtype), Spec(w, call.dtype), **keywords)
    if (wanted := Window(forward).result_shape) != (dy := call.tensors[0].shape):
        message = f"This conv gives {wanted}, so its gradient cannot be {dy}. Check its strides."
        raise MeaninglessCallError("shape", message)
    return forward


def _backward(call: Call) -> Call:
    """The conv that gives dx: over dy with zeros between its elements, and the weights turned."""
    (dy, w), dx, groups = call.tensors, call.keywords["shape"], call.keywords["groups"]
    forward, rank = Window(_forward(call, dx, w.shape)), len(dx) - 2
    sizes, paddings = [], list[int]()
    for axis in range(-rank, 0):
        sizes.append((dy.shape[axis] - 1) * forward.strides[axis] + 1)
        before = forward.before[axis]
        paddings += forward.reach[axis] - 1 - before, dx[axis] + before - sizes[-1]
    return make_call(
        _CONV, Spec((*dy.shape[:2], *sizes), dy.dtype),
        Spec((dx[1], w.shape[0] // groups, *w.shape[2:]), w.dtype), paddings=tuple(paddings),
        **{name: call.keywords[name] for name in ("dilations", "groups", "hf32")},
    )  # fmt: skip


class _Backward(Window):
    """The zeros are put in on the way to L1, so they are multiplied but never read."""

    def __init__(self, call: Call) -> None:
        super().__init__(_backward(call))
        self._gaps = (1, 1, *call.keywords["strides"])[-3:]

    def patch(self, x: View, shape: Shape) -> tuple[Region, Shape]:
        region, tile = super().patch(x, shape)
        spaced = cast(Picks, region.picks).index

        def index(at: Sequence[Array]) -> Any:
            (image, channel, *places), exists = spaced(at)
            pairs = [np.divmod(*pair) for pair in zip(places, self._gaps, strict=True)]
            for _, rest in pairs:
                exists = exists & (rest == 0)
            return (image, channel, *(place for place, _ in pairs)), exists

        read = tuple(map(ceil_div, region.shape, (1, 1, 1, *self._gaps[1:], 1)))
        return replace(region, shape=read, picks=Picks(x, index)), tile

    def weights(self, w: View, shape: Shape) -> Region:
        region = super().weights(w, shape)
        turned = cast(Picks, region.picks).index

        def index(at: Sequence[Array]) -> Any:
            (number, channel, *taps), exists = turned(at)
            group, member = np.divmod(number, self.filters)
            flipped = (size - 1 - tap for size, tap in zip(self.kernel, taps, strict=True))
            return (group * self.channels + channel, member, *flipped), exists

        return replace(region, picks=Picks(w, index))


def _write_dx(job: Job) -> Iterator[Stage]:
    call = job.node.call
    as_conv = make_call(_CONV, *call.arguments, hf32=call.keywords["hf32"])
    yield conv_stage(replace(job, node=replace(job.node, call=as_conv)), _Backward(call))


def _dw_window(call: Call) -> Window:
    return Window(_forward(call, call.tensors[1].shape, call.keywords["shape"]))


def _over_pixels(patch: Array, dy: Array) -> Array:
    products = patch.astype(np.float32) * dy.astype(np.float32)
    return np.asarray(products.sum((2 * ROW + 1, 2 * COLUMN + 1), keepdims=True))


def _dw_block(t: TileBuilder, job: Job, window: Window, shape: Shape) -> None:
    (dy, x), call = cast(tuple[Any, ...], job.node.call.arguments), job.node.call
    depth, filters = shape[CHANNEL] * window.taps, shape[FILTER]
    block = depth, 1, 1, 1, 1, filters
    rate = "hf32" if call.keywords["hf32"] and x.dtype is DType.FP32 else x.dtype
    sums, (tall, wide) = t.sums("dW", x.dtype, block, frame=block), window.pixels(job.tile.k[0])
    for _ in t.loop(IMAGE, shape[IMAGE], 1):
        for rows in t.loop(ROW, shape[ROW], tall):
            for columns in t.loop(COLUMN, shape[COLUMN], wide):
                region, spanned = window.patch(in_3d(x), (shape[CHANNEL], 1, 1, rows, columns, 1))
                patch = t.load("patch", as_stored(region, job.device), "L1", spanned, spanned)
                some = 1, 1, 1, rows, columns, filters
                slopes = t.load(
                    "dY", as_stored(window.output(in_3d(dy), some), job.device), "L1", some, some
                )
                unfolded = Spec((depth, 1, 1, rows, columns, 1), x.dtype)
                reads = (
                    t.move("patch", patch, "L0A", window.unfolded, like=unfolded),
                    t.move("dY", slopes, "L0B", summed=FILTER),
                )
                work = CubeWork(rate, x.dtype, depth, rows * columns, filters)
                t.emit("mmad", "CUBE", reads, sums, _over_pixels, (work,), np.add)
    total = replace(window.weights(in_3d(job.node.outputs[0]), block), weights=False)
    t.emit("store dW", "FIXP", (sums,), total, combine=np.add)


def _write_dw(job: Job) -> Iterator[Stage]:
    """Where the weights give too few blocks, the cores share the images and add atomically."""
    window, t = _dw_window(job.node.call), job.builder()
    space, channels, filters = window.space, max(1, job.tile.m[0] // window.taps), job.tile.n[0]
    blocks = ceil_div(space[CHANNEL], channels) * space[GROUP] * ceil_div(space[FILTER], filters)
    images = ceil_div(space[IMAGE], ceil_div(2 * job.cores, blocks))
    tile = clip((channels, images, 1, space[ROW], space[COLUMN], filters), space)
    classes = tile_classes(space, tile, partial(t.body, _dw_block, t, job, window))
    yield t.stage("cube", job.cores, tile, classes, tile_by_tile=True)


def _dw_sizes(call: Call) -> Shape:
    """A tile's m is input channels times taps, its k pixels, and its n filters."""
    window = _dw_window(call)
    return window.space[CHANNEL] * window.taps, prod(window.result[1:]), window.space[FILTER]


def _dw_tiles(call: Call, device: Device, cores: int) -> Iterator[CubeTile]:
    window, unit = _dw_window(call), device.cube.fractal_rows
    for tall, wide in ((256, 128), (128, 256), (128, 128), (64, 64), (32, 32), (16, 16)):
        channels = even_extent(window.space[CHANNEL], max(1, tall // window.taps), 1)
        m, n = round_up(channels * window.taps, unit), even_extent(window.space[FILTER], wide, unit)
        pixels = device.memory.l0a_bytes // 2 // call.dtype.bytes_of(max(m, n)) // unit * unit
        yield cube_tile(m, max(unit, pixels), n)


def _part(name: str, algorithm: Algorithm) -> Op:
    PARTS[name] = replace(
        _CONV, name=name, operands=("dy", "other"), optional=(), uniform=("dy", "other"), order=(),
        keywords=plain_keywords(_KEYWORDS), objections=None, algorithm=algorithm, listed=False,
    )  # fmt: skip
    return PARTS[name]


_DX = _part("conv's input gradient", Algorithm(
    _write_dx, lambda call: conv_sizes(_backward(call)),
    lambda call, device, cores: conv_tiles(_backward(call), device, cores),
))  # fmt: skip
_DW = _part("conv's weight gradient", Algorithm(_write_dw, _dw_sizes, _dw_tiles))


@library_op("conv", _KEYWORDS, cube_tiled=True, uniform=("dy", "w"), kinds="f")
def conv_input_grad(graph: Builder, dy: View, w: View, **keywords: Any) -> View:
    Window(_backward(make_call(_DX, dy, w, **keywords)))  # It refuses shapes that disagree.
    dx = graph.allocate(Spec(keywords["shape"], dy.dtype))
    graph.place(_DX, [dy, w], [dx], dx.shape, **keywords)
    return dx


@library_op("conv", _KEYWORDS, cube_tiled=True, uniform=("dy", "x"), kinds="f")
def conv_weight_grad(graph: Builder, dy: View, x: View, **keywords: Any) -> View:
    _dw_window(make_call(_DW, dy, x, **keywords))  # It refuses shapes that disagree.
    total = zeroed(graph, keywords["shape"], DType.FP32)
    graph.place(_DW, [dy, x], [total], total.shape, **keywords)
    return graph.cast(total, x.dtype)
