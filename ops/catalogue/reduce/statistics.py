"""Where a row's extreme lies, and its variance."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import (
    FLOATS,
    axes_of,
    axis_keyword,
    by_nominal_count,
    parse_real,
)
from ascendsim.ops.catalogue.reduce.reductions import DIMS, KEEPDIM, reduction, reduction_geometry
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Compiler, Footprint, InKernel, Keyword, Term
from ascendsim.ops.ir.program import Array, Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Shape, View, with_extent

EXACT_IN_FP32 = 1 << 24


def _index_if_extreme(values: Array, extreme: Array, index: Array, beyond: Array) -> Array:
    """A NaN is the extreme of its row, as in amax."""
    return np.where((values == extreme) | np.isnan(values), index, beyond)


def _first_extreme(reducer: np.ufunc, emit: Emitter, call: Call, x: Value) -> Value:
    """The extreme, then the lowest index that holds it.

    PyPTO carries (value, index) pairs through one pass, so this cost is an estimate from above.
    """
    shape = call.tensors[0].shape
    if not shape:
        return emit.fill(Constant(0, DType.INT32, DType.INT32), x.shape)
    axis = call.keywords["dim"] % len(shape) - len(shape)
    x = emit.cast(x, emit.working_dtype(x.dtype, "max column"))
    extreme = emit.stretch(emit.reduce("extreme", reducer, x), x.shape, True)
    # Not every unit can fold a row of integers.
    counted_in = DType.FP32 if shape[axis] <= EXACT_IN_FP32 else DType.INT32
    index = emit.cast(emit.index(axis, shape[axis]), counted_in)
    beyond = Constant(shape[axis] - 1, counted_in, counted_in)
    found = emit.map(
        "index if extreme", _index_if_extreme, [x, extreme, index, beyond], "cmp sel",
        dtype=counted_in, costed_as=DType.FP32,
    )  # fmt: skip
    return emit.cast(emit.reduce(call.op.name, np.minimum, found), DType.INT32)


def _extreme_footprint(at: Footprint) -> list[list[Term]]:
    """An estimate: the tile, a temporary as large, and the (value, index) pairs."""
    dtype = at.working_dtype()
    kept = with_extent(at.tile, at.reduced[0], 1) if at.reduced else at.tile
    held = [at.buffer("input", dtype), at.buffer("temporary", dtype)]
    return [[*held, at.buffer("values", dtype, kept), at.buffer("indices", DType.INT32, kept)]]


for _name, _reducer in (("argmax", np.maximum), ("argmin", np.minimum)):
    reduction(
        _name, FLOATS, partial(_first_extreme, _reducer), kinds="fiu",
        geometry=partial(reduction_geometry, dtype=DType.INT32),
        compiler=Compiler(footprint=_extreme_footprint),
        keywords={"dim": axis_keyword(), "keepdim": KEEPDIM},
    )  # fmt: skip


def _var(
    graph: Builder, x: View, dim: Shape | None, correction: float, keepdim: bool, count: int = 0
) -> View:
    count = count or prod(x.shape[axis] for axis in axes_of(dim, len(x.shape)))
    wide = graph.cast(x, DType.FP32)
    total = graph("sum", wide, dim=dim, keepdim=True)
    deviation = graph("sub", wide, graph("div", total, float(count), precision_type="INTRINSIC"))
    squares = graph("sum", graph("mul", deviation, deviation), dim=dim, keepdim=True)
    freedom = max(0.0, count - correction)
    return graph.cast(graph("div", squares, freedom, precision_type="INTRINSIC"), x.dtype)


reduction(
    "var", FLOATS, None, expand=_var, kinds="f", in_kernel=InKernel(adjusted=by_nominal_count),
    keywords={"dim": DIMS, "correction": Keyword(1.0, parse_real), "keepdim": KEEPDIM},
)  # fmt: skip
