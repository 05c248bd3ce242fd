"""Assembles and moves."""

from __future__ import annotations

from dataclasses import replace
from operator import add, gt
from typing import Any

from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.folding.varying import Varying
from ascendsim.ops.ir.tensors import Shape, View, dense_strides
from ascendsim.ops.rules.rule import ASIDE
from ascendsim.ops.stacks.pypto.compiler.refusals import By, NotModelledError, refuse
from ascendsim.pypto import settings
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.tensors import Tensor
from ascendsim.pypto.tracer import Tracer, active
from ascendsim.pypto.windows import clipped, copy, copy_of, offsets_of, outside, reshaped, with_gaps

_NO_TILE = "A plain copy needs a tile too. Call set_vec_tile_shapes first."


def _has_ended(view: View) -> bool:
    """Whether its iteration is over, and it was not handed on."""
    offset = view.offset
    return isinstance(offset, Varying) and offset.cohort is not None and offset.cohort.ended


def before_write(tracer: Tracer, tensor: Tensor, target: View) -> None:
    """Earlier views of what is written get a copy. One that is never read again costs nothing."""
    if target.storage in tracer.stand_ins:
        raise NotModelledError(
            "this write would be lost: the tensor is a reshape or a dtype view of part of "
            "another, and is held as a copy. Convert the value, and write it into the original."
        )
    for storage, original in list(tracer.aliases.items()):
        if _has_ended(original) or original.may_overlap(target):
            tracer.stale.update([storage] * (not _has_ended(original)))
            del tracer.aliases[storage]
    windows = tracer.windows.get(target.storage)
    if not windows:
        return
    declared = tracer.declared.get(target.storage)
    for key, other in list(windows.items()):
        seen = other._held
        if _has_ended(seen):
            del windows[key]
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
        tensor._view = with_gaps(tracer, held, shape)


def _write(tracer: Tracer, source: Tensor, starts: Shape, tensor: Tensor) -> View:
    """Gives what was written."""
    values = source._held
    if values.dtype is not tensor._held.dtype:
        raise InputError(
            f"a {values.dtype} tensor is written into a {tensor._held.dtype} one. Cast it first."
        )
    if tensor._home is None and 0 not in values.shape:
        _grow(tracer, tensor, tuple(map(add, starts, values.shape)))
    target = clipped(tensor._home or tensor._held, starts, values.shape)
    if target.shape != values.shape:
        message = f"{list(values.shape)} at {list(starts)} runs past the end of {tensor.shape}"
        mend = "Give the source's view a valid_shape that ends with the target."
        tracer.wrong("write_past_end", f"A write of {message}, and the chip would overrun. {mend}")
    if overhang := source._overhang:
        room = clipped(tensor._home or tensor._held, starts, source._nominal).shape
        if any(room[axis] > values.shape[axis] for axis in overhang.axes):
            tracer.wrong(*overhang.mistake("writes", tracer.line.where))
    before_write(tracer, tensor, target)
    copy(tracer, values.sliced((0,) * len(starts), target.shape), target)
    tensor._view = tensor._home or tensor._held
    return target


@forgiving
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
    call = len(tracer.builder.storage_bytes) if parallel else None
    for place, (source, starts) in enumerate(pairs):
        if not isinstance(source, Tensor):
            raise InputError(f"assemble writes tensors, not {excerpt(source)}.")
        if source.dim != target.dim:
            raise InputError(
                f"assemble needs equal ranks, not {source.shape} into {target.shape}. Reshape it."
            )
        if settings.current.get().tile is None and source._held.storage < tracer.recorder.arguments:
            refuse("tile", _NO_TILE, By.OLD)
        written = _write(
            tracer, source, offsets_of(starts, "assemble's offsets", target.dim), target
        )
        tracer.graphs.assemble(source._read(tracer), target._read(tracer))
        _note_if_parallel(tracer, written, call, place)


def _note_if_parallel(
    tracer: Tracer, written: View, call: int | None = None, place: int = 0
) -> None:
    if 0 not in written.shape:
        cohort = tracer.folder.cohort if tracer.folder else None
        tracer.parallel.add(tracer.line, written, cohort, call, place)


@forgiving
def move(tensor: Tensor, other: Tensor) -> None:
    """Replaces the whole value."""
    tracer = active()
    tracer.locate()
    if not isinstance(other, Tensor):
        raise InputError(f"only a tensor can be written, not {excerpt(other)}. Use pypto.full.")
    if other is tensor:
        return
    is_plain_copy = (
        tensor._is_argument and other._view and other._view.storage < tracer.recorder.arguments
    )
    if is_plain_copy and not other._is_argument and settings.current.get().tile is None:
        refuse("tile", _NO_TILE, By.OLD)
    tensor._logical, tensor._moved = other._read(tracer), None
    other._moved = tracer.passes[-1], tracer.line
    if tensor._rebinds and tensor._held.storage < tracer.recorder.arguments:
        message = "This only rebinds a view. What it viewed is not written."
        tracer.trap("rebound_view", message, rule=ASIDE)
        tracer.rebound[tensor._logical] = tracer.line
    replace_value(tracer, tensor, other)


def replace_value(tracer: Tracer, tensor: Tensor, other: Tensor) -> None:
    declared = other._view and tracer.declared.get(other._view.storage)
    if declared and declared.name and not declared.writes:  # It has no data to hand over.
        if tensor._home is None or tensor._rebinds:
            tensor._view, tensor._shape, tensor._dtype = other._view, other.shape, other._dtype
            tensor._home, tensor._rebinds = None, False
        return
    if tensor._rebinds:  # As in PyPTO, the name takes a new value and its source is spared.
        if views := tracer.windows.get(tensor._held.storage):
            views.pop(id(tensor), None)
        tensor._home, tensor._rebinds = None, False
    if tensor._home is None:  # Nothing else sees its storage, so it can take over another.
        tensor._overhang = other._overhang
        tensor._view = other._held if other._fresh else copy_of(tracer, other._held)
        tensor._shape, tensor._dtype, other._fresh = other.shape, other._dtype, False
        if other._held == tensor._held:
            other._keep_as_it_is()
        return
    home, same_dtype = tensor._home, other._held.dtype is tensor._home.dtype
    fits = other.dim == tensor.dim and not any(map(gt, other._held.shape, tensor._nominal))
    if not (same_dtype and (fits or other._held.shape == home.shape)):
        if same_dtype and [n for n in other._nominal if n != 1] == [
            n for n in tensor._nominal if n != 1
        ]:
            other = reshaped(tracer, other, tensor.shape)
        else:
            _take_layout(tracer, tensor, home, other)
    _note_if_parallel(tracer, _write(tracer, other, (0,) * tensor.dim, tensor))


def _take_layout(tracer: Tracer, tensor: Tensor, home: View, other: Tensor) -> None:
    """PyPTO stores what is moved into an argument as it is, whatever that argument was."""
    taken = other._spec
    if tracer.survey is None and (
        taken.size_bytes > home.size_bytes
        or home.offset
        or home.strides != dense_strides(home.shape)
    ):
        raise outside(
            f"a tensor of shape {other.shape} in {taken.dtype} cannot replace one of "
            f"{tensor.shape} in {home.dtype}. Reshape or cast it."
        )
    if taken.dtype is not home.dtype or taken.size_bytes != home.size_bytes:
        message = f"{taken} is stored as raw bytes in {tensor._spec}. Cast or reshape it first."
        tracer.trap("moved_bytes", message)
    layout = replace(home, shape=taken.shape, dtype=taken.dtype, strides=dense_strides(taken.shape))
    tensor._view, tensor._home, tensor._shape, tensor._dtype = (
        layout,
        layout,
        other.shape,
        other._dtype,
    )
