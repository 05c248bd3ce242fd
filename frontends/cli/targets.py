"""Holds the files that a command will write against all that it has read."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ascendsim.configs.errors import InputError
from ascendsim.configs.files import check_replaceable

_opened: set[str] = set()


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        name = os.fsdecode(arguments[0])
        folder, file = os.path.split(name)
        if os.path.basename(folder) == "__pycache__":  # Python opens this in its source's place.
            name = os.path.join(os.path.dirname(folder), file.partition(".")[0] + ".py")
        with suppress(OSError):  # Whatever a hook raises, `open` raises.
            _opened.add(os.path.abspath(name))


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def watch_inputs() -> None:
    """From now on each file that is opened counts as an input, be it a device that another
    extends, or a module or table of the user's script."""
    _opened.clear()
    _listen()


def check_targets(targets: Iterable[Path | None], inputs: Iterable[str | Path] = ()) -> None:
    """`inputs` are those that may not have been opened yet."""
    read = [path for path in (*inputs, *_opened) if os.path.isfile(path)]
    written: set[str] = set()
    for path in filter(None, targets):
        check_replaceable(path)
        real, exists = os.path.realpath(path), os.path.exists(path)
        if exists and any(os.path.samefile(path, other) for other in read):
            raise InputError(f"{path} is also an input. Write to another file.")
        if real in written:
            raise InputError(f"{path} is also another output. Write to another file.")
        if not os.path.isdir(folder := os.path.dirname(real)):
            raise InputError(f"cannot write {path}: its folder does not exist. Create it first.")
        if not os.access(folder, os.W_OK) or (exists and not os.access(real, os.W_OK)):
            raise InputError(f"cannot write {path}: permission denied. Choose another place.")
        written.add(real)
