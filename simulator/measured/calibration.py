"""Fits devices to measurements, and says by cross-validation how well that carries over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from zlib import crc32

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.attributes import guesses_work
from ascendsim.simulator.measured.fitting import REACHES, Case, Model, fit, refit
from ascendsim.simulator.measured.replay import predict
from ascendsim.simulator.measured.timers import telling
from ascendsim.simulator.measured.workload import Measurement, Workload
from ascendsim.simulator.progress import Progress

if TYPE_CHECKING:
    from concurrent.futures import Executor

FOLDS = 5
MAX_FITTED_KERNELS = 3000


@dataclass(frozen=True)
class Conditions:
    op: str
    cache: str
    runtime: str


@dataclass(frozen=True)
class FittedRow:
    id: str
    call: str
    family: str
    device: str
    source: str
    measured_us: float
    before_us: float
    held_out_us: float  # From a fit that saw no row of its problem.
    other_sources_us: float | None = None  # From a fit that saw no row of its source.
    conditions: Conditions | None = None


@dataclass(frozen=True)
class FittedFigure:
    key: str
    scope: str  # The architecture or memory system that shares it.
    before: float
    after: float


@dataclass(frozen=True)
class Calibrated:
    file: str
    rows: tuple[FittedRow, ...]
    figures: tuple[FittedFigure, ...]
    notes: tuple[str, ...]
    pipes: tuple[FittedRow, ...] = ()  # One for each counter, whose name is its `family`.


def problem_key(workload: Workload) -> str:
    """Equal for bf16 and fp16 twins, for tile variants, and for one problem on several chips."""
    operands = [
        replace(x, dtype=DType.FP16) if isinstance(x, Spec) and x.dtype is DType.BF16 else x
        for x in workload.operands
    ]
    return f"{workload.op} {' '.join(map(str, operands))}"


def folds_of(workloads: Sequence[Workload]) -> list[int]:
    keys = list(map(problem_key, workloads))
    shuffled = sorted(set(keys), key=lambda key: (crc32(key.encode()), key))
    fold = {key: place % FOLDS for place, key in enumerate(shuffled)}
    return [fold[key] for key in keys]


def fit_architecture(
    cases: list[Case],
    measured: list[float],
    groupings: list[list[str]],
    done: Callable[[], None] = lambda: None,
) -> tuple[list[FittedFigure], list[list[float]]]:
    """The figures, and for each grouping, every row's prediction with its group left out."""
    model, measured_us = Model(cases), np.array(measured)
    point = fit(model, measured_us, done)
    held_out = []
    for groups in groupings:
        predicted = np.zeros(len(cases))
        for left_out in dict.fromkeys(groups):
            test = [row for row, group in enumerate(groups) if group == left_out]
            train = [row for row, group in enumerate(groups) if group != left_out]
            predicted[test] = model.predicted_us(refit(model, train, measured_us), test)
            done()
        held_out.append(predicted.tolist())
    figures = [
        FittedFigure(parameter.key, scope, *(float(f"{np.exp(x):.4g}") for x in (before, after)))
        for (parameter, scope), before, after in zip(
            model.unknowns, model.start, point, strict=True
        )
        if abs(after - before) > 1e-3
    ]
    return figures, held_out


def _median_counters(twins: Sequence[tuple[Measurement, Device]]) -> dict[str, float]:
    counted = [row.counters_us for row, _ in twins if row.counters_us]
    return {
        name: float(np.median([x.get(name, 0) for x in counted])) for name in (counted or [{}])[0]
    }


def calibrate(
    file: str,
    rows: Sequence[tuple[Measurement, Device]],
    by_source: bool,
    executor: Executor | None,
    progress: Progress,
) -> Calibrated:
    """Equal kernels are fitted once, at the median of their times."""
    equal: dict[tuple[Workload, str, str, str], list[tuple[Measurement, Device]]] = {}
    for row, device in rows:
        if row.workload and row.measured_us and not (row.off_core or guesses_work(row.workload)):
            key = row.workload_on(device), device.name, row.source, row.timer
            equal.setdefault(key, []).append((row, device))
    if len(equal) > MAX_FITTED_KERNELS:
        raise InputError(
            f"{file} has {len(equal):,} different kernels; the limit is "
            f"{MAX_FITTED_KERNELS:,}. Take a sample."
        )
    cases, fitted, used = list[Case](), list[FittedRow](), 0
    for (workload, name, source, timer), twins in equal.items():
        row, device = twins[0]
        if (before := predict(workload, device, own_cores=True)).time_us:
            measured_us = float(np.median([twin.measured_us or 0 for twin, _ in twins]))
            family = find_op(workload.op).family
            cases.append(Case(workload, device, timer=timer))
            conditions = Conditions(workload.op, workload.options.cache, workload.options.runtime)
            times = measured_us, before.time_us, 0, None
            fitted.append(FittedRow(row.id, before.call, family, name, source, *times, conditions))
            used += len(twins)
            for counter, busy_us in telling(_median_counters(twins), measured_us).items():
                ours_us = (before.pipes_us or {}).get(counter)
                if ours_us:  # Else our kernel has no such pipe, and no figure would mend that.
                    cases.append(Case(workload, device, counter))
                    fitted.append(
                        replace(fitted[-1], family=counter, measured_us=busy_us, before_us=ours_us)
                    )
    folds = folds_of([case.workload for case in cases])
    if len(set(folds)) < 2:
        raise InputError(
            f"{file} has too few timed kernels that can be modelled: a fit needs at least two "
            "different ones. `ascendsim replay` says why rows are skipped."
        )
    groupings = [list(map(str, folds))] + [[row.source for row in fitted]] * by_source
    architectures: dict[str, list[int]] = {}  # They share no figure, so each is fitted apart.
    for number, case in enumerate(cases):
        architectures.setdefault(case.device.architecture, []).append(number)
    work = [
        (
            [cases[n] for n in members],
            [fitted[n].measured_us for n in members],
            [[g[n] for n in members] for g in groupings],
        )
        for members in architectures.values()
    ]
    total = sum(len(REACHES) + sum(len(set(groups)) for groups in job[2]) for job in work)
    ticks = iter(range(1, total + 1))
    if executor is None:
        outcomes = [fit_architecture(*job, lambda: progress(next(ticks), total)) for job in work]
    else:
        progress(0, total)
        outcomes = list(executor.map(fit_architecture, *zip(*work, strict=True)))
    for members, (_, (held_out, *others)) in zip(architectures.values(), outcomes, strict=True):
        for place, number in enumerate(members):
            other = others[0][place] if others else None
            fitted[number] = replace(
                fitted[number], held_out_us=held_out[place], other_sources_us=other
            )
    notes = [f"{len(rows) - used:,} rows could not be used; `ascendsim replay` says why."]
    figures = tuple(figure for found, _ in outcomes for figure in found)
    kernels, pipes = (
        tuple(x for x, case in zip(fitted, cases, strict=True) if bool(case.counter) is are_pipes)
        for are_pipes in (False, True)
    )
    return Calibrated(file, kernels, figures, tuple(notes[: used < len(rows)]), pipes)
