"""quant_mx: fp8 or fp4, in groups of 32 elements that share a power of two as their scale."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import frexp, prod
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import UNARY, axes_of, axis_keyword, dtype_keyword, enum_keyword
from ascendsim.ops.catalogue.move.parts import part, shape_of
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Call,
    Compiler,
    Footprint,
    Geometry,
    Keyword,
    MeaninglessCallError,
    Objection,
    Op,
    Page,
    Term,
    declare,
)
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.program import Array, VectorWork
from ascendsim.ops.ir.recipes import Emitter, Value, parse_mix
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, round_up, with_extent

GROUP = 32
PAIR = 2 * GROUP  # Scales are stored in twos.
_TARGETS = (DType.FP8E4M3, DType.FP4_E2M1)
_BIAS, _NAN_SCALE = 127, 0xFF
_LONGEST_RUN = 8192  # Two buffers of it fit UB in any dtype. A longer row is taken in pieces.
_FAST_ROW_BYTES = 256


def _groups(extent: int) -> int:
    return 2 * ceil_div(extent, PAIR)


def _scale_codes(largest: Array, target: DType, rounds_up: bool) -> Array:
    """Rounding down, as in OCP's MX formats, matches the exponents of the group's largest and of
    the type's, so that some elements may saturate. Rounding up leaves room for all."""
    fraction, exponent = np.frexp(largest)
    top_fraction, top_exponent = frexp(target.limits[1])
    shift = exponent - top_exponent + (rounds_up & (fraction > top_fraction))
    of_infinity = _BIAS if rounds_up else _BIAS + 2 - top_exponent  # As if it were 2^128.
    shift = np.select([largest == 0, np.isinf(largest)], [-_BIAS, of_infinity], shift)
    codes = np.where(np.isnan(largest), _NAN_SCALE, (shift + _BIAS).clip(0, 2 * _BIAS))
    return codes.astype(np.uint8)


@dataclass(frozen=True, slots=True)
class _GroupRoutine:
    """Its mixes are estimates, counted from the algorithm."""

    run: int
    source: DType
    target: DType
    rounds_up: bool
    along_rows: bool  # Else a group runs down a column, and needs no folding of lanes.
    carried = None

    def _work(self, mix: str, dtype: DType, elements: int, accesses: int) -> VectorWork:
        return VectorWork(parse_mix(mix), dtype, 1, elements, 1, accesses, False)


class _Scales(_GroupRoutine):
    def compute(self, axes: Shape, *tiles: Array) -> Array:
        axis = 2 * axes[0] + 1
        sizes = np.moveaxis(np.abs(tiles[0].astype(np.float32)), axis, -1)
        padded = np.zeros((*sizes.shape[:-1], round_up(sizes.shape[-1], PAIR)), np.float32)
        padded[..., : sizes.shape[-1]] = sizes
        largest = padded.reshape(*sizes.shape[:-1], -1, GROUP).max(-1)
        codes = _scale_codes(largest, self.target, self.rounds_up)
        return np.moveaxis(codes, -1, axis).view(DType.FP8E8M0.numpy)

    def work(self, shape: Shape, axes: Shape, device: Device) -> tuple[VectorWork, ...]:
        elements, mix = prod(shape), "and row_max" if self.along_rows else "and max"
        held_as = DType.FP32 if self.source is DType.FP32 else DType.FP16  # Sizes order as bits.
        largest = self._work(mix, held_as, elements, 2)
        exponents = f"and shift*2 adds*2 cmps*2 sel*3{' muls cmps sel' * self.rounds_up}"
        scales = self._work(exponents, DType.INT32, ceil_div(elements, GROUP), 3)
        return largest._replace(starts_function=True), scales


class _Scaled(_GroupRoutine):
    def compute(self, axes: Shape, *tiles: Array) -> Array:
        (x, scales), axis, highest = tiles, 2 * axes[0] + 1, self.target.limits[1]
        each = (1 / scales.astype(np.float32)).take(np.arange(x.shape[axis]) // GROUP, axis)
        scaled = (x.astype(np.float32) * each).clip(-highest, highest)
        # As in PyPTO's golden. fp4 has no NaN, but the group's scale is one.
        undefined = np.float32(highest if self.target is DType.FP4_E2M1 else np.nan)
        return np.where(np.isnan(scaled), undefined, scaled).astype(self.target.numpy)

    def work(self, shape: Shape, axes: Shape, device: Device) -> tuple[VectorWork, ...]:
        """Only bf16 can be cast to fp4, and only fp32 to fp8."""
        held_as = DType.BF16 if self.target is DType.FP4_E2M1 else DType.FP32
        mix = "mul cvt" if self.source is held_as else "cvt mul cvt"
        return (self._work(mix, held_as, prod(shape), 3)._replace(starts_function=True),)


def _recipe(emit: Emitter, call: Call, x: Value) -> tuple[Value, Value]:
    (axis,), target = emit.reduced, call.keywords["target"]
    how = x.shape[axis], x.dtype, target, call.keywords["rounds_up"], call.keywords["along_rows"]
    shape = with_extent(x.shape, axis, _groups(x.shape[axis]))
    scales = emit.along_rows("shared scales", _Scales(*how), [x], DType.FP8E8M0, shape, 0)
    return emit.along_rows("quant_mx", _Scaled(*how), [x, scales], target, x.shape, 0), scales


def _footprint(at: Footprint) -> list[list[Term]]:
    dtype, target, groups = (
        at.call.dtype,
        at.call.keywords["quant_dtype"],
        (_groups(prod(at.tile)),),
    )
    return [
        [
            at.buffer("input", dtype),
            Term("output", target.bytes_of(prod(at.tile))),
            at.buffer("scales", DType.FP8E8M0, groups),
            at.buffer("temporaries", dtype, (2, *groups)),
        ]
    ]


_HOW = "target rounds_up along_rows"
_FUSED = part("the quantization", UNARY, _recipe, None, _HOW)
_APART = part("the quantization in runs", UNARY, _recipe, None, _HOW, fuses=False)


def _axis(call: Call) -> int:
    rank = len(shape_of(call))
    if (axis := axes_of(call.keywords["axis"], rank)[0]) < rank - 2:
        message = f"quant_mx's axis must be -1 or -2, not {call.keywords['axis']}. Transpose."
        raise MeaninglessCallError("attr", message)
    return axis


def _scale_shape(shape: Shape, axis: int) -> Shape:
    return (*with_extent(shape, axis, ceil_div(shape[axis], PAIR)), 2)


def _geometry(call: Call) -> Geometry:
    shape, target = shape_of(call), call.keywords["quant_dtype"]
    if target not in _TARGETS:
        message = f"quant_mx gives {' or '.join(_TARGETS)}, not {target}. Change quant_dtype."
        raise MeaninglessCallError("dtype", message)
    scales = Spec(_scale_shape(shape, _axis(call)), DType.FP8E8M0)
    return Geometry((Spec(shape, target), scales), shape)


def _in_runs(view: View, axis: int, start: int, count: int, run: int) -> View:
    """`count` runs from `start` on, with an axis of their own before `axis`."""
    piece, step = view.narrowed(axis, start, run).unsqueezed(axis), run * view.strides[axis]
    shape = with_extent(piece.shape, axis, count)
    return replace(piece, shape=shape, strides=with_extent(piece.strides, axis, step * (count > 1)))


def _quant_mx(
    graph: Builder, x: View, quant_dtype: DType, mode: str, axis: int, performance_mode: bool
) -> tuple[View, View]:
    axis = axis % len(x.shape)
    extent, along_rows = x.shape[axis], axis == len(x.shape) - 1
    how: dict[str, Any] = {
        "target": quant_dtype, "rounds_up": mode == "ROUND_UP", "along_rows": along_rows
    }  # fmt: skip
    y = graph.allocate(Spec(x.shape, quant_dtype))
    scales = graph.allocate(Spec(_scale_shape(x.shape, axis), DType.FP8E8M0))
    if along_rows:
        rows = graph.reshape(scales, with_extent(x.shape, axis, _groups(extent)))
        if extent <= _LONGEST_RUN:
            whole_rows = not graph.tile or graph.tile[: axis + 1][-1] >= extent  # type: ignore[operator]
            graph.place(_FUSED if whole_rows else _APART, [x], [y, rows], x.shape, (axis,), **how)
            return y, scales
    run = _LONGEST_RUN if along_rows else PAIR
    whole, rest = divmod(extent, run)
    for start, count, size in ((0, whole, run), (whole * run, 1, rest)):
        if count and size:
            source, target = (_in_runs(view, axis, start, count, size) for view in (x, y))
            if along_rows:
                own = _in_runs(rows, axis, start // GROUP, count, _groups(size))
            else:  # With the runs last, a tile of 64 rows keeps its width.
                source, target = source.swapped(-1, -2), target.swapped(-1, -2)
                own = scales.narrowed(axis, start // PAIR, count)
            graph.place(_APART, [source], [target, own], source.shape, (len(x.shape),), **how)
    return y, scales


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    """From PyPTO 9.2's source."""
    shape, dtype, axis = call.tensors[0].shape, call.dtype, call.keywords["axis"]
    to_fp4 = call.keywords["quant_dtype"] is DType.FP4_E2M1
    taken = dtype in call.op.page.dtypes[device.architecture]
    if not taken or not -len(shape) <= axis < len(shape):
        return
    if to_fp4 and dtype is DType.FP32:
        yield Objection("dtype", "quant_mx makes fp4 from fp16 or bf16, not fp32. Cast first.")
    axis, last = axis % len(shape), len(shape) - 1
    for at in {axis, last} if to_fp4 else {axis}:
        if shape[at] % PAIR:
            message = f"quant_mx needs axis {at} in multiples of {PAIR}, not {shape[at]}."
            yield Objection("size", f"{message} Pad it to {round_up(shape[at], PAIR)}.")
            return
    row_bytes = dtype.bytes_of(shape[last])
    if (
        axis == last
        and call.keywords["performance_mode"]
        and (row_bytes % _FAST_ROW_BYTES or row_bytes + shape[last] > device.memory.ub_usable_bytes)
    ):
        yield Objection(
            "size", f"quant_mx's performance mode needs rows that are multiples of "
            f"{_FAST_ROW_BYTES} B and fit UB with their result, not of {row_bytes:,} B. Pass "
            "performance_mode=False.",
        )  # fmt: skip


def _tile_units(call: Call) -> Shape:
    shape, axis = call.tensors[0].shape, _axis(call)
    ones = (1,) * len(shape)
    if axis < len(shape) - 1:
        return (*ones[2:], PAIR, PAIR if call.keywords["quant_dtype"] is DType.FP4_E2M1 else 1)
    return (*ones[1:], shape[axis] if call.keywords["performance_mode"] else 1)


declare(
    Op(
        name="quant_mx", family="quantization", operands=UNARY, geometry=_geometry, kinds="f",
        page=Page(dtypes={"2201": (), "3510": dtypes("fp16 bf16 fp32")}),
        compiler=Compiler(footprint=_footprint, tile_units=_tile_units),
        keywords={
            "quant_dtype": dtype_keyword(DType.FP8E4M3),
            "mode": enum_keyword("ROUND_DOWN", ("ROUND_DOWN", "ROUND_UP")),
            "axis": axis_keyword(),
            "performance_mode": Keyword(True, parse_flag),
        },
        expand=_quant_mx, objections=_objections,
    )
)  # fmt: skip
