"""Runs a script whose launches may compute no values: it neither checks nor saves them."""

from __future__ import annotations

import ast
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from ascendsim.profiles import current_profile

_guards_files = ContextVar("guards_files", default=False)


class SavesUncomputed(BaseException):
    """Ends a script before it writes a file. It passes the script's own `except Exception`."""


def _guard(file: Any) -> None:
    if not (_guards_files.get() and isinstance(file, str | bytes | os.PathLike)):
        return
    is_device = os.path.exists(file) and not os.path.isfile(file)
    if current_profile().uncomputed.launches and not is_device:
        raise SavesUncomputed(os.fsdecode(file))


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    """Logs are appended to, and caches and temporary files are created anew, so those pass."""
    if event == "open" and arguments[2] & os.O_TRUNC:
        _guard(arguments[0])


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _guarded_save(save: Callable[..., None]) -> Callable[..., None]:
    """torch opens its file in C++, where Python does not see it."""

    def guarded(obj: Any, f: Any, *given: Any, **named: Any) -> None:
        _guard(f)
        save(obj, f, *given, **named)

    return guarded


def _with_kernel_asserts_only(source: bytes, file: str, mode: str) -> Any:
    """Compiles a script whose assert statements hold only while a kernel is being traced."""
    tree = ast.parse(source, file)
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]:
        outside = ast.parse(
            "__import__('ascendsim.pypto').pypto.tracer.running.get() is None", mode="eval"
        ).body
        for part in ast.walk(outside):
            ast.copy_location(part, node)
        node.test = ast.copy_location(ast.BoolOp(ast.Or(), [outside, node.test]), node.test)
    return compile(tree, file, mode, dont_inherit=True)


@contextmanager
def values_ignored() -> Iterator[None]:
    from unittest.mock import patch

    _listen()
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, ("numpy", "torch"))):
            testing = import_module(f"{module.__name__}.testing")
            for name in (name for name in dir(testing) if name.startswith("assert_")):
                stack.enter_context(patch.object(testing, name, lambda *given, **named: None))
        if torch := sys.modules.get("torch"):
            stack.enter_context(patch.object(torch, "save", _guarded_save(torch.save)))
        stack.enter_context(patch.object(runpy, "compile", _with_kernel_asserts_only, create=True))
        stack.callback(_guards_files.reset, _guards_files.set(True))
        yield
