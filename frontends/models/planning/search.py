"""One product's search. It always looks closer at what promises most.

A layout's time and memory are first read off a line through a few batches. The most promising
batch is then estimated, and if it still promises most, simulated.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from math import floor, inf
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.models.asked import MAX_TOKENS
from ascendsim.models.planning.points import Point, Points
from ascendsim.models.served.writer import MOST_CAPTURED_ROWS, graph_rows
from ascendsim.models.subject import ModelStep
from ascendsim.reports.summary.model import Layout
from ascendsim.reports.summary.plan import Goal

MOST_SIMULATED = 12
_RUNNERS_UP = 2
_WORTH_A_LOOK = 1.005  # What an estimate must gain over the best that was simulated.
_PROMPT_DOUBT = 1.1  # An estimated prefill may miss its target by this, and still be simulated.


class Sample(NamedTuple):
    size: int  # Sequences in a micro-batch, unless the batch is given.
    step_us: float
    memory_bytes: float


def _crossing(line: Sequence[Sample], of: Callable[[Sample], float], limit: float) -> float:
    """The size at which it reaches the limit."""
    past = next((n for n, x in enumerate(line) if of(x) > limit), len(line) - 1)
    if of(line[0]) > limit or len(line) == 1:
        return 0 if of(line[0]) > limit else inf
    # Beyond its end, the line goes on as from its start, since neighbours differ mostly by noise.
    low, high = line[past - 1 if of(line[past]) > limit else 0], line[past]
    slope = (of(high) - of(low)) / (high.size - low.size)
    return low.size + (limit - of(low)) / slope if slope > 0 else inf


def _time_us(line: Sequence[Sample], size: int) -> float:
    place = bisect_left(line, (size,))
    low, high = (line[place - 1], line[place]) if 0 < place < len(line) else (line[0], line[-1])
    return low.step_us + (high.step_us - low.step_us) * (size - low.size) / max(
        1, high.size - low.size
    )


class Search:
    def __init__(
        self, subject: ModelStep, device: Device, layouts: list[Layout], goal: Goal
    ) -> None:
        self.points, self._subject, self._layouts, self._goal = (
            Points(subject, device),
            subject,
            layouts,
            goal,
        )
        self._room_bytes = device.memory.hbm_bytes
        self._sizes = defaultdict[Layout, list[int]](list)  # Those that were looked at.
        self._yield = subject.tokens + subject.asked.accepted_drafts  # Tokens of each sequence.
        is_decode = subject.kind == "decode"
        limit_ms = goal.tpot_ms and goal.tpot_ms * self._yield if is_decode else goal.ttft_ms
        self._limit_us = 1e3 * (limit_ms or inf)
        self._prompt_limit_us = 1e3 * ((is_decode and goal.ttft_ms) or inf)

    def _point(self, layout: Layout, size: int) -> Point:
        return Point(layout, self._goal.batch or size * layout.dp * layout.pp)

    def rate(self, point: Point, step_us: float | None = None) -> float:
        """Tokens a second and die."""
        step_us = step_us or self.points.step_us(point)
        return point.batch * self._yield / step_us * 1e6 / point.layout.dies

    def prompt(self, layout: Layout) -> Point | None:
        return Point(layout, 1, is_prompt=True) if self._prompt_limit_us < inf else None

    def _lateness(self, point: Point) -> float:
        """Its worse latency, against the target."""
        lateness = self.points.step_us(point) / self._limit_us
        return max(lateness, self._prompt_lateness(point.layout))

    def _prompt_lateness(self, layout: Layout) -> float:
        if not (prompt := self.prompt(layout)):
            return 0
        doubt = 1 if prompt in self.points.runs else _PROMPT_DOUBT
        return self.points.step_us(prompt) / self._prompt_limit_us / doubt

    def meets(self, point: Point) -> bool:
        return self.points.fits(point) and self._lateness(point) <= 1

    def _line(self, layout: Layout) -> list[Sample]:
        """Until it is looked at, stages are taken to share the weights and to cost no time."""
        stages = 1 if layout in self._sizes or self._goal.batch else layout.pp
        seen = layout if stages == 1 else replace(layout, pp=1)
        if not self._sizes[seen]:
            self._sizes[seen].append(1)

        def sample(size: int) -> Sample:
            memory = self.points.memory(point := self._point(seen, size))
            needed_bytes = memory.total_bytes - memory.weight_bytes * (1 - 1 / stages)
            return Sample(size, self.points.step_us(point), needed_bytes)

        return list(map(sample, self._sizes[seen]))

    def _guess(self, layout: Layout) -> tuple[float, int]:
        """Its best rate, and the size for that."""
        line = self._line(layout)
        most = (
            1
            if self._goal.batch
            else MAX_TOKENS // self._point(layout, self._subject.context).batch
        )
        by_memory = _crossing(line, lambda x: x.memory_bytes, self._room_bytes)
        by_latency = _crossing(line, lambda x: x.step_us, self._limit_us)
        if len(line) == 1 and min(by_memory, by_latency, most) > 1:  # A line needs a second sample.
            seen = layout if layout in self._sizes else replace(layout, pp=1)
            each_bytes = (
                self.points.memory(self._point(seen, 1)).kv_cache_bytes or self._room_bytes / 64
            )
            insort(
                self._sizes[seen], max(2, min(most, 256, int(self._room_bytes / 2 / each_bytes)))
            )
            return self._guess(layout)
        if not (size := floor(min(by_memory, by_latency, most))):
            return 0, 0
        sizes = {size, *(x.size for x in line if x.size < size)}
        return max((self.rate(self._point(layout, n), _time_us(line, n)), n) for n in sizes)

    def _rounder(self, size: int) -> Iterator[int]:
        """Smaller sizes that waste no rows of a graph, or that still have one."""
        each = self._subject.tokens + self._subject.asked.draft
        if self._subject.is_served and self._subject.asked.is_captured and not self._goal.batch:
            rows = min(size * each, MOST_CAPTURED_ROWS)
            yield max(1, next(n for n in range(rows, 0, -1) if graph_rows(n) == n) // each)

    def _promising(self, layouts: Collection[Layout]) -> Point | None:
        guesses = {layout: self._guess(layout) for layout in layouts}
        while guesses:
            layout = max(guesses, key=lambda x: (guesses[x][0], -x.dies))
            size, seen = guesses[layout][1], self._sizes.get(layout, [])
            if size and not (new := {1, size, *self._rounder(size)} - set(seen)):
                if self._prompt_lateness(layout) <= 1:
                    return self._point(layout, size)
            elif size:
                self._sizes[layout] = sorted({*seen, *new})
                guesses[layout] = self._guess(layout)
                continue
            del guesses[layout]
        return None

    def _quickest(self) -> Point | None:
        """The one that misses the target least, with a single sequence."""
        holding = (Point(x, self._goal.batch or 1) for x in self._layouts if self._guess_holds(x))
        return min(
            filter(self.points.fits, holding),
            key=lambda x: (self._lateness(x), x.layout.dies),
            default=None,
        )

    def _guess_holds(self, layout: Layout) -> bool:
        """Stages add latency, so more of them are tried only where fewer do not hold the model."""
        fewer = (
            x
            for x in self._layouts
            if x.pp <= layout.pp // 2 and replace(x, pp=layout.pp) == layout
        )
        holds = self._line(layout)[0].memory_bytes <= self._room_bytes
        return holds and (
            bool(self.prompt(layout))
            or not any(self.points.fits(Point(x, self._goal.batch or 1)) for x in fewer)
        )

    def _simulate(self, point: Point) -> None:
        if prompt := self.prompt(point.layout):
            self.points.simulate(prompt)
        self.points.simulate(point)

    def found(self) -> list[Point]:
        """The best of each layout that was simulated and meets the target, the best first."""
        met = filter(self.meets, [x for x in self.points.runs if not x.is_prompt])
        best = {x.layout: x for x in sorted(met, key=self.rate)}
        return sorted(best.values(), key=lambda x: (-round(self.rate(x), 6), x.layout.dies))

    def nearest(self) -> Point | None:
        tried = filter(self.points.fits, [x for x in self.points.runs if not x.is_prompt])
        return min(tried, key=self._lateness, default=None)

    def run(self, progress: Callable[[int], None]) -> None:
        for done in range(MOST_SIMULATED):
            progress(done)
            found = self.found()
            point = self._promising(self._layouts) or (None if found else self._quickest())
            if point is None or (point in self.points.runs and not self._is_open(point)):
                break
            if not found or self.rate(point) > _WORTH_A_LOOK * self.rate(found[0]):
                self._simulate(point)
            elif len(found) > _RUNNERS_UP or not self._add_runner_up(found):
                return
        while (
            0 < len(found := self.found()) <= _RUNNERS_UP
            and len(self.points.runs) < 2 * MOST_SIMULATED
        ):
            if not self._add_runner_up(found):
                return

    def _is_open(self, point: Point) -> bool:
        prompt = self.prompt(point.layout)
        return prompt is not None and prompt not in self.points.runs

    def _add_runner_up(self, found: list[Point]) -> bool:
        taken = {x.layout for x in found}
        point = self._promising([x for x in self._layouts if x not in taken])
        if is_new := point is not None and (point not in self.points.runs or self._is_open(point)):
            assert point is not None
            self._simulate(point)
        return is_new

    def limit(self, point: Point) -> str:
        """What keeps its batch from growing."""
        if self._goal.batch:
            return "batch"
        size = point.batch // point.layout.dp // point.layout.pp
        for more in (1, 1 + size // 32, 1 + size // 8):
            if not self.points.fits(larger := self._point(point.layout, size + more)):
                return "memory"
            if self.points.step_us(larger) > self._limit_us:
                return "latency"
        return "no gain"

    def frontier(self) -> list[Point]:
        """Of all that fits, those than which nothing is both quicker and more productive."""
        for point in self.found():
            halves = (
                n
                for k in range(1, 8)
                if (n := point.batch // point.layout.dp // point.layout.pp >> k)
            )
            self._sizes[point.layout] = sorted({*self._sizes[point.layout], *halves})
        seen = {
            self._point(layout, n)
            for layout, sizes in self._sizes.items()
            if layout in self._layouts
            for n in sizes
        }
        front = list[Point]()
        for point in sorted(
            filter(self.points.fits, seen), key=lambda x: (self.points.step_us(x), x.batch)
        ):
            if not front or self.rate(point) > self.rate(front[-1]):
                front.append(point)
        return front
