"""What no stack can run, whatever the tile: operands that mean nothing or do not fit."""

from __future__ import annotations

from math import isfinite
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import EVERY_DTYPE
from ascendsim.ops.ir.op import Call, Geometry
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.rules.rule import COMPILER, HARDWARE, OP_PAGE, RuleSet


class CallOn(NamedTuple):
    call: Call
    geometry: Geometry | None  # None if the operands' shapes do not go together.
    device: Device

    @property
    def tensors(self) -> list[Spec]:
        return [*self.call.tensors, *(self.geometry.outputs if self.geometry else ())]


OPERAND_RULES = RuleSet[CallOn]("Operands")


@OPERAND_RULES.rule("size", "error", "docs", OP_PAGE)
def not_empty(at: CallOn) -> str | None:
    """No tensor is empty."""
    for tensor in at.tensors:
        if 0 in tensor.shape:
            return f"The tensor {tensor} is empty. Every extent must be at least 1."
    return None


@OPERAND_RULES.rule("size", "error", "docs", HARDWARE)
def fits_hbm(at: CallOn) -> str | None:
    """Operands and results fit HBM together."""
    needed, available = sum(t.size_bytes for t in at.tensors), at.device.memory.hbm_bytes
    if needed <= available:
        return None
    return f"The tensors take {needed:,} B, and HBM holds {available:,} B. Split the call."


def is_meaningful(call: Call) -> bool:
    op, dtype = call.op, call.dtype
    only_stored = dtype.is_low_precision and not any(dtype in x for x in op.page.dtypes.values())
    return dtype.kind in op.kinds and not only_stored


def lacked_by_product(at: CallOn) -> str | None:
    """What to say if the product lacks the op, or the type of one of its tensors, altogether."""
    product, architecture = at.device.product, at.device.architecture
    if not at.call.op.page.dtypes[architecture]:
        return f"{product} has no {at.call.op.name}. Choose another product."
    for tensor in at.tensors:
        if tensor.dtype not in EVERY_DTYPE[architecture]:
            return f"{product} has no {tensor.dtype}. Choose a 950, or use int8 or fp16."
    return None


@OPERAND_RULES.rule("dtype", "error", "docs", OP_PAGE)
def meaningful_dtype(at: CallOn) -> str | None:
    """The op means something on the dtype: no bitwise op on floats, no exp on integers or fp8."""
    op, dtype = at.call.op, at.call.dtype
    if is_meaningful(at.call):
        return None
    listed = ", ".join(op.page.dtypes[at.device.architecture])
    wrong = f"{op.name} on {at.device.product} takes {listed}, not {dtype}. Cast first."
    return lacked_by_product(at) or wrong


def _mixed_dtypes(call: Call) -> str | None:
    given = dict.fromkeys(x.dtype for x in call.uniform if isinstance(x, Spec))
    if len(given) < 2 or (call.op.mixes and call.op.mixes(call)):
        return None
    return f"{call.op.name}'s operands must share a dtype, not {' and '.join(given)}. Cast one."


@OPERAND_RULES.rule("dtype", "error", "compiler", COMPILER)
def one_dtype(at: CallOn) -> str | None:
    """Tensor operands share one dtype."""
    compiler = at.call.op.compiler
    return None if compiler and compiler.mixes_dtypes else _mixed_dtypes(at.call)


@OPERAND_RULES.rule("dtype", "error", "docs", OP_PAGE)
def one_documented_dtype(at: CallOn) -> str | None:
    """The same for comparisons and where, in which the compiler lets a mix through."""
    compiler = at.call.op.compiler
    return _mixed_dtypes(at.call) if compiler and compiler.mixes_dtypes else None


@OPERAND_RULES.rule("dtype", "error", "docs", OP_PAGE)
def scalar_fits(at: CallOn) -> str | None:
    """A scalar takes the tensor's dtype, so that dtype must hold it."""
    call, dtype = at.call, at.call.dtype
    scalars = [x for x in call.uniform if isinstance(x, int | float)]
    if not call.op.uniform and isinstance(call.scalar, int) and dtype.kind != "f":
        scalars = [call.scalar]
    lowest, highest = dtype.limits
    for scalar in scalars:
        if dtype.kind != "f" and isinstance(scalar, float):
            compared = at.geometry and at.geometry.outputs[0].dtype is DType.BOOL
            if not (compared and scalar.is_integer()):
                return f"The scalar {scalar} is a float and the tensor is {dtype}. Cast it first."
        if isfinite(scalar) and not lowest <= scalar <= highest:
            return (
                f"The scalar {scalar} takes the tensor's dtype, and {dtype} holds only "
                f"{lowest:,.12g} to {highest:,.12g}. Change it, or cast to a wider dtype."
            )
    return None


@OPERAND_RULES.rule("format", "error", "docs", OP_PAGE)
def nd_only(at: CallOn) -> str | None:
    """Vector ops do not take the NZ format."""
    if not at.call.op.page.takes_nz and any(t.format == "NZ" for t in at.call.tensors):
        return f"{at.call.op.name} does not take NZ tensors. Pass them as ND."
    return None
