"""A profile's whole time on a device: what is simulated, and what keeps its measured time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

NOT_MODELLED = "not modelled"  # It runs on the AI cores, but has no prediction.


class RowTime(NamedTuple):
    predicted_us: float | None
    measured_us: float | None
    off_core: str


@dataclass(frozen=True)
class Whole:
    """Durations are added, so what overlaps on the chip counts twice."""

    device: str
    total_us: float
    simulated_us: float
    simulated_share: float
    kept_us: dict[str, float]  # As measured, by what it was spent on.


@dataclass(frozen=True)
class CoreTime:
    """Of the rows that run on the AI cores."""

    measured_us: float
    covered_share: float
    weighted_error: float | None  # The absolute errors of rows over their measured time.


def whole_of(device: str, rows: Iterable[RowTime]) -> Whole:
    simulated_us, kept_us = 0.0, dict[str, float]()
    for row in rows:
        if row.predicted_us is not None:
            simulated_us += row.predicted_us
        elif row.measured_us:
            kind = row.off_core or NOT_MODELLED
            kept_us[kind] = kept_us.get(kind, 0) + row.measured_us
    total_us = simulated_us + sum(kept_us.values())
    return Whole(device, total_us, simulated_us, simulated_us / (total_us or 1), kept_us)


def core_time_of(rows: Iterable[RowTime]) -> CoreTime | None:
    on_cores = [(x.predicted_us, x.measured_us) for x in rows if x.measured_us and not x.off_core]
    if not on_cores:
        return None
    pairs = [(ours, real) for ours, real in on_cores if ours is not None]
    measured_us, covered_us = (sum(real for _, real in x) for x in (on_cores, pairs))
    error_us = sum(abs(ours - real) for ours, real in pairs)
    return CoreTime(measured_us, covered_us / measured_us, error_us / covered_us if pairs else None)
