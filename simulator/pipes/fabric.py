"""HBM and L2 as fluid fair-share servers.

Shares are recomputed whenever a transfer starts or ends. With a FIFO, or a share fixed at the
start, one weighted core would not stand for many equal ones.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import simpy

from ascendsim.simulator.pipes.costs import Demand

_FINISHED_CYCLES = 1e-6  # Rounding must not part transfers that end together.


@dataclass(slots=True)
class Stream:
    """`weight` equal users of the servers."""

    rates: Demand  # Bytes per cycle at full speed.
    weight: int
    speed: float


@dataclass(slots=True)
class _Flow(Stream):
    left_cycles: float  # At full speed.
    done: simpy.Event


class Fabric:
    def __init__(self, env: simpy.Environment, capacities: Demand) -> None:
        self.env, self.capacities = env, capacities
        self._flows: list[_Flow] = []
        self._updated_at: float = 0
        self._alarm: simpy.Event | None = None
        self._alarm_cycles = 0.0
        self._unsettled = False

    def move(self, cycles: float, rates: Demand, weight: int) -> simpy.Event:
        """Starts `weight` equal transfers that would take `cycles` alone."""
        self._advance()
        flow = _Flow(rates, weight, 0, cycles, simpy.Event(self.env))
        self._flows.append(flow)
        self._settle_soon()
        return flow.done

    def _advance(self) -> None:
        if elapsed := self.env.now - self._updated_at:
            self._updated_at = self.env.now
            for flow in self._flows:
                flow.left_cycles -= flow.speed * elapsed

    def _settle_soon(self) -> None:
        """Once for all the transfers that start or end in this instant."""
        if not self._unsettled:
            self._unsettled, self._alarm = True, None
            simpy.Timeout(self.env, 0).callbacks.append(self._settle)

    def _settle(self, _: simpy.Event) -> None:
        self._unsettled = False
        if not (flows := self._flows):
            return
        set_speeds(flows, self.capacities)
        self._alarm_cycles = min([flow.left_cycles / flow.speed for flow in flows])
        self._alarm = simpy.Timeout(self.env, max(0.0, self._alarm_cycles))
        self._alarm.callbacks.append(self._finish)

    def _finish(self, alarm: simpy.Event) -> None:
        if alarm is not self._alarm:
            return
        # By the alarm's own length: late in a long run the clock is too coarse for a short wait.
        elapsed, self._updated_at, running = self._alarm_cycles, self.env.now, []
        for flow in self._flows:
            flow.left_cycles -= flow.speed * elapsed
            if flow.left_cycles > _FINISHED_CYCLES:
                running.append(flow)
            else:
                flow.done.succeed()
        self._flows = running
        self._settle_soon()


def set_speeds(flows: Collection[Stream], capacities: Demand) -> None:
    for flow in flows:
        flow.speed = 1
    for server, capacity in enumerate(capacities):
        asked: float = 0
        for flow in flows:
            asked += flow.rates[server] * flow.speed * flow.weight
        if asked > capacity:
            _share_out(flows, server, capacity)


def _share_out(flows: Collection[Stream], server: int, capacity: float) -> None:
    """Max-min fairness: modest flows get what they ask, and the rest split what is left."""
    users = [flow for flow in flows if flow.rates[server]]
    users.sort(key=lambda flow: flow.rates[server] * flow.speed)
    waiting = sum([flow.weight for flow in users])
    for number, flow in enumerate(users):
        asked = flow.rates[server] * flow.speed
        if asked * waiting > capacity:
            for slowed in users[number:]:
                slowed.speed = capacity / waiting / slowed.rates[server]
            return
        capacity -= asked * flow.weight
        waiting -= flow.weight
