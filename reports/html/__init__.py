"""The HTML view: one file that works offline."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, singledispatch
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, Template

from ascendsim.ops.options import tile_text
from ascendsim.ops.rules.rule import Finding
from ascendsim.reports import terminal
from ascendsim.reports.comparison import Comparison, Sweep, refusal_text
from ascendsim.reports.html import charts
from ascendsim.reports.launches import Launches
from ascendsim.reports.measured import Calibration, Replay
from ascendsim.reports.report import Report
from ascendsim.reports.result import Result, Verdict
from ascendsim.reports.text import Table, duration, paste_line, printable
from ascendsim.reports.tuning import Tuning


class Section(NamedTuple):
    title: str
    caption: str = ""
    figure: charts.Figure | None = None
    table: Table | None = None
    facts: tuple[tuple[str, str], ...] = ()
    half: bool = False  # It shares a row with its neighbour.
    leading: bool = False  # Its title is a headline.


def _headline(title: str, caption: str = "", *facts: tuple[str, str]) -> Section:
    return Section(title, caption, facts=tuple(fact for fact in facts if fact[1]), leading=True)


def _finding_facts(findings: tuple[Finding, ...]) -> list[tuple[str, str]]:
    return [
        ("Advice" if f.basis == "advice" else f.level.title(), f"{f.message} [{f.code}]")
        for f in findings
    ]


_DIAGONAL = "The solid line is a perfect prediction; the dotted ones are 50% off."


@singledispatch
def _sections(report: Report) -> Iterator[Section]:
    raise NotImplementedError(type(report))


@_sections.register
def _(report: Result) -> Iterator[Section]:
    run, line = report._explained, report._timeline()
    yield _headline(
        f"{duration(run.time_us)}, {run.verdict}",
        terminal.request_text(run),
        ("Try", terminal.next_step_text(run)),
        ("Trust", terminal.trust_text(run)),
        *terminal.run_facts(run).items(),
        *(("Note", note) for note in run.notes),
        *_finding_facts(run.findings),
    )
    yield Section("Where the time goes", figure=charts.breakdown({run.device: run}))
    if run.sources:
        yield Section("Time by source line", table=terminal.source_table(run, 60))
    if line.tracks:
        hint = "Drag to zoom in; double-click to see the whole run."
        yield Section("Timeline", f"{hint} {line.left_out}", charts.timeline(line, run.time_us))
        yield Section("On-chip buffers", figure=charts.buffers(run.memory))
        yield Section("Pipes", figure=charts.pipes(run), half=True)
        yield Section("Roofline", figure=charts.roofline({run.device: run}), half=True)


@_sections.register
def _(report: Verdict) -> Iterator[Section]:
    check = report._check
    mend = paste_line(check.suggestion) if check.suggestion else "No tile can mend this."
    yield _headline(
        terminal.check_headline(check),
        terminal.request_text(check),
        *_finding_facts(check.findings),
        *(("Note", note) for note in check.notes),
        ("Tile", mend),
    )
    if any(use.peak_bytes for use in check.memory.values()):
        caption = "As PyPTO's compiler counts them. The dashed line is the capacity."
        yield Section("On-chip buffers", caption, charts.buffers(check.memory))


@_sections.register
def _(report: Comparison) -> Iterator[Section]:
    refusals = (
        ("Refused", f"{terminal.device_text(v._check)}: {refusal_text(v)}")
        for v in report.refused.values()
    )
    yield _headline(
        report._headline(), report._call, *refusals, *(("Note", n) for n in report._notes)
    )
    if runs := {name: result._run for name, result in report.results.items()}:
        yield Section("Side by side", figure=charts.breakdown(runs), table=report._table())
        yield Section("Roofline", "Each device against its own peaks.", charts.roofline(runs))


@_sections.register
def _(report: Sweep) -> Iterator[Section]:
    series = {
        name: {
            value: c.results[name].time_us
            for value, c in report.points.items()
            if name in c.results
        }
        for name in report._devices()
    }
    yield _headline(report._headline(), "", *(("Note", remark) for remark in report._remarks()))
    yield Section("Time by device", figure=charts.lines(report.over, series), table=report._table())


@_sections.register
def _(report: Tuning) -> Iterator[Section]:
    caption = terminal.request_text(report.best._run, with_tile=False)
    yield _headline(report._headline(), caption, *report._remarks().items())
    shown = [*report.results[:8], *([report.own] if isinstance(report.own, Result) else [])]
    runs = {"yours: " * (r is report.own) + tile_text(r.tile or ()): r._run for r in shown}
    caption = "Microseconds, with the other extents as in the best tile. Grey tiles are illegal."
    yield Section("Time over tile shapes", caption, charts.heat_map(report._map))
    yield Section("The best tiles", figure=charts.breakdown(runs), table=report._table())


@_sections.register
def _(report: Launches) -> Iterator[Section]:
    yield _headline(report._headline())
    if len(report._by_device) > 1 or len(report._first) > 1:
        firsts = {name: results[0]._run for name, results in report._by_device.items() if results}
        figure = charts.breakdown(firsts) if len(firsts) > 1 else None
        yield Section(
            "Launches", "The chart is of the first launch." * bool(figure), figure, report._table()
        )
    for result in report._costliest():
        yield from _sections(result)


@_sections.register
def _(report: Replay) -> Iterator[Section]:
    yield _headline(
        report._headline(), report._replayed.file, *(("Note", n) for n in report._replayed.notes)
    )
    if points := [
        (row.family, f"{row.id} {row.call}", real, ours) for row, ours, real in report._timed
    ]:
        yield Section(
            "Predicted against measured", _DIAGONAL, charts.predicted_against_measured(points)
        )
    yield from _table_sections(report._tables())


@_sections.register
def _(report: Calibration) -> Iterator[Section]:
    calibrated = report._calibrated
    points = (
        (r.family, f"{r.device} {r.call}", r.measured_us, r.held_out_us) for r in calibrated.rows
    )
    yield _headline(
        report._headline(), calibrated.file, *(("Note", note) for note in calibrated.notes)
    )
    yield Section(
        "Predicted against measured, cross-validated",
        _DIAGONAL,
        charts.predicted_against_measured(points),
    )
    yield from _table_sections(report._tables())


def _table_sections(tables: dict[str, Table]) -> Iterator[Section]:
    return (
        Section(title, table=grid, half=len(grid[0]) == 4)
        for title, grid in tables.items()
        if grid[1]
    )


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    return environment.from_string(files(__name__).joinpath("page.html").read_text("utf-8"))


def render(report: Report) -> str:
    from plotly.offline import get_plotlyjs

    return _template().render(sections=list(_sections(report)), plotly=get_plotlyjs())
