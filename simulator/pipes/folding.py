"""Skips the iterations of loops that have reached their steady state.

The run goes on as if the loop were shorter, and the skipped time is credited to the core. Cores
contend for memory, so they skip together, each by about the same time.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import simpy

from ascendsim.ops.ir.tensors import Shape
from ascendsim.simulator.pipes.steps import Step

_STEADY_TOLERANCE = 1e-3
_PATIENCE = 24  # Iterations, after which a loop that never quite repeats goes by its mean.
_PATIENCE_WITH_FOLDED = 8  # For a loop whose time lies mostly in folded loops within it.


class Job:
    """One issued instruction."""

    __slots__ = ("after", "busy_cycles", "done_at", "issued_at", "known", "place", "step", "weight")

    def __init__(
        self, done_at: float | None, step: Step | None = None, weight: int = 0, issued_at: float = 0
    ) -> None:
        self.done_at, self.step, self.weight, self.issued_at = done_at, step, weight, issued_at
        self.after: list[Job] = []
        self.busy_cycles = 0.0  # Of its pipe up to its end, over all the cores that it stands for.
        self.known: simpy.Event | None = None  # Fires once `done_at` is known.
        self.place: tuple[Shape, tuple[int, ...], float] | None = None


class _Mark(NamedTuple):
    """A core at the end of one iteration."""

    last: list[Job]
    skipped_cycles: float
    skipped_busy: tuple[float, ...]
    issued_at: float


class _Pace(NamedTuple):
    cycles: float  # For each iteration.
    busy: list[float]
    stride: int  # The pattern repeats after this many iterations.


@dataclass(slots=True, eq=False)
class Repetition:
    """A loop that is being issued."""

    left: int
    marks: list[_Mark] = field(default_factory=list)
    pace: _Pace | None = None


class Lane:
    """What folding sees of a core."""

    def __init__(self, pipes: int, buffers: int) -> None:
        # The latest job of each pipe, and then the latest load into each buffer. One load can
        # still be drifting against another when their pipe's last job has settled.
        self.last = [Job(0.0)] * (pipes + buffers)
        self.repetitions: list[Repetition] = []
        self.skipped_cycles = 0.0
        self.skipped_busy = (0.0,) * pipes


class Folder:
    SHORTEST_LOOP = 6

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self.lanes: list[Lane] = []

    def contention_changed(self, lane: Lane, finished: bool) -> None:
        """A core has moved on to other tiles, so what was measured no longer holds."""
        if finished:
            self.lanes.remove(lane)
        for other in self.lanes:
            for repetition in other.repetitions:
                repetition.marks, repetition.pace = [], None

    def iteration_issued(self, lane: Lane, repetition: Repetition) -> None:
        if not repetition.left:
            repetition.pace = None
            return
        marks = repetition.marks
        marks.append(_Mark(list(lane.last), lane.skipped_cycles, lane.skipped_busy, self.env.now))
        del marks[: -2 * _PATIENCE]
        repetition.pace = _pace(marks) if len(marks) > 2 else None
        if repetition.pace is not None:
            self._skip()

    def _skip(self) -> None:
        steady = [[(r, r.pace) for r in lane.repetitions if r.pace] for lane in self.lanes]
        if not all(steady):
            return
        # Skip to where the first core leaves its loop.
        reach = min(
            lane.skipped_cycles + max(r.left // p.stride * p.stride * p.cycles for r, p in loops)
            for lane, loops in zip(self.lanes, steady, strict=True)
        )
        skips = []
        for lane, loops in zip(self.lanes, steady, strict=True):
            span = reach - lane.skipped_cycles
            options = [
                (r, p, min(r.left // p.stride, round(span / (p.stride * p.cycles))) * p.stride)
                for r, p in loops
            ]
            repetition, pace, count = min(options, key=lambda o: abs(o[2] * o[1].cycles - span))
            if count <= 0 or abs(count * pace.cycles - span) > 0.1 * span:
                return
            skips.append((lane, repetition, pace, count))
        for lane, repetition, pace, count in skips:
            repetition.left -= count
            repetition.marks, repetition.pace = [], None
            lane.skipped_cycles += count * pace.cycles
            pairs = zip(lane.skipped_busy, pace.busy, strict=True)
            lane.skipped_busy = tuple(before + count * busy for before, busy in pairs)
            # An inner loop's marks would take the credit for its own time.
            for inner in lane.repetitions[lane.repetitions.index(repetition) + 1 :]:
                inner.marks, inner.pace = [], None


def _pace(marks: list[_Mark]) -> _Pace | None:
    """The loop's steady pace, judged by when each pipe finished each iteration."""
    newest, before = marks[-1].last, marks[-2].last
    active = [pipe for pipe, job in enumerate(newest) if job is not before[pipe]]
    end = len(marks) - 1
    while end >= 2 and any(marks[end].last[pipe].done_at is None for pipe in active):
        end -= 1
    # A shorter loop would no longer hide what other pipes still do for the loop before it.
    others = [job.done_at for pipe, job in enumerate(newest) if pipe not in active]
    if end < 2 or None in others:
        return None
    quiet_from = max(filter(None, others), default=0)

    def periods(first: int, last: int) -> list[float]:
        early, late = marks[first], marks[last]
        skipped = late.skipped_cycles - early.skipped_cycles
        return [
            ((late.last[p].done_at or 0) - (early.last[p].done_at or 0) + skipped) / (last - first)
            for p in active
        ]

    def busy(first: int, last: int) -> list[float]:
        early, late = marks[first], marks[last]
        totals = zip(early.last, early.skipped_busy, late.last, late.skipped_busy, strict=False)
        return [(b.busy_cycles + y - a.busy_cycles - x) / (last - first) for a, x, b, y in totals]

    def pace(first: int, stride: int) -> _Pace | None:
        if marks[first].issued_at < quiet_from:
            return None
        return _Pace(max(periods(first, end)), busy(first, end), stride)

    for stride in (1, 2):
        if (first := end - 2 * stride) >= 0:
            middle = first + stride
            seen = periods(first, middle) + periods(middle, end)
            if max(seen) - min(seen) <= _STEADY_TOLERANCE * min(seen):
                pairs = zip(busy(first, middle), busy(middle, end), strict=True)
                if all(abs(a - b) <= 5 * _STEADY_TOLERANCE * b for a, b in pairs):
                    return pace(middle, stride)
    skipped, waited = (
        marks[end].skipped_cycles - marks[0].skipped_cycles,
        marks[end].issued_at - marks[0].issued_at,
    )
    if end >= _PATIENCE_WITH_FOLDED and skipped > 2 * waited:
        return pace(2, 1)
    return pace(end - end // 4 * 2 - 4, 1) if end >= _PATIENCE else None
