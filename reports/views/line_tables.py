"""The tables of a kernel's lines and critical path, and of a model's ops and layers."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ascendsim.configs.units import duration, size
from ascendsim.reports.summary.records import Run, Share, SourceTime
from ascendsim.reports.views.text import Table, cut

_OTHERS = "(others)"


def line_table(run: Run, most: int) -> Table:
    lines = run.sources[:most]
    columns = {
        "Line": [x.source for x in lines],
        "Label": [x.label for x in lines],
        # A report of the first release has only the time of all pipes together.
        "Elapsed": [duration(x.elapsed_us) * bool(x.pipe) for x in lines],
        "Pipe time": [duration(x.busy_us) * (not x.pipe) for x in lines],
        "Share": [f"{x.share:.0%}" for x in lines],
        "Pipe": [x.pipe for x in lines],
        "Tasks": [f"{x.tasks:,}" * bool(x.pipe) for x in lines],
        "GM": [size(x.gm_bytes) * bool(x.gm_bytes) for x in lines],
        "Source": [x.text[:60] for x in lines],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    sides = "".join("l" if name in ("Line", "Label", "Pipe", "Source") else "r" for name in shown)
    return tuple(shown), list(zip(*shown.values(), strict=True)), sides


def lines_by_device(runs: Mapping[str, Run], most: int) -> Table:
    """A column for each run, and the lines that take most of any."""
    by_run = [{(x.source, x.label): x for x in run.sources} for run in runs.values()]
    every = sorted((x for run in runs.values() for x in run.sources), key=lambda x: -x.share)
    texts = list({(x.source, x.label): x.text for x in every}.items())[:most]

    def cell(line: SourceTime | None) -> str:
        if line is None or not line.pipe:
            return "-"
        return f"{duration(line.elapsed_us)} {line.share:>3.0%} {line.pipe:<6}"

    rows: list[tuple[str, ...]] = [
        (
            key[0],
            *(cell(lines.get(key)) for lines in by_run),
            cut(text, 70 if len(runs) < 3 else 40),
        )
        for key, text in texts
    ]
    return ("Line", *runs, "Source"), rows, f"l{'r' * len(runs)}l"


def path_table(run: Run, most: int) -> Table:
    """The longest steps, in their order."""
    longest = sorted(run.critical_path, key=lambda x: -x.working_us - x.waiting_us)[:most]
    rows: list[tuple[str, ...]] = [
        (
            x.source,
            x.unit,
            f"{x.tasks:,}",
            duration(x.working_us),
            duration(x.waiting_us),
            x.waited_for,
        )
        for x in run.critical_path
        if x in longest
    ]
    return ("Critical path", "Core", "Tasks", "Working", "Waiting", "For"), rows, "llrrrl"


def _with_others(shares: Sequence[Share], shown: Collection[str]) -> list[Share]:
    """Those that are not shown are added up, so that the table makes the whole."""
    kept, rest = ([x for x in shares if (x.name in shown) == side] for side in (True, False))
    if not rest:
        return kept
    fields = "launches", "time_us", "share", "gm_bytes"
    sums: dict[str, Any] = {field: sum(getattr(x, field) for x in rest) for field in fields}
    return [*kept, replace(rest[0], name=_OTHERS, **sums)]


def share_tables(run: Run, most: int) -> Iterator[Table]:
    """Of a model."""
    for title, shares in (("Op", run.by_op), ("Layer", run.by_layer), ("Missing op", run.missing)):
        shown = {x.name for x in (shares if shares is run.missing else shares[:most])}
        rows: list[tuple[str, ...]] = [
            (x.name, duration(x.time_us), f"{x.share:.0%}", f"{x.launches:,}", size(x.gm_bytes))
            for x in _with_others(shares, shown)
        ]
        if rows:
            yield (title, "Time", "Share", "Launches", "GM"), rows, "lrrrr"


def shares_by_device(title: str, columns: Mapping[str, Sequence[Share]], most: int) -> Table:
    every = sorted((x for shares in columns.values() for x in shares), key=lambda x: -x.share)
    names = list(dict.fromkeys(x.name for x in every))
    cells = [
        {
            x.name: f"{duration(x.time_us)} {f'({x.share:.0%})':>5}"
            for x in _with_others(shares, names[:most])
        }
        for shares in columns.values()
    ]
    rows: list[tuple[str, ...]] = [
        (name, *(column.get(name, "-") for column in cells))
        for name in names[:most] + [_OTHERS] * (len(names) > most)
    ]
    return (title, *columns), rows, f"l{'r' * len(columns)}"
