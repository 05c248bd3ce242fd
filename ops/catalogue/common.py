"""Operands, dtypes and keywords that ops of several families share."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from numbers import Real
from typing import Any

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.op import Call, DTypeTable, Keyword, MeaninglessCallError, Warn, everywhere
from ascendsim.ops.ir.options import parse_choice, parse_count
from ascendsim.ops.ir.tensors import MAX_EXTENT, Shape

FLOATS = everywhere("fp16 bf16 fp32")
NUMBERS = everywhere("int16 int32 fp16 bf16 fp32")
UNARY = ("input",)
BINARY = ("input", "other")


def and_low_precision(names: str, also_3510: str = "") -> DTypeTable:
    """For an op that only moves data: `names`, and the low-precision types of each product."""
    return everywhere(f"{names} int4", f"{also_3510} fp8e4m3 fp8e5m2 fp8e8m0 hf8 fp4_e2m1")


_FULL_PRECISION = " ".join(x for x in DType if not x.is_low_precision)
FULL_PRECISION, EVERY_DTYPE = everywhere(_FULL_PRECISION), and_low_precision(_FULL_PRECISION)


def dtype_keyword(default: DType | None = None, required: bool = False) -> Keyword:
    return Keyword(default, lambda name, given: parse_dtype(given), required)


def enum_keyword(default: str, choices: tuple[str, ...], prefix: str = "") -> Keyword:
    """A keyword that takes one of PyPTO's enum members, or its name in any letter case."""

    def parse(name: str, given: Any) -> str:
        text = str(getattr(given, "name", given)).rpartition(".")[2].upper()
        return parse_choice(name, text.removeprefix(prefix), choices)

    return Keyword(default, parse)


def parse_real(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not abs(given) < 1e38:  # type: ignore[operator]
        raise InputError(f"{name} must be a finite number, not {excerpt(given)}.")
    return float(given)


def axis_keyword(default: int | None = -1, required: bool = False) -> Keyword:
    return Keyword(default, lambda name, given: parse_count(name, given, -MAX_EXTENT), required)


def axes_of(dims: int | Shape | None, rank: int) -> Shape:
    """The axes that `dims` names, counted from 0; None and () name them all."""
    given = (dims,) if isinstance(dims, int) else dims or tuple(range(rank))
    for dim in given:
        if not -max(rank, 1) <= dim < max(rank, 1):
            raise MeaninglessCallError(
                "attr", f"dim {dim} is not an axis of a tensor of rank {rank}. Use {-rank} to "
                f"{rank - 1}.",
            )  # fmt: skip
    axes = sorted({dim % rank for dim in given}) if rank else []
    if rank and len(axes) < len(given):
        raise MeaninglessCallError("attr", f"dim {given} names an axis twice. Name each once.")
    return tuple(axes)


def by_nominal_count(nominal: Call, held: Call, warn: Warn) -> Call:
    """For an op whose divisor is a constant of the compiled kernel."""
    op, whole, valid = held.op, nominal.tensors[0].shape, held.tensors[0].shape
    axes = axes_of(held.keywords.get("dim", -1), len(whole))
    count, present = (prod(shape[axis] for axis in axes) for shape in (whole, valid))
    if 0 < present < count:
        message = f"{op.name} divides by {count:,}, though only {present:,} elements are valid."
        mend = "Give the view the true size, or divide yourself."
        warn("nominal_count", f"{message} {mend}", "warning")
    assert op.expand is not None
    return replace(held, op=replace(op, expand=partial(op.expand, count=count)))
