"""For each layout, the step that promises most. It is picked by estimates alone."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile
from math import ceil, floor, inf
from typing import NamedTuple

from ascendsim.models.asked import MAX_TOKENS
from ascendsim.models.planning.points import Point, Points
from ascendsim.models.served.writer import MOST_CAPTURED_ROWS, graph_rows
from ascendsim.reports.summary.model import Layout

_MOST_SECOND_SIZE = 256
_DRAWN_HALVINGS = 7
_BLOCK_ROWS, _NEAR = 256, 0.2  # The library's tallest block of a matmul, and a share of the rows.
# A step's time jumps where a collective changes its algorithm, and a first line may span the jump.
_FIRST_DOUBT = 1.3


class GivenBatch:
    """Only the micro-batch is open, and only in training."""

    def __init__(self, points: Points, limit_us: float, batch: int) -> None:
        self._points, self._limit_us, self._batch = points, limit_us, batch

    def least(self, layout: Layout) -> Point:
        return Point(layout, self._batch)

    def _fitting(self, layout: Layout) -> Iterator[Point]:
        asked, each = self._points.subject.asked, self._batch // layout.dp
        doubled = takewhile(lambda n: each % n == 0, (2 << k for k in count()))
        sizes = [None, *(doubled if asked.train and not asked.micro_batch else ())]
        return takewhile(self._points.fits, (Point(layout, self._batch, n) for n in sizes))

    def ranked(self, layouts: Collection[Layout]) -> Iterator[Point]:
        """The best first."""
        met = (x for x in self.seen(layouts) if self._points.step_us(x) <= self._limit_us)
        yield from sorted(met, key=lambda x: (-self._points.rate(x), x.layout.dies))

    def seen(self, layouts: Collection[Layout], best: Sequence[Point] = ()) -> list[Point]:
        return [point for layout in layouts for point in self._fitting(layout)]

    def in_whole_blocks(self, point: Point) -> Point | None:
        return None

    def limit(self, point: Point) -> str:
        return "batch"


class Sample(NamedTuple):
    size: int  # Sequences for each replica and stage.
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
    share = (size - low.size) / max(1, high.size - low.size)
    return low.step_us + (high.step_us - low.step_us) * share


def _point(layout: Layout, size: int) -> Point:
    return Point(layout, size * layout.dp * layout.pp)


def _size(point: Point) -> int:
    return point.batch // (point.layout.dp * point.layout.pp)


class GrowingBatch:
    """A layout's time and memory are read off a line through the batches that were estimated.

    One with none yet borrows the line of its first stage alone, with a share of the weights.
    """

    def __init__(self, points: Points, limit_us: float) -> None:
        self._points, self._limit_us = points, limit_us
        self._sizes: dict[Layout, set[int]] = {}  # Those that were estimated.

    def least(self, layout: Layout) -> Point:
        return Point(layout, 1)

    def _most(self, layout: Layout) -> int:
        return MAX_TOKENS // _point(layout, self._points.subject.context).batch

    def _begin(self, layout: Layout) -> None:
        """With one sequence, and with about as many as half a die could cache."""
        points, first = self._points, _point(layout, 1)
        each_bytes = points.memory(first).kv_cache_bytes or points.room_bytes / 64
        second = min(self._most(layout), _MOST_SECOND_SIZE, int(points.room_bytes / 2 / each_bytes))
        self._sizes[layout] = {1, max(2, second) if points.step_us(first) <= self._limit_us else 1}

    def _line(self, layout: Layout) -> list[Sample]:
        lender = layout if layout in self._sizes else replace(layout, pp=1)

        def sample(size: int) -> Sample:
            memory = self._points.memory(point := _point(lender, size))
            spared_bytes = memory.weight_bytes * (1 - lender.pp / layout.pp)
            return Sample(size, self._points.step_us(point), memory.total_bytes - spared_bytes)

        return list(map(sample, sorted(self._sizes[lender])))

    def _guess(self, layout: Layout) -> tuple[float, int]:
        """Its best rate, and the size for that."""
        line = self._line(layout)
        by_memory = _crossing(line, lambda x: x.memory_bytes, self._points.room_bytes)
        by_latency = _crossing(line, lambda x: x.step_us, self._limit_us)
        most = floor(min(by_memory, by_latency, self._most(layout), 2 if len(line) == 1 else inf))
        sizes = {n for n in (most, *(x.size for x in line)) if 0 < n <= most}
        rates = ((self._points.rate(_point(layout, n), _time_us(line, n)), n) for n in sizes)
        return max(rates, default=(0, 0))

    def _rounder(self, size: int) -> int:
        """The next smaller size that wastes no rows of a graph, and still has one."""
        subject = self._points.subject
        if not (subject.is_served and subject.asked.is_captured):
            return size
        each = subject.tokens + subject.asked.draft
        rows = min(size * each, MOST_CAPTURED_ROWS)
        return max(1, next(n for n in range(rows, 0, -1) if graph_rows(n) == n) // each)

    def ranked(self, layouts: Collection[Layout]) -> Iterator[Point]:
        """The best first. It estimates what promises most, until that has been estimated."""
        for layout in dict.fromkeys(replace(x, pp=1) for x in layouts):
            if layout not in self._sizes:
                self._begin(layout)
        guesses = {layout: self._guess(layout) for layout in layouts}
        doubted = {x for x in layouts if x.pp == 1 and len(self._sizes[x]) < 3}
        while guesses:
            layout = max(
                guesses, key=lambda x: (guesses[x][0] * _FIRST_DOUBT ** (x in doubted), -x.dies)
            )
            size, seen = guesses.pop(layout)[1], self._sizes.get(layout, set())
            wanted = {1, size, self._rounder(size)} if size else set()
            if layout in doubted or not wanted <= seen:
                doubted.discard(layout)
                self._sizes[layout] = seen | wanted
                guesses[layout] = self._guess(layout)
            elif size:
                yield _point(layout, size)

    def seen(self, layouts: Collection[Layout], best: Sequence[Point] = ()) -> list[Point]:
        """With smaller batches of the `best` too."""
        halved = (_point(x.layout, _size(x) >> k) for x in best for k in range(_DRAWN_HALVINGS))
        own = (_point(x, n) for x in layouts for n in sorted(self._sizes.get(x, ())))
        return [x for x in dict.fromkeys([*own, *halved]) if x.batch and self._points.fits(x)]

    def in_whole_blocks(self, point: Point) -> Point | None:
        """A batch near it whose tokens fill the matmuls' blocks. Estimates do not see that gain."""
        subject, size = self._points.subject, _size(point)
        each = subject.tokens + subject.asked.draft
        step_us, blocks = self._points.step_us(point), size * each / _BLOCK_ROWS
        for other in (n * _BLOCK_ROWS // each for n in (ceil(blocks), floor(blocks))):
            is_likely = abs(other / size - 1) < _NEAR and step_us * other / size <= self._limit_us
            if is_likely and self._points.fits(found := _point(point.layout, other)):
                return found
        return None

    def limit(self, point: Point) -> str:
        """What keeps its batch from growing."""
        size = _size(point)
        for more in (1, 1 + size // 32, 1 + size // 8):
            if not self._points.fits(larger := _point(point.layout, size + more)):
                return "memory"
            if self._points.step_us(larger) > self._limit_us:
                return "latency"
        return "no gain"
