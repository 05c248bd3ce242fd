"""Functions of one tensor. Instruction mixes are those of PyPTO's lowering."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import FLOATS, NUMBERS, UNARY
from ascendsim.ops.catalogue.elementwise.declaring import (
    Routine,
    asks_intrinsic,
    elementwise,
    precision,
)
from ascendsim.ops.catalogue.elementwise.ub_formulas import tiles
from ascendsim.ops.ir.op import Call, Compiler, Footprint, Keyword, Page, Term, everywhere
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.program import Array, Compute
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Shape, pad_rank, round_up

MAX_DECIMALS = 38


def precise_division(emit: Emitter, call: Call) -> bool:
    """Whether the call asks for the long division routine and the unit has one."""
    asked = call.keywords.get("precision_type") == "HIGH_PRECISION"
    return asked and emit.has("div_precise", DType.FP32)


def _intrinsic(routine: Routine) -> Any:
    """A recipe that is the bare instruction unless the call asks for HIGH_PRECISION."""
    return lambda emit, call, x: replace(routine, intrinsic=asks_intrinsic(call))(emit, call, x)


def _dividing(compute: Compute, before: str) -> Any:
    """A recipe that ends in a division of 1 by something."""

    def recipe(emit: Emitter, call: Call, x: Value) -> Value:
        mix = f"{before} dup {'div_precise' if precise_division(emit, call) else 'div'}"
        routine = Routine(compute, mix, in_fp32=bool(before), scratch_tiles=1)
        return replace(routine, intrinsic=asks_intrinsic(call))(emit, call, x)

    return recipe


def _to_whole(compute: Compute) -> Any:
    def recipe(emit: Emitter, call: Call, x: Value) -> Value:
        if x.dtype.kind != "f":
            return emit.map("copy", None, [x], "copy")
        return Routine(compute, "cvt", in_fp32=True)(emit, call, x)

    return recipe


def _round_floats(decimals: int, values: Array) -> Array:
    scale = np.float32(10.0 ** abs(decimals))
    if decimals < 0:
        return np.asarray(np.rint(values / scale) * scale)
    return np.asarray(np.rint(values * scale) / scale)


def _round(emit: Emitter, call: Call, x: Value) -> Value:
    decimals = call.keywords["decimals"]
    if x.dtype.kind == "f":
        compute = partial(_round_floats, decimals) if decimals else np.rint
        return Routine(compute, "muls*2 cvt", in_fp32=True)(emit, call, x)
    if decimals >= 0:
        return emit.map("copy", None, [x], "copy")
    return emit.map("round", partial(np.round, decimals=decimals), [x], "cvt*3 muls*2")


def _decimals(name: str, given: Any) -> int:
    if (decimals := parse_count(name, given, -MAX_DECIMALS)) > MAX_DECIMALS:
        raise InputError(f"{name} must be at most {MAX_DECIMALS}: fp32 holds no more.")
    return decimals


def _round_footprint(at: Footprint) -> list[list[Term]]:
    held = [at.buffer("input", at.call.dtype), at.buffer("output", at.call.dtype)]
    if at.call.dtype is DType.FP32:
        return [[*held, Term("temporary", 32)]]
    return [[*held, at.buffer("temporary", DType.FP32, at.tile[-2:])]]


def _tanh_footprint(at: Footprint) -> list[list[Term]]:
    dtype, (rows, columns) = at.call.dtype, pad_rank(at.tile[-2:], 2)
    planes = (2 if dtype is DType.FP32 else 4, rows, columns)
    held = [at.buffer("input", dtype), at.buffer("output", dtype)]
    mask = Term("mask", rows * round_up(columns, 32) + 32)
    return [[*held, at.buffer("temporaries", DType.FP32, planes), mask]]


def _tanh_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    rows, columns = pad_rank(tile[-2:], 2)
    plane, planes = rows * round_up(columns, 8), 2 if call.dtype is DType.FP32 else 4
    needed = 2 * prod(tile) * call.dtype.size_bytes + planes * plane * 4 + plane // 8 + 32
    return needed, f"input, output, {planes} fp32 planes and a mask"


def _fp32_tiles(count: int) -> Any:
    return lambda call, tile, device: (count * prod(tile) * 4, f"{count} fp32 tiles")


_float_op = partial(elementwise, kinds="f")
_IN_FP32 = tiles("input", in_fp32=True)
_SINE_PAGE = Page(dtypes=everywhere("fp16 fp32"), ub_bytes=_fp32_tiles(5))
_SINE_TILES = tiles("input temporary output", in_fp32=True)
SINE_MIX = "muls*11 mul*6 adds*5 add*7 cvt*4"
_SINE = Routine(np.sin, SINE_MIX, in_fp32=True, scratch_tiles=3)

_float_op("exp", UNARY, FLOATS, _intrinsic(Routine(np.exp, "exp")), keywords=precision("INTRINSIC"))
_float_op(
    "sqrt", UNARY, FLOATS, _intrinsic(Routine(np.sqrt, "sqrt")), keywords=precision("INTRINSIC")
)
_float_op(
    "log", UNARY, FLOATS, _intrinsic(Routine(np.log, "ln", in_fp32=True)), _IN_FP32,
    keywords=precision("INTRINSIC"),
)  # fmt: skip
_float_op(
    "reciprocal", UNARY, FLOATS, _dividing(np.reciprocal, ""), tiles("input output"),
    keywords=precision("HIGH_PRECISION"),
)  # fmt: skip
_float_op(
    "rsqrt", UNARY, FLOATS, _dividing(lambda x: 1 / np.sqrt(x), "sqrt"),
    tiles("input ones", in_fp32=True), keywords=precision("INTRINSIC"),
)  # fmt: skip
_float_op("sin", UNARY, _SINE_PAGE, _SINE, _SINE_TILES)
_float_op(
    "cos", UNARY, _SINE_PAGE, replace(_SINE, compute=np.cos, mix=f"{_SINE.mix} adds*3"), _SINE_TILES
)
_float_op(
    "tanh", UNARY, Page(dtypes=FLOATS, ub_bytes=_tanh_page_bytes),
    Routine(
        np.tanh, "mul*5 adds*5 muls*2 add abs maxs exp div cmps sel", in_fp32=True, scratch_tiles=2
    ),
    _tanh_footprint,
)  # fmt: skip
_float_op(
    "cosh", UNARY, Page(dtypes=FLOATS, ub_bytes=_fp32_tiles(3)),
    Routine(
        np.cosh, "muls*3 exp*2 abs add mul", in_fp32=True, scratch_tiles=1,
        register_mix="muls*6 adds*5 madd*2 abs cvt maxs exp mul cmps div add sel",
    ),
    tiles("input output temporary temporary temporary", in_fp32=True),
)  # fmt: skip


def _abs(emit: Emitter, call: Call, x: Value) -> Value:
    native = x.dtype.kind == "f" or emit.has("abs", x.dtype)
    return Routine(np.abs, "abs" if native else "muls max")(emit, call, x)


elementwise("abs", UNARY, everywhere("fp16 bf16 fp32", "int8 int16 int32"), _abs, kinds="fiu")
elementwise("neg", UNARY, NUMBERS, Routine(np.negative, "muls"), kinds="fiu")
elementwise("relu", UNARY, NUMBERS, Routine(lambda x: np.maximum(x, 0), "maxs"), kinds="fiu")
elementwise("ceil", UNARY, NUMBERS, _to_whole(np.ceil), _IN_FP32)
elementwise("floor", UNARY, NUMBERS, _to_whole(np.floor), _IN_FP32)
elementwise("trunc", UNARY, NUMBERS, _to_whole(np.trunc), _IN_FP32)
elementwise(
    "round", UNARY, NUMBERS, _round,
    Compiler(footprint=_round_footprint, rank=(2, 4)),
    keywords={"decimals": Keyword(0, _decimals)}, kinds="fiu",
)  # fmt: skip


def error_function(values: Array) -> Array:
    """NumPy has none, and SciPy is slow to import."""
    from scipy.special import erf

    return np.asarray(erf(values))


# A clamp and a ratio of two polynomials; on the 950, polynomials by range (an estimate).
_ERF = Routine(
    error_function, "maxs*2 mul*10 adds*10 muls div", register_mix="madd*40 cmps*4 sel*4 abs exp",
    in_fp32=True, scratch_tiles=3,
)  # fmt: skip
_float_op(
    "erf",
    UNARY,
    Page(dtypes=FLOATS, ub_bytes=_fp32_tiles(5)),
    _ERF,
    tiles("input output temporary temporary temporary", in_fp32=True),
)
