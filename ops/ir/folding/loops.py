"""Chooses which iterations of a loop must really be traced.

A pass is one traced run of the body. It stands for every iteration that starts with the same loop
state, which is called its form, and takes the same branches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ascendsim.ops.ir.cells import ranges
from ascendsim.ops.ir.dataflow import MAX_INSTANCES, Dataflow
from ascendsim.ops.ir.folding.passes import FoldedLoop, Pass, too_many_iterations, unfolded
from ascendsim.ops.ir.folding.varying import Cohort, UnfoldableError, Varying
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recorder import Recorder


class State(Protocol):
    """What one iteration hands to the next."""

    form: Hashable
    slots: dict[int, int]


class LoopFolder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._filed = recorder, 0
        self.cohort = Cohort(None, np.zeros(1, np.int32))
        self.current = self._root = Pass(None, np.zeros(1, np.int32), 0, {})
        self.folded: set[int] = set()  # The recorder's instances that stand for many.
        self.steering, self.written = set[int](), set[int]()  # Storages, in the loop under way.
        self.obstacle = ""

    @property
    def in_loop(self) -> bool:
        return self.current is not self._root

    def dataflow(self) -> tuple[Dataflow, Array]:
        self.file()
        return unfolded(self._root, self._recorder)

    def file(self) -> None:
        """Ends an instance."""
        if self.obstacle:
            raise UnfoldableError(self.obstacle)
        self._recorder.cut()
        self.book()

    def book(self) -> None:
        """Puts the instances that have ended under the current pass."""
        instances = self._recorder.instances
        for number in range(self._filed, len(instances)):
            offsets = instances[number].offsets_bytes
            offsets[:] = map(self.cohort.spread, offsets)
            self.current.items.append(instances[number])
            if self.in_loop:
                self.folded.add(number)
        self._filed = len(instances)

    def positions(self, trips: Any, state: Callable[[int, Cohort | None], State]) -> Iterator[Any]:
        """Yields the iterations to trace, skipping those that an earlier pass stands for."""
        self.file()
        outer, around = self.current, self.cohort
        counts = np.where(around.following, around.spread(trips), 0)
        if (total := int(counts.sum(dtype=float))) > MAX_INSTANCES:
            raise too_many_iterations(total)
        positions, owners = ranges(np.zeros_like(counts), counts)
        storages = self._recorder.builder.storage_bytes
        loop = FoldedLoop(outer, owners, len(storages))
        outer.items.append(loop)
        outer.inner.append(loop)
        handed, cover = state(loop.first_storage, None), _Cover(counts)
        first_form = form = cover.number(handed.form)
        at = alone = 0
        while (at := cover.skip(form, at)) < counts[0]:
            # Back off exponentially when folding keeps failing.
            iterations = np.array([at])
            if not alone & (alone - 1):
                iterations = cover.open(form, at, around.following[owners])
            cohort = self.cohort = Cohort(around, owners[iterations])
            one = self.current = Pass(loop, iterations, len(storages), handed.slots)
            try:
                yield Varying(positions[iterations], cohort) if len(iterations) > 1 else at
            except GeneratorExit:
                self.obstacle = "a loop is left before its end"
                raise
            self.file()
            handed = state(loop.first_storage, cohort)
            self._recorder.shared.update(handed.slots)
            self.current, self.cohort, cohort.ended = outer, around, True
            one.handed_on = handed.slots
            one.keep(cohort.following & around.following[cohort.in_outer])
            loop.passes.append(one)
            form = cover.add(form, one.iterations, cover.number(handed.form))
            at, alone = at + 1, alone + 1 if len(one.iterations) == 1 else 0
        around.following &= cover.follow(first_form, form)
        for number, one in enumerate(loop.passes):
            one.keep(cover.chosen[one.iterations] == number)
        loop.end_storage, loop.left = len(storages), handed.slots
        if not self.in_loop:
            if self.steering & self.written:
                raise UnfoldableError("a loop is steered by values that it writes")
            self.steering.clear()
            self.written.clear()


class _Known(NamedTuple):
    """The iterations that some pass stands for if they begin in one form."""

    iterations: Array
    passes: Array
    lasts: Array  # From each of them, the last iteration that is reached with the same form.


class _Cover:
    """Which pass stands for each iteration. That depends on the form in which it begins."""

    def __init__(self, counts: Array) -> None:
        self._ends = np.cumsum(counts)
        self._starts = self._ends - counts
        self.chosen = np.full(self._ends[-1], -1, np.int32)
        self._numbers: dict[Hashable, int] = {}
        self._exits: list[int] = []  # The form in which each pass ends.
        self._known: dict[int, _Known] = {}

    def number(self, form: Hashable) -> int:
        return self._numbers.setdefault(form, len(self._numbers))

    def open(self, form: int, leader: int, wanted: Array) -> Array:
        """The iterations that may follow `leader`."""
        if form in self._known:
            wanted[self._known[form].iterations] = False
        wanted[leader] = True
        return leader + np.flatnonzero(wanted[leader:])

    def add(self, form: int, iterations: Array, exit_form: int) -> int:
        self.chosen[iterations[0]] = number = len(self._exits)
        self._exits.append(exit_form)
        if len(iterations) > 1:
            iterations, passes = iterations[1:], np.full(len(iterations) - 1, number)
            if (known := self._known.get(form)) is not None:
                at = np.searchsorted(known.iterations, iterations)
                iterations = np.insert(known.iterations, at, iterations)
                passes = np.insert(known.passes, at, passes)
            stops = (np.array(self._exits)[passes] != form) | (np.diff(iterations, append=-1) != 1)
            lasts = np.flatnonzero(stops)
            self._known[form] = _Known(
                iterations, passes, np.repeat(lasts, np.diff(lasts, prepend=-1))
            )
        return exit_form

    def skip(self, form: int, at: int) -> int:
        """The leader may skip iterations that leave the form as it is."""
        if (known := self._known.get(form)) is None or at >= self._ends[0]:
            return at
        first = int(np.searchsorted(known.iterations, at))
        if first == len(known.iterations) or known.iterations[first] != at:
            return at
        last = min(int(known.lasts[first]), first + int(self._ends[0]) - 1 - at)
        count = last - first + (self._exits[known.passes[last]] == form)
        self.chosen[at : at + count] = known.passes[first : first + count]
        return at + int(count)

    def follow(self, first_form: int, last_form: int) -> Array:
        """Which outer iterations fold this inner loop to its end, and leave the leader's state."""
        at, ends, exits = self._starts.copy(), self._ends, np.array(self._exits)
        forms = np.full(len(at), first_form)
        at[0], forms[0] = ends[0], last_form
        while len(going := np.flatnonzero((at < ends) & (forms >= 0))):
            form = int(forms[going[0]])
            going = going[forms[going] == form]
            forms[going] = -1
            if (known := self._known.get(form)) is None:
                continue
            firsts = np.searchsorted(known.iterations, at[going]).clip(max=len(known.passes) - 1)
            found = known.iterations[firsts] == at[going]
            going, firsts = going[found], firsts[found]
            counts = np.minimum(known.lasts[firsts] + 1 - firsts, ends[going] - at[going])
            taken = ranges(firsts, counts)[0]
            self.chosen[known.iterations[taken]] = known.passes[taken]
            at[going] += counts
            forms[going] = exits[known.passes[firsts + counts - 1]]
        return np.asarray(forms == last_form)
