"""What a measurement holds beside the kernel's time: its timer's own part, and pipe counters."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ascendsim.configs.errors import InputError, unknown
from ascendsim.simulator.measured.table import Table, column_key, durations
from ascendsim.simulator.schedule.counters import COUNTERS

# What each way of timing adds to msprof's Task Duration. For events it is the middle of the 0 to 5
# us that aiconfigurator-npu states. A host's clock also counts a launch and a synchronisation,
# which is assumed. A calibration fits both, apart from the chip.
TIMERS_US = {"profiler": 0.0, "events": 2.5, "host": 30.0}
COUNTER_COLUMNS = {column_key(f"{name}_time(us)"): name for name in COUNTERS}
_LEAST_KERNEL_US, _LEAST_BUSY_SHARE = 20, 1 / 3
TELLING = f"busy for a third of a kernel of {_LEAST_KERNEL_US} us or more"
_NUMBER = re.compile(r"\d[\d.,]*([eE][-+]?\d{1,2})?")
_SLACK = 1.1  # A pipe that was busy for longer than its kernel ran has a corrupt counter.


def timer_of(cell: str, where: str) -> str:
    """Empty for the profiler, which is the reference."""
    name = cell.lower() or "profiler"
    if name not in TIMERS_US:
        raise InputError(f"{where}: {unknown('timer', cell, TIMERS_US)}")
    return name if TIMERS_US[name] else ""


def read_counters(
    table: Table, columns: Mapping[str, Sequence[tuple[int, str]]], times_us: Sequence[float | None]
) -> list[dict[str, float] | None]:
    """For each row. A profile is of use without them, so unreadable ones are left out."""
    read = {}
    for key, cells in columns.items():
        numbers = [(line, x if _NUMBER.fullmatch(x) else "") for line, x in cells]
        with suppress(InputError):
            read[COUNTER_COLUMNS[key]] = durations(table, numbers)
    found: list[dict[str, float] | None] = []
    for place, time_us in enumerate(times_us):
        busy = {name: us for name, column in read.items() if (us := column[place]) is not None}
        is_sound = time_us and 0 < max(busy.values(), default=0) <= _SLACK * time_us
        found.append(busy if is_sound else None)
    return found


def telling(counters_us: Mapping[str, float] | None, time_us: float | None) -> dict[str, float]:
    """The counters that are scored and fitted. The others are mostly a kernel's start and end."""
    if not counters_us or not time_us or time_us < _LEAST_KERNEL_US:
        return {}
    return {name: us for name, us in counters_us.items() if us >= _LEAST_BUSY_SHARE * time_us}
