"""Copies of windows, and the losses and gradients that pick or put by index."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.fused.composites import widened
from ascendsim.ops.catalogue.library.declaring import library_op
from ascendsim.ops.catalogue.move.indexed_parts import store_indexed
from ascendsim.ops.catalogue.move.parts import copy, fill
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.tensors import Shape, Spec, Strided, View, indexed


def zeroed(graph: Builder, shape: Shape, dtype: DType) -> View:
    result = graph.allocate(Spec(shape, dtype))
    fill(graph, result, 0)
    return result


def put_rows(graph: Builder, places: View, rows: View, room: int) -> View:
    """A new table of `room` rows, in which only `places` are written."""
    table = graph.allocate(Spec((room, rows.shape[-1]), rows.dtype))
    store_indexed(
        graph, indexed(table, range(1), places.shape), [places.unsqueezed(len(places.shape))], rows
    )
    return table


@library_op("layout", "shape")
def window_copy(graph: Builder, x: View, shape: Shape) -> View:
    return copy(graph, x.sliced((0,) * len(shape), shape))


@library_op("layout", "strides", general=True)
def strided_copy(graph: Builder, x: View, strides: Shape | None) -> View:
    """`strides` are those of the window that it writes."""
    return copy(
        graph, x, graph.allocate(Strided(x.shape, x.dtype, "ND", strides)) if strides else None
    )


@library_op("layout")
def sifted_copy(graph: Builder, x: View) -> View:
    """For timing only: it loads every plane of x [..., planes, length], and stores one."""
    return graph("amax", x, dim=-2)


@library_op("layout", "size", optional=("x",))
def passing_through(graph: Builder, x: View | None, size: int) -> tuple[View, ...]:
    """For timing only: it reads the flat tensor x, and writes `size` elements."""
    result = graph.allocate(Spec((size,), DType.FP16))
    shared = min(size, x.elements) if x else 0
    fill(graph, result.narrowed(0, shared, size - shared), 0)
    if x:
        copy(graph, x.narrowed(0, 0, shared), result.narrowed(0, 0, shared))
    if x and x.elements > shared:
        return result, graph("amax", x.narrowed(0, shared, x.elements - shared), dim=0)
    return (result,)


@library_op("layout", "perm", general=True)
def change_format(graph: Builder, x: View, perm: Shape) -> View:
    """A permute to or from blocks of channels, which the transposing instruction is made for."""
    first, result = len(graph.nodes), graph("permute", x, perm=perm)
    for at, node in enumerate(graph.nodes[first:], first):
        if "turned" in node.call.keywords:
            keywords = {**node.call.keywords, "by_blocks": True}
            graph.nodes[at] = replace(node, call=Call(node.call.op, node.call.arguments, keywords))
    return result


@library_op("layout", "dim sizes")
def split_copy(graph: Builder, x: View, dim: int, sizes: Shape) -> tuple[View, ...]:
    starts = accumulate(sizes, initial=0)
    return tuple(copy(graph, x.narrowed(dim, *span)) for span in zip(starts, sizes, strict=False))


@library_op("index", "rows cleared")
def embedding_grad(graph: Builder, dy: View, indices: View, rows: int, cleared: bool) -> View:
    """`cleared` says that an earlier kernel has filled the table with zeros."""
    shape = rows, dy.shape[1]
    table = graph.allocate(Spec(shape, dy.dtype)) if cleared else zeroed(graph, shape, dy.dtype)
    return graph("index_add_", table, indices, dy, dim=0)


@library_op("index")
def resample(graph: Builder, x: View, places: View, weights: View) -> View:
    """Each new pixel is a weighted sum of rows of x. `places` and `weights` are [pixels, taps]."""
    return graph("moe_unpermute", x, places, weights)


@library_op("index")
def nll_loss(graph: Builder, x: View, target: View) -> View:
    picked = widened(graph, graph("gather", x, target.unsqueezed(1), dim=1))
    return graph.cast(graph("neg", graph("mean", picked)), x.dtype)


@library_op("index", "classes dtype")
def nll_loss_grad(graph: Builder, target: View, classes: int, dtype: DType) -> View:
    result = zeroed(graph, (target.elements, classes), dtype)
    return graph("scatter_", result, target.unsqueezed(1), -1 / target.elements, dim=1)


@library_op("index", "shape dtype")
def nonzero_places(graph: Builder, x: View, shape: Shape, dtype: DType) -> tuple[View, View]:
    """For timing only: it counts what is not zero, and writes a result of the size recorded."""
    marks = graph.cast(graph("ne", widened(graph, x), 0.0), DType.FP32)
    return zeroed(graph, shape, dtype), graph("cumsum", marks, dim=0)
