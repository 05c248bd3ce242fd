"""Searches a kernel's sites together. The likeliest moves come first, so it may end at any time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ascendsim.ops.ir.sites import CUBE_TILE, VEC_TILE, Choices, Move, Site, is_constant
from ascendsim.simulator.search.sites import TileSites
from ascendsim.simulator.search.trials import WORTH_A_CHANGE, Trials

_FIRST_TRIES, _LATER_TRIES = 4, 32  # Of far tiles, for each site.
_RESTARTS = 8
_WORSE_IN_A_ROW = 2
_MOST_CLIMBED = 5
_MUCH_WORSE = 1.1


@dataclass(frozen=True)
class Descent:
    """Over the tiles and options of a kernel whose constants are `fixed`."""

    trials: Trials
    own: Mapping[str, Any]  # The kernel's values, where a site has only one.
    tiles: Sequence[TileSites]
    options: Sequence[Sequence[Move]]
    fixed: Move = field(default_factory=dict)
    mends: Move = field(default_factory=dict)  # Of the tiles that are refused.
    _runners_up: list[Choices] = field(default_factory=list)
    _too_fine: dict[tuple[str, ...], int] = field(default_factory=dict)  # In pieces, by the ops.

    def moved(self, choices: Mapping[str, Any], move: Move) -> Choices:
        every = {**choices, **move}.items()
        return Choices({key: x for key, x in every if key not in self.own or x != self.own[key]})

    @property
    def start(self) -> Choices:
        return self.moved(self.fixed, self.mends)

    def best(self) -> Choices:
        def is_own(choices: Choices) -> bool:
            return {key: x for key, x in choices.items() if is_constant(key)} == self.fixed

        return self.trials.best(is_own) or self.start

    def step(self, now: Choices, moves: Iterable[Move], keep_next: bool = False) -> Choices:
        tried = [self.moved(now, move) for move in moves]
        self.trials.run([now, *tried])
        ranked = sorted(tried, key=self.trials.score)
        if keep_next:
            self._runners_up.extend(ranked[:3])
        least = self.trials.score(now) * (1 - WORTH_A_CHANGE)
        return ranked[0] if ranked and self.trials.score(ranked[0]) < least else now

    def climb(self, now: Choices, moves: Sequence[Move], keep_next: bool = False) -> Choices:
        """Where trials are dear, the values of an option are tried only while they gain."""
        is_a_range = len({key for move in moves for key in move}) == 1
        if not self.trials.are_dear or (is_a_range and len(moves) > _MOST_CLIMBED):
            return self.step(now, moves, keep_next)
        reached = [n + 1 for n, x in enumerate(moves) if self.moved(now, x) == now]
        for move in moves[min(reached, default=0) % len(moves) :] if moves else ():
            if (better := self.step(now, [move])) == now:
                break
            now = better
        return now

    def retile(
        self, now: Choices, sites: TileSites, moves: list[Move], keep_next: bool = False
    ) -> Choices:
        """Where trials are dear, a cut that has proved much too fine rules out all finer ones."""
        if not self.trials.are_dear:
            return self.step(now, moves, keep_next)
        key, best = (sites.kind, *sorted(x.line.where for x in sites.uses)), now
        own = sites.pieces(now.get(sites.keys[0], self.own.get(sites.keys[0])))
        for pieces, move in sorted(
            ((sites.pieces(x[sites.keys[0]]), x) for x in moves), key=lambda x: x[0]
        ):
            if pieces < self._too_fine.get(key, inf) and not (sites.is_new and pieces == own):
                best = self.step(best, [move], keep_next)
                loss = self.trials.score(self.moved(best, move)) / self.trials.score(best)
                if pieces > own and _MUCH_WORSE < loss < inf:
                    self._too_fine[key] = pieces
        return best

    def glance(self, now: Choices) -> Choices:
        """The likeliest tiles at all sites at once. A large kernel may get little further."""
        alone = [(x, x.far(2)) for x in self.tiles if len(x.keys) == 1 and not x.is_new]
        for kind in (CUBE_TILE, VEC_TILE):
            ranked = [moves for x, moves in alone if moves and x.kind == kind]
            together = ({k: x for moves in ranked for k, x in moves[n].items()} for n in (0, -1))
            now = self.step(now, together)
        return now

    def settle(self, now: Choices, keep_next: bool = False) -> Choices:
        """Until no near tile and no option gains."""
        before = None
        while now != before:
            before = now
            for sites in self._in_use(now):
                now = self.retile(now, sites, sites.near({**self.own, **now}))
            for moves in self.options:
                now = self.climb(now, moves, keep_next)
        return now

    def _in_use(self, now: Choices) -> list[TileSites]:
        return [x for x in self.tiles if not x.is_new or x.keys[0] in now]

    def survey(self, now: Choices) -> Choices:
        """Merging favours other tiles, so they get a second glance."""
        now = self.glance(now)
        for moves in self.options:
            now = self.climb(now, moves)
        return self.glance(now)

    def search(self, now: Choices) -> None:
        now = self.survey(now)
        now = self.settle(now) if self.trials.are_dear else now
        for most in (_FIRST_TRIES, _LATER_TRIES):
            for sites in self.tiles:
                is_added = sites.is_new and sites.keys[0] not in now
                now = self.retile(
                    now, sites, sites.far(_FIRST_TRIES if is_added else most), not is_added
                )
            now = self.settle(now, keep_next=True)
        # Tiles and options gain together where neither does alone, so runners-up get their turn.
        others = {frozenset(x.items()): x for x in self._runners_up if x != now}
        for start in sorted(others.values(), key=self.trials.score)[:_RESTARTS]:
            self.settle(start)


Under = Callable[[Move], Descent | None]  # With these constants. None if they are refused.


def scan(
    site: Site, own: Any, base: Descent, under: Under, found: list[Descent], is_brief: bool = False
) -> None:
    """Adds a descent for each value of a constant that is worth one, as it has glanced at it.

    Sizes are tried outwards from its own, until they have twice been no better. A brief scan takes
    longer steps, and tries other tiles only where the kernel's own do not gain.
    """
    is_open = site.is_open and type(own) is int
    runs = [list(site.trials)]
    if is_open:
        larger, smaller = (
            sorted(x for x in site.trials if x > own),
            [x for x in site.trials if x < own],
        )
        runs = [larger[1::2], larger[:1], smaller] if is_brief else [larger, smaller]
    least = base.trials.score(base.start if is_brief else base.best())
    for values in runs:
        worse, start = 0, least
        for value in (x for x in values if x != own):
            score = inf
            if descent := under({**base.fixed, site.key: value}):
                found.append(descent)
                score = base.trials.score(descent.start)
                if not is_brief or score >= least:
                    score = base.trials.score(descent.glance(descent.start))
            worse, least = (worse + 1) * (score >= least * (1 - WORTH_A_CHANGE)), min(least, score)
            if is_open and worse == _WORSE_IN_A_ROW:
                break
        if is_open and least < 0.8 * start:  # Then the other way is worse.
            break


def with_least_change(
    trials: Trials, best: Choices, site: Site, own: Any, doubt: float = 1 + WORTH_A_CHANGE
) -> Choices:
    """With the size nearest to its own that is as good. A step past a tensor's end adds nothing."""
    if not site.is_open or site.key not in best:
        return best
    limit, (low, high) = trials.score(best) * doubt, sorted((own, best[site.key]))
    for size in sorted((x for x in site.trials if low < x < high), reverse=own == low):
        if trials.score(nearer := Choices(best | {site.key: size})) > limit:
            break
        best = nearer
    return best


def without_idle_changes(trials: Trials, best: Choices) -> Choices:
    def without(choices: Choices, key: str) -> Choices:
        return Choices({other: x for other, x in choices.items() if other != key})

    limit = trials.score(best) * (1 + 2 * WORTH_A_CHANGE)
    if trials.score(Choices()) <= limit:
        return Choices()
    for key in list(best):
        if trials.score(fewer := without(best, key)) <= limit:
            best = fewer
    trials.run([without(best, key) for key in best])
    return best
