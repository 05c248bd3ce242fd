"""The time of many launches, by op and by layer."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil
from typing import Any

from ascendsim.ops.ir.options import tile_text
from ascendsim.ops.ir.trace import Launch
from ascendsim.reports.summary.records import Share
from ascendsim.simulator.schedule.launches import Timed
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import totals_of


def shares_of(timed: Timed) -> dict[str, Any]:
    """The fields of a Run that tell them."""
    launches = list(zip(timed.trace.launches, timed.timings, timed.trace.counts, strict=True))
    clock_mhz = timed.device.clock_mhz
    distinct = {id(timing): timing for timing in timed.timings}
    totals = {key: totals_of(timing, timed.device) for key, timing in distinct.items()}

    def shares(name_of: Callable[[Launch], str]) -> tuple[Share, ...]:
        """Launches with no name are left out."""
        groups: dict[str, list[tuple[Launch, Timing, float]]] = {}
        for launch, timing, count in launches:
            groups.setdefault(name_of(launch), []).append((launch, timing, count))
        groups.pop("", None)
        found = []
        for name, group in groups.items():
            cycles = sum(x.cycles * count for _, x, count in group)
            own = [(totals[id(x)], count) for _, x, count in group]
            longest = max(group, key=lambda pair: pair[1].cycles)[0]
            call, tile = longest.kernel.call, tile_text(longest.kernel.tile or ())
            found.append(Share(
                name, ceil(round(sum(count for _, count in own), 6)), cycles / clock_mhz,
                cycles / timed.whole.cycles,
                round(sum((x.read_bytes + x.write_bytes) * count for x, count in own)),
                *(("", "") if longest.is_missing else (call, tile)),
            ))  # fmt: skip
        return tuple(sorted(found, key=lambda share: -share.time_us))

    has_layers = any(launch.layer for launch in timed.trace.launches)
    return {
        "by_op": shares(lambda launch: launch.name),
        "by_layer": shares(lambda launch: launch.layer or "(outside)" * has_layers),
        "missing": shares(lambda launch: launch.name * launch.is_missing),
    }
