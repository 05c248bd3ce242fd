"""How far the chip may be from a prediction, and for which calls that is known."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ascendsim.configs.model import ErrorRange
from ascendsim.ops.ir.options import Options
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.measured.calibration import FittedRow

_FEWEST_ROWS = 8
_TAIL = 0.1
_TAIL_BY_SOURCE = 0.075  # Sources are few and differ, so a range must be wider to hold 8 in 10.


def key_of(row: FittedRow) -> str:
    options = Options(runtime=row.conditions.runtime) if row.conditions else Options()
    return stack_of(options).error_key(row.family)


def error_ranges(rows: Sequence[FittedRow], by_source: bool) -> dict[str, ErrorRange]:
    """`by_source` takes the errors on sources that the fit had not seen, and so needs several."""
    ranges = {}
    for key in sorted(set(map(key_of, rows))):
        members = [row for row in rows if key_of(row) == key]
        sources = len({row.source for row in members}) * by_source
        if len(members) < _FEWEST_ROWS or sources == 1:
            continue
        times = [row.measured_us for row in members]
        predicted = [(by_source and row.other_sources_us) or row.held_out_us for row in members]
        tail = _TAIL_BY_SOURCE if by_source else _TAIL
        low, high = np.quantile(np.divide(times, predicted), [tail, 1 - tail])
        conditions = [row.conditions for row in members if row.conditions]
        ranges[key] = ErrorRange(
            low=round(min(1.0, float(low)), 3),
            high=round(max(1.0, float(high)), 3),
            rows=len(members),
            measured_on=", ".join(sorted({row.device for row in members})),
            sources=sources,
            ops=" ".join(sorted({x.op for x in conditions})),
            caches=" ".join(sorted({x.cache for x in conditions})),
            shortest_us=float(f"{min(times):.3g}"),
            longest_us=float(f"{max(times):.3g}"),
        )
    return ranges
