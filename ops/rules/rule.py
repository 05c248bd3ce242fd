"""What a rule is, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Level = Literal["error", "warning"]
Basis = Literal["compiler", "docs", "advice"]
Subject = TypeVar("Subject")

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
class Finding:
    """`basis` is compiler (what PyPTO 0.2.0 does), docs, or advice (legal, but slow or risky)."""

    code: str
    level: Level
    basis: Basis
    message: str
    rule: str = ""
    file: str | None = None  # In a kernel: where the user wrote it.
    line: int | None = None


@dataclass(frozen=True, slots=True)
class Rule(Generic[Subject]):
    name: str
    code: str
    level: Level
    basis: Basis
    source: str
    summary: str
    broken: Callable[[Subject], str | None]  # The message, if the subject breaks the rule.
    despite_force: bool  # It holds under `force` too.


class RuleSet(Generic[Subject]):
    def __init__(self, title: str) -> None:
        self.title = title
        self.rules: list[Rule[Subject]] = []

    def rule(
        self, code: str, level: Level, basis: Basis, source: str, *, despite_force: bool = False
    ) -> Callable[[Callable[[Subject], str | None]], Rule[Subject]]:
        """Makes a rule of a function: its name is the rule's, and its docstring the summary."""

        def register(broken: Callable[[Subject], str | None]) -> Rule[Subject]:
            summary = " ".join((broken.__doc__ or "").split())
            rule = Rule(broken.__name__, code, level, basis, source, summary, broken, despite_force)
            self.rules.append(rule)
            return rule

        return register

    def apply(self, subject: Subject, force: bool, founding: bool = False) -> Iterator[Finding]:
        """With `founding`, what the op's own page states is an error and never a warning."""
        for rule in self.rules:
            if (rule.despite_force or not force) and (message := rule.broken(subject)):
                level: Level = "error" if founding and rule.source == OP_PAGE else rule.level
                yield Finding(rule.code, level, rule.basis, message, rule.name)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def is_aside(finding: Finding) -> bool:
    """Whether it is a warning on a kernel of the kind that PyPTO's own working kernels draw."""
    acted_on = finding.basis == "advice" and finding.rule != ASIDE
    return finding.file is not None and finding.level == "warning" and not acted_on
