"""One kernel's launch on several devices, line by line."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

from ascendsim.reports.html.page import Section
from ascendsim.reports.line_tables import lines_by_device
from ascendsim.reports.result import Result
from ascendsim.reports.text import table

_LINES_SHOWN = 12


def _distinct(results: Mapping[str, Result]) -> dict[str, Result]:
    """Devices whose lines take the same times share a column."""
    names: dict[Hashable, list[str]] = {}
    for name, result in results.items():
        if result._run.sources:
            names.setdefault(result._run.sources, []).append(name)
    return {", ".join(alike): results[alike[0]] for alike in names.values()}


def side_by_side_text(results: Mapping[str, Result]) -> list[str]:
    runs = {name: result._run for name, result in _distinct(results).items()}
    return [table(*lines_by_device(runs, _LINES_SHOWN))] if runs else []


def side_by_side_sections(results: Mapping[str, Result]) -> Iterator[Section]:
    shown = _distinct(results)
    if runs := {name: result._run for name, result in shown.items()}:
        yield Section("Time by source line", table=lines_by_device(runs, 60))
    for name, result in shown.items():
        yield from result._tasks(f" on {name}", half=len(shown) > 1)
    for name, result in shown.items():
        yield from result._path(f" on {name}")
    for name, result in list(shown.items())[:1]:
        yield from result._source(f" on {name}")
