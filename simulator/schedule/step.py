"""A trace on the wall's clock: the host issues launches in order, and runs ahead of the die."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ascendsim.configs.model import Host
from ascendsim.ops.ir.trace import Issue
from ascendsim.simulator.schedule.launches import Timed


class Played(NamedTuple):
    place: int  # Of its launch in the trace.
    called_us: float
    issued_us: float
    start_us: float
    end_us: float


@dataclass(frozen=True)
class StepTime:
    step_us: float
    host_us: float  # For which the host is busy, mostly while the die works too.


def _issue_us(host: Host) -> dict[Issue, float]:
    return {
        Issue.CALL: host.call_us + host.launch_us,
        Issue.FURTHER: host.launch_us,
        Issue.TRITON: host.triton_call_us + host.launch_us,
        Issue.REPLAY: host.replay_us,
        Issue.CAPTURED: 0,
    }


def played(timed: Timed) -> Iterator[Played]:
    """Every launch as it runs. One that runs several times in a row is one long entry."""
    trace, device = timed.trace, timed.device
    issue_us = _issue_us(device.host)
    costs = [
        (issue_us[launch.issue], timing.cycles / device.clock_mhz, launch.times)
        for launch, timing in zip(trace.launches, timed.timings, strict=True)
    ]
    host_us = die_us = device.host.server_step_us * trace.is_served
    for place in trace.sequence():
        issue, run, times = costs[place]
        called_us, host_us = host_us, host_us + issue * times
        start_us = max(die_us, called_us + issue)
        die_us = max(start_us + run * times, host_us + run)
        yield Played(place, called_us, host_us, start_us, die_us)


def step_time(timed: Timed) -> StepTime:
    *_, last = played(timed)
    return StepTime(last.end_us, last.issued_us)
