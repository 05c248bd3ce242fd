"""Norms and activations, as small graphs of the basic ops. All compute in fp32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import pi, sqrt
from typing import Any

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import (
    FLOATS,
    UNARY,
    axes_of,
    axis_keyword,
    by_nominal_count,
    parse_real,
)
from ascendsim.ops.catalogue.elementwise.declaring import elementwise
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    BROADCASTS,
    Call,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_choice
from ascendsim.ops.ir.tensors import Spec, View, with_extent

_FP32_PAGE = Page(dtypes=everywhere("fp32"), tolerated=dtypes("fp16 bf16"))


def widened(graph: Builder, x: View, rank: int = 0) -> View:
    return graph.cast(x.padded(max(rank, len(x.shape))), DType.FP32)


def divided(graph: Builder, x: View | float, y: View | float) -> View:
    return graph("div", x, y, precision_type="INTRINSIC")


def _times_sigmoid(graph: Builder, x: View | float, of: View, factor: float = 1.0) -> View:
    """x * sigmoid(factor * of)"""
    return divided(graph, x, graph("add", graph("exp", graph("mul", of, -factor)), 1.0))


def _sigmoid(graph: Builder, x: View) -> View:
    return graph.cast(_times_sigmoid(graph, 1.0, widened(graph, x)), x.dtype)


def _silu(graph: Builder, x: View) -> View:
    wide = widened(graph, x)
    return graph.cast(_times_sigmoid(graph, wide, wide), x.dtype)


def _gelu(graph: Builder, x: View, approximate: str) -> View:
    wide = widened(graph, x)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        factor = graph("add", graph("mul", graph("mul", wide, wide), 0.044715), 1.0)
        result = _times_sigmoid(graph, wide, graph("mul", factor, wide), 2 * sqrt(2 / pi))
    else:
        twice = graph("add", graph("erf", graph("mul", wide, sqrt(0.5))), 1.0)
        result = graph("mul", graph("mul", twice, 0.5), wide)
    return graph.cast(result, x.dtype)


def _swiglu_geometry(call: Call) -> Geometry:
    shape = call.tensors[0].shape or (1,)
    (axis,) = axes_of(call.keywords["dim"], len(shape))
    if shape[axis] % 2:
        raise MeaninglessCallError(
            "attr", f"swiglu halves axis {axis}, whose extent {shape[axis]} is odd. Make it even."
        )
    half = with_extent(shape, axis, shape[axis] // 2)
    return Geometry((Spec(half, call.dtype),), half)


def _swiglu(graph: Builder, x: View, dim: int) -> View:
    half = x.shape[dim] // 2
    gate, up = (widened(graph, x.narrowed(dim % len(x.shape), start, half)) for start in (0, half))
    return graph.cast(graph("mul", _times_sigmoid(graph, gate, gate), up), x.dtype)


def _softmax(graph: Builder, x: View, dim: int) -> View:
    wide = widened(graph, x)
    powers = graph("exp", graph("sub", wide, graph("amax", wide, dim=dim, keepdim=True)))
    return graph.cast(divided(graph, powers, graph("sum", powers, dim=dim, keepdim=True)), x.dtype)


def _row_mean(graph: Builder, x: View, count: int = 0) -> View:
    return graph("mul", graph("sum", x, dim=-1, keepdim=True), 1 / (count or x.shape[-1]))


def normalised(graph: Builder, x: View, gamma: View | None, epsilon: float, count: int = 0) -> View:
    root = graph("sqrt", graph("add", _row_mean(graph, graph("mul", x, x), count), epsilon))
    scaled = graph("mul", x, divided(graph, 1.0, root))
    return scaled if gamma is None else graph("mul", scaled, widened(graph, gamma, len(x.shape)))


def _rms_norm(graph: Builder, x: View, gamma: View | None, epsilon: float, count: int = 0) -> View:
    return graph.cast(normalised(graph, widened(graph, x, 1), gamma, epsilon, count), x.dtype)


def _add_rms_norm(
    graph: Builder, x: View, other: View, gamma: View | None, epsilon: float
) -> tuple[View, View]:
    total = graph("add", widened(graph, x, 1), widened(graph, other, 1))
    residual = graph.cast(total, x.dtype)
    return graph.cast(normalised(graph, total, gamma, epsilon), x.dtype), residual


def _layer_norm(
    graph: Builder, x: View, gamma: View | None, beta: View | None, epsilon: float
) -> View:
    wide = widened(graph, x, 1)
    result = normalised(graph, graph("sub", wide, _row_mean(graph, wide)), gamma, epsilon)
    if beta is not None:
        result = graph("add", result, widened(graph, beta, len(wide.shape)))
    return graph.cast(result, x.dtype)


def norm_geometry(call: Call) -> Geometry:
    x = call.tensors[0]
    for name, tensor in zip(call.op.operands[1:], call.arguments[1:], strict=True):
        if not isinstance(tensor, Spec):
            continue
        row = (1,) * (len(tensor.shape) - 1) + x.shape[-1:]
        wanted = x.shape if name in call.op.uniform else row[-len(x.shape) :]
        if tensor.shape != wanted:
            raise MeaninglessCallError(
                "broadcast", f"{call.op.name}'s {name} must have the shape {wanted}, not "
                f"{tensor.shape}.",
            )  # fmt: skip
    outputs = (Spec(x.shape, x.dtype),) * (2 if "other" in call.op.operands else 1)
    return Geometry(outputs, x.shape, axes_of(call.keywords.get("dim", -1), len(x.shape)))


def float_weights(call: Call, device: Device) -> Iterator[Objection]:
    if any(tensor.dtype.kind != "f" for tensor in call.tensors[1:]):
        yield Objection("dtype", f"{call.op.name}'s weights must be floats. Cast them.")


def _norm(
    name: str,
    operands: str,
    expand: Callable[..., Any],
    page: Page,
    in_kernel: InKernel = BROADCASTS,
    **keywords: Keyword,
) -> None:
    names = tuple(operands.split())
    weights = tuple(name for name in names if name in ("gamma", "beta"))
    declare(
        Op(
            name=name, family="normalisation", operands=names, optional=weights,
            uniform=tuple(name for name in names if name not in weights), kinds="f",
            geometry=norm_geometry, page=page, keywords=keywords, expand=expand,
            objections=float_weights, in_kernel=in_kernel,
        )
    )  # fmt: skip


_FLOAT_PAGE = Page(dtypes=FLOATS)
_EPSILON = Keyword(1e-6, parse_real)
_norm("softmax", "input", _softmax, _FP32_PAGE, dim=axis_keyword())
_norm(
    "rms_norm",
    "input gamma",
    _rms_norm,
    _FLOAT_PAGE,
    replace(BROADCASTS, adjusted=by_nominal_count),
    epsilon=_EPSILON,
)
_norm("add_rms_norm", "input other gamma", _add_rms_norm, _FLOAT_PAGE, epsilon=_EPSILON)
_norm("layer_norm", "input gamma beta", _layer_norm, _FLOAT_PAGE, epsilon=Keyword(1e-5, parse_real))

elementwise("sigmoid", UNARY, _FP32_PAGE, None, expand=_sigmoid, kinds="f")
elementwise("silu", UNARY, FLOATS, None, expand=_silu, kinds="f")
elementwise(
    "gelu", UNARY, FLOATS, None, expand=_gelu, kinds="f",
    keywords={
        "approximate": Keyword("none", lambda name, x: parse_choice(name, x, ("none", "tanh")))
    },
)  # fmt: skip
declare(
    Op(
        name="swiglu", family="elementwise", operands=UNARY, kinds="f", page=_FLOAT_PAGE,
        geometry=_swiglu_geometry, keywords={"dim": axis_keyword()}, expand=_swiglu,
    )
)  # fmt: skip


def _add_n(graph: Builder, first: View, *others: View | None) -> View:
    dtype = DType.FP32 if first.dtype.kind == "f" else first.dtype
    total = graph.cast(first, dtype)
    for term in filter(None, others):
        total = graph("add", total, graph.cast(term, dtype))
    return graph.cast(total, first.dtype)


ADD_N_TERMS = 8
_TERMS = tuple(f"term{number}" for number in range(ADD_N_TERMS))
elementwise(
    "add_n", _TERMS, FLOATS, None, expand=_add_n, optional=_TERMS[2:], scalars=(), listed=False
)
