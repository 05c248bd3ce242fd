"""Shapes that recur in the pages' UB formulas and in the compiler's temporaries."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call, Footprint, Term
from ascendsim.ops.ir.tensors import Shape, round_up

Formula = Callable[[Call, Shape, Device], tuple[int, str]]
Holding = Callable[[Footprint], list[list[Term]]]


def padded_elements(tile: Shape, row_unit: int) -> int:
    return prod(tile[:-1]) * round_up(tile[-1], row_unit)


def fp32_tiles(count: int, row_unit: int = 1) -> Formula:
    padding = f", rows padded to {row_unit} elements" if row_unit > 1 else ""
    text = f"{count} fp32 tiles{padding}"
    return lambda call, tile, device: (count * padded_elements(tile, row_unit) * 4, text)


def may_fill_ub(formula: Formula) -> Formula:
    """For a page that says "at most UB": the rule on formulas passes only what is below it."""

    def lenient(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
        needed, parts = formula(call, tile, device)
        return needed - (needed == device.memory.ub_usable_bytes), parts

    return lenient


def in_fp32(
    names: str = "input output", *, tiles: int = 0, planes: int = 0, row_unit: int = 1
) -> Holding:
    """An fp32 routine's tiles, and its temporaries: whole tiles, or planes of the last two axes."""

    def footprint(at: Footprint) -> list[list[Term]]:
        held = [at.buffer(name, DType.FP32) for name in names.split()]
        padded = (*at.tile[:-1], round_up(at.tile[-1], row_unit))
        for count, shape in ((tiles, padded), (planes, padded[-2:])):
            if count:
                held.append(at.buffer("temporaries", DType.FP32, (count, *shape)))
        return [held, *at.conversion(DType.FP32)]

    return footprint


def tiles(
    names: str, *, with_scalar: str | None = None, in_fp32: bool = False
) -> Callable[[Footprint], list[list[Term]]]:
    """The footprint of an op that holds one whole tile for each of `names`."""

    def footprint(at: Footprint) -> list[list[Term]]:
        held = names if with_scalar is None or at.call.scalar is None else with_scalar
        dtype = at.working_dtype(in_fp32)
        return [[at.buffer(name, dtype) for name in held.split()], *at.conversion(dtype)]

    return footprint
