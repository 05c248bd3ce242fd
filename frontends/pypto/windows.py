"""Views and reshapes."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from operator import add, gt

import numpy as np

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.folding.varying import Varying, leading
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, dense_strides, integers
from ascendsim.ops.stacks.pypto.compiler.refusals import By, MistakeError, NotModelledError, refuse
from ascendsim.ops.stacks.pypto.compiler.surface import reshapes_in_place
from ascendsim.pypto import settings
from ascendsim.pypto.enums import DataType, own_dtype
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.scalars import is_run_time, need_constants, run_time, varying_integers
from ascendsim.pypto.tensors import Extents, Tensor
from ascendsim.pypto.tracer import Tracer, active, surveying
from ascendsim.simulator.values.memory import as_storage


def _extents(given: Extents, what: str, rank: int) -> Shape:
    extents = integers(given, what, "[16, 64]")
    if len(extents) != rank or any([n < 0 for n in extents]):
        raise InputError(
            f"{what} must be {rank} numbers from 0 up, one for each axis, not {list(extents)}."
        )
    return extents


def offsets_of(given: Extents, what: str, rank: int) -> Shape:
    """Unlike extents, they may differ between the iterations that one pass stands for."""
    offsets = varying_integers(given, what, "[16, 64]")
    if len(offsets) != rank:
        raise InputError(f"{what} must be {rank} numbers, one for each axis, not {list(offsets)}.")
    if surveying():
        return (0,) * rank
    if any([n < 0 for n in offsets]):
        raise outside(f"{what} must be numbers from 0 up, not {list(offsets)}.")
    return offsets


def outside(message: str) -> MistakeError:
    return MistakeError("out_of_range", message, compiles=True)


def _valid_within(valid_shape: Extents, nominal: Shape) -> Shape:
    asked = offsets_of([max(n, 0) for n in valid_shape], "valid_shape", len(nominal))
    return nominal if surveying() else tuple(map(int, map(min, nominal, asked)))


def viewing(input: Tensor, name: str) -> Tracer:
    """Begins the op `name`, which gives a view of `input`."""
    tracer = active()
    line = tracer.locate()
    if not isinstance(input, Tensor):
        raise InputError(f"{name} takes a tensor, not {excerpt(input)}.")
    if input._held.storage < tracer.recorder.arguments:
        tracer.viewed.add((input._held.storage, line.where))
    return tracer


def clipped(view: View, starts: Shape, shape: Shape) -> View:
    if surveying():
        return view.sliced(starts, shape)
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


def with_gaps(tracer: Tracer, view: View, shape: Shape) -> View:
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
    whole = Tensor._of(copy_of(tracer, tensor._held, tensor._nominal), tensor.shape)
    return whole._derived(tracer, tensor)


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
    held = tracer.recorder.constant(Spec(shape, like.dtype), data)
    if isinstance(value, Varying) and value.cohort and (folder := tracer.folder):
        with np.errstate(over="ignore"):
            each = folder.cohort.spread(value).astype(like.dtype.numpy)
        folder.current.constants[held.storage] = as_storage(each).reshape(len(each), -1)
    return Tensor._of(held, shape)


@forgiving
def view(
    input: Tensor,
    shape: Extents | None = None,
    offsets: Extents | None = None,
    *,
    valid_shape: Extents | None = None,
    dtype: DataType | None = None,
) -> Tensor:
    tracer = viewing(input, "view")
    if isinstance(shape, DataType):
        shape, dtype = None, shape
    if dtype is not None:
        return _reinterpreted(tracer, input, dtype)._derived(tracer, input)
    if shape is None or offsets is None:
        refuse("call", "view needs a shape and offsets, such as view(x, [8, 64], [0, 0]).")
    need_constants(shape, "A view's shape", "Give a constant, and the rest as valid_shape.")
    return window(tracer, input, shape, offsets, valid_shape)


def window(
    tracer: Tracer,
    input: Tensor,
    shape: Extents | None,
    offsets: Extents | None,
    valid_shape: Extents | None = None,
) -> Tensor:
    source, rank = input._held, input.dim
    nominal = _extents(input.shape if shape is None else shape, "a view's shape", rank)
    starts = offsets_of([0] * rank if offsets is None else offsets, "a view's offsets", rank)
    valid = nominal if valid_shape is None else _valid_within(valid_shape, nominal)
    tensor = Tensor._of(clipped(source, starts, valid), nominal, window=True)
    tensor._home = clipped(input._home or source, starts, valid)
    if tensor._home.shape != valid and 0 not in valid:
        _check_reach(tracer, input, starts, valid, given=valid_shape is not None)
    return tensor._derived(tracer, input, is_view=True)._keep_as_it_is()


def _check_reach(tracer: Tracer, source: Tensor, starts: Shape, valid: Shape, given: bool) -> None:
    """`given` says that the valid shape is the user's own."""
    called = f"{source.name or 'its source'}, {list(source._nominal)}"
    at = f"at {list(map(leading, starts))}"
    if given and any(map(gt, map(add, starts, valid), source._nominal)):
        message = (
            f"The valid_shape {list(valid)} {at} runs past the end of {called}, and the chip "
            "would read on. Bound it with pypto.min."
        )
        tracer.wrong("valid_past_end", message)
        return
    axes = [axis for axis, size in enumerate(source._nominal) if starts[axis] >= size]
    # PyPTO works out that nothing is valid. That suits the last tile of a loop, and any tile on a
    # DYNAMIC axis, but an index from data or far past the end has lost what it meant to read.
    is_astray = any(
        not is_run_time(source._shape[a])
        and (tracer.steered_by or starts[a] >= source._nominal[a] + valid[a])
        for a in axes
    )
    if axes:
        message = f"The view {at} lies outside {called}, so nothing is read. Check the index."
        (tracer.wrong if is_astray else tracer.trap)("out_of_range", message)


def _reinterpreted(tracer: Tracer, tensor: Tensor, dtype: DataType) -> Tensor:
    source, target = tensor._held, own_dtype(dtype)
    if (source.dtype.bits < 8) != (target.bits < 8):
        raise NotModelledError(
            f"a view of {source.dtype} as {target} is not modelled. Annotate the kernel's uint8 "
            "argument as DT_FP4_E2M1, which unpacks it."
        )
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


@forgiving
def reshape(
    input: Tensor, shape: Extents, *, valid_shape: Extents | None = None, inplace: bool = False
) -> Tensor:
    tracer = viewing(input, "reshape")
    if not inplace or valid_shape is not None:
        mend = "Pass inplace=True, or reshape a view of constant shape."
        need_constants([*shape, *input._shape * (not inplace)], "reshape", mend)
    elif -1 in [n for n in shape if not is_run_time(n)] and any(map(is_run_time, input._shape)):
        refuse("symbolic", "With a DYNAMIC axis, -1 is not worked out. Write the size.", By.OLD)
    result = reshaped(tracer, input, shape, valid_shape, inplace)._derived(tracer, input)
    if not inplace:
        check_reshape(tracer, input, result._nominal)
    return result


def check_reshape(tracer: Tracer, source: Tensor, shape: Shape) -> None:
    """PyPTO copies a view before it reshapes it, and that copy needs a tile of the view's rank."""
    tile = settings.current.get().tile or ()
    is_copied = tracer.graphs.is_part(source._logical)
    if is_copied and len(tile) < source.dim and not reshapes_in_place(source._nominal, shape):
        message = (
            f"A view of {source.dim} axes is copied before it is reshaped or an index drops an "
            f"axis, so it needs a tile of {source.dim} axes. Set one before this line."
        )
        refuse("tile", message, By.OLD)


def reshaped(
    tracer: Tracer,
    input: Tensor,
    shape: Extents,
    valid_shape: Extents | None = None,
    inplace: bool = False,
) -> Tensor:
    source, nominal = input._held, list(shape)
    if tracer.survey and any(map(is_run_time, [*nominal, *input._shape])):  # Sizes may be unreal.
        nominal = [run_time(1, id(input)) if not is_run_time(n) and n == -1 else n for n in nominal]
        return Tensor._of(
            tracer.builder.allocate(Spec(tuple(max(1, int(n)) for n in nominal), source.dtype)),
            nominal,
        )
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
        source = with_gaps(tracer, source, input._nominal)  # The valid parts do not correspond.
    arranged = valid if prod(valid) == prod(source.shape) else whole
    seen = source.reshaped(arranged) or copy_of(tracer, source).reshaped(arranged)
    assert seen is not None, "a dense tensor takes any shape of its size"
    tensor = Tensor._of(seen.sliced((0,) * len(valid), valid), nominal, window=True)
    if inplace:  # The two are one tensor, so a write to either shows in both.
        input._home, input._fresh, input._rebinds = input._home or input._held, False, False
        if seen.storage != input._home.storage:
            tracer.stand_ins.add(seen.storage)
            tracer.aliases[seen.storage] = input._home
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


@forgiving
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    tracer = viewing(input, "unsqueeze")
    need_constants(input._shape, "unsqueeze", "Reshape in place, or take a view first.")
    if not -input.dim - 1 <= dim <= input.dim:
        raise InputError(
            f"unsqueeze's dim must lie from {-input.dim - 1} to {input.dim}, not {dim}."
        )
    axis = int(dim) % (input.dim + 1)
    shape = [*input.shape[:axis], 1, *input.shape[axis:]]
    tensor = Tensor._of(input._held.unsqueezed(axis), shape, window=True)
    return tensor._derived(tracer, input)._keep_as_it_is()
