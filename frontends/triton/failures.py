"""What stops a Triton kernel."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.finding import Finding
from ascendsim.reports.results.result import RuleError


class NotModelledError(InputError, AttributeError):
    """Triton-Ascend may well have it, so there is no verdict on a kernel that uses it."""

    @staticmethod
    def of(module: str, name: str, known: Iterable[str]) -> NotModelledError:
        nearest = "".join(
            f" Did you mean {x}?" for x in get_close_matches(name, list(known), 1, 0.8)
        )
        return NotModelledError(
            f"{module}.{name} is not supported.{nearest} docs/triton.md lists what is."
        )


class SourceError(InputError):
    """Triton's own front end would refuse the kernel."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class CompilationError(RuleError):
    """A launch is refused. It has Triton's name, since scripts catch it by that."""
