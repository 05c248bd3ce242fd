"""What is said against a call or a kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning"]


Basis = Literal["compiler", "docs", "advice"]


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


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)
