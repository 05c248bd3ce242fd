"""Predicts each row of a table of measurements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.configs.loader import load_device
from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.measured.timers import TIMERS_US
from ascendsim.simulator.measured.whole import (
    NOT_MODELLED,
    CoreTime,
    RowTime,
    Whole,
    core_time_of,
    whole_of,
)
from ascendsim.simulator.measured.workload import Measurement, Workload
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.code import with_code_state
from ascendsim.simulator.schedule.counters import counters_us
from ascendsim.simulator.schedule.launches import timed
from ascendsim.simulator.schedule.totals import totals_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Prediction(NamedTuple):
    time_us: float | None
    floor_us: float | None = None
    bound: str = ""
    call: str = ""
    family: str = ""
    skipped: str | None = None
    pipes_us: dict[str, float] | None = None
    form: str = ""


@dataclass(frozen=True, slots=True)
class ReplayedRow:
    id: str
    op: str
    call: str
    family: str
    device: str
    predicted_us: float | None
    measured_us: float | None
    skipped: str | None  # Why there is no prediction.
    floor_us: float | None  # The roofline: what the chip could do at best.
    bound: str
    by_device: dict[str, float | None]  # Only when several devices were asked for.
    kept_as: str = ""  # With no prediction, the heading under which its measured time is kept.
    assumes: tuple[str, ...] = ()
    pipes_us: dict[str, float] | None = None  # How long each is busy, by msprof's names for them.
    measured_pipes_us: dict[str, float] | None = None
    form: str = ""  # Which of the library's kernels for the op it is timed as.


@dataclass(frozen=True)
class Replayed:
    file: str
    rows: tuple[ReplayedRow, ...]
    notes: tuple[str, ...]
    whole: tuple[Whole, ...] = ()  # For each device, unless the rows are of several chips.
    core_time: CoreTime | None = None


def _on_links(workload: Workload, device: Device) -> Prediction:
    """It has no roofline, since its measured time is partly a wait for the other dies."""
    try:
        kernel = workload.on_links(device.system)
    except InputError as error:
        return Prediction(None, skipped=str(error))
    if not (judgement := stack_of(kernel.options).judge(kernel, device)).ok:
        return Prediction(None, skipped=judgement.findings[0].message)
    timing = timed(Trace.of(kernel), device).whole
    bound, family = totals_of(timing, device).bound(timing), kernel.op_call.op.family
    time_us, pipes_us = timing.cycles / device.clock_mhz, counters_us(timing, device)
    return Prediction(time_us, None, bound, kernel.call, family, pipes_us=pipes_us)


def predict(workload: Workload, device: Device, own_cores: bool) -> Prediction:
    if find_op(workload.op).collective:
        return _on_links(workload, device)
    try:
        kernel = workload.kernel(device, own_cores)
        timing = timed(Trace.of(kernel), device).whole
    except InputError as error:
        return Prediction(None, skipped=str(error))
    totals, family = totals_of(timing, device), kernel.problem.call.op.family
    floor_us = device.launch.base_us + max(totals.roofline_us(device))
    time_us = timing.cycles / device.clock_mhz
    pipes_us, form = counters_us(timing, device), kernel.options.form
    return Prediction(
        time_us, floor_us, totals.bound(timing), kernel.call, family, None, pipes_us,
        form.name if form else "",
    )  # fmt: skip


def replay(
    file: str,
    measurements: Sequence[Measurement],
    devices: Mapping[str, Device],
    default: Device,
    executor: Executor | None,
    progress: Progress,
    system: System | None = None,
) -> Replayed:
    """Rows run on each of `devices`; with none, on the device that they name, or else `default`."""

    @cache
    def named(name: str) -> Device | str:
        try:
            return load_device(name) if name else default
        except InputError as error:
            return str(error)

    places: dict[tuple[int, int, bool, str], int] = {}  # Equal rows are simulated once.
    work: list[tuple[Workload, Device, bool]] = []

    def plan(row: Measurement, device: Device | str) -> int | Prediction:
        if row.workload is None or isinstance(device, str):
            return Prediction(None, skipped=row.skipped or str(device))
        # A measured core count stands only on the chip that it was measured on.
        own_cores = len(devices) < 2 and (
            not row.device or named(row.device) is device or not devices
        )
        cache_state = with_code_state(row.workload.options, row.code_age_bytes, device).cache
        key = id(row.workload), id(device), own_cores, cache_state
        if key not in places:
            places[key] = len(work)
            work.append((row.workload_on(device), load_device(device, system), own_cores))
        return places[key]

    planned = [
        [plan(row, d) for d in devices.values() or [named(row.device)]] for row in measurements
    ]
    columns = zip(*work, strict=True) if work else ((), (), ())
    predictions: list[Prediction] = []
    for prediction in (
        executor.map(predict, *columns, chunksize=16) if executor else map(predict, *columns)
    ):
        predictions.append(prediction)
        progress(len(predictions), len(work))

    rows, refusals = [], dict[str, list[str]]()
    for row, plans in zip(measurements, planned, strict=True):
        found = [predictions[at] if isinstance(at, int) else at for at in plans]
        first, device = found[0], next(iter(devices.values()), None) or named(row.device)
        by_device = (
            {name: x.time_us for name, x in zip(devices, found, strict=True)}
            if len(found) > 1
            else {}
        )
        for name, other in zip(devices, found, strict=False):
            if other.skipped and not first.skipped:
                refusals.setdefault(name, []).append(f"{row.name}: {other.skipped}")
        rows.append(
            ReplayedRow(
                row.id,
                row.name,
                first.call,
                first.family,
                row.device if isinstance(device, str) else device.name,
                first.time_us,
                row.measured_us,
                first.skipped,
                first.floor_us,
                first.bound,
                by_device,
                "" if first.time_us is not None else row.off_core or NOT_MODELLED,
                _assumptions(row),
                first.pipes_us,
                row.counters_us,
                first.form,
            )
        )
    notes = []
    if not devices and not all(row.device for row in measurements):
        notes.append(
            f"The file names no device, so {default.name} is assumed. Name yours with --device."
        )
    if any(
        row.off_core and ours.predicted_us for ours, row in zip(rows, measurements, strict=True)
    ):
        notes.append(
            "A collective's measured time includes its wait for the slowest die, and its "
            "prediction does not."
        )
    for timer in sorted({row.timer for row in measurements} - {""}):
        notes.append(f"With timer={timer}, {TIMERS_US[timer]} us are taken off the measured time.")
    if len(devices) > 1:
        notes.append(f"Errors are those of the first device, {next(iter(devices))}.")
    notes += (
        f"On {name}, {len(reasons):,} more of the rows cannot run, and keep their measured time. "
        f"The first is {reasons[0]}"
        for name, reasons in refusals.items()
    )

    def row_times(device: str | None) -> list[RowTime]:
        return [
            RowTime(
                ours.by_device.get(device or "", ours.predicted_us), row.measured_us, row.off_core
            )
            for ours, row in zip(rows, measurements, strict=True)
        ]

    chips = {row.device for row in rows}
    whole = tuple(
        whole_of(name, row_times(name)) for name in devices or (chips if len(chips) == 1 else ())
    )
    return Replayed(file, tuple(rows), tuple(notes), whole, core_time_of(row_times(None)))


def _assumptions(row: Measurement) -> tuple[str, ...]:
    """Each with the attribute that would replace it."""
    return tuple(
        f"{x.text} ({x.attribute})" if x.attribute and not x.given else x.text
        for x in (row.workload.assumptions if row.workload else ())
    )
