"""Pools and their gradients, on the library's layout: [planes, sizes..., channels]."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ascendsim.ops.catalogue.library.declaring import library_op
from ascendsim.ops.catalogue.library.moves import zeroed
from ascendsim.ops.catalogue.move.parts import add_into
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.tensors import Shape, View

_WINDOW = "kernel strides paddings"


def _padded(graph: Builder, x: View, paddings: Shape, value: float) -> View:
    if not any(paddings):
        return x
    pairs = [paddings[at : at + 2] for at in range(0, len(paddings), 2)]
    return graph("pad", x, pad=sum(reversed(pairs), (0, 0)), value=value)


def _windows(x: View, kernel: Shape, strides: Shape) -> View:
    """As [taps..., planes, windows..., block]. They may overlap."""
    sizes, steps = x.shape[1:-1], x.strides[1:-1]
    counts = [(n - k) // s + 1 for n, k, s in zip(sizes, kernel, strides, strict=True)]
    apart = [step * stride for step, stride in zip(steps, strides, strict=True)]
    shape = *kernel, x.shape[0], *counts, x.shape[-1]
    view = replace(x, shape=shape, strides=(*steps, x.strides[0], *apart, x.strides[-1]))
    return view.sliced((0,) * len(shape), shape)


def _taps(kernel: Shape) -> Shape:
    return tuple(range(len(kernel)))


def _spread(graph: Builder, shares: View, shape: Shape, strides: Shape, paddings: Shape) -> View:
    """Adds each window's shares up where they came from."""
    before, after = ((0, *paddings[side::2], 0) for side in (0, 1))
    total = zeroed(graph, tuple(map(sum, zip(before, shape, after, strict=True))), shares.dtype)
    add_into(graph, shares, _windows(total, shares.shape[: len(strides)], strides))
    return total.sliced(before, shape)


@library_op("reduction", _WINDOW)
def max_pool(graph: Builder, x: View, kernel: Shape, strides: Shape, paddings: Shape) -> View:
    windows = _windows(_padded(graph, x, paddings, x.dtype.limits[0]), kernel, strides)
    return graph("amax", windows, dim=_taps(kernel))


@library_op("reduction", _WINDOW)
def avg_pool(graph: Builder, x: View, kernel: Shape, strides: Shape, paddings: Shape) -> View:
    windows = _windows(_padded(graph, x, paddings, 0), kernel, strides)
    return graph("mean", windows, dim=_taps(kernel))


@library_op("reduction", f"shape {_WINDOW}")
def max_pool_grad(
    graph: Builder, dy: View, at_peak: View, shape: Shape, kernel: Shape, strides: Shape,
    paddings: Shape,
) -> View:  # fmt: skip
    """`at_peak` is the forward pass's mask, with an element for each tap of each window."""
    shares = graph("where", at_peak, dy.padded(len(kernel) + len(dy.shape)), 0)
    return _spread(graph, shares, shape, strides, paddings)


@library_op("reduction", f"shape {_WINDOW}")
def avg_pool_grad(
    graph: Builder, dy: View, shape: Shape, kernel: Shape, strides: Shape, paddings: Shape
) -> View:
    each = graph("mul", dy, 1 / prod(kernel)).padded(len(kernel) + len(dy.shape))
    shares = graph("expand_clone", each, shape=(*kernel, *dy.shape))
    return _spread(graph, shares, shape, strides, paddings)
