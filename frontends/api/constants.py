"""The constants that a kernel reads, where each is written, and what else reads it."""

from __future__ import annotations

import ast
import linecache
from abc import ABC
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ascendsim.api.functions import belongs_with, cells_of, definition_of, global_names
from ascendsim.api.members import Member, entry_in, imported_from, member_at, value_in
from ascendsim.api.patching import Edit, nodes_of, replacing, scopes_round, start_of, stop_of
from ascendsim.api.scopes import (
    Home,
    assigned_once,
    assignments_in,
    defaults_of,
    feeding,
    names_in,
    parameters_of,
    scope_of,
)
from ascendsim.ops.ir.sites import CONSTANT, Line, Site, sizes_round


class Boxed(ABC):
    """Holds a constant as its `value`, and is made from one."""

    value: Any


class Readers(NamedTuple):
    """All that a patch of a constant would reach, in the scope that assigns it."""

    kernels: set[str]
    host_lines: list[int]  # Of the code that no kernel runs.


@dataclass(frozen=True)
class Constant:
    name: str
    value: Any = field(compare=False)
    home: Home
    function: FunctionType = field(compare=False)  # One that reads it.
    statement: ast.stmt | None = None  # The one that assigns it, if just one does.
    written: ast.expr | None = None  # Its value in the source, if a patch can change that.
    origin: Line | None = None  # Where it is set, if a patch cannot change that.
    owner: str = ""  # The global of which it is a member, if it is one.
    box: Any = field(default=None, compare=False)  # The kind of Boxed in which it is held.

    @property
    def line(self) -> Line:
        code = self.function.__code__
        number = self.written.lineno if self.written else code.co_firstlineno
        return self.origin or Line(code.co_filename, number)

    @property
    def word(self) -> str:
        """As `names_in` has it."""
        return str(Member(self.owner, self.name)) if self.owner else self.name

    def follows(self, others: Iterable[Constant]) -> bool:
        """Whether it is computed from one of them."""
        scope = scope_of(self.function, self.home) if self.written else None
        sources = feeding(scope, names_in(self.written)) if self.written else []
        return any(x.word in sources for x in others)

    @cached_property
    def readers(self) -> Readers:
        is_shared = self.home in ("module", "closure")
        scope = scope_of(self.function, self.home) if is_shared else None
        return _readers(scope, self.owner or self.name) if scope else Readers(set(), [])

    def site(self, listed: tuple[Any, ...] | None = ()) -> Site:
        trials = sizes_round(self.value) if listed is None else listed
        return Site(CONSTANT, self.line, self.name, False, trials, self, listed is None, True)

    def edits(self, value: Any) -> list[Edit]:
        statement, written = self.statement, self.written
        if written is None:
            return []
        text = repr(value)
        if self.box:
            if not isinstance(written, ast.Call):
                return []
            text = f"{ast.unparse(written.func)}({text})"
        if not isinstance(statement, ast.Assign) or len(statement.targets) == 1:
            return [replacing(written, text)]
        # Of A = B = 1, the others keep their value.
        others = (x for x in statement.targets if getattr(x, "id", "") != self.name)
        before = linecache.getline(self.line.file, statement.lineno)[: statement.col_offset]
        parting = "; " if before.strip() else f"\n{before}"
        rest = " = ".join([*map(ast.unparse, others), ast.unparse(written)])
        return [
            Edit(start_of(statement), stop_of(statement), f"{self.name} = {text}{parting}{rest}")
        ]


def _unboxed(value: Any) -> Any:
    return value.value if isinstance(value, Boxed) else value


def _box_of(value: Any) -> Any:
    return type(value) if isinstance(value, Boxed) else None


def is_plain_value(value: Any) -> bool:
    if isinstance(value := _unboxed(value), tuple | list):
        return all(map(is_plain_value, value))
    return isinstance(value, int | float | str)


def _readers(scope: ast.AST, name: str) -> Readers:
    functions = {
        x.name: x for x in ast.walk(scope) if isinstance(x, ast.FunctionDef) and x is not scope
    }
    # An assignment that only computes with names passes the constant on, and does not use it.
    formulas = [
        (target, value)
        for target, _, value in assignments_in(scope)
        if all(getattr(x, "attr", "constexpr") == "constexpr" for x in ast.walk(value))
    ]
    values = {name}
    for target, value in formulas:
        values.update([target] * bool(names_in(value) & values))
    kernels, helpers, on_cores = set[str](), set[str](), set[ast.AST]()
    for own in functions.values():
        if any("jit" in ast.unparse(x) for x in own.decorator_list):
            called = [own]
            for caller in called:
                called += [
                    functions[x]
                    for x in names_in(caller) & functions.keys()
                    if functions[x] not in called
                ]
            on_cores.update(x for function in called for x in ast.walk(function))
            kernels.update([own.name] * any(names_in(x) & values for x in called))
            helpers.update(x.name for x in called[1:])
    # Triton's helpers are jit functions too, but only a kernel is given a grid.
    launched = (x.value for x in ast.walk(scope) if isinstance(x, ast.Subscript))
    kernels -= helpers - {getattr(x, "id", "") for x in launched}
    passing = on_cores | {x for _, value in formulas for x in ast.walk(value)}
    loads = (x for x in ast.walk(scope) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load))
    return Readers(
        kernels, sorted({x.lineno for x in loads if x.id in values and x not in passing})
    )


def _outer_constants(function: FunctionType) -> Iterator[Constant]:
    module, in_defaults = scope_of(function, "module"), defaults_of(definition_of(function))
    read = [
        *global_names(function),
        *(x for own in in_defaults.values() for x in sorted(names_in(own))),
    ]
    assigned = assigned_once(module)
    for name in feeding(module, read):
        if is_plain_value(value := function.__globals__.get(name)):
            origin = None if name in assigned else _import_of(function, name)
            statement, written = assigned.get(name, (None, None))
            yield Constant(
                name, _unboxed(value), "module", function, statement, written, origin,
                box=_box_of(value),
            )  # fmt: skip
    assigned = assigned_once(scope_of(function, "closure")) if function.__closure__ else {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # It is still empty.
            if is_plain_value(value := cell.cell_contents):
                statement, written = assigned.get(name, (None, None))
                yield Constant(
                    name, _unboxed(value), "closure", function, statement, written,
                    box=_box_of(value),
                )  # fmt: skip


def _line_in(file: str, name: str) -> Line | None:
    """Of another module's constant."""
    found = assigned_once(next(nodes_of(file))).get(name)
    return Line(file, found[1].lineno) if found else None


def _import_of(function: FunctionType, name: str) -> Line | None:
    file = function.__code__.co_filename
    source = imported_from(next(nodes_of(file)), file, name)
    return _line_in(*source) if source else None


def _member_written(module: ast.AST, member: Member) -> tuple[ast.expr | None, bool]:
    """Its value in this module's source, and whether nothing can be computed from it there."""
    for scope in (x for x in ast.iter_child_nodes(module) if isinstance(x, ast.ClassDef)):
        if scope.name == member.owner and (found := assigned_once(scope).get(member.key)):
            uses = (x for x in ast.walk(scope) if getattr(x, "id", "") == member.key)
            return found[1], len(list(uses)) == 1 and len(names_in(found[0]) - {"int"}) == 1
    whole = assigned_once(module).get(member.owner)
    return (
        (entry_in(whole[1], member.key), isinstance(whole[1], ast.Dict)) if whole else (None, False)
    )


def _member_constants(function: FunctionType) -> Iterator[Constant]:
    definition, code = definition_of(function), function.__code__
    members = filter(None, map(member_at, ast.walk(definition))) if definition else ()
    for member in dict.fromkeys(x for x in members if x.owner in global_names(function)):
        owner, written = function.__globals__[member.owner], None
        if type(value := _unboxed(held := value_in(owner, member.key))) is not int:
            continue
        if isinstance(owner, ModuleType):
            if not belongs_with(function, file := vars(owner).get("__file__") or "", vars(owner)):
                continue
            origin = _line_in(file, member.key)
        else:
            found, is_alone = _member_written(next(nodes_of(code.co_filename)), member)
            origin = (
                Line(code.co_filename, found.lineno)
                if found
                else _import_of(function, member.owner)
            )
            written = found if is_alone else None
        yield Constant(
            member.key,
            value,
            "module",
            function,
            None,
            written,
            origin,
            member.owner,
            _box_of(held),
        )


def _local_constants(function: FunctionType) -> Iterator[Constant]:
    parameters = signature(function).parameters
    for name, (statement, written) in assigned_once(definition_of(function)).items():
        if (
            isinstance(written, ast.Constant)
            and is_plain_value(written.value)
            and name not in parameters
        ):
            yield Constant(name, written.value, "local", function, statement, written)


def constants_of(functions: list[FunctionType], passed: Mapping[str, Any]) -> list[Constant]:
    """The first function is the kernel's, and `passed` are the arguments of its launch."""
    kernel, found = functions[0], dict[Any, Constant]()
    defaults = defaults_of(definition_of(kernel))
    for name, parameter in signature(kernel).parameters.items():
        if is_plain_value(value := passed.get(name, parameter.default)):
            written = None if name in passed else defaults.get(name)
            found[name] = Constant(name, value, "parameter", kernel, None, written)
    for function in functions:
        kinds = _outer_constants, _member_constants, _local_constants
        for x in (x for kind in kinds for x in kind(function)):
            found.setdefault(
                (x.word, x.home, x.line if x.written else x.function.__code__.co_filename), x
            )
    return list(found.values())


def feeds(constant: Constant, file: str, expression: ast.expr) -> bool:
    """Whether that expression of the file is computed from it."""
    names = list(names_in(expression))
    for scope in scopes_round(file, expression):
        if constant.word in (names := feeding(scope, names)):
            return True
        names = [x for x in names if x not in parameters_of(scope)]
    return False


def use_outside(constant: Constant, told: Collection[int] = ()) -> str:
    """A caveat on its patch, unless only the lines that were `told` use it outside kernels."""
    lines = [x for x in constant.readers.host_lines if x not in told]
    return "".join(
        f"Line {x} uses {constant.name} outside the kernel, so the patched script may run other "
        "sizes."
        for x in lines[:1]
    )


def use_elsewhere(constant: Constant, tuned: Iterable[str]) -> str:
    """Why it must stay, if a kernel reads it that is not among those that are tuned."""
    return "".join(
        f"the kernel {x} reads {constant.name} too, and a patch could break it unseen. Tune a "
        "script that launches both, or give each a constant of its own."
        for x in sorted(constant.readers.kernels - set(tuned))[:1]
    )
