"""The command that sets two saved reports side by side."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ascendsim.cli.output import Json, Output, ReportFile


def diff(
    before: Annotated[Path, typer.Argument(help="A report that was saved as JSON.")],
    after: Annotated[Path, typer.Argument(help="The one to hold against it.")],
    fail_over: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Exit with 1 past this slowdown: 5% or 0.05."),
    ] = None,
    as_json: Json = False,
    report: ReportFile = None,
) -> None:
    """Show what changed between two saved reports: by line, pipe and traffic."""
    from ascendsim.api import diffing  # It imports every kind of report.

    output = Output(as_json, report)
    output.check([before, after])
    found = diffing.diff(before, after, fail_over=fail_over)
    output.send(found)
    raise typer.Exit(int(not found.ok))
