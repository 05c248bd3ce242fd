"""Resizing images. Each new pixel is picked from the old ones, with all its channels."""

from __future__ import annotations

from functools import partial
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.request import Request, Rules, need, shaped
from ascendsim.simulator.measured.workload import Workload


def _pixels(request: Request) -> tuple[Spec, int, int]:
    """The input as [pixels, channels], the result's pixels, and how many axes change."""
    x, y = request.input(0, 3), request.output
    same = len(x.shape) == len(y.shape) and x.shape[0] == y.shape[0]
    need(
        same and (x.shape[1] == y.shape[1] or x.shape[-1] == y.shape[-1]), f"{y} is no resized {x}"
    )
    channels = x.shape[1 if x.shape[1] == y.shape[1] else -1]
    changed = sum(a != b for a, b in zip(x.shape, y.shape, strict=True))
    request.note("the channels of a pixel lie side by side")
    return shaped(x, -1, channels), prod(y.shape) // channels, changed


def _taps(pixels: int, count: int) -> tuple[Spec, Spec]:
    return Spec((pixels, count), DType.INT32), Spec((pixels, count), DType.FP32)


def _resize(is_linear: bool, request: Request) -> Workload:
    x, pixels, axes = _pixels(request)
    if is_linear:
        return request.call("resize_linear", x, *_taps(pixels, 2**axes))
    return request.call("index_select", x, Spec((pixels,), DType.INT32), dim=0)


def _resize_grad(is_linear: bool, request: Request) -> Workload:
    dy, pixels, axes = _pixels(request)
    taps = _taps(dy.shape[0], 2**axes if is_linear else 1)
    return request.call("resize_grad", dy, *taps, pixels=pixels)


RULES: Rules = {
    "ResizeNearestNeighbor UpsampleNearest UpsampleNearest3d": partial(_resize, False),
    "ResizeBilinear UpsampleBilinear2d": partial(_resize, True),
    "ResizeNearestNeighborV2Grad UpsampleNearest2dGrad UpsampleNearest3dGrad": partial(
        _resize_grad, False
    ),
    "ResizeBilinearV2Grad UpsampleBilinear2dGrad": partial(_resize_grad, True),
}
