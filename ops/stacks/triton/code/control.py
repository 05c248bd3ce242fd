"""Writes loops and branches.

A block of pointers that a loop only moves along is carried as the scalar by which it has moved,
so that its loads keep their strides. A scalar that grows by a fixed amount is not carried at all.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import reduce

from ascendsim.configs.dtypes import DType
from ascendsim.ops.stacks.triton.code.builder import CodeBuilder, OpenScope
from ascendsim.ops.stacks.triton.code.statements import Scope, Value

Body = Callable[[Sequence[Value]], Sequence[Value]]
Terms = list[tuple[str, Value]]  # Each is added or subtracted.


def _like(values: Sequence[Value]) -> list[Value]:
    return [Value(x.dtype, x.shape, x.name) for x in values]


def _gain(builder: CodeBuilder, after: Value, before: Value) -> Terms | None:
    """The scalars that turn one value of integers into the other, if nothing else does."""
    after, before, terms = builder.unbroadcast(after), builder.unbroadcast(before), Terms()
    while after is not before:
        maker = builder.makers.get(after)
        if maker is None or maker.op not in ("add", "sub") or after.dtype.kind not in "iu":
            return None
        after, term = maker.operands
        if maker.op == "add" and (term.shape or term is before):
            after, term = term, after
        if term.shape:
            return None
        terms.append((maker.op, term))
    return terms


def _plus(builder: CodeBuilder, start: Value, terms: Terms) -> Value:
    return reduce(lambda total, term: builder.apply(term[0], total, term[1]), terms, start)


class _Carried:
    """What a loop carries. Those that are `moving` are carried as their distance from the start."""

    def __init__(
        self, builder: CodeBuilder, starts: Sequence[Value], moving: Collection[int] = ()
    ) -> None:
        self._builder, self._starts, self.moving = builder, starts, moving
        self.initial = [
            builder.constant(0, x.dtype) if n in moving else x for n, x in enumerate(starts)
        ]
        self.parameters = _like(self.initial)

    def seen(self, carried: Sequence[Value]) -> list[Value]:
        """As the kernel's variables have them."""
        return [
            self._builder.apply("add", self._starts[n], x) if n in self.moving else x
            for n, x in enumerate(carried)
        ]

    def step(self, body: Body) -> tuple[list[Value], set[int]]:
        """What one iteration hands on, and the blocks that it only moved."""
        builder, before = self._builder, self.seen(self.parameters)
        after, moved = list(body(before)), set()
        for n, old in enumerate(before):
            if old.shape and (terms := _gain(builder, after[n], old)) is not None:
                moved.add(n)
                if n in self.moving:
                    after[n] = _plus(builder, self.parameters[n], terms)
        return after, moved


def _settled(
    builder: CodeBuilder, starts: Sequence[Value], write: Callable[[_Carried], set[int]]
) -> _Carried:
    """Writes the loop again until it is known which blocks only move. The last one counts."""
    carried = _Carried(builder, starts)
    moved = write(carried)
    while moved != set(carried.moving):
        carried = _Carried(builder, starts, moved)
        moved = moved & write(carried)
    return carried


def for_loop(
    builder: CodeBuilder, bounds: Sequence[Value], starts: Sequence[Value], body: Body
) -> list[Value]:
    """`body` takes the index, and then what is carried."""
    line, written = builder.line, list[tuple[Scope, dict[int, Terms]]]()

    def write(carried: _Carried) -> set[int]:
        index = Value(bounds[0].dtype)
        with builder.scope([index, *carried.parameters], is_loop=True) as scope:
            after, moved = carried.step(lambda seen: body([index, *seen]))
            builder.line = line
            counters = _counted(builder, scope, bounds, carried.initial, after)
            written.append((scope.closed(after), counters))
        return moved

    carried = _settled(builder, starts, write)
    scope, counters = written[-1]
    kept = [n for n in range(len(starts)) if n not in counters]
    scope = Scope(
        (scope.parameters[0], *(carried.parameters[n] for n in kept)),
        scope.statements,
        tuple(scope.results[n] for n in kept),
    )
    results = _like(carried.initial)
    operands = [*bounds, *(carried.initial[n] for n in kept)]
    builder.emit("for", operands, [results[n] for n in kept], scopes=[scope])
    for n, terms in counters.items():
        results[n] = _after(builder, _trips(builder, *bounds), carried.initial[n], terms)
    return carried.seen(results)


def _trips(builder: CodeBuilder, start: Value, stop: Value, step: Value) -> Value:
    apply, zero, one = builder.apply, *(builder.constant(n, step.dtype) for n in (0, 1))
    sign = apply("select", apply("gt", step, zero), one, builder.constant(-1, step.dtype))
    span = apply("add", apply("sub", stop, start), apply("sub", step, sign))
    return apply("maximum", apply("quotient", span, step), zero)


def _after(builder: CodeBuilder, trips: Value, start: Value, terms: Terms) -> Value:
    if not terms:
        return start
    gain = _plus(builder, builder.constant(0, start.dtype), terms)
    return builder.apply("add", start, builder.apply("mul", builder.cast(trips, gain.dtype), gain))


def _counted(
    builder: CodeBuilder,
    scope: OpenScope,
    bounds: Sequence[Value],
    initial: Sequence[Value],
    after: Sequence[Value],
) -> dict[int, Terms]:
    """Computes from the index each scalar that gains the same in every iteration."""
    (index, *parameters), (start, _, step) = scope.parameters, bounds
    body, scope.statements, scope.known, counters = scope.statements, [], {}, {}
    for n, parameter in enumerate(parameters):
        if parameter.shape or parameter.dtype is DType.BOOL:
            continue
        terms = _gain(builder, after[n], parameter)
        if terms is not None and all(builder.is_outside(term) for _, term in terms):
            done = builder.apply("quotient", builder.apply("sub", index, start), step)
            builder.emit("reshape", [_after(builder, done, initial[n], terms)], [parameter])
            counters[n] = terms
    scope.statements += body
    return counters


def while_loop(
    builder: CodeBuilder, starts: Sequence[Value], test: Body, body: Body
) -> list[Value]:
    line, written = builder.line, list[tuple[Scope, Scope]]()

    def write(carried: _Carried) -> set[int]:
        with builder.scope(carried.parameters, is_loop=True) as scope:
            tested = scope.closed(test(carried.seen(carried.parameters)))
        with builder.scope(carried.parameters, is_loop=True) as scope:
            after, moved = carried.step(body)
            written.append((tested, scope.closed(after)))
        return moved

    carried = _settled(builder, starts, write)
    builder.line, results = line, _like(carried.initial)
    builder.emit("while", carried.initial, results, scopes=written[-1])
    return carried.seen(results)


def branch(builder: CodeBuilder, condition: Value, arms: Sequence[Scope]) -> list[Value]:
    results = _like(arms[0].results)
    builder.emit("if", [condition], results, scopes=arms)
    return results
