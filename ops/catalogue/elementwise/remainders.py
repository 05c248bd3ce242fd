"""Remainders, and the other ops of two operands that are built on a division."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import isfinite

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY, FLOATS, NUMBERS
from ascendsim.ops.catalogue.elementwise.declaring import Routine, elementwise, precision
from ascendsim.ops.catalogue.elementwise.ub_formulas import tiles
from ascendsim.ops.catalogue.elementwise.unary import precise_division
from ascendsim.ops.ir.op import Call, Footprint, Objection, Term, everywhere
from ascendsim.ops.ir.program import Array, Compute
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Scalar

Operand = Value | Scalar


def _through_fp32(
    compute: Compute, mix: str, emit: Emitter, call: Call, x: Operand, y: Operand
) -> Value:
    """Integers go through floats inside the routine: it is costed in fp32, but stays exact."""
    if call.dtype.kind == "f":
        return Routine(compute, mix, in_fp32=True, scratch_tiles=1)(emit, call, x, y)
    inputs = [emit.operand(operand, call.dtype, call.dtype) for operand in (x, y)]
    shape = tuple(map(max, zip(*(v.shape for v in inputs if isinstance(v, Value)), strict=True)))
    inputs = [emit.stretch(v, shape, False) if isinstance(v, Value) else v for v in inputs]
    return emit.map(
        call.op.name, compute, inputs, f"{mix} cvt*3", scratch_tiles=2, costed_as=DType.FP32
    )


def _modulo(
    compute: Compute, after: str, emit: Emitter, call: Call, x: Operand, y: Operand
) -> Value:
    """The mix is an estimate: divide, make whole, multiply and subtract."""
    division = "div_precise" if precise_division(emit, call) else "div"
    return _through_fp32(compute, f"{division} cvt mul add {after}", emit, call, x, y)


def _modulo_footprint(at: Footprint, has_temporary: bool = False) -> list[list[Term]]:
    names = ("input", "other", "output") if at.call.scalar is None else ("input", "output")
    held = [at.buffer(name, DType.FP32) for name in names]
    if has_temporary:
        held.append(at.buffer("temporary", DType.FP32, (2, at.tile[-1])))
    return [held]


def _finite_divisor(call: Call, device: Device) -> Iterator[Objection]:
    if call.scalar is not None and not isfinite(call.scalar):
        yield Objection("attr", f"fmod's scalar must be finite, not {call.scalar}.")


def _nonzero_divisor(call: Call, device: Device) -> Iterator[Objection]:
    if call.arguments[1] == 0 and call.dtype.kind != "f":
        yield Objection(
            "attr", f"{call.op.name} of integers by 0 has no defined result. Change the divisor."
        )


elementwise(
    "fmod", BINARY, FLOATS, partial(_modulo, np.fmod, ""), _modulo_footprint, kinds="fiu",
    keywords=precision("HIGH_PRECISION"), objections=_finite_divisor,
)  # fmt: skip
elementwise(
    "remainder", BINARY, NUMBERS, partial(_modulo, np.remainder, "mul cmps add sel"),
    partial(_modulo_footprint, has_temporary=True), kinds="fiu", scalars=BINARY,
    keywords=precision("HIGH_PRECISION"), objections=_nonzero_divisor,
)  # fmt: skip


def _ceiling_quotient(dividend: Array, divisor: Array) -> Array:
    quotient, remainder = np.divmod(dividend, divisor)
    return np.asarray(quotient + (remainder != 0))


def _ceil_div(emit: Emitter, call: Call, x: Value, y: Operand) -> Value:
    """The ceiling of the fp32 quotient, then a correction by the signs of remainder and divisor."""
    division = "div_precise" if emit.has("div_precise", DType.FP32) else "div"
    mix = f"{division} cvt mul*2 add*2 maxs*{6 if isinstance(y, Value) else 4}"
    return _through_fp32(_ceiling_quotient, mix, emit, call, x, y)


elementwise(
    "ceil_div", ("self", "other"), everywhere("int32"), _ceil_div,
    tiles("input other output", with_scalar="input output"), kinds="iu",
    objections=_nonzero_divisor,
)  # fmt: skip

# Euclid's algorithm on the scalar unit. Its steps depend on the values; 8 is an estimate.
elementwise(
    "gcd", BINARY, everywhere("int8 uint8 int16 int32"), Routine(np.gcd, "scalar*8"),
    tiles("input other output", with_scalar="input output"), kinds="iu",
)  # fmt: skip


def _hypot(emit: Emitter, call: Call, x: Value, y: Value) -> Value:
    """The squares of fp16 fit fp32. Wider ranges are first divided by the larger operand."""
    mix = "mul*2 add sqrt" if call.dtype is DType.FP16 else "abs*2 max*2 adds*2 div mul*2 sqrt"
    return Routine(np.hypot, mix, in_fp32=True, scratch_tiles=2)(emit, call, x, y)


def _hypot_footprint(at: Footprint) -> list[list[Term]]:
    """The temporaries are an estimate: two rows."""
    held = [at.buffer(name, at.working_dtype()) for name in (*BINARY, "output")]
    return [[*held, at.buffer("temporaries", DType.FP32, (2, at.tile[-1]))]]


elementwise("hypot", BINARY, FLOATS, _hypot, _hypot_footprint, kinds="f", scalars=())
