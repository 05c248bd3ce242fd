"""Kernels that pick or put by index."""

from __future__ import annotations

from functools import partial
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.reductions import last_axis
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    as_rows,
    axis_in,
    changed_axis,
    read_as,
    shaped,
    with_an_axis,
)
from ascendsim.simulator.measured.workload import Workload


def _whole_numbers(request: Request) -> Spec:
    for x in request.inputs:
        if x is not None and x.dtype.kind in "iu":
            return shaped(x, -1)
    raise InputError("it has no indices")


def _gather_in_batches(request: Request, table: Spec, indices: Spec, y: Spec) -> Workload | None:
    """With batch_dims, the first axes are shared, and each batch has indices of its own."""
    for shared in range(1, min(len(table.shape), len(indices.shape) + 1)):
        for axis in range(shared, len(table.shape)):
            before, after = table.shape[:axis], table.shape[axis + 1 :]
            is_shared = table.shape[:shared] == indices.shape[:shared]
            if is_shared and y.shape == (*before, *indices.shape[shared:], *after):
                rows = shaped(table, -1, prod(after)) if after else shaped(table, -1)
                picks = read_as(indices, (y.elements // prod(after),))
                return request.call("index_select", rows, picks, dim=0)
    return None


def _gather(request: Request) -> Workload:
    table, indices, y = request.input(0, 1), shaped(request.input(1), -1), request.output
    fits = [
        axis
        for axis, extent in enumerate(table.shape)
        if table.elements // extent * indices.elements == y.elements
        and table.shape[:axis] == y.shape[:axis]
    ]
    if not fits and (batched := _gather_in_batches(request, table, request.input(1), y)):
        return batched
    need(fits, f"{indices} picks no {y.shape} from {table.shape}")
    dim = request.attributes["dim"] if request.attributes.get("dim") in fits else fits[0]
    return request.call("index_select", table, indices, dim=dim)


def _around_indices(request: Request, first_list: int) -> tuple[Spec, list[Spec]]:
    """The table as [outer, indexed, run], and its indices. They follow two lists, of which the
    first has an entry for each axis up to the last indexed one."""
    table, indices = request.input(0, 1), [x for x in request.inputs[first_list + 2 :] if x]
    need(0 < len(indices) <= len(table.shape), f"it has {len(indices)} indices for {table.shape}")
    listed, last = request.optional(first_list), len(table.shape) - len(indices)
    first = request.attributes.get("dim")
    if not isinstance(first, int):
        first = min(max(0, listed.elements - len(indices)), last) if listed else 0
    need(0 <= first <= last, f"{table.shape} has no {len(indices)} axes from axis {first} on")
    if len(indices) > 1 and first:
        request.note("its indexed axes are adjacent")
    run = prod(table.shape[first + len(indices) :])
    return shaped(table, prod(table.shape[:first]), -1, run), indices


def _index(request: Request) -> Workload:
    table, indices = _around_indices(request, 1)
    outer, rows, run = table.shape
    picks = read_as(indices[0], shaped(request.output, outer, -1, run).shape[1:2])
    shape = (outer,) * (outer > 1) + (rows,) + (run,) * (run > 1)
    return request.call("index_select", shaped(table, *shape), picks, dim=int(outer > 1))


def _gather_nd(request: Request) -> Workload:
    """The last axis of its index holds the coordinates of a row."""
    table, index = request.input(0, 1), request.input(1, 1)
    picks = prod(index.shape[:-1])
    rows = shaped(table, -1, shaped(request.output, picks, -1).shape[1])
    return request.call("index_select", rows, read_as(index, (picks,)), dim=0)


def _repeat_interleave(request: Request) -> Workload:
    x, y = request.input(0, 1), request.output
    x = x if len(x.shape) == len(y.shape) else shaped(x, -1)
    dim = axis_in(changed_axis(x.shape, y.shape), x.shape)
    picks = shaped(y, *x.shape[:dim], -1, *x.shape[dim + 1 :]).shape[dim]
    return request.call("index_select", x, Spec((picks,), DType.INT32), dim=dim)


def _gather_elements(request: Request) -> Workload:
    x, index = (with_an_axis(request.input(place)) for place in range(2))
    known = x.shape != index.shape and "dim" not in request.attributes
    dim = changed_axis(x.shape, index.shape) if known else last_axis(request, x)
    return request.call("gather", x, index, dim=dim)


def _scatter_elements(request: Request) -> Workload:
    x, index = (with_an_axis(request.input(place)) for place in range(2))
    known = x.shape != index.shape and "dim" not in request.attributes
    dim = changed_axis(x.shape, index.shape) if known else last_axis(request, x)
    return request.call("scatter_", x, index, request.optional(2) or 1, dim=dim)


def _index_add(index_place: int, source_place: int, request: Request) -> Workload:
    x, source = request.input(0, 1), request.input(source_place, 1)
    index = shaped(request.input(index_place), -1)
    inferred = max(0, changed_axis(x.shape, source.shape))
    dim = request.attributes.get("dim")
    dim = axis_in(dim if isinstance(dim, int) else inferred, x.shape)
    outer, inner = prod(x.shape[:dim]), prod(x.shape[dim + 1 :])
    x, source = (shaped(y, outer, -1, inner) for y in (x, source))
    return request.call("index_add_", x, index, source, dim=1)


def _put(request: Request, table: Spec, index: Spec, rows: Spec, adds: bool = False) -> Workload:
    """`index` has a number for each of the rows."""
    rows = shaped(rows, index.elements, -1)
    operands = shaped(table, -1, rows.shape[1]), shaped(index, -1), rows
    return (
        request.call("index_add_", *operands, dim=0)
        if adds
        else request.call("index_put_", *operands)
    )


def _put_rows(by_coordinates: bool, adds: bool, request: Request) -> Workload:
    """A cache or table, the indices, and new rows for it."""
    index = request.input(1, 1)
    if by_coordinates and len(index.shape) > 1:
        index = read_as(index, index.shape[:-1])
    return _put(request, request.input(0, 1), index, request.input(2, 1), adds)


def _put_in_sequences(request: Request) -> Workload:
    """Each sequence's new tokens go to one place in its part of a cache."""
    cache, index, new = request.input(0, 2), request.input(1, 1), request.input(2, 2)
    runs = prod(new.shape[: max(1, changed_axis(cache.shape, new.shape))])
    run = new.elements // runs
    cache = read_as(cache, (max(1, cache.elements // run), run))
    return _put(request, cache, read_as(index, (runs,)), new)


def _index_put(request: Request) -> Workload:
    """The values follow the table."""
    table, indices = _around_indices(request, 2)
    (outer, _, run), index = table.shape, max(indices, key=lambda x: x.elements)
    rows = read_as(request.optional(1) or table, (outer * index.elements, run), table.dtype)
    return _put(request, table, read_as(index, rows.shape[:1]), rows)


def _cache_tokens(request: Request) -> Workload:
    """New keys and perhaps values, a cache for each, and the slots, in an order that varies."""
    slots = next((x for x in request.tensors if len(x.shape) == 1 and x.dtype.kind == "i"), None)
    tensors = sorted((x for x in request.tensors if len(x.shape) > 1), key=lambda x: x.elements)
    if slots is None or len(tensors) not in (2, 4):
        raise InputError("it needs new tokens, their caches and their slots")
    new = [x for x in tensors if x.shape[0] == slots.elements][: len(tensors) // 2]
    need(2 * len(new) == len(tensors), f"it has no new tokens for {slots.elements:,} slots")
    return request.call("cache_tokens", slots, *(shaped(x, slots.elements, -1) for x in new))


def _embedding_grad(request: Request) -> Workload:
    """The variant that takes sorted indices and their places has its table cleared for it."""
    dy = as_rows(request.input(0, 1))
    table = shaped(request.output, -1, dy.shape[1])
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
    "IndexAdd": partial(_index_add, 1, 2),
    "InplaceIndexAddWithSorted": partial(_index_add, 2, 1),
    "GatherNd": _gather_nd,
    "RepeatInterleave": _repeat_interleave,
    "ScatterUpdate InplaceUpdate": partial(_put_rows, False, False),
    "ScatterAdd ScatterSub InplaceAdd InplaceSub": partial(_put_rows, False, True),
    "ScatterNdUpdate": partial(_put_rows, True, False),
    "ScatterNdAdd": partial(_put_rows, True, True),
    "Scatter": _put_in_sequences,
    "IndexPut": _index_put,
    "ReshapeAndCache ReshapeAndCacheNdKernel ReshapeAndCacheNzKernel": _cache_tokens,
    "ReshapeAndCacheNdSisoKernel ScatterPaKvCache": _cache_tokens,
    "EmbeddingDenseGrad": _embedding_grad,
    "NLLLoss": _nll_loss,
    "NLLLossGrad": _nll_loss_grad,
    "NonZero": _nonzero,
}
