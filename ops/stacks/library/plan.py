"""Lowers a call in the form of the library's kernel for it."""

from __future__ import annotations

from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.form import Form
from ascendsim.ops.ir.graph import Builder, Graph, Node
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.lowering.plan import Plan


def _scaled_on_vector(graph: Builder, node: Node) -> None:
    (a, b, bias, scale, *_), keywords = node.call.arguments, node.call.keywords
    sums = graph("cube_matmul", a, b, bias, **{**keywords, "out_dtype": DType.INT32, "relu": False})
    factor = graph.cast(scale, DType.FP32) if isinstance(scale, View) else scale
    scaled = graph("mul", graph.cast(sums, DType.FP32), factor)
    scaled = graph("relu", scaled) if keywords["relu"] else scaled
    (result,) = node.outputs
    if result.dtype is not DType.FP32:
        graph("cast", scaled, out_dtype=result.dtype, satmode="ON")
    graph.nodes[-1] = replace(graph.nodes[-1], outputs=node.outputs)


def _in_form(graph: Graph, form: Form) -> Graph:
    built = Builder()
    built.storage_bytes += graph.storage_bytes
    for node in graph.nodes:
        call, built.source = node.call, node.source
        is_plain = call.op.unit == "cube" and not call.op.algorithm
        if is_plain and form.scales_on_vector and call.arguments[3] is not None:
            _scaled_on_vector(built, node)
        elif is_plain and form.splits_k and not (any(call.arguments[2:]) or call.keywords["relu"]):
            keywords = {**call.keywords, "split_k": call.keywords["split_k"] or True}
            built.nodes.append(replace(node, call=Call(call.op, call.arguments, keywords)))
        elif form.selects_by_radix and "radix" in call.keywords:
            keywords = {**call.keywords, "radix": True}
            built.nodes.append(replace(node, call=Call(call.op, call.arguments, keywords)))
        else:
            built.nodes.append(node)
    return replace(graph, nodes=tuple(built.nodes), storage_bytes=tuple(built.storage_bytes))


class LibraryPlan(Plan):
    def __init__(self, graph: Graph, device: Device, options: Options, merge: bool) -> None:
        super().__init__(
            _in_form(graph, options.form) if options.form else graph, device, options, merge
        )
