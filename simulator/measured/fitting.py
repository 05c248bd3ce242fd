"""Fits device figures to measured times, by robust least squares on the logarithms."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ascendsim.configs.loader import with_figures
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.stacks.stack import Startup, stack_of
from ascendsim.simulator.measured.parameters import PARAMETERS, Parameter
from ascendsim.simulator.measured.timers import TIMERS_US
from ascendsim.simulator.measured.workload import Workload
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.schedule.counters import counters_us
from ascendsim.simulator.schedule.timing import Timing, cost_program, time_program

# The longest step of each round, which chooses the tiles and measures the slopes anew.
REACHES = (0.5, 0.4, 0.25, 0.12)
_STEPS = 2  # In each round, each checked by simulating every row.
_NUDGE = 0.08
_LOSS_POWER = 0.3
_TYPICAL_ERROR = 0.1  # Rows much further off than this pull less and less.
# How firmly a figure is held to where it started, by its grade.
_FIRMNESS = {"spec": 0.5, "measured": 0.5, "derived": 0.25, "vendor-model": 0.25}
_LEAST_FIRMNESS = 0.05
_TASK_FIRMNESS = 0.15  # Unless tiles vary, the cost of bytes passes for that of a task.
# How one problem's time changes with its tile tests the mechanism, whatever its source adds.
_SWEEP_WEIGHT = 10.0
_COUNTER_WEIGHT = 0.5  # A kernel has several counters, and what the user asks for is its time.
_TIMER_FIRMNESS = 0.15
TIMER = "its timer"  # The scope of what a way of timing adds. No device has such a figure.


@dataclass(frozen=True)
class Case:
    workload: Workload
    device: Device
    counter: str = ""  # With one, what was measured is how long that pipe was busy.
    timer: str = ""


@dataclass(frozen=True)
class _Lowered:
    program: Program
    options: Options
    launch: Startup
    _timings: dict[Hashable, Timing] = field(default_factory=dict)

    @cached_property
    def by_algorithm(self) -> bool:
        return any(stage.tile_by_tile for stage in self.program.stages)

    def timing(self, device: Device) -> Timing:
        """Most figures leave a kernel as it is, and to cost it is quicker than to run it."""
        rounds = cost_program(self.program, device, self.options)
        costs = tuple(
            step.cost for own in rounds for costed, _ in own for step, _ in costed.steps()
        )
        key = costs, server_rates(device), device.runtime
        if key not in self._timings:
            if len(self._timings) > 1:  # The first is that of the anchor, and the last may repeat.
                self._timings.popitem()
            self._timings[key] = time_program(self.program, rounds, device, self.options)
        return self._timings[key]

    def feels(self, parameter: Parameter) -> bool:
        """Whether its timeline may change with that figure."""
        if parameter.acts_on == "tasks":
            return bool(self.program.task_groups)
        if parameter.acts_on == "blocks":
            return any(stage.opening for stage in self.program.stages)
        on_cube = any(stage.unit == "cube" for stage in self.program.stages)
        return parameter.acts_on in ("both", "cube" if on_cube else "vector")


class Anchor(NamedTuple):
    """The timelines of some rows, simulated at one point."""

    point: Array
    timeline_cycles: Array


def _firmness(parameter: Parameter, device: Device) -> float:
    grade = device.provenance[parameter.key].grade
    if parameter.acts_on == "tasks":
        return _TASK_FIRMNESS
    # Boards differ in their memory and their launch, but hardly in their cores.
    if grade == "fitted" and not parameter.by_memory and parameter.acts_on != "launch":
        return _FIRMNESS["measured"]
    return _FIRMNESS.get(grade, _LEAST_FIRMNESS)


class Model:
    """Predictions for one architecture, as a function of the logarithms of its figures. It holds
    no measured time."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self.cases = cases
        self.devices = {case.device.name: case.device for case in cases}
        starts: dict[tuple[Parameter, str], tuple[float, float]] = {}
        for device in self.devices.values():
            figures = device.figures()
            for parameter in PARAMETERS:
                # Zero means that the hardware has no such cost.
                if figures.get(parameter.key) and parameter.only_on in ("", device.architecture):
                    start = figures[parameter.key], _firmness(parameter, device)
                    starts.setdefault((parameter, parameter.scope(device)), start)
        for timer in sorted({case.timer for case in cases} - {""}):
            usual_us = TIMERS_US[timer]
            parameter = Parameter(f"timer.{timer}_us", usual_us / 10, usual_us * 4, "launch")
            starts[parameter, TIMER] = usual_us, _TIMER_FIRMNESS
        self.unknowns = list(starts)
        self.start = np.log([value for value, _ in starts.values()])
        self.firmness = np.array([firmness for _, firmness in starts.values()])
        self.low = np.minimum(np.log([p.low for p, _ in starts]), self.start)
        self.high = np.maximum(np.log([p.high for p, _ in starts]), self.start)
        self.slopes = np.zeros((len(cases), len(starts)))  # Of the timeline's cycles.
        self.anchor = Anchor(self.start, np.ones(len(cases)))  # Where those were measured.
        self._earlier: list[tuple[Anchor, Array]] = []  # Each round's anchor, with its slopes.
        self.of_launch = np.array([p.acts_on == "launch" for p, _ in starts])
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
        devices = self._devices(point)

        @cache
        def lowered(workload: Workload, name: str) -> _Lowered:
            kernel = workload.kernel(devices[name])
            (program,) = (stack := stack_of(kernel.options)).lower(kernel, devices[name])
            return _Lowered(program, kernel.options, stack.startup(program.stages, kernel.options))

        return [lowered(self.cases[row].workload, self.cases[row].device.name) for row in rows]

    def _cycles(self, point: Array, rows: Sequence[int], lowered: Sequence[_Lowered]) -> Array:
        devices, cycles = self._devices(point), []
        for row, at in zip(rows, lowered, strict=True):
            case = self.cases[row]
            timing = at.timing(device := devices[case.device.name])
            if case.counter:
                cycles.append(counters_us(timing, device)[case.counter] * device.clock_mhz)
            else:
                cycles.append(timing.cycles - timing.startup_cycles)
        return np.maximum(1.0, cycles)

    def timeline_cycles(self, point: Array, rows: Sequence[int]) -> Array:
        return self._cycles(point, rows, [self._lowered[row] for row in rows])

    def by_slopes(self, rows: Sequence[int]) -> Callable[[Array], Array]:
        """An estimate of the rows' timelines at any point.

        A kernel takes as long as its busiest pipe, and the slopes at one point know only the pipe
        that is busiest there. So the estimate is the greatest of those from all rounds.
        """
        slopes = np.array([x[rows] for _, x in self._earlier])
        here = self.anchor.point
        logs = np.array([
            np.log(anchor.timeline_cycles[rows]) + own @ (here - anchor.point)
            for (anchor, _), own in zip(self._earlier, slopes, strict=True)
        ])  # fmt: skip
        logs = np.minimum(logs, logs[-1])  # None may overrule what was simulated here.
        return lambda point: np.exp((logs + slopes @ (point - here)).max(0))

    def quick_timeline_cycles(self, point: Array, rows: Sequence[int]) -> Array:
        """The rows that take long to simulate go by their slopes."""
        cycles = self.by_slopes(rows)(point)
        quick = [n for n, row in enumerate(rows) if not self._lowered[row].by_algorithm]
        cycles[quick] = self.timeline_cycles(point, [rows[n] for n in quick])
        return cycles

    def launch_cycles(
        self, point: Array, rows: Sequence[int], lowered: Sequence[_Lowered] = ()
    ) -> Array:
        """With what a row's timer adds beyond the usual. The fit asks this thousands of times, so
        no device is built and checked anew."""
        tables: dict[str, dict[str, float]] = {
            "launch": {},
            "runtime": {},
            "triton": {},
            "timer": {},
        }
        for column in np.flatnonzero(self.of_launch):
            table, name = self.unknowns[column][0].key.split(".")
            tables[table][name] = math.exp(point[column])
        timers_us = tables.pop("timer")

        @cache
        def device(name: str) -> Device:
            old = self.devices[name]
            changed = {k: getattr(old, k).model_copy(update=x) for k, x in tables.items()}
            return old.model_copy(update=changed)

        @lru_cache(maxsize=None, typed=True)  # Two stacks' startups may be equal as tuples.
        def cycles(launch: Startup, name: str, timer: str) -> float:
            beyond_us = timers_us[f"{timer}_us"] - TIMERS_US[timer] if timer else 0
            return sum(launch.cycles(device(name)).values()) + beyond_us * device(name).clock_mhz

        pairs = zip(
            (self.cases[r] for r in rows), lowered or (self._lowered[r] for r in rows), strict=True
        )
        return np.array(
            [0 if x.counter else cycles(at.launch, x.device.name, x.timer) for x, at in pairs]
        )

    def predicted_us(self, point: Array, rows: Sequence[int]) -> Array:
        """As `replay` would give it: with the tiles chosen for these very figures."""
        lowered = self._lower(point, rows)
        cycles = self._cycles(point, rows, lowered) + self.launch_cycles(point, rows, lowered)
        return np.asarray(cycles.clip(1) / [self.cases[row].device.clock_mhz for row in rows])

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
        self.anchor = Anchor(point, here)
        for column, (parameter, scope) in enumerate(self.unknowns):
            rows = [
                row
                for row in every
                if scope == parameter.scope(self.cases[row].device)
                and self._lowered[row].feels(parameter)
            ]
            if rows:
                moved, nudge = self.nudged(point, column)
                self.slopes[rows, column] = (
                    np.log(self.timeline_cycles(moved, rows) / here[rows]) / nudge
                )
        self._earlier.append((self.anchor, self.slopes.copy()))


class _Objective:
    """The errors of some rows, and of each within its sweep, plus the pull of the start."""

    def __init__(
        self, model: Model, rows: list[int], measured_us: Array, quick: bool = False
    ) -> None:
        self._model, self._rows, self._is_quick = model, rows, quick
        self._timelines = model.quick_timeline_cycles if quick else model.timeline_cycles
        cases = [model.cases[row] for row in rows]
        self._measured = measured_us[rows] * [case.device.clock_mhz for case in cases]
        sweeps: dict[object, list[int]] = {}
        for place, case in enumerate(cases):
            if (workload := case.workload).tile and not case.counter:
                key = workload.op, workload.operands, workload.keywords, workload.options.runtime
                sweeps.setdefault((*key, case.device.name), []).append(place)
        self._sweeps = [places for places in sweeps.values() if len(places) > 1]
        swept = sum(map(len, self._sweeps))
        self._weights = np.array(
            [_COUNTER_WEIGHT if x.counter else 1 for x in cases] + [_SWEEP_WEIGHT] * swept
        )

    def _with_sweeps(self, errors: Array) -> Array:
        return np.concatenate([errors, *(errors[x] - errors[x].mean(0) for x in self._sweeps)])

    def anchor(self, point: Array) -> Anchor:
        return Anchor(point, self._timelines(point, self._rows))

    def _residuals(self, point: Array, total_cycles: Array) -> Array:
        """Their squares add up to a loss that is quadratic in small errors, and grows a little
        slower than large ones."""
        model = self._model
        errors = self._with_sweeps(np.log(total_cycles.clip(1) / self._measured))
        spread = np.expm1(_LOSS_POWER * np.log1p((errors / _TYPICAL_ERROR) ** 2)) / _LOSS_POWER
        robust = np.sign(errors) * _TYPICAL_ERROR * np.sqrt(self._weights * spread)
        return np.concatenate([robust, model.firmness * (point - model.start)])

    def loss(self, at: Anchor) -> float:
        total = at.timeline_cycles + self._model.launch_cycles(at.point, self._rows)
        return float(np.sum(self._residuals(at.point, total) ** 2))

    def best_near(self, anchor: Anchor, point: Array, reach: float) -> Array:
        """Searched from `point`, as if the timelines' slopes held within `reach` of the anchor."""
        from scipy.optimize import least_squares

        model, slopes = self._model, self._model.slopes[self._rows]
        launches: dict[bytes, Array] = {}  # Most figures leave these as they are.

        # A refit may end far from the anchor, and a round of the fit stays near it.
        estimate = model.by_slopes(self._rows) if self._is_quick else lambda x: np.exp(slopes @ x)
        scale = anchor.timeline_cycles / estimate(anchor.point)

        def residuals(at: Array) -> Array:
            if (key := at[model.of_launch].tobytes()) not in launches:
                launches[key] = model.launch_cycles(at, self._rows)
            return self._residuals(at, scale * estimate(at) + launches[key])

        reaches = np.where(model.of_launch, np.inf, reach)
        low = np.maximum(model.low, anchor.point - reaches)
        high = np.maximum(np.minimum(model.high, anchor.point + reaches), low + 1e-9)
        start = np.clip(point, low, high)
        found = least_squares(residuals, start, bounds=(low, high), method="dogbox", ftol=1e-5)
        return np.asarray(found.x)

    def improved(self, anchor: Anchor, reach: float) -> Array:
        loss = self.loss(anchor)
        for _ in range(_STEPS):
            tried = self.anchor(self.best_near(anchor, anchor.point, reach))
            if (tried_loss := self.loss(tried)) < loss:
                anchor, loss = tried, tried_loss
            else:  # Another pipe has become the bound, and the slopes did not see it coming.
                reach /= 3
        return anchor.point


def fit(model: Model, measured_us: Array, done: Callable[[], None]) -> Array:
    point, objective = model.start, _Objective(model, list(range(len(model.cases))), measured_us)
    for reach in REACHES:
        model.linearise(point)
        point = objective.improved(model.anchor, reach)
        done()
    return point


def refit(model: Model, rows: list[int], measured_us: Array) -> Array:
    """To `rows` alone, on the slopes of a model that was fitted. It searches from the start, since
    the fitted figures would tell of the other rows."""
    if not rows:
        return model.start
    objective = _Objective(model, rows, measured_us, quick=True)
    anchor = Anchor(model.anchor.point, model.anchor.timeline_cycles[rows])
    guess = objective.best_near(anchor, model.start, np.inf)
    return objective.improved(objective.anchor(guess), REACHES[-2])
