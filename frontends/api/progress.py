"""A progress bar on a terminal, for work that turns out to be long."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any

from ascendsim.simulator.progress import Progress

_PATIENCE_S = 1.0
_LOG_EVERY_S = 5.0


@contextmanager
def shown(description: str) -> Iterator[Progress]:
    """Where standard error is not a terminal, a line is written now and then."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    due, bar = monotonic() + (_PATIENCE_S if on_terminal else _LOG_EVERY_S), list[Any]()
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            nonlocal due
            if monotonic() < due or done >= total:
                return
            if not on_terminal:
                due = monotonic() + _LOG_EVERY_S
                print(f"{description}: {done / total:.0%}", file=sys.stderr, flush=True)
                return
            if not bar:
                from rich import console, progress

                drawn = progress.Progress(console=console.Console(stderr=True), transient=True)
                bar.extend((stack.enter_context(drawn), drawn.add_task(description)))
            due = monotonic() + 0.1
            bar[0].update(bar[1], completed=done, total=total)

        yield update
