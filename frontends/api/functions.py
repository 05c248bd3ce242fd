"""A kernel's Python functions: their syntax, and running them as if their source were edited."""

from __future__ import annotations

import ast
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ascendsim.api.patching import nodes_of

Rewrite = Callable[[ast.FunctionDef], None]  # Changes a definition in place, and keeps its lines.

_MOST_FUNCTIONS = 200


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def global_names(function: FunctionType) -> list[str]:
    """Those that its code mentions."""
    names = dict.fromkeys(name for code in codes_in(function.__code__) for name in code.co_names)
    return [name for name in names if name in function.__globals__]


def belongs_with(function: FunctionType, file: str, names: Mapping[str, Any]) -> bool:
    """Whether the module of that file and those names is the user's, in or below its folder."""
    folder = os.path.dirname(function.__code__.co_filename)
    is_near = file.startswith(folder) and "site-packages" not in file.removeprefix(folder)
    return is_near and not names.get("__name__", "").startswith("ascendsim.")


def _plain(given: Any) -> FunctionType | None:
    function = inspect.unwrap(given) if inspect.isfunction(given) else None
    return function if isinstance(function, FunctionType) else None


def reachable(
    kernel: Callable[..., Any], function_of: Callable[[Any], FunctionType | None] = _plain
) -> list[FunctionType]:
    """The kernel's function, and those in or below its folder that it names, at any depth."""
    first = inspect.unwrap(getattr(kernel, "__func__", kernel))
    found = [first]
    for function in found:
        named = [function.__globals__[name] for name in global_names(function)]
        for cell in cells_of(function).values():
            with suppress(ValueError):  # It is still empty.
                named.append(cell.cell_contents)
        words = {name for code in codes_in(function.__code__) for name in code.co_names}
        named += [
            vars(x).get(word) for x in named if isinstance(x, ModuleType) for word in sorted(words)
        ]
        for other in filter(None, map(function_of, named)):
            is_new = other not in found and len(found) < _MOST_FUNCTIONS
            is_own = belongs_with(first, other.__code__.co_filename, other.__globals__)
            found += [other] * (is_own and is_new)
    return found


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    for node in nodes_of(code.co_filename):
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            if (node.name, first) == (code.co_name, code.co_firstlineno):
                return node
    return None


def _rewritten(function: FunctionType, rewrites: list[Rewrite]) -> CodeType:
    old, definition = function.__code__, deepcopy(definition_of(function))
    assert definition is not None
    for rewrite in rewrites:
        rewrite(definition)
    # Inside a function that has them, its free variables are free again.
    module = ast.parse(f"def outer({', '.join(old.co_freevars)}): pass")
    module.body[0].body = [definition]  # type: ignore[attr-defined]
    compiled = compile(
        ast.fix_missing_locations(module), old.co_filename, "exec", dont_inherit=True
    )
    return next(x for x in list(codes_in(compiled))[2:] if x.co_name == old.co_name)


@contextmanager
def rewriting(rewrites: Mapping[FunctionType, list[Rewrite]]) -> Iterator[None]:
    before = {function: function.__code__ for function in rewrites}
    try:
        for function, own in rewrites.items():
            function.__code__ = _rewritten(function, own)
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


class Variables:
    """What some functions see outside themselves, as it was when this was made.

    Tensors that they do not name are left out, so that a report keeps none of those alive.
    """

    def __init__(self, functions: list[FunctionType]) -> None:
        named = {name for function in functions for name in global_names(function)}
        modules = {id(x.__globals__): x.__globals__ for x in functions}.values()
        self._globals = [
            (
                own,
                {key: x for key, x in own.items() if key in named or not hasattr(type(x), "shape")},
            )
            for own in modules
        ]
        self._cells = []
        for cell in (cell for function in functions for cell in cells_of(function).values()):
            with suppress(ValueError):
                self._cells.append((cell, cell.cell_contents))
        self._defaults = [(x, x.__defaults__, x.__kwdefaults__) for x in functions]
        self._functions = functions

    def _put_back(self) -> None:
        for own, saved in self._globals:
            own.update(saved)
        for cell, contents in self._cells:
            cell.cell_contents = contents
        for function, defaults, keyword_defaults in self._defaults:
            function.__defaults__, function.__kwdefaults__ = defaults, keyword_defaults

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Afterwards all is as before, also what was changed inside."""
        now = Variables(self._functions)
        now._globals = [(own, dict(own)) for own, _ in self._globals]
        try:
            self._put_back()
            yield
        finally:
            now._put_back()
