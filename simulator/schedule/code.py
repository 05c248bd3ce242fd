"""Whether a launch finds its code in L2, where an earlier launch of the same kernel left it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from math import inf

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options


def code_ages_bytes(launches: Iterable[tuple[Hashable, float]]) -> Iterator[float]:
    """Given each launch's code and the bytes that it moves: what has passed since that code ran."""
    passed_bytes, ran_at = 0.0, dict[Hashable, float]()
    for code, moved_bytes in launches:
        yield passed_bytes - ran_at.get(code, -inf)
        ran_at[code] = passed_bytes
        passed_bytes += moved_bytes


def with_code_state(options: Options, age_bytes: float, device: Device) -> Options:
    cached = age_bytes <= device.cache.full_hit_share * device.memory.l2_bytes
    return replace(options, cache="in-loop") if cached and options.cache == "in-model" else options
