"""Kernels that only move data: transposes, slices, joins, pads and changes of format."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ascendsim.configs.errors import need
from ascendsim.ops.catalogue.move.layout import MOST_CONCATENATED
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, pad_rank
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    axis_in,
    changed_axis,
    read_as,
    shaped,
)
from ascendsim.simulator.measured.workload import Workload


def _inferred_order(request: Request, old: Shape, new: Shape) -> Shape:
    need(sorted(old) == sorted(new), f"{new} is no transpose of {old}")
    left = list(range(len(old)))
    order = [left.pop([old[axis] for axis in left].index(extent)) for extent in new]
    equal = [axis for axis, n in enumerate(old) if n > 1 and old.count(n) > 1]
    if equal and old == new:
        request.note("it swaps the last two of its equal axes")
        first = max(axis for axis in equal[:-1] if old[axis] == old[equal[-1]])
        order[first], order[equal[-1]] = equal[-1], first
    elif equal:
        request.note("axes of equal extent keep their order")
    return tuple(order)


def _transpose(request: Request) -> Workload:
    x, perm = request.input(0, 1), request.attributes.get("perm")
    return request.call(
        "permute", x, perm=perm or _inferred_order(request, x.shape, request.output.shape)
    )


def _window_in(old: Shape, new: Shape) -> Shape | None:
    """`new` at the rank of `old`, with 1 for the axes that an index took away."""
    rest, shape = list(new), []
    for place, extent in enumerate(old):
        may_skip = len(rest) < len(old) - place
        takes = rest and rest[0] <= extent and (not may_skip or rest[0] not in old[place + 1 :])
        shape.append(rest.pop(0) if takes else 1)
    return None if rest else tuple(shape)


def _slice(request: Request) -> Workload:
    x, y = request.input(0, 1), request.output
    if (shape := _window_in(x.shape, y.shape)) is None:
        return _dense_copy(request, y)
    return request.call("window_copy", x, shape=shape)


def _strided_slice(request: Request) -> Workload:
    request.note("its steps are 1")
    return _slice(request)


def _slice_grad(request: Request) -> Workload:
    need(request.floats, "it needs a tensor of floats")
    return _pad(replace(request, inputs=request.floats[-1:]))


def _dense_copy(request: Request, moved: Spec, op: str = "clone") -> Workload:
    request.note("its strides are not recorded, so it moves whole runs")
    return request.call(op, moved)


def _as_strided(request: Request) -> Workload:
    y = request.output
    return _dense_copy(request, read_as(request.optional(0) or y, y.shape, y.dtype))


def _view_copy(request: Request) -> Workload:
    """The target comes first, with its sizes, strides and offset, and then the source."""
    return _dense_copy(request, request.optional(4) or request.input(1), "strided_copy")


def _concat(request: Request) -> Workload:
    y = request.output
    parts = [x for x in request.tensors if len(x.shape) == len(y.shape)]
    if sum(x.elements for x in parts) > y.elements:  # Some variants take the axis as an input.
        parts = [x for x in parts if x.dtype is y.dtype]
    need(parts and sum(x.elements for x in parts) == y.elements, f"its inputs do not make up {y}")
    if len(parts) > MOST_CONCATENATED or any(x.dtype is not y.dtype for x in parts):
        return _dense_copy(request, y)
    return request.call("concat", *parts, dim=changed_axis(parts[0].shape, y.shape))


def _split(request: Request) -> Workload:
    need(request.tensors, "input 1 is missing")
    x = max(request.tensors, key=lambda x: x.elements)
    if len(request.output.shape) != len(x.shape) or len(request.outputs) > MOST_CONCATENATED:
        return _dense_copy(request, x)
    dim = axis_in(changed_axis(x.shape, request.output.shape), x.shape)
    sizes = tuple(y.elements * x.shape[dim] // x.elements for y in request.outputs)
    need(min(sizes) and sum(sizes) == x.shape[dim], f"its outputs do not make up {x}")
    return request.call("split_copy", x, dim=dim, sizes=sizes)


def _stretched(request: Request) -> Workload:
    """Tile too: it stretches an axis of 1 in front of each that it repeats."""
    x, new = request.input(0), request.output.shape or (1,)
    old = pad_rank(x.shape, len(new))
    pairs = list(zip(old, new, strict=False))
    need(
        len(old) == len(new) and not any(b % a for a, b in pairs), f"{old} does not repeat to {new}"
    )
    axes = [axis for a, b in pairs for axis in ((1, b // a), (a, a)) if axis[1] > 1] or [(1, 1)]
    source, target = zip(*axes, strict=True)
    return request.call("expand_clone", shaped(x, *source), shape=target)


def _pad(request: Request) -> Workload:
    x, new = request.input(0, 1), request.output.shape
    need(len(x.shape) == len(new), f"{x} and its result differ in rank")
    added = [b - a for a, b in zip(x.shape, new, strict=True)]
    if min(added) < 0:
        return _dense_copy(request, request.output)
    return request.call("pad", x, pad=tuple(n for more in reversed(added) for n in (0, more)))


def _trans_data(request: Request) -> Workload:
    """`packed` is the blocked side's format and block, and whether it is the result's."""
    need("packed" in request.attributes, "neither of its formats is blocked")
    layout, block, packs = request.attributes["packed"]
    plain = request.input(0) if packs else request.output
    first, second, *rest = shape = pad_rank(plain.shape, max(2, len(plain.shape)))
    if "NZ" in layout:
        split = prod(shape[:-2]), shape[-2], ceil_div(shape[-1], block), block
        order = 0, 2, 1, 3
    else:
        split = first, ceil_div(second, block), block, prod(rest)
        order = (1, 3, 0, 2) if layout.startswith("FRACTAL") else (0, 1, 3, 2)
    if packs:
        return request.call("change_format", read_as(plain, split), perm=order)
    stored = read_as(plain, tuple(split[axis] for axis in order))
    return request.call("change_format", stored, perm=tuple(map(order.index, range(len(order)))))


RULES: Rules = {
    "Transpose permute": _transpose,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _slice_grad,
    "AsStrided Pack Reverse Roll": _as_strided,
    "ViewCopy": _view_copy,
    "Concat": _concat,
    "Split SplitV Unpack": _split,
    "BroadcastTo Expand Tile": _stretched,
    "Pad MirrorPad": _pad,
    "TransData": _trans_data,
}
