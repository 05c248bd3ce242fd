"""Fits device figures to measured times, by robust Gauss-Newton steps on the logarithms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ascendsim.configs.loader import with_figures
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Program
from ascendsim.simulator.measured.parameters import PARAMETERS, Parameter
from ascendsim.simulator.measured.workload import Workload
from ascendsim.simulator.schedule.startup import Startup, startup_of
from ascendsim.simulator.schedule.timing import cost_program, time_op

# The longest step of each round, which chooses the tiles and measures the slopes anew.
REACHES = (0.5, 0.4, 0.25, 0.12)
_STEPS = 3
_NUDGE = 0.08
_LOSS_POWER = 0.3
_TYPICAL_ERROR = 0.1  # Rows much further off than this pull less and less.
# How firmly a figure is held to where it started, by its grade.
_FIRMNESS = {"spec": 0.5, "measured": 0.5, "derived": 0.25, "vendor-model": 0.25}
_LEAST_FIRMNESS = 0.05
_TILED_WEIGHT = 6.0  # A row whose tile is known tests the mechanism alone.


@dataclass(frozen=True)
class Case:
    workload: Workload
    device: Device


@dataclass(frozen=True)
class _Lowered:
    program: Program
    options: Options
    launch: Startup


class Model:
    """Predictions as a function of the logarithms of the figures. It holds no measured time."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = cases
        self.devices = {case.device.name: case.device for case in cases}
        starts: dict[tuple[Parameter, str], tuple[float, float]] = {}
        for device in self.devices.values():
            figures = device.figures()
            for parameter in PARAMETERS:
                if figures.get(parameter.key):  # Zero means that the hardware has no such cost.
                    grade = device.provenance[parameter.key].grade
                    firmness = _FIRMNESS.get(grade, _LEAST_FIRMNESS)
                    # Boards differ in their memory and their launch, but hardly in their cores.
                    if (
                        grade == "fitted"
                        and not parameter.by_memory
                        and parameter.acts_on != "launch"
                    ):
                        firmness = _FIRMNESS["measured"]
                    starts.setdefault(
                        (parameter, parameter.scope(device)), (figures[parameter.key], firmness)
                    )
        self.unknowns = list(starts)
        self.start = np.log([value for value, _ in starts.values()])
        self.firmness = np.array([firmness for _, firmness in starts.values()])
        self.low = np.minimum(np.log([p.low for p, _ in starts]), self.start)
        self.high = np.maximum(np.log([p.high for p, _ in starts]), self.start)
        self.slopes = np.zeros((len(cases), len(starts)))  # Of the timeline's cycles.
        self._lowered: list[_Lowered] = []

    def figures(self, point: Array, device: Device) -> dict[str, float]:
        return {
            parameter.key: float(f"{np.exp(value):.4g}")
            for (parameter, scope), value in zip(self.unknowns, point, strict=True)
            if scope == parameter.scope(device)
        }

    def _devices(self, point: Array) -> dict[str, Device]:
        return {
            n: with_figures(d, self.figures(point, d), "a fit") for n, d in self.devices.items()
        }

    def _lower(self, point: Array, rows: Sequence[int]) -> list[_Lowered]:
        devices, found = self._devices(point), []
        for case in (self.cases[row] for row in rows):
            problem, tile = case.workload.problem(devices[case.device.name])
            program = problem.program(tile)
            found.append(
                _Lowered(program, problem.options, startup_of(program.stages, problem.options))
            )
        return found

    def _cycles(self, point: Array, rows: Sequence[int], lowered: Sequence[_Lowered]) -> Array:
        devices, cycles = self._devices(point), []
        for row, at in zip(rows, lowered, strict=True):
            device = devices[self.cases[row].device.name]
            timing = time_op(cost_program(at.program, device, at.options), device, at.options)
            cycles.append(max(1.0, timing.cycles - timing.startup_cycles))
        return np.array(cycles)

    def timeline_cycles(self, point: Array, rows: Sequence[int]) -> Array:
        return self._cycles(point, rows, [self._lowered[row] for row in rows])

    def launch_cycles(self, point: Array, rows: Sequence[int]) -> Array:
        devices = self._devices(point)
        return np.array(
            [self._lowered[r].launch.cycles(devices[self.cases[r].device.name]) for r in rows]
        )

    def predicted_us(self, point: Array, rows: Sequence[int]) -> Array:
        """As `replay` would give it: with the tiles chosen for these very figures."""
        devices, lowered = self._devices(point), self._lower(point, rows)
        at = [devices[self.cases[row].device.name] for row in rows]
        launch = [x.launch.cycles(device) for x, device in zip(lowered, at, strict=True)]
        return np.asarray((self._cycles(point, rows, lowered) + launch) / [d.clock_mhz for d in at])

    def nudged(self, point: Array, column: int) -> tuple[Array, float]:
        moved, nudge = (
            point.copy(),
            _NUDGE if point[column] + _NUDGE <= self.high[column] else -_NUDGE,
        )
        moved[column] += nudge
        return moved, nudge

    def linearise(self, point: Array) -> None:
        every = range(len(self.cases))
        self._lowered = self._lower(point, every)
        here = self.timeline_cycles(point, every)
        for column, (parameter, scope) in enumerate(self.unknowns):
            rows = [
                row
                for row in every
                if scope == parameter.scope(self.cases[row].device)
                and parameter.acts_on
                in ("both", "cube" if self._lowered[row].launch.on_cube else "vector")
            ]
            if rows:
                moved, nudge = self.nudged(point, column)
                self.slopes[rows, column] = (
                    np.log(self.timeline_cycles(moved, rows) / here[rows]) / nudge
                )


def _loss(errors: Array, weights: Array) -> float:
    """Quadratic in small errors, and growing a little slower than large ones."""
    return (
        float(weights @ (1 + (errors / _TYPICAL_ERROR) ** 2) ** _LOSS_POWER)
        * _TYPICAL_ERROR**2
        / _LOSS_POWER
    )


def _step(
    model: Model, point: Array, errors: Array, slopes: Array, weights: Array, reach: float
) -> Array:
    """The best step within `reach` if the slopes held, by reweighted least squares."""
    from scipy.optimize import lsq_linear

    bounds = np.maximum(model.low - point, -reach) - 1e-9, np.minimum(model.high - point, reach)
    prior, step = np.diag(model.firmness), np.zeros(len(point))
    for _ in range(12):
        pull = np.sqrt(
            weights * (1 + ((errors + slopes @ step) / _TYPICAL_ERROR) ** 2) ** (_LOSS_POWER - 1)
        )
        system = np.vstack([slopes * pull[:, None], prior])
        wanted = np.concatenate([-errors * pull, prior @ (model.start - point)])
        step = lsq_linear(system, wanted, bounds, method="bvls").x
    return step


def improve(model: Model, point: Array, rows: list[int], measured_us: Array, reach: float) -> Array:
    """Steps from `point` toward the best fit to `rows` alone, on the model's present slopes."""
    cases = [model.cases[row] for row in rows]
    measured = measured_us[rows] * [case.device.clock_mhz for case in cases]
    weights = np.array([_TILED_WEIGHT if case.workload.tile else 1.0 for case in cases])

    def evaluate(at: Array) -> tuple[float, Array, Array]:
        timeline, launch = model.timeline_cycles(at, rows), model.launch_cycles(at, rows)
        moved = float(np.sum((model.firmness * (at - model.start)) ** 2))
        return _loss(np.log((timeline + launch) / measured), weights) + moved, timeline, launch

    loss, timeline, launch = evaluate(point)
    for _ in range(_STEPS):
        slopes = model.slopes[rows] * timeline[:, None]
        for column, (parameter, _) in enumerate(model.unknowns):
            if parameter.acts_on == "launch":
                moved, nudge = model.nudged(point, column)
                slopes[:, column] = (
                    np.log(model.launch_cycles(moved, rows) / launch) / nudge * launch
                )
        total = timeline + launch
        step = _step(
            model, point, np.log(total / measured), slopes / total[:, None], weights, reach
        )
        tried = np.clip(point + step, model.low, model.high)
        if (outcome := evaluate(tried))[0] < loss:
            point, (loss, timeline, launch) = tried, outcome
        else:  # Another pipe has become the bound, and the slopes did not see it coming.
            reach /= 3
    return point


def fit(model: Model, measured_us: Array, done: Callable[[], None]) -> Array:
    point = model.start
    for reach in REACHES:
        model.linearise(point)
        point = improve(model, point, list(range(len(model.cases))), measured_us, reach)
        done()
    return point
