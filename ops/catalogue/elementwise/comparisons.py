"""Comparisons and logic."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY, UNARY
from ascendsim.ops.catalogue.elementwise.declaring import Routine, elementwise
from ascendsim.ops.ir.op import (
    PLAIN_SCALAR,
    Call,
    Compiler,
    Footprint,
    Objection,
    Page,
    Term,
    everywhere,
)
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Scalar, Shape, ceil_div, round_up

# A comparison gives a bit mask, which is then turned into one byte for each element.
_MASK_TO_BYTES = "dup*2 sel cvt"


def _comparison_footprint(at: Footprint) -> list[list[Term]]:
    dtype, tile = at.working_dtype(), at.tile
    names = BINARY if at.call.scalar is None else UNARY
    read = tile
    if len(tile) > 1:  # The last row is read as a whole repeat, so rows are added behind it.
        spare = ceil_div(at.device.vector.width_bytes, at.row_bytes(dtype, tile[-1])) - 1
        read = (*tile[:-2], tile[-2] + spare, tile[-1])
    fixed = (12480 if dtype.size_bytes == 4 else 12608) - 32 * (at.call.scalar is not None)
    held = [at.buffer(name, dtype, read) for name in names]
    temporary = Term("temporary", round_up(fixed, at.row_bytes(DType.BOOL, tile[-1])))
    return [[*held, at.buffer("output", DType.BOOL), temporary], *at.conversion(dtype)]


def _compare(ufunc: np.ufunc, emit: Emitter, call: Call, x: Value, y: Value | Scalar) -> Value:
    mix = f"{'cmp' if isinstance(y, Value) else 'cmps'} {_MASK_TO_BYTES}"
    if not emit.has("cmp", x.dtype) and x.dtype.kind != "f":  # By the sign of a difference.
        mix = "max add maxs cvt*2"
    return Routine(ufunc, mix, register_mix="cmp sel", result=DType.BOOL)(emit, call, x, y)


def _needs_float_scalar(call: Call, device: Device) -> Iterator[Objection]:
    if isinstance(call.scalar, int) and call.dtype.kind == "f":
        message = f"PyPTO's {call.op.name} takes a float scalar. Write {call.scalar}.0."
        yield Objection("dtype", message, basis="compiler")
    elif isinstance(call.scalar, int):
        message = f"PyPTO's {call.op.name} takes no plain int. Pass it as a pypto.Element."
        yield Objection("dtype", message, "warning", "compiler", rule=PLAIN_SCALAR)


_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
for _name, _ufunc in _COMPARISONS.items():
    elementwise(
        _name, BINARY, Page(dtypes=everywhere("fp16 fp32", "int16"), equal_ranks=True),
        lambda emit, call, x, y, ufunc=_ufunc: _compare(ufunc, emit, call, x, y),
        Compiler(footprint=_comparison_footprint, rank=(1, 5), mixes_dtypes=True),
        result=DType.BOOL, objections=_needs_float_scalar,
    )  # fmt: skip


def _logic(ufunc: np.ufunc, emit: Emitter, call: Call, *operands: Value) -> Value:
    if all(operand.dtype is DType.BOOL for operand in operands):
        return Routine(ufunc, "and")(emit, call, *operands)
    mix = f"cmps*{len(operands)} and {_MASK_TO_BYTES}"
    wide = any(operand.dtype.size_bytes > 2 for operand in operands)
    costed_as = DType.FP32 if wide else DType.FP16
    return emit.map(call.op.name, ufunc, operands, mix, dtype=DType.BOOL, costed_as=costed_as)


def _logic_temporary(dtype: DType, operands: int) -> int:
    if operands == 2:
        return 1216
    if dtype.kind in "iu" and dtype.size_bytes > 1:
        return 2048 * dtype.size_bytes
    return 20736 if dtype is DType.FP32 else 12800


def logic_footprint(at: Footprint) -> list[list[Term]]:
    """bf16 is promoted, and the result overwrites an operand of its own width."""
    dtypes = [DType.FP32 if x.dtype is DType.BF16 else x.dtype for x in at.call.tensors]
    held = [at.buffer(name, dtype) for name, dtype in zip(BINARY, dtypes, strict=False)]
    if dtypes[0].size_bytes > 1:
        held.append(at.buffer("output", DType.BOOL))
    temporary = Term("temporary", _logic_temporary(dtypes[0], len(dtypes)))
    return [[*held, temporary], *at.conversion(dtypes[0])]


def _logic_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    element_bytes = 1 + sum(tensor.dtype.size_bytes for tensor in call.tensors)
    temporary = _logic_temporary(call.dtype, len(call.tensors))
    return prod(tile) * element_bytes + temporary, "operands, output and a temporary"


_TRUTHS = "bool int8 uint8 int16 int32 fp16 bf16 fp32"
for _name, _operands, _ufunc, _dtypes in (
    ("logical_and", BINARY, np.logical_and, _TRUTHS),
    ("logical_or", BINARY, np.logical_or, _TRUTHS),
    ("logical_not", UNARY, np.logical_not, f"{_TRUTHS} uint16 uint32"),
):
    elementwise(
        _name, _operands,
        Page(dtypes=everywhere(_dtypes), equal_ranks=True, ub_bytes=_logic_page_bytes),
        lambda emit, call, *operands, ufunc=_ufunc: _logic(ufunc, emit, call, *operands),
        logic_footprint, result=DType.BOOL, uniform=(), scalars=(),
    )  # fmt: skip
