"""Kernels that pick or put by index."""

from __future__ import annotations

from math import prod

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.reductions import last_axis
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    as_rows,
    axis_in,
    changed_axis,
    need,
    shaped,
)
from ascendsim.simulator.measured.workload import Workload


def _with_an_axis(x: Spec) -> Spec:
    return Spec(x.shape or (1,), x.dtype)


def _whole_numbers(request: Request) -> Spec:
    for x in request.inputs:
        if x is not None and x.dtype.kind in "iu":
            return shaped(x, -1)
    raise InputError("it has no indices")


def _gather(request: Request) -> Workload:
    table, indices, y = request.input(0, 1), shaped(request.input(1), -1), request.output
    fits = [
        axis
        for axis, extent in enumerate(table.shape)
        if table.elements // extent * indices.elements == y.elements
        and table.shape[:axis] == y.shape[:axis]
    ]
    need(fits or "dim" in request.attributes, f"{indices} picks no {y.shape} from {table.shape}")
    dim = request.attributes["dim"] if "dim" in request.attributes else fits[0]
    return request.call("index_select", table, indices, dim=dim)


def _index(request: Request) -> Workload:
    """x, two lists of sizes, and then an index for each axis that is picked from."""
    table, y = request.input(0, 1), request.output
    indices = [x for x in request.inputs[3:] if x]
    need(0 < len(indices) <= len(table.shape), f"it has {len(indices)} indices for {table.shape}")
    request.note("its indices pick along the first axes")
    row = prod(table.shape[len(indices) :])
    picks = Spec(shaped(y, -1, row).shape[:1], indices[0].dtype)
    rows = shaped(table, -1, row) if row > 1 else shaped(table, -1)
    return request.call("index_select", rows, picks, dim=0)


def _gather_elements(request: Request) -> Workload:
    x, index = (_with_an_axis(request.input(place)) for place in range(2))
    known = x.shape != index.shape and "dim" not in request.attributes
    dim = changed_axis(x.shape, index.shape) if known else last_axis(request)
    return request.call("gather", x, index, dim=dim)


def _scatter_elements(request: Request) -> Workload:
    x, index = (_with_an_axis(request.input(place)) for place in range(2))
    known = x.shape != index.shape and "dim" not in request.attributes
    dim = changed_axis(x.shape, index.shape) if known else last_axis(request)
    return request.call("scatter_", x, index, request.optional(2) or 1, dim=dim)


def _index_add(request: Request) -> Workload:
    x, index, source = request.input(0, 1), shaped(request.input(1), -1), request.input(2, 1)
    inferred = max(0, changed_axis(x.shape, source.shape))
    dim = axis_in(request.attributes.get("dim", inferred), x.shape)
    outer, inner = prod(x.shape[:dim]), prod(x.shape[dim + 1 :])
    x, source = (shaped(y, outer, -1, inner) for y in (x, source))
    return request.call("index_add_", x, index, source, dim=1)


def _put_rows(request: Request) -> Workload:
    """A cache or table, the indices, and new rows for it."""
    table, index, rows = request.input(0, 1), request.input(1, 1), request.input(2, 1)
    count = prod(index.shape[:-1]) if len(index.shape) > 1 else index.elements
    rows = shaped(rows, count, -1)
    table = shaped(table, -1, rows.shape[1])
    return request.call("index_put_", table, Spec((count,), index.dtype), rows)


def _embedding_grad(request: Request) -> Workload:
    """The variant that takes sorted indices and their places has its table cleared for it."""
    dy, table = as_rows(request.input(0, 1)), as_rows(request.output)
    indices, cleared = shaped(request.input(1), dy.shape[0]), request.optional(2) is not None
    return request.call("embedding_grad", dy, indices, rows=table.shape[0], cleared=cleared)


def _nll_loss(request: Request) -> Workload:
    target = shaped(request.input(1), -1)
    return request.call("nll_loss", shaped(request.input(0), target.elements, -1), target)


def _nll_loss_grad(request: Request) -> Workload:
    target = _whole_numbers(request)
    dx = shaped(request.output, target.elements, -1)
    return request.call("nll_loss_grad", target, classes=dx.shape[1], dtype=dx.dtype)


def _nonzero(request: Request) -> Workload:
    x, y = shaped(request.input(0), -1), request.output
    return request.call("nonzero_places", x, shape=(y.elements,), dtype=y.dtype)


RULES: Rules = {
    "Gather Embedding index_select": _gather,
    "Index": _index,
    "GatherElements": _gather_elements,
    "ScatterElements": _scatter_elements,
    "IndexAdd": _index_add,
    "ScatterNdUpdate ScatterUpdate": _put_rows,
    "EmbeddingDenseGrad": _embedding_grad,
    "NLLLoss": _nll_loss,
    "NLLLossGrad": _nll_loss_grad,
    "NonZero": _nonzero,
}
