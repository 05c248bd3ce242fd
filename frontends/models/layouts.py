"""Which layouts a model allows, and which of them one would try first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, count, takewhile
from math import isqrt, log
from typing import NamedTuple

from ascendsim.configs.system import System
from ascendsim.reports.summary.model import Layout

Rules = Callable[[Layout], str]  # Gives the first rule that a layout breaks, if any.

_SERVER_DIES = 8
_MOST_TP = 256


class Cut(NamedTuple):
    """Something of which each die of a tensor-parallel group takes an equal share."""

    name: str
    count: int  # type: ignore[assignment]
    may_be_copied: bool = False  # With more dies than that, several hold the same one.

    def broken_rule(self, tp: int) -> str:
        if self.count % tp == 0 or (self.may_be_copied and tp % self.count == 0):
            return ""
        also = ", or be a multiple of them" * self.may_be_copied
        return f"tp must divide the {self.count:,} {self.name}{also}"


def divisors(n: int) -> list[int]:
    small = [k for k in range(1, isqrt(n) + 1) if n % k == 0]
    return sorted({*small, *(n // k for k in small)})


def layouts_of(dies: int) -> Iterator[Layout]:
    """All of so many dies, legal or not."""
    for pp in divisors(dies):
        for tp in takewhile(lambda n: n <= _MOST_TP, divisors(dies // pp)):
            for ep in divisors(dies // pp):
                yield Layout(tp, dies // pp // tp, pp, ep)


def usual_counts(most: int) -> Iterator[int]:
    """The numbers of dies that people buy: 1, 2, 4 or whole servers, in ever larger steps."""
    servers = (_SERVER_DIES * n << k for k in count() for n in (2, 3))
    return takewhile(lambda n: n <= most, chain((1, 2, 4, _SERVER_DIES), servers))


def _fast_dies(system: System) -> int:
    """The most that links of about the best speed join."""
    levels = system.levels.values()
    rates = {x.dies: x.bandwidth_gb_s * (x.dies - 1 if x.topology == "mesh" else 1) for x in levels}
    return max(dies for dies, rate in rates.items() if rate > max(rates.values()) / 3)


def by_preference(dies: int, rules: Rules, system: System) -> list[Layout]:
    """The legal ones, with their experts spread as far as they go. Those whose tp stays on the fast
    links come first, then those with few stages, and then those with a wide tp."""
    near = min(_fast_dies(system), 2 * _SERVER_DIES)
    legal = {(x.tp, x.pp): x for x in layouts_of(dies) if not rules(x)}.values()
    return sorted(legal, key=lambda x: (max(x.tp, near), x.pp, -x.ep, -x.tp))


def nearest_legal(wanted: Layout, rules: Rules) -> Layout:
    """One that changes few of its numbers, and those little. A change of dies counts as one."""

    def distance(other: Layout) -> tuple[float, int]:
        pairs = zip(vars(wanted).values(), vars(other).values(), strict=True)
        return round(sum(abs(log(a / b)) + (a != b) for a, b in pairs), 6), other.dies

    def near(n: int) -> set[int]:
        powers = (1 << k for k in range(n.bit_length() + 1))
        return {*divisors(n), *powers, *range(max(1, n - 4), n + 5)}

    stages = [pp for pp in range(1, wanted.pp + 1) if not rules(Layout(pp=pp))]
    changed = (
        Layout(tp, dp, stages[-1], ep)
        for tp in near(wanted.tp)
        if tp <= _MOST_TP
        for dp in near(wanted.dp) | {max(1, n // tp) for n in (wanted.dies, wanted.ep)}
        for ep in {1, tp * dp, wanted.ep, *divisors(wanted.ep)[-8:]}
    )
    return min((x for x in changed if not rules(x)), key=distance, default=Layout())
