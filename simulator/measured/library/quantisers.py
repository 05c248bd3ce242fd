"""Kernels that quantise or dequantise, alone or after a norm or an activation."""

from __future__ import annotations

from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.experts import routed_rows
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    as_rows,
    read_as,
    shaped,
)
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


def _quantises_twice(request: Request) -> bool:
    """The fourth and fifth inputs are the two scales. torch_npu allocates the second result even
    where the kernel does not write it, so its shape alone does not tell."""
    first, second, x = request.optional(3), request.optional(4), request.input(0)
    codes = [y for y in request.outputs if y.dtype.bits <= 8 and y.elements == x.elements]
    return len(codes) > 1 and first is not None and first == second


def _unquantised(request: Request, has_sum: bool) -> tuple[DType, ...]:
    """The dtypes in which the kernel also writes the norm itself."""
    x = request.input(0)
    whole = [y.dtype for y in request.outputs if y.shape == x.shape and y.dtype.bits > 8]
    found = [dtype for dtype in whole if dtype.kind == "f"]
    if has_sum and x.dtype in found:
        found.remove(x.dtype)
    return tuple(found)


def _after_norm(terms: int, is_static: bool, request: Request) -> Workload:
    """The `terms` that it adds up come first, and then gamma."""
    gamma = shaped(request.input(terms, 1), 1, -1)
    x, *other = (shaped(y, -1, gamma.elements) for y in request.alike(terms))
    scale = _by_column(x) if is_static else None
    second_scale = _by_column(x) if _quantises_twice(request) else None
    _note_codes(request)
    return request.call(
        "rms_norm_quant", x, gamma, other[0] if other else None, scale, scale, second_scale,
        unquantised=_unquantised(request, has_sum=bool(other)) or None,
    )  # fmt: skip


def _after_added_norm(request: Request) -> Workload:
    """After x1, x2 and gamma come two smoothing scales and beta, each of which may be absent."""
    row = request.input(2, 1).elements
    x1, x2 = (shaped(x, -1, row) for x in request.alike(2))
    gamma, first, second, beta = (
        x and shaped(x, 1, row) for x in map(request.optional, range(2, 6))
    )
    optional = {
        "smooth_scale1": first,
        "smooth_scale2": second if _quantises_twice(request) else None,
        "beta": beta,
    }
    given = {name: x for name, x in optional.items() if x}
    return request.call("add_rms_norm_dynamic_quant", x1, x2, gamma, **given).writing(0, 3, 2)


def _after_swiglu(request: Request) -> Workload:
    """With a list of groups, it leaves out the rows past the last of them."""
    x = as_rows(request.input(0, 1))
    need(x.elements == 2 * request.output.elements, f"{request.output} is not half of {x}")
    groups = [y for y in request.tensors[1:] if y.dtype in (DType.INT32, DType.INT64)]
    if groups:
        x = read_as(x, (routed_rows(request, x.shape[0], groups[0].shape[0]), x.shape[1]))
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
    "AddRmsNormDynamicQuant": _after_added_norm,
    "AddRmsNormDynamicQuantV2": partial(_after_norm, 2, False),
    "DequantSwigluQuant SwiGluQuant SwiGluQuantKernel": _after_swiglu,
}
