"""Arithmetic on two operands."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY, NUMBERS, UNARY
from ascendsim.ops.catalogue.elementwise.declaring import (
    Routine,
    asks_intrinsic,
    elementwise,
    precision,
)
from ascendsim.ops.catalogue.elementwise.ub_formulas import tiles
from ascendsim.ops.catalogue.elementwise.unary import precise_division
from ascendsim.ops.ir.op import Call, Compiler, Footprint, Objection, Page, Term, everywhere
from ascendsim.ops.ir.program import Array, Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Scalar

Operand = Value | Scalar

_number_op = partial(elementwise, kinds="fiu")
_SUMMABLE = everywhere("int16 int32 fp16 bf16 fp32", "int8 uint8")
_RAISABLE = everywhere("int8 uint8 int16 int32 fp16 bf16 fp32")
_ORDERED = everywhere("int16 int32 fp16 bf16 fp32", "int8 uint8 uint16 uint32")


def _basic(compute: np.ufunc, mix: str, promoted: bool = True) -> Routine:
    return Routine(compute, mix, f"{mix}s", promoted=promoted, stretches=True)


_number_op("add", BINARY, _SUMMABLE, _basic(np.add, "add"))
_number_op("sub", BINARY, _SUMMABLE, _basic(np.subtract, "add"))
_number_op("mul", BINARY, NUMBERS, _basic(np.multiply, "mul"))
_number_op("square", UNARY, NUMBERS, None, expand=lambda graph, x: graph("mul", x, x))


def _extremum_objections(call: Call, device: Device) -> Iterator[Objection]:
    allowed = NUMBERS[device.architecture]
    listed = call.dtype in _ORDERED[device.architecture]
    if call.scalar is not None and listed and call.dtype not in allowed:
        yield Objection(
            "dtype", f"With a scalar, {call.op.name} takes only {', '.join(allowed)}. Cast first."
        )


for _name, _ufunc in (("maximum", np.maximum), ("minimum", np.minimum)):
    elementwise(
        _name, BINARY, _ORDERED, _basic(_ufunc, "max", promoted=False),
        scalars=BINARY, objections=_extremum_objections,
    )  # fmt: skip


def _quotient_dtype(call: Call) -> DType:
    return call.dtype if call.dtype.kind == "f" else DType.FP32


def _div(emit: Emitter, call: Call, x: Operand, y: Operand) -> Value:
    if precise_division(emit, call):
        routine = Routine(np.divide, "div_precise", stretches=True)
    else:
        routine = Routine(
            np.divide, "div", "dup div", "div", stretches=True, intrinsic=asks_intrinsic(call)
        )
    return routine.emit(emit, "div", _quotient_dtype(call), x, y)


_number_op(
    "div", BINARY, NUMBERS, _div, tiles("input other"),
    result=_quotient_dtype, keywords=precision("HIGH_PRECISION"),
)  # fmt: skip


def _floor_div(as_python: bool, emit: Emitter, call: Call, x: Operand, y: Operand) -> Value:
    dtype = call.dtype
    division = "div_precise" if emit.has("div_precise", DType.FP32) else "div"
    if dtype.kind == "f":
        # PyPTO floors the rounded quotient, so 1 // 0.1 is 10. Python corrects it by the remainder.
        if not as_python:
            routine = Routine(lambda a, b: np.floor(a / b), f"{division} cvt", in_fp32=True)
        else:
            mix = f"{division} cvt madd cmps*2 sel*2 adds"
            routine = Routine(np.floor_divide, mix, in_fp32=True, scratch_tiles=2)
        return routine(emit, call, x, y)
    # Integers go through floats inside the routine, so it is costed in fp32.
    if dtype.size_bytes == 1:
        mix = "cvt*6 div"
    elif emit.in_registers:
        mix = "cmps*6 sel*5 copy add*2 div*2 adds"
    else:
        mix = "cvt*8 add*6 sel*4 cmps*3 div*2 mul*2 muls*2 adds*2"
    inputs = [emit.operand(operand, dtype, dtype) for operand in (x, y)]
    return emit.map(
        "floor_div", np.floor_divide, inputs, mix, scratch_tiles=3, costed_as=DType.FP32
    )


def _floor_div_footprint(at: Footprint) -> list[list[Term]]:
    dtype = at.working_dtype()
    names = ("input", "output") if at.call.scalar is not None else ("input", "other", "output")
    temporaries = at.buffer("temporaries", DType.FP32, (6, *at.tile))
    return [[*(at.buffer(name, dtype) for name in names), temporaries]]


_DIVISIBLE = everywhere("int8 uint8 int32 fp16 bf16 fp32")
for _name, _as_python in (("floor_div", False), ("python_floor_div", True)):
    _recipe = partial(_floor_div, _as_python)
    _number_op(_name, BINARY, _DIVISIBLE, _recipe, _floor_div_footprint, listed=not _as_python)


def _power_dtype(call: Call) -> DType:
    given = [tensor.dtype for tensor in call.tensors]
    if isinstance(call.scalar, float) and given[0].kind != "f":
        return DType.FP32
    floats = {dtype for dtype in given if dtype.kind == "f"}
    return DType.FP32 if len(floats) > 1 else floats.pop() if floats else given[0]


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative exponent gives the truncated quotient: 0, but for the bases 1 and -1."""
    negative = exponent < 0
    power = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, power)


# What PyPTO runs for the exponents that it knows, and how many tiles 0.2.0 holds for each.
_KNOWN_EXPONENTS: dict[Scalar, tuple[str, int]] = {
    0: ("dup", 1),
    0.5: ("sqrt", 1),
    1: ("copy", 2),
    2: ("mul", 1),
    3: ("mul*2", 2),
    -0.5: ("sqrt dup div", 2),
    -1: ("dup div", 2),
    -2: ("mul dup div", 2),
}


def _pow(emit: Emitter, call: Call, base: Value, exponent: Operand) -> Value:
    dtype = _power_dtype(call)
    if dtype.kind != "f":
        routine = Routine(_integer_power, "scalar", register_mix="mul*12 sel*6 shift*6 cmps*6")
        return routine.emit(emit, "pow", dtype, base, exponent)
    if not isinstance(exponent, Value):
        exponent_held: Value | Constant = Constant(exponent, DType.FP32, DType.FP32)
    else:
        exponent_held = emit.cast(exponent, DType.FP32)
    if exponent in _KNOWN_EXPONENTS:
        mix = _KNOWN_EXPONENTS[exponent][0]
    elif not emit.in_registers:
        mix = "cmps*7 sel*5 and*4 muls*3 abs*2 cvt*2 dup*2 ln mul exp add cmp"
    elif call.keywords["precision_type"] == "HIGH_PRECISION":
        mix = "ln exp madd*46 cmps*15 sel*15"
    else:
        mix = "abs ln mul exp cmps*15 sel*15"
    inputs = [emit.cast(base, DType.FP32), exponent_held]
    scratch_tiles = 0 if exponent in _KNOWN_EXPONENTS else 2
    return emit.narrow(emit.map("pow", np.power, inputs, mix, scratch_tiles=scratch_tiles), dtype)


def _pow_footprint(at: Footprint) -> list[list[Term]]:
    exponent = at.call.scalar
    dtype = at.working_dtype(in_fp32=at.call.dtype.kind == "f")
    if exponent is None:
        count = 4
    elif exponent in _KNOWN_EXPONENTS:
        count = _KNOWN_EXPONENTS[exponent][1]
    elif not float(exponent).is_integer():
        count = 1 if exponent > 0 else 2
    else:  # Repeated squaring holds a third tile while it multiplies two partial products.
        count = 3 if int(exponent).bit_count() > 1 else 2
    names = ("input", "output", "temporary", "temporary")[:count]
    return [[at.buffer(name, dtype) for name in names], *at.conversion(dtype)]


def _pow_objections(call: Call, device: Device) -> Iterator[Objection]:
    given = {tensor.dtype for tensor in call.tensors}
    mixable = set(dtypes("int32 fp16 bf16 fp32"))
    if len(given) > 1 and not given <= mixable:
        message = f"pow cannot pair {' with '.join(sorted(given))}. Cast one to the other."
        yield Objection("dtype", message, despite_force=True)
    if isinstance(call.scalar, float) and not given <= mixable:
        yield Objection("dtype", f"A {call.dtype} base takes only an int exponent. Cast it first.")


_number_op(
    "pow", BINARY, Page(dtypes=_RAISABLE, equal_ranks=True),
    _pow, Compiler(footprint=_pow_footprint),
    result=_power_dtype, uniform=(), keywords=precision("HIGH_PRECISION"),
    objections=_pow_objections,
)  # fmt: skip
