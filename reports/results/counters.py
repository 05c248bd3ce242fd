"""A replay's pipes beside the counters of its profile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ascendsim.configs.units import duration
from ascendsim.ops.catalogue.collective.declaring import FAMILY
from ascendsim.reports.views.text import Table, cut
from ascendsim.simulator.measured.replay import ReplayedRow
from ascendsim.simulator.measured.scores import Score, scores
from ascendsim.simulator.measured.timers import TELLING, telling
from ascendsim.simulator.schedule.counters import COUNTERS

_KERNELS_SHOWN, _PIPES_SHOWN = 6, 3


class Counters:
    def __init__(self, rows: Sequence[ReplayedRow]) -> None:
        self._kernels = [
            (row, row.pipes_us, row.measured_pipes_us)
            for row in rows
            # A collective's counters hold its wait for the other dies, which is not predicted.
            if row.pipes_us and row.measured_pipes_us and row.family != FAMILY
        ]

    @cached_property
    def _scored(self) -> list[tuple[str, float, float]]:
        return [
            (name, ours[name], us)
            for row, ours, real in self._kernels
            for name, us in telling(real, row.measured_us).items()
        ]

    def scores(self) -> dict[str, Score]:
        """By counter, and over `all`."""
        return scores(self._scored) | scores(("all", a, b) for _, a, b in self._scored)

    def notes(self) -> list[str]:
        if not self._scored:
            return []
        long = [x for x in self._kernels if telling(x[2], x[0].measured_us)]
        agreed = sum(_busiest(ours) == _busiest(real) for _, ours, real in long)
        return [
            f"Pipes are scored where they were {TELLING}. Their median error is "
            f"{self.scores()['all'].median:.0%}, and our busiest is the chip's in {agreed:,} of "
            f"those {len(long):,} kernels."
        ]

    def by_pipe(self) -> Table:
        rows: list[tuple[str, ...]] = []
        for name, score in scores(self._scored).items():
            ours, real = map(sum, zip(*(x[1:] for x in self._scored if x[0] == name), strict=True))
            errors = f"{score.median:.1%}", f"{score.p90:.0%}"
            rows.append((name, f"{score.rows:,}", duration(real), duration(ours), *errors))
        return ("Pipe", "Rows", "Measured", "Predicted", "Median error", "p90"), rows, "lrrrrr"

    def by_kernel(self) -> Table:
        """The costliest first, each with its busiest pipes. Equal kernels give their mean."""
        groups: dict[str, list[tuple[ReplayedRow, dict[str, float], dict[str, float]]]] = {}
        for kernel in self._kernels:
            groups.setdefault(f"{kernel[0].call} {kernel[0].device}", []).append(kernel)
        ranked = sorted(groups.values(), key=lambda own: -sum(x[0].measured_us or 0 for x in own))
        rows: list[tuple[str, ...]] = []
        for own in ranked[:_KERNELS_SHOWN]:
            ours, real = _mean([x[1] for x in own]), _mean([x[2] for x in own])
            names = sorted(COUNTERS, key=lambda name: -max(real[name], ours[name]))[:_PIPES_SHOWN]
            for name in names:
                call = cut(own[0][0].call, 56) if name == names[0] else ""
                measured = duration(real[name]) if name in own[0][2] else "-"
                rows.append((call, name, measured, duration(ours[name])))
        return ("Kernel", "Pipe", "Measured", "Predicted"), rows, "llrr"


def _mean(pipes_us: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: sum(x.get(name, 0) for x in pipes_us) / len(pipes_us) for name in COUNTERS}


def _busiest(pipes_us: dict[str, float]) -> str:
    return max(pipes_us, key=pipes_us.__getitem__)


def pipe_cells(row: ReplayedRow) -> dict[str, object]:
    """For a spreadsheet. What was measured keeps the name of msprof's column."""
    ours, real = row.pipes_us or {}, row.measured_pipes_us or {}
    return {
        key: us
        for name in COUNTERS
        for key, us in (
            (f"{name}_time(us)", real.get(name)),
            (f"predicted_{name}_us", ours.get(name)),
        )
    }
