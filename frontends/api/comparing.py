"""Runs subjects on several devices, and says what the reader should know of their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING, cast

from ascendsim.api.path import outcome
from ascendsim.api.progress import shown
from ascendsim.api.tuning import best_choices, with_tuned_ops
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel
from ascendsim.ops.stacks.problem import OpKernel
from ascendsim.reports.results.comparison import Comparison
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.pipes.links import LINKS
from ascendsim.simulator.schedule.timing import TIED_WITHIN

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

Point = tuple[Subject, Mapping[str, Device]]  # With the devices by name.


def _writes_its_operands(trace: Trace) -> bool:
    return trace.arrays is not None and not isinstance(trace.alone, OpKernel | CollectiveKernel)


def _best_outcome(trace: Trace, device: Device, tunes: bool) -> Result | Verdict:
    return outcome(with_tuned_ops(trace, device) if tunes else trace, device)


def compared(
    points: Sequence[Point], tunes: bool, executor: Executor | None, need: Need
) -> list[Comparison]:
    """A comparison for each point. With `tunes`, each device gets its own best choices."""
    points = [(subject.searching({}) if tunes else subject, devices) for subject, devices in points]
    work = [(subject, device) for subject, devices in points for device in devices.values()]
    found: list[Result | Verdict | Future[Result | Verdict]] = []
    traces = [
        subject.trace(device, best_choices(subject, device, executor) if tunes else None, need)
        for subject, device in work
    ]
    written: dict[Subject, list[Array]] = {}  # A kernel's values are computed on one device only.
    try:
        with shown("comparing") as progress:
            for trace, (subject, device) in zip(traces, work, strict=True):
                trace = replace(trace, arrays=None) if subject in written else trace
                if executor and not _writes_its_operands(trace):
                    found.append(executor.submit(_best_outcome, trace, device, tunes))
                    continue
                found.append(here := _best_outcome(trace, device, tunes))
                if _writes_its_operands(trace) and isinstance(here, Result):
                    written[subject] = list(here.outputs)
                progress(len(found), len(work))
            done = []
            for (subject, _), x in zip(work, found, strict=True):
                x = x if isinstance(x, Result | Verdict) else x.result()
                shares = isinstance(x, Result) and subject in written
                done.append(cast(Result, x)._with_outputs(written[subject]) if shares else x)
                progress(len(done), len(work))
    finally:
        for future in (x for x in found if not isinstance(x, Result | Verdict)):
            future.cancel()
    remaining = zip(traces, done, strict=True)
    return [_comparison(devices, [next(remaining) for _ in devices]) for _, devices in points]


def _comparison(
    devices: Mapping[str, Device], found: Sequence[tuple[Trace, Result | Verdict]]
) -> Comparison:
    trace, outcomes = found[0][0], dict(zip(devices, (x for _, x in found), strict=True))
    results = {name: x for name, x in outcomes.items() if isinstance(x, Result)}
    refused = {name: x for name, x in outcomes.items() if isinstance(x, Verdict)}
    reading = trace.alone.problem.call.reading if isinstance(trace.alone, OpKernel) else ()
    warnings = (
        x.message for own, result in found if isinstance(result, Result) for x in own.findings
    )
    notes = [*reading, *trace.notes, *dict.fromkeys(warnings)]
    alone = (name for name, result in results.items() if LINKS not in result.pipes)
    notes += twin_notes({name: devices[name] for name in alone})
    notes += order_notes([result._run for result in results.values()])
    return Comparison(trace.call, results, refused, notes)


def twin_notes(devices: dict[str, Device]) -> list[str]:
    return [
        f"{b.product} ({b.name}) has the same figures as {a.product} ({a.name}), die for die, so "
        "their times are identical."
        for a, b in combinations(devices.values(), 2)
        if a.figures() == b.figures()
    ]


def order_notes(runs: Sequence[Run]) -> list[str]:
    """Where halving or doubling an assumed figure of one device would turn two of them round."""
    doubts: dict[str, list[str]] = {}
    for fast, slow in combinations(sorted(runs, key=lambda run: run.time_us), 2):
        lead_us = slow.time_us - fast.time_us
        sways = [
            (us * change, key)
            for run, change in ((fast, 1.0), (slow, 0.5))
            for key, us in (run.trust.assumed_us or {}).items()
        ]
        keys = dict.fromkeys(key for us, key in sorted(sways, reverse=True) if us > lead_us)
        if keys and lead_us > TIED_WITHIN * fast.time_us:
            names = (x.product if fast.product != slow.product else x.device for x in (fast, slow))
            doubts.setdefault(", ".join(keys), []).append(" before ".join(names))
    return [
        f"The order ({'; '.join(pairs)}) may be wrong: it rests on the assumed {keys}."
        for keys, pairs in doubts.items()
    ]
