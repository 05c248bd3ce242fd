"""PyPTO's rules on a call's operands, which no tile can mend."""

from __future__ import annotations

from ascendsim.configs.dtypes import dtypes
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.tensors import Shape, Spec, pad_rank
from ascendsim.ops.rules.operands import CallOn, is_meaningful, lacked_by_product
from ascendsim.ops.rules.rule import COMPILER, OP_PAGE, RuleSet
from ascendsim.ops.stacks.pypto.rules.old_release import COMPILED_DTYPES

MAX_ELEMENTS = 2**31 - 1


# The low-precision types that PyPTO 9.2 lets through, for the moves in which it checks.
_MOVED_BY_PYPTO = {
    **dict.fromkeys(("transpose", "permute"), dtypes("fp8e4m3 fp8e5m2 fp8e8m0 hf8")),
    "index_select": dtypes("fp8e4m3 fp8e5m2 fp8e8m0"),
    "concat": (),
}


PAGE_RULES = RuleSet[CallOn]("Operands, by the op's page")


NODE_RULES = RuleSet[CallOn]("Operands, by the compiler (each op of a composite)")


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
    if not is_meaningful(at.call):
        return None
    if (lacking := lacked_by_product(at)) or dtype in listed or dtype in op.page.tolerated:
        return lacking
    elsewhere = any(dtype in allowed for allowed in op.page.dtypes.values())
    mend = "Cast first, or choose a product that has it." if elsewhere else "Cast first."
    return f"{op.name} on {device.product} takes {', '.join(listed)}, not {dtype}. {mend}"


@PAGE_RULES.rule("dtype", "warning", "docs", "PyPTO 9.2's source")
def moved_dtype(at: CallOn) -> str | None:
    """PyPTO transposes and permutes no 4-bit type, selects only fp8, and concatenates neither."""
    name, dtype = at.call.op.name, at.call.dtype
    if (
        not dtype.is_low_precision
        or dtype in _MOVED_BY_PYPTO.get(name, (dtype,))
        or lacked_by_product(at)
    ):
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
