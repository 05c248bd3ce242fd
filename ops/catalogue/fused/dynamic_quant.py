"""Quantisation to int8 with a scale for each row, alone or after a residual add and a norm."""

from __future__ import annotations

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import FLOATS, parse_real
from ascendsim.ops.catalogue.fused.composites import (
    divided,
    float_weights,
    norm_geometry,
    normalised,
    widened,
)
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    BROADCASTS,
    Call,
    Geometry,
    Keyword,
    MeaninglessCallError,
    Op,
    Page,
    declare,
)
from ascendsim.ops.ir.tensors import Spec, View

_LARGEST_CODE = 127.0
_LEAST_PEAK = 2.0**-119  # 127 over this is still finite, so a row of zeros gives zeros.


def _quantised(graph: Builder, x: View) -> tuple[View, View]:
    """Codes and scales such that x is about code * scale."""
    peak = graph("amax", graph("abs", x), dim=-1, keepdim=True)
    factor = divided(graph, _LARGEST_CODE, graph("maximum", peak, _LEAST_PEAK))
    # No instruction casts fp32 to int8. Rounding comes first, so the later hops are exact.
    codes = graph("cast", graph("mul", x, factor), out_dtype=DType.INT16, mode="RINT")
    codes = graph.cast(graph.cast(codes, DType.FP16), DType.INT8)
    return codes, divided(graph, peak, _LARGEST_CODE)


def _dynamic_quant(graph: Builder, x: View) -> tuple[View, View]:
    return _quantised(graph, widened(graph, x, 1))


def _add_rms_norm_dynamic_quant(
    graph: Builder, x1: View, x2: View, gamma: View, smooth_scale1: View | None,
    smooth_scale2: View | None, beta: View | None, epsilon: float,
) -> tuple[View, ...]:  # fmt: skip
    """Codes, their scales and the sum; then the codes and scales of a second smoothing, if any."""
    total = graph("add", widened(graph, x1, 1), widened(graph, x2, 1))
    residual, rank = graph.cast(total, x1.dtype), len(total.shape)
    normed = normalised(graph, total, gamma, epsilon)
    normed = graph("add", normed, widened(graph, beta, rank)) if beta else normed

    def smoothed(by: View | None) -> tuple[View, View]:
        return _quantised(graph, graph("mul", normed, widened(graph, by, rank)) if by else normed)

    return *smoothed(smooth_scale1), residual, *(smoothed(smooth_scale2) if smooth_scale2 else ())


def _geometry(call: Call) -> Geometry:
    shape = call.tensors[0].shape
    outputs = Spec(shape, DType.INT8), Spec(shape[:-1], DType.FP32)
    return norm_geometry(call)._replace(outputs=outputs)


def _geometry_with_the_sum(call: Call) -> Geometry:
    *_, first, second, _ = call.arguments
    if second and not first:
        raise MeaninglessCallError("attr", "smooth_scale2 needs smooth_scale1. Give that too.")
    alone, x = _geometry(call), call.tensors[0]
    outputs = *alone.outputs, Spec(x.shape, x.dtype), *(alone.outputs if second else ())
    return alone._replace(outputs=outputs)


declare(
    Op(
        name="dynamic_quant", family="reduction", operands=("x",), kinds="f",
        geometry=_geometry, page=Page(dtypes=FLOATS), expand=_dynamic_quant,
    )
)  # fmt: skip
_BY_COLUMN = "smooth_scale1", "smooth_scale2", "beta"
declare(
    Op(
        name="add_rms_norm_dynamic_quant", family="normalisation", kinds="f",
        operands=("x1", "x2", "gamma", *_BY_COLUMN), optional=_BY_COLUMN, uniform=("x1", "x2"),
        order=("x1", "x2", "gamma", "epsilon"), keywords={"epsilon": Keyword(1e-6, parse_real)},
        geometry=_geometry_with_the_sum, page=Page(dtypes=FLOATS),
        expand=_add_rms_norm_dynamic_quant, objections=float_weights, in_kernel=BROADCASTS,
    )
)  # fmt: skip
