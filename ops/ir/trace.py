"""A call of a kernel, traced: what it does, and all that the rules need to judge it."""

from __future__ import annotations

import linecache
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import Tile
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


VEC_TILE, CUBE_TILE, UNROLL, UNCACHED = "vec_tile", "cube_tile", "unroll_list", "uncached"
MERGES = ("cube_l1_reuse_setting", "cube_nbuffer_setting", "vec_nbuffer_setting")


class Site(NamedTuple):
    """A place where a kernel sets, or could set, something that changes only its speed."""

    kind: str  # One of the above.
    line: Line
    argument: str = ""  # The tensor that is to bypass L2.
    is_new: bool = False  # Nothing is set yet. `line` is the kernel's first.

    @property
    def key(self) -> str:
        return f"{self.line.where} {self.kind} {self.argument}".rstrip()


class Choices(dict[str, Any]):
    """Values for a kernel's sites, by their keys. A merge setting's value is a count."""


# Traces one launch again. It takes choices, and whether to survey the branches not taken.
Retrace = Callable[[Choices | None, bool], "Traced"]


def merge_setting(kind: str, count: int) -> dict[int, int]:
    """With the keys that both releases know."""
    return {-2: 1, -1: count} if kind == "vec_nbuffer_setting" else {-1: count}


@dataclass(frozen=True)
class Traced:
    name: str
    call: str
    trace: Dataflow | None  # None if an op has no meaning, so that tracing could not go on.
    uses: tuple[Use, ...]
    lines: Mapping[str, Line]  # By the nodes' sources.
    findings: tuple[Finding, ...]  # Those that hold on any device.
    notes: tuple[str, ...]
    mixed_scopes: tuple[Finding, ...] = ()  # Those that hold where cores cannot share a task.
    sites: Mapping[Site, set[Any]] = field(default_factory=dict)  # With the values that each took.
    choices: Choices | None = None  # Those that were put in place of the kernel's own.
    steering: frozenset[int] = frozenset()  # The arguments whose values decided what it does.
    cautions: tuple[str, ...] = ()  # Those of the notes that bear on a verdict too.
