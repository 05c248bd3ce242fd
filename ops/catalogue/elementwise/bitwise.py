"""Operations on bits."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from ascendsim.configs.dtypes import dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY, UNARY
from ascendsim.ops.catalogue.elementwise.comparisons import logic_footprint
from ascendsim.ops.catalogue.elementwise.declaring import Routine, elementwise
from ascendsim.ops.catalogue.elementwise.ub_formulas import tiles
from ascendsim.ops.ir.op import Call, DTypeTable, Objection, Page, everywhere
from ascendsim.ops.ir.program import Array, Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Scalar, Shape

_INTEGERS = "int8 uint8 int16 uint16 int32 uint32"
_SHIFTABLE: DTypeTable = {"2201": dtypes("int16 uint16"), "3510": dtypes(_INTEGERS)}
_ufunc: np.ufunc
_bit_op = partial(elementwise, kinds="iub")


def _xor(emit: Emitter, call: Call, x: Value, other: Value | Scalar) -> Value:
    if emit.has("xor", x.dtype):
        return Routine(np.bitwise_xor, "xor", name="XOR")(emit, call, x, other)
    # With no such instruction: (x or y) and not (x and y). A scalar is filled in for each use.
    if isinstance(other, Value):
        shape = tuple(map(max, x.shape, other.shape))
        x, other = (emit.stretch(value, shape, False) for value in (x, other))

    def y() -> Value:
        if isinstance(other, Value):
            return other
        return emit.fill(Constant(other, x.dtype, x.dtype), x.shape)

    either = emit.map("OR", np.bitwise_or, [x, y()], "and")
    both = emit.map("AND", np.bitwise_and, [x, y()], "and")
    return emit.map(
        "AND", np.bitwise_and, [either, emit.map("NOT", np.invert, [both], "not")], "and"
    )


def _three_buffers(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    first, second = call.dtype.size_bytes, call.tensors[-1].dtype.size_bytes
    sizes = [prod(tile) * size for size in (first, second, first)]
    return sum(sizes), "input {:,} B + other {:,} B + temporary {:,} B".format(*sizes)


def _no_float_scalar(call: Call, device: Device) -> Iterator[Objection]:
    if isinstance(call.scalar, float):
        message = f"{call.op.name} takes an int scalar, not {call.scalar}."
        yield Objection("dtype", message, basis="compiler", despite_force=True)


_bit_op(
    "bitwise_xor", BINARY,
    Page(
        dtypes=everywhere("int8 uint8 int16 uint16", "int32"),
        single_axis_broadcast=True, founding=True, ub_bytes=_three_buffers,
    ),
    _xor, tiles("input other temporary"), objections=_no_float_scalar,
)  # fmt: skip
for _name, _ufunc in (("bitwise_and", np.bitwise_and), ("bitwise_or", np.bitwise_or)):
    _bit_op(
        _name, BINARY, everywhere(_INTEGERS), Routine(_ufunc, "and", "dup and", "and"),
        tiles("input other"), objections=_no_float_scalar,
    )  # fmt: skip
_bit_op(
    "bitwise_not", UNARY, everywhere(f"bool {_INTEGERS}"), Routine(np.invert, "not"),
    lambda at: (logic_footprint if at.call.dtype.kind == "b" else tiles("input"))(at),
)  # fmt: skip


def _shifted(shift: np.ufunc, values: Array, counts: Array) -> Array:
    """A count below 0 or above the width shifts every bit out."""
    width = 8 * values.dtype.itemsize
    return np.asarray(shift(values, np.where((counts < 0) | (counts > width), width, counts)))


for _name, _ufunc in (("left", np.left_shift), ("right", np.right_shift)):
    elementwise(
        f"bitwise_{_name}_shift", BINARY, _SHIFTABLE,
        Routine(
            partial(_shifted, _ufunc), "adds*9 scalar", "shift", "adds*9 shift", scratch_tiles=1
        ),
        tiles("input other clamped temporary", with_scalar="input"),
        scalars=BINARY, kinds="iu",
    )  # fmt: skip
