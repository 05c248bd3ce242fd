"""What a module or a function assigns, and from which names, as its source shows."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, Literal

from ascendsim.api.functions import definition_of
from ascendsim.api.members import member_at
from ascendsim.api.patching import nodes_of, scopes_round

Home = Literal["module", "closure", "local", "parameter"]


def names_in(node: ast.AST) -> set[str]:
    """Members too, as `owner.key`."""
    members = map(str, filter(None, map(member_at, ast.walk(node))))
    return {*(x.id for x in ast.walk(node) if isinstance(x, ast.Name)), *members}


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """All of it but the functions and classes inside, in the order of the source."""
    for child in ast.iter_child_nodes(scope):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield child
            yield from _statements(child)


def assignments_in(scope: ast.AST) -> Iterator[tuple[str, ast.stmt, ast.expr]]:
    for node in _statements(scope):
        if isinstance(node, ast.Assign | ast.AnnAssign) and (value := node.value):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    yield target.id, node, value
                elif isinstance(target, ast.Tuple):
                    is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
                    parts = value.elts if is_paired else [value] * len(target.elts)  # type: ignore[attr-defined]
                    pairs = zip(target.elts, parts, strict=True)
                    yield from ((x.id, node, y) for x, y in pairs if isinstance(x, ast.Name))


def assigned_once(scope: ast.AST | None) -> dict[str, tuple[ast.stmt, ast.expr]]:
    """The names that have an expression of their own."""
    if scope is None:
        return {}
    stored = (x for x in _statements(scope) if isinstance(x, ast.Name))
    stores = Counter(x.id for x in stored if isinstance(x.ctx, ast.Store))
    return {
        name: (statement, value)
        for name, statement, value in assignments_in(scope)
        if stores[name] == 1 and _has_own_value(statement, value)
    }


def _has_own_value(statement: Any, value: ast.expr) -> bool:
    targets = getattr(statement, "targets", None) or [statement.target]
    if all(isinstance(x, ast.Name) for x in targets):
        return True
    return len(targets) == 1 and value is not statement.value


def scope_of(function: FunctionType, home: Home) -> ast.AST | None:
    """The module, or the function in which it was defined."""
    file = function.__code__.co_filename
    if home == "module":
        return next(nodes_of(file))
    outer = scopes_round(file, own) if (own := definition_of(function)) else []
    return next((x for x in outer if isinstance(x, ast.FunctionDef) and x is not own), None)


def defaults_of(definition: ast.FunctionDef | None) -> dict[str, ast.expr]:
    if definition is None:
        return {}
    given = definition.args
    names = [x.arg for x in (*given.posonlyargs, *given.args)]
    pairs = [*zip(names[::-1], given.defaults[::-1], strict=False)]
    pairs += [(x.arg, y) for x, y in zip(given.kwonlyargs, given.kw_defaults, strict=True) if y]
    return dict(pairs)


def parameters_of(scope: ast.AST) -> set[str]:
    given = scope.args if isinstance(scope, ast.FunctionDef) else None
    return {x.arg for x in (*given.posonlyargs, *given.args, *given.kwonlyargs)} if given else set()


def feeding(scope: ast.AST | None, names: Iterable[str]) -> list[str]:
    """The names, and all from which the scope computes them."""
    found, assignments = list(dict.fromkeys(names)), list(assignments_in(scope)) if scope else []
    for name in found:
        sources = (
            x for target, _, value in assignments if target == name for x in sorted(names_in(value))
        )
        found += [x for x in dict.fromkeys(sources) if x not in found]
    return found
