"""The tile that is used when none is asked for: the best of a few, found within milliseconds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress
from math import inf

from ascendsim.ops.options import Tile
from ascendsim.ops.problem import Problem
from ascendsim.simulator.costs import capacities
from ascendsim.simulator.run import Trial
from ascendsim.simulator.steps import Costed, walk_steps
from ascendsim.simulator.tile_spaces import TileSpace, space_of
from ascendsim.simulator.timeline import Timing, overhead_cycles

_SIMULATED_EACH_ROUND = 4
_NOT_WORTH_SIMULATING = 0.02  # A tile that can gain no more than this is passed over.
_MANY_WAVES = 8
_BUSY_CUBE = 0.75  # With the cube this busy, the candidates are seldom beaten by much.


def _cycles_taking_turns(costed: Costed) -> float:
    """The users of a buffer with one slot cannot overlap. This is the longest of their queues."""
    queues = [0.0] * len(costed.stage.buffers)
    for step, times in costed.steps():
        for buffer in set(step.uses):
            queues[buffer] += step.cost.cycles * times
    single = [len(buffer.addresses) == 1 for buffer in costed.stage.buffers]
    return max(compress(queues, single), default=0) / costed.cores


def _fill_and_drain_cycles(costed: Costed) -> float:
    """Roughly: half of one of each step has nothing to overlap with."""
    return sum(step.cost.cycles for step, _ in walk_steps(costed.bodies[0])) / 2


@dataclass(slots=True)
class _Choice:
    problem: Problem
    space: TileSpace
    thorough: bool  # Whether it foresees what single buffers, fill and drain cost.
    best: tuple[Trial, Timing] | None = None
    seen: set[Tile] = field(default_factory=set)

    def _ranked(self, trials: list[Trial], limit: float) -> list[tuple[float, Trial]]:
        """Those that may beat `limit`, likeliest first, each with the best that it can hope for."""
        problem, ranked = self.problem, []
        for trial in trials:
            hoped = likely = trial.bound_cycles(problem)
            if self.thorough:
                launch = overhead_cycles(trial.stages, problem.device, problem.options)
                hoped = max(hoped, launch + sum(map(_cycles_taking_turns, trial.stages)))
                likely = hoped + sum(map(_fill_and_drain_cycles, trial.stages))
            if hoped < limit:
                ranked.append((likely, hoped, trial))
        return [(hoped, trial) for _, hoped, trial in sorted(ranked, key=lambda entry: entry[0])]

    def consider(self, tiles: Iterable[Tile]) -> bool:
        """Whether one of them is clearly better than the best so far."""
        problem, trials = self.problem, []
        limit = before = self.best[1].cycles * (1 - _NOT_WORTH_SIMULATING) if self.best else inf
        for tile in tiles:
            key = self.space.canonical(tile)
            if key not in self.seen and self.space.quick_bound_cycles(tile) < limit:
                self.seen.add(key)
                trials.append(Trial.of(problem, tile))
        if problem.options.strict:
            quiet = [trial for trial in trials if not problem.advice(trial.tile, trial.program)]
            trials = quiet if quiet or self.best else trials
        for bound, trial in self._ranked(trials, limit)[:_SIMULATED_EACH_ROUND]:
            if bound < limit:
                timing = trial.folded(problem)
                if self.best is None or timing.cycles < self.best[1].cycles:
                    self.best, limit = (trial, timing), timing.cycles * (1 - _NOT_WORTH_SIMULATING)
        return self.best is not None and self.best[1].cycles < before


def _is_settled(problem: Problem, trial: Trial, timing: Timing) -> bool:
    """The candidates are made for long runs of full transfers. In short or ragged runs the last
    wave and the bursts decide, and a neighbour may well be better."""
    if not timing.stages:
        return True
    main = max(timing.stages, key=lambda stage: stage.cycles).costed
    multiplying = sum(s.cost.cycles * n for s, n in main.steps() if s.instruction.pipe == "CUBE")
    if multiplying > _BUSY_CUBE * main.stage.cores * (timing.cycles - timing.launch_cycles):
        return True
    transfers = [(step.cost, times) for step, times in main.steps() if step.rates]
    held = sum(cost.cycles * times for cost, times in transfers)
    ideal = sum(cost.ideal_cycles * times for cost, times in transfers)
    hbm_bytes = sum(cost.hbm_bytes * times for cost, times in transfers)
    floor = timing.launch_cycles + hbm_bytes / capacities(problem.device)[0]
    if timing.cycles < 1.06 * floor:
        return True
    long_run = main.stage.tiles >= _MANY_WAVES * main.stage.cores and held < 1.15 * ideal
    return long_run and timing.cycles < 1.12 * trial.bound_cycles(problem)


def choose_tile(problem: Problem, climbs: int = 4) -> tuple[Trial, Timing] | None:
    """The best candidate, or with `climbs` a better neighbour. None if no tile is legal."""
    choice = _Choice(problem, space_of(problem), thorough=climbs > 0)
    choice.consider(problem.candidates())
    for _ in range(climbs):
        if choice.best is None or _is_settled(problem, *choice.best):
            break
        if not choice.consider(
            filter(problem.is_clean, choice.space.neighbours(choice.best[0].tile))
        ):
            break
    return choice.best
