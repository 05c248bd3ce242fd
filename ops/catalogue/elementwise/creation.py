"""Ops that make a tensor from numbers or indices."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import ceil, isfinite
from numbers import Integral, Real
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import NUMBERS, UNARY, dtype_keyword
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
    everywhere,
)
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.program import Array, Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import MAX_EXTENT, MAX_RANK, Scalar, Spec, View, pad_rank, spec

SMALLEST_STEP = 1e-8


def parse_number(name: str, given: Any) -> Scalar:
    """An int or a float, which stays what it is. It may be infinite or NaN."""
    number = given.item() if isinstance(given, np.generic) else given
    if isinstance(number, Integral):
        if int(number).bit_length() > 64:
            raise InputError(f"{name} has more than 64 bits. Use a smaller number.")
        return int(number)
    if not isinstance(number, Real):
        raise InputError(f"{name} must be a number, not {excerpt(given)}.")
    return float(number)


def out_of_range(name: str, value: Scalar, dtype: DType) -> Iterator[Objection]:
    """Objects to a keyword's value that `dtype` cannot hold."""
    lowest, highest = dtype.limits
    if not lowest <= value <= highest and (isfinite(value) or dtype.kind != "f"):
        yield Objection(
            "dtype",
            f"{name} is {value}, and {dtype} holds only {lowest:,.12g} to {highest:,.12g}. "
            "Change it, or use another dtype.",
            despite_force=True,
        )


def _output_footprint(at: Footprint) -> list[list[Term]]:
    return [[at.buffer("output", at.call.op.geometry(at.call).outputs[0].dtype)]]


def _filled_geometry(call: Call) -> Geometry:
    size = call.keywords["size"]
    return Geometry((Spec(size, call.dtype),), size)


def _fill(value: Scalar, emit: Emitter, call: Call) -> Value:
    shape = pad_rank(call.keywords["size"], len(emit.space))
    return emit.fill(Constant(value, call.dtype, call.dtype), shape)


def _size_objections(call: Call, device: Device) -> Iterator[Objection]:
    """The general rule on ranks looks only at operands."""
    if not 1 <= (rank := len(call.keywords["size"])) <= 4:
        message = f"{call.op.name} makes 1 to 4 dimensions, and size has {rank}. Reshape after it."
        yield Objection("rank", message)


def _full_objections(call: Call, device: Device) -> Iterator[Objection]:
    value, dtype = call.keywords["fill_value"], call.dtype
    yield from _size_objections(call, device)
    for objection in out_of_range("fill_value", value, dtype):
        # A float overflows to infinity, which masks rely on.
        yield (
            objection._replace(level="warning", despite_force=False)
            if dtype.kind == "f"
            else objection
        )
    if dtype.kind != "f" and isfinite(value) and value != int(value):
        message = f"PyPTO truncates the fill_value {value} to {dtype}. Give a whole number."
        yield Objection("dtype", message, level="warning")


def _dtype_after_size(name: str, given: Any) -> DType:
    if isinstance(given, Integral):
        raise InputError(f"{name} cannot be {excerpt(given)}. Give size as one tuple: (2, 3).")
    return parse_dtype(given)


SIZE = Keyword(None, lambda name, given: spec(given, DType.FP32).shape, required=True)
_FILLABLE = "bool int8 uint8 int16 uint16 int32 uint32 fp16 bf16 fp32"
_creation = partial(
    Op, family="creation", operands=(), compiler=Compiler(footprint=_output_footprint)
)

declare(
    _creation(
        name="full", geometry=_filled_geometry, page=Page(dtypes=everywhere(_FILLABLE)),
        keywords={
            "size": SIZE,
            "fill_value": Keyword(None, parse_number, required=True),
            "dtype": dtype_keyword(required=True),
        },
        recipe=lambda emit, call: _fill(call.keywords["fill_value"], emit, call),
        objections=_full_objections,
    )
)  # fmt: skip


for _name, _value in (("zeros", 0), ("ones", 1)):
    declare(
        _creation(
            name=_name, geometry=_filled_geometry,
            page=Page(dtypes=NUMBERS, tolerated=dtypes("bool int8 uint8 uint16 uint32")),
            keywords={"size": SIZE, "dtype": Keyword(DType.FP32, _dtype_after_size)},
            recipe=partial(_fill, _value), objections=_size_objections,
        )
    )  # fmt: skip


def _bounds(call: Call) -> tuple[Scalar, Scalar, Scalar]:
    """Start, end and step. A lone number is the end, although it is bound to `start`."""
    start, end, step = (call.keywords[name] for name in ("start", "end", "step"))
    return (0, start, step) if end is None else (start, end, step)


def _arange_dtype(call: Call) -> DType:
    return DType.FP32 if any(isinstance(x, float) for x in _bounds(call)) else DType.INT32


def _arange_geometry(call: Call) -> Geometry:
    start, end, step = bounds = _bounds(call)
    if not all(map(isfinite, bounds)) or abs(step) <= SMALLEST_STEP:
        raise MeaninglessCallError(
            "attr", f"arange needs finite numbers and a step larger than {SMALLEST_STEP} in size, "
            f"not {bounds}.",
        )  # fmt: skip
    steps = (end - start) / step
    if steps <= 0:
        raise MeaninglessCallError(
            "attr", f"arange from {start} to {end} by {step} is empty. Step toward another end."
        )
    if steps > DType.INT32.limits[1]:
        raise MeaninglessCallError(
            "size", f"arange counts in int32, and this one has {steps:.4g} elements. Split it."
        )
    return Geometry((Spec((ceil(steps),), _arange_dtype(call)),), (ceil(steps),))


def _arange_objections(call: Call, device: Device) -> Iterator[Objection]:
    for name, value in zip(("start", "end", "step"), _bounds(call), strict=True):
        yield from out_of_range(
            name, value, DType.FP32 if isinstance(value, float) else DType.INT32
        )


def _arange(emit: Emitter, call: Call) -> Value:
    """The mix is an estimate: PyPTO seeds a block, then adds to each repeat to get the next."""
    (output,), (start, _, step) = _arange_geometry(call).outputs, _bounds(call)

    def terms(index: Array) -> Array:
        return start + step * index.astype(np.float64)

    return emit.map("arange", terms, [emit.index(-1, output.elements)], "adds", dtype=output.dtype)


declare(
    _creation(
        name="arange", geometry=_arange_geometry,
        page=Page(dtypes=everywhere("int32 fp32"), rank=(1, 1)),
        keywords={
            "start": Keyword(0, parse_number),
            "end": Keyword(None, parse_number),
            "step": Keyword(1, parse_number),
        },
        recipe=_arange, objections=_arange_objections,
    )
)  # fmt: skip


def _class_count(name: str, given: Any) -> int:
    if (count := parse_count(name, given)) > MAX_EXTENT:
        raise InputError(f"{name} is beyond the limit of 2^48. Use a smaller one.")
    return count


def _one_hot_geometry(axes: slice, call: Call) -> Geometry:
    shape = (*call.tensors[0].shape[axes], call.keywords["num_classes"])
    return Geometry((Spec(shape, DType.INT64),), shape)


def _one_hot(emit: Emitter, call: Call, labels: Value) -> Value:
    """A fill with zeros, then the scalar unit writes each row's 1."""
    classes = emit.index(-1, call.keywords["num_classes"])
    marks = emit.map("mark", None, [labels], "scalar")
    return emit.map("one_hot", np.equal, [marks, classes], "dup", dtype=DType.INT64)


def _one_hot_footprint(at: Footprint) -> list[list[Term]]:
    return [
        [at.buffer("input", at.call.dtype, at.tile[:-1] or (1,)), at.buffer("output", DType.INT64)]
    ]


def _as_column(graph: Builder, labels: View, num_classes: int) -> View:
    return graph("one_hot_tile", labels.unsqueezed(len(labels.shape)), num_classes=num_classes)


_one_hot_op = partial(
    Op, family="creation", operands=UNARY, kinds="iu",
    page=Page(dtypes=everywhere("int8 int16 int32 int64"), rank=(1, 3)),
    keywords={"num_classes": Keyword(None, _class_count, required=True)},
)  # fmt: skip
declare(
    _one_hot_op(name="one_hot", geometry=partial(_one_hot_geometry, slice(None)), expand=_as_column)
)
declare(
    _one_hot_op(
        name="one_hot_tile", geometry=partial(_one_hot_geometry, slice(-1)), recipe=_one_hot,
        compiler=Compiler(footprint=_one_hot_footprint, rank=(1, MAX_RANK + 1)), listed=False,
    )
)  # fmt: skip
