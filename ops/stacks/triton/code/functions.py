"""The elementwise functions: what each computes, and what the compiler makes of it on A2.

The mixes and the scratch were read off ascendnpu-ir 1.2.0's output for fp32 or int32 blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.conversions import convert
from ascendsim.ops.ir.program import Array

_NARROW_FLOATS = (DType.FP16, DType.BF16)


class Function(NamedTuple):
    compute: Callable[..., Any]
    mix: str  # Of vector instructions. "scalar" is a loop on the scalar unit.
    scratch: int = 0  # Blocks that it needs beside its operands. With none, it works in place.
    gives_bool: bool = False
    takes_fp16: bool = True  # If not, fp16 goes through fp32, as bf16 always does.


def _quotient(a: Array, b: Array) -> Array:
    """Towards zero, as in C."""
    return np.asarray((a - np.fmod(a, b)) // b)


def _remainder(a: Array, b: Array) -> Array:
    """Of integers it has the dividend's sign, as in C. Of floats it has the divisor's."""
    return np.asarray(np.remainder(a, b) if a.dtype.kind == "f" else np.fmod(a, b))


def _high_half(a: Array, b: Array) -> Array:
    bits, unsigned = 8 * a.itemsize, f"u{a.itemsize}"
    wide = (x.view(unsigned).astype(np.uint64 if bits < 64 else object) for x in (a, b))
    return np.asarray(np.multiply(*wide) >> bits).astype(unsigned)


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.abs(b)))


def _half_away(x: Array) -> Array:
    return convert(x, DType.FP32, "ROUND")


def _special(name: str, x: Array) -> Array:
    return np.asarray(getattr(import_module("scipy.special"), name)(x))


def _library(compute: Callable[..., Any] | str, mix: str, scratch: int = 0) -> Function:
    """A function that the compiler builds from fp32 instructions."""
    found = partial(_special, compute) if isinstance(compute, str) else compute
    return Function(found, mix, scratch, takes_fp16=False)


_ARCSINE = "dup*2 abs mul*11 muls*10 adds*9 add*4 div sqrt cmp*2 sel*2"
_GAMMA = "dup*13 abs*4 cmp*14 muls*21 adds*17 sel*10 div*11 add*18 cvt*7 ln*2 mul*10 exp*2"
_SINE = "muls*15 cvt*3 add*10 adds*6 mul*6"

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, "add"),
    "sub": Function(lambda a, b: a ^ b if a.dtype == bool else a - b, "add"),
    "mul": Function(np.multiply, "mul"),
    "div": Function(np.divide, "div"),
    "quotient": Function(_quotient, "cvt*3 div"),
    "remainder": Function(_remainder, "div cvt*2 mul add", 1, takes_fp16=False),
    "and": Function(np.bitwise_and, "and"),
    "or": Function(np.bitwise_or, "and"),
    "xor": Function(np.bitwise_xor, "and*3 not", 1),
    "not": Function(np.invert, "not"),
    "shift_left": Function(np.left_shift, "shift"),
    "shift_right": Function(np.right_shift, "shift"),
    "umulhi": Function(_high_half, "scalar"),
    # The first two pass a NaN on, and the other two ignore it.
    "maximum": Function(np.maximum, "max"),
    "minimum": Function(np.minimum, "max"),
    "fmax": Function(np.fmax, "max"),
    "fmin": Function(np.fmin, "max"),
    "select": Function(np.where, "sel", 1),
    "lt": Function(np.less, "cmp", gives_bool=True),
    "le": Function(np.less_equal, "cmp", gives_bool=True),
    "gt": Function(np.greater, "cmp", gives_bool=True),
    "ge": Function(np.greater_equal, "cmp", gives_bool=True),
    "eq": Function(np.equal, "cmp", gives_bool=True),
    "ne": Function(np.not_equal, "cmp", gives_bool=True),
    "isnan": Function(np.isnan, "cmp", gives_bool=True),
    "isinf": Function(np.isinf, "dup and adds*2 abs maxs muls cvt cmps", 1, gives_bool=True),
    "signbit": Function(np.signbit, "shift dup and cmp", 1, gives_bool=True),
    "abs": Function(np.abs, "abs"),
    "relu": Function(lambda x: np.maximum(x, 0), "maxs"),
    "exp": Function(np.exp, "exp"),
    "exp2": Function(np.exp2, "muls exp", takes_fp16=False),
    "expm1": Function(np.expm1, "exp adds"),
    "log": Function(np.log, "ln", takes_fp16=False),
    "log2": Function(np.log2, "ln*2 dup div", 1, takes_fp16=False),
    "log10": Function(np.log10, "ln div", takes_fp16=False),
    "log1p": Function(np.log1p, "adds ln", takes_fp16=False),
    "sqrt": Function(np.sqrt, "sqrt"),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), "sqrt dup div", 1, takes_fp16=False),
    "floor": _library(np.floor, "cvt"),
    "ceil": _library(np.ceil, "cvt"),
    "round": _library(_half_away, "cvt"),
    "trunc": _library(np.trunc, "dup cmp cvt*2 sel", 3),
    "rint": _library(np.rint, "dup*2 adds*2 cvt*3 cmp*3 sel*4 add*2 abs div muls", 6),
    "sin": _library(np.sin, _SINE, 5),
    "cos": _library(np.cos, _SINE, 4),
    "tan": _library(np.tan, "muls*7 cvt add*11 adds*7 mul*5 div", 5),
    "asin": _library(np.arcsin, _ARCSINE, 8),
    "acos": _library(np.arccos, _ARCSINE, 8),
    "atan": _library(np.arctan, "maxs*2 abs*5 mul*29 muls*7 adds*34 div*4 max*3", 5),
    "atan2": _library(np.arctan2, "maxs*2 abs*5 mul*29 muls*7 adds*34 div*5 cmp*5 sel*6", 6),
    "sinh": _library(np.sinh, "exp dup div*2 add", 1),
    "cosh": _library(np.cosh, "exp dup div*2 add", 1),
    "tanh": _library(np.tanh, "maxs*2 muls exp adds*2 div", 1),
    "asinh": _library(np.arcsinh, "mul adds sqrt add ln", 1),
    "acosh": _library(np.arccosh, "mul adds sqrt add ln", 1),
    "atanh": _library(np.arctanh, "adds*2 muls*2 ln*2 add", 1),
    "erf": _library("erf", "maxs*2 mul*10 muls adds*10 div", 2),
    "erfinv": _library("erfinv", "dup*3 mul*55 muls*18 adds*53 div*11 maxs*8 add*8 exp*4", 9),
    "gamma": _library("gamma", _GAMMA, 14),
    "lgamma": _library("gammaln", _GAMMA, 15),
    "cyl_bessel_i0": Function(
        partial(_special, "i0"), "abs adds*24 mul*53 add*51 exp sqrt div*2 sel", 9
    ),
    "pow": _library(_power, "shift cmps*7 cvt*3 abs*2 div muls*2 add ln mul*2 exp sel*4", 7),
    "hypot": _library(np.hypot, "mul*2 add sqrt"),
    "copysign": _library(np.copysign, "abs muls div dup*2 cmp*3 sel", 3),
    "nextafter": Function(np.nextafter, "dup*3 cmp*4 adds*2 sel*3", 4),
    "ldexp": _library(lambda x, n: np.ldexp(x, n.astype(np.int32)), "muls exp mul"),
    "ilogb": _library(lambda x: np.floor(np.log2(np.abs(x))), "abs ln*2 dup div cvt", 1),
    "fmod": _library(np.fmod, "div cvt*2 mul add", 1),
}
ELEMENTWISE = frozenset({*FUNCTIONS, "cast", "bitcast"})


def elementwise_values(op: str, operands: Sequence[Array], dtype: DType, detail: Any) -> Array:
    """fp16 and bf16 are computed in fp32, and each result is rounded once."""
    if op == "bitcast":
        return operands[0].view(dtype.numpy)
    if op == "cast":
        return _cast(operands[0], dtype, *detail)
    if op not in ("select", "nextafter"):
        operands = [x.astype(np.float32) if _is_narrow_float(x) else x for x in operands]
    return np.asarray(FUNCTIONS[op].compute(*operands)).astype(dtype.numpy, copy=False)


def _is_narrow_float(values: Array) -> bool:
    return values.itemsize <= 2 and values.dtype.kind not in "iub"


def _cast(values: Array, target: DType, mode: str, saturates: bool) -> Array:
    if target in _NARROW_FLOATS and values.dtype.kind in "iub":
        values = values.astype(np.float32)
    return convert(values, target, mode, saturates)
