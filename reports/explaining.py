"""The parts of a report that take further simulations, and so wait until they are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Array
from ascendsim.reports.next_step import next_step
from ascendsim.reports.records import NextStep, Run, Timeline
from ascendsim.reports.tracks import timeline_of
from ascendsim.simulator.search.problem import Problem
from ascendsim.simulator.search.trial import Trial


class Explains(Protocol):
    def next_step(self, run: Run) -> NextStep | None: ...
    def timeline(self, most_slices: int) -> Timeline: ...


@dataclass(frozen=True)
class Explainer:
    problem: Problem
    tile: Tile

    def next_step(self, run: Run) -> NextStep:
        return next_step(self.problem, self.tile, run)

    def timeline(self, most_slices: int) -> Timeline:
        timing = Trial.of(self.problem, self.tile).folded(self.problem)
        return timeline_of(timing, self.problem.device, most_slices)


@dataclass(frozen=True)
class Simulated:
    run: Run
    outputs: list[Array] | None
    explainer: Explainer
