"""The options that say where a report goes, and sending it there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ascendsim.cli.targets import check_targets, watch_inputs
from ascendsim.reports.results.report import Report, check_format
from ascendsim.reports.views.text import remark

_PANEL = "Output"
Json = Annotated[bool, Option("--json", help="Print only JSON.", rich_help_panel=_PANEL)]
ReportFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also write .json, .csv or .html.", rich_help_panel=_PANEL),
]
TraceFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.", rich_help_panel=_PANEL),
]


@dataclass(frozen=True)
class Output:
    as_json: bool
    report: Path | None = None
    trace: Path | None = None

    def check(self, inputs: Iterable[str | Path], *others: Path | None) -> None:
        """Before any work, so that a run does not fail at its end."""
        if self.report is not None:
            check_format(self.report)
        if any(targets := (self.report, self.trace, *others)):
            watch_inputs()
            check_targets(targets, inputs)

    def check_again(self, *others: Path | None) -> None:
        """Before the first write, when all that is read and written is known."""
        check_targets((self.report, self.trace, *others))

    def send(self, report: Report) -> None:
        self.check_again()
        if self.report is not None:
            report.save(self.report)
        if self.trace is not None and hasattr(report, "save_trace"):
            for left_out in report.save_trace(self.trace):
                remark(f"{self.trace}: {left_out}")
        print(report.to_json() if self.as_json else report)
