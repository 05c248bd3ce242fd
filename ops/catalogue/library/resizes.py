"""Resizing images, as [pixels, channels]. `places` and `weights` are [new pixels, taps]."""

from __future__ import annotations

from ascendsim.ops.catalogue.fused.composites import widened
from ascendsim.ops.catalogue.library.declaring import library_op
from ascendsim.ops.catalogue.library.moves import zeroed
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.tensors import View


@library_op("index")
def resize_linear(graph: Builder, x: View, places: View, weights: View) -> View:
    return graph("moe_unpermute", x, places, weights)  # It is the same weighted sum of rows.


@library_op("index", "pixels")
def resize_grad(graph: Builder, dy: View, places: View, weights: View, pixels: int) -> View:
    result = zeroed(graph, (pixels, dy.shape[1]), dy.dtype)
    shares = graph("mul", widened(graph, dy.unsqueezed(1)), weights.unsqueezed(2))
    rows = graph.reshape(graph.cast(shares, dy.dtype), (places.elements, dy.shape[1]))
    return graph("index_add_", result, graph.reshape(places, (places.elements,)), rows, dim=0)
