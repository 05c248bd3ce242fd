"""Exponentials, logarithms, and circular and hyperbolic functions. All compute in fp32.

Mixes are counted in PyPTO's tile routines, but for cbrt's copysign, an estimate. A subtraction
counts as an add, a minimum as a maximum and a negation as a multiply by a scalar. Temporaries are
from PyPTO's source; those of exp2, cbrt, asinh and acosh are inferred from their pages.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import BINARY, FLOATS, UNARY
from ascendsim.ops.catalogue.elementwise.declaring import (
    Routine,
    asks_intrinsic,
    elementwise,
    precision,
)
from ascendsim.ops.catalogue.elementwise.ub_formulas import (
    Formula,
    fp32_tiles,
    in_fp32,
    may_fill_ub,
    padded_elements,
)
from ascendsim.ops.catalogue.elementwise.unary import precise_division
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.op import Call, Page, everywhere, find_op
from ascendsim.ops.ir.program import Array, Compute, Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, ceil_div, pad_rank, round_up

_float_op = partial(elementwise, kinds="f")


def _routine(compute: Compute, mix: str, scratch_tiles: float) -> Routine:
    return Routine(compute, mix, in_fp32=True, scratch_tiles=scratch_tiles)


def _page(formula: Formula) -> Page:
    return Page(dtypes=FLOATS, ub_bytes=formula)


def _float_dtype(call: Call) -> DType:
    return call.dtype if call.dtype.kind == "f" else DType.FP32


def _power(emit: Emitter, base: Value, exponent: Value | Scalar) -> Value:
    """PyPTO builds exp2 and cbrt on pow, so they pay for all of its special cases."""
    op, fp32 = find_op("pow"), Spec((), DType.FP32)
    assert op.recipe is not None
    power: Value = op.recipe(emit, make_call(op, fp32, fp32), base, exponent)
    return power


def _exp2(emit: Emitter, call: Call, x: Value) -> Value:
    twos = emit.fill(Constant(2, DType.FP32, DType.FP32), x.shape)
    return emit.narrow(_power(emit, twos, x), _float_dtype(call))


def _exp2_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    tile_bytes = prod(tile) * 4
    in_registers = device.vector.operands_in == "registers"
    temporary = tile_bytes if in_registers else 2 * tile_bytes + ceil_div(3 * tile_bytes, 8)
    return 2 * tile_bytes + temporary, f"input and output in fp32, and {temporary:,} B of temporary"


def _cbrt(emit: Emitter, call: Call, x: Value) -> Value:
    wide = emit.cast(x, DType.FP32)
    size = _power(emit, emit.map("abs", np.abs, [wide], "abs"), 1 / 3)
    root = emit.map("copysign", np.copysign, [size, wide], "and*3", costed_as=DType.INT32)
    return emit.narrow(root, x.dtype)


def _copysign(emit: Emitter, call: Call, x: Value, sign: Value) -> Value:
    wide = [emit.cast(value, DType.FP32) for value in (x, sign)]
    signed = emit.map("copysign", np.copysign, wide, "and*3", costed_as=DType.INT32)
    return emit.narrow(signed, _float_dtype(call))


def _cbrt_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    size = call.dtype.size_bytes
    return 4 * padded_elements(tile, 32 // size) * size, "4 tiles, rows padded to 32 B"


def _expm1(emit: Emitter, call: Call, x: Value) -> Value:
    return _routine(np.expm1, "exp adds", 0).emit(emit, "expm1", _float_dtype(call), x)


def _logarithm(compute: Compute, emit: Emitter, call: Call, x: Value) -> Value:
    mix = f"ln dup {'div_precise' if precise_division(emit, call) else 'div'}"
    return replace(_routine(compute, mix, 1), intrinsic=asks_intrinsic(call))(emit, call, x)


def _erfc(values: Array) -> Array:
    from scipy.special import erfc  # Slow to import.

    return np.asarray(erfc(values))


elementwise(
    "exp2", UNARY,
    Page(dtypes=everywhere("int8 uint8 int16 int32 fp16 bf16 fp32"), ub_bytes=_exp2_page_bytes),
    _exp2, in_fp32("input twos output", tiles=1), result=_float_dtype, kinds="fiu",
)  # fmt: skip
elementwise(
    "expm1", UNARY, everywhere("int16 int32 fp16 bf16 fp32"), _expm1, in_fp32(),
    result=_float_dtype, kinds="fiu",
)  # fmt: skip
elementwise(
    "copysign", BINARY, everywhere("int16 int32 fp16 bf16 fp32"), _copysign,
    in_fp32("input other output"), result=_float_dtype, kinds="fi", scalars=(),
)  # fmt: skip
_float_op("cbrt", UNARY, _page(may_fill_ub(_cbrt_page_bytes)), _cbrt, in_fp32(tiles=2))
for _name, _ufunc in (("log2", np.log2), ("log10", np.log10)):
    _float_op(
        _name, UNARY, FLOATS, partial(_logarithm, _ufunc), in_fp32(),
        keywords=precision("INTRINSIC"),
    )  # fmt: skip
_float_op(
    "log1p", UNARY, _page(may_fill_ub(fp32_tiles(6, row_unit=8))),
    _routine(np.log1p, "adds*2 div ln mul cmps*2 sel*2", 3), in_fp32(planes=4),
)  # fmt: skip
_float_op(
    "erfc", UNARY, _page(fp32_tiles(5)),
    _routine(_erfc, "adds*15 mul*14 muls*3 maxs*2 div*2 abs exp add", 3), in_fp32(tiles=4),
)  # fmt: skip


_ARCSINE = _routine(np.arcsin, "mul*9 adds*9 muls*4 sel*3 cmps*2 abs sqrt", 3)
_ARCCOSINE = replace(_ARCSINE, compute=np.arccos, mix=f"{_ARCSINE.mix} adds")
_ARCSINE_PAGE = _page(may_fill_ub(fp32_tiles(6, row_unit=64)))
_ARCTANGENT = "mul*9 adds*8 muls*3 sel*3 cmps*2 abs dup div add"
_QUADRANTS = "sel*9 dup*7 cmps*5 cmp*4 adds*2 and*2 div muls cvt"  # With zeros and infinities.

_float_op("asin", UNARY, _ARCSINE_PAGE, _ARCSINE, in_fp32(planes=4, row_unit=64))
_float_op("acos", UNARY, _ARCSINE_PAGE, _ARCCOSINE, in_fp32(planes=4, row_unit=64))
_float_op(
    "atan", UNARY, _page(fp32_tiles(5)), _routine(np.arctan, _ARCTANGENT, 2), in_fp32(tiles=3)
)
_float_op(
    "atan2", ("y", "x"), _page(fp32_tiles(7)),
    _routine(np.arctan2, f"{_ARCTANGENT} {_QUADRANTS}", 3), in_fp32("y x output", tiles=4),
    scalars=(),
)  # fmt: skip
_float_op(
    "tan", UNARY, FLOATS, _routine(np.tan, "add*11 muls*7 adds*7 mul*5 cvt*2 div", 4),
    in_fp32(planes=9),
)  # fmt: skip


def _sinh_page_bytes(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    """The input's last row is compared as a whole repeat, so rows are added behind it."""
    *outer, rows, columns = pad_rank(tile, 2)
    columns = round_up(columns, 8)
    spare_rows = ceil_div(64, columns) - 1
    needed = prod(outer) * (6 * rows + spare_rows) * columns * 4
    return needed, f"6 fp32 tiles, rows padded to 8 elements, and {spare_rows} spare rows a plane"


_SINH_PAGE = _page(may_fill_ub(_sinh_page_bytes))
_float_op(
    "sinh", UNARY, _SINH_PAGE,
    _routine(np.sinh, "mul*5 muls*5 adds*3 exp*2 cmps*2 sel*2 abs add", 3), in_fp32(tiles=4),
)  # fmt: skip
_float_op(
    "asinh", UNARY, _SINH_PAGE,
    _routine(
        np.arcsinh, "adds*4 add*3 div*3 mul*2 maxs*2 ln*2 cmps*2 sel*2 abs dup sqrt max muls", 3
    ),
    in_fp32(tiles=4),
)  # fmt: skip
_float_op(
    "acosh", UNARY, _page(may_fill_ub(fp32_tiles(5, row_unit=8))),
    _routine(np.arccosh, "adds*4 add*3 mul*2 maxs*2 ln*2 sqrt div max", 3), in_fp32(tiles=3),
)  # fmt: skip
_float_op(
    "atanh", UNARY, FLOATS,
    _routine(np.arctanh, "muls*3 adds*3 div*2 cmps*2 sel*2 abs maxs ln mul", 4), in_fp32(tiles=5),
)  # fmt: skip
