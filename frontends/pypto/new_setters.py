"""Places where a further tile setter might gain: before an op whose shape differs from the last."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Mapping
from itertools import groupby
from types import FunctionType
from typing import Any

from ascendsim.api.functions import Rewrite, definition_of
from ascendsim.api.patching import nodes_of
from ascendsim.ops.ir.sites import CUBE_TILE, NEW, VEC_TILE, Line, Site
from ascendsim.ops.ir.trace import Kernel, Use

SETTERS = {VEC_TILE: "set_vec_tile_shapes", CUBE_TILE: "set_cube_tile_shapes"}


def name_of_pypto(file: str) -> str | None:
    imports = (x for x in nodes_of(file) if isinstance(x, ast.Import | ast.ImportFrom))
    return next(
        (x.asname or x.name for node in imports for x in node.names if x.name == "pypto"), None
    )


def setter_text(file: str, kind: str, tile: Any) -> str:
    extents = (str(list(x) if kind == CUBE_TILE else x) for x in tile)
    return f"{name_of_pypto(file)}.{SETTERS[kind]}({', '.join(extents)})"


def _bodies(definition: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(definition):
        yield from (
            x for name in ("body", "orelse") if isinstance(x := getattr(node, name, 0), list)
        )


def _starts(functions: list[FunctionType]) -> dict[tuple[str, int], int]:
    """For each line of a plain statement that begins a line, the first line of that statement."""
    found: dict[tuple[str, int], int] = {}
    for function in functions:
        file, definition = function.__code__.co_filename, definition_of(function)
        for body in _bodies(definition) if definition and name_of_pypto(file) else ():
            for x in body:
                if (
                    not hasattr(x, "body")
                    and not linecache.getline(file, x.lineno)[: x.col_offset].strip()
                ):
                    lines = range(x.lineno, (x.end_lineno or x.lineno) + 1)
                    found |= {(file, number): x.lineno for number in lines}
    return found


def _largest(uses: list[Use]) -> Any:
    """The shapes for which the tile matters most."""
    if uses[0].call.op.cube_tiled:
        return [x.shape for x in uses[0].call.tensors]
    shapes = (x.shape for use in uses for x in use.call.tensors)
    return max(shapes, key=lambda shape: (len(shape), shape), default=())


def setter_sites(kernel: Kernel, functions: list[FunctionType]) -> dict[Site, set[Any]]:
    """Each with the tile that is in force there. Its `detail` has the lines that it would serve."""
    starts, found = _starts(functions), dict[Site, set[Any]]()
    under: dict[tuple[Line, bool], list[Use]] = {}
    for use in (x for x in kernel.uses if x.site and x.tile and not x.call.op.algorithm):
        under.setdefault((use.site or use.line, use.call.op.cube_tiled), []).append(use)
    taken = {(x.line.file, x.line.number, x.kind) for x in kernel.sites}
    for (_, on_cube), uses in under.items():
        kind, seen = CUBE_TILE if on_cube else VEC_TILE, set[Any]()
        runs = [
            (at, list(own))
            for at, own in groupby(uses, lambda x: (x.line.file, starts.get(x.line[:2])))
        ]
        for number, ((file, first), own) in enumerate(runs):
            differs = number and _largest(own) != _largest(runs[number - 1][1])
            is_new = first and (file, first) not in seen and (file, first, kind) not in taken
            if differs and is_new and first and len({x.tile for x in uses}) == 1:
                lines = frozenset(x.line.where for _, later in runs[number:] for x in later)
                found[Site(kind, Line(file, first), NEW, is_new=True, detail=lines)] = {own[0].tile}
            seen.add((file, first))
    return found


def insertions(
    choices: Mapping[str, Any], functions: list[FunctionType]
) -> Iterator[tuple[FunctionType, Rewrite]]:
    """The rewrites that add the setters among the choices."""
    wanted = {key: tile for key, tile in choices.items() if key.endswith(f"_tile {NEW}")}
    for function in functions if wanted else ():
        file = function.__code__.co_filename
        for number in sorted(set(_starts([function]).values())):
            for kind in SETTERS:
                if tile := wanted.pop(Site(kind, Line(file, number), NEW).key, None):
                    yield function, _inserting(setter_text(file, kind, tile), number)


def _inserting(text: str, number: int) -> Rewrite:
    def rewrite(definition: ast.FunctionDef) -> None:
        setter = ast.increment_lineno(ast.parse(text).body[0], number - 1)
        body, place = next(
            (body, n)
            for body in _bodies(definition)
            for n, x in enumerate(body)
            if x.lineno == number
        )
        body.insert(place, setter)

    return rewrite
