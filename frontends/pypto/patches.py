"""Choices for a kernel's sites, as a unified diff of its source. No file is changed."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Collection, Mapping
from typing import Any

from ascendsim.api.patching import (
    Edit,
    between,
    diff_of,
    edited_source,
    last_name,
    nodes_of,
    replacing,
    start_of,
    stop_of,
)
from ascendsim.ops.ir.sites import CONSTANT, CUBE_TILE, VEC_TILE, Line, Site
from ascendsim.pypto.new_setters import SETTERS, name_of_pypto, setter_text
from ascendsim.pypto.sites import MERGES, STITCHED, UNCACHED, UNROLL, merge_setting

_CALLED = SETTERS | {UNROLL: "loop"}


def _call_at(site: Site) -> ast.Call | None:
    name = _CALLED.get(site.kind, "set_pass_options")
    calls = [
        node
        for node in nodes_of(site.line.file)
        if isinstance(node, ast.Call)
        and node.lineno <= site.line.number <= (node.func.end_lineno or 0)
        and last_name(node.func) == name
    ]
    return calls[0] if len(calls) == 1 else None


def _definition_at(line: Line) -> ast.FunctionDef | None:
    for node in nodes_of(line.file):
        if isinstance(node, ast.FunctionDef) and line.number in [
            node.lineno,
            *(x.lineno for x in node.decorator_list),
        ]:
            return node
    return None


def value_text(site: Site, value: Any) -> str:
    """As the kernel would write it."""
    if site.kind == CUBE_TILE:
        return ", ".join(str(list(pair)) for pair in value)
    if site.kind == VEC_TILE:
        return ", ".join(map(str, value))
    if site.kind in MERGES:
        return str(merge_setting(site.kind, value))
    return str(list(value) if site.kind == UNROLL else value)


def _new_line(site: Site, value: Any) -> list[Edit]:
    definition, module = _definition_at(site.line), name_of_pypto(site.line.file)
    if definition is None or module is None:
        return []
    for node in (node for decorator in definition.decorator_list for node in ast.walk(decorator)):
        for key, old in (
            zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
        ):
            if isinstance(key, ast.Constant) and key.value == site.kind:
                return [replacing(old, value_text(site, value))]
    first = definition.body[ast.get_docstring(definition) is not None :][0]
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
    indent = linecache.getline(site.line.file, line)[: first.col_offset]
    if indent.strip():  # The body shares its line.
        return []
    if site.kind == UNCACHED:
        text = f"{site.argument}.set_cache_policy({module}.CachePolicy.NONE_CACHEABLE, True)"
    else:
        text = f"{module}.set_pass_options({site.kind}={value_text(site, value)})"
    return [Edit((line, 0), (line, 0), f"{indent}{text}\n")]


def _further_keyword(file: str, call: ast.Call, text: str) -> list[Edit]:
    if any(keyword.arg is None for keyword in call.keywords):
        return []
    closing, given = (
        (call.end_lineno or 0, (call.end_col_offset or 0) - 1),
        call.args + call.keywords,
    )
    last = between(file, max(map(stop_of, given)), closing) if given else b","
    return [Edit(closing, closing, ", " * (b"," not in last.rpartition(b")")[2]) + text)]


def _runtime_option(site: Site, value: Any) -> list[Edit]:
    """Those have no setter, so it goes to the decorator."""
    definition, entry = _definition_at(site.line), f'"{site.kind}": {value}'
    for jit in definition.decorator_list if definition else ():
        if last_name(getattr(jit, "func", jit)) != "jit":
            continue
        if not isinstance(jit, ast.Call):
            return [Edit(stop_of(jit), stop_of(jit), f"(runtime_options={{{entry}}})")]
        old = next((x.value for x in jit.keywords if x.arg == "runtime_options"), None)
        if old is None:
            return _further_keyword(site.line.file, jit, f"runtime_options={{{entry}}}")
        if isinstance(old, ast.Dict):
            inside = old.lineno, old.col_offset + 1
            return [Edit(inside, inside, entry + ", " * bool(old.keys))]
    return []


def _tile_edits(site: Site, call: ast.Call, tile: Any, own: Collection[Any]) -> list[Edit]:
    """An extent that stays as it was keeps its expression."""
    texts = [str(list(x) if site.kind == CUBE_TILE else x) for x in tile]
    by_name = {keyword.arg: keyword.value for keyword in call.keywords}
    given = [*call.args, *(by_name[name] for name in "mkn" if name in by_name)]
    if any(isinstance(x, ast.Starred) for x in given):
        if site.kind == CUBE_TILE and len(call.args) > 1:
            return []
        return [Edit(start_of(call.args[0]), stop_of(call.args[-1]), ", ".join(texts))]
    if len(given) < len(texts):
        return []
    stays = [all(old[axis] == x for old in own) for axis, x in enumerate(tile)]
    return [
        replacing(node, text)
        for axis, (node, text) in enumerate(zip(given, texts, strict=False))
        if not stays[axis] or all(stays)
    ]


def _edits(site: Site, value: Any, own: Collection[Any]) -> list[Edit]:
    """Empty if the site's source has a form that cannot be rewritten."""
    if site.kind == CONSTANT:
        return list(site.detail.edits(value))
    if site.is_new and site.kind in SETTERS:
        file, at = site.line.file, (site.line.number, 0)
        indent = (text := linecache.getline(file, site.line.number)).removesuffix(text.lstrip())
        return [Edit(at, at, f"{indent}{setter_text(file, site.kind, value)}\n")]
    if site.is_new:
        return (_runtime_option if site.kind == STITCHED else _new_line)(site, value)
    if (call := _call_at(site)) is None:
        return []
    if site.kind in (VEC_TILE, CUBE_TILE):
        return _tile_edits(site, call, value, own)
    for keyword in call.keywords:
        if keyword.arg == site.kind:
            return [replacing(keyword.value, value_text(site, value))]
    if site.kind != UNROLL:
        return []
    return _further_keyword(site.line.file, call, f"{UNROLL}={value_text(site, value)}")


def is_innermost_loop(site: Site) -> bool:
    call = _call_at(site)
    loop = next(
        (x for x in nodes_of(site.line.file) if isinstance(x, ast.For) and x.iter is call), None
    )
    inner = (node for statement in loop.body for node in ast.walk(statement)) if loop else ()
    return not any(isinstance(x, ast.For) and "loop" in ast.unparse(x.iter) for x in inner)


def can_rewrite(site: Site, value: Any, own: Collection[Any]) -> bool:
    found = _edits(site, value, own)
    return bool(found) and edited_source(site.line.file, found) is not None


def patch_of(changes: Mapping[Site, Any], own: Mapping[Site, set[Any]]) -> dict[str, str]:
    """The diff of each file that changes. Tiles may need their constant, so it is all or none."""
    by_file: dict[str, list[Edit]] = {}
    for site, value in changes.items():
        if not (edits := _edits(site, value, own[site])) and site.kind == CONSTANT:
            return {}
        by_file.setdefault(site.line.file, []).extend(edits)
    return {file: "".join(diff_of(file, found)) for file, found in by_file.items() if found}
