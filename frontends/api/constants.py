"""The constants that a kernel reads, which a tuner may set as a patch of their line would."""

from __future__ import annotations

import ast
import linecache
from abc import ABC
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from types import FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from ascendsim.api.functions import Rewrite, belongs_with, cells_of, definition_of, global_names
from ascendsim.api.members import Member, entry_in, imported_from, member_at, value_in, with_member
from ascendsim.api.patching import Edit, nodes_of, replacing, scopes_round, start_of, stop_of
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.sites import CONSTANT, Line, Site, sizes_round

Home = Literal["module", "closure", "local", "parameter"]
Scope = ast.Module | ast.FunctionDef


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
        scope = _scope_round(self.function, self.home) if self.written else None
        sources = _feeding(scope, names_in(self.written)) if self.written else []
        return any(x.word in sources for x in others)

    @cached_property
    def readers(self) -> Readers:
        is_shared = self.home in ("module", "closure")
        scope = _scope_round(self.function, self.home) if is_shared else None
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


def _is_plain(value: Any) -> bool:
    if isinstance(value := _unboxed(value), tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str)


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


def _assignments(scope: ast.AST) -> Iterator[tuple[str, ast.stmt, ast.expr]]:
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


def _assigned_once(scope: ast.AST | None) -> dict[str, tuple[ast.stmt, ast.expr]]:
    """The names that have an expression of their own."""
    if scope is None:
        return {}
    stored = (x for x in _statements(scope) if isinstance(x, ast.Name))
    stores = Counter(x.id for x in stored if isinstance(x.ctx, ast.Store))
    return {
        name: (statement, value)
        for name, statement, value in _assignments(scope)
        if stores[name] == 1 and _has_own_value(statement, value)
    }


def _has_own_value(statement: Any, value: ast.expr) -> bool:
    targets = getattr(statement, "targets", None) or [statement.target]
    if all(isinstance(x, ast.Name) for x in targets):
        return True
    return len(targets) == 1 and value is not statement.value


def _scope_round(function: FunctionType, home: Home) -> ast.AST | None:
    """The module, or the function in which it was defined."""
    nodes, own = list(nodes_of(function.__code__.co_filename)), definition_of(function)
    if home == "module":
        return nodes[0]
    outer = (x for x in nodes if isinstance(x, ast.FunctionDef) and x is not own)
    return next((x for x in reversed(list(outer)) if any(y is own for y in ast.walk(x))), None)


def _defaults(definition: ast.FunctionDef | None) -> dict[str, ast.expr]:
    if definition is None:
        return {}
    given = definition.args
    names = [x.arg for x in (*given.posonlyargs, *given.args)]
    pairs = [*zip(names[::-1], given.defaults[::-1], strict=False)]
    pairs += [(x.arg, y) for x, y in zip(given.kwonlyargs, given.kw_defaults, strict=True) if y]
    return dict(pairs)


def _feeding(scope: ast.AST | None, names: Iterable[str]) -> list[str]:
    """The names, and all from which the scope computes them."""
    found, assignments = list(dict.fromkeys(names)), list(_assignments(scope)) if scope else []
    for name in found:
        sources = (
            x for target, _, value in assignments if target == name for x in sorted(names_in(value))
        )
        found += [x for x in dict.fromkeys(sources) if x not in found]
    return found


def _readers(scope: ast.AST, name: str) -> Readers:
    functions = {
        x.name: x for x in ast.walk(scope) if isinstance(x, ast.FunctionDef) and x is not scope
    }
    # An assignment that only computes with names passes the constant on, and does not use it.
    formulas = [
        (target, value)
        for target, _, value in _assignments(scope)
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
    module, in_defaults = _scope_round(function, "module"), _defaults(definition_of(function))
    read = [
        *global_names(function),
        *(x for own in in_defaults.values() for x in sorted(names_in(own))),
    ]
    assigned = _assigned_once(module)
    for name in _feeding(module, read):
        if _is_plain(value := function.__globals__.get(name)):
            origin = None if name in assigned else _import_of(function, name)
            statement, written = assigned.get(name, (None, None))
            yield Constant(
                name, _unboxed(value), "module", function, statement, written, origin,
                box=_box_of(value),
            )  # fmt: skip
    assigned = _assigned_once(_scope_round(function, "closure")) if function.__closure__ else {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # It is still empty.
            if _is_plain(value := cell.cell_contents):
                statement, written = assigned.get(name, (None, None))
                yield Constant(
                    name, _unboxed(value), "closure", function, statement, written,
                    box=_box_of(value),
                )  # fmt: skip


def _line_in(file: str, name: str) -> Line | None:
    """Of another module's constant."""
    found = _assigned_once(next(nodes_of(file))).get(name)
    return Line(file, found[1].lineno) if found else None


def _import_of(function: FunctionType, name: str) -> Line | None:
    file = function.__code__.co_filename
    source = imported_from(next(nodes_of(file)), file, name)
    return _line_in(*source) if source else None


def _member_written(module: ast.AST, member: Member) -> tuple[ast.expr | None, bool]:
    """Its value in this module's source, and whether nothing can be computed from it there."""
    for scope in (x for x in ast.iter_child_nodes(module) if isinstance(x, ast.ClassDef)):
        if scope.name == member.owner and (found := _assigned_once(scope).get(member.key)):
            uses = (x for x in ast.walk(scope) if getattr(x, "id", "") == member.key)
            return found[1], len(list(uses)) == 1 and len(names_in(found[0]) - {"int"}) == 1
    whole = _assigned_once(module).get(member.owner)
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
    for name, (statement, written) in _assigned_once(definition_of(function)).items():
        if (
            isinstance(written, ast.Constant)
            and _is_plain(written.value)
            and name not in parameters
        ):
            yield Constant(name, written.value, "local", function, statement, written)


def constants_of(functions: list[FunctionType], passed: Mapping[str, Any]) -> list[Constant]:
    """The first function is the kernel's, and `passed` are the arguments of its launch."""
    kernel, found = functions[0], dict[Any, Constant]()
    defaults = _defaults(definition_of(kernel))
    for name, parameter in signature(kernel).parameters.items():
        if _is_plain(value := passed.get(name, parameter.default)):
            written = None if name in passed else defaults.get(name)
            found[name] = Constant(name, value, "parameter", kernel, None, written)
    for function in functions:
        kinds = _outer_constants, _member_constants, _local_constants
        for x in (x for kind in kinds for x in kind(function)):
            found.setdefault(
                (x.word, x.home, x.line if x.written else x.function.__code__.co_filename), x
            )
    return list(found.values())


def _parameters(scope: ast.AST) -> set[str]:
    given = scope.args if isinstance(scope, ast.FunctionDef) else None
    return {x.arg for x in (*given.posonlyargs, *given.args, *given.kwonlyargs)} if given else set()


def feeds(constant: Constant, file: str, expression: ast.expr) -> bool:
    """Whether that expression of the file is computed from it."""
    names = list(names_in(expression))
    for scope in scopes_round(file, expression):
        if constant.word in (names := _feeding(scope, names)):
            return True
        names = [x for x in names if x not in _parameters(scope)]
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


def loop_round(line: Line, loops: Collection[str]) -> ast.Call | None:
    """The call of the innermost of those loops round the line, among such as use their index."""
    found = None
    for loop in (x for x in nodes_of(line.file) if isinstance(x, ast.For)):
        if loop.lineno <= line.number <= (loop.end_lineno or 0) and isinstance(loop.iter, ast.Call):
            is_used = any(names_in(x) & names_in(loop.target) for x in loop.body)
            if is_used and ast.unparse(loop.iter.func).rpartition(".")[2] in loops:
                found = loop.iter
    return found


def shape_loops(functions: list[FunctionType], loops: Collection[str]) -> set[str]:
    """The names from which the bounds and steps of loops are computed. `loops` name such calls."""
    definitions = list(filter(None, map(definition_of, functions)))
    calls = [x for own in definitions for x in ast.walk(own) if isinstance(x, ast.Call)]
    named = [(ast.unparse(x.func).rpartition(".")[2], x) for x in calls]
    found = {name for called, x in named if called in loops for name in names_in(x)}
    outer = [_scope_round(x, home) for x in functions for home in ("closure", "module")]
    # The script's tensors are often named as the kernel's parameters are.
    shadowed = {name for own in definitions[:1] for name in _parameters(own)}
    for _ in range(3):  # Through so many calls of helpers.
        for scope in (*definitions, *outer):
            found.update(_feeding(scope, found if scope in definitions else found - shadowed))
        for own in definitions:
            found.update(
                x for name, y in _defaults(own).items() if name in found for x in names_in(y)
            )
            if found & _parameters(own):
                found.update(
                    name for called, x in named if called == own.name for name in names_in(x)
                )
    return found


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
    scope = _scope_round(function, constant.home)
    once = _assigned_once(scope)
    for name, _, written in _assignments(scope) if scope else ():
        if name != (constant.owner or constant.name) and names_in(written) & changed:
            changed.add(name)
            is_seen = name in cells if constant.home == "closure" else name in function.__globals__
            old = cells[name].cell_contents if name in cells else function.__globals__.get(name)
            if is_seen and name in once and (_is_plain(old) or name in read):
                assign(name, evaluated(written))
            elif name in read:
                raise InputError(f"{name} follows from {constant.name} in a way that is unclear.")
    for other in (x for x in functions if x.__globals__ is function.__globals__):
        for name, written in _defaults(definition_of(other)).items():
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
        statement, written = _assigned_once(definition)[constant.name]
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
