"""Quantising to int8 and back, alone and fused with what comes before it. Tensors are rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError
from ascendsim.ops.catalogue.cube.matmul_kinds import GROUPED_MATMUL, experts_may_mix
from ascendsim.ops.catalogue.cube.numbers import Numbers
from ascendsim.ops.catalogue.fused.composites import normalised, widened
from ascendsim.ops.catalogue.library.declaring import library_op, listed_op
from ascendsim.ops.catalogue.signatures import (
    EPSILON,
    FLOAT_PAGE,
    by_column,
    extents,
    floats,
    is_plain_float,
    operand,
    refuse,
)
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Argument, Call, Keyword, everywhere, find_op
from ascendsim.ops.ir.tensors import Spec, View


def quantised_by_row(graph: Builder, x: View) -> tuple[View, ...]:
    return graph.add(make_call(find_op("dynamic_quant"), x))


def _check_static(call: Call) -> None:
    floats(call, "x")
    by_column(call, extents(call, x="T N")["N"], "scale", "offset", or_one=True)


@listed_op("elementwise", _check_static)
def static_quant(graph: Builder, x: View, scale: View, offset: View) -> View:
    """x * scale + offset, rounded and clamped."""
    scaled = graph("mul", widened(graph, x), widened(graph, scale, 2))
    wide = graph("add", scaled, widened(graph, offset, 2))
    # No instruction casts fp32 to int8. Rounding comes first, so the later hops are exact.
    codes = graph("cast", wide, out_dtype=DType.INT16, mode="RINT", satmode="ON")
    return graph("cast", graph.cast(codes, DType.FP16), out_dtype=DType.INT8, satmode="ON")


@library_op("elementwise", "out_dtype")
def dequant(graph: Builder, x: View, scale: View, out_dtype: DType) -> View:
    return graph.cast(graph("mul", widened(graph, x), scale), out_dtype)


def _parse_floats(name: str, given: Any) -> tuple[DType, ...]:
    items = given.split(",") if isinstance(given, str) else given
    found = tuple(map(parse_dtype, items if isinstance(items, tuple | list) else [items]))
    if not all(is_plain_float(Spec((), dtype)) for dtype in found):
        raise InputError(f"{name} must be among fp16, bf16 and fp32, not {', '.join(found)}.")
    return found


def _check_norm(call: Call) -> None:
    floats(call, "x", "other")
    columns = extents(call, x="T N", other="T N")["N"]
    by_column(call, columns, "gamma")
    by_column(call, columns, "scale", "offset", "second_scale", or_one=True)
    if operand(call, "offset") and not operand(call, "scale"):
        refuse("rms_norm_quant's offset needs a scale. Give that too.", "attr")


@listed_op(
    "normalisation", _check_norm, {"unquantised": Keyword((), _parse_floats), "epsilon": EPSILON},
    optional=("other", "scale", "offset", "second_scale"),
)  # fmt: skip
def rms_norm_quant(
    graph: Builder, x: View, gamma: View, other: View | None, scale: View | None,
    offset: View | None, second_scale: View | None, unquantised: tuple[DType, ...], epsilon: float,
) -> tuple[View, ...]:  # fmt: skip
    """The codes, which without `offset` have a scale for each row; with `other`, the sum; further
    codes by `second_scale`; and the norm itself in each dtype of `unquantised`."""
    total = graph("add", widened(graph, x), widened(graph, other)) if other else widened(graph, x)
    residual = [graph.cast(total, x.dtype)] if other else []
    result = normalised(graph, total, gamma, epsilon)

    def quantised(by: View | None) -> tuple[View, ...]:
        if by and offset:
            return (static_quant(graph, result, by, offset),)
        return quantised_by_row(
            graph, graph("mul", result, widened(graph, by, 2)) if by else result
        )

    first, second = quantised(scale), quantised(second_scale) if second_scale else ()
    return *first, *residual, *second, *(graph.cast(result, dtype) for dtype in unquantised)


def _check_halves(call: Call, columns: int) -> None:
    if columns % 2:
        refuse(f"{call.op.name} halves {columns:,} columns, which is odd. Make them even.", "attr")


def _check_swiglu(call: Call) -> None:
    rows, columns = extents(call, x="T N").values()
    floats(call, "token_scale", *["x"] * (call.dtype is not DType.INT32))
    _check_halves(call, columns)
    by_column(call, columns, "scale")
    by_column(call, columns // 2, "smooth_scale")
    if (by_token := operand(call, "token_scale")) and by_token.shape not in ((rows,), (rows, 1)):
        message = f"swiglu_quant takes token_scale as ({rows},), not {by_token.shape}."
        refuse(f"{message} Give one for each row.", "broadcast")


@listed_op(
    "reduction", _check_swiglu, page=replace(FLOAT_PAGE, dtypes=everywhere("int32 fp16 bf16 fp32")),
    kinds="fi", optional=("scale", "token_scale", "smooth_scale"),
)  # fmt: skip
def swiglu_quant(
    graph: Builder, x: View, scale: View | None, token_scale: View | None, smooth_scale: View | None
) -> tuple[View, ...]:
    """The first two scales turn a matmul's whole sums into floats."""
    rows, half = x.shape[0], x.shape[1] // 2
    by_token = token_scale and widened(graph, graph.reshape(token_scale, (rows, 1)))

    def side(start: int) -> View:
        wide = widened(graph, x.narrowed(1, start, half))
        if scale:
            wide = graph("mul", wide, widened(graph, scale.padded(2).narrowed(1, start, half)))
        return graph("mul", wide, by_token) if by_token else wide

    gated = graph("mul", graph("silu", side(0)), side(half))
    smoothed = graph("mul", gated, widened(graph, smooth_scale, 2)) if smooth_scale else gated
    return quantised_by_row(graph, smoothed)


def _products(*operands: Argument, **keywords: Any) -> Call:
    x, w, *scales = operands
    return make_call(GROUPED_MATMUL, x, w, None, *scales, **keywords, out_dtype=DType.FP32)


def _check_grouped(call: Call) -> None:
    if call.dtype is not DType.INT8:
        refuse(f"grouped_swiglu_quant's x must be int8, not {call.dtype}. Quantise it.", "dtype")
    floats(call, "scale", "token_scale")
    extents(call, x="M K", w="G N K" if call.keywords["b_trans"] else "G K N")
    _check_halves(
        call, GROUPED_MATMUL.geometry(_products(*call.arguments, **call.keywords)).space[1]
    )


@listed_op(
    "matmul", _check_grouped, {x: GROUPED_MATMUL.keywords[x] for x in ("group_sizes", "b_trans")},
    replace(FLOAT_PAGE, dtypes=everywhere("int8"), takes_nz=True), "i", cube_tiled=True,
    uniform=("x", "w"), mixes=experts_may_mix,
)  # fmt: skip
def grouped_swiglu_quant(
    graph: Builder, x: View, w: View, scale: View, token_scale: View, group_sizes: Numbers,
    b_trans: bool,
) -> tuple[View, ...]:  # fmt: skip
    (sums,) = graph.add(
        _products(x, w, scale, token_scale, group_sizes=group_sizes, b_trans=b_trans)
    )
    return graph.add(make_call(find_op("swiglu_quant"), sums))
