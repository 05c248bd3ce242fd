"""Searches the legal tiles within a budget: candidates, a coarse grid, and then the neighbours of
the best, all pruned by bounds."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from math import inf
from typing import NamedTuple

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.rules.advice import TILE_COUNT
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.spaces import space_of
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.pipes.steps import walk_steps
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.search.trial import Trial, is_settled

TIED_WITHIN = 0.02  # Two captures of one kernel on a chip differ by this much.
_CLEAN_WITHIN = 0.004  # A tile with no warnings is preferred at this price.
_SPARE_PLACES, _FEW_TILES_TRIED = 5, 12


class Budget(NamedTuple):
    rounds: int  # Of climbing to neighbours.
    gain: float  # A tile that can gain no more than this is passed over.
    simulations: int  # In each round.
    seeds: int = 1  # How many of the best have their neighbours tried.
    # With any, a grid and tiles that warn are tried too. It counts the instructions that are
    # lowered, and not seconds, so that every machine finds the same tile.
    effort: int = 0


LIBRARY = Budget(rounds=0, gain=TIED_WITHIN, simulations=4)  # It picks from a few standard tiles.
QUICK = Budget(rounds=4, gain=TIED_WITHIN, simulations=4)  # For a tile that was not asked for.
THOROUGH = Budget(rounds=6, gain=0.003, simulations=200, seeds=3, effort=9000)
SECOND_OPINION = THOROUGH._replace(seeds=1, effort=2500)
_EFFORT_OF_A_TILE = 14  # Judging it, and all else that does not grow with its instructions.
_EFFORT_OF_A_RUN = 5  # Times that of lowering it.
_ROUND_SHARE = 0.3  # Of the grid's effort, for each round of climbing.


class Search:
    def __init__(
        self,
        problem: Problem,
        budget: Budget,
        top: int = 1,
        own: Tile | None = None,
        progress: Progress | None = None,
    ) -> None:
        # A longer list takes longer to fill.
        budget = budget._replace(
            effort=budget.effort * max(5, top) // 5, simulations=max(budget.simulations, 2 * top)
        )
        self.problem, self.budget, self.top = problem, budget, top
        self.timed: list[tuple[Trial, Timing]] = []  # Fastest first; empty if no tile is legal.
        self.legal: set[Tile] = set()
        self._space, self._whole = space_of(problem), budget.effort > 0
        self._visit([*self._space.candidates(), *filter(None, [own])])
        if self._whole:
            self._visit(sorted(self._space.grid(), key=self._space.rough_cycles), budget.effort)
        for done in range(1, budget.rounds + 1):
            if progress:
                progress(done, budget.rounds + 1)
            if not self.timed or (not self._whole and is_settled(problem, *self.timed[0])):
                break
            before, seeds = self.timed[0][1].cycles, self.timed[: budget.seeds]
            tiles = (tile for seed, _ in seeds for tile in self._space.neighbours(seed.tile))
            if self._whole:
                self._visit(tiles, _ROUND_SHARE * budget.effort)
            else:
                self._visit(filter(problem.is_clean, tiles))
            if self.timed[0][1].cycles >= before * (1 - budget.gain):
                break
        self._keep_to_few_tiles()

    def _is_too_many(self, tile: Tile) -> bool:
        advice = self.problem.rules.compile_advice(tile, on_ub=False)
        return any(x.code == TILE_COUNT for x in advice)

    def _keep_to_few_tiles(self) -> None:
        """Passes over tiles so many that PyPTO's compile may hang. Another stack has no such limit,
        so there it is done only if it costs nothing."""
        if not (
            self.budget.rounds and any(self._is_too_many(x.tile) for x, _ in self.timed[: self.top])
        ):
            return
        every, self.timed = self.timed, [x for x in self.timed if not self._is_too_many(x[0].tile)]
        few = (
            tile
            for tile in sorted(self._space.grid(), key=self._space.rough_cycles)
            if not self._is_too_many(tile)
        )
        self._visit(islice(filter(self.problem.is_clean, few), _FEW_TILES_TRIED))
        price = inf if stack_of(self.problem.options).dispatches else 1 + TIED_WITHIN
        if (
            len(self.timed) < min(self.top, len(every))
            or self.timed[0][1].cycles > every[0][1].cycles * price
        ):
            self.timed = every

    def _limit(self) -> float:
        """The bound at which a tile can no longer enter the list. Spare places are kept, since
        `best` may pass over the very fastest."""
        places = self.top + _SPARE_PLACES * (self.top > 1)
        if len(self.timed) < places:
            return inf
        return self.timed[places - 1][1].cycles * (1 - self.budget.gain)

    def _visit(self, tiles: Iterable[Tile], effort: float = inf) -> None:
        """`effort` is for lowering, and as much again for running."""
        problem, budget, limit = self.problem, self.budget, self._limit()
        ranked: list[tuple[float, float, Trial]] = []
        vetted, left = not (self._whole or problem.options.strict), effort
        for tile in tiles:
            if left < 0:
                break
            key = self._space.canonical(tile)
            if key in self.legal or self._space.quick_bound_cycles(tile) >= limit:
                continue
            if not (vetted or problem.passes(tile)):
                left -= bool(ranked or self.timed)
                continue
            self.legal.add(key)
            trial = Trial.of(problem, tile)
            left -= _effort(trial)
            if budget.rounds:  # With few tries, their order matters.
                hoped, likely = trial.outlook_cycles(problem)
            else:
                hoped = likely = trial.bound_cycles(problem)
            ranked += [(likely, hoped, trial)] * (hoped < limit)
        for _, hoped, trial in sorted(ranked, key=lambda entry: entry[0])[: budget.simulations]:
            if hoped < self._limit() and (effort >= 0 or len(self.timed) < self.top):
                effort -= _EFFORT_OF_A_RUN * _effort(trial) * (3 if problem.rules.written else 1)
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


def _effort(trial: Trial) -> int:
    bodies = (body for costed in trial.stages for body in costed.bodies)
    return _EFFORT_OF_A_TILE + sum(1 for body in bodies for _ in walk_steps(body))


def choose_tile(problem: Problem, budget: Budget = QUICK) -> tuple[Trial, Timing] | None:
    """None if no tile passes."""
    timed = Search(problem, budget).timed
    if not timed and problem.options.strict:  # Few tiles draw no advice at all.
        timed = Search(problem, THOROUGH).timed
    return timed[0] if timed else None
