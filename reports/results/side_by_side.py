"""One kernel or model on several devices: line by line, or by op and layer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

from ascendsim.reports.results.result import Result
from ascendsim.reports.views.html.page import Section
from ascendsim.reports.views.line_tables import lines_by_device, shares_by_device
from ascendsim.reports.views.text import Table, table

_LINES_SHOWN = 12


def _distinct(results: Mapping[str, Result]) -> dict[str, Result]:
    """Devices whose lines take the same times share a column."""
    names: dict[Hashable, list[str]] = {}
    for name, result in results.items():
        if parts := result._run.sources or result.by_op:
            names.setdefault(parts, []).append(name)
    return {", ".join(alike): results[alike[0]] for alike in names.values()}


def _tables(results: Mapping[str, Result], most: int) -> Iterator[Table]:
    runs = {name: result._run for name, result in _distinct(results).items()}
    if any(run.sources for run in runs.values()):
        yield lines_by_device(runs, most)
    for title, field in (("Op", "by_op"), ("Layer", "by_layer")):
        if any((columns := {name: getattr(run, field) for name, run in runs.items()}).values()):
            yield shares_by_device(title, columns, most)


def side_by_side_text(results: Mapping[str, Result]) -> list[str]:
    return [table(*found) for found in _tables(results, _LINES_SHOWN)]


def side_by_side_sections(results: Mapping[str, Result]) -> Iterator[Section]:
    shown = _distinct(results)
    for found in _tables(results, 60):
        title = f"Time by {found[0][0].lower().replace('line', 'source line')}"
        yield Section(title, table=found, half=len(found[0]) <= 3 and found[0][0] != "Line")
    for name, result in shown.items():
        yield from result._tasks(f" on {name}", half=len(shown) > 1)
    for name, result in shown.items():
        yield from result._path(f" on {name}")
    for name, result in list(shown.items())[:1]:
        yield from result._source(f" on {name}")
    alike: dict[Hashable, list[str]] = {}
    for name, result in results.items():
        alike.setdefault(result.traffic.paths, []).append(name)
    for names in alike.values():
        yield from results[names[0]]._memories(f" on {', '.join(names)}")
