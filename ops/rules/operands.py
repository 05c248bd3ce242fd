"""Rules on a call's operands, which no tile can mend."""

from __future__ import annotations

from collections.abc import Iterator
from math import isfinite
from typing import NamedTuple

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import EVERY_DTYPE
from ascendsim.ops.ir.op import Call, Geometry
from ascendsim.ops.ir.tensors import Shape, Spec, pad_rank
from ascendsim.ops.rules.rule import COMPILER, HARDWARE, OP_PAGE, Finding, RuleSet
from ascendsim.ops.stacks.pypto.rules.old_release import COMPILED_DTYPES

MAX_ELEMENTS = 2**31 - 1
# The low-precision types that PyPTO 9.2 lets through, for the moves in which it checks.
_MOVED_BY_PYPTO = {
    **dict.fromkeys(("transpose", "permute"), dtypes("fp8e4m3 fp8e5m2 fp8e8m0 hf8")),
    "index_select": dtypes("fp8e4m3 fp8e5m2 fp8e8m0"),
    "concat": (),
}


class CallOn(NamedTuple):
    call: Call
    geometry: Geometry | None  # None if the operands' shapes do not go together.
    device: Device

    @property
    def tensors(self) -> list[Spec]:
        return [*self.call.tensors, *(self.geometry.outputs if self.geometry else ())]


PAGE_RULES = RuleSet[CallOn]("Operands, by the op's page")
NODE_RULES = RuleSet[CallOn]("Operands, by the compiler (each op of a composite)")


def objections(at: CallOn, force: bool) -> Iterator[Finding]:
    """The findings of the op's own rules."""
    op = at.call.op
    for objection in op.objections(at.call, at.device) if op.objections else ():
        if objection.despite_force or not force:
            code, message, level, basis, _ = objection
            yield Finding(code, level, basis, message, op.name)


@PAGE_RULES.rule("size", "error", "docs", OP_PAGE, despite_force=True)
def not_empty(at: CallOn) -> str | None:
    """No tensor is empty."""
    for tensor in at.tensors:
        if 0 in tensor.shape:
            return f"The tensor {tensor} is empty. Every extent must be at least 1."
    return None


@PAGE_RULES.rule("size", "error", "docs", OP_PAGE)
def int32_elements(at: CallOn) -> str | None:
    """A tensor has at most 2,147,483,647 elements."""
    for tensor in () if at.call.op.page.any_size else at.tensors:
        if tensor.elements > MAX_ELEMENTS:
            return (
                f"The tensor {tensor} has {tensor.elements:,} elements; the limit is "
                f"{MAX_ELEMENTS:,} (INT32_MAX). Split the call."
            )
    return None


@PAGE_RULES.rule("size", "error", "docs", HARDWARE, despite_force=True)
def fits_hbm(at: CallOn) -> str | None:
    """Operands and results fit HBM together."""
    needed, available = sum(t.size_bytes for t in at.tensors), at.device.memory.hbm_bytes
    if needed <= available:
        return None
    return f"The tensors take {needed:,} B, and HBM holds {available:,} B. Split the call."


@PAGE_RULES.rule("rank", "error", "docs", OP_PAGE)
def documented_rank(at: CallOn) -> str | None:
    """Ranks lie in the page's range: 1 to 4 for most ops, 2 to 4 for matmul."""
    return _rank_outside(at.call, at.call.op.page.rank, f"{at.call.op.name} takes")


@PAGE_RULES.rule("rank", "warning", "docs", "PyPTO 9.2's source")
def equal_ranks(at: CallOn) -> str | None:
    """Comparisons, where and pow want operands of one rank, although 0.2.0 pads them."""
    ranks = {len(tensor.shape) for tensor in at.call.tensors}
    if at.call.op.page.equal_ranks and len(ranks) > 1:
        return f"PyPTO 9.2 wants {at.call.op.name}'s operands at one rank. Add leading 1s."
    return None


@PAGE_RULES.rule("dtype", "error", "docs", OP_PAGE)
def documented_dtype(at: CallOn) -> str | None:
    """The dtype is one that the page lists for the product."""
    op, dtype, device = at.call.op, at.call.dtype, at.device
    listed = op.page.dtypes[device.architecture]
    if not _is_meaningful(at.call):
        return None
    if (lacking := _lacking(at)) or dtype in listed or dtype in op.page.tolerated:
        return lacking
    elsewhere = any(dtype in allowed for allowed in op.page.dtypes.values())
    mend = "Cast first, or choose a product that has it." if elsewhere else "Cast first."
    return f"{op.name} on {device.product} takes {', '.join(listed)}, not {dtype}. {mend}"


def _is_meaningful(call: Call) -> bool:
    op, dtype = call.op, call.dtype
    only_stored = dtype.is_low_precision and not any(dtype in x for x in op.page.dtypes.values())
    return dtype.kind in op.kinds and not only_stored


def _lacking(at: CallOn) -> str | None:
    """What to say if the product lacks the op, or the type of one of its tensors, altogether."""
    product, architecture = at.device.product, at.device.architecture
    if not at.call.op.page.dtypes[architecture]:
        return f"{product} has no {at.call.op.name}. Choose another product."
    for tensor in at.tensors:
        if tensor.dtype not in EVERY_DTYPE[architecture]:
            return f"{product} has no {tensor.dtype}. Choose a 950, or use int8 or fp16."
    return None


@PAGE_RULES.rule("dtype", "warning", "docs", "PyPTO 9.2's source")
def moved_dtype(at: CallOn) -> str | None:
    """PyPTO transposes and permutes no 4-bit type, selects only fp8, and concatenates neither."""
    name, dtype = at.call.op.name, at.call.dtype
    if not dtype.is_low_precision or dtype in _MOVED_BY_PYPTO.get(name, (dtype,)) or _lacking(at):
        return None
    mend = "View it as int8" if dtype.bits == 8 else "Do that before the cast"
    return f"PyPTO 9.2's {name} refuses {dtype}. {mend}."


@PAGE_RULES.rule("dtype", "warning", "compiler", COMPILER)
def compiled_dtype(at: CallOn) -> str | None:
    """The dtype lists that 0.2.0 checks, which for some ops are shorter than 9.2's page."""
    name, dtype = at.call.op.name, at.call.dtype
    if dtype in (compiled := COMPILED_DTYPES.get(name, (dtype,))) or dtype.is_low_precision:
        return None
    return f"PyPTO 0.2.0 compiles {name} for {', '.join(compiled)}, not {dtype}."


@PAGE_RULES.rule("dtype", "warning", "docs", "PyPTO 9.2's source")
def tolerated_dtype(at: CallOn) -> str | None:
    """A dtype that the page omits but the source handles, such as fp16 softmax."""
    if at.call.dtype in at.call.op.page.tolerated:
        return f"{at.call.op.name}'s page omits {at.call.dtype}, but PyPTO's source handles it."
    return None


@PAGE_RULES.rule("dtype", "error", "docs", OP_PAGE, despite_force=True)
def meaningful_dtype(at: CallOn) -> str | None:
    """The op means something on the dtype: no bitwise op on floats, no exp on integers or fp8."""
    op, dtype = at.call.op, at.call.dtype
    if _is_meaningful(at.call):
        return None
    listed = ", ".join(op.page.dtypes[at.device.architecture])
    wrong = f"{op.name} on {at.device.product} takes {listed}, not {dtype}. Cast first."
    return _lacking(at) or wrong


def _mixed_dtypes(call: Call) -> str | None:
    given = dict.fromkeys(x.dtype for x in call.uniform if isinstance(x, Spec))
    if len(given) < 2 or (call.op.mixes and call.op.mixes(call)):
        return None
    return f"{call.op.name}'s operands must share a dtype, not {' and '.join(given)}. Cast one."


@PAGE_RULES.rule("dtype", "error", "compiler", COMPILER, despite_force=True)
def one_dtype(at: CallOn) -> str | None:
    """Tensor operands share one dtype."""
    compiler = at.call.op.compiler
    return None if compiler and compiler.mixes_dtypes else _mixed_dtypes(at.call)


@PAGE_RULES.rule("dtype", "error", "docs", OP_PAGE, despite_force=True)
def one_documented_dtype(at: CallOn) -> str | None:
    """The same for comparisons and where, in which the compiler lets a mix through."""
    compiler = at.call.op.compiler
    return _mixed_dtypes(at.call) if compiler and compiler.mixes_dtypes else None


@PAGE_RULES.rule("dtype", "error", "docs", OP_PAGE, despite_force=True)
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


@PAGE_RULES.rule("format", "error", "docs", OP_PAGE, despite_force=True)
def nd_only(at: CallOn) -> str | None:
    """Vector ops do not take the NZ format."""
    if not at.call.op.page.takes_nz and any(t.format == "NZ" for t in at.call.tensors):
        return f"{at.call.op.name} does not take NZ tensors. Pass them as ND."
    return None


@PAGE_RULES.rule("broadcast", "error", "docs", OP_PAGE)
def single_axis_broadcast(at: CallOn) -> str | None:
    """bitwise_xor broadcasts along one axis only."""
    if not at.call.op.page.single_axis_broadcast or at.geometry is None:
        return None
    axes = sorted({a for t in at.call.tensors for a in _stretched(t, at.geometry.space)})
    if len(axes) < 2:
        return None
    return (
        f"{at.call.op.name} broadcasts along a single axis, and these operands stretch axes "
        f"{axes}. Expand one of them first."
    )


@NODE_RULES.rule("rank", "error", "compiler", COMPILER)
def compiled_rank(at: CallOn) -> str | None:
    """Ranks are 1 to 4; round and matmul need 2; comparisons and cast let 5 through."""
    compiler = at.call.op.compiler
    subject = f"PyPTO 0.2.0 compiles {at.call.op.name} for"
    return _rank_outside(at.call, compiler.rank, subject) if compiler else None


@NODE_RULES.rule("broadcast", "warning", "compiler", COMPILER)
def one_stretched_axis(at: CallOn) -> str | None:
    """Each operand is stretched along one axis only. PyPTO 9.2 has lifted this."""
    if at.geometry is None or at.call.op.family != "elementwise":
        return None
    compiler = at.call.op.compiler
    broadcast = compiler.as_broadcast(at.call) if compiler else at.call
    for tensor, seen in zip(at.call.tensors, broadcast.tensors, strict=True):
        if len(axes := _stretched(seen, at.geometry.space)) > 1:
            return (
                f"PyPTO 0.2.0 stretches an operand along one axis only, and {tensor} needs axes "
                f"{axes}. Expand it first, or use PyPTO 9.2."
            )
    return None


def _stretched(tensor: Spec, space: Shape) -> list[int]:
    return [a for a, extent in enumerate(pad_rank(tensor.shape, len(space))) if extent != space[a]]


def _rank_outside(call: Call, limits: tuple[int, int], subject: str) -> str | None:
    for name, tensor in zip(call.op.operands, call.arguments, strict=True):
        if name in call.op.optional or not isinstance(tensor, Spec):
            continue
        if not limits[0] <= len(tensor.shape) <= limits[1]:
            return (
                f"{subject} {limits[0]} to {limits[1]} dimensions, and {tensor} has "
                f"{len(tensor.shape)}. Reshape it."
            )
    return None
