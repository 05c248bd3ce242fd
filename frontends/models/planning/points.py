"""The points of one product's search, each a layout and a batch, with what is known of them."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ascendsim.api.path import judged, result_of, timed_at_best
from ascendsim.configs.model import Device
from ascendsim.models.planning.estimates import Estimator, Sketch
from ascendsim.models.subject import ModelStep
from ascendsim.ops.ir.subject import Need
from ascendsim.reports.summary.model import Layout, Memory
from ascendsim.reports.summary.records import Run


class Point(NamedTuple):
    layout: Layout
    batch: int
    micro_batch: int | None = None  # If it is not the usual one.
    is_prompt: bool = False  # The prefill of one request, which sets its time to the first token.


class Points:
    def __init__(self, subject: ModelStep, device: Device) -> None:
        self.subject, self._device, self._estimator = subject, device, Estimator(device)
        self.room_bytes = device.memory.hbm_bytes
        self.runs: dict[Point, Run] = {}
        self._memories: dict[Point, Memory] = {}
        self._sketches: dict[Point, Sketch] = {}
        self._estimates_us: dict[Point, float] = {}
        self._misses: dict[tuple[Layout | None, bool], float] = {}  # Simulated over estimated.

    def subject_at(self, point: Point) -> ModelStep:
        asked = replace(self.subject.asked, layout=point.layout, batch=point.batch)
        asked = replace(asked, micro_batch=point.micro_batch or asked.micro_batch)
        if point.is_prompt:
            asked = replace(asked, tokens=self.subject.context, draft=0, accepted=None)
        return self.subject.asking(asked)

    def _write(self, point: Point) -> None:
        if point not in self._memories:
            subject = self.subject_at(point)
            self._memories[point] = subject.memory(self._device, point.layout)
            if w := subject.written_on(self._device):
                self._sketches[point] = self._estimator.sketch(w, subject.is_served)

    def memory(self, point: Point) -> Memory:
        self._write(point)
        return self._memories[point]

    def fits(self, point: Point) -> bool:
        return self.memory(point).total_bytes <= self.room_bytes

    def step_us(self, point: Point) -> float:
        """An estimate, unless it was simulated. A traced class has none, and is simulated now."""
        self._write(point)
        if point in self.runs or point not in self._sketches:
            return self.simulate(point).step_us or 0
        if point not in self._estimates_us:
            self._estimates_us[point] = self._estimator.step_us(self._sketches[point])
        usual = self._misses.get((None, point.is_prompt), 1)
        return self._estimates_us[point] * self._misses.get((point.layout, point.is_prompt), usual)

    def rate(self, point: Point, step_us: float | None = None) -> float:
        """Tokens a second and die."""
        tokens = point.batch * self.subject.gained_tokens
        return tokens / (step_us or self.step_us(point)) * 1e6 / point.layout.dies

    def simulate(self, point: Point) -> Run:
        if point in self.runs:
            return self.runs[point]
        subject, device = self.subject_at(point), self._device
        timed = timed_at_best(trace := subject.trace(device, None, Need.VERDICT), device)
        run = self.runs[point] = result_of(timed, judged(trace, device))._run
        if (w := subject.written_on(device)) and run.step_us:
            self._estimator.learn(w, timed)
            self._estimates_us.clear()
            miss = run.step_us / self._estimator.step_us(
                self._estimator.sketch(w, subject.is_served)
            )
            self._misses |= {(key, point.is_prompt): miss for key in (point.layout, None)}
        return run
