"""Times one collective on a die's links. Its pieces are simpy processes that queue for ports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import simpy

from ascendsim.configs.system import System
from ascendsim.ops.ir.exchange import Exchange, Leg, Transfer

LINKS = "LINKS"  # Their name among the pipes.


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
    unmeasured_us: Mapping[str, float] = field(
        default_factory=dict
    )  # Those that no chip has shown.
    ports: frozenset[Hashable] = frozenset()
    crossings: Sequence[Crossing] = ()


def _port(system: System, name: str, stride: int) -> Hashable:
    """In a mesh, a group whose dies lie otherwise uses other links."""
    level = system.levels[name]
    return (name, stride) if level.topology == "mesh" else level.port or name


class _Run:
    def __init__(self, exchange: Exchange, system: System, stride: int) -> None:
        self._system, self._pieces, self._clock = system, exchange.pieces, simpy.Environment()
        levels = {x.level for leg in exchange.legs for sent in leg.rounds for x in sent}
        self.port_of = {level: _port(system, level, stride) for level in levels}
        self._ports = {port: simpy.Resource(self._clock) for port in self.port_of.values()}
        self.crossings, self.by_figure_us = list[Crossing](), dict[str, float]()
        pieces = [self._clock.process(self._piece(exchange.legs)) for _ in range(exchange.pieces)]
        self._clock.run(self._clock.all_of(pieces))
        self.wire_us = float(self._clock.now)

    def _piece(self, legs: Sequence[Leg]) -> Generator[Any, Any, None]:
        for leg in legs:
            for sent in leg.rounds:
                yield self._clock.all_of([self._clock.process(self._send(leg, x)) for x in sent])

    def _send(self, leg: Leg, transfer: Transfer) -> Generator[Any, Any, None]:
        level, clock = self._system.levels[transfer.level], self._clock
        sharing = 1 if level.topology == "mesh" else transfer.peers
        bytes_us = (
            sharing * transfer.size_bytes * leg.cost / level.bandwidth_gb_s / 1e3 / self._pieces
        )
        with self._ports[self.port_of[transfer.level]].request() as turn:
            yield turn
            self.crossings.append(
                Crossing(transfer.level, leg.name, clock.now, clock.now + bytes_us)
            )
            yield clock.timeout(bytes_us)
        yield clock.timeout(level.latency_us)
        for figure, us in (
            ("bandwidth_gb_s", bytes_us),
            ("latency_us", level.latency_us / self._pieces),
        ):
            key = f"levels.{transfer.level}.{figure}"
            self.by_figure_us[key] = self.by_figure_us.get(key, 0) + us


def time_exchange(exchange: Exchange, system: System, stride: int) -> LinkTiming:
    run, beside_us = _Run(exchange, system, stride), exchange.beside_us or {}
    wire_us = max(run.wire_us, sum(beside_us.values()))
    # What runs beside something much longer does not move the time.
    parts_us = {
        key: us
        for key, us in (*run.by_figure_us.items(), *beside_us.items())
        if _shows(key, us, wire_us)
    }
    by_figure_us = {key: us for key, us in (dict(exchange.start_us) | parts_us).items() if us}
    sent = (x for leg in exchange.legs for transfers in leg.rounds for x in transfers)
    return LinkTiming(
        sum(exchange.start_us.values()), wire_us, sum(x.peers * x.size_bytes for x in sent),
        by_figure_us, {key: us for key, us in by_figure_us.items() if not system.is_measured(key)},
        frozenset(run.port_of.values()), run.crossings,
    )  # fmt: skip


def _shows(key: str, us: float, wire_us: float) -> bool:
    return key.endswith("latency_us") or us > wire_us / 4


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
