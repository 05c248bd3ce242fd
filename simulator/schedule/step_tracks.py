"""A bounded picture of a step on the wall's clock: its host, blocks, kernels and pipes."""

from __future__ import annotations

from itertools import groupby, islice

from ascendsim.simulator.schedule.launches import Timed
from ascendsim.simulator.schedule.step import played
from ascendsim.simulator.schedule.totals import totals_of
from ascendsim.simulator.schedule.tracks import Label, Timeline, TrackWriter


def step_timeline(timed: Timed, most_launches: int) -> Timeline:
    """A pipe's slice is as long as the pipe is busy in that kernel, and ends with the kernel."""
    trace, device = timed.trace, timed.device
    writer, shown = TrackWriter(device), list(islice(played(timed), most_launches))
    distinct = {id(timing): timing for timing in timed.timings}
    busy_cycles = {key: totals_of(timing, device).busy for key, timing in distinct.items()}

    def add(lane: str, label: Label, start_us: float, end_us: float) -> None:
        if end_us > start_us:
            span = start_us * device.clock_mhz, end_us * device.clock_mhz
            writer.add(("step", 0, 0, lane), 1, label, *span)

    add("host", Label("prepare the step", "", ""), 0, shown[0].called_us)
    for layer, group in groupby(shown, lambda x: trace.launches[x.place].layer):
        own = list(group)
        add("blocks", Label(layer or "(outside)", "", ""), own[0].start_us, own[-1].end_us)
    for x in shown:
        launch = trace.launches[x.place]
        label = Label(launch.name, "", launch.kernel.call)
        add("host", Label(launch.issue.value.format(launch.name), "", ""), x.called_us, x.issued_us)
        add("kernels", label, x.start_us, x.end_us)
        for pipe, cycles in busy_cycles[id(timed.timings[x.place])].items():
            busy_us = cycles * launch.times / device.clock_mhz
            add(pipe, label, max(x.start_us, x.end_us - busy_us), x.end_us)
    left_out = f"Only the first {most_launches:,} launches are shown."
    return writer.timeline(left_out * (sum(1 for _ in trace.sequence()) > most_launches))
