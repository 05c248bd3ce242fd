"""What the compiler makes of some neighbouring statements before it chooses instructions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.ops.stacks.triton.code.statements import Code, Statement, Value, steering_of
from ascendsim.ops.stacks.triton.compiler.machine import Held
from ascendsim.ops.stacks.triton.compiler.vector import COMPARISONS, VectorWriter

# The scalar loop of a scattered access does these itself, an element at a time.
_FOLLOWED_BY_ELEMENT = frozenset(
    "add sub mul div quotient remainder maximum minimum fmax fmin floor ceil and or broadcast "
    "reshape arange".split()
).union(COMPARISONS)
_SINES, _SHARED_TERMS, _OWN_TERMS = ("sin", "cos"), 6, 2
_REST_OF_A_SINE = "muls*9 cvt*2 add*9 adds*6 mul*6"


def sources_by_element(code: Code, *values: Value | None) -> list[Value]:
    """What a scalar loop reads to work out the elements of `values`."""
    found, pending, seen = [], [x for x in values if x], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        maker = code.makers.get(value)
        if value.shape and maker and _is_followed_by_element(maker):
            pending += maker.operands
        else:
            found.append(value)
    return found


def _is_followed_by_element(maker: Statement) -> bool:
    if maker.op != "cast":
        return maker.op in _FOLLOWED_BY_ELEMENT
    source, target = maker.operands[0].dtype, maker.results[0].dtype
    return "f" in (source.kind, target.kind) or (source.kind == "i" and source.bits <= target.bits)


def simplified(
    code: Code, statement: Statement, writer: VectorWriter, held: Callable[[Value], Held]
) -> Held | None:
    """Writes an elementwise statement, if the compiler has a special form for it."""
    op, operands, (result,) = statement.op, statement.operands, statement.results
    known, dtype = [code.constant(x) for x in operands], result.dtype
    for a, b in (operands, operands[::-1]) if op == "mul" else ():
        maker = code.makers.get(b)
        if maker and maker.op == "div" and code.constant(maker.operands[0]) == 1:
            return writer.apply("div", [held(a), held(maker.operands[1])], dtype)
        if maker and maker.op == "rsqrt" and b.shape == result.shape and dtype.bits == 32:
            root = writer.apply("sqrt", [held(maker.operands[0])], dtype)
            return writer.apply("div", [held(a), root], dtype)
    if op == "add" and 0 in known:  # Triton keeps x + 0.0.
        return held(operands[1 - known.index(0)])
    if op == "pow" and known[1] is not None:
        return _power(writer, held(operands[0]), known[1])
    if writer.in_registers:
        return None
    if op in _SINES and dtype is DType.FP32 and result.shape:
        twins = {x.op for x in code.statements if x.op in _SINES and x.operands == operands}
        return _beside_its_twin(writer, op, held(operands[0])) if len(twins) > 1 else None
    if op == "ne" and operands[0].dtype.kind in "iu" and known[1] == 0:
        return writer.is_not_zero(held(operands[0]))
    if op == "select" and dtype.bits == 64 and all(x.elements > 1 for x in operands):
        maker = code.makers.get(operands[0])
        if maker and maker.op in COMPARISONS:
            return writer.select_by_bytes(list(map(held, operands)), result.shape)
    return None


def _beside_its_twin(writer: VectorWriter, op: str, angles: Held) -> Held:
    """A sine and a cosine of one block share the terms that bring it into range, and keep them."""
    dtype, shape = angles.dtype, angles.shape
    term = partial(writer.compute, op, "muls", [angles], dtype, shape)
    terms = [writer.once(("term", n, angles), term) for n in range(_SHARED_TERMS)]
    scratch = tuple(writer.buffer(dtype, shape) for _ in range(_OWN_TERMS))
    return writer.compute(op, _REST_OF_A_SINE, terms, dtype, shape, False, scratch=scratch)


def _power(writer: VectorWriter, base: Held, exponent: float) -> Held | None:
    if exponent == 0.5:
        return writer.apply("sqrt", [base], base.dtype)
    if exponent not in (0, 1, 2, 3):
        return None
    power = base if exponent else writer.spread(Held(None, base.dtype), base.shape)
    for _ in range(int(exponent) - 1):
        power = writer.apply("mul", [base, power], base.dtype)
    return power


def merged_reduction(code: Code, statement: Statement, uses: Counter[Value]) -> Value | None:
    """The block of which a reduce takes several axes: through a reshape, or after another."""
    (operand,), fold = statement.operands, statement.detail
    maker = code.makers.get(operand)
    if maker and maker.op == "reshape":
        before = maker.operands[0]
        is_merged = _long_axes(before) > _long_axes(operand)
        return operand if is_merged and operand.shape[fold.axis] not in before.shape else None
    if maker and maker.op == "reduce" and maker.detail.function == fold.function:
        source = maker.operands[0]
        is_merged = (
            uses[operand] == 1 and _long_axes(source) == _long_axes(statement.results[0]) + 2
        )
        return source if is_merged and not maker.scopes else None
    return None


def _long_axes(value: Value) -> int:
    return sum(extent > 1 for extent in value.shape)


def is_overwritten(
    code: Code, loop: Statement, parameter: Value, handed_on: Value, uses: Counter[Value]
) -> bool:
    """Whether a loop inserts every slice of a block, so that its first value is not kept."""
    maker, bounds = code.makers.get(handed_on), list(map(code.constant, steering_of(loop)))
    if loop.op != "for" or None in bounds or not maker or maker.op != "insert_slice":
        return False
    whole, part = maker.operands[:2]
    is_covered = len(range(*bounds)) * part.elements == whole.elements
    return is_covered and whole is parameter and uses[whole] == uses[handed_on] == 1
