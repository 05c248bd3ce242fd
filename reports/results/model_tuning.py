"""What tuning each op of a model has found."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from ascendsim.configs.units import duration
from ascendsim.reports.results.report import Report
from ascendsim.reports.results.result import Result
from ascendsim.reports.views.html.page import Section, headline
from ascendsim.reports.views.line_tables import shares_by_device
from ascendsim.reports.views.spreadsheet import Rows, run_rows
from ascendsim.reports.views.terminal import request_text
from ascendsim.reports.views.text import Table, printable, table


class ModelTuning(Report):
    """`own` runs on the library's tiles, and `best` on the best that were found for each op."""

    kind = "tune_model"

    def __init__(self, own: Result, best: Result) -> None:
        self.own, self.best = own, best

    def _headline(self) -> str:
        own, best = duration(self.own.time_us), duration(self.best.time_us)
        return f"{best} with each op on its best tile, and {own} on the library's"

    def _table(self) -> Table:
        return shares_by_device("Op", {"Library": self.own.by_op, "Tuned": self.best.by_op}, 20)

    def __str__(self) -> str:
        lines = self._headline(), printable(request_text(self.own._run)), "", table(*self._table())
        return "\n".join(lines)

    def _sections(self) -> Iterator[Section]:
        yield headline(self._headline(), request_text(self.own._run))
        yield Section("Time by op", table=self._table())

    def _fields(self) -> dict[str, Any]:
        return {"own": self.own._brief(), "best": self.best._brief()}

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(Result._from_fields(fields["own"]), Result._from_fields(fields["best"]))

    def _rows(self) -> Rows:
        return run_rows(self.best._run)
