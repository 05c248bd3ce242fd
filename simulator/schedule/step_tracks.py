"""A bounded picture of a step on the wall's clock: its host, blocks, kernels, pipes and links."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, islice

from ascendsim.simulator.pipes.links import LinkTiming
from ascendsim.simulator.schedule.launches import Timed
from ascendsim.simulator.schedule.pipeline import Task
from ascendsim.simulator.schedule.step import Clock, Played, costs_of
from ascendsim.simulator.schedule.totals import totals_of
from ascendsim.simulator.schedule.tracks import Label, Timeline, TrackWriter, link_lane

_MOST_MICRO_BATCHES = 64


class _Lanes:
    """A track's `core` is its stage of the pipeline."""

    def __init__(self, timed: Timed) -> None:
        self.writer, self._timed = TrackWriter(timed.device), timed
        distinct = {id(timing): timing for timing in timed.timings if not timing.links}
        self._busy = {key: totals_of(x, timed.device).busy for key, x in distinct.items()}
        self._task = Task(0, (), 0, 0)

    def _add(self, lane: str, name: str, start_us: float, end_us: float, call: str = "") -> None:
        if end_us > start_us:
            span = (
                (self._task.start_us + us) * self._timed.device.clock_mhz
                for us in (start_us, end_us)
            )
            self.writer.add(("step", self._task.stage, 0, lane), 1, Label(name, "", call), *span)

    def add(self, task: Task, shown: Sequence[Played], lead_us: float) -> None:
        self._task, launches = task, self._timed.trace.launches
        self._add("host", "prepare the step", -lead_us, 0)
        in_turn = (x for x in shown if not launches[x.place].overlaps)
        for layer, group in groupby(in_turn, lambda x: launches[x.place].layer):
            own = list(group)
            self._add("blocks", layer or "(outside)", own[0].start_us, own[-1].end_us)
        for x in shown:
            launch, timing = launches[x.place], self._timed.timings[x.place]
            self._add("host", launch.issue.value.format(launch.name), x.called_us, x.issued_us)
            lane = "overlapped" if launch.overlaps else "kernels"
            self._add(lane, launch.name, x.start_us, x.end_us, launch.kernel.call)
            if timing.links:
                self._add_links(timing.links, x.start_us)
            for pipe, cycles in self._busy.get(id(timing), {}).items():
                busy_us = cycles * launch.times / self._timed.device.clock_mhz
                self._add(pipe, launch.name, max(x.start_us, x.end_us - busy_us), x.end_us)

    def _add_links(self, links: LinkTiming, start_us: float) -> None:
        start_us += links.start_us
        for x in links.crossings:
            self._add(link_lane(x.level), x.name, start_us + x.start_us, start_us + x.end_us)


def step_timeline(timed: Timed, most_launches: int) -> Timeline:
    """A pipe's slice is as long as the pipe is busy in that kernel, and ends with the kernel."""
    trace, lanes, left = timed.trace, _Lanes(timed), most_launches
    clock = Clock(trace, costs_of(timed.timings, timed.device.clock_mhz), timed.device.host)
    for task in sorted(clock.tasks(_MOST_MICRO_BATCHES), key=lambda x: x.start_us):
        shown = list(islice(clock.playing().play(task.parts), left))
        lanes.add(task, shown, clock.lead_us * bool(shown))
        left -= len(shown)
    if not left:
        return lanes.writer.timeline(f"Only the first {most_launches:,} launches are shown.")
    shortened = f"The step is drawn with only {_MOST_MICRO_BATCHES} micro-batches."
    return lanes.writer.timeline(shortened * (trace.pipeline.micro_batches > _MOST_MICRO_BATCHES))
