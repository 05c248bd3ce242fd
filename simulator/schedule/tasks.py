"""Stages as tasks: a scheduler gives each one whose inputs are ready to a core of its kind."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import simpy

from ascendsim.configs.model import Device
from ascendsim.simulator.pipes.costs import Demand, server_rates
from ascendsim.simulator.pipes.fabric import Fabric
from ascendsim.simulator.pipes.steps import Costed


class Wave(NamedTuple):
    """Equal tasks, one for each of `cores` cores, timed on the pipes beforehand."""

    unit: str
    cores: int
    cycles: float
    rates: Demand  # Of one core, while it runs.
    tasks: float  # How many of PyPTO's tasks each stands for.

    @staticmethod
    def of(costed: Costed, cycles: float, waves: int = 1) -> Wave:
        demand = [0.0, 0.0, 0.0]
        for step, times in costed.steps():
            for server, asked in enumerate(step.cost.demand or ()):
                demand[server] += asked * times / costed.cores / cycles
        stage = costed.stage
        # PyPTO bundles equal vector subgraphs into one task a core, but not cube ones.
        tasks = stage.tiles / costed.cores if stage.unit == "cube" else 1
        return Wave(
            stage.unit,
            costed.cores,
            cycles / waves,
            (demand[0], demand[1], demand[2]),
            tasks / waves,
        )


class Placement(NamedTuple):
    wave: int
    cores: tuple[int, ...]
    start: float
    end: float


@dataclass(slots=True)
class _Pool:
    idle: list[int]
    queue: deque[list[int]] = field(default_factory=deque)  # [wave, tasks not yet started]


class Scheduler:
    """Wave n follows the waves `after[n]`. Without `dispatch`, handing over is free."""

    def __init__(
        self,
        waves: Sequence[Wave],
        after: Sequence[Sequence[int]],
        device: Device,
        dispatch: bool,
        kept: int = 0,
    ) -> None:
        self.waves, self.env, self.kept = waves, simpy.Environment(), kept
        self.placements: list[Placement] = []  # The first `kept`.
        self._capacities = server_rates(device)
        self._fabric = Fabric(self.env, self._capacities)
        self._all_cores = device.cube_cores + device.vector_cores
        self._pools = {
            "cube": _Pool(list(range(device.cube_cores))[::-1]),
            "vector": _Pool(list(range(device.vector_cores))[::-1]),
        }
        runtime = device.runtime
        self._start_cycles = dispatch * device.cycles(1e3 * runtime.task_start_us)
        self._notice_cycles = dispatch * device.cycles(1e3 * runtime.completion_us)
        self._cycles_per_task = dispatch * runtime.scheduler_cycles_per_task / runtime.schedulers
        self._schedulers_free_at = 0.0
        self._waiting = [len(before) for before in after]
        self._running = [wave.cores for wave in waves]
        self._successors: list[list[int]] = [[] for _ in waves]
        for number, before in enumerate(after):
            for other in before:
                self._successors[other].append(number)

    def run(self) -> float:
        """The cycles until the last task's end has been noticed."""
        self._finished_at = 0.0
        for number in [n for n, waiting in enumerate(self._waiting) if not waiting]:
            self._ready(number)
        self.env.run()
        return self._finished_at

    def _ready(self, number: int) -> None:
        wave = self.waves[number]
        pool = self._pools[wave.unit]
        pool.queue.append([number, wave.cores])
        self._hand_out(pool)

    def _hand_out(self, pool: _Pool) -> None:
        while pool.queue and pool.idle:
            entry, now = pool.queue[0], self.env.now
            number, count = entry[0], min(entry[1], len(pool.idle))
            entry[1] -= count
            if not entry[1]:
                pool.queue.popleft()
            cores = tuple(pool.idle.pop() for _ in range(count))
            tasks = self.waves[number].tasks
            free_at = max(now, self._schedulers_free_at)
            self._schedulers_free_at = free_at + count * tasks * self._cycles_per_task
            # A core's later tasks are scheduled while its first one runs.
            wait = (
                free_at
                - now
                + count * min(1, tasks) * self._cycles_per_task
                + tasks * self._start_cycles
            )
            simpy.Timeout(self.env, wait).callbacks.append(partial(self._start, number, cores))

    def _start(self, number: int, cores: tuple[int, ...], _: simpy.Event) -> None:
        wave = self.waves[number]
        pairs = zip(wave.rates, self._capacities, strict=True)
        if any(rate * self._all_cores > capacity for rate, capacity in pairs):
            done = self._fabric.move(wave.cycles, wave.rates, len(cores))
        else:  # It asks for less than its fair share, whatever else runs.
            done = simpy.Timeout(self.env, wave.cycles)
        done.callbacks.append(partial(self._end, number, cores, self.env.now))

    def _end(self, number: int, cores: tuple[int, ...], start: float, _: simpy.Event) -> None:
        now, pool = self.env.now, self._pools[self.waves[number].unit]
        if len(self.placements) < self.kept:
            self.placements.append(Placement(number, cores, start, now))
        pool.idle += reversed(cores)
        self._running[number] -= len(cores)
        if not self._running[number]:
            self._finished_at = max(now + self._notice_cycles, self._schedulers_free_at)
            if self._successors[number]:
                noticed = simpy.Timeout(self.env, self._notice_cycles)
                noticed.callbacks.append(partial(self._release, number))
        self._hand_out(pool)

    def _release(self, number: int, _: simpy.Event) -> None:
        for successor in self._successors[number]:
            self._waiting[successor] -= 1
            if not self._waiting[successor]:
                self._ready(successor)
