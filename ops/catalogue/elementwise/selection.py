"""`where`. Its condition is a bool for each element, or uint8 with a bit for each.

As in PyPTO, bits are packed along the last axis, and a byte's lowest bit is its first element.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY
from ascendsim.ops.catalogue.elementwise.declaring import common_shape
from ascendsim.ops.ir.op import (
    BROADCASTS,
    PARTS,
    PLAIN_SCALAR,
    Call,
    Compiler,
    Footprint,
    Geometry,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    Term,
    Warn,
    declare,
    everywhere,
)
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import BYTE_BITS, Scalar, Shape, Spec, View, ceil_div, round_up
from ascendsim.ops.ir.valid import views_of, with_views

_AS_BITS = "A uint8 condition holds a bit for each element"


def _is_packed(call: Call) -> bool:
    return call.tensors[0].dtype is DType.UINT8


def _last(tensor: Spec) -> int:
    return tensor.shape[-1] if tensor.shape else 1


def _columns(call: Call) -> int:
    """Of the result of a packed condition. Where the choices stretch, every bit counts."""
    mask, *choices = call.tensors
    return next((n for n in map(_last, choices) if n != 1), BYTE_BITS * _last(mask))


def _in_elements(call: Call) -> Call:
    """With a packed condition's bytes as the elements that they stand for."""
    if not _is_packed(call):
        return call
    mask = call.tensors[0]
    bits = Spec((*mask.shape[:-1], BYTE_BITS * _last(mask)), DType.BOOL)
    return replace(call, arguments=(bits, *call.arguments[1:]))


def _broadcast(call: Call) -> Geometry:
    shape = common_shape(call)
    return Geometry((Spec(shape, call.dtype),), shape)


def _geometry(call: Call) -> Geometry:
    if not _is_packed(call):
        return _broadcast(call)
    mask, columns = call.tensors[0], _columns(call)
    needed = ceil_div(columns, BYTE_BITS)
    if _last(mask) not in (1, needed):  # A single byte is repeated along the row.
        raise MeaninglessCallError(
            "broadcast", f"{_AS_BITS}, so rows of {columns:,} need {needed:,} bytes, and {mask} "
            f"has {_last(mask):,}. Pack it, lowest bit first, or make it bool.",
        )  # fmt: skip
    bits = Spec((*mask.shape[:-1], columns), DType.BOOL)
    return _broadcast(replace(call, arguments=(bits, *call.arguments[1:])))


def _by_bit(mask: Array, x: Array, y: Array, column: Array | int = 0) -> Array:
    return np.where(mask >> np.uint8(column % BYTE_BITS) & 1, x, y)


def _where(emit: Emitter, call: Call, condition: Value, *choices: Value | Scalar) -> Value:
    dtype = call.dtype
    working = emit.working_dtype(dtype, "sel")
    inputs = [emit.operand(choice, dtype, working) for choice in choices]
    space = call.op.geometry(call).space
    shape = (1,) * (len(emit.space) - len(space)) + space
    costed_as = DType.FP16 if working.size_bytes <= 2 else DType.FP32
    select = partial(emit.map, "where", dtype=working, shape=shape, costed_as=costed_as)
    if not _is_packed(call):
        condition = emit.stretch(condition, shape, False)
    elif condition.shape[-1] > 1:
        assert condition.view is not None, "a narrower tensor is never made in the same group"
        condition = emit.load_bits(condition.view, shape[-1], condition.name)
    inputs = [emit.stretch(x, shape, False) if isinstance(x, Value) else x for x in inputs]
    if _is_packed(call):  # The select instruction takes bits, so nothing needs comparing.
        chosen = select(_by_bit, [condition, *inputs], "sel", by_column=shape[-1] > 1)
    else:
        mix = "cmps sel" if emit.in_registers else "cvt dup cmp sel"
        chosen = select(np.where, [condition, *inputs], mix)
    return emit.narrow(chosen, dtype)


def _footprint(at: Footprint) -> list[list[Term]]:
    """The result overwrites a choice that is a tensor, if there is one."""
    dtype, (*outer, columns) = at.working_dtype(), at.tile
    if _is_packed(at.call):
        condition = at.buffer("condition", DType.UINT8, (*outer, ceil_div(columns, BYTE_BITS)))
    else:
        condition = at.buffer("condition", DType.BOOL)
    choices = zip(BINARY, at.call.arguments[1:], strict=True)
    names = [name for name, x in choices if isinstance(x, Spec)] or ["output"]
    temporary = Term("temporary", 12448 if dtype is DType.FP32 else 8352)
    held = [condition, *(at.buffer(name, dtype) for name in names), temporary]
    return [held, *at.conversion(dtype)]


def _splits_a_byte(call: Call, tile: Shape) -> str | None:
    if not _is_packed(call) or tile[-1] % BYTE_BITS == 0:
        return None
    return (
        f"{_AS_BITS}, so the tile's last extent must be a multiple of {BYTE_BITS}. "
        f"Use {round_up(tile[-1], BYTE_BITS)}, not {tile[-1]}."
    )


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    condition = call.tensors[0]
    if condition.dtype not in (DType.BOOL, DType.UINT8):
        message = f"where's condition is {condition.dtype}. Make it bool, with a comparison."
        yield Objection("dtype", message, basis="compiler", despite_force=True)
    if _is_packed(call) and (columns := _columns(call)) % BYTE_BITS:
        message = f"{_AS_BITS}, so rows must be a multiple of {BYTE_BITS} long, not {columns:,}."
        yield Objection("alignment", f"{message} Pad them, or make it bool.", basis="compiler")
    if _is_packed(call) and any(len(x.shape) > len(condition.shape) for x in call.tensors):
        message = "PyPTO does not add axes to a uint8 condition. Give it leading 1s."
        yield Objection("rank", message, basis="compiler")
    if call.scalar is not None and call.dtype is not DType.FP32:
        yield Objection(
            "dtype",
            f"PyPTO takes a plain scalar in where as fp32, beside a {call.dtype} tensor. "
            "Pass it a pypto.Element of that dtype.",
            level="warning",
            rule=PLAIN_SCALAR,
        )


def _with_columns(view: View, most: int) -> View:
    return view.narrowed(len(view.shape) - 1, 0, min(most, view.shape[-1]))


def _on_valid_bits(nominal: Call, held: Call, warn: Warn) -> Call:
    """A column is valid if it is in the choices, and the byte with its bit is too."""
    if not _is_packed(nominal):
        return held
    (mask, *choices), (whole_mask, *whole_choices) = views_of(held), nominal.tensors
    spanning = [_last(x) > 1 for x in whole_choices]
    widths = [_last(x) for x, spans in zip(choices, spanning, strict=True) if spans]
    if _last(whole_mask) > 1 or not widths:
        widths.append(BYTE_BITS * _last(mask))
    columns = min(widths)
    views = [_with_columns(x, columns) for x in choices]
    call = with_views(held, [_with_columns(mask, ceil_div(columns, BYTE_BITS)), *views])
    return replace(call, op=_FIRST_COLUMN) if columns == 1 else call


_WHERE = declare(
    Op(
        name="where", family="elementwise", operands=("condition", *BINARY), uniform=BINARY,
        scalars=BINARY, geometry=_geometry, recipe=_where, objections=_objections,
        page=Page(dtypes=everywhere("int16 int32 fp16 bf16 fp32", "int8 uint8"), equal_ranks=True),
        compiler=Compiler(
            footprint=_footprint, mixes_dtypes=True, tile_fault=_splits_a_byte,
            as_broadcast=_in_elements,
        ),
        in_kernel=replace(BROADCASTS, adjusted=_on_valid_bits),
    )
)  # fmt: skip
# Choices with one valid column look as if they stretched over a whole byte, but they must not.
_FIRST_COLUMN = PARTS["where on one column"] = replace(
    _WHERE, name="where on one column", geometry=_broadcast, listed=False
)
