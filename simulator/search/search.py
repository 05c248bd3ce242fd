"""Searches the legal tiles within a budget: candidates, a coarse grid, and then the neighbours of
the best, all pruned by bounds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from math import inf, prod
from time import monotonic
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.trace import Kernel, Trace
from ascendsim.ops.rules.judgement import refuses
from ascendsim.ops.stacks.problem import OpKernel, Problem
from ascendsim.ops.stacks.spaces import space_of
from ascendsim.simulator.pipes.steps import walk_steps
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.launches import cycles_alone, searched
from ascendsim.simulator.schedule.timing import TIED_WITHIN, Timing
from ascendsim.simulator.search.trial import Trial, is_settled

_CLEAN_WITHIN = 0.004  # A tile with no warnings is preferred at this price.
_WORSE_IN_A_ROW, _RIVALS = 2, 3
_SPARE_PLACES, _FEW_TILES_TRIED = 5, 12


class Budget(NamedTuple):
    rounds: int  # Of climbing to neighbours.
    gain: float  # A tile that can gain no more than this is passed over.
    simulations: int  # In each round.
    seeds: int = 1  # How many of the best have their neighbours tried.
    # With any, a grid and tiles that warn are tried too. It counts the instructions that are
    # lowered, and not seconds, so that every machine finds the same tile.
    effort: int = 0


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
        is_brief = problem.call.op.takes_first_tile and not self._whole
        self._visit([*self._space.candidates()[: 1 if is_brief else None], *filter(None, [own])])
        if self._whole:
            self._visit(sorted(self._space.grid(), key=self._space.rough_cycles), budget.effort)
        for done in range(1, budget.rounds + 1):
            if progress:
                progress(done, budget.rounds + 1)
            if (
                is_brief
                or not self.timed
                or (not self._whole and is_settled(problem, *self.timed[0]))
            ):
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

    def _keep_to_few_tiles(self) -> None:
        """Passes over tiles so many that PyPTO's compile may hang. Where no runtime makes tasks of
        them there is no such limit, so only a thorough search does it, and only if it is free."""
        best = self.timed[: self.top]
        if not any(self.problem.rules.is_too_many(trial.tile) for trial, _ in best):
            return
        if not (self._whole or best[0][1].as_tasks):
            return
        every, self.timed = (
            self.timed,
            [x for x in self.timed if not self.problem.rules.is_too_many(x[0].tile)],
        )
        few = (
            tile
            for tile in sorted(self._space.grid(), key=self._space.rough_cycles)
            if not self.problem.rules.is_too_many(tile)
        )
        self._visit(islice(filter(self.problem.is_clean, few), _FEW_TILES_TRIED))
        price = inf if every[0][1].as_tasks else 1 + TIED_WITHIN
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
            hoped, likely = trial.outlook_cycles(problem)
            # Of two that are about as fast, the one that PyPTO can compile is tried first.
            likely *= 1 + _CLEAN_WITHIN * problem.rules.is_too_many(tile)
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
            warnings = problem.tile_findings(trial.tile) + problem.advice(trial.tile)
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


def with_tile(kernel: Kernel) -> Kernel:
    """An op whose tile is free gets its stack's, or else a good one. It keeps None if none fits."""
    if not isinstance(kernel, OpKernel) or not kernel.is_free or kernel.tile is not None:
        return kernel
    asked = kernel.problem
    if refuses(asked.rules.call_findings, asked.options):
        return kernel
    tiling = asked.stack.tiling(asked.call, asked.device, asked.options)
    problem, tile = asked.under(tiling.options), tiling.tile
    if tile is None and tiling.ranked_under:
        tile = _likeliest_tile(problem.under(tiling.ranked_under))
    if tile is not None and (tile := problem.as_written(tile)):
        return problem.kernel(tile, is_free=True)
    ranked_under = tiling.ranked_under or tiling.options
    ranking = problem.under(replace(ranked_under, force=problem.options.force))
    if (chosen := choose_tile(ranking)) is None:
        return kernel
    if ranking is problem:
        return kernel_of(problem, *chosen)
    return problem.kernel(chosen[0].tile, is_free=True)


def _likeliest_tile(problem: Problem) -> Tile | None:
    """A library tiles by rules. A search for the fastest tile would take several times as long,
    and be no nearer to it."""
    outlooks: list[tuple[float, float, Trial]] = []
    worse, last_size = 0, 0.0
    for tile in space_of(problem).candidates():
        # Vector tiles come in runs of shrinking ones, along which the time has one trough.
        size = inf if isinstance(tile, CubeTile) else prod(tile)
        worse, last_size = worse * (size < last_size), size
        if worse < _WORSE_IN_A_ROW:
            hoped, likely = (trial := Trial.of(problem, tile)).outlook_cycles(problem)
            worse = (worse + 1) * any(x[0] < likely for x in outlooks)
            outlooks.append((likely, hoped, trial))
    best, least = None, inf
    for _, hoped, trial in sorted(outlooks, key=lambda x: x[0])[:_RIVALS]:
        if hoped < least * (1 - TIED_WITHIN):
            cycles = trial.folded(problem).cycles if len(outlooks) > 1 else 0
            best, least = (trial.tile, cycles) if cycles < least else (best, least)
    return best


def kernel_of(problem: Problem, trial: Trial, timing: Timing) -> OpKernel:
    kernel = problem.kernel(trial.tile, is_free=True)
    searched[kernel] = timing
    return kernel


def with_best_tiles(trace: Trace, device: Device, budget_s: float) -> Trace:
    """Gives each op its best tile, the costliest first, for as long as the budget lasts."""
    end, best = monotonic() + budget_s, dict[Kernel, Kernel]()
    cycles = {x: cycles_alone(x, device) for x in trace.kernels if isinstance(x, OpKernel)}
    for kernel in sorted(cycles, key=lambda x: -cycles[x] * trace.kernels[x]):
        # The library launches cores by its own rule, and a better tile may want fewer.
        options = replace(kernel.options, form=None, cores=trace.options.cores)
        problem = kernel.problem.under(options) if kernel.options.form else kernel.problem
        found = monotonic() < end and choose_tile(problem, THOROUGH)
        if found and found[1].cycles < cycles[kernel]:
            best[kernel] = kernel_of(problem, *found)
    return trace.with_kernels(lambda kernel: best.get(kernel, kernel))
