"""What a kernel of any language does when a script calls it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ascendsim.api.profiles import current_profile
from ascendsim.ops.ir.finding import Finding
from ascendsim.reports.results.result import RuleError
from ascendsim.reports.views.text import printable

# The steps of the NPU graph that is being captured, which run only when it is replayed.
capturing: ContextVar[list[Callable[[], object]] | None] = ContextVar("capturing", default=None)


def launch_or_capture(step: Callable[[], object]) -> None:
    if (steps := capturing.get()) is None:
        step()
    else:
        steps.append(step)


@contextmanager
def accounted_for() -> Iterator[None]:
    """The script may catch what stops a launch, so a gate is told of it first."""
    try:
        yield
    except Exception as error:
        if (gate := current_profile().gate) and not isinstance(error, RuleError):
            gate.unchecked.append(error)
        raise


def say_once(heading: str, finding: Finding, warned: set[str]) -> None:
    if finding.message not in warned:
        warned.add(finding.message)
        print(f"{heading}: {printable(finding.message)}", file=sys.stderr)
