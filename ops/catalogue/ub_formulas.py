"""Shapes that recur in the pages' UB formulas and in the compiler's temporaries."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.footprint import Footprint, Term
from ascendsim.ops.op import Call
from ascendsim.ops.tensors import Shape, round_up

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
