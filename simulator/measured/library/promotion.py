"""A catalogue op on the dtypes that a framework gives it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.op import Argument, MeaninglessCallError, Op
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.request import Request
from ascendsim.simulator.measured.workload import Workload

_KINDS = "buif"  # Each holds the values of those before it.


def _working_dtype(op: Op, given: Sequence[DType], result: DType) -> DType:
    widest = max(given or [result], key=lambda x: (_KINDS.index(x.kind), x.bits))
    if widest.kind != "f" and result.kind == "f":
        widest = result
    elif widest is DType.BOOL and "b" not in op.kinds:
        widest = DType.INT32
    two_halves = {DType.FP16, DType.BF16} <= set(given)
    lacking = widest.kind not in op.kinds or widest.is_low_precision
    return DType.FP32 if two_halves or lacking else widest


def promoted_call(
    request: Request,
    op: Op,
    operands: Sequence[Argument],
    result: DType | None = None,
    working: DType | None = None,
    **keywords: Any,
) -> Workload:
    """With casts around it where dtypes differ. Without `result`, it gives the op's own dtype."""
    named = dict(zip(op.operands, operands, strict=False))
    given = [x.dtype for role, x in named.items() if isinstance(x, Spec) and role != "condition"]
    try:
        own = op.geometry(bind(op, (), named | keywords)[0]).outputs[0].dtype
    except MeaninglessCallError as error:
        raise InputError(str(error)) from None
    result = result or own
    working = working or _working_dtype(op, given, result)
    if set(given) <= {working} and own is result:
        return request.call(op.name, *operands, **keywords)
    pairs = tuple(keywords.items()) or None
    return request.call(
        "converted", *operands, op=op.name, keywords=pairs, working=working, out_dtype=result
    )
