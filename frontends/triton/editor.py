"""A tuner's choices for a Triton launch, as a patch of the launch or of its autotune configs."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ascendsim.api.constants import Constant, feeds, use_elsewhere, use_outside
from ascendsim.api.patching import (
    Edit,
    between,
    diff_of,
    last_name,
    nodes_of,
    replacing,
    scopes_round,
    start_of,
    stop_of,
)
from ascendsim.ops.ir.sites import Line, Site, SiteValues
from ascendsim.ops.ir.subject import Editor
from ascendsim.ops.ir.trace import Kernel
from ascendsim.simulator.values.sameness import is_lowered
from ascendsim.triton.source import Source
from ascendsim.triton.tracing import grid_text

CONSTEXPR, GRID, OPTION, CONFIG = "constexpr", "grid", "option", "config"


class Passing(NamedTuple):
    """The detail of a constexpr's site."""

    position: int  # Among the kernel's parameters.
    axis: int | None  # Of a fixed grid, which has to shrink as the constexpr grows.
    was_run: bool  # If not, the launch at its line may have other sizes than those that were tuned.


class Assigned(NamedTuple):
    """The detail of the site of a constexpr that is no parameter. Launches share that site unless
    they have a grid that a patch must change with it."""

    constant: Constant
    axis: int | None  # Of such a grid.
    was_run: bool
    launch: Line | None  # With such a grid.


class _Launch(NamedTuple):
    """`kernel[grid](...)`, or a verb's call that is given `kernel[grid]` first."""

    call: ast.Call
    grid: ast.expr
    operands: list[ast.expr]


def _launches(file: str) -> Iterator[tuple[str, _Launch]]:
    for call in (x for x in nodes_of(file) if isinstance(x, ast.Call)):
        head, *operands = [call.func, *call.args][not isinstance(call.func, ast.Subscript) :] or [
            call
        ]
        if isinstance(head, ast.Subscript):
            yield last_name(head.value), _Launch(call, head.slice, operands)


def _launch_at(line: Line) -> _Launch | None:
    found = (x for _, x in _launches(line.file))
    around = [x for x in found if x.call.lineno <= line.number <= (x.call.end_lineno or 0)]
    return min(around, key=lambda x: (line.number - x.call.lineno, x.call.col_offset), default=None)


def is_a_launch(caller: Line | None) -> bool:
    return bool(caller and _launch_at(caller))


def launch_line(caller: Line | None, source: Source) -> Line:
    """Where the kernel is launched: by the caller, or else in the one such place in its file."""
    if caller and (launch := _launch_at(caller)):
        return Line(caller.file, launch.call.lineno)
    own = [x for name, x in _launches(source.line.file) if name == source.function.__name__]
    return Line(source.line.file, own[0].call.lineno) if len(own) == 1 else source.line


def passed_names(line: Line, source: Source) -> dict[str, str]:
    """The bare names that the launch passes as constexprs, each with its constexpr."""
    if (launch := _launch_at(line)) is None:
        return {}
    given = dict(zip(source.signature.parameters, launch.operands, strict=False))
    given |= {str(x.arg): x.value for x in launch.call.keywords}
    return {
        x.id: name
        for name, x in given.items()
        if isinstance(x, ast.Name) and name in source.constexprs
    }


def _text(file: str, node: ast.expr) -> str:
    """Ready to be an operand."""
    text = ast.get_source_segment("".join(linecache.getlines(file)), node) or ast.unparse(node)
    is_tight = isinstance(node, ast.Name | ast.Constant | ast.Call | ast.Attribute | ast.Subscript)
    return text if is_tight else f"({text})"


def _is_passed(constant: Constant, file: str, launch: _Launch) -> bool:
    given = *launch.operands, *(x.value for x in launch.call.keywords)
    return any(feeds(constant, file, x) for x in given)


def is_passed(constant: Constant, line: Line) -> bool:
    """Whether an argument of the launch is computed from it."""
    return bool((launch := _launch_at(line)) and _is_passed(constant, line.file, launch))


def grid_follows(constant: Constant, line: Line) -> bool:
    return bool((launch := _launch_at(line)) and feeds(constant, line.file, launch.grid))


def _grid_written(file: str, launch: _Launch) -> ast.expr:
    return _only_value(file, launch.grid, launch.call) or launch.grid


def grid_rounds_down(line: Line) -> bool:
    """Or may do so: it has no form that is known to round up."""
    launch = _launch_at(line)
    text = ast.unparse(_grid_written(line.file, launch)) if launch else ""
    return not ("cdiv(" in text or "ceil(" in text or "- 1) //" in text)


def _only_value(file: str, node: ast.expr, call: ast.Call) -> ast.expr | None:
    """What a name was assigned, if it is assigned once and used only by this launch."""
    scope = list(ast.walk(scopes_round(file, call)[0]))
    names = [x for x in scope if isinstance(x, ast.Name) and x.id == getattr(node, "id", None)]
    assigned = (x for x in scope if isinstance(x, ast.Assign) and x.targets[0] in names)
    return (
        next((x.value for x in assigned if len(x.targets) == 1), None) if len(names) == 2 else None
    )


def _argument_edits(
    launch: _Launch, changes: Mapping[Site, Any]
) -> tuple[list[Edit], dict[Site, ast.expr]]:
    """With the expression that each setting had."""
    call, edits, before, added = launch.call, [], {}, ""
    keywords = {x.arg: x.value for x in call.keywords}
    is_opaque = None in keywords or any(isinstance(x, ast.Starred) for x in launch.operands)
    for site, value in changes.items():
        at = site.detail.position if site.detail and not is_opaque else len(launch.operands)
        if node := keywords.get(site.argument) or next(iter(launch.operands[at:]), None):
            edits.append(replacing(node, repr(value)))
            before[site] = node
        elif is_opaque:
            return [], {}
        else:
            added += f", {site.argument}={value!r}"
    if added:  # After the last argument, and after any bracket that closes round it.
        line, column = stop_of(call)
        given = [*call.args, *call.keywords]
        edits.append(Edit((line, column - 1), (line, column - 1), added if given else added[2:]))
    return edits, before


def _launch_edits(line: Line, changes: dict[Site, Any], own: SiteValues) -> list[Edit]:
    if (launch := _launch_at(line)) is None:
        return []
    file, grid = line.file, next((changes.pop(x) for x in list(changes) if x.kind == GRID), None)
    passed = {x: new for x, new in changes.items() if not isinstance(x.detail, Assigned)}
    edits, before = _argument_edits(launch, passed)
    if passed and not edits:
        return []
    for site in (x for x in passed if x.detail and not x.detail.was_run):
        # A block that shrinks may no longer hold that launch's rows.
        written_as = getattr(before.get(site), "value", None)
        if {written_as} != own[site] or not (
            type(written_as) is int and changes[site] > written_as
        ):
            return []
    edits = [_after_a_comma(file, launch.call, x) for x in edits]
    written = _grid_written(file, launch)
    if grid is not None:
        return [*edits, replacing(written, _tuple_text(grid_text(grid).split("x")))]
    scaling = [x for x in changes if x.detail and x.detail.axis is not None]
    if not scaling:
        return edits
    if isinstance(written, ast.Tuple | ast.List):
        axes = [_text(file, x) for x in written.elts]
    else:
        written, rank = (
            launch.grid,
            max(
                len(grid_text(x).split("x"))
                for s in own
                if s.kind == GRID and s.line == line
                for x in own[s]
            ),
        )
        rank = max(rank, *(x.detail.axis + 1 for x in scaling))
        axes = [f"{_text(file, written)}[{axis}]" for axis in range(rank)]
    for site in scaling:
        old = _text(file, before[site]) if site in before else str(min(own[site]))
        new, count = changes[site], axes[site.detail.axis]
        if count.endswith(f", {old})") and count.partition("(")[0].endswith("cdiv"):
            axes[site.detail.axis] = f"{count.removesuffix(f'{old})')}{new})"
        else:
            axes[site.detail.axis] = f"({count} * {old} + {new - 1}) // {new}"
    return [*edits, replacing(written, _tuple_text(axes))]


def _tuple_text(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _after_a_comma(file: str, call: ast.Call, edit: Edit) -> Edit:
    """An added argument needs no comma of its own where the last one has one."""
    if edit.start != edit.stop or not (given := [*call.args, *call.keywords]):
        return edit
    has_comma = b"," in between(file, max(map(stop_of, given)), edit.start).rpartition(b")")[2]
    return edit._replace(text=edit.text.removeprefix(", ")) if has_comma else edit


def _config_edits(line: Line, changes: Mapping[Site, Any], own: SiteValues) -> list[Edit]:
    """The best settings join the configs. The others may still be best for other sizes."""
    settings = {x.argument: changes.get(x, min(own[x], key=str)) for x in own if x.line == line}
    for call in (x for x in nodes_of(line.file) if isinstance(x, ast.Call)):
        module, _, name = ast.unparse(call.func).rpartition(".")
        configs = next((x.value for x in call.keywords if x.arg == "configs"), None)
        if name == "autotune" and call.lineno >= line.number and (old := configs or call.args[0]):
            new = f"{module + '.' * bool(module)}Config({settings})"
            if isinstance(old, ast.List) and old.elts:
                return [Edit(start_of(old.elts[0]), start_of(old.elts[0]), f"{new}, ")]
            return [replacing(old, f"[{new}, *{_text(line.file, old)}]")]
    return []


def _constant_edits(assigned: Assigned, value: Any) -> list[Edit]:
    constant = assigned.constant
    may_be_too_small = not assigned.was_run and is_lowered(constant.value, value)
    # Its grid may follow it after all, in a way that the source does not show.
    is_unclear = assigned.launch and constant.readers.host_lines
    return [] if may_be_too_small or is_unclear else constant.edits(value)


def _grid_lines(constant: Constant) -> set[int]:
    """Those that use it for nothing but a grid, which is meant to follow it."""
    file = constant.line.file
    grids = (
        _grid_written(file, x) for _, x in _launches(file) if not _is_passed(constant, file, x)
    )
    return {n for x in grids for n in range(x.lineno, (x.end_lineno or 0) + 1)}


class TritonEditor(Editor):
    kinds = stated_kinds = (CONSTEXPR, GRID, OPTION, CONFIG)
    entailed_kinds = (GRID,)
    needs_proof = True

    def _use_elsewhere(self, site: Site, kernels: Collection[Kernel]) -> str:
        if not isinstance(site.detail, Assigned):
            return ""
        if len({own for x in kernels for own in x.sites if own.key == site.key}) > 1:
            return f"several grids must change with {site.argument}. Work each out from it."
        unmoved = {x.name for x in kernels if site.key not in {own.key for own in x.sites}}
        return use_elsewhere(site.detail.constant, {x.name for x in kernels} - unmoved)

    def may_change(self, site: Site, values: set[Any], kernels: Collection[Kernel]) -> bool:
        return not self._use_elsewhere(site, kernels)

    def hindrance(self, site: Site, kernels: Collection[Kernel]) -> str:
        return self._use_elsewhere(site, kernels) if site.is_asked else ""

    def caveat_on(self, changes: Mapping[Site, Any]) -> str:
        constants = (x.detail.constant for x in changes if isinstance(x.detail, Assigned))
        uses = (use_outside(x, _grid_lines(x)) for x in constants)
        return " ".join(filter(None, [super().caveat_on(changes), *uses]))

    def text(self, site: Site, value: Any) -> str:
        return grid_text(value) if site.kind == GRID else str(value)

    def patch(self, changes: Mapping[Site, Any], own: SiteValues) -> dict[str, str]:
        """Half of a change could give a wrong result, so there is all of it or none."""
        groups: dict[tuple[Line, bool], dict[Site, Any]] = {}
        by_file: dict[str, list[Edit]] = {}
        for site, value in changes.items():
            if isinstance(site.detail, Assigned):
                if not (edits := _constant_edits(site.detail, value)):
                    return {}
                by_file.setdefault(site.line.file, []).extend(edits)
            if line := site.detail.launch if isinstance(site.detail, Assigned) else site.line:
                groups.setdefault((line, site.kind == CONFIG), {})[site] = value
        for (line, in_configs), changed in groups.items():
            if not (edits := (_config_edits if in_configs else _launch_edits)(line, changed, own)):
                return {}
            by_file.setdefault(line.file, []).extend(edits)
        return {file: "".join(diff_of(file, found)) for file, found in by_file.items()}
