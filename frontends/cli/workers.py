"""The option --jobs."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from ascendsim.api.workers import MAX_JOBS

Jobs = Annotated[int, Option("--jobs", "-j", min=1, max=MAX_JOBS, help="Processes to use.")]
