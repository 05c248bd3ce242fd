"""A kernel's loops in its source, and the names that shape them."""

from __future__ import annotations

import ast
from collections.abc import Collection
from types import FunctionType

from ascendsim.api.functions import definition_of
from ascendsim.api.patching import last_name, nodes_of
from ascendsim.api.scopes import (
    defaults_of,
    feeding,
    names_in,
    parameters_of,
    scope_of,
)
from ascendsim.ops.ir.sites import Line


def loop_round(line: Line, loops: Collection[str]) -> ast.Call | None:
    """The call of the innermost of those loops round the line, among such as use their index."""
    found = None
    for loop in (x for x in nodes_of(line.file) if isinstance(x, ast.For)):
        if loop.lineno <= line.number <= (loop.end_lineno or 0) and isinstance(loop.iter, ast.Call):
            is_used = any(names_in(x) & names_in(loop.target) for x in loop.body)
            if is_used and last_name(loop.iter.func) in loops:
                found = loop.iter
    return found


def shape_loops(functions: list[FunctionType], loops: Collection[str]) -> set[str]:
    """The names from which the bounds and steps of loops are computed. `loops` name such calls."""
    definitions = list(filter(None, map(definition_of, functions)))
    calls = [x for own in definitions for x in ast.walk(own) if isinstance(x, ast.Call)]
    named = [(last_name(x.func), x) for x in calls]
    found = {name for called, x in named if called in loops for name in names_in(x)}
    outer = [scope_of(x, home) for x in functions for home in ("closure", "module")]
    # The script's tensors are often named as the kernel's parameters are.
    shadowed = {name for own in definitions[:1] for name in parameters_of(own)}
    for _ in range(3):  # Through so many calls of helpers.
        for scope in (*definitions, *outer):
            found.update(feeding(scope, found if scope in definitions else found - shadowed))
        for own in definitions:
            found.update(
                x for name, y in defaults_of(own).items() if name in found for x in names_in(y)
            )
            if found & parameters_of(own):
                found.update(
                    name for called, x in named if called == own.name for name in names_in(x)
                )
    return found
