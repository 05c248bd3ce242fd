"""What a diff of two reports holds. These fields are the JSON format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ascendsim.reports.summary.records import PathUse

Clock = Literal["time_us", "step_us"]


@dataclass(frozen=True)
class TimeChange:
    """A side that lacks the thing has None."""

    name: str
    before_us: float | None
    after_us: float | None


@dataclass(frozen=True)
class LineChange(TimeChange):
    """Its name is the line's text."""

    before_source: str
    after_source: str


@dataclass(frozen=True)
class BytesChange:
    name: str
    before_bytes: int
    after_bytes: int


@dataclass(frozen=True)
class Side:
    """All the launches that one report has on one device."""

    call: str  # Of the costliest, with its device, tile and options.
    launches: int
    bound: str  # Of the costliest.
    time_us: Annotated[float, Field(gt=0)]
    paths: tuple[PathUse, ...]
    l2_hit_share: float | None


@dataclass(frozen=True)
class Pair:
    """The two reports on one device, or at one point of a sweep."""

    name: str
    clock: Clock  # Which time the next three are about.
    before_us: Annotated[float, Field(gt=0)]
    after_us: float
    slowdown: float  # As a share of before_us. A gain is negative.
    before: Side
    after: Side
    times: tuple[TimeChange, ...]
    parts: tuple[TimeChange, ...]
    pipes: tuple[TimeChange, ...]
    traffic: tuple[BytesChange, ...]
    lines: tuple[LineChange, ...]
    by_kernel: tuple[TimeChange, ...]
    by_op: tuple[TimeChange, ...]
    by_layer: tuple[TimeChange, ...]


@dataclass(frozen=True)
class Difference:
    before_file: str  # Empty for an object.
    after_file: str
    fail_over: Annotated[float, Field(ge=0)] | None
    pairs: tuple[Pair, ...]  # Empty if all are lost.
    lost: tuple[str, ...]  # Timed before, and now refused.
    notes: tuple[str, ...]

    def __post_init__(self) -> None:
        if not (self.pairs or self.lost):
            raise ValueError("it compares nothing")
