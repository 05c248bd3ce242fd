"""Who touches the same bytes, and in which order, found from boxes and not from elements.

The windows on a storage are boxes over a few pitches. Their edges cut the storage into cells, and
each cell has a history. A window that is no box is taken for the least box around it.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ascendsim.ops.ir.dataflow import Places
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import View

_SPARE_VISITS = 1 << 21  # Past these and four for each row, cells are made coarser.
_MOST_CELLS = 1 << 38


class Touch(NamedTuple):
    """One view, read or written in several places. Each place makes a row."""

    view: View
    places: Places
    when: Array
    writes: bool


class History(NamedTuple):
    """A visit for each cell of each row: cell by cell, in time, and reads before writes."""

    rows: Array  # Counted through all the touches.
    when: Array
    writes: Array
    cell_bytes: Array
    firsts: Array  # The first visit to the same cell.

    def last_before(self, marked: Array) -> Array:
        """For each visit, the latest earlier one to its cell that is `marked`, or -1."""
        latest = np.maximum.accumulate(np.where(marked, np.arange(len(marked)), -1))
        before = np.concatenate([[-1], latest[:-1]])
        return np.where(before >= self.firsts, before, -1)

    def first_after(self, marked: Array) -> Array:
        count = len(marked)
        soonest = np.minimum.accumulate(np.where(marked, np.arange(count), count)[::-1])[::-1]
        after = np.concatenate([soonest[1:], [count]])
        return np.where(np.append(self.firsts, -1)[after] == self.firsts, after, -1)


def ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """The ranges joined, and for each number the range that it is from."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners], owners


def unique(numbers: Array) -> Array:
    """As np.unique, but many times faster on the long sorted runs that loops give."""
    ordered = np.sort(numbers, kind="stable")
    return np.asarray(ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0])


def history(touches: Sequence[Touch], families: Array) -> History:
    """Storages of one family share their edges, which spares a pass for each."""
    counts = [len(touch.when) for touch in touches]
    kinds = np.repeat(np.arange(len(touches), dtype=np.int32), counts)
    when = np.concatenate([touch.when for touch in touches])
    writes = np.repeat([touch.writes for touch in touches], counts)
    storages = np.concatenate([touch.places.storages for touch in touches])
    starts = np.concatenate(
        [t.places.offsets_bytes + t.view.offset * t.view.dtype.size_bytes for t in touches]
    )
    family = families[storages]
    in_order = np.lexsort((2 * when + writes, family))
    found = []
    for rows in np.split(in_order, np.flatnonzero(np.diff(family[in_order])) + 1):
        present = np.flatnonzero(np.bincount(kinds[rows]))
        views = [touches[kind].view for kind in present.tolist()]
        levels = _boxes(views, np.searchsorted(present, kinds[rows]), starts[rows])
        visited, cells, cell_bytes = _cells(levels, storages[rows])
        by_cell = np.argsort(cells, kind="stable")
        is_first = np.diff(cells[by_cell], prepend=-1) != 0
        found.append((rows[visited[by_cell]], cell_bytes[by_cell], is_first))
    rows, cell_bytes, is_first = map(np.concatenate, zip(*found, strict=True))
    firsts = np.maximum.accumulate(np.where(is_first, np.arange(len(rows)), 0))
    return History(rows, when[rows], writes[rows], cell_bytes, firsts)


class _Level(NamedTuple):
    pitch_bytes: int
    lows: Array
    highs: Array


def _pitches(views: Sequence[View]) -> list[int]:
    """The steps at which some view leaves a gap, as far as each divides the next."""
    gaps = set()
    for view in views:
        covered = 1
        for stride, extent in sorted((stride, n) for n, stride in view.axes() if stride and n > 1):
            if stride > covered:
                gaps.add(stride * view.dtype.size_bytes)
            covered = max(covered, stride * extent)
    pitches = [1]
    for gap in sorted(gaps):
        if gap % pitches[-1] == 0:
            pitches.append(gap)
    return pitches


def _boxes(views: Sequence[View], kinds: Array, starts: Array) -> list[_Level]:
    *inner, top = pitches = _pitches(views)
    ends = starts + np.array([view.reach_bytes() for view in views])[kinds]
    levels = [_Level(top, starts // top, -(-ends // top))]
    for pitch, period in zip(inner, pitches[1:], strict=True):
        lows = starts % period
        highs = lows + np.array([view.reach_bytes(period) for view in views])[kinds]
        lows, highs = np.where(highs > period, 0, lows), np.minimum(highs, period)
        levels.append(_Level(pitch, lows // pitch, -(-highs // pitch)))
    return levels


def _cells(levels: list[_Level], storages: Array) -> tuple[Array, Array, Array]:
    """For each visit its row, a number for its cell, and the cell's bytes."""
    edges = [unique(np.concatenate([level.lows, level.highs])) for level in levels]
    while True:
        firsts = [
            np.searchsorted(e, x.lows, "right") - 1 for e, x in zip(edges, levels, strict=True)
        ]
        counts = [
            np.searchsorted(e, x.highs) - first
            for e, x, first in zip(edges, levels, firsts, strict=True)
        ]
        visits = np.prod(counts, 0, float).sum()
        if visits <= 4 * len(storages) + _SPARE_VISITS and prod(map(len, edges)) < _MOST_CELLS:
            break
        finest = max(range(len(edges)), key=lambda level: len(edges[level]))
        edges[finest] = np.append(edges[finest][:-1:2], edges[finest][-1])
    rows, cells = np.arange(len(storages)), storages.astype(np.int64)
    cell_bytes = np.ones(len(rows), np.int64)
    for own, first, count in zip(edges, firsts, counts, strict=True):
        along, owners = ranges(first[rows], count[rows])
        rows, cells = rows[owners], cells[owners] * len(own) + along
        cell_bytes = cell_bytes[owners] * np.diff(own)[along]
    return rows, cells, cell_bytes
