"""Convolutions and pools, with their gradients."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import gcd, prod
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, shape_text
from ascendsim.simulator.measured.library.request import Request, Rules, read_as, shaped
from ascendsim.simulator.measured.workload import Workload

_CHANNEL_BLOCK = 16  # The library pools so many channels side by side.
_LONGEST_KERNEL = 4096


def _kernel(request: Request, taps: int, sizes: Shape) -> Shape:
    """A cube if there is one, or else a square or a line on the last axes."""
    axes = [axis for axis, n in enumerate(sizes) if n > 1 or max(sizes) == 1]
    rank = next(n for n in range(len(axes), 0, -1) if round(taps ** (1 / n)) ** n == taps)
    side = round(taps ** (1 / rank))
    kernel = tuple(side if axis in axes[-rank:] else 1 for axis in range(len(sizes)))
    if rank < len(axes):
        request.note(f"its kernel of {taps} taps is {shape_text(kernel)}")
    return kernel


def _unfolded(request: Request, w: Spec, x: Spec, y: Spec) -> Spec:
    """As [filters, channels of a group, kernel...].

    FRACTAL_Z shows only [filters of a group, all channels times taps]. Small groups are merged
    there, with zeros between their weights.
    """
    channels, filters = x.shape[1], y.shape[1]
    if len(w.shape) == 2:
        groups = ceil_div(filters, w.shape[0])
        channels, filters = (ceil_div(n, groups) for n in (channels, filters))
        taps = shaped(w, w.shape[0], groups * channels, -1).shape[2]
        w = read_as(w, (groups * filters, channels, *_kernel(request, taps, x.shape[2:])))
    need(
        w.shape[0] == y.shape[1] and x.shape[1] % w.shape[1] == 0 and x.shape[0] == y.shape[0],
        f"weights of {w.shape} do not take {x.shape} to {y.shape}",
    )
    return w


def _stride_and_padding(size: int, reach: int, result: int) -> tuple[int, int]:
    """The least stride that gives `result`, with the least padding; an even one if there is one."""
    need(reach <= _LONGEST_KERNEL, f"a kernel of {reach:,} taps is not modelled")
    if size == reach * result:  # It cuts the image into patches.
        return reach, 0
    near = (size - 1) // result
    strides = sorted({1, 2, *range(max(1, near - reach), near + reach + 2)})
    for stride in strides:
        least = (result - 1) * stride + reach - size
        if paddings := range(max(0, least), min(reach, least + stride)):
            return stride, min(paddings[:2], key=lambda padding: padding % 2)
    raise InputError(f"no stride takes a kernel of {reach} over {size} to {result}")


def _geometry(request: Request, x: Spec, w: Spec, y: Spec) -> dict[str, Any]:
    rank, known = len(x.shape) - 2, request.attributes
    need(len(x.shape) == len(w.shape) == len(y.shape), f"{x}, {w} and {y} differ in rank")
    dilations = tuple(known.get("dilations", (1,) * rank))
    if "strides" in known:
        strides, paddings = known["strides"], known.get("paddings", (0, 0) * rank)
    else:
        request.note("it has the least stride and padding that give its shapes, and no dilation")
        reaches = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=False)]
        strides, totals = zip(
            *map(_stride_and_padding, x.shape[2:], reaches, y.shape[2:]), strict=True
        )
        paddings = [side for n in totals for side in (n // 2, n - n // 2)]
    groups = x.shape[1] // w.shape[1]
    return {"strides": strides, "paddings": paddings, "dilations": dilations, "groups": groups}


def _images(*tensors: Spec) -> None:
    for x in tensors:
        need(3 <= len(x.shape) <= 5, f"{x} is not [N, C, ...] in 1 to 3 dimensions")


def _two_floats(request: Request, dy_first: bool) -> tuple[Spec, Spec]:
    """dy and the other tensor, without the list of the result's sizes."""
    need(len(request.floats) > 1, "it needs two tensors of floats")
    first, second = request.floats[:2]
    need(min(len(first.shape), len(second.shape)) > 1, "it needs two tensors of 2 axes or more")
    return (first, second) if dy_first else (second, first)


def _conv(request: Request) -> Workload:
    x, y, bias = request.input(0), request.output, request.optional(2)
    _images(x, y)
    w = _unfolded(request, request.input(1, 2), x, y)
    bias = bias and read_as(bias, w.shape[:1])
    return request.call("conv", x, w, bias=bias, **_geometry(request, x, w, y))


def _depthwise(request: Request) -> Workload:
    """Plain weights may be [filters for a channel, channels, kernel...]."""
    x, w = request.input(0), request.input(1, 2)
    w = w if len(w.shape) == 2 else shaped(w, -1, 1, *w.shape[2:])
    return _conv(replace(request, inputs=[x, w, request.optional(2)]))


def _input_grad(dy_first: bool, request: Request) -> Workload:
    (dy, w), dx = _two_floats(request, dy_first), request.output
    _images(dy, dx)
    w = _unfolded(request, w, dx, dy)
    return request.call("conv_input_grad", dy, w, shape=dx.shape, **_geometry(request, dx, w, dy))


def _weight_grad(dy_first: bool, request: Request) -> Workload:
    (dy, x), dw = _two_floats(request, dy_first), request.output
    _images(dy, x)
    need(len(dw.shape) > 1, f"its result {dw} is no kernel")
    dw = _unfolded(request, dw, x, dy)
    return request.call("conv_weight_grad", dy, x, shape=dw.shape, **_geometry(request, x, dw, dy))


def _in_blocks(x: Spec, y: Spec) -> tuple[Spec, Spec]:
    """As [planes, sizes..., a block of channels]."""
    _images(x, y)
    need(len(x.shape) == len(y.shape), f"{x} and {y} differ in rank")
    if x.shape[1] != y.shape[1]:  # The channels are last already.
        need(x.shape[-1] == y.shape[-1], f"{x} and {y} differ in channels")
        return x, y
    block = gcd(prod(x.shape[:2]), _CHANNEL_BLOCK)
    return shaped(x, -1, *x.shape[2:], block), shaped(y, -1, *y.shape[2:], block)


def _window(request: Request, sizes: Shape, results: Shape) -> dict[str, Shape]:
    known = request.attributes
    if "kernel" not in known:
        request.note("its windows are the least that cover the input, with no padding")
        strides = tuple(max(1, n // m) for n, m in zip(sizes, results, strict=True))
        kernel = tuple(n - (m - 1) * s for n, m, s in zip(sizes, results, strides, strict=True))
        need(min(kernel) > 0, f"no window takes {sizes} to {results}")
        return {"kernel": kernel, "strides": strides, "paddings": (0, 0) * len(sizes)}
    kernel = tuple(known["kernel"])
    strides = tuple(known.get("strides") or kernel)
    paddings = list(known.get("paddings") or (0, 0) * len(sizes))
    need(
        2 * len(kernel) == 2 * len(strides) == len(paddings) == 2 * len(sizes),
        f"it needs a kernel, a stride and two paddings for each of its {len(sizes)} axes",
    )
    for axis, (n, m, k, s) in enumerate(zip(sizes, results, kernel, strides, strict=True)):
        # In ceil mode the last window hangs over the padding.
        least = (m - 1) * s + k - n - paddings[2 * axis]
        paddings[2 * axis + 1] = max(paddings[2 * axis + 1], least)
    return {"kernel": kernel, "strides": strides, "paddings": tuple(paddings)}


def _pool(name: str, request: Request) -> Workload:
    x, y = request.input(0), request.output
    if name == "avg_pool" and len(x.shape) > 2 and y.elements == prod(x.shape[:2]):
        return request.call("mean", shaped(x, y.elements, -1), dim=(1,))
    x, y = _in_blocks(x, y)
    return request.call(name, x, **_window(request, x.shape[1:-1], y.shape[1:-1]))


def _pool_grad(name: str, request: Request) -> Workload:
    need(request.floats, "it needs a tensor of floats")
    x, dy = _in_blocks(request.output, min(request.floats, key=lambda x: x.elements))
    window = _window(request, x.shape[1:-1], dy.shape[1:-1])
    mask = [Spec((*window["kernel"], *dy.shape), DType.BOOL)] * (name == "max_pool_grad")
    return request.call(name, dy, *mask, shape=x.shape, **window)


RULES: Rules = {
    "Conv Conv2D Conv3D": _conv,
    "DepthwiseConv2D": _depthwise,
    "ConvBackpropInput Conv2DTranspose Conv3DTranspose": partial(_input_grad, True),
    "Conv2DBackpropInput Conv3DBackpropInput": partial(_input_grad, False),
    "ConvBackpropFilter": partial(_weight_grad, True),
    "Conv2DBackpropFilter Conv3DBackpropFilter": partial(_weight_grad, False),
    "AdaptiveMaxPool2d AdaptiveMaxPool3d": partial(_pool, "max_pool"),
    "MaxPoolV3Grad MaxPool3DGrad": partial(_pool_grad, "max_pool_grad"),
    "MaxPool MaxPool3D MaxPoolWithArgmax MaxPool3DWithArgmax": partial(_pool, "max_pool"),
    "AvgPool AvgPool3D AdaptiveAvgPool2d AdaptiveAvgPool3d": partial(_pool, "avg_pool"),
    "MaxPoolGrad MaxPoolGradWithArgmax MaxPool3DGradWithArgmax": partial(
        _pool_grad, "max_pool_grad"
    ),
    "AvgPoolGrad AvgPoolV2Grad AvgPool3DGrad AdaptiveAvgPool2dGrad AdaptiveAvgPool3dGrad": partial(
        _pool_grad, "avg_pool_grad"
    ),
}
