"""Symbolic scalars. Sizes and indices are known here, so each is an int that keeps its type."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.pypto.enums import DataType


class SymbolicScalar(int):
    """As in PyPTO, / and // both divide toward zero, and & | ~ are logical."""

    __hash__ = int.__hash__

    def min(self, other: int) -> SymbolicScalar:
        return SymbolicScalar(builtins.min(int(self), int(other)))

    def max(self, other: int) -> SymbolicScalar:
        return SymbolicScalar(builtins.max(int(self), int(other)))

    def as_variable(self) -> SymbolicScalar:
        return self

    def concrete(self) -> int:
        return int(self)

    def is_concrete(self) -> bool:
        return True

    def __invert__(self) -> SymbolicScalar:
        return SymbolicScalar(not self)

    def __neg__(self) -> SymbolicScalar:
        return SymbolicScalar(-int(self))


def _define(name: str, function: Callable[[int, int], Any], reflects: bool = True) -> None:
    def method(self: SymbolicScalar, other: Any) -> Any:
        return (
            SymbolicScalar(function(int(self), int(other)))
            if isinstance(other, int)
            else NotImplemented
        )

    def reflected(self: SymbolicScalar, other: Any) -> Any:
        return (
            SymbolicScalar(function(int(other), int(self)))
            if isinstance(other, int)
            else NotImplemented
        )

    setattr(SymbolicScalar, f"__{name}__", method)
    if reflects:
        setattr(SymbolicScalar, f"__r{name}__", reflected)


def _quotient(a: int, b: int) -> int:
    if not b:
        raise InputError(f"the scalar {a} is divided by 0.")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


for _name in ("add", "sub", "mul"):
    _define(_name, getattr(operator, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name), reflects=False)
_define("truediv", _quotient)
_define("floordiv", _quotient)
_define("mod", lambda a, b: a - b * _quotient(a, b))
_define("and", lambda a, b: bool(a and b))
_define("or", lambda a, b: bool(a or b))


class LoopIndex(SymbolicScalar):
    is_first: bool
    is_last: bool


class Element(NamedTuple):
    """A scalar with a dtype."""

    dtype: DataType
    value: int | float


def symbolic_scalar(value: Any = 0, named_value: int = 0) -> SymbolicScalar:
    """`value` may be a name, with the number after it."""
    return SymbolicScalar(named_value if isinstance(value, str) else value)


def min(a: int, b: int) -> SymbolicScalar:
    return SymbolicScalar(a).min(b)


def max(a: int, b: int) -> SymbolicScalar:
    return SymbolicScalar(a).max(b)


def ceildiv(a: int, b: int) -> int:
    return (a + b - 1) // b
