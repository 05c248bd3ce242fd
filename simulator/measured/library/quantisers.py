"""Kernels that quantise or dequantise, alone or after a norm or an activation."""

from __future__ import annotations

from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.experts import routed_rows
from ascendsim.simulator.measured.library.request import Request, Rules, as_rows, need, shaped
from ascendsim.simulator.measured.workload import Workload


def _by_column(x: Spec) -> Spec:
    return Spec((1, x.shape[1]), DType.FP32)


def _note_codes(request: Request) -> None:
    if request.output.dtype is not DType.INT8:
        request.note(f"its {request.output.dtype} result costs what int8 does")


def _dynamic(request: Request) -> Workload:
    _note_codes(request)
    return request.call("dynamic_quant", request.input(0, 1))


def _static(request: Request) -> Workload:
    x = as_rows(request.input(0, 1))
    _note_codes(request)
    return request.call("static_quant", x, _by_column(x), _by_column(x))


def _dequantised(request: Request) -> Workload:
    x = as_rows(request.input(0, 1))
    return request.call("dequant", x, _by_column(x), out_dtype=request.output.dtype)


def _after_norm(terms: int, is_static: bool, request: Request) -> Workload:
    """The `terms` that it adds up come first, and then gamma."""
    gamma = shaped(request.input(terms, 1), 1, -1)
    x, *other = (shaped(y, -1, gamma.elements) for y in request.alike(terms))
    scale = _by_column(x) if is_static else None
    _note_codes(request)
    return request.call("rms_norm_quant", x, gamma, other[0] if other else None, scale, scale)


def _after_swiglu(request: Request) -> Workload:
    """With a list of groups, it leaves out the rows past the last of them."""
    x = as_rows(request.input(0, 1))
    need(x.elements == 2 * request.output.elements, f"{request.output} is not half of {x}")
    groups = [y for y in request.tensors[1:] if y.dtype is DType.INT64]
    if groups:
        x = Spec((routed_rows(request, x.shape[0], groups[0].shape[0]), x.shape[1]), x.dtype)
    _note_codes(request)
    if x.dtype.kind == "f":
        return request.call("swiglu_quant", x)
    return request.call("swiglu_quant", x, _by_column(x), Spec((x.shape[0], 1), DType.FP32))


RULES: Rules = {
    "DynamicQuant DynamicQuantKernel": _dynamic,
    "AscendQuant Quantize AtbQuantPerChannelKernel": _static,
    "AscendAntiQuant AscendDequant Dequantize DequantBias": _dequantised,
    "RmsNormQuant RmsNormQuantKernel": partial(_after_norm, 1, True),
    "RmsNormDynamicQuant": partial(_after_norm, 1, False),
    "AddRmsNormQuant RmsPreNormQuantKernel": partial(_after_norm, 2, True),
    "DequantSwigluQuant SwiGluQuant SwiGluQuantKernel": _after_swiglu,
}
