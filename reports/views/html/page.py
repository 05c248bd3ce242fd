"""The page: one file that works offline."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

from ascendsim.ops.ir.finding import Finding
from ascendsim.reports.views.html.figures import Figure

if TYPE_CHECKING:
    from jinja2 import Template

from ascendsim.reports.views.text import Table, printable


class HeatedLine(NamedTuple):
    number: int
    heat: float  # 1 for the costliest line.
    cells: tuple[str, ...]  # Its share, time, pipe, tasks and bytes.
    text: str


class Section(NamedTuple):
    title: str
    caption: str = ""
    figure: Figure | None = None
    table: Table | None = None
    facts: tuple[tuple[str, str], ...] = ()
    half: bool = False  # It shares a row with its neighbour.
    leading: bool = False  # Its title is a headline.
    source: tuple[HeatedLine, ...] = ()
    code: str = ""
    drawing: str = ""  # SVG of our own, which is not escaped.


def headline(title: str, caption: str = "", *facts: tuple[str, str]) -> Section:
    return Section(title, caption, facts=tuple(fact for fact in facts if fact[1]), leading=True)


def finding_facts(findings: tuple[Finding, ...]) -> list[tuple[str, str]]:
    return [
        ("Advice" if f.basis == "advice" else f.level.title(), f"{f.message} [{f.code}]")
        for f in findings
    ]


def _without_empty_columns(grid: Table) -> Table:
    header, rows, align = grid
    kept = [at for at in range(len(header)) if any(row[at] for row in rows)]
    header, *rows = (tuple(row[at] for at in kept) for row in (header, *rows))
    return header, rows, "".join(align[at] for at in kept)


@cache
def _template() -> Template:
    from jinja2 import Environment

    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"printable": printable, "without_empty_columns": _without_empty_columns}
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))


def render(sections: Iterable[Section]) -> str:
    from plotly.offline import get_plotlyjs

    return _template().render(sections=list(sections), plotly=get_plotlyjs())
