"""Catalogue ops on other dtypes than their own. The casts stay on the core."""

from __future__ import annotations

from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.library.declaring import library_op
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Scalar, View

Operand = View | Scalar | None
Pairs = tuple[tuple[str, Any], ...]


@library_op(
    "elementwise", "op keywords working out_dtype", optional=("b", "c"), scalars=tuple("abc")
)
def converted(
    graph: Builder, a: Operand, b: Operand, c: Operand,
    op: str, keywords: Pairs | None, working: DType, out_dtype: DType,
) -> tuple[View, ...]:  # fmt: skip
    """`op` in the dtype `working`. A condition stays as it is."""
    inner = find_op(op)
    operands = {
        role: graph.cast(x, working) if isinstance(x, View) and role != "condition" else x
        for role, x in zip(inner.operands, (a, b, c), strict=False)
    }
    first, *others = graph.add(bind(inner, (), operands | dict(keywords or ()))[0])
    return graph.cast(first, out_dtype), *others


@library_op("creation", "op keywords out_dtype")
def created(graph: Builder, op: str, keywords: Pairs, out_dtype: DType) -> View:
    return graph.cast(graph.add(bind(find_op(op), (), dict(keywords))[0])[0], out_dtype)
