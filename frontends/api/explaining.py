"""The parts of a report that take further simulations, and so wait until they are read."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ascendsim.api.advising import Rerun, next_steps
from ascendsim.ops.rules.advice import SPEED_ADVICE
from ascendsim.ops.stacks.problem import OpKernel
from ascendsim.reports.summary.lines import listing_of
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.schedule.launches import Timed, lowered, timed
from ascendsim.simulator.schedule.step_tracks import step_timeline
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.tracks import Timeline, swimlane_of, timeline_of
from ascendsim.simulator.search.next_step import NextStep, next_step


class Explainer:
    """With no `rerun`, a report suggests no next step."""

    def __init__(self, timed: Timed, rerun: Rerun | None) -> None:
        self.trace, self.device = replace(timed.trace, arrays=None), timed.device
        self._rerun = rerun
        is_as_shown = set(timed.trace.counts) <= {1} and not timed.trace.options.exact
        self._known = timed.whole if is_as_shown else None

    def __getstate__(self) -> dict[str, Any]:
        """Timing it again is quicker than sending its timing to another process."""
        return vars(self) | {"_known": None}

    @property
    def _timing(self) -> Timing:
        self._known = self._known or timed(self.trace.folded().once(), self.device).whole
        return self._known

    def explained(self, run: Run) -> Run:
        kernel = self.trace.alone
        if not (isinstance(kernel, OpKernel) and kernel.tile):
            lines = (line for kernel in self.trace.kernels for line in kernel.lines.values())
            best, *later = self._next_steps(run) or [None]
            return replace(run, listing=listing_of(lines), next_step=best, later_steps=tuple(later))
        step, is_a_tile = (
            next_step(kernel.problem, kernel.tile, self._timing) if self._rerun else (None, False)
        )
        # What is amiss with a tile is told only if another was found to be faster.
        untold = [] if is_a_tile else [rule.name for rule in SPEED_ADVICE.rules]
        kept = tuple(finding for finding in run.findings if finding.rule not in untold)
        return replace(run, next_step=step, findings=kept)

    def _next_steps(self, run: Run) -> list[Any]:
        kernel = self.trace.alone
        if not (self._rerun and kernel and kernel.lines and kernel.choices is None):
            return []
        own = Timed(
            trace := self.trace.folded(), lowered(trace, self.device), [self._timing], self.device
        )
        return next_steps(own, run, self._rerun) or [NextStep("nothing")]

    def timeline(self, most_slices: int) -> Timeline:
        return timeline_of(self._timing, self.device, most_slices)

    def step_timeline(self, most_launches: int) -> Timeline:
        return step_timeline(timed(self.trace, self.device), most_launches)

    def swimlane(self, most_slices: int) -> Timeline | None:
        # A Triton launch has no tasks: its blocks are on the timeline.
        has_lines = any(x.lines and x.options.runtime != "triton" for x in self.trace.kernels)
        return swimlane_of(self._timing, self.device, most_slices) if has_lines else None
