"""A trace on the wall's clock, with its host, its links and its pipeline.

The host issues launches in order, and runs ahead of the die until it reads a result. A collective
holds the die, unless it overlaps: then only what reads its result waits for it, and whatever needs
its ports. Kernels that overlap run likewise, one after another on a second stream.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ascendsim.configs.model import Host
from ascendsim.ops.ir.trace import Issue, Trace
from ascendsim.simulator.schedule.pipeline import Span, Task, pipelined, step_us_of
from ascendsim.simulator.schedule.timing import Timing

_SECOND_STREAM = frozenset({"second stream"})  # It is held as a port is.


class Cost(NamedTuple):
    """Of one launch."""

    run_us: float
    ports: frozenset[Hashable] | None = None  # Those of a collective.


class Played(NamedTuple):
    place: int  # Of its launch in the trace.
    called_us: float
    issued_us: float
    start_us: float
    end_us: float


@dataclass(frozen=True)
class Split:
    """Parts that add up to a step. With a pipeline, they are the mean of its stages."""

    compute_us: float
    communication_us: float  # For which the die waits, and does nothing else.
    host_us: float  # Likewise.
    bubble_us: float  # The die waits for another stage.


@dataclass(frozen=True)
class StepTime:
    step_us: float
    host_busy_us: float  # Mostly while the die works too.
    split: Split


def costs_of(timings: Sequence[Timing], clock_mhz: float) -> list[Cost]:
    return [Cost(x.cycles / clock_mhz, x.links.ports if x.links else None) for x in timings]


def issue_us(host: Host) -> dict[Issue, float]:
    return {
        Issue.CALL: host.call_us + host.launch_us,
        Issue.BACKWARD: max(host.call_us, host.launch_us),
        Issue.FURTHER: host.launch_us,
        Issue.TRITON: host.triton_call_us + host.launch_us,
        Issue.COLLECTIVE: host.collective_call_us + host.launch_us,
        Issue.REPLAY: host.replay_us,
        Issue.CAPTURED: 0,
    }


class Playing:
    """Some parts of a trace, on a die and a host that are idle when they begin."""

    def __init__(self, trace: Trace, costs: Sequence[Cost], host: Host) -> None:
        self._trace, self._costs, self._issue_us = trace, costs, issue_us(host)
        self.host_us = self.die_us = self.done_us = 0.0  # Until when each is busy.
        self.issuing_us = self.compute_us = self.communication_us = 0.0
        self._ports_us = defaultdict[Hashable, float](float)
        # By storage, for results that overlap: when each is there, and whether links bring it.
        self._arriving: dict[int, tuple[float, bool]] = {}

    def play(self, parts: Sequence[int]) -> Iterator[Played]:
        """A launch that runs several times in a row is one long entry."""
        for place in self._trace.sequence(parts):
            launch, (run_us, ports) = self._trace.launches[place], self._costs[place]
            if launch.follows_read:
                self.host_us = max(self.host_us, self.die_us)
            call_us, called_us = self._issue_us[launch.issue], self.host_us
            self.issuing_us += call_us * launch.times
            self.host_us += call_us * launch.times
            start_us = free_us = max(self.die_us, called_us + call_us)
            is_collective = awaits_links = bool(ports)
            if self._arriving:
                touched = (x.storage for x in launch.reads + launch.writes if x)
                arrivals = filter(None, map(self._arriving.get, touched))
                start_us, awaits_links = max([(free_us, is_collective), *arrivals])
            ports = _SECOND_STREAM if launch.overlaps and ports is None else ports
            if ports:
                start_us = max(start_us, *(self._ports_us[port] for port in ports))
            end_us = max(start_us + run_us * launch.times, self.host_us + run_us)
            self.done_us = max(self.done_us, end_us)
            self._ports_us.update(dict.fromkeys(ports or (), end_us))
            if launch.overlaps:
                self._arriving |= {x.storage: (end_us, is_collective) for x in launch.writes if x}
            else:
                self.die_us = end_us
                waited_us, ran_us = start_us - free_us, run_us * launch.times
                on_links_us = waited_us * awaits_links + ran_us * is_collective
                self.communication_us += on_links_us
                self.compute_us += waited_us + ran_us - on_links_us
            yield Played(place, called_us, self.host_us, start_us, end_us)


class Clock:
    """A whole step. Each stage's forward and backward work is played once, whatever its count."""

    def __init__(self, trace: Trace, costs: Sequence[Cost], host: Host) -> None:
        self._trace, self._costs, self._host = trace, costs, host
        self.lead_us = host.server_step_us * trace.is_served
        self._played = cache(self._play)

    def playing(self) -> Playing:
        return Playing(self._trace, self._costs, self._host)

    def _play(self, parts: tuple[int, ...]) -> Playing:
        playing = self.playing()
        for _ in playing.play(parts):
            pass
        return playing

    def _span(self, parts: tuple[int, ...]) -> Span:
        playing = self._played(parts)
        return Span(self.lead_us, max(playing.die_us, playing.host_us), playing.done_us)

    def tasks(self, most_micro_batches: int) -> list[Task]:
        pipeline = self._trace.pipeline
        count = min(pipeline.micro_batches, most_micro_batches)
        return pipelined(pipeline._replace(micro_batches=count), self._span)

    def step_time(self) -> StepTime:
        pipeline = self._trace.pipeline
        step_us = step_us_of(pipeline, self._span)
        host_busy_us = compute_us = communication_us = busy_us = 0.0
        for parts, share in pipeline.runs():
            playing, span = self._played(parts), self._span(parts)
            host_busy_us += share * (self.lead_us + playing.issuing_us)
            compute_us += share * playing.compute_us
            communication_us += share * playing.communication_us
            busy_us += share * (span.lead_us + span.busy_us)
        host_us, rest_us = busy_us - compute_us - communication_us, max(0, step_us - busy_us)
        if len(pipeline.stages) == 1:  # What is left is the end of a collective that overlapped.
            communication_us, rest_us = communication_us + rest_us, 0
        return StepTime(
            step_us, host_busy_us, Split(compute_us, communication_us, max(0, host_us), rest_us)
        )
