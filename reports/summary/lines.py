"""Lays a kernel's elapsed time, tasks and bytes at the door of its source lines."""

from __future__ import annotations

import ast
import linecache
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import Line
from ascendsim.reports.summary.records import Listing, PathStep, SourceTime
from ascendsim.simulator.pipes.stage import StageTiming
from ascendsim.simulator.schedule.timing import Timing, weighted
from ascendsim.simulator.schedule.totals import bounding_pipe, cycles_by_line, main_source


def _elapsed_cycles(timing: Timing) -> dict[StageTiming, float]:
    elapsed = defaultdict[StageTiming, float](float)
    for schedule, weight in weighted(timing.batches).items():
        placements = schedule.placements
        starts, ends, cores = np.array([(x.start, x.end, len(x.cores)) for x in placements]).T
        moments, places = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        at_work = np.bincount(places, np.concatenate([cores, -cores])).cumsum()[:-1]
        for_one_core = np.append(0, (np.diff(moments) / at_work.clip(1)).cumsum())
        first, last = for_one_core[places].reshape(2, -1)
        for placement, cycles in zip(placements, ((last - first) * cores).tolist(), strict=True):
            elapsed[placement.bundle.timed] += weight * cycles
    return elapsed


def line_times(timing: Timing, lines: Mapping[str, Line], device: Device) -> tuple[SourceTime, ...]:
    """Within a task, lines share its time by their instructions' cycles."""
    elapsed, tasks, moved = (defaultdict[str, float](float) for _ in range(3))
    pipes = defaultdict[str, defaultdict[str, float]](lambda: defaultdict(float))
    of_tasks = _elapsed_cycles(timing)
    for timed, uses in timing.uses.items():
        own = cycles_by_line(timed)
        for source, cycles in own.items():
            elapsed[source] += of_tasks.get(timed, 0) * cycles / sum(own.values())
            tasks[source] += uses * timed.costed.cores
        for (instruction, cost, *_), times in timed.costed.steps():
            pipes[instruction.source][instruction.pipe] += cost.cycles * times * uses
            moved[instruction.source] += (cost.read_bytes + cost.write_bytes) * times * uses
    total, clock_mhz = sum(elapsed.values()), device.clock_mhz
    return tuple(
        SourceTime(
            line.where, line.text, line.label, sum(pipes[source].values()) / clock_mhz,
            cycles / total, cycles / total * timing.aicore_cycles / clock_mhz,
            bounding_pipe(pipes[source]), round(tasks[source]), round(moved[source]),
        )
        for source, cycles in sorted(elapsed.items(), key=lambda item: (-item[1], item[0]))
        if (line := lines.get(source))
    )  # fmt: skip


def critical_path(
    timing: Timing, lines: Mapping[str, Line], device: Device
) -> tuple[PathStep, ...]:
    """In the order in which each kind of step is first met. A loop's are added together."""

    @cache
    def where(timed: StageTiming) -> str:
        line = lines.get(main_source(timed))
        return line.where if line else ""

    steps: dict[tuple[str, str, str], Array] = {}
    for schedule, weight in weighted(timing.batches).items():
        for link, working, waiting in reversed(list(schedule.critical_path())):
            unit = schedule.waves[link.wave].unit
            if link.cause is None:
                reason = "its batch to begin"
            else:
                reason = (
                    f"a free {unit} core"
                    if link.for_core
                    else f"the results of {where(link.cause.bundle.timed)}"
                )
            own = weight * np.array([link.bundle.repeats, working, waiting])
            key = where(link.bundle.timed), unit, reason
            steps[key] = steps.get(key, 0) + own
    clock_mhz = device.clock_mhz
    return tuple(
        PathStep(
            source,
            unit,
            max(1, round(tasks)),
            working / clock_mhz,
            max(0, waiting) / clock_mhz,
            reason,
        )
        for (source, unit, reason), sums in steps.items()
        for tasks, working, waiting in [sums.tolist()]
    )


def listing_of(lines: Iterable[Line]) -> tuple[Listing, ...]:
    """The whole of each function that holds one of `lines`."""
    by_file: dict[str, set[int]] = {}
    for line in lines:
        by_file.setdefault(line.file, set()).add(line.number)
    found = []
    for file, numbers in by_file.items():
        text, reached = linecache.getlines(file), 0
        with suppress(SyntaxError):  # The file was changed after it was loaded.
            functions = (
                x
                for x in ast.walk(ast.parse("".join(text)))
                if isinstance(x, ast.FunctionDef | ast.With)
            )
            for node in sorted(functions, key=lambda node: node.lineno):
                first = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
                last = node.end_lineno or first
                if first > reached and any(first <= n <= last for n in numbers):
                    shown = tuple(x.rstrip("\n") for x in text[first - 1 : last])
                    found.append(Listing(os.path.basename(file), first, shown))
                    reached = last
    return tuple(found)
