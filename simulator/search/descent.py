"""Searches a kernel's sites together. The likeliest moves come first, so it may end at any time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from time import monotonic
from typing import Any

from ascendsim.ops.ir.sites import CUBE_TILE, VEC_TILE, Choices, Move
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.search.sites import TileSites

Timer = Callable[[Sequence[Choices]], Iterator[float]]  # Gives the time of each in turn, or inf.

WORTH_A_CHANGE = 0.003
_FIRST_TRIES, _LATER_TRIES = 4, 32  # Of far tiles, for each site.
_RESTARTS = 8


class _OutOfTimeError(Exception):
    pass


class Descent:
    def __init__(
        self,
        timer: Timer,
        own: Mapping[str, Any],
        tiles: Sequence[TileSites],
        options: Sequence[Sequence[Move]],
        progress: Progress,
    ) -> None:
        """`own` are the kernel's values, where a site has only one."""
        self._timer, self._own, self._tiles, self._options = timer, own, tiles, options
        self._progress = progress
        self.times: dict[frozenset[tuple[str, Any]], float] = {}
        self.best, self.ending = Choices(), ""
        self._runners_up: list[Choices] = []
        self._began, self._budget_s = monotonic(), inf

    def time_of(self, choices: Choices) -> float:
        self._try([choices])
        return self.times[frozenset(choices.items())]

    def _with(self, choices: Choices, move: Move) -> Choices:
        every = (choices | move).items()
        return Choices({key: x for key, x in every if key not in self._own or x != self._own[key]})

    def _try(self, trials: Sequence[Choices]) -> None:
        fresh = {frozenset(x.items()): x for x in trials if frozenset(x.items()) not in self.times}
        for key, time in zip(fresh, self._timer(list(fresh.values())), strict=True):
            self.times[key] = time
            least = self.times.get(frozenset(self.best.items()), inf)
            if time < least * (1 - WORTH_A_CHANGE):
                self.best = fresh[key]
            if self._budget_s < inf:
                self._watch_the_clock()

    def _watch_the_clock(self) -> None:
        """Time is kept back for trying each change without the others."""
        spent_s = monotonic() - self._began
        self._progress(int(1000 * min(1, spent_s / self._budget_s)), 1000)
        if spent_s * (1 + (2 * len(self.best) + 3) / len(self.times)) > self._budget_s:
            raise _OutOfTimeError

    def _step(self, now: Choices, moves: Iterable[Move], keep_next: bool = False) -> Choices:
        trials = [self._with(now, move) for move in moves]
        self._try(trials)
        ranked = sorted(trials, key=self.time_of)
        if keep_next:
            self._runners_up += ranked[:3]
        gains = ranked and self.time_of(ranked[0]) < self.time_of(now) * (1 - WORTH_A_CHANGE)
        return ranked[0] if gains else now

    def _settle(self, now: Choices, keep_next: bool = False) -> Choices:
        """Until no near tile and no option gains."""
        before = None
        while now != before:
            before = now
            for sites in self._tiles:
                now = self._step(now, sites.near(self._with_own(now)))
            for moves in self._options:
                now = self._step(now, moves, keep_next)
        return now

    def _with_own(self, choices: Choices) -> Move:
        return {**self._own, **choices}

    def _search(self, now: Choices) -> None:
        alone = [(x, x.far(2)) for x in self._tiles if len(x.keys) == 1]
        for kind in (CUBE_TILE, VEC_TILE):  # A large kernel may get little further than this.
            ranked = [moves for x, moves in alone if moves and x.kind == kind]
            now = self._step(
                now, ({k: x for moves in ranked for k, x in moves[n].items()} for n in (0, -1))
            )
        for moves in self._options:
            now = self._step(now, moves)
        for most in (_FIRST_TRIES, _LATER_TRIES):
            for sites in self._tiles:
                now = self._step(now, sites.far(most), keep_next=True)
            now = self._settle(now, keep_next=True)
        # Tiles and options gain together where neither does alone, so runners-up get their turn.
        others = {frozenset(x.items()): x for x in self._runners_up if x != self.best}
        for start in sorted(others.values(), key=self.time_of)[:_RESTARTS]:
            self._settle(start)

    def run(self, start: Move, budget_s: float) -> None:
        """`start` mends the tiles that are refused."""
        self.best = self._with(Choices(), start)
        self.time_of(self.best)
        try:
            self._budget_s = budget_s
            try:
                self._search(self.best)
            except _OutOfTimeError:
                self.ending = "out of time"
            self._budget_s = inf
            self._drop_what_gains_nothing()
        except KeyboardInterrupt:
            self.ending, self._budget_s = "interrupted", inf

    def reject_best(self) -> None:
        self.times[frozenset(self.best.items())] = inf
        key, time = min(self.times.items(), key=lambda item: item[1])
        self.best = Choices(dict(key) if time < inf else {})

    def without(self, key: str) -> Choices:
        return Choices({other: x for other, x in self.best.items() if other != key})

    def _drop_what_gains_nothing(self) -> None:
        limit = self.time_of(self.best) * (1 + 2 * WORTH_A_CHANGE)
        if self.time_of(Choices()) <= limit:
            self.best = Choices()
        for key in list(self.best):
            if key in self.best and self.time_of(fewer := self.without(key)) <= limit:
                self.best = fewer
        self._try([self.without(key) for key in self.best])
