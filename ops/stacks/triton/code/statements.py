"""The code of one program. Each value is assigned once, and loops and branches hold scopes.

A pointer is an int64 that counts bytes. The operands of an elementwise statement are scalars, or
blocks of its rank that may have extent 1 where it has more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape

ACCESSES = ("load", "store", "atomic")
CONTROL = ("for", "while", "if")
VIEWS = ("broadcast", "reshape", "permute")


@dataclass(eq=False, slots=True)
class Value:
    dtype: DType
    shape: Shape = ()
    name: str = ""  # Of the first variable that held it, for messages.

    @property
    def elements(self) -> int:
        return prod(self.shape)


@dataclass(frozen=True, eq=False, slots=True)
class Statement:
    """A `for` has the operands (start, stop, step, *carried), and its scope the parameters
    (index, *carried). A `while` has a scope for its test and one for its body, with the same
    parameters. An `if` has a scope for each arm."""

    number: int  # It keeps this when dead code around it is dropped.
    op: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    line: Line
    detail: Any = None
    scopes: tuple[Scope, ...] = ()

    @property
    def writes(self) -> bool:
        return self.op in ("store", "atomic")


@dataclass(frozen=True, eq=False)
class Scope:
    parameters: tuple[Value, ...]
    statements: tuple[Statement, ...]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for scope in statement.scopes:
                yield from scope.walk()

    def with_inner(self) -> tuple[Scope, ...]:
        return self, *(own for x in self.walk() for own in x.scopes)

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is an operand or is handed on, at any depth."""
        found = Counter(x for s in self.walk() for x in s.operands)
        found.update(x for own in self.with_inner() for x in own.results)
        return found


class Box(NamedTuple):
    """The part of a block that a mask keeps: from `lows` up to `highs`, and only if `enabled`."""

    lows: tuple[Value, ...]
    highs: tuple[Value, ...]
    enabled: Value


@dataclass(frozen=True, slots=True)
class Access:
    """The detail of a load, a store or an atomic.

    Element i lies at base + sum(i * strides) + scattered[i], in bytes.
    """

    dtype: DType
    shape: Shape
    base: Value
    strides: tuple[Value, ...]
    box: Box
    scattered: Value | None = None  # What strides cannot say.
    mask: Value | None = None  # Only if the box cannot say it.
    data: Value | None = None  # What is stored, or what a load gives where it is masked off.
    combine: str = ""  # Of an atomic: an elementwise function, "exchange" or "compare_exchange".
    expected: Value | None = None  # Of compare_exchange.
    fills: bool = False  # A load fills its buffer first, in case the box is not whole.
    is_transposed: bool = False  # A block pointer's order has turned its axes round.

    @property
    def geometry(self) -> tuple[Value, ...]:
        return self.base, self.box.enabled, *self.strides, *self.box.lows, *self.box.highs

    @property
    def operands(self) -> tuple[Value, ...]:
        others = self.scattered, self.mask, self.data, self.expected
        return *self.geometry, *filter(None, others)


class Fold(NamedTuple):
    """The detail of a reduce or a scan. With no `function`, the statement's scope combines."""

    axis: int
    function: str = ""
    reverse: bool = False


@dataclass(frozen=True, eq=False)
class Code:
    """The parameters of `scope` are the arguments that are not known when it is compiled."""

    scope: Scope
    pointers: frozenset[Value]  # Those among the parameters.
    findings: tuple[Finding, ...] = ()  # From reading its source.

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(self.scope.walk())

    @cached_property
    def makers(self) -> dict[Value, Statement]:
        return {result: x for x in self.statements for result in x.results}

    @cached_property
    def uses_cube(self) -> bool:
        return any(x.op == "dot" for x in self.statements)

    @cached_property
    def lines(self) -> dict[str, Line]:
        return {x.line.where: x.line for x in self.statements}

    def constant(self, value: Value) -> Any:
        """None if it is known only at run time."""
        maker = self.makers.get(value)
        return maker.detail if maker and maker.op == "constant" else None


def carried_by(statement: Statement) -> list[tuple[Value, list[Value], list[Value]]]:
    """For each result of a loop or a branch: the result, the parameters that stand for it inside,
    and the values that flow into it."""
    count, scopes = len(statement.results), statement.scopes
    if statement.op == "if":
        return [(x, [], [s.results[n] for s in scopes]) for n, x in enumerate(statement.results)]
    body = scopes[-1]
    return [
        (x, [body.parameters[n - count]], [statement.operands[n - count], body.results[n]])
        for n, x in enumerate(statement.results)
    ]


def steering_of(statement: Statement) -> tuple[Value, ...]:
    """What decides how often the scopes of a loop or a branch run."""
    if statement.op == "while":
        return statement.scopes[0].results
    return statement.operands[: 3 if statement.op == "for" else 1]
