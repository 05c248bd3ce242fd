"""Optimiser steps, which update their state in place. No time depends on the settings."""

from __future__ import annotations

from ascendsim.ops.catalogue.fused.composites import divided, widened
from ascendsim.ops.catalogue.library.declaring import library_op
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.tensors import View

# torch's defaults, at the first step.
_RATE, _DECAY, _EPSILON, _BETA1, _BETA2 = 1e-3, 1e-2, 1e-8, 0.9, 0.999


def _blended(graph: Builder, old: View, new: View, kept: float) -> View:
    return graph("add", graph("mul", widened(graph, old), kept), graph("mul", new, 1 - kept))


@library_op("elementwise")
def adamw(graph: Builder, weights: View, m: View, v: View, gradient: View) -> tuple[View, ...]:
    slope = widened(graph, gradient)
    mean = _blended(graph, m, slope, _BETA1)
    square = _blended(graph, v, graph("square", slope), _BETA2)
    root = graph("add", graph("sqrt", graph("mul", square, 1 / (1 - _BETA2))), _EPSILON)
    step = graph("mul", divided(graph, mean, root), _RATE / (1 - _BETA1))
    moved = graph("sub", graph("mul", widened(graph, weights), 1 - _RATE * _DECAY), step)
    for new, state in ((moved, weights), (mean, m), (square, v)):
        graph.write(graph.cast(new, state.dtype), state)
    return weights, m, v


@library_op("elementwise", "combine")
def add_combined(graph: Builder, x: View, a: View, b: View, combine: str) -> View:
    """addcmul or addcdiv, as `combine` is mul or div."""
    term = graph("mul", graph(combine, widened(graph, a), widened(graph, b)), _RATE)
    return graph.cast(graph("add", widened(graph, x), term), x.dtype)


@library_op("elementwise")
def momentum_step(graph: Builder, weights: View, total: View, gradient: View) -> tuple[View, View]:
    new = graph("add", graph("mul", widened(graph, total), _BETA1), widened(graph, gradient))
    moved = graph("sub", widened(graph, weights), graph("mul", new, _RATE))
    for value, state in ((moved, weights), (new, total)):
        graph.write(graph.cast(value, state.dtype), state)
    return weights, total


@library_op("elementwise", optional=("weight",))
def lerp(graph: Builder, x: View, end: View, weight: View | None) -> View:
    if weight is None:
        return graph.cast(_blended(graph, x, widened(graph, end), _BETA1), x.dtype)
    start = widened(graph, x)
    step = graph("mul", graph("sub", widened(graph, end), start), widened(graph, weight))
    return graph.cast(graph("add", start, step), x.dtype)
