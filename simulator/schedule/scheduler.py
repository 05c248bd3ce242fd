"""Gives each task whose inputs are ready to a core of its kind."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.lowering.stacks import Stack
from ascendsim.simulator.pipes.costs import Demand, server_rates
from ascendsim.simulator.pipes.fabric import Stream, set_speeds
from ascendsim.simulator.schedule.tasks import Wave

_SAME_CYCLE = 1e-6  # Rounding must not part tasks that end together.


class Handover(NamedTuple):
    """What passing work from core to core costs, in cycles."""

    scheduling: float  # For which each task holds the schedulers.
    start: float
    notice: float  # From a task's end until others may follow it.
    closing: float  # The same, after the last one.

    @staticmethod
    def of(device: Device, stack: Stack) -> Handover:
        if not stack.dispatches:
            return Handover(0, 0, device.cycles(1e3 * device.launch.barrier_us), 0)
        runtime = device.runtime
        notice = device.cycles(1e3 * runtime.completion_us)
        scheduling = runtime.scheduler_cycles_per_task / runtime.schedulers
        return Handover(scheduling, device.cycles(1e3 * runtime.task_start_us), notice, notice)


@dataclass(slots=True, eq=False)
class Placement:
    """Tasks of one wave that ran side by side."""

    wave: int
    cores: list[int]
    cause: Placement | None  # What they waited for last,
    for_core: bool  # and whether for its cores, or else its results.
    start: float = 0
    freed: float = 0
    end: float = 0


@dataclass(frozen=True, eq=False)
class Schedule:
    waves: Sequence[Wave]
    placements: list[Placement]  # In the order in which they got their cores.
    cycles: float

    def critical_path(self) -> Iterator[tuple[Placement, float, float]]:
        """From the end backwards: each link, its cycles at work, and those that it waited."""
        link: Placement | None = max(self.placements, key=lambda placement: placement.end)
        assert link is not None
        until = link.end
        while link is not None:
            cause = link.cause
            since = 0.0 if cause is None else cause.freed if link.for_core else cause.end
            yield link, until - link.start, link.start - since
            link, until = cause, since


@dataclass(slots=True)
class _Running(Stream):
    """Tasks that ask alike of HBM and L2 keep one pace, so one clock serves them all."""

    clock: float = 0
    ends: list[tuple[float, int, Placement]] = field(default_factory=list)


@dataclass(slots=True)
class _Pool:
    idle: list[int]
    queue: deque[list[int]] = field(default_factory=deque)  # [wave, tasks not yet started]


class Scheduler:
    """`pairs` are (earlier, later) waves. A kernel has too many tasks for simpy's processes, so
    this keeps its own queue of events."""

    def __init__(
        self,
        waves: Sequence[Wave],
        pairs: Iterable[Sequence[int]],
        device: Device,
        handover: Handover,
    ) -> None:
        self._waves, self._handover, self._capacities = waves, handover, server_rates(device)
        cores = {wave.unit: wave.timed.costed.stage.cores for wave in waves}
        self._pools = {unit: _Pool(list(range(n - 1, -1, -1))) for unit, n in cores.items()}
        self._waiting, self._unfinished = [0] * len(waves), [wave.tasks for wave in waves]
        self._successors: list[list[int]] = [[] for _ in waves]
        for earlier, later in pairs:
            self._successors[earlier].append(later)
            self._waiting[later] += 1
        self._now = self._schedulers_free_at = 0.0
        self._events = 0
        self._timers: list[tuple[float, int, bool, Placement]] = []  # To start, or to be noticed.
        self._running: dict[Demand, _Running] = {}
        self._placements: list[Placement] = []

    def run(self) -> Schedule:
        for number in [n for n, waiting in enumerate(self._waiting) if not waiting]:
            self._ready(number, None)
        timers, running = self._timers, self._running
        while timers or running:
            wait = timers[0][0] - self._now if timers else inf
            for stream in running.values():
                if (left := (stream.ends[0][0] - stream.clock) / stream.speed) < wait:
                    wait = left
            self._now += wait
            changed = False
            for stream in list(running.values()):
                stream.clock += stream.speed * wait
                while stream.ends and stream.ends[0][0] <= stream.clock + _SAME_CYCLE:
                    self._end(stream, heappop(stream.ends)[2])
                    changed = True
            while timers and timers[0][0] <= self._now + _SAME_CYCLE:
                _, _, starts, placement = heappop(timers)
                self._start(placement) if starts else self._notice(placement)
                changed |= starts
            if changed:
                set_speeds(running.values(), self._capacities)
        last = max([placement.end for placement in self._placements])
        cycles = max(last + self._handover.closing, self._schedulers_free_at)
        return Schedule(self._waves, self._placements, cycles)

    def _at(self, time: float, starts: bool, placement: Placement) -> None:
        self._events += 1
        heappush(self._timers, (time, self._events, starts, placement))

    def _ready(self, number: int, cause: Placement | None) -> None:
        wave = self._waves[number]
        pool = self._pools[wave.unit]
        pool.queue.append([number, wave.tasks])
        self._hand_out(pool, cause, False)

    def _hand_out(self, pool: _Pool, cause: Placement | None, for_core: bool) -> None:
        handover, queue, idle = self._handover, pool.queue, pool.idle
        while queue and idle:
            entry = queue[0]
            number, count = entry[0], min(entry[1], len(idle))
            entry[1] -= count
            if not entry[1]:
                queue.popleft()
            placement = Placement(number, idle[: -count - 1 : -1], cause, for_core)
            del idle[-count:]
            self._placements.append(placement)
            handovers = self._waves[number].handovers
            free_at = max(self._now, self._schedulers_free_at)
            self._schedulers_free_at = free_at + count * handovers * handover.scheduling
            # A core's later tasks are scheduled while its first one runs.
            scheduled = free_at + count * min(1, handovers) * handover.scheduling
            self._at(scheduled + handovers * handover.start, True, placement)

    def _start(self, placement: Placement) -> None:
        wave, placement.start = self._waves[placement.wave], self._now
        if (stream := self._running.get(wave.rates)) is None:
            stream = self._running[wave.rates] = _Running(wave.rates, 0, 1)
        stream.weight += len(placement.cores)
        self._events += 1
        heappush(stream.ends, (stream.clock + wave.cycles, self._events, placement))

    def _end(self, stream: _Running, placement: Placement) -> None:
        number, wave = placement.wave, self._waves[placement.wave]
        stream.weight -= len(placement.cores)
        if not stream.weight:
            del self._running[stream.rates]
        placement.freed, placement.end = self._now, self._now + wave.tail_cycles
        self._unfinished[number] -= len(placement.cores)
        if self._successors[number] and not self._unfinished[number]:
            self._at(placement.end + self._handover.notice, False, placement)
        pool = self._pools[wave.unit]
        pool.idle += reversed(placement.cores)
        self._hand_out(pool, placement, True)

    def _notice(self, placement: Placement) -> None:
        for successor in self._successors[placement.wave]:
            self._waiting[successor] -= 1
            if not self._waiting[successor]:
                self._ready(successor, placement)
