"""Symbolic scalars. Sizes and indices are known here, so each is an int that keeps its type.

One that PyPTO learns only at run time also has a shadow: its value if the unknowns were unrelated
large numbers. Equal expressions have equal shadows, and where the unknowns cancel it is the value.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.folding.varying import Varying, leading
from ascendsim.ops.ir.sites import is_ours
from ascendsim.ops.ir.tensors import Shape, integers
from ascendsim.ops.stacks.pypto.compiler.refusals import By, MistakeError, constant_needed, refuse
from ascendsim.ops.stacks.pypto.compiler.unrolling import Iteration
from ascendsim.pypto.branches import branch
from ascendsim.pypto.enums import DataType
from ascendsim.pypto.tracer import surveying

_SHADOWS = (1 << 61) - 1
_POLYNOMIAL = (operator.add, operator.sub, operator.mul)


class _Symbolic:
    """As in PyPTO, / and // both divide toward zero, and & | ~ are logical."""

    iteration: Iteration  # Only a loop's index has one.
    shadow: int | None = None
    wrapped = False  # By pypto.cond.
    is_computed = False  # It follows from an element of a tensor that is no argument.

    def min(self, other: int) -> SymbolicScalar:
        return min(self, other)

    def max(self, other: int) -> SymbolicScalar:
        return max(self, other)

    def as_variable(self) -> Self:
        return self

    def simplify(self) -> Self:
        return self

    def concrete(self) -> int:
        need_constants(self, "concrete()")
        return int(plain(self))

    def item(self) -> Self:
        refuse("missing", "An element is a scalar already, and has no item. Leave it out.")
        return self

    def is_concrete(self) -> bool:
        return self.shadow is None

    def is_immediate(self) -> bool:
        return self.shadow is None

    def __bool__(self) -> bool:
        truth = bool(plain(self))
        if self.shadow is None or is_ours(frame := sys._getframe(1)):
            return truth
        need_arguments_only([self], "An if")
        return branch(frame, self.shadow, self.wrapped, truth)

    def __invert__(self) -> SymbolicScalar:
        return _combined(operator.eq, self, 0)

    def __neg__(self) -> SymbolicScalar:
        return _combined(operator.sub, 0, self)

    def __abs__(self) -> int:
        need_constants(self, "abs", "Use pypto.max(n, 0 - n).")
        return abs(plain(self))

    def __pos__(self) -> Self:
        return self


class SymbolicScalar(_Symbolic, int):
    __hash__ = int.__hash__

    def __new__(cls, value: Any = 0, named_value: int = 0) -> Self:
        """`value` may be a name, with the number after it."""
        made = super().__new__(cls, named_value if isinstance(value, str) else value)
        if isinstance(value, _Symbolic):
            made.shadow = value.shadow
        return made


class _VaryingScalar(_Symbolic, Varying):
    """Being no true int, it also notices where Python needs one."""

    __hash__ = Varying.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return SymbolicScalar

    def __index__(self) -> int:
        if not is_ours(sys._getframe(1)):
            need_constants(
                self,
                "Python's range, int or an index into a list",
                "Use pypto.loop, or a constant.",
            )
        return super().__index__()

    def __int__(self) -> int:
        if not is_ours(sys._getframe(1)):
            need_constants(self, "Python's int")
        return super().__index__()

    def __float__(self) -> float:
        if not is_ours(sys._getframe(1)):
            need_constants(self, "A float")
        return float(super().__index__())


def symbolic(number: Any, shadow: int | None = None) -> SymbolicScalar:
    made: Any
    if isinstance(number, Varying) and number.cohort:
        made = _VaryingScalar(number.values, number.cohort)
    elif shadow is not None and surveying():
        made = _VaryingScalar(np.array([leading(number)], object), None)
    else:
        made = int.__new__(SymbolicScalar, number)
    made.shadow = shadow
    return made  # type: ignore[no-any-return]


def run_time(number: Any, *identity: Hashable) -> SymbolicScalar:
    """An unknown. Those of one `identity` are the same."""
    return symbolic(number, hash(identity) % _SHADOWS)


def shadow_of(number: Any) -> int:
    shadow = number.shadow if isinstance(number, _Symbolic) else None
    return leading(number) % _SHADOWS if shadow is None else shadow


def is_run_time(number: Any) -> bool:
    return isinstance(number, _Symbolic) and number.shadow is not None


def is_fixed_distance(start: Any, stop: Any) -> bool:
    distance = leading(stop) - leading(start)
    return (shadow_of(stop) - shadow_of(start) - distance) % _SHADOWS == 0


def need_constants(given: Any, what: str, mend: str = "") -> None:
    """`given` is a scalar, or a sequence of them."""
    if any(map(is_run_time, given if isinstance(given, list | tuple) else (given,))):
        refuse("symbolic", constant_needed(what, mend))


def _is_computed(number: Any) -> bool:
    return isinstance(number, _Symbolic) and number.is_computed


def need_arguments_only(given: Iterable[Any], what: str) -> None:
    """0.2.0 compiles control flow apart from the ops, where only the arguments can be read."""
    if any(map(_is_computed, given)):
        message = (
            f"{what} can depend only on elements of an argument itself, and not of a view or a "
            "result. Index the argument, and do the arithmetic on the scalar."
        )
        refuse("symbolic_bound", message, By.OLD)


def plain(number: Any) -> int:
    """With Python's own arithmetic."""
    if isinstance(number, Varying) and number.cohort:
        return Varying(number.values, number.cohort)  # type: ignore[return-value]
    return int(number)


def _combined(function: Callable[[int, int], Any], first: Any, second: Any) -> SymbolicScalar:
    value = function(plain(first), plain(second))
    if not (is_run_time(first) or is_run_time(second)):
        return symbolic(value)
    shadows = shadow_of(first), shadow_of(second)
    if function in _POLYNOMIAL:
        result = symbolic(value, function(*shadows) % _SHADOWS)
    else:
        result = run_time(value, function, shadows)
    result.is_computed = _is_computed(first) or _is_computed(second)
    return result


def _define(name: str, function: Callable[[int, int], Any] | None, reflected: bool = False) -> None:
    """With no `function`, PyPTO lacks the operator."""
    special = f"__{'r' * reflected}{name}__"

    def method(self: Any, other: Any) -> Any:
        if function is None or not isinstance(other, int | np.integer):
            if isinstance(other, Real) and not is_ours(sys._getframe(1)):
                mend = "Symbolic scalars have only + - * / % and comparisons, with whole numbers."
                need_constants(self, "This arithmetic", mend)
            return getattr(plain(self), special)(other)
        if name in ("and", "or") and not is_ours(sys._getframe(1)):
            refuse("missing", "Symbolic scalars have no & or |. Multiply or add them.", By.OLD)
        return _combined(function, *((other, self) if reflected else (self, other)))

    setattr(_Symbolic, special, method)


def _quotient(a: int, b: int) -> int:
    if not b:
        if surveying():  # Its numbers are only stand-ins.
            return 1
        raise MistakeError("call", f"the scalar {a} is divided by 0.", compiles=True)
    floor = a // b
    return floor + ((floor < 0) & (floor * b != a))


def _lesser(a: int, b: int) -> int:
    return a + (b - a) * (b < a)


def _greater(a: int, b: int) -> int:
    return a + (b - a) * (b > a)


_OPERATORS: dict[str, Callable[[int, int], Any] | None] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **dict.fromkeys(("truediv", "floordiv"), _quotient),
    **dict.fromkeys(("pow", "lshift", "rshift", "xor", "divmod")),
    "mod": lambda a, b: a - b * _quotient(a, b),
    "and": lambda a, b: (a != 0) & (b != 0),
    "or": lambda a, b: (a != 0) | (b != 0),
}
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name))
for _name, _function in _OPERATORS.items():
    _define(_name, _function)
    _define(_name, _function, reflected=True)


class Element(NamedTuple):
    """A scalar with a dtype."""

    dtype: DataType
    value: int | float


def symbolic_scalar(value: Any = 0, named_value: int = 0) -> SymbolicScalar:
    """`value` may be a name, with the number after it."""
    shadow = value.shadow if isinstance(value, _Symbolic) else None
    made = symbolic(named_value if isinstance(value, str) else value, shadow)
    made.is_computed = _is_computed(value)
    return made


def _scalars(name: str, *given: Any) -> tuple[Any, ...]:
    if not all(isinstance(x, Real | Varying) for x in given):
        raise InputError(f"pypto.{name} takes two scalars. For tensors use {name}imum or a{name}.")
    return given


def min(a: Any, b: Any) -> SymbolicScalar:
    return _combined(_lesser, *_scalars("min", a, b))


def max(a: Any, b: Any) -> SymbolicScalar:
    return _combined(_greater, *_scalars("max", a, b))


def ceildiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def varying_integers(given: Any, what: str, example: str) -> Shape:
    """As `integers`, but those that vary from one iteration to the next go on doing so."""
    if not isinstance(given, list | tuple) or not any([isinstance(n, Varying) for n in given]):
        return integers(given, what, example)
    checked = integers([leading(n) if isinstance(n, Varying) else n for n in given], what, example)
    return tuple(
        plain(n) if isinstance(n, Varying) else m for n, m in zip(given, checked, strict=True)
    )
