"""The short way to declare an elementwise op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import enum_keyword
from ascendsim.ops.catalogue.elementwise.ub_formulas import tiles
from ascendsim.ops.ir.op import (
    BROADCASTS,
    Call,
    Compiler,
    DTypeTable,
    Footprint,
    Geometry,
    Keyword,
    MeaninglessCallError,
    Op,
    Page,
    Term,
    declare,
)
from ascendsim.ops.ir.program import Compute
from ascendsim.ops.ir.recipes import Emitter, Value, parse_mix
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, broadcast


def precision(default: str) -> dict[str, Keyword]:
    return {"precision_type": enum_keyword(default, ("INTRINSIC", "HIGH_PRECISION"))}


def asks_intrinsic(call: Call) -> bool:
    return call.keywords.get("precision_type") == "INTRINSIC"


def common_shape(call: Call) -> Shape:
    shapes = [tensor.shape for tensor in call.tensors]
    shape = broadcast(shapes)
    if shape is None:
        raise MeaninglessCallError(
            "broadcast",
            f"The shapes {' and '.join(map(str, shapes))} do not broadcast. Counted from the "
            "last axis, extents must be equal or 1.",
        )
    return shape


@dataclass(frozen=True)
class Routine:
    """A recipe of one instruction, whose value is `compute` and whose cost is `mix`.

    A dtype that the vector unit lacks for `mix` is widened before and narrowed after.
    """

    compute: Compute
    mix: str
    scalar_mix: str | None = None  # With a scalar operand.
    register_mix: str | None = None  # On a unit that computes in registers.
    in_fp32: bool = False  # The routine itself casts narrower types to fp32.
    promoted: bool = False  # PyPTO's compiler casts fp16 to fp32 for it.
    stretches: bool = False  # It reads a broadcast operand as it is.
    intrinsic: bool = False  # It is a bare exp, ln, sqrt or div: see `Emitter.intrinsic`.
    scratch_tiles: float = 0
    result: DType | None = None  # Of `compute`, if not the dtype it computes in.
    name: str | None = None

    def __post_init__(self) -> None:
        for mix in filter(None, (self.mix, self.scalar_mix, self.register_mix)):
            parse_mix(mix)  # A misspelt instruction is refused where it is declared.

    def __call__(self, emit: Emitter, call: Call, *operands: Value | Scalar | None) -> Value:
        return self.emit(emit, call.op.name, call.dtype, *(x for x in operands if x is not None))

    def emit(self, emit: Emitter, name: str, dtype: DType, *operands: Value | Scalar) -> Value:
        """Emits the routine on operands of `dtype`."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        mix = self.mix
        if self.register_mix is not None and emit.in_registers:
            mix = self.register_mix
        elif self.scalar_mix is not None and len(values) < len(operands):
            mix = self.scalar_mix
        promoted = self.promoted and emit.promotes and dtype.kind == "f"
        working = DType.FP32 if self.in_fp32 or promoted else emit.working_dtype(dtype, mix)
        shape = tuple(map(max, zip(*(value.shape for value in values), strict=True)))
        inputs = [emit.operand(operand, dtype, working) for operand in operands]
        inputs = [
            emit.stretch(x, shape, self.stretches) if isinstance(x, Value) else x for x in inputs
        ]
        compute = emit.intrinsic(self.compute) if self.intrinsic else self.compute
        value = emit.map(
            self.name or name, compute, inputs, mix,
            dtype=self.result, scratch_tiles=self.scratch_tiles,
        )  # fmt: skip
        return value if self.result else emit.narrow(value, dtype)


def _geometry(result: Callable[[Call], DType] | DType | None, call: Call) -> Geometry:
    shape = common_shape(call)
    dtype = result if isinstance(result, DType) else result(call) if result else call.dtype
    return Geometry((Spec(shape, dtype),), shape)


def elementwise(
    name: str,
    operands: tuple[str, ...],
    page: Page | DTypeTable,
    recipe: Callable[..., Any] | None,
    compiler: Compiler | Callable[[Footprint], list[list[Term]]] | None = None,
    *,
    result: Callable[[Call], DType] | DType | None = None,
    **fields: Any,
) -> Op:
    """Declares an op whose operands broadcast. Unless `fields` say otherwise they share a dtype,
    the second may be a scalar, and PyPTO's compiler holds one tile for each."""
    if not isinstance(compiler, Compiler):
        compiler = Compiler(footprint=compiler or tiles(" ".join(operands), with_scalar="input"))
    defaults: dict[str, Any] = {
        "family": "elementwise",
        "in_kernel": BROADCASTS,
        "uniform": operands,
        "scalars": operands[1:2],
    }
    return declare(
        Op(
            name=name,
            operands=operands,
            geometry=partial(_geometry, result),
            page=page if isinstance(page, Page) else Page(dtypes=page),
            compiler=compiler,
            recipe=recipe,
            **(defaults | fields),
        )
    )
