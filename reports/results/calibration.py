"""The report of a fit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from ascendsim.reports.results.report import Report, adapter, dump
from ascendsim.reports.results.scored import (
    DIAGONAL,
    percentages,
    table_sections,
    text_of,
)
from ascendsim.reports.views.html import charts
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.spreadsheet import Rows
from ascendsim.reports.views.text import Table
from ascendsim.simulator.measured.calibration import FOLDS, Calibrated, FittedRow
from ascendsim.simulator.measured.scores import Score, scores


class Calibration(Report):
    kind = "calibrate"

    def __init__(self, calibrated: Calibrated) -> None:
        self._calibrated = calibrated

    def _scores(self, by: str, column: str, of: str = "rows") -> dict[str, Score]:
        rows: list[FittedRow] = [x for x in getattr(self._calibrated, of) if getattr(x, column)]
        return scores((getattr(r, by, "all"), getattr(r, column), r.measured_us) for r in rows)

    def _headline(self) -> str:
        before, after = (
            self._scores("all", column)["all"] for column in ("before_us", "held_out_us")
        )
        unseen = self._scores("all", "other_sources_us").get("all")
        return (
            f"Median error {before.median:.1%} before, {after.median:.1%} after "
            f"(p90 {before.p90:.0%}, {after.p90:.0%}), "
            f"by {FOLDS}-fold cross-validation on {after.rows:,} kernels"
        ) + (f"; {unseen.median:.1%} with a source left out" if unseen else "")

    def _tables(self) -> dict[str, Table]:
        tables: dict[str, Table] = {}
        for title, by, column, of in (
            ("Error by chip", "device", "held_out_us", "rows"),
            ("Error by family", "family", "held_out_us", "rows"),
            ("Error with each source left out in turn", "source", "other_sources_us", "rows"),
            ("Error of the pipes against their counters", "family", "held_out_us", "pipes"),
        ):
            before = self._scores(by, "before_us", of)
            rows: list[tuple[str, ...]] = [
                (name, f"{after.rows:,}", *percentages(before[name]), *percentages(after))
                for name, after in self._scores(by, column, of).items()
            ]
            tables[title] = (
                ("", "Rows", "Median before", "p90", "Median after", "p90"),
                rows,
                "lrrrrr",
            )
        rows = [(f.key, f.scope, f"{f.before:g}", f"{f.after:g}") for f in self._calibrated.figures]
        tables["Figures"] = ("Key", "Shared by", "Before", "After"), rows, "llrr"
        return tables

    def _notes(self) -> tuple[str, ...]:
        before, after = (self._scores("all", x)["all"].median for x in ("before_us", "held_out_us"))
        worse = (
            "On kernels that it had not seen, the fit did worse than the figures as they were. "
            "Keep those, or measure more kernels, and of more sizes."
        )
        return (worse,) * (after > before) + self._calibrated.notes

    def __str__(self) -> str:
        return text_of(self._headline(), self._tables(), self._notes())

    def _sections(self) -> Iterator[Section]:
        calibrated = self._calibrated
        points = (
            (r.family, f"{r.device} {r.call}", r.measured_us, r.held_out_us)
            for r in calibrated.rows
        )
        yield headline(
            self._headline(), calibrated.file, *(("Note", note) for note in self._notes())
        )
        yield Section(
            "Predicted against measured, cross-validated",
            DIAGONAL,
            charts.predicted_against_measured(points),
        )
        yield from table_sections(self._tables(), {})

    def _fields(self) -> dict[str, Any]:
        columns = {"before": "before_us", "after": "held_out_us"}
        return {n: dump(self._scores("all", c)["all"]) for n, c in columns.items()} | dump(
            self._calibrated
        )

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(adapter(Calibrated).validate_python(fields))

    def _rows(self) -> Rows:
        rows = map(dump, self._calibrated.rows)
        return [{k: x for k, x in row.items() if k != "conditions"} for row in rows]
