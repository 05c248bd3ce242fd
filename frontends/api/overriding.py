"""Sets a kernel's constants for a trial, as a patch of their lines would."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from ascendsim.api.constants import Constant, is_plain_value
from ascendsim.api.functions import Rewrite, cells_of, definition_of, global_names
from ascendsim.api.members import with_member
from ascendsim.api.scopes import (
    assigned_once,
    assignments_in,
    defaults_of,
    names_in,
    scope_of,
)
from ascendsim.configs.errors import InputError


def _follow(constant: Constant, value: Any, functions: list[FunctionType]) -> None:
    """Sets it, and computes again all that its scope computes from it."""
    function, changed = constant.function, {constant.owner or constant.name}
    cells = cells_of(function) if constant.home == "closure" else {}
    read = {name for x in functions for name in (*global_names(x), *x.__code__.co_freevars)}

    def evaluated(node: ast.expr) -> Any:
        seen = function.__globals__ | {name: x.cell_contents for name, x in cells.items()}
        return eval(compile(ast.Expression(node), function.__code__.co_filename, "eval"), seen)

    def assign(name: str, new: Any) -> None:
        if name in cells:
            cells[name].cell_contents = new
        else:
            function.__globals__[name] = new

    value = constant.box(value) if constant.box else value
    if constant.owner:
        owner = function.__globals__[constant.owner]
        stand_in = with_member(owner, constant.name, value)
        for names in (x.__globals__ for x in functions):
            names.update({name: stand_in for name, x in names.items() if x is owner})
    else:
        assign(constant.name, value)
    scope = scope_of(function, constant.home)
    once = assigned_once(scope)
    for name, _, written in assignments_in(scope) if scope else ():
        if name != (constant.owner or constant.name) and names_in(written) & changed:
            changed.add(name)
            is_seen = name in cells if constant.home == "closure" else name in function.__globals__
            old = cells[name].cell_contents if name in cells else function.__globals__.get(name)
            if is_seen and name in once and (is_plain_value(old) or name in read):
                assign(name, evaluated(written))
            elif name in read:
                raise InputError(f"{name} follows from {constant.name} in a way that is unclear.")
    for other in (x for x in functions if x.__globals__ is function.__globals__):
        for name, written in defaults_of(definition_of(other)).items():
            if names_in(written) & changed:
                _set_default(other, name, evaluated(written))


def _set_default(function: FunctionType, name: str, value: Any) -> None:
    if name in (function.__kwdefaults__ or {}):
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), name: value}
        return
    code, old = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(old) : code.co_argcount]
    function.__defaults__ = tuple(
        value if x == name else y for x, y in zip(names, old, strict=True)
    )


def _local_rewrite(constant: Constant, value: Any) -> Rewrite:
    def rewrite(definition: ast.FunctionDef) -> None:
        statement, written = assigned_once(definition)[constant.name]
        assert isinstance(written, ast.Constant)
        if isinstance(statement, ast.Assign) and len(statement.targets) > 1:
            olds = [
                ast.Constant(value if getattr(x, "id", "") == constant.name else written.value)
                for x in statement.targets
            ]
            statement.value = ast.Tuple(list(olds), ast.Load())
            statement.targets = [ast.Tuple(statement.targets, ast.Store())]
        else:
            written.value = value

    return rewrite


def set_constants(
    values: Mapping[Constant, Any], functions: list[FunctionType]
) -> dict[FunctionType, list[Rewrite]]:
    """Sets those outside the functions, for the caller to undo, and gives the rewrites for those
    inside. Parameters are left to the caller."""
    rewrites: dict[FunctionType, list[Rewrite]] = {}
    for constant, value in values.items():
        if constant.home == "local":
            rewrites.setdefault(constant.function, []).append(_local_rewrite(constant, value))
        elif constant.home != "parameter":
            try:
                _follow(constant, value, functions)
            except Exception as error:
                raise InputError(f"{constant.name} cannot be {value!r}: {error}") from error
    return rewrites
