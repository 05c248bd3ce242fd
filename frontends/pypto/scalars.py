"""Symbolic scalars. Sizes and indices are known here, so each is an int that keeps its type."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Shape, integers
from ascendsim.pypto.enums import DataType
from ascendsim.pypto.folding.varying import Varying, leading


class _Symbolic:
    """As in PyPTO, / and // both divide toward zero, and & | ~ are logical."""

    ends: tuple[Any, Any]  # Only a loop's index has them: is it the first, and the last?

    def min(self, other: int) -> SymbolicScalar:
        return min(self, other)

    def max(self, other: int) -> SymbolicScalar:
        return max(self, other)

    def as_variable(self) -> Self:
        return self

    def concrete(self) -> int:
        return int(plain(self))

    def is_concrete(self) -> bool:
        return True

    def __invert__(self) -> SymbolicScalar:
        return symbolic(plain(self) == 0)

    def __neg__(self) -> SymbolicScalar:
        return symbolic(-plain(self))


class SymbolicScalar(_Symbolic, int):
    __hash__ = int.__hash__


class _VaryingScalar(_Symbolic, Varying):
    __hash__ = Varying.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return SymbolicScalar


def symbolic(number: Any) -> SymbolicScalar:
    if isinstance(number, Varying) and number.cohort:
        return _VaryingScalar(number.values, number.cohort)  # type: ignore[return-value]
    return SymbolicScalar(number)


def plain(number: Any) -> int:
    """With Python's own arithmetic."""
    if isinstance(number, Varying) and number.cohort:
        return Varying(number.values, number.cohort)  # type: ignore[return-value]
    return int(number)


def _define(name: str, function: Callable[[int, int], Any], reflected: bool = False) -> None:
    special = f"__{'r' * reflected}{name}__"

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, int | np.integer):
            return getattr(plain(self), special)(other)
        first, second = (other, self) if reflected else (self, other)
        return symbolic(function(plain(first), plain(second)))

    setattr(_Symbolic, special, method)


def _quotient(a: int, b: int) -> int:
    if not b:
        raise InputError(f"the scalar {a} is divided by 0.")
    floor = a // b
    return floor + ((floor < 0) & (floor * b != a))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name))
for _reflected in (False, True):
    for _name in ("add", "sub", "mul"):
        _define(_name, getattr(operator, _name), _reflected)
    _define("truediv", _quotient, _reflected)
    _define("floordiv", _quotient, _reflected)
    _define("mod", lambda a, b: a - b * _quotient(a, b), _reflected)
    _define("and", lambda a, b: (a != 0) & (b != 0), _reflected)
    _define("or", lambda a, b: (a != 0) | (b != 0), _reflected)


class Element(NamedTuple):
    """A scalar with a dtype."""

    dtype: DataType
    value: int | float


def symbolic_scalar(value: Any = 0, named_value: int = 0) -> SymbolicScalar:
    """`value` may be a name, with the number after it."""
    return symbolic(named_value if isinstance(value, str) else value)


def min(a: Any, b: Any) -> SymbolicScalar:
    a, b = plain(a), plain(b)
    return symbolic(a + (b - a) * (b < a))


def max(a: Any, b: Any) -> SymbolicScalar:
    a, b = plain(a), plain(b)
    return symbolic(a + (b - a) * (b > a))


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
