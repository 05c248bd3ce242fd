"""What depends on what: drops code that nothing needs, and follows values to their users."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from ascendsim.ops.stacks.triton.code.statements import (
    ACCESSES,
    CONTROL,
    Code,
    Scope,
    Statement,
    Value,
    carried_by,
    steering_of,
)

Mark = TypeVar("Mark", bound=Hashable)
EFFECTS = ("store", "atomic", "print", "assert", "barrier")


def needed_for(scope: Scope, roots: Iterable[Statement]) -> Scope:
    """Only `roots`, what they depend on, and the loops and branches around those."""
    sources: dict[Value | Statement, list[Value | Statement]] = defaultdict(list)

    def link(inner: Scope, owner: list[Statement]) -> None:
        for x in inner.statements:
            sources[x] += owner
            for result in x.results:
                sources[result].append(x)
            if x.op not in CONTROL:  # A scope that combines is kept whole.
                sources[x] += [*x.operands, *(r for own in x.scopes for r in own.results)]
            else:
                sources[x] += steering_of(x)
                for result, parameters, inflows in carried_by(x):
                    sources[result] += [*parameters, *inflows]
                    for parameter in parameters:
                        sources[parameter].append(result)
            for own in x.scopes:
                link(own, [x])

    link(scope, [])
    pending: list[Value | Statement] = list(roots)
    live = set(pending)
    while pending:
        for source in sources.get(pending.pop(), ()):
            if source not in live:
                live.add(source)
                pending.append(source)
    return _kept(scope, live)


def _kept(scope: Scope, live: Collection[Value | Statement]) -> Scope:
    statements = (_trimmed(x, live) if x.scopes else x for x in scope.statements if x in live)
    return replace(scope, statements=tuple(statements))


def _trimmed(statement: Statement, live: Collection[Value | Statement]) -> Statement:
    scopes = [_kept(scope, live) for scope in statement.scopes]
    if statement.op not in CONTROL:
        return replace(statement, scopes=tuple(scopes))
    wanted = [result in live for result in statement.results]

    def cut(values: tuple[Value, ...]) -> tuple[Value, ...]:
        """The last of them stand for the results."""
        first = len(values) - len(wanted)
        return tuple(x for n, x in enumerate(values) if n < first or wanted[n - first])

    is_loop = statement.op != "if"
    for n, scope in enumerate(scopes):
        is_test = statement.op == "while" and n == 0
        scopes[n] = Scope(
            cut(scope.parameters) if is_loop else (),
            scope.statements,
            scope.results if is_test else cut(scope.results),
        )
    operands = cut(statement.operands) if is_loop else statement.operands
    return replace(
        statement, operands=operands, results=cut(statement.results), scopes=tuple(scopes)
    )


def without_dead_code(scope: Scope) -> Scope:
    return needed_for(scope, (x for x in scope.walk() if x.op in EFFECTS))


def with_sums_joined(scope: Scope) -> Scope:
    """`total + dot(a, b)` becomes `dot(a, b, total)`, so that the sum can stay on the cube."""
    uses = scope.uses

    def joined(inner: Scope) -> Scope:
        dots = {x.results[0]: x for x in inner.statements if x.op == "dot" and len(x.operands) == 2}
        statements = []
        for x in inner.statements:
            for product, total in (x.operands[::-1], x.operands) if x.op == "add" else ():
                if product in dots and uses[product] == 1 and product.shape == total.shape:
                    dot = dots[product]
                    x = replace(
                        dot, number=x.number, operands=(*dot.operands, total), results=x.results
                    )
                    break
            statements.append(replace(x, scopes=tuple(map(joined, x.scopes))) if x.scopes else x)
        return replace(inner, statements=tuple(statements))

    return without_dead_code(joined(scope)) if any(x.op == "dot" for x in scope.walk()) else scope


def spread(code: Code, marks: Mapping[Value, Mark], through_memory: bool) -> dict[Value, set[Mark]]:
    """For each value, the marks of those that it is computed from. `through_memory` also passes
    those of an address on to what is loaded from it."""
    users: dict[Value, list[Value]] = defaultdict(list)
    for x in code.statements:
        if x.op in CONTROL:
            for result, parameters, inflows in carried_by(x):
                for source in (*inflows, *(steering_of(x) if through_memory else ())):
                    users[source] += [result, *parameters]
            for bound in x.operands[:3:2] if x.op == "for" else ():
                users[bound].append(x.scopes[0].parameters[0])
        elif through_memory or x.op not in ACCESSES:
            for operand in x.operands:
                users[operand] += x.results
    found: dict[Value, set[Mark]] = defaultdict(set)
    pending = list(marks.items())
    while pending:
        value, mark = pending.pop()
        if mark not in found[value]:
            found[value].add(mark)
            pending += [(user, mark) for user in users.get(value, ())]
    return found


def pointers_behind(code: Code) -> dict[int, set[Value]]:
    """By the number of each access, the pointer arguments that its address may come from."""
    reached = spread(code, {x: x for x in code.pointers}, through_memory=False)
    return {
        x.number: reached[x.detail.base] | reached[x.detail.scattered]
        for x in code.statements
        if x.op in ACCESSES
    }


def grid_axes_behind(code: Code) -> dict[Value, set[int]]:
    """For each value, the axes of the grid along which it may differ between programs."""
    ids = {x.results[0]: x.detail for x in code.statements if x.op == "program_id"}
    return spread(code, ids, through_memory=True)


def guards_of(code: Code) -> dict[int, tuple[Value, bool]]:
    """By the number of each load that only a `where` reads: its condition, and when it is taken.

    Kernels write `where(i == 0, 0, load(p + i - 1))`, and what strays there is never seen.
    """
    uses, guards = code.scope.uses, {}
    for scope in code.scope.with_inner():
        places = {x: n for n, s in enumerate(scope.statements) for x in s.results}
        for select in (x for x in scope.statements if x.op == "select"):
            condition, *choices = select.operands
            for choice, when in zip(choices, (True, False), strict=True):
                is_alone = uses[choice] == 1 and choice.shape == select.results[0].shape
                comes_later = places.get(choice, -1) > places.get(condition, -1)
                if is_alone and comes_later and (maker := code.makers[choice]).op == "load":
                    guards[maker.number] = condition, when
    return guards
