"""Reductions over one axis, several or all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import FLOATS, UNARY, axes_of
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    Call,
    Compiler,
    DTypeTable,
    Footprint,
    Geometry,
    Keyword,
    Op,
    Page,
    Term,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, integers, pad_rank, with_extent

DIMS = Keyword(None, lambda name, given: integers(given, name, "-1 or (0, 2)"))
KEEPDIM = Keyword(False, parse_flag)


def reduction_geometry(call: Call, dtype: DType | None = None) -> Geometry:
    shape = call.tensors[0].shape
    axes = axes_of(call.keywords["dim"], len(shape))
    if call.keywords["keepdim"]:
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))
    else:
        kept = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
    return Geometry((Spec(kept, dtype or call.dtype),), shape, axes)


def _recipe(reducer: np.ufunc, emit: Emitter, call: Call, x: Value) -> Value:
    if not call.tensors[0].shape:
        return x
    if reducer in (np.add, np.multiply):  # 16-bit partial results would overflow.
        working = DType.FP32 if x.dtype.kind == "f" else emit.working_dtype(x.dtype, "mul")
    else:
        working = emit.working_dtype(x.dtype, "max column")
    return emit.narrow(emit.reduce(call.op.name, reducer, emit.cast(x, working)), x.dtype)


def reduction_footprint(at: Footprint, reducer: np.ufunc | None = None) -> list[list[Term]]:
    """PyPTO reduces one axis at a time; here the last goes first."""
    multiplies = reducer is np.multiply
    dtype = at.working_dtype(in_fp32=multiplies and at.call.dtype.kind == "f")
    tile, instructions = at.tile, at.conversion(dtype)
    for axis in reversed(at.reduced):
        held = at.buffer("input", dtype, tile)
        reduced_tile = with_extent(tile, axis, 1)
        output = at.buffer("output", dtype, reduced_tile)
        last = axis == len(tile) - 1
        if last:
            whole = at.buffer("temporary", dtype, tile)
            instructions.append(
                [held, output, whole if multiplies else _row_temporary(at, dtype, tile)]
            )
        elif reducer is np.add:
            rows = (ceil_div(tile[axis], 2), tile[-1])
            instructions.append([held, output, at.buffer("temporary", dtype, rows)])
        else:
            instructions.append([held] if tile[axis] == 1 else [held, output])
        if (rest := at.space[axis] - tile[axis]) > 0:
            second = tile if last else with_extent(tile, axis, min(rest, tile[axis]))
            next_tile = at.buffer("next tile", dtype, second)
            instructions.append([held, next_tile, held._replace(name="the two combined")])
        tile = reduced_tile
    return instructions or [[]]


def _row_temporary(at: Footprint, dtype: DType, tile: Shape) -> Term:
    row_bytes, width = tile[-1] * dtype.size_bytes, at.device.vector.width_bytes
    if row_bytes <= width:
        return Term("temporary", at.device.memory.block_bytes)
    return Term("temporary", pad_rank(tile[-2:], 2)[0] * width * max(1, row_bytes // (2 * width)))


def reduction(
    name: str, dtypes: DTypeTable, recipe: Callable[..., Any] | None, **fields: Any
) -> Op:
    reducer = fields.pop("reducer", None)
    defaults: dict[str, Any] = {
        "operands": UNARY,
        "geometry": reduction_geometry,
        "compiler": Compiler(footprint=partial(reduction_footprint, reducer=reducer)),
        "keywords": {"dim": DIMS, "keepdim": KEEPDIM},
    }
    page = Page(dtypes=dtypes, tolerated=fields.pop("tolerated", ()))
    return declare(Op(name=name, family="reduction", page=page, recipe=recipe, **defaults | fields))


def _mean(graph: Builder, x: View, dim: Shape | None, keepdim: bool) -> View:
    count = prod(x.shape[axis] for axis in axes_of(dim, len(x.shape)))
    total = graph("sum", graph.cast(x, DType.FP32), dim=dim, keepdim=True)
    return graph.cast(graph("div", total, float(count), precision_type="INTRINSIC"), x.dtype)


def _whole_mean(graph: Builder, x: View, dim: Shape | None, keepdim: bool) -> View:
    """Paddle's mean of integers: the quotient, truncated toward zero."""
    count = prod(x.shape[axis] for axis in axes_of(dim, len(x.shape)))
    total = graph("sum", graph.cast(x, DType.INT64), dim=dim, keepdim=True)
    size = graph("floor_div", graph("abs", total), count)
    return graph.cast(graph("where", graph("lt", total, 0), graph("neg", size), size), x.dtype)


_ORDERED = everywhere("int16 int32 fp16 bf16 fp32", "int8 uint8")
reduction(
    "sum",
    everywhere("int16 int32 bf16 fp32"),
    partial(_recipe, np.add),
    reducer=np.add,
    kinds="fiu",
    tolerated=(DType.FP16,),
)
reduction(
    "prod",
    everywhere("int16 int32 fp32"),
    partial(_recipe, np.multiply),
    reducer=np.multiply,
    kinds="fiu",
)
reduction("amax", _ORDERED, partial(_recipe, np.maximum))
reduction("amin", _ORDERED, partial(_recipe, np.minimum))
reduction("mean", FLOATS, None, expand=_mean, kinds="f")
reduction("whole_mean", everywhere("int32 int64"), None, expand=_whole_mean, listed=False)
