"""Edits to a user's source, as a unified diff. No file is changed."""

from __future__ import annotations

import ast
import difflib
import io
import linecache
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.configs.files import is_within_reach


class Edit(NamedTuple):
    """Places are lines from 1, and bytes from 0, as in a syntax tree."""

    start: tuple[int, int]
    stop: tuple[int, int]
    text: str


def start_of(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def stop_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def last_name(node: ast.AST) -> str:
    """`loop` for `pypto.loop`, under whatever name its module was imported."""
    return ast.unparse(node).rpartition(".")[2]


def replacing(node: ast.AST, text: str) -> Edit:
    return Edit(start_of(node), stop_of(node), text)


@lru_cache(maxsize=16)
def _tree(source: str) -> ast.Module:
    return ast.parse(source)


def nodes_of(file: str) -> Iterator[ast.AST]:
    return ast.walk(_tree("".join(linecache.getlines(file))))


def scopes_round(file: str, node: ast.AST) -> list[ast.FunctionDef | ast.Module]:
    """The innermost first."""
    scopes = (x for x in nodes_of(file) if isinstance(x, ast.FunctionDef | ast.Module))
    return [x for x in scopes if any(y is node for y in ast.walk(x))][::-1]


def between(file: str, start: tuple[int, int], stop: tuple[int, int]) -> bytes:
    """Without comments. The stretch must hold no string."""
    lines = [line.encode() for line in linecache.getlines(file)[start[0] - 1 : stop[0]]]
    lines[-1] = lines[-1][: stop[1]]
    lines[0] = lines[0][start[1] :]
    return b"".join(line.partition(b"#")[0] for line in lines)


def _stored(file: str) -> bytes:
    exists = os.path.isfile(file)  # A notebook's cell is no file.
    return Path(file).read_bytes() if exists else "".join(linecache.getlines(file)).encode()


def edited_source(file: str, changes: Iterable[Edit]) -> bytes | None:
    """The file's new bytes. None if it has changed since it was run, or they are no Python."""
    stored = _stored(file)
    try:
        encoding = tokenize.detect_encoding(io.BytesIO(stored).readline)[0]
        source = stored.decode(encoding).encode()  # A syntax tree counts in bytes of UTF-8.
        lines = source.splitlines(keepends=True)
        if source.splitlines() != "".join(linecache.getlines(file)).encode().splitlines():
            return None
        starts, newline = (
            [0, *accumulate(map(len, lines))],
            lines[0][len(lines[0].rstrip(b"\r\n")) :],
        )
        for start, stop, text in sorted(changes, reverse=True):
            first, last = (starts[line - 1] + column for line, column in (start, stop))
            source = source[:first] + text.encode().replace(b"\n", newline) + source[last:]
        ast.parse(edited := source.decode().encode(encoding))
    except (SyntaxError, UnicodeError):
        return None
    return edited


def _header_name(side: str, file: str) -> bytes:
    """As git writes it: quoted if it has special characters, and ended by a tab if a space."""
    real = Path(file).resolve()
    path = real.relative_to(Path.cwd() if is_within_reach(file) else real.anchor)
    name = os.fsencode(f"{side}/{path.as_posix()}")
    quoted = re.sub(rb'[\x00-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], name)
    return b'"%s"' % quoted if quoted != name else name + b"\t" * (b" " in name)


def diff_of(file: str, changes: Iterable[Edit]) -> Iterator[str]:
    if (edited := edited_source(file, changes)) is None:
        raise InputError(f"{file} cannot be patched: it has changed since it ran. Tune it again.")
    old, new = (io.BytesIO(source).readlines() for source in (_stored(file), edited))
    before, after = (_header_name(side, file) for side in "ab")
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, before, after):
        yield os.fsdecode(line) + "\n\\ No newline at end of file\n" * (not line.endswith(b"\n"))
