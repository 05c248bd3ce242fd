"""Views, slices and writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from math import prod
from operator import add, lt, not_
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, dense_strides, integers, pad_rank
from ascendsim.pypto import settings
from ascendsim.pypto.enums import DataType, own_dtype
from ascendsim.pypto.folding.varying import Varying, leading
from ascendsim.pypto.scalars import Element, symbolic, varying_integers
from ascendsim.pypto.tensors import Extents, Tensor
from ascendsim.pypto.tracer import Tracer, active
from ascendsim.simulator.values.memory import as_storage


def _extents(given: Extents, what: str, rank: int) -> Shape:
    return tuple(map(int, _offsets(given, what, rank)))


def _offsets(given: Extents, what: str, rank: int) -> Shape:
    """Unlike extents, they may differ between the iterations that one pass stands for."""
    extents = varying_integers(given, what, "[16, 64]")
    if len(extents) != rank or any([n < 0 for n in extents]):
        raise InputError(
            f"{what} must be {rank} numbers from 0 up, one for each axis, not {list(extents)}."
        )
    return extents


def _valid_within(valid_shape: Extents, nominal: Shape) -> Shape:
    asked = _offsets([max(n, 0) for n in valid_shape], "valid_shape", len(nominal))
    return tuple(map(int, map(min, nominal, asked)))


def _viewing(input: Tensor, name: str) -> Tracer:
    """Begins the op `name`, which gives a view of `input`."""
    tracer = active()
    line = tracer.locate()
    if not isinstance(input, Tensor):
        raise InputError(f"{name} takes a tensor, not {excerpt(input)}.")
    if input._held.storage < tracer.recorder.arguments:
        tracer.viewed.add((input._held.storage, line.where))
    return tracer


def _clipped(view: View, starts: Shape, shape: Shape) -> View:
    axes = zip(shape, view.shape, starts, strict=True)
    room = [int(max(0, min(n, whole - at))) for n, whole, at in axes]
    return view.sliced(starts, tuple(room))


def copy(tracer: Tracer, source: View, target: View) -> None:
    """The copy takes the tile of the op that made `source`, so that the two fuse."""
    if 0 in source.shape:
        return
    builder, first = tracer.builder, len(tracer.builder.nodes)
    maker = next((n for n in builder.nodes[:-9:-1] if n.outputs[0].storage == source.storage), None)
    tile = maker.tile if maker and maker.call.op.unit == "vector" else settings.current.get().tile
    builder.tile = tile if tile and len(tile) >= len(source.shape) and min(tile) > 0 else None  # type: ignore[operator]
    builder.write(source, target)
    tracer.recorded(builder.nodes[first:])


def copy_of(tracer: Tracer, view: View, shape: Shape | None = None) -> View:
    spare = tracer.builder.allocate(Spec(shape or view.shape, view.dtype))
    copy(tracer, view, spare.sliced((0,) * len(view.shape), view.shape))
    return spare


def _with_gaps(tracer: Tracer, view: View, shape: Shape) -> View:
    """A copy in the corner of a larger tensor. The rest reads as zeros, with a warning."""
    spare = tracer.declare(Spec(shape, view.dtype), "")
    copy(tracer, view, spare.sliced((0,) * len(shape), view.shape))
    return spare


def laid_out(tensor: Tensor) -> Tensor:
    """The valid part of `tensor`, inside a tensor that covers its whole nominal shape."""
    tracer = active()
    tracer.locate()
    if tensor._held.shape == tensor._nominal:
        return tensor
    return Tensor._of(copy_of(tracer, tensor._held, tensor._nominal), tensor.shape)


def before_write(tracer: Tracer, tensor: Tensor, target: View) -> None:
    """Earlier views of what is written get a copy. One that is never read again costs nothing."""
    if target.storage in tracer.stand_ins:
        raise InputError(
            "this write would be lost: the tensor is a reshape or a dtype view of part of "
            "another, and is held as a copy. Convert the value, and write it into the original."
        )
    tracer.filled.discard(target.storage)
    windows = tracer.windows.get(target.storage)
    if not windows:
        return
    declared = tracer.declared.get(target.storage)
    for key, other in list(windows.items()):
        seen = other._held
        if isinstance(seen.offset, Varying) and seen.offset.cohort and seen.offset.cohort.ended:
            del windows[key]  # Its iteration is over, and it was not handed on.
        elif (
            other is not tensor
            and 0 not in seen.shape
            and seen.may_overlap(target)
            and not (declared and declared.name and not declared.may_hold(seen))
        ):
            other._view = copy_of(tracer, seen)
            del windows[key]


def _grow(tracer: Tracer, tensor: Tensor, ends: Shape) -> None:
    """A write extends the valid part as far as `ends`, within the nominal shape."""
    held = tensor._held
    shape = tuple(map(int, map(max, held.shape, map(min, tensor._nominal, ends))))
    if shape != held.shape:
        tensor._view = _with_gaps(tracer, held, shape)


def _write(tracer: Tracer, source: Tensor, starts: Shape, tensor: Tensor) -> None:
    values = source._held
    if values.dtype is not tensor._held.dtype:
        raise InputError(
            f"a {values.dtype} tensor is written into a {tensor._held.dtype} one. Cast it first."
        )
    if tensor._home is None and 0 not in values.shape:
        _grow(tracer, tensor, tuple(map(add, starts, values.shape)))
    target = _clipped(tensor._home or tensor._held, starts, values.shape)
    if target.shape != values.shape:
        message = f"{list(values.shape)} at {list(starts)} runs past the end of {tensor.shape}"
        tracer.trap(
            "write_past_end",
            f"A write of {message}. It is cut here, but would overrun on the chip.",
        )
    before_write(tracer, tensor, target)
    copy(tracer, values.sliced((0,) * len(starts), target.shape), target)
    tensor._view = tensor._home or tensor._held


def scalar_tensor(tracer: Tracer, value: float, like: Spec) -> Tensor:
    """One number in memory, to be broadcast."""
    shape = (1,) * len(like.shape)
    try:
        if isinstance(value, Varying) and like.dtype.kind != "f":  # Those that overflow drop out.
            bool((value >= like.dtype.limits[0]) & (value <= like.dtype.limits[1]))
        number = leading(value) if isinstance(value, int) else value
        with np.errstate(over="ignore"):
            data = as_storage(np.array(number, like.dtype.numpy))
    except (OverflowError, ValueError) as error:
        raise InputError(
            f"{like.dtype} cannot hold the scalar {value}. Use a wider dtype."
        ) from error
    return Tensor._of(tracer.recorder.constant(Spec(shape, like.dtype), data), shape)


def view(
    input: Tensor,
    shape: Extents | None = None,
    offsets: Extents | None = None,
    *,
    valid_shape: Extents | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    tracer = _viewing(input, "view")
    if isinstance(shape, DataType):
        shape, dtype = None, shape
    if dtype is not None:
        return _reinterpreted(tracer, input, dtype)
    source, rank = input._held, input.dim
    nominal = _extents(input.shape if shape is None else shape, "a view's shape", rank)
    starts = _offsets([0] * rank if offsets is None else offsets, "a view's offsets", rank)
    valid = nominal if valid_shape is None else _valid_within(valid_shape, nominal)
    tensor = Tensor._of(_clipped(source, starts, valid), nominal, window=True)
    tensor._home = _clipped(input._home or source, starts, valid)
    return tensor._keep_as_it_is()


def _reinterpreted(tracer: Tracer, tensor: Tensor, dtype: DataType) -> Tensor:
    source, target = tensor._held, own_dtype(dtype)
    if source.strides != dense_strides(source.shape) or source.offset:
        source = copy_of(tracer, source)
        tracer.stand_ins.add(source.storage)
    old, new = source.dtype.size_bytes, target.size_bytes
    if source.shape[-1] * old % new:
        raise InputError(
            f"a row of {source.shape[-1]} {source.dtype} is no whole number of {target}."
        )
    shape = (*source.shape[:-1], source.shape[-1] * old // new)
    seen = replace(source, dtype=target, shape=shape, strides=dense_strides(shape))
    nominal = [*tensor.shape[:-1], tensor.shape[-1] * old // new]
    return Tensor._of(seen, nominal, window=True)._keep_as_it_is()


def reshape(
    input: Tensor, shape: Extents, *, valid_shape: Extents | None = None, inplace: bool = False
) -> Tensor:
    tracer, source, nominal = _viewing(input, "reshape"), input._held, list(shape)
    count, known = (
        prod(input._nominal),
        prod(n for n in integers(nominal, "a shape", "[16, 64]") if n != -1),
    )
    if nominal.count(-1) == 1 and known > 0:
        nominal[nominal.index(-1)] = count // known
    whole = _extents(nominal, "a shape", len(nominal))
    if prod(whole) != count:
        raise InputError(
            f"cannot reshape {input.shape} to {list(shape)}: the element counts differ."
        )
    valid = whole
    if valid_shape is not None:
        valid = _valid_within(valid_shape, whole)
    elif source.shape != input._nominal:
        valid = _valid_after_reshape(source.shape, input._nominal, whole)
    if 0 in source.shape or 0 in valid:
        return Tensor._of(tracer.builder.allocate(Spec((0,) * len(whole), source.dtype)), nominal)
    if prod(valid) != prod(source.shape) and source.shape != input._nominal:
        source = _with_gaps(tracer, source, input._nominal)  # The valid parts do not correspond.
    arranged = valid if prod(valid) == prod(source.shape) else whole
    seen = source.reshaped(arranged) or copy_of(tracer, source).reshaped(arranged)
    assert seen is not None, "a dense tensor takes any shape of its size"
    tensor = Tensor._of(seen.sliced((0,) * len(valid), valid), nominal, window=True)
    if inplace:  # The two are one tensor, so a write to either shows in both.
        input._home, input._fresh, input._rebinds = input._home or input._held, False, False
        if seen.storage != input._home.storage:
            tracer.stand_ins.add(seen.storage)
        return tensor
    return tensor._keep_as_it_is()


def _valid_after_reshape(valid: Shape, before: Shape, after: Shape) -> Shape:
    """An axis that is short stays so in the axis that begins where it began."""
    result = list(after)
    for axis, (extent, whole) in enumerate(zip(valid, before, strict=True)):
        places = [
            a for a in range(len(after)) if prod(after[:a]) == prod(before[:axis]) and after[a] > 1
        ]
        if extent != whole and places:
            result[places[0]] = ceil_div(extent * after[places[0]], whole)
    return tuple(result)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    _viewing(input, "unsqueeze")
    if not -input.dim - 1 <= dim <= input.dim:
        raise InputError(
            f"unsqueeze's dim must lie from {-input.dim - 1} to {input.dim}, not {dim}."
        )
    axis = int(dim) % (input.dim + 1)
    shape = [*input.shape[:axis], 1, *input.shape[axis:]]
    return Tensor._of(input._held.unsqueezed(axis), shape, window=True)._keep_as_it_is()


def assemble(
    input: Any, offsets: Any = None, out: Any = None, parallel: bool | None = None, **named: Any
) -> None:
    """assemble(source, offsets, target), or assemble([(source, offsets), ...], target)."""
    tracer = active()
    tracer.locate()
    pairs = [(input, offsets)] if isinstance(input, Tensor) else input
    target = next((x for x in (out, named.get("dst"), offsets) if isinstance(x, Tensor)), None)
    if target is None:
        raise InputError("assemble takes a source, its offsets and the tensor to write into.")
    if parallel is not None:
        tracer.note({"parallel": parallel})
    for source, starts in pairs:
        if not isinstance(source, Tensor):
            raise InputError(f"assemble writes tensors, not {excerpt(source)}.")
        if source.dim != target.dim:
            raise InputError(
                f"assemble needs equal ranks, not {source.shape} into {target.shape}. Reshape it."
            )
        _write(tracer, source, _offsets(starts, "assemble's offsets", target.dim), target)


def _drops_carried_data(tracer: Tracer, tensor: Tensor, other: Tensor) -> bool:
    """Whether `other` continues `tensor` but is valid less far. A mere start value may shrink."""
    old, new = tensor._view, other._held
    return (
        old is not None
        and tensor._nominal == other._nominal
        and any(map(lt, new.shape, old.shape))
        and old.storage not in tracer.filled
        and tracer.derives(new.storage, old.storage)
    )


def move(tensor: Tensor, other: Tensor) -> None:
    """Replaces the whole value."""
    tracer = active()
    tracer.locate()
    if not isinstance(other, Tensor):
        raise InputError(f"only a tensor can be written, not {excerpt(other)}. Use pypto.full.")
    if tensor._rebinds:  # As in PyPTO, the name takes a new value and its source is spared.
        if views := tracer.windows.get(tensor._held.storage):
            views.pop(id(tensor), None)
        tensor._home, tensor._rebinds = None, False
    if tensor._home is None:  # Nothing else sees its storage, so it can take over another.
        if other._fresh and _drops_carried_data(tracer, tensor, other):
            tracer.trap(
                "carried_value_shrinks",
                f"The valid shape of a carried value shrinks from {list(tensor._held.shape)} to "
                f"{list(other._held.shape)}, which drops what the rest held. Use pypto.fillpad on "
                "the partial operand.",
            )
        tensor._view = other._held if other._fresh else copy_of(tracer, other._held)
        tensor._shape, tensor._dtype, other._fresh = other.shape, other._dtype, False
        if other._held == tensor._held:
            other._keep_as_it_is()
        return
    if other._nominal != tensor._nominal and other._held.shape != tensor._home.shape:
        if [n for n in other._nominal if n != 1] == [n for n in tensor._nominal if n != 1]:
            other = reshape(other, tensor.shape)
        elif other.dim != tensor.dim or any(map(int.__gt__, other._held.shape, tensor._nominal)):
            raise InputError(
                f"a tensor of shape {other.shape} cannot replace one of {tensor.shape}. Reshape it."
            )
    _write(tracer, other, (0,) * tensor.dim, tensor)


def _subscripts(tensor: Tensor, key: Any) -> tuple[Shape, Shape, list[int]]:
    """Starts, extents and the axes that a slice keeps. Slices are not clipped, unlike NumPy's."""
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((n for n, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (tensor.dim - len(items) + (at < len(items)))
    if len(items) != tensor.dim or not all(
        isinstance(item, slice | int | np.integer) for item in items
    ):
        raise InputError(
            f"cannot index {tensor.shape} with {excerpt(key)}. Use numbers and slices, one an axis."
        )
    starts, extents = [], []
    for item, whole in zip(items, tensor._nominal, strict=True):
        if isinstance(item, slice) and item.step not in (None, 1):
            raise InputError("a slice's step must be 1.")
        ends = (
            (0 if item.start is None else item.start, whole if item.stop is None else item.stop)
            if isinstance(item, slice)
            else (item,)
        )
        start, *stop = (n + whole if n < 0 else n for n in varying_integers(ends, "an index", "3"))
        if start < 0 or (not stop and start >= whole):
            raise InputError(f"the index {excerpt(key)} lies outside {tensor.shape}.")
        starts.append(start)
        extents.append(max(0, stop[0] - start) if stop else 1)
    return (
        tuple(starts),
        tuple(extents),
        [a for a, item in enumerate(items) if isinstance(item, slice)],
    )


def get_item(tensor: Tensor, key: Any) -> Any:
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        return tensor.gather(key.start, key.stop)
    starts, extents, kept = _subscripts(tensor, key)
    if not kept:
        tracer, cell = active(), _clipped(tensor._held, starts, extents)
        tracer.locate()
        if 0 in cell.shape:
            raise InputError(
                f"the index {excerpt(key)} lies outside the valid shape {tensor.valid_shape}."
            )
        value = tracer.element(cell)
        return symbolic(value) if isinstance(value, int) else value
    seen = view(tensor, extents, starts)
    if len(kept) < tensor.dim:
        seen._shape = [seen._shape[axis] for axis in kept]
        seen._view, seen._home = (x and _without_axes(x, kept) for x in (seen._view, seen._home))
    return seen


def _without_axes(seen: View, kept: Sequence[int]) -> View:
    shape = tuple(0 if 0 in seen.shape else seen.shape[axis] for axis in kept)
    return replace(seen, shape=shape, strides=tuple(seen.strides[axis] for axis in kept))


def set_item(tensor: Tensor, key: Any, value: Any) -> None:
    items: Any = key if isinstance(key, tuple) else (key,)
    whole = [isinstance(x, slice) and x.start is x.stop is x.step is None for x in items]
    # With an ellipsis PyPTO assembles, which differs from a move only for a view.
    if all(item is ... and not tensor._rebinds for item in compress(items, map(not_, whole))):
        move(tensor, value)
        return
    tracer = active()
    tracer.locate()
    if isinstance(key, slice) and isinstance(key.stop, Tensor):
        tensor.scatter_(key.start, key.stop, value)
        return
    starts, _, kept = _subscripts(tensor, key)
    if not isinstance(value, Tensor):
        if kept:
            raise InputError(
                f"only a tensor can be written to a slice, not {excerpt(value)}. Use pypto.full."
            )
        value = scalar_tensor(
            tracer, value.value if isinstance(value, Element) else value, tensor._spec
        )
    if value.dim == len(kept):
        for axis in (axis for axis in range(tensor.dim) if axis not in kept):
            value = unsqueeze(value, axis)
    elif value.dim < tensor.dim:
        value = reshape(value, pad_rank(value._nominal, tensor.dim))
    assemble(value, starts, tensor)
