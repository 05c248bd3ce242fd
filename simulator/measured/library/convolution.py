"""Convolutions and pools, with their gradients."""

from __future__ import annotations

from functools import partial
from itertools import product
from math import gcd, prod
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Shape, Spec
from ascendsim.simulator.measured.library.request import Request, Rules, need, shaped
from ascendsim.simulator.measured.workload import Workload

_CHANNEL_BLOCK = 16  # The library pools so many channels side by side.


def _unfolded(w: Spec, x: Spec, y: Spec) -> Spec:
    """FRACTAL_Z weights show only [filters, channels times taps], so the kernel is a cube."""
    if len(w.shape) != 2:
        return w
    rank = len(x.shape) - 2
    side = round((w.shape[1] / x.shape[1]) ** (1 / rank))
    need(
        x.shape[1] * side**rank == w.shape[1],
        f"packed weights of {w.shape} are no square kernel on {x.shape[1]} channels",
    )
    return Spec((y.shape[1], x.shape[1], *[side] * rank), w.dtype)


def _stride_and_padding(size: int, reach: int, result: int) -> tuple[int, int]:
    """The least stride that gives `result`, with the least padding; an even one if there is one."""
    near = (size - 1) // result
    strides = sorted({1, 2, *range(max(1, near - reach), near + reach + 2)})
    for stride, padding in product(strides, (*range(0, reach, 2), *range(1, reach, 2))):
        if size + padding >= reach and (size + padding - reach) // stride + 1 == result:
            return stride, padding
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
    groups = known.get("groups", max(1, x.shape[1] // w.shape[1]))
    return {"strides": strides, "paddings": paddings, "dilations": dilations, "groups": groups}


def _images(*tensors: Spec) -> None:
    for x in tensors:
        need(3 <= len(x.shape) <= 5, f"{x} is not [N, C, ...] in 1 to 3 dimensions")


def _two_floats(request: Request) -> tuple[Spec, Spec]:
    need(len(request.floats) > 1, "it needs two tensors of floats")
    return request.floats[0], request.floats[1]


def _conv(request: Request) -> Workload:
    x, y, bias = request.input(0), request.output, request.optional(2)
    _images(x, y)
    w = _unfolded(request.input(1, 2), x, y)
    bias = bias and Spec(w.shape[:1], bias.dtype)
    return request.call("conv", x, w, bias=bias, **_geometry(request, x, w, y))


def _input_grad(request: Request) -> Workload:
    """A profile lists the result's sizes first, and then the weights before dy."""
    (dy, w), dx = _two_floats(request), request.output
    dy, w = (dy, w) if request.input(0).dtype.kind == "f" else (w, dy)
    _images(dy, dx)
    w = _unfolded(w, dx, dy)
    return request.call("conv_input_grad", dy, w, shape=dx.shape, **_geometry(request, dx, w, dy))


def _weight_grad(request: Request) -> Workload:
    """A profile lists x, the result's sizes and dy."""
    dy, x = _two_floats(request)
    dy, x = (dy, x) if request.input(1).dtype.kind == "f" else (x, dy)
    _images(dy, x)
    dw = _unfolded(request.output, x, dy)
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
    "Conv Conv2D Conv3D DepthwiseConv2D": _conv,
    "ConvBackpropInput Conv2DBackpropInput Conv3DBackpropInput": _input_grad,
    "ConvBackpropFilter Conv2DBackpropFilter Conv3DBackpropFilter": _weight_grad,
    "MaxPool MaxPool3D MaxPoolWithArgmax MaxPool3DWithArgmax": partial(_pool, "max_pool"),
    "AvgPool AvgPool3D AdaptiveAvgPool2d AdaptiveAvgPool3d": partial(_pool, "avg_pool"),
    "MaxPoolGrad MaxPoolGradWithArgmax MaxPool3DGradWithArgmax": partial(
        _pool_grad, "max_pool_grad"
    ),
    "AvgPoolGrad AvgPoolV2Grad AvgPool3DGrad AdaptiveAvgPool2dGrad AdaptiveAvgPool3dGrad": partial(
        _pool_grad, "avg_pool_grad"
    ),
}
