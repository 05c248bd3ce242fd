"""Gives each task whose inputs are ready to a core of its kind."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf

from ascendsim.configs.model import Device
from ascendsim.ops.stacks.stack import Handover
from ascendsim.simulator.pipes.costs import Demand, server_rates
from ascendsim.simulator.pipes.fabric import Stream, set_speeds
from ascendsim.simulator.pipes.stage import DeadlockError
from ascendsim.simulator.schedule.tasks import Bundle, Wave

_SAME_CYCLE = 1e-6  # Rounding must not part tasks that end together.


@dataclass(slots=True, eq=False)
class Placement:
    """Equal tasks that ran side by side."""

    wave: int
    bundle: Bundle
    cores: list[int]
    helpers: list[int]  # The vector cores that they take beside.
    cause: Placement | None  # The tasks that these waited for last.
    for_core: bool  # Whether they waited for the cause's cores, and not for its results.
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
    queue: deque[tuple[int, Bundle]] = field(default_factory=deque)  # Bundles, each with its wave.
    started: int = 0  # How many of the first bundle's tasks have started.

    def take(self, count: int) -> list[int]:
        return [self.idle.pop() for _ in range(count)]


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
        cores = {"cube": device.cube_cores, "vector": device.vector_cores}
        cores |= {wave.unit: wave.bundles[0].timed.costed.stage.cores for wave in waves}
        self._pools = {unit: _Pool(list(range(n - 1, -1, -1))) for unit, n in cores.items()}
        self._waiting = [0] * len(waves)
        self._unfinished = [sum([bundle.tasks for bundle in wave.bundles]) for wave in waves]
        self._successors: list[list[int]] = [[] for _ in waves]
        for earlier, later in pairs:
            self._successors[earlier].append(later)
            self._waiting[later] += 1
        self._now = self._dispatched_at = self._settled_at = 0.0
        # The schedulers may put off the rest of their work for one task on each core.
        self._backlog = sum(cores.values()) * (handover.scheduling - handover.dispatch)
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
        if left := sum(self._unfinished):
            raise DeadlockError(
                f"deadlock: {left:,} tasks never ran, for want of an input or of cores. This is a "
                "fault in ascendsim or in the device's core counts."
            )
        last = max([placement.end for placement in self._placements])
        cycles = max(last + self._handover.closing, self._settled_at - self._backlog)
        return Schedule(self._waves, self._placements, cycles)

    def _at(self, time: float, starts: bool, placement: Placement) -> None:
        self._events += 1
        heappush(self._timers, (time, self._events, starts, placement))

    def _ready(self, number: int, cause: Placement | None) -> None:
        wave = self._waves[number]
        self._pools[wave.unit].queue += [(number, bundle) for bundle in wave.bundles]
        self._hand_out(cause, False)

    def _hand_out(self, cause: Placement | None, for_core: bool) -> None:
        """A cube task that waits for vector cores gets them before any vector task does."""
        cube, vector = self._pools["cube"], self._pools["vector"]
        for pool in (cube, vector):
            while pool.queue and pool.idle:
                number, bundle = pool.queue[0]
                count = min(bundle.tasks - pool.started, len(pool.idle))
                if bundle.helpers and not (count := min(count, len(vector.idle) // bundle.helpers)):
                    return
                pool.started += count
                if pool.started == bundle.tasks:
                    pool.queue.popleft()
                    pool.started = 0
                cores, helpers = pool.take(count), vector.take(count * bundle.helpers)
                self._dispatch(Placement(number, bundle, cores, helpers, cause, for_core))

    def _dispatch(self, placement: Placement) -> None:
        self._placements.append(placement)
        handover, count, repeats = self._handover, len(placement.cores), placement.bundle.repeats
        begun = max(self._now, self._dispatched_at, self._settled_at - self._backlog)
        self._dispatched_at = begun + count * handover.dispatch
        self._settled_at = max(self._now, self._settled_at) + count * repeats * handover.scheduling
        # Cores that were started one after another also end so, and do not queue again.
        sent = begun + handover.dispatch if placement.for_core else self._dispatched_at
        each = handover.dispatch + handover.start + handover.setup
        self._at(sent - handover.dispatch + repeats * each, True, placement)

    def _start(self, placement: Placement) -> None:
        bundle, placement.start = placement.bundle, self._now
        if (stream := self._running.get(bundle.rates)) is None:
            stream = self._running[bundle.rates] = _Running(bundle.rates, 0, 1)
        stream.weight += len(placement.cores)
        self._events += 1
        heappush(
            stream.ends, (stream.clock + bundle.cycles * bundle.repeats, self._events, placement)
        )

    def _end(self, stream: _Running, placement: Placement) -> None:
        number = placement.wave
        stream.weight -= len(placement.cores)
        if not stream.weight:
            del self._running[stream.rates]
        placement.freed, placement.end = self._now, self._now + placement.bundle.tail_cycles
        self._unfinished[number] -= len(placement.cores)
        if self._successors[number] and not self._unfinished[number]:
            self._at(placement.end + self._handover.notice, False, placement)
        self._pools[self._waves[number].unit].idle += reversed(placement.cores)
        self._pools["vector"].idle += reversed(placement.helpers)
        self._hand_out(placement, True)

    def _notice(self, placement: Placement) -> None:
        for successor in self._successors[placement.wave]:
            self._waiting[successor] -= 1
            if not self._waiting[successor]:
                self._ready(successor, placement)
