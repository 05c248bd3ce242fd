"""The options that say where a report goes, and sending it there."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from ascendsim.configs.errors import InputError
from ascendsim.reports.report import Report, check_format
from ascendsim.reports.text import printable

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


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


def check_targets(targets: Iterable[Path | None], inputs: Iterable[str | Path] = ()) -> None:
    """Before any work: a run must not fail at its end, nor write over what it reads."""
    taken = {os.path.realpath(path): "an input" for path in inputs if os.path.isfile(path)}
    for path in filter(None, targets):
        real = os.path.realpath(path)
        if real in taken:
            raise InputError(f"{path} is also {taken[real]}. Write to another file.")
        if os.path.isdir(real):
            raise InputError(f"cannot write {path}: it is a folder. Name a file.")
        if not os.path.isdir(folder := os.path.dirname(real)):
            raise InputError(f"cannot write {path}: its folder does not exist. Create it first.")
        if not os.access(folder, os.W_OK) or (
            os.path.exists(real) and not os.access(real, os.W_OK)
        ):
            raise InputError(f"cannot write {path}: permission denied. Choose another place.")
        taken[real] = "another output"


@dataclass(frozen=True)
class Output:
    as_json: bool
    report: Path | None = None
    trace: Path | None = None

    def check(self, inputs: Iterable[str | Path], *others: Path | None) -> None:
        if self.report is not None:
            check_format(self.report)
        check_targets((self.report, self.trace, *others), inputs)

    def send(self, report: Report) -> None:
        if self.report is not None:
            report.save(self.report)
        if self.trace is not None and hasattr(report, "save_trace"):
            for left_out in report.save_trace(self.trace):
                remark(f"{self.trace}: {left_out}")
        print(report.to_json() if self.as_json else report)
