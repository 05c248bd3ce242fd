"""Searches the legal tiles within a budget: candidates, a coarse grid, and then the neighbours of
the best, all pruned by bounds."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from ascendsim.ops.ir.options import Tile
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.search.problem import Problem
from ascendsim.simulator.search.spaces import space_of
from ascendsim.simulator.search.trial import Trial, is_settled

TIED_WITHIN = 0.02  # Two captures of one kernel on a chip differ by this much.
_CLEAN_WITHIN = 0.004  # A tile with no warnings is preferred at this price.
_SPARE_PLACES = 5


class Budget(NamedTuple):
    rounds: int  # Of climbing to neighbours.
    gain: float  # A tile that can gain no more than this is passed over.
    simulations: int | None  # In each round. With no limit, a grid and tiles that warn are tried.
    seeds: int = 1  # How many of the best have their neighbours tried.


LIBRARY = Budget(rounds=0, gain=TIED_WITHIN, simulations=4)  # It picks from a few standard tiles.
QUICK = Budget(rounds=4, gain=TIED_WITHIN, simulations=4)  # For a tile that was not asked for.
THOROUGH = Budget(rounds=6, gain=0.003, simulations=None, seeds=3)


class Search:
    def __init__(
        self,
        problem: Problem,
        budget: Budget,
        top: int = 1,
        own: Tile | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.problem, self.budget, self.top = problem, budget, top
        self.timed: list[tuple[Trial, Timing]] = []  # Fastest first; empty if no tile is legal.
        self.legal: set[Tile] = set()
        self._space, self._whole = space_of(problem), budget.simulations is None
        self._visit([*self._space.candidates(), *filter(None, [own])])
        if self._whole:
            self._visit(self._space.grid())
        for done in range(1, budget.rounds + 1):
            if progress:
                progress(done, budget.rounds + 1)
            if not self.timed or (not self._whole and is_settled(problem, *self.timed[0])):
                break
            before, seeds = self.timed[0][1].cycles, self.timed[: budget.seeds]
            tiles = (tile for seed, _ in seeds for tile in self._space.neighbours(seed.tile))
            self._visit(tiles if self._whole else filter(problem.is_clean, tiles))
            if self.timed[0][1].cycles >= before * (1 - budget.gain):
                break

    def _limit(self) -> float:
        """The bound at which a tile can no longer enter the list. Spare places are kept, since
        `best` may pass over the very fastest."""
        places = self.top + _SPARE_PLACES * (self.top > 1)
        if len(self.timed) < places:
            return inf
        return self.timed[places - 1][1].cycles * (1 - self.budget.gain)

    def _visit(self, tiles: Iterable[Tile]) -> None:
        problem, budget, limit, ranked = self.problem, self.budget, self._limit(), []
        vetted = not (self._whole or problem.options.strict)
        for tile in tiles:
            key = self._space.canonical(tile)
            if key in self.legal or not (vetted or problem.passes(tile)):
                continue
            self.legal.add(key)
            if self._space.quick_bound_cycles(tile) < limit:
                trial = Trial.of(problem, tile)
                if budget.rounds and not self._whole:  # With few tries, their order matters.
                    hoped, likely = trial.outlook_cycles(problem)
                else:
                    hoped = likely = trial.bound_cycles(problem)
                ranked += [(likely, hoped, trial)] * (hoped < limit)
        for _, hoped, trial in sorted(ranked, key=lambda entry: entry[0])[: budget.simulations]:
            if hoped < self._limit():
                self.timed.append((trial, trial.folded(problem)))
                self.timed.sort(key=lambda pair: pair[1].cycles)

    def best(self) -> list[tuple[Trial, Timing]]:
        """Fastest first. Of those that are as good as equal, the list starts at the one with the
        fewest warnings, and then the fewest ragged edges."""
        problem, limit = self.problem, self.timed[0][1].cycles * (1 + _CLEAN_WITHIN)

        def blemishes(place: int) -> tuple[int, int]:
            trial = self.timed[place][0]
            warnings = problem.tile_findings(trial.tile) + problem.advice(trial.tile, trial.program)
            return len(warnings), sum(len(stage.classes) for stage in trial.program.stages)

        places = range(max(1, len(self.timed) - self.top + 1))
        first = min(
            (place for place in places if self.timed[place][1].cycles <= limit), key=blemishes
        )
        return self.timed[first : first + self.top]


def choose_tile(problem: Problem, budget: Budget = QUICK) -> tuple[Trial, Timing] | None:
    """None if no tile passes."""
    timed = Search(problem, budget).timed
    if not timed and problem.options.strict:  # Few tiles draw no advice at all.
        timed = Search(problem, THOROUGH).timed
    return timed[0] if timed else None
