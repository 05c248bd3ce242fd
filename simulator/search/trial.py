"""One tile of a problem, lowered and costed, and what can be said of it before it is run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Program
from ascendsim.ops.stacks.problem import Problem
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.steps import Costed, walk_steps
from ascendsim.simulator.schedule.tasks import Round
from ascendsim.simulator.schedule.timing import Timing, cost_program, time_program
from ascendsim.simulator.search.bounds import launch_cycles, least_of_stages, lower_bound_cycles

_MANY_WAVES = 8
_BUSY_CUBE = 0.75  # With the cube this busy, the candidates are seldom beaten by much.


@dataclass(frozen=True, slots=True)
class Trial:
    """A tile, lowered and costed."""

    tile: Tile
    program: Program
    rounds: list[list[Round]]  # For each group of stages.

    @staticmethod
    def of(problem: Problem, tile: Tile) -> Trial:
        program = problem.program(tile)
        return Trial(tile, program, cost_program(program, problem.device, problem.options))

    @property
    def stages(self) -> list[Costed]:
        return [costed for group in self.rounds for costed, _ in group]

    def bound_cycles(self, problem: Problem) -> float:
        return lower_bound_cycles(
            self.program, list(chain.from_iterable(self.rounds)), problem.device, problem.options
        )

    def folded(self, problem: Problem, record: bool = False) -> Timing:
        options = (
            replace(problem.options, exact=False) if problem.options.exact else problem.options
        )
        return time_program(self.program, self.rounds, problem.device, options, record=record)

    def outlook_cycles(self, problem: Problem) -> tuple[float, float]:
        """The best that it can hope for with its single buffers, and what is likely."""
        launch = launch_cycles(
            self.program, list(chain.from_iterable(self.rounds)), problem.device, problem.options
        )
        in_turns = least_of_stages(self.program, (x.cycles_taking_turns() for x in self.stages))
        hoped = max(self.bound_cycles(problem), launch + in_turns)
        return hoped, hoped + sum(map(_fill_and_drain_cycles, self.stages))


def _fill_and_drain_cycles(costed: Costed) -> float:
    """Roughly: half of one of each step has nothing to overlap with."""
    return sum(step.cost.cycles for step, _ in walk_steps(costed.bodies[0])) / 2


def is_settled(problem: Problem, trial: Trial, timing: Timing) -> bool:
    """The candidates are made for long runs of full transfers. In short or ragged runs the last
    wave and the bursts decide, and a neighbour may well be better."""
    if problem.rules.written:  # Its runs take too long to try many unasked.
        return True
    if not timing.in_turn or not timing.stages:
        return not timing.stages
    main = max(timing.stages, key=lambda stage: stage.cycles).costed
    multiplying = sum(s.cost.cycles * n for s, n in main.steps() if s.instruction.pipe == "CUBE")
    if multiplying > _BUSY_CUBE * main.stage.cores * (timing.cycles - timing.launch_cycles):
        return True
    transfers = [(step.cost, times) for step, times in main.steps() if step.rates]
    held = sum(cost.cycles * times for cost, times in transfers)
    ideal = sum(cost.ideal_cycles * times for cost, times in transfers)
    hbm_bytes = sum(cost.hbm_bytes * times for cost, times in transfers)
    floor = timing.launch_cycles + hbm_bytes / server_rates(problem.device)[0]
    if timing.cycles < 1.06 * floor:
        return True
    long_run = main.stage.tiles >= _MANY_WAVES * main.stage.cores and held < 1.15 * ideal
    return long_run and timing.cycles < 1.12 * trial.bound_cycles(problem)
