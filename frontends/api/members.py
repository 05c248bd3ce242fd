"""Numbers that a kernel takes from a module, a class, an object or a dict, as `cfg.ROWS`."""

from __future__ import annotations

import ast
import inspect
from copy import copy
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple


class Member(NamedTuple):
    owner: str  # A global's name.
    key: str

    def __str__(self) -> str:
        return f"{self.owner}.{self.key}"


def member_at(node: ast.AST) -> Member | None:
    match node:
        case ast.Attribute(ast.Name(owner), key) | ast.Subscript(
            ast.Name(owner), ast.Constant(str(key))
        ):
            return Member(owner, key) if key.isidentifier() else None
    return None


def value_in(owner: Any, key: str) -> Any:
    """No code of the owner's is run."""
    return owner.get(key) if type(owner) is dict else inspect.getattr_static(owner, key, None)


def with_member(owner: Any, key: str, value: Any) -> Any:
    """A stand-in for the owner, which stays as it is."""
    if type(owner) is dict:
        return owner | {key: value}
    if isinstance(owner, type):
        return type(owner.__name__, (owner,), {key: value})
    other = ModuleType(owner.__name__) if isinstance(owner, ModuleType) else copy(owner)
    vars(other).update(vars(owner) | {key: value})
    return other


def entry_in(written: ast.expr, key: str) -> ast.expr | None:
    """Of a dict's display, or of the keywords of a call."""
    if isinstance(written, ast.Dict):
        pairs = zip(written.keys, written.values, strict=True)
        return next((y for x, y in pairs if getattr(x, "value", None) == key), None)
    return next((x.value for x in getattr(written, "keywords", ()) if x.arg == key), None)


def imported_from(module: ast.AST, file: str, name: str) -> tuple[str, str] | None:
    """The file beside or below this one from which it takes the name, and the name there."""
    for node in (x for x in ast.walk(module) if isinstance(x, ast.ImportFrom)):
        for alias in (x for x in node.names if (x.asname or x.name) in (name, "*")):
            folder = Path(file).parent.joinpath(*[".."] * (node.level - 1))
            stem = folder.joinpath(*(node.module or "").split("."))
            for path in (Path(f"{stem}.py"), stem / "__init__.py"):
                if path.is_file():
                    return str(path), name if alias.name == "*" else alias.name
    return None
