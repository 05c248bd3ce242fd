"""Activations and softmaxes that the catalogue lacks, and gradients. All compute in fp32."""

from __future__ import annotations

from dataclasses import replace
from math import pi, sqrt

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import axis_keyword
from ascendsim.ops.catalogue.fused.composites import widened
from ascendsim.ops.catalogue.library.declaring import library_op, listed_op
from ascendsim.ops.catalogue.move.parts import axis_of
from ascendsim.ops.catalogue.signatures import floats, refuse
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Keyword
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.tensors import Spec, View

_GELU_CUBIC, _GELU_FACTOR = 0.044715, 2 * sqrt(2 / pi)


def _one_minus(graph: Builder, x: View) -> View:
    return graph("add", graph("mul", x, -1.0), 1.0)


def _times(graph: Builder, dy: View, slope: View) -> View:
    return graph.cast(graph("mul", widened(graph, dy), slope), dy.dtype)


def _gated_slope(graph: Builder, gate: View, inner: View) -> View:
    """Of x * sigmoid(u), where `gate` is sigmoid(u) and `inner` is x * du/dx."""
    return graph("mul", gate, graph("add", graph("mul", inner, _one_minus(graph, gate)), 1.0))


def _hard_gate(graph: Builder, x: View) -> View:
    return graph("clip", graph("add", graph("mul", x, 1 / 6), 0.5), 0.0, 1.0)


def wide_softplus(graph: Builder, x: View) -> View:
    """In a form that cannot overflow."""
    tail = graph("exp", graph("mul", graph("abs", x), -1.0))
    return graph("add", graph("relu", x), graph("log", graph("add", tail, 1.0)))


@library_op("elementwise")
def hard_sigmoid(graph: Builder, x: View) -> View:
    return graph.cast(_hard_gate(graph, widened(graph, x)), x.dtype)


@library_op("elementwise")
def hard_swish(graph: Builder, x: View) -> View:
    wide = widened(graph, x)
    return graph.cast(graph("mul", wide, _hard_gate(graph, wide)), x.dtype)


@library_op("elementwise")
def softplus(graph: Builder, x: View) -> View:
    return graph.cast(wide_softplus(graph, widened(graph, x)), x.dtype)


@library_op("elementwise")
def mish(graph: Builder, x: View) -> View:
    wide = widened(graph, x)
    return graph.cast(graph("mul", wide, graph("tanh", wide_softplus(graph, wide))), x.dtype)


def _check_halves(call: Call) -> None:
    floats(call, "x")
    axis = axis_of(call)
    if (extent := call.tensors[0].shape[axis]) % 2:
        refuse(f"geglu halves axis {axis}, whose extent {extent} is odd. Make it even.", "attr")


@listed_op(
    "elementwise", _check_halves, {"dim": axis_keyword(), "keeps_gelu": Keyword(False, parse_flag)}
)
def geglu(graph: Builder, x: View, dim: int, keeps_gelu: bool) -> tuple[View, ...]:
    """The tanh form of gelu on the first half, times the second.

    With `keeps_gelu` it also writes the gate's activation, which its gradient reads.
    """
    axis, half = dim % len(x.shape), x.shape[dim] // 2
    gate, up = (widened(graph, x.narrowed(axis, start, half)) for start in (0, half))
    opened = graph("gelu", gate, approximate="tanh")
    result = graph.cast(graph("mul", opened, up), x.dtype)
    return (result, graph.cast(opened, x.dtype)) if keeps_gelu else (result,)


@library_op("elementwise")
def hard_swish_grad(graph: Builder, dy: View, x: View) -> View:
    wide = widened(graph, x)
    ramp = graph("where", graph("lt", graph("abs", wide), 3.0), graph("mul", wide, 1 / 6), 0.0)
    return _times(graph, dy, graph("add", _hard_gate(graph, wide), ramp))


@library_op("elementwise")
def relu_grad(graph: Builder, dy: View, x: View) -> View:
    return graph("where", graph("gt", x, 0), dy, 0)


@library_op("elementwise")
def sigmoid_grad(graph: Builder, dy: View, y: View) -> View:
    wide = widened(graph, y)
    return _times(graph, dy, graph("mul", wide, _one_minus(graph, wide)))


@library_op("elementwise")
def tanh_grad(graph: Builder, dy: View, y: View) -> View:
    return _times(graph, dy, _one_minus(graph, graph("square", widened(graph, y))))


@library_op("elementwise")
def silu_grad(graph: Builder, dy: View, x: View) -> View:
    wide = widened(graph, x)
    return _times(graph, dy, _gated_slope(graph, graph("sigmoid", wide), wide))


@library_op("elementwise")
def gelu_grad(graph: Builder, dy: View, x: View) -> View:
    """Of the tanh form, which is x * sigmoid(u) for a cubic u."""
    wide = widened(graph, x)
    square = graph("square", wide)

    def cubic(factor: float) -> View:
        scaled = graph("mul", square, factor * _GELU_FACTOR)
        return graph("mul", graph("add", scaled, _GELU_FACTOR), wide)

    gate = graph("sigmoid", cubic(_GELU_CUBIC))
    return _times(graph, dy, _gated_slope(graph, gate, cubic(3 * _GELU_CUBIC)))


@library_op("elementwise", "dim")
def swiglu_grad(graph: Builder, dy: View, x: View, dim: int) -> View:
    axis, half = dim % len(x.shape), dy.shape[dim]
    gate, up = (widened(graph, x.narrowed(axis, start, half)) for start in (0, half))
    wide, opened = widened(graph, dy), graph("sigmoid", gate)
    of_gate = graph("mul", graph("mul", wide, up), _gated_slope(graph, opened, gate))
    of_up = graph("mul", wide, graph("mul", gate, opened))
    result = graph.allocate(Spec(x.shape, x.dtype))
    for start, gradient in ((0, of_gate), (half, of_up)):
        graph.write(graph.cast(gradient, x.dtype), result.narrowed(axis, start, half))
    return result


@library_op("normalisation", "dim")
def log_softmax(graph: Builder, x: View, dim: int) -> View:
    wide = widened(graph, x)
    shifted = graph("sub", wide, graph("amax", wide, dim=dim, keepdim=True))
    total = graph("sum", graph("exp", shifted), dim=dim, keepdim=True)
    return graph.cast(graph("sub", shifted, graph("log", total)), x.dtype)


@library_op("normalisation")
def masked_softmax(graph: Builder, x: View, mask: View) -> View:
    hidden = replace(mask, dtype=DType.BOOL) if mask.dtype.bits == 8 else mask  # Bytes, not bits.
    kept = graph("where", hidden.padded(len(x.shape)), -1e4, widened(graph, x))
    return graph.cast(graph("softmax", kept), x.dtype)


@library_op("normalisation", "dim")
def softmax_grad(graph: Builder, dy: View, y: View, dim: int) -> View:
    slopes, weights = widened(graph, dy), widened(graph, y)
    mean = graph("sum", graph("mul", slopes, weights), dim=dim, keepdim=True)
    return graph.cast(graph("mul", graph("sub", slopes, mean), weights), dy.dtype)


@library_op("normalisation", "dim")
def log_softmax_grad(graph: Builder, dy: View, y: View, dim: int) -> View:
    slopes = widened(graph, dy)
    total = graph("sum", slopes, dim=dim, keepdim=True)
    shares = graph("mul", graph("exp", widened(graph, y)), total)
    return graph.cast(graph("sub", slopes, shares), dy.dtype)


@library_op("normalisation")
def cross_entropy(graph: Builder, x: View, target: View) -> tuple[View, View]:
    """The mean loss, and the log-probabilities that its gradient reads."""
    logs = graph("log_softmax", x, dim=1)
    return graph("nll_loss", logs, target), logs


@library_op("elementwise")
def cross_entropy_grad(graph: Builder, logs: View, target: View) -> View:
    share = 1 / target.elements
    slopes = graph.cast(graph("mul", graph("exp", widened(graph, logs)), share), logs.dtype)
    rows, classes = logs.shape
    starts = graph.cast(graph("mul", graph("arange", end=rows), classes), target.dtype)
    steps = graph("full", size=(rows,), fill_value=-share, dtype=logs.dtype)
    flat = graph.reshape(slopes, (slopes.elements,))
    graph("index_add_", flat, graph("add", starts, target), steps, dim=0)
    return slopes


@library_op("elementwise", general=True)
def scalar_power(graph: Builder, x: View) -> View:
    """A profile does not record the exponent, which is nearly always 2."""
    return graph("pow", x, 2)
