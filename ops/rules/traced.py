"""A call of a kernel, traced: what it does, and all that the rules need to judge it."""

from __future__ import annotations

import linecache
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.rules.rule import Finding


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    number: int
    label: str = ""

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def holding(self, finding: Finding) -> Finding:
        message = f"{self.where}: {finding.message}"
        return replace(finding, message=message, file=self.file, line=self.number)


class Use(NamedTuple):
    """An op as the compiler sees it: on its nominal shapes."""

    call: Call
    tile: Tile | None
    line: Line
    typed: bool  # Its scalars were given as Elements.
    site: Line | None = None  # Where its tile was set.


@dataclass(frozen=True)
class Traced:
    name: str
    call: str
    trace: Trace | None  # None if an op has no meaning, so that tracing could not go on.
    uses: tuple[Use, ...]
    lines: Mapping[str, Line]  # By the nodes' sources.
    findings: tuple[Finding, ...]  # Those that hold on any device.
    notes: tuple[str, ...]
    mixed_scopes: tuple[Finding, ...] = ()  # Those that hold where cores cannot share a task.
