"""Batch norm, fused and vector norms, and the gradients of norms. All compute in fp32.

A gradient finds the forward pass's statistics again, which adds no traffic to speak of.
"""

from __future__ import annotations

from math import prod

from ascendsim.ops.catalogue.fused.composites import divided, normalised, widened
from ascendsim.ops.catalogue.library.declaring import library_op, next_pass
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.tensors import Shape, View

_EPSILON = 1e-6
_ROW, _CHANNEL = (1,), (0, 2)  # What a statistic spans, in [rows, columns] and in [N, C, rest].


def _mean(graph: Builder, x: View, axes: Shape) -> View:
    return graph("mul", graph("sum", x, dim=axes, keepdim=True), 1 / prod(x.shape[a] for a in axes))


def _standardised(
    graph: Builder, x: View, axes: Shape, centres: bool
) -> tuple[View, View | None, View]:
    """With its mean, if that is taken off, and the factor that scaled it."""
    wide = widened(graph, x)
    mean = _mean(graph, wide, axes) if centres else None
    centred = graph("sub", wide, mean) if mean else wide
    variance = _mean(graph, graph("square", centred), axes)
    factor = divided(graph, 1.0, graph("sqrt", graph("add", variance, _EPSILON)))
    return graph("mul", centred, factor), mean, factor


def _row_norm_grad(
    graph: Builder, dy: View, x: View, gamma: View | None, centres: bool
) -> tuple[View, ...]:
    """The weights' gradients sum over rows, so they take a second pass."""
    unit, mean, factor = _standardised(graph, x, _ROW, centres)
    slopes = widened(graph, dy)
    slopes = graph("mul", slopes, widened(graph, gamma, 2)) if gamma else slopes
    rest = graph("sub", slopes, graph("mul", unit, _mean(graph, graph("mul", slopes, unit), _ROW)))
    rest = graph("sub", rest, _mean(graph, slopes, _ROW)) if centres else rest
    dx = graph.cast(graph("mul", rest, factor), x.dtype)
    if gamma is None:
        return (dx,)
    next_pass(graph)
    slopes, wide = widened(graph, dy), widened(graph, x)
    unit = graph("mul", graph("sub", wide, mean) if mean else wide, factor)
    terms = [graph("mul", slopes, unit), *[slopes] * centres]
    return dx, *(graph("sum", term, dim=0) for term in terms)


@library_op("normalisation", optional=("gamma",))
def rms_norm_grad(graph: Builder, dy: View, x: View, gamma: View | None) -> tuple[View, ...]:
    return _row_norm_grad(graph, dy, x, gamma, centres=False)


@library_op("normalisation", optional=("gamma",))
def layer_norm_grad(graph: Builder, dy: View, x: View, gamma: View | None) -> tuple[View, ...]:
    return _row_norm_grad(graph, dy, x, gamma, centres=True)


@library_op("elementwise")
def batch_norm(graph: Builder, x: View, scale: View, shift: View) -> View:
    """At inference the statistics and the weights come to a scale and a shift for each channel."""
    return graph.cast(graph("add", graph("mul", widened(graph, x), scale), shift), x.dtype)


@library_op("reduction")
def channel_moments(graph: Builder, x: View) -> tuple[View, View]:
    wide = widened(graph, x)
    return _mean(graph, wide, _CHANNEL), _mean(graph, graph("square", wide), _CHANNEL)


@library_op("reduction")
def batch_norm_training(graph: Builder, x: View, gamma: View, beta: View) -> View:
    mean, mean_square = channel_moments(graph, x)
    variance = graph("sub", mean_square, graph("square", mean))
    scale = divided(graph, gamma, graph("sqrt", graph("add", variance, _EPSILON)))
    shift = graph("sub", beta, graph("mul", mean, scale))
    next_pass(graph)
    return graph("batch_norm", x, scale, shift)


@library_op("reduction")
def batch_norm_grad(graph: Builder, dy: View, x: View, gamma: View) -> View:
    unit, _, factor = _standardised(graph, x, _CHANNEL, centres=True)
    slopes = widened(graph, dy)
    along = graph("mul", unit, _mean(graph, graph("mul", slopes, unit), _CHANNEL))
    rest = graph("sub", graph("sub", slopes, _mean(graph, slopes, _CHANNEL)), along)
    return graph.cast(graph("mul", rest, graph("mul", gamma, factor)), x.dtype)


@library_op("reduction")
def batch_norm_sums(
    graph: Builder, dy: View, x: View, mean: View, factor: View
) -> tuple[View, View]:
    """The first kernel of a gradient in two: those of gamma and beta."""
    slopes, unit = widened(graph, dy), graph("mul", graph("sub", widened(graph, x), mean), factor)
    of_gamma = graph("sum", graph("mul", slopes, unit), dim=_CHANNEL, keepdim=True)
    return of_gamma, graph("sum", slopes, dim=_CHANNEL, keepdim=True)


@library_op("elementwise")
def batch_norm_slopes(
    graph: Builder, dy: View, x: View, of_dy: View, of_x: View, shift: View
) -> View:
    """The second. The sums and statistics come to three numbers for each channel."""
    terms = graph("mul", widened(graph, dy), of_dy), graph("mul", widened(graph, x), of_x)
    return graph.cast(graph("add", graph("add", *terms), shift), x.dtype)


@library_op("normalisation", "groups", optional=("gamma", "beta"))
def group_norm_silu(
    graph: Builder, x: View, gamma: View | None, beta: View | None, groups: int
) -> View:
    return graph("silu", graph("group_norm", x, gamma, beta, groups=groups))


@library_op("normalisation")
def add_layer_norm(
    graph: Builder, x: View, other: View, gamma: View, beta: View
) -> tuple[View, View]:
    total = graph("add", widened(graph, x), widened(graph, other))
    residual = graph.cast(total, x.dtype)
    return graph.cast(graph("layer_norm", total, gamma, beta), x.dtype), residual


@library_op("normalisation")
def add_rms_norm_cast(graph: Builder, x: View, other: View, gamma: View) -> tuple[View, ...]:
    """The result in fp32 and in the dtype of x, and the sum."""
    total = graph("add", widened(graph, x), widened(graph, other))
    residual, result = graph.cast(total, x.dtype), normalised(graph, total, gamma, _EPSILON)
    return result, graph.cast(result, x.dtype), residual


@library_op("reduction")
def dot(graph: Builder, x: View, y: View) -> View:
    total = graph("sum", graph("mul", widened(graph, x), widened(graph, y)), dim=0, keepdim=True)
    return graph.cast(total, x.dtype)


@library_op("reduction", "dim")
def vector_norm(graph: Builder, x: View, dim: Shape | None) -> View:
    total = graph("sum", graph("square", widened(graph, x)), dim=dim, keepdim=True)
    return graph.cast(graph("sqrt", total), x.dtype)
