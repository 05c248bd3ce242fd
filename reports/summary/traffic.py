"""What a run moves between the memories."""

from __future__ import annotations

from collections.abc import Iterable

from ascendsim.configs.model import Device
from ascendsim.reports.summary.records import PathUse
from ascendsim.simulator.schedule.paths import bytes_by_path, peaks_gb_s
from ascendsim.simulator.schedule.timing import Timing


def paths_of(timing: Timing, device: Device) -> tuple[PathUse, ...]:
    time_us, peaks = timing.cycles / device.clock_mhz, peaks_gb_s(device)
    moved = bytes_by_path(timing)
    return tuple(
        PathUse(*ends, size_bytes, size_bytes / time_us / 1e3, peaks.get(ends))
        for ends in dict.fromkeys([*peaks, *sorted(moved)])
        if (size_bytes := round(moved.get(ends, 0)))
    )


def l2_hit_share(paths: Iterable[PathUse]) -> float | None:
    """Of the bytes that the cores read. None if they read nothing."""
    read_bytes = missed_bytes = 0
    for path in paths:
        read_bytes += path.size_bytes * (path.source == "L2" and path.target != "HBM")
        missed_bytes += path.size_bytes * (path.source == "HBM")
    return max(0.0, 1 - missed_bytes / read_bytes) if read_bytes else None
