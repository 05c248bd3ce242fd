"""What a rule is, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from ascendsim.ops.ir.finding import Basis, Finding, Level

Judged = TypeVar("Judged")

COMPILER = "PyPTO 0.2.0, observed"
OP_PAGE = "the op's page"
TILING_GUIDE = "PyPTO's tiling guide"
HARDWARE = "the hardware"

# The rules of findings that come from a whole kernel.
KERNEL_RULE = "kernel"  # PyPTO refuses it.
ONE_RELEASE = "one_release"  # Only one of 0.2.0 and 9.2 does.
WRONG_RESULT = "wrong_result"  # It compiles, but the chip would give a wrong result.
TRAP = "trap"  # It compiles, but does not mean what it seems to.
ASIDE = "aside"  # The same, but PyPTO's own kernels do it on purpose.


@dataclass(frozen=True, slots=True)
class Rule(Generic[Judged]):
    name: str
    code: str
    level: Level
    basis: Basis
    source: str
    summary: str
    broken: Callable[[Judged], str | None]  # The message, if the subject breaks the rule.


class RuleSet(Generic[Judged]):
    def __init__(self, title: str) -> None:
        self.title = title
        self.rules: list[Rule[Judged]] = []

    def rule(
        self, code: str, level: Level, basis: Basis, source: str
    ) -> Callable[[Callable[[Judged], str | None]], Rule[Judged]]:
        """Makes a rule of a function: its name is the rule's, and its docstring the summary."""

        def register(broken: Callable[[Judged], str | None]) -> Rule[Judged]:
            summary = " ".join((broken.__doc__ or "").split())
            rule = Rule(broken.__name__, code, level, basis, source, summary, broken)
            self.rules.append(rule)
            return rule

        return register

    def apply(self, subject: Judged, founding: bool = False) -> Iterator[Finding]:
        """With `founding`, what the op's own page states is an error and never a warning."""
        for rule in self.rules:
            if message := rule.broken(subject):
                level: Level = "error" if founding and rule.source == OP_PAGE else rule.level
                yield Finding(rule.code, level, rule.basis, message, rule.name)


def is_aside(finding: Finding) -> bool:
    """Whether it is a warning on a kernel of the kind that PyPTO's own working kernels draw."""
    acted_on = finding.basis == "advice" and finding.rule != ASIDE
    return finding.file is not None and finding.level == "warning" and not acted_on
