"""What has changed between two entries, and what makes them unlike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from ascendsim.reports.results.diff.entries import Entry
from ascendsim.reports.results.diff.lines import line_changes
from ascendsim.reports.summary.diff import BytesChange, Clock, Pair, Side, TimeChange
from ascendsim.reports.summary.records import PathUse, Run
from ascendsim.reports.summary.traffic import l2_hit_share
from ascendsim.reports.views.terminal import device_text, request_text, time_parts
from ascendsim.simulator.schedule.totals import CUBE_LOADS, HELPER_LOADS

Amounts = Callable[[Run], Mapping[str, float]]
Change = TypeVar("Change", bound=TimeChange)

_LISTED = 4
_WAITS = {"communication_us": "communication", "host_us": "wait for host", "bubble_us": "bubble"}


def _added_up(entry: Entry, amounts: Amounts) -> dict[str, float]:
    totals = defaultdict[str, float](float)
    for run, count in entry.launches:
        for name, amount in amounts(run).items():
            totals[name] += amount * count
    return totals


def _times(before: Entry, after: Entry, times_us: Amounts) -> tuple[TimeChange, ...]:
    old, new = _added_up(before, times_us), _added_up(after, times_us)
    return tuple(
        TimeChange(name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) or new.get(name)
    )


def _largest_first(changes: Iterable[Change]) -> tuple[Change, ...]:
    """By how much they have changed, and then by their time."""

    def rank(x: TimeChange) -> tuple[float, float]:
        return round(abs((x.after_us or 0) - (x.before_us or 0)), 6), x.before_us or 0

    return tuple(sorted(changes, key=rank, reverse=True))


def _clocks(run: Run, with_step: bool) -> dict[str, float]:
    if not with_step:
        return {"in all": run.time_us, "on the cores": run.aicore_us}
    waits = {name: getattr(run.split, key, 0) for key, name in _WAITS.items()}
    return {"step": run.step_us or 0, "kernels": run.time_us, **waits}


def _pipes(before: Entry, after: Entry) -> tuple[TimeChange, ...]:
    """A run's MTE2 is that of its busier kind of core, so that is named if the runs differ."""
    is_mixed = len({run.cores.unit for run in before.runs + after.runs}) > 1

    def busy_us(run: Run) -> dict[str, float]:
        loads = CUBE_LOADS if run.cores.unit == "cube" else HELPER_LOADS
        return {loads if is_mixed and x == "MTE2" else x: y.busy_us for x, y in run.pipes.items()}

    return _times(before, after, busy_us)


def _traffic(before: Entry, after: Entry) -> tuple[BytesChange, ...]:
    has_paths = not (_lacks_paths(before) or _lacks_paths(after))

    def moved_bytes(run: Run) -> dict[str, float]:
        own = run.traffic
        return {
            "read": own.gm_read_bytes, "written": own.gm_write_bytes,
            "crossing HBM": own.hbm_bytes, "sent on links": own.sent_bytes,
            **{f"{x.source} to {x.target}": x.size_bytes for x in own.paths if has_paths},
        }  # fmt: skip

    old, new = _added_up(before, moved_bytes), _added_up(after, moved_bytes)
    changes = (BytesChange(x, round(old.get(x, 0)), round(new.get(x, 0))) for x in old | new)
    return tuple(x for x in changes if x.before_bytes or x.after_bytes)


def _lacks_paths(entry: Entry) -> bool:
    return any(run.traffic.gm_write_bytes and not run.traffic.paths for run in entry.runs)


def _side(entry: Entry) -> Side:
    time_us = entry.total(lambda run: run.time_us)
    moved = defaultdict[tuple[str, str, float | None], int](int)
    for run, count in entry.launches:
        for path in run.traffic.paths:
            moved[path.source, path.target, path.peak_gb_s] += path.size_bytes * count
    paths = tuple(
        PathUse(source, target, size_bytes, size_bytes / time_us / 1e3, peak_gb_s)
        for (source, target, peak_gb_s), size_bytes in moved.items()
    )
    by_call = _added_up(entry, lambda run: {run.call: run.time_us})
    main = max(entry.runs, key=lambda run: by_call[run.call])
    layout = f", {entry.fit.layout}" if entry.fit and entry.fit.layout.dies > 1 else ""
    launches = sum(count for _, count in entry.launches)
    call = request_text(main) + layout
    return Side(call, launches, main.bound, time_us, paths, l2_hit_share(paths))


def _steps_us(before: Entry, after: Entry) -> list[float]:
    return [x.fit.step_us for x in (before, after) if x.fit and x.fit.step_us]


def pair_of(before: Entry, after: Entry) -> Pair:
    """Each report is held to the time in its own headline, which for a model is its step."""
    sides, steps_us = (_side(before), _side(after)), _steps_us(before, after)
    clock: Clock = "step_us" if len(steps_us) == 2 else "time_us"
    before_us, after_us = steps_us if clock == "step_us" else (x.time_us for x in sides)
    runs = before.runs + after.runs
    has_steps = all(run.step_us for run in runs)
    kernels = _times(before, after, lambda run: {run.op: run.time_us})
    ops = _times(before, after, lambda run: {x.name: x.time_us for x in run.by_op})
    layers = _times(before, after, lambda run: {x.name: x.time_us for x in run.by_layer})
    return Pair(
        before.name if before.name == after.name else f"{before.name} to {after.name}",
        clock, before_us, after_us, after_us / before_us - 1, *sides,
        times=_times(before, after, lambda run: _clocks(run, has_steps)),
        parts=_times(before, after, time_parts),
        pipes=_pipes(before, after),
        traffic=_traffic(before, after),
        lines=_largest_first(line_changes(before, after)),
        by_kernel=_largest_first(kernels) if len(runs) > 2 else (),
        by_op=_largest_first(ops),
        by_layer=_largest_first(layers),
    )  # fmt: skip


def listed(texts: list[str]) -> str:
    more = len(texts) - _LISTED
    return "; ".join(texts[:_LISTED]) + f"; and {more:,} more" * (more > 0) or "none"


def unlike(before: Entry, after: Entry) -> Iterator[str]:
    """What else may explain a change, besides the user's edit."""
    aspects: dict[str, Callable[[Entry], list[str]]] = {
        "devices": lambda x: [device_text(run) for run in x.runs],
        "calls or their operands": lambda x: [run.call for run in x.runs],
        "options": lambda x: [f"{k}={v}" for run in x.runs for k, v in run.options.items()],
        "layouts": lambda x: [str(x.fit.layout)] if x.fit else [],
    }
    for aspect, texts in aspects.items():
        old, new = (dict.fromkeys(texts(entry)) for entry in (before, after))
        gone, added = [x for x in old if x not in new], [x for x in new if x not in old]
        if gone or added:
            yield f"The {aspect} differ. Before: {listed(gone)}. After: {listed(added)}."
    if (before.fit or after.fit) and len(_steps_us(before, after)) < 2:
        yield "Not both have the time of a model's step, so their kernels' times are compared."
    if _lacks_paths(before) or _lacks_paths(after):
        yield "A report of an earlier release has no bytes for each path, so those are left out."
