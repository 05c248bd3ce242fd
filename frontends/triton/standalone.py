"""Writes a kernel out as modules that import nothing but Triton, for the real compiler to read.

The user's own file may import torch_npu, or launch something, so the compiler is not given that.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.triton import language
from ascendsim.triton.language import math
from ascendsim.triton.language.types import constexpr, dtype, pointer_type
from ascendsim.triton.reader import AtRunTime
from ascendsim.triton.source import Source
from ascendsim.triton.tracing import Settled

_PREAMBLE = """\
import types
import triton.language as tl
import triton.language.extra.ascend.libdevice as _libdevice
from triton import jit as _jit


def _module(**members):
    made = types.ModuleType("members")
    vars(made).update(members)
    return made


def _found(name, *homes):
    return next((getattr(x, name) for x in (*homes, tl.math) if hasattr(x, name)), None)

"""


def _paths(tree: ast.AST) -> Iterator[list[str]]:
    """Each name that is read, with the attributes that follow it."""
    for node in (x for x in ast.walk(tree) if isinstance(x, ast.Name | ast.Attribute)):
        if all(map(str.isidentifier, path := ast.unparse(node).split("."))):
            yield path


class _Writer:
    def __init__(self) -> None:
        self.files, self._modules = dict[str, str](), dict[Source, str]()

    def text_of(self, value: Any, paths: list[list[str]]) -> str | None:
        """An expression for it. Of a module, only what `paths` reach is kept."""
        if isinstance(source := getattr(value, "source", None), Source):
            return f"__import__({self.module_of(source)!r}).{source.function.__name__}"
        if isinstance(value, pointer_type):
            return f"tl.pointer_type({self.text_of(value.element_ty, [])})"
        if isinstance(value, dtype):
            return f"tl.dtype({value.name!r})"
        if isinstance(value, constexpr):
            return f"tl.constexpr({self.text_of(value.value, [])})"
        if isinstance(value, float):
            return f"float({str(value)!r})"
        if isinstance(value, int | str | None):
            return repr(value)
        if isinstance(value, tuple):
            return f"({''.join(f'{self.text_of(x, [])}, ' for x in value)})"
        if value is language and not any(path[:1] == ["extra"] for path in paths):
            return "tl"
        if isinstance(value, ModuleType):
            found = self._members(paths, lambda name: getattr(value, name))
            return f"_module({', '.join(f'{name}={text}' for name, text in found.items())})"
        for known in (vars(language), math.IN_LIBDEVICE):
            for name in (name for name, x in known.items() if x is value):
                is_math = name in math.IN_TL or known is math.IN_LIBDEVICE
                return f"_found({name!r}, {'_libdevice, tl' if is_math else 'tl, _libdevice'})"
        return None

    def _members(self, paths: list[list[str]], look_up: Any) -> dict[str, str]:
        found = {}
        for name in dict.fromkeys(path[0] for path in paths if path):
            try:
                value = look_up(name)
            except (InputError, AttributeError, ValueError):  # A local, or in a branch not taken.
                continue
            if text := self.text_of(value, [path[1:] for path in paths if path[:1] == [name]]):
                found[name] = text
        return found

    def module_of(self, source: Source) -> str:
        if source not in self._modules:
            name = self._modules[source] = f"kernel_{len(self._modules)}"
            function = source.definition
            function.returns = None
            for x in (*function.args.args, *function.args.kwonlyargs):
                x.annotation = ast.Name("tl.constexpr") if x.arg in source.constexprs else None
            own = {x.arg for x in function.args.args} | {function.name}
            paths = [path for path in _paths(function) if path[0] not in own]
            lines = [
                f"{x}{': tl.constexpr' * _is_marked(source, x)} = {text}"
                for x, text in self._members(paths, source.outer).items()
            ]
            parts = [_PREAMBLE, *lines, "@_jit", ast.unparse(function), ""]
            self.files[f"{name}.py"] = "\n".join(parts)
        return self._modules[source]


def _is_marked(source: Source, name: str) -> bool:
    value = source.outer(name)
    return isinstance(value, int | float | str) and source.may_read(name, value)


def _type_text(given: dtype) -> str:
    if isinstance(given, pointer_type):
        return f"*{_type_text(given.element_ty)}"
    return given.name.replace("uint", "u").replace("int", "i")


def standalone(launch: Settled) -> dict[str, str]:
    """The text of each file. `launch.py` has `kernel`, its `signature` and its `constants`."""
    writer, given = _Writer(), launch.arguments.compiled_as
    signature = {name: _type_text(x.type) for name, x in given.items() if isinstance(x, AtRunTime)}
    constants = (f"{x!r}: {writer.text_of(given[x], [])}" for x in given if x not in signature)
    text = (
        f"{_PREAMBLE}\nkernel = {writer.text_of(launch.jit, [])}\nsignature = {signature!r}\n"
        f"constants = {{{', '.join(constants)}}}\n"
    )
    return writer.files | {"launch.py": text}
