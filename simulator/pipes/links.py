"""Times one collective on a die's links. Its pieces are simpy processes that queue for ports."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import simpy

from ascendsim.configs.system import Kind, System
from ascendsim.ops.ir.exchange import Exchange, Leg, Transfer

LINKS = "LINKS"  # Their name among the pipes.
UNALIGNED = "hccl.unaligned_sum_cost"


class Crossing(NamedTuple):
    level: str
    name: str
    start_us: float
    end_us: float


@dataclass(frozen=True)
class LinkTiming:
    start_us: float = 0
    wire_us: float = 0  # From the first transfer to the last.
    sent_bytes: float = 0
    by_figure_us: Mapping[str, float] = field(default_factory=dict)  # The time that rests on each.
    unmeasured_us: Mapping[str, float] = field(default_factory=dict)  # No chip has shown these.
    ports: frozenset[Hashable] = frozenset()
    crossings: Sequence[Crossing] = ()

    @property
    def kind(self) -> Kind:
        if UNALIGNED in self.by_figure_us:
            return "unaligned"
        if "hccl.aiv_start_us" in self.by_figure_us:
            return "aiv"
        return "large" if self.wire_us > self.start_us else "small"


def _port(system: System, name: str, stride: int) -> Hashable:
    """In a mesh, a group whose dies lie otherwise uses other links."""
    level = system.levels[name]
    return (name, stride) if level.topology == "mesh" else level.port or name


def _bytes_us(system: System, transfer: Transfer) -> float:
    level = system.levels[transfer.level]
    sharing = 1 if level.topology == "mesh" else transfer.peers
    return sharing * transfer.size_bytes / level.bandwidth_gb_s / 1e3


class _Run:
    def __init__(self, exchange: Exchange, system: System, stride: int) -> None:
        self._system, self._pieces, self._clock = system, exchange.pieces, simpy.Environment()
        levels = {x.level for leg in exchange.legs for sent in leg.rounds for x in sent}
        self.port_of = {level: _port(system, level, stride) for level in levels}
        self._ports = {port: simpy.Resource(self._clock) for port in self.port_of.values()}
        self.crossings = list[Crossing]()
        pieces = [self._clock.process(self._piece(exchange.legs)) for _ in range(exchange.pieces)]
        self._clock.run(self._clock.all_of(pieces))
        self.wire_us = float(self._clock.now)

    def _piece(self, legs: Sequence[Leg]) -> Generator[Any, Any, None]:
        for leg in legs:
            for sent in leg.rounds:
                yield self._clock.all_of([self._clock.process(self._send(leg, x)) for x in sent])

    def _send(self, leg: Leg, transfer: Transfer) -> Generator[Any, Any, None]:
        clock, held_us = self._clock, _bytes_us(self._system, transfer) * leg.cost / self._pieces
        with self._ports[self.port_of[transfer.level]].request() as turn:
            yield turn
            span = clock.now, clock.now + held_us
            self.crossings.append(Crossing(transfer.level, leg.name, *span))
            yield clock.timeout(held_us)
        yield clock.timeout(self._system.levels[transfer.level].latency_us)


def _wire_parts_us(exchange: Exchange, system: System, run: _Run) -> dict[str, float]:
    """By figure. A round waits for its slowest port, and a pipeline for its busiest."""
    busy_us, parts_us = defaultdict[Hashable, float](float), defaultdict[str, float](float)
    for level, _, start_us, end_us in run.crossings:
        busy_us[run.port_of[level]] += end_us - start_us
    for leg in exchange.legs:
        for sent in leg.rounds:
            slowest = max(sent, key=lambda x: _bytes_us(system, x) + _latency_us(system, x))
            port = run.port_of[slowest.level]
            shown = 1 if busy_us[port] == max(busy_us.values()) else 1 / exchange.pieces
            parts_us[f"levels.{slowest.level}.latency_us"] += _latency_us(system, slowest)
            for x in (x for x in sent if run.port_of[x.level] == port):
                parts_us[f"levels.{x.level}.bandwidth_gb_s"] += (us := shown * _bytes_us(system, x))
                parts_us[UNALIGNED] += us * (leg.cost - 1)
    return parts_us


def _latency_us(system: System, transfer: Transfer) -> float:
    return system.levels[transfer.level].latency_us


def time_exchange(exchange: Exchange, system: System, stride: int) -> LinkTiming:
    run, beside_us = _Run(exchange, system, stride), exchange.beside_us or {}
    wire_us = max(run.wire_us, sum(beside_us.values()))
    parts_us = beside_us if wire_us > run.wire_us else _wire_parts_us(exchange, system, run)
    by_figure_us = {key: us for key, us in {**exchange.start_us, **parts_us}.items() if us}
    sent = (x for leg in exchange.legs for transfers in leg.rounds for x in transfers)
    return LinkTiming(
        sum(exchange.start_us.values()), wire_us, sum(x.peers * x.size_bytes for x in sent),
        by_figure_us, {key: us for key, us in by_figure_us.items() if not system.is_measured(key)},
        frozenset(run.port_of.values()), run.crossings,
    )  # fmt: skip


def summed(timings: Sequence[tuple[LinkTiming, float]]) -> LinkTiming:
    """Of several, each with how often it runs."""

    def total(name: str) -> Any:
        return sum(getattr(x, name) * count for x, count in timings)

    def totals(name: str) -> Mapping[str, float]:
        found = Counter[str]()
        for x, count in timings:
            found.update({key: us * count for key, us in getattr(x, name).items()})
        return found

    numbers = map(total, ("start_us", "wire_us", "sent_bytes"))
    return LinkTiming(*numbers, totals("by_figure_us"), totals("unmeasured_us"))  # type: ignore[call-arg]
