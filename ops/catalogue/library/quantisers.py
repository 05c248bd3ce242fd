"""Quantising to int8 and back, alone and fused with what comes before it. Tensors are rows."""

from __future__ import annotations

from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.fused.composites import normalised, widened
from ascendsim.ops.catalogue.library.declaring import ANYTHING, library_op
from ascendsim.ops.ir.binding import bind, make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Shape, View

_EPSILON = 1e-6


def quantised_by_row(graph: Builder, x: View) -> tuple[View, ...]:
    return graph.add(make_call(find_op("dynamic_quant"), x))


@library_op("elementwise")
def static_quant(graph: Builder, x: View, scale: View, offset: View) -> View:
    # No instruction casts fp32 to int8. Rounding comes first, so the later hops are exact.
    wide = graph("add", graph("mul", widened(graph, x), scale), offset)
    codes = graph("cast", wide, out_dtype=DType.INT16, mode="RINT", satmode="ON")
    return graph("cast", graph.cast(codes, DType.FP16), out_dtype=DType.INT8, satmode="ON")


@library_op("elementwise", "out_dtype")
def dequant(graph: Builder, x: View, scale: View, out_dtype: DType) -> View:
    return graph.cast(graph("mul", widened(graph, x), scale), out_dtype)


@library_op("normalisation", "unquantised", optional=("other", "scale", "offset", "second_scale"))
def rms_norm_quant(
    graph: Builder, x: View, gamma: View, other: View | None, scale: View | None,
    offset: View | None, second_scale: View | None, unquantised: tuple[DType, ...] | None,
) -> tuple[View, ...]:  # fmt: skip
    """The codes, which without `scale` have one for each row; with `other`, the sum; further
    codes by `second_scale`; and the norm itself in each dtype of `unquantised`."""
    total = graph("add", widened(graph, x), widened(graph, other)) if other else widened(graph, x)
    residual = [graph.cast(total, x.dtype)] if other else []
    result = normalised(graph, total, gamma, _EPSILON)

    def quantised(by: View | None) -> tuple[View, ...]:
        if by and offset:
            return (static_quant(graph, result, by, offset),)
        return quantised_by_row(graph, graph("mul", result, by) if by else result)

    first, second = quantised(scale), quantised(second_scale) if second_scale else ()
    return *first, *residual, *second, *(graph.cast(result, dtype) for dtype in unquantised or ())


@library_op("reduction", optional=("scale", "token_scale"))
def swiglu_quant(
    graph: Builder, x: View, scale: View | None, token_scale: View | None
) -> tuple[View, ...]:
    """The scales turn a matmul's whole sums into floats."""
    half = x.shape[1] // 2

    def side(start: int) -> View:
        wide = widened(graph, x.narrowed(1, start, half))
        wide = graph("mul", wide, scale.narrowed(1, start, half)) if scale else wide
        return graph("mul", wide, token_scale) if token_scale else wide

    return quantised_by_row(graph, graph("mul", graph("silu", side(0)), side(half)))


@library_op(
    "matmul",
    "group_sizes b_trans",
    replace(ANYTHING, takes_nz=True),
    cube_tiled=True,
    uniform=("x", "w"),
)
def grouped_swiglu_quant(
    graph: Builder, x: View, w: View, scale: View, token_scale: View, group_sizes: Shape,
    b_trans: bool | None,
) -> tuple[View, ...]:  # fmt: skip
    keywords = {"group_sizes": group_sizes, "b_trans": bool(b_trans), "out_dtype": DType.FP32}
    operands = {"x": x, "w": w, "scale": scale, "token_scale": token_scale}
    (sums,) = graph.add(bind(find_op("grouped_matmul"), (), operands | keywords)[0])
    return graph.add(make_call(find_op("swiglu_quant"), sums))
