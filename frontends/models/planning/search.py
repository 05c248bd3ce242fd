"""One product's search: it simulates what promises most, which mends the estimates of the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from math import inf

from ascendsim.models.planning.candidates import GivenBatch, GrowingBatch
from ascendsim.models.planning.points import Point, Points
from ascendsim.reports.summary.model import Layout
from ascendsim.reports.summary.plan import Goal

MOST_SIMULATED = 16
_RUNNERS_UP = 2
_WORTH_A_LOOK = 1.005  # What an estimate must gain over the best that was simulated.
_PROMPT_DOUBT = 1.1  # An estimated prefill may miss its target by this, and still be simulated.


class Search:
    def __init__(self, points: Points, layouts: list[Layout], goal: Goal) -> None:
        self._points, self._layouts = points, layouts
        is_decode = points.subject.kind == "decode"
        step_ms = goal.tpot_ms and goal.tpot_ms * points.subject.gained_tokens
        self._limit_us = 1e3 * ((step_ms if is_decode else goal.ttft_ms) or inf)
        self._prompt_limit_us = 1e3 * ((is_decode and goal.ttft_ms) or inf)
        self.candidates = (
            GivenBatch(points, self._limit_us, goal.batch)
            if goal.batch
            else GrowingBatch(points, self._limit_us)
        )
        self._tried: list[Point] = []

    def prompt(self, layout: Layout) -> Point | None:
        return Point(layout, 1, is_prompt=True) if self._prompt_limit_us < inf else None

    def _prompt_lateness(self, layout: Layout) -> float:
        if not (prompt := self.prompt(layout)):
            return 0
        doubt = 1 if prompt in self._points.runs else _PROMPT_DOUBT
        return self._points.step_us(prompt) / self._prompt_limit_us / doubt

    def _lateness(self, point: Point) -> float:
        """Its worse latency, against the target."""
        return max(
            self._points.step_us(point) / self._limit_us, self._prompt_lateness(point.layout)
        )

    def _promising(self, layouts: Collection[Layout]) -> Point | None:
        ranked = self.candidates.ranked(layouts)
        return next((x for x in ranked if self._prompt_lateness(x.layout) <= 1), None)

    def _quickest(self) -> Point | None:
        """The one that misses the target least. Stages add to a token's time, so more of them are
        tried only where fewer do not hold the model."""
        holding = dict[Layout, Point]()
        for layout in sorted(self._layouts, key=lambda x: x.pp):
            key = layout if self.prompt(layout) else replace(layout, pp=1)
            if key not in holding and self._points.fits(point := self.candidates.least(layout)):
                holding[key] = point
        return min(holding.values(), key=lambda x: (self._lateness(x), x.layout.dies), default=None)

    def found(self) -> list[Point]:
        """The best of each layout that was simulated and meets the target, the best first."""
        rate = self._points.rate
        best = {x.layout: x for x in sorted(self._tried, key=rate) if self._lateness(x) <= 1}
        return sorted(best.values(), key=lambda x: (-round(rate(x), 6), x.layout.dies))

    def nearest(self) -> Point | None:
        return min(self._tried, key=self._lateness, default=None)

    def _next(self) -> Point | None:
        """What may beat the best, or else a runner-up."""
        found, point = self.found(), self._promising(self._layouts)
        if not found:
            return point or self._quickest()
        is_new = point not in self._tried and len(self._tried) < MOST_SIMULATED - 2 * _RUNNERS_UP
        if (
            point
            and is_new
            and self._points.rate(point) > _WORTH_A_LOOK * self._points.rate(found[0])
        ):
            return point
        whole = self.candidates.in_whole_blocks(found[0])
        if whole and whole not in self._tried:
            return whole
        others = [x for x in self._layouts if all(x != taken.layout for taken in found)]
        return self._promising(others) if len(found) <= _RUNNERS_UP else None

    def run(self, progress: Callable[[int], None]) -> None:
        while (
            len(self._tried) < MOST_SIMULATED
            and (point := self._next())
            and point not in self._tried
        ):
            progress(len(self._tried))
            for each in filter(None, (self.prompt(point.layout), point)):
                self._points.simulate(each)
            self._tried.append(point)

    def frontier(self) -> list[Point]:
        """Of all that fits, those than which nothing is both quicker and more productive."""
        points, front = self._points, list[Point]()
        seen = self.candidates.seen(self._layouts, self.found())
        for point in sorted(seen, key=lambda x: (points.step_us(x), x.batch)):
            if not front or points.rate(point) > points.rate(front[-1]):
                front.append(point)
        return front
