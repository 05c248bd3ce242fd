"""A jit function's source, as a syntax tree with the lines of its file."""

from __future__ import annotations

import ast
import builtins
import inspect
import os
from collections.abc import Callable
from copy import deepcopy
from functools import cached_property
from types import ModuleType
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.sites import Line
from ascendsim.triton.language.types import constexpr


class Source:
    """Anything that has one in `.source` can be called from a kernel."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.signature = function, inspect.signature(function)
        try:
            self._lines, first = inspect.getsourcelines(function)
        except OSError:
            raise InputError(
                f"Triton reads a kernel's source, and {function.__name__} has none. Define it in "
                "a file or a notebook."
            ) from None
        self.line = Line(function.__code__.co_filename, first)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        is_indented = self._lines[0][0].isspace()
        module = ast.parse("if True:\n" * is_indented + "".join(self._lines))
        ast.increment_lineno(module, self.line.number - 1 - is_indented)
        return next(x for x in ast.walk(module) if isinstance(x, ast.FunctionDef))

    @property
    def definition(self) -> ast.FunctionDef:
        """A copy of the tree, without its decorators."""
        bare = deepcopy(self.tree)
        bare.decorator_list = []
        return bare

    def annotation(self, parameter: str) -> str:
        given = self.signature.parameters[parameter].annotation
        return "" if given is inspect.Parameter.empty else str(getattr(given, "__name__", given))

    @cached_property
    def constexprs(self) -> tuple[str, ...]:
        return tuple(x for x in self.signature.parameters if "constexpr" in self.annotation(x))

    def outer(self, name: str) -> Any:
        """A name that the function does not bind."""
        function = self.function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if name in cells:
            return cells[name].cell_contents
        if name in function.__globals__:
            return function.__globals__[name]
        if hasattr(builtins, name):
            return getattr(builtins, name)
        raise InputError(
            f"{name} is not defined here. What a loop or one arm of a branch assigns lives only "
            "there, unless it has a value before."
        )

    def may_read(self, name: str, value: Any) -> bool:
        """Triton takes a global number only if it is marked as a constexpr."""
        if isinstance(value, constexpr | ModuleType) or not isinstance(value, int | float | str):
            return True
        names = self.function.__globals__
        lazy = names.get("__annotate__")  # From Python 3.14 on.
        marks = names.get("__annotations__") or (lazy(1) if lazy else {})
        is_allowed = os.environ.get("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS") == "1"
        return is_allowed or name not in names or "constexpr" in str(marks.get(name))
