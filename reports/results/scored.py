"""What the reports of a replay and of a calibration share: tables of errors."""

from __future__ import annotations

from collections.abc import Iterator

from ascendsim.reports.views.html.page import Section
from ascendsim.reports.views.text import Table, field, printable, table
from ascendsim.simulator.measured.scores import Score

DIAGONAL = "The solid line is a perfect prediction; the dotted ones are 50% off."
ERRORS_BY = {"Error by chip": ("Chip", "device"), "Error by family": ("Family", "family")}


def text_of(headline: str, tables: dict[str, Table], notes: tuple[str, ...]) -> str:
    parts = [f"{title}\n{table(*grid)}" for title, grid in tables.items() if grid[1]]
    remarks = "\n".join(field("Note", note) for note in notes)
    return "\n\n".join([printable(headline), *parts, remarks]).rstrip()


def table_sections(tables: dict[str, Table], captions: dict[str, str]) -> Iterator[Section]:
    for title, grid in tables.items():
        if grid[1]:
            yield Section(title, captions.get(title, ""), table=grid, half=title in ERRORS_BY)


def percentages(score: Score) -> tuple[str, str]:
    return f"{score.median:.1%}", f"{score.p90:.0%}"
