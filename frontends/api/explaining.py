"""The parts of a report that take further simulations, and so wait until they are read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Array
from ascendsim.ops.rules.advice import SPEED_ADVICE
from ascendsim.ops.stacks.problem import Problem
from ascendsim.reports.summary.records import Run, Timeline
from ascendsim.simulator.schedule.tracks import timeline_of
from ascendsim.simulator.search.next_step import ANOTHER_TILE, next_step
from ascendsim.simulator.search.trial import Trial


class Explains(Protocol):
    def explained(self, run: Run) -> Run: ...
    def timeline(self, most_slices: int) -> Timeline: ...
    def swimlane(self, most_slices: int) -> Timeline | None: ...


@dataclass(frozen=True)
class Explainer:
    problem: Problem
    tile: Tile

    def explained(self, run: Run) -> Run:
        """What is amiss with a tile is told only if another was found to be faster."""
        step, names = next_step(self.problem, self.tile, run), [x.name for x in SPEED_ADVICE.rules]
        kept = (
            x for x in run.findings if step.advice.startswith(ANOTHER_TILE) or x.rule not in names
        )
        return replace(run, next_step=step, findings=tuple(kept))

    def swimlane(self, most_slices: int) -> Timeline | None:
        return None

    def timeline(self, most_slices: int) -> Timeline:
        timing = Trial.of(self.problem, self.tile).folded(self.problem)
        return timeline_of(timing, self.problem.device, most_slices)


@dataclass(frozen=True)
class Simulated:
    run: Run
    outputs: list[Array] | None
    explainer: Explainer
