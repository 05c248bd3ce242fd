"""Quick estimates of a step, which say what is worth simulating.

A kernel is estimated by its roofline, times the error that this had on the most similar kernels
that were simulated. So the estimates are good where the search has been.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import cache
from math import exp, hypot, log
from typing import NamedTuple

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.models.served.writer import Writer, Written
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.ir.trace import Pipeline
from ascendsim.simulator.measured.library_kernels import Die, library_kernel
from ascendsim.simulator.measured.workload import Workload
from ascendsim.simulator.schedule.launches import Timed, cycles_alone
from ascendsim.simulator.schedule.pipeline import Span, step_us_of
from ascendsim.simulator.schedule.step import issue_us

_USUAL_START_US = 6
_USUAL_EFFICIENCY = 0.7
_PRODUCTS = "matmul", "scaled_mm", "grouped_matmul", "grouped_swiglu_quant"
_GATHERS = "index_select", "window_copy"  # They read no more than they write.


class Sketch(NamedTuple):
    """A step before lowering. Each part has its host's time, and its kernels by their numbers."""

    parts: dict[int, tuple[float, list[int]]]
    pipeline: Pipeline
    lead_us: float


def _roofline_us(launch: Written, specs: list[Spec], device: Device) -> float:
    op, keywords = launch.workload.op, dict(launch.workload.keywords)
    read_bytes, written_bytes = (
        sum(x.size_bytes for x in side) for side in (launch.reads, launch.writes)
    )
    macs, used = 0.0, [1]
    if op in _PRODUCTS:
        rows = specs[0].elements / specs[0].shape[-2 if keywords.get("a_trans") else -1]
        macs = rows * specs[1].shape[-2] * specs[1].shape[-1]
        used = [n > 0 for n in keywords.get("group_sizes", used)]
        read_bytes -= round(specs[1].size_bytes * (1 - sum(used) / len(used)))
    elif op.startswith("attention"):
        macs = 2 * specs[0].elements * specs[1].shape[2 if keywords.get("layout") else 1]
    elif op in _GATHERS:
        read_bytes = written_bytes
    bits = specs[0].dtype.bits if macs else 16
    macs_per_cycle = device.cube.macs_per_cycle["fp16"] * 16 / bits * device.cores_of("cube")
    bytes_us = (read_bytes + written_bytes) / device.bandwidth.hbm_peak_gb_s / 1e3
    return (
        _USUAL_START_US
        + hypot(bytes_us, macs / macs_per_cycle / device.clock_mhz) / _USUAL_EFFICIENCY
    )


class _Family:
    """The kernels of one op on operands of the same types and ranks."""

    def __init__(self) -> None:
        self.places: dict[int, list[float]] = {}  # By number: the logarithms of its sizes.
        self.errors: dict[int, float] = {}  # The logarithm of simulated over roofline.

    def errors_at(self, numbers: list[int]) -> list[float]:
        if not self.errors:
            return [0] * len(numbers)
        asked, known = (np.array([self.places[n] for n in x]) for x in (numbers, self.errors))
        weights = (np.square(asked[:, None] - known).sum(-1) + 1e-6) ** -1.5
        found: list[float] = (weights @ list(self.errors.values()) / weights.sum(-1)).tolist()
        return found


class Estimator:
    def __init__(self, device: Device) -> None:
        self._device, self._die, self._issue_us = device, Die.of(device), issue_us(device.host)
        self._numbers: dict[Workload, int] = {}
        self._rooflines_us, self._times_us = list[float](), list[float]()
        self._families = defaultdict[Hashable, _Family](_Family)
        self._family_of: dict[int, _Family] = {}

    def _number(self, launch: Written) -> int:
        workload = launch.workload
        if (number := self._numbers.setdefault(workload, len(self._numbers))) < len(self._times_us):
            return number
        if find_op(workload.op).collective:  # Links are quick to simulate.
            cycles = cycles_alone(library_kernel(workload, self._die), self._device)
            base_us, error = cycles / self._device.clock_mhz, 0.0
        else:
            specs = [x for _, x in workload.keywords if isinstance(x, Spec)]
            base_us = _roofline_us(launch, specs, self._device)
            family = self._families[workload.op, *((x.dtype, len(x.shape)) for x in specs)]
            family.places[number] = [log(base_us), *(log(n) for x in specs for n in x.shape)]
            self._family_of[number], (error,) = family, family.errors_at([number])
        self._rooflines_us.append(base_us)
        self._times_us.append(base_us * exp(error))
        return number

    def sketch(self, w: Writer, is_served: bool) -> Sketch:
        host_us, numbers = defaultdict[int, float](float), defaultdict[int, list[int]](list)
        for x in w.launches:
            host_us[x.part] += self._issue_us[x.issue] * x.times
            numbers[x.part] += [] if x.overlaps else [self._number(x)] * x.times
        parts = {part: (us, numbers[part]) for part, us in host_us.items()}
        return Sketch(parts, w.pipeline, self._device.host.server_step_us * is_served)

    def step_us(self, sketch: Sketch) -> float:
        die_us = {
            part: sum(map(self._times_us.__getitem__, numbers))
            for part, (_, numbers) in sketch.parts.items()
        }

        @cache
        def span(parts: tuple[int, ...]) -> Span:
            own = [part for part in parts if part in die_us]
            busy_us = max(sum(die_us[n] for n in own), sum(sketch.parts[n][0] for n in own))
            return Span(sketch.lead_us, busy_us, busy_us)

        return step_us_of(sketch.pipeline, span)

    def learn(self, w: Writer, timed: Timed) -> None:
        cycles = dict(zip((x.kernel for x in timed.trace.launches), timed.timings, strict=True))
        for launch in w.launches:
            number, timing = (
                self._number(launch),
                cycles.get(library_kernel(launch.workload, self._die)),
            )
            if timing and number in self._family_of:
                time_us = timing.cycles / self._device.clock_mhz
                self._family_of[number].errors[number] = log(time_us / self._rooflines_us[number])
        for family in self._families.values():
            numbers = list(family.places)
            for number, error in zip(numbers, family.errors_at(numbers), strict=True):
                self._times_us[number] = self._rooflines_us[number] * exp(error)
