"""The Chrome trace of a model's step: a process for each product, and a thread for each lane."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ascendsim.reports.views.chrome_trace import span, write_trace
from ascendsim.simulator.schedule.tracks import Timeline

MAX_STEP_LAUNCHES = 10_000
_FIRST_LANES = "host", "blocks", "kernels", "overlapped"


def _events(pid: int, product: str, timeline: Timeline) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": pid, "tid": 0, "name": "process_name", "args": {"name": product}}
    lanes = list(dict.fromkeys([*_FIRST_LANES, *sorted(x.pipe for x in timeline.tracks)]))
    has_stages = any(track.core for track in timeline.tracks)
    for track in timeline.tracks:
        at = {"pid": pid, "tid": 1 + track.core * len(lanes) + lanes.index(track.pipe)}
        name = f"stage {track.core} " * has_stages + track.pipe
        yield at | {"ph": "M", "name": "thread_name", "args": {"name": name}}
        for number, *times in zip(track.label, track.start_us, track.duration_us, strict=True):
            label = timeline.labels[number]
            event = at | {"name": label.name, "ph": "X"} | span(0, *times)
            is_told = label.source and track.pipe in _FIRST_LANES
            yield event | ({"args": {"call": label.source}} if is_told else {})


def save_steps(steps: Mapping[str, Timeline], path: str | os.PathLike[str]) -> list[str]:
    """Gives what was left out."""
    events = [x for pid, step in enumerate(steps.items(), 1) for x in _events(pid, *step)]
    return write_trace(events, [x.left_out for x in steps.values() if x.left_out], path)
