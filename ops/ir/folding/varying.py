"""Numbers that stand for many iterations of a loop at once.

A loop's body runs for one iteration, the leader, while its numbers are also worked out for a
cohort of others. Whenever Python asks for a number's value or truth, it gets the leader's, and the
iterations that would have answered differently drop out.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ascendsim.ops.ir.program import Array

_LARGEST = 1 << 62


class UnfoldableError(BaseException):
    """The kernel must run iteration by iteration. No handler of the user's may catch this."""


class Cohort:
    """The iterations that one run of a loop's body may stand for. The leader is the first."""

    def __init__(self, outer: Cohort | None, in_outer: Array) -> None:
        self.outer, self.in_outer = outer, in_outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.following = np.ones(len(in_outer), bool)
        self.ended = False

    def spread(self, number: Any) -> Any:
        """`number` in each of these iterations, or as one int if it is the same in all."""
        if not isinstance(number, Varying):
            return number
        if number.cohort is None:
            return number.leading
        if number.cohort.ended:
            raise UnfoldableError("a scalar leaves its iteration through a global or an object")
        if number.cohort is self:
            return number.values
        assert self.outer is not None
        return self.outer.spread(number)[self.in_outer]


class Varying:
    """Acts as Python's int, and passes for one. It is not a subclass, whose value C code would
    take without asking."""

    __slots__ = ("cohort", "leading", "values")
    __array_ufunc__ = None

    def __init__(self, values: Array, cohort: Cohort | None) -> None:
        self.values, self.cohort, self.leading = values, cohort, int(values[0])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        if self.cohort is not None:
            self.cohort.following &= self.cohort.spread(self) == self.leading
        return self.leading

    def __bool__(self) -> bool:
        if self.cohort is not None:
            self.cohort.following &= (self.cohort.spread(self) != 0) == bool(self.leading)
        return bool(self.leading)

    def settle(self) -> None:
        """From now on it is the leader's number."""
        self.__index__()
        self.cohort = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(int(self), name)


def leading(number: Any) -> int:
    """The leader's number, with no iteration dropping out."""
    return number.leading if isinstance(number, Varying) else int(number)


def combined(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """`function` takes ints and arrays alike."""
    owners = [x.cohort for x in (first, second) if isinstance(x, Varying) and x.cohort]
    if not owners:
        return int(function(leading(first), leading(second)))
    cohort = max(owners, key=lambda owner: owner.depth)
    a, b = cohort.spread(first), cohort.spread(second)
    if function in (operator.floordiv, operator.mod):
        if not second:
            raise ZeroDivisionError("integer division or modulo by zero")
        b = b + (b == 0)  # In iterations that have dropped out.
    largest = max(abs(leading(first)), abs(leading(second)))
    if function is operator.mul and largest < _LARGEST:
        largest = int(np.abs(a).max()) * int(np.abs(b).max())
    if largest >= _LARGEST:
        return int(function(int(first), int(second)))
    return Varying(np.asarray(function(a, b), np.int64), cohort)


def _define(name: str, reflected: bool, elementwise: bool) -> None:
    function = getattr(operator, f"__{name}__")

    def method(self: Varying, other: Any) -> Any:
        if isinstance(other, np.integer):
            other = int(other)
        if elementwise and isinstance(other, int):
            return combined(function, *((other, self) if reflected else (self, other)))
        if not isinstance(other, Number | Sequence | np.ndarray):
            return NotImplemented
        return function(*((other, int(self)) if reflected else (int(self), other)))

    setattr(Varying, f"__{'r' * reflected}{name}__", method)


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(int(self), *others)


for _name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor"):
    _define(_name, reflected=False, elementwise=True)
    _define(_name, reflected=True, elementwise=True)
for _name in ("truediv", "pow", "lshift", "rshift"):
    _define(_name, reflected=False, elementwise=False)
    _define(_name, reflected=True, elementwise=False)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, reflected=False, elementwise=True)
for _function in (float, hash, abs, round, format, repr, divmod):
    setattr(Varying, f"__{_function.__name__}__", _by_value(_function))
setattr(Varying, "__neg__", lambda self: 0 - self)  # noqa: B010
setattr(Varying, "__pos__", lambda self: self)  # noqa: B010
