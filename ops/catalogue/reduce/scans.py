"""Running sums and products. A row that spans several tiles hands a carry from each to the next."""

from __future__ import annotations

from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import FLOATS, NUMBERS, UNARY, axis_keyword
from ascendsim.ops.catalogue.move.parts import axis_of, shape_of
from ascendsim.ops.catalogue.reduce.running import Scan
from ascendsim.ops.ir.op import Call, Compiler, Footprint, Geometry, Op, Page, Term, declare
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Spec


def _result_dtype(call: Call) -> DType:
    return call.dtype if call.dtype.kind == "f" else DType.INT64


def _geometry(call: Call) -> Geometry:
    shape = shape_of(call)
    return Geometry((Spec(shape, _result_dtype(call)),), shape, (axis_of(call),))


def _recipe(combine: np.ufunc, emit: Emitter, call: Call, x: Value) -> Value:
    result = _result_dtype(call)
    if shape_of(call)[axis_of(call)] == 1:
        return emit.cast(x, result)
    working = DType.FP32 if result.kind == "f" else result  # 16-bit totals would soon stall.
    scan, wide = Scan(combine, working), emit.cast(x, working)
    return emit.narrow(emit.along_rows(call.op.name, scan, [wide], working, x.shape, 1), result)


def _footprint(at: Footprint) -> list[list[Term]]:
    """As the page has it; no compiler verdicts exist."""
    return [[at.buffer("input", at.call.dtype), at.buffer("output", _result_dtype(at.call))]]


for _name, _combine, _dtypes in (("cumsum", np.add, NUMBERS), ("cumprod", np.multiply, FLOATS)):
    declare(
        Op(
            name=_name, family="scan", operands=UNARY, geometry=_geometry, kinds="fiu",
            page=Page(dtypes=_dtypes), compiler=Compiler(footprint=_footprint),
            keywords={"dim": axis_keyword(None, required=True)}, recipe=partial(_recipe, _combine),
        )
    )  # fmt: skip
