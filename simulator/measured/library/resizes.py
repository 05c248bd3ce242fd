"""Resizing images. Each new pixel is picked from the old ones, for all planes at once."""

from __future__ import annotations

from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.tensors import Spec, ceil_div
from ascendsim.simulator.measured.library.request import Request, Rules, shaped
from ascendsim.simulator.measured.workload import Workload


def _resize(is_linear: bool, is_gradient: bool, request: Request) -> Workload:
    x, y = request.input(0, 3), request.output
    same = len(x.shape) == len(y.shape) and x.shape[0] == y.shape[0]
    need(
        same and (x.shape[1] == y.shape[1] or x.shape[-1] == y.shape[-1]), f"{y} is no resized {x}"
    )
    planes = x.shape[0] * x.shape[1 if x.shape[1] == y.shape[1] else -1]
    taps = 2 ** sum(a != b for a, b in zip(x.shape, y.shape, strict=True)) if is_linear else 1
    if is_gradient:  # It takes the same taps the other way.
        taps = ceil_div(taps * x.elements, y.elements)
    request.note("the channels and images of a pixel lie side by side")
    rows, pixels = shaped(x, -1, planes), y.elements // planes
    if taps == 1:
        return request.call("index_select", rows, Spec((pixels,), DType.INT32), dim=0)
    places, weights = (Spec((pixels, taps), dtype) for dtype in (DType.INT32, DType.FP32))
    return request.call("resample", rows, places, weights)


RULES: Rules = {
    "ResizeNearestNeighbor UpsampleNearest UpsampleNearest3d": partial(_resize, False, False),
    "ResizeBilinear UpsampleBilinear2d": partial(_resize, True, False),
    "ResizeNearestNeighborV2Grad UpsampleNearest2dGrad UpsampleNearest3dGrad": partial(
        _resize, False, True
    ),
    "ResizeBilinearV2Grad UpsampleBilinear2dGrad": partial(_resize, True, True),
}
