"""The Chrome trace: a process for each core and a thread for each pipe, as MindStudio Insight
names them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from ascendsim.configs.files import file_path, replacing
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.schedule.tracks import Timeline, Track

MAX_TRACE_SLICES = 100_000
_THREADS = ("MTE1", "CUBE", "FIXP", "MTE2", "VECTOR", "MTE3", "SCALAR", "DISPATCH")
_VECTOR_CORES_PER_CORE = 2
_TASKS_PID, _FIRST_VECTOR_LANE = 100_000, 10_000  # Past those of any device's cores.


def core_name(track: Track, offset: int = 0) -> str:
    core = track.core + offset
    if track.unit == "links":
        return "die0.ports"
    if track.unit == "cube":
        return f"core{core}.{f'veccore{track.helper - 1}' if track.helper else 'cubecore0'}"
    return f"core{core // _VECTOR_CORES_PER_CORE}.veccore{core % _VECTOR_CORES_PER_CORE}"


def lane_name(track: Track) -> str:
    """As in PyPTO's swimlane."""
    return f"{'AIC' if track.unit == 'cube' else 'AIV'}_{track.core}"


def span(origin_us: float, start_us: float, duration_us: float) -> dict[str, float]:
    """In whole nanoseconds. Perfetto rounds a start and a duration apart, so that slices which
    abut would overlap; here both ends are rounded, and then subtracted."""
    start_ps = round(origin_us * 1e6) + round(start_us * 1e6)
    start_ns, end_ns = (
        (ps + 500) // 1000 for ps in (start_ps, start_ps + round(duration_us * 1e6))
    )
    return {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}


def _slices(
    run: Run, timeline: Timeline, start_us: float
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The first core of every group before the second, so that a cut drops only copies."""
    for offset in range(max((max(track.cores) for track in timeline.tracks), default=0)):
        for track in timeline.tracks:
            columns = track.cores, track.label, track.start_us, track.duration_us
            for cores, number, ts, dur in zip(*columns, strict=True):
                if offset < cores:
                    label = timeline.labels[number]
                    args = {"tile": label.tile, "code": label.source or run.call}
                    event = {"name": label.name, "ph": "X"} | span(start_us, ts, dur)
                    yield core_name(track, offset), track.pipe, event | {"args": args}


def _task_events(lanes: Timeline, start_us: float, pid: int) -> Iterator[dict[str, Any]]:
    for track in lanes.tracks:
        at = {"pid": pid, "tid": 1 + track.core + _FIRST_VECTOR_LANE * (track.unit != "cube")}
        yield at | {"ph": "M", "name": "thread_name", "args": {"name": lane_name(track)}}
        for number, ts, dur in zip(track.label, track.start_us, track.duration_us, strict=True):
            source = lanes.labels[number].name
            yield (
                at | {"name": source, "ph": "X", "args": {"code": source}} | span(start_us, ts, dur)
            )


def save_trace(
    runs: Sequence[tuple[Run, Timeline, Timeline | None]],
    path: str | os.PathLike[str],
    also_left_out: str = "",
) -> list[str]:
    """The runs, each with its timeline and swimlane, follow one another.

    Gives what was left out.
    """
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    numbers = {pipe: number for number, pipe in enumerate(_THREADS, 1)}
    threads: set[tuple[int, str]] = set()
    left_out, start_us = [also_left_out] if also_left_out else [], 0.0
    tasks: list[dict[str, Any]] = []
    for run, timeline, lanes in runs:
        if lanes is not None:
            tasks += _task_events(lanes, start_us, _TASKS_PID)
            left_out += [f"In the task view: {lanes.left_out}"] * bool(lanes.left_out)
        slices = _slices(run, timeline, start_us)
        for core, pipe, event in islice(slices, max(1, MAX_TRACE_SLICES // len(runs))):
            pid = processes.setdefault(core, len(processes) + 1)
            threads.add((pid, pipe))
            events.append(event | {"pid": pid, "tid": numbers.setdefault(pipe, len(numbers) + 1)})
        if timeline.left_out:
            left_out.append(timeline.left_out)
        if next(slices, None):
            left_out.append(
                f"Cores that repeat others are left out past {MAX_TRACE_SLICES:,} slices."
            )
        start_us += run.time_us
    names: list[dict[str, Any]] = []
    for order, core in enumerate(sorted(processes, key=lambda name: (name.index("."), name))):
        at = {"ph": "M", "pid": processes[core], "tid": 0}
        names.append(at | {"name": "process_name", "args": {"name": core}})
        names.append(at | {"name": "process_sort_index", "args": {"sort_index": order}})
    for pid, pipe in sorted(threads):
        at = {"ph": "M", "pid": pid, "tid": numbers[pipe]}
        names.append(at | {"name": "thread_name", "args": {"name": pipe}})
    if tasks:
        at = {"ph": "M", "pid": _TASKS_PID, "tid": 0}
        names.append(at | {"name": "process_name", "args": {"name": "tasks"}})
        names.append(at | {"name": "process_sort_index", "args": {"sort_index": -1}})
        names += {x["tid"]: x for x in tasks if x["ph"] == "M"}.values()
        events += (x for x in tasks if x["ph"] == "X")
    return write_trace(names + events, left_out, path)


def write_trace(
    events: list[dict[str, Any]], left_out: list[str], path: str | os.PathLike[str]
) -> list[str]:
    left_out = list(dict.fromkeys(left_out))
    trace = {
        "displayTimeUnit": "ns",
        "profilingType": "op",
        "schemaVersion": 1,
        "otherData": {"left_out": " ".join(left_out)},
        "traceEvents": events,
    }
    with replacing(file_path(path)) as file:
        file.write(json.dumps(trace, separators=(",", ":")).encode())
    return left_out
