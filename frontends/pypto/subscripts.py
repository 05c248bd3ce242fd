"""Square brackets: slices, elements and writes to either."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.tensors import Shape, View, pad_rank
from ascendsim.ops.stacks.pypto.compiler.refusals import By, refuse
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.scalars import (
    Element,
    is_fixed_distance,
    is_run_time,
    need_constants,
    run_time,
    shadow_of,
    varying_integers,
)
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import active, surveying
from ascendsim.pypto.windows import (
    check_reshape,
    clipped,
    outside,
    reshaped,
    scalar_tensor,
    unsqueeze,
    viewing,
    window,
)
from ascendsim.pypto.writes import assemble, move, replace_value


def _by_axis(tensor: Tensor, key: Any) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((n for n, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (tensor.dim - len(items) + (at < len(items)))
    if len(items) != tensor.dim or not all(
        isinstance(item, slice | int | np.integer) for item in items
    ):
        raise InputError(
            f"cannot index {tensor.shape} with {excerpt(key)}. Use numbers and slices, one an axis."
        )
    return items


def _subscripts(tensor: Tensor, key: Any, reads: bool) -> tuple[Shape, Shape, list[int]]:
    """Starts, extents and the axes that a slice keeps. Slices are not clipped, unlike NumPy's."""
    items = _by_axis(tensor, key)
    starts, extents = [], []
    for item, size in zip(items, tensor._shape, strict=True):
        ends: tuple[Any, ...] = (item,)
        if isinstance(item, slice):
            if item.step not in (None, 1):
                raise InputError("a slice's step must be 1.")
            ends = 0 if item.start is None else item.start, size if item.stop is None else item.stop
        whole, given = int(size), varying_integers(ends, "an index", "3")
        start, *stop = (n + whole if n < 0 else n for n in given)
        if stop and reads:
            edges = [x + size if not is_run_time(x) and x < 0 else x for x in ends]
            if not is_fixed_distance(*edges):
                mend = "Use pypto.view with a constant shape, and the rest as valid_shape."
                need_constants(edges, "A slice's length", mend)
        if surveying():
            start, stop = (
                0,
                [max(1, given[1] - given[0] if is_run_time(ends[0]) else n - start) for n in stop],
            )
        elif start < 0 or (not stop and start >= whole):
            raise outside(f"the index {excerpt(key)} lies outside {tensor.shape}.")
        starts.append(start)
        extents.append(max(0, stop[0] - start) if stop else 1)
    return (
        tuple(starts),
        tuple(extents),
        [a for a, item in enumerate(items) if isinstance(item, slice)],
    )


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


@forgiving
def get_item(tensor: Tensor, key: Any) -> Any:
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        return tensor.gather(key.start, key.stop)
    tracer, items = viewing(tensor, "An index"), key if isinstance(key, tuple) else (key,)
    if all(map(_is_whole, items)):  # In PyPTO this is the tensor itself.
        whole = window(tracer, tensor, None, None)
        whole._shape, whole._logical = tensor.shape, tensor._logical
        whole._is_argument = tensor._is_argument
        return whole
    starts, extents, kept = _subscripts(tensor, key, reads=True)
    if not kept:
        cell = clipped(tensor._held, starts, extents)
        if cell.dtype is not DType.INT32:
            by = (
                By.OLD
                if cell.storage < tracer.recorder.arguments and not tensor._rebinds
                else By.BOTH
            )
            refuse(
                "element",
                f"An element is read only from int32, not {cell.dtype}. Cast it, or take a slice.",
                by,
            )
        if 0 in cell.shape:
            raise outside(
                f"the index {excerpt(key)} lies outside the valid shape {tensor.valid_shape}."
            )
        # Iterations must agree on an element's identity, though each may read its own tensor.
        source, indices = id(tensor._read(tracer)), (x for x in items if x is not ...)
        identity = source if tracer.survey else 0, *map(shadow_of, indices)
        if isinstance(value := tracer.element(cell), int):
            scalar = run_time(value, identity)
            scalar.is_computed = not tensor._is_argument
            return scalar
        tracer.compiled.turn(value)
        return value
    seen = window(tracer, tensor, extents, starts)
    if len(kept) < tensor.dim:
        check_reshape(tracer, seen, tuple(seen._nominal[axis] for axis in kept))
        seen._logical.cut_out_in = -1  # It is a reshape now.
        seen._shape = [seen._shape[axis] for axis in kept]
        seen._view, seen._home = (x and _without_axes(x, kept) for x in (seen._view, seen._home))
    return seen


def _without_axes(seen: View, kept: Sequence[int]) -> View:
    shape = tuple(0 if 0 in seen.shape else seen.shape[axis] for axis in kept)
    return replace(seen, shape=shape, strides=tuple(seen.strides[axis] for axis in kept))


@forgiving
def set_item(tensor: Tensor, key: Any, value: Any) -> None:
    items: Any = key if isinstance(key, tuple) else (key,)
    if all(map(_is_whole, items)):
        move(tensor, value)
        return
    tracer = active()
    tracer.locate()
    # With an ellipsis PyPTO assembles, whose values differ from a move's only for a view.
    if (
        isinstance(value, Tensor)
        and not tensor._rebinds
        and all(x is ... or _is_whole(x) for x in items)
    ):
        tracer.graphs.assemble(value._read(tracer), tensor._read(tracer))
        replace_value(tracer, tensor, value)
        return
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        message = "PyPTO scatters into a copy and drops it, so nothing is written. Call scatter_."
        tracer.wrong("dropped_scatter", message)
        tensor.scatter_(key.start, key.stop, value)
        return
    starts, extents, kept = _subscripts(tensor, key, reads=False)
    axes = zip(_by_axis(tensor, key), extents, tensor._nominal, strict=True)
    if any(isinstance(x, slice) and x.start is None and n != whole for x, n, whole in axes):
        message = "For a slice with no start, PyPTO writes at stop less the axis's size, not at 0."
        tracer.wrong("open_start", f"{message} Write 0:stop.")
    if not isinstance(value, Tensor):
        if kept:
            raise InputError(
                f"only a tensor can be written to a slice, not {excerpt(value)}. Use pypto.full."
            )
        if tensor._held.dtype is not DType.INT32 or not isinstance(value, int):
            refuse("element", "An element is written only as an int into int32. Use pypto.full.")
        value = scalar_tensor(
            tracer, value.value if isinstance(value, Element) else value, tensor._spec
        )
    elif value.dim != len(kept):
        message = f"The index keeps {len(kept)} axes, and the value has {value.dim}. Reshape it."
        refuse("rank", message)
    if value.dim == len(kept) < tensor.dim:
        source = value
        for axis in (axis for axis in range(tensor.dim) if axis not in kept):
            value = unsqueeze(value, axis)
        check_reshape(tracer, source, value._nominal)
    elif value.dim < tensor.dim:
        value = reshaped(tracer, value, pad_rank(value._nominal, tensor.dim))
    assemble(value, starts, tensor)
