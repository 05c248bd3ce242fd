"""Collects what PyPTO would refuse. Nothing here stops a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum

from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.finding import Basis, Finding
from ascendsim.ops.ir.sites import Line, user_line
from ascendsim.ops.rules.rule import KERNEL_RULE, ONE_RELEASE


class By(Enum):
    """Which releases refuse it."""

    BOTH = ""
    OLD = "0.2.0"
    NEW = "9.2"
    LATER = "0.2.0 and 9.2"  # It is part of 0.1.


RETIRED = "retired"  # The code of what only 0.1 has.


class NotModelledError(InputError):
    """PyPTO may well take it, but it cannot be simulated."""


class UnsupportedError(InputError, AttributeError):
    """A name that this front end lacks."""


class UnmodelledNameError(UnsupportedError, NotModelledError):
    """One that PyPTO has."""


class MistakeError(InputError):
    """The kernel cannot go on. `compiles` says whether PyPTO lets it pass all the same."""

    line: Line | None = None  # If it is not the line that was running.

    def __init__(self, code: str, message: str, compiles: bool = False) -> None:
        super().__init__(message)
        self.code, self.compiles = code, compiles

    def __reduce__(self) -> tuple[object, ...]:
        return MistakeError, (self.code, self.args[0], self.compiles), vars(self)


Findings = dict[tuple[str, str], Finding]  # By place and code: one of a kind for each line.

collected: ContextVar[Findings | None] = ContextVar("findings", default=None)


def refusal(code: str, message: str, by: By, line: Line) -> Finding:
    if by is By.LATER:
        code, by = RETIRED, By.BOTH
    if by is By.BOTH:
        return line.holding(Finding(code, "error", "compiler", message, KERNEL_RULE))
    basis: Basis = "compiler" if by is By.OLD else "docs"
    said = f"Only PyPTO {by.value} refuses this. {message}"
    return line.holding(Finding(code, "warning", basis, said, ONE_RELEASE))


def in_first_release(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Those that bear on a kernel for 0.1. Its compiler is 0.2.0's, a few months earlier."""
    for x in findings:
        if x.rule == ONE_RELEASE and x.basis == "compiler":
            said = x.message.removeprefix(f"Only PyPTO {By.OLD.value} refuses this. ")
            is_same = said == x.message
            yield (
                x
                if is_same
                else replace(x, message=f"PyPTO 0.1 may refuse this, as 0.2.0 does. {said}")
            )
        elif x.rule != ONE_RELEASE and x.code != RETIRED:
            yield x


def report(finding: Finding) -> None:
    if (findings := collected.get()) is not None:
        key = f"{finding.file}:{finding.line}", f"{finding.level} {finding.basis} {finding.code}"
        findings.setdefault(key, finding)


def refuse(code: str, message: str, by: By = By.BOTH, line: Line | None = None) -> None:
    """With no `line`, it is the user's current one."""
    report(refusal(code, message, by, line or user_line()))


def constant_needed(what: str, mend: str = "") -> str:
    cause = "a DYNAMIC size, a loop's index or an element is known only at run time"
    mend = mend or "Use a constant, or make the axis STATIC."
    return f"{what} needs a constant, and {cause}. {mend}"


def finding_of(error: BaseException, line: Line) -> Finding:
    """For what ended the tracing of a kernel."""
    if isinstance(error, MistakeError):
        basis: Basis = "advice" if error.compiles else "compiler"
        return line.holding(Finding(error.code, "error", basis, error.args[0], KERNEL_RULE))
    if isinstance(error, SimError):
        return refusal("call", error.args[0], By.BOTH, line)
    if isinstance(error, TypeError) and "'_VaryingScalar'" in str(error):  # Python names its class.
        return refusal("symbolic", constant_needed("This"), By.BOTH, line)
    return refusal("call", f"This fails with {type(error).__name__}: {error}.", By.BOTH, line)
