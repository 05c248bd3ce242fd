"""What both engines make of a config: a subject that also knows what it keeps in memory."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.models.precision import Precision
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Launch, Storages, Trace
from ascendsim.reports.summary.model import Step


class Held(NamedTuple):
    """What stays on a die from step to step."""

    parameters: int
    weight_bytes: int
    cache_bytes: int
    unused_page_bytes: int = 0


class ModelStep(Subject):
    name: str
    kind: str
    context: int
    tokens: int
    notes: list[str]

    def __init__(self, source: str, config: Any, asked: Asked, precision: Precision) -> None:
        self.source, self.config, self.asked, self.precision = source, config, asked, precision

    @abstractmethod
    def held(self, precision: Precision) -> Held: ...

    @abstractmethod
    def _trace(self, precision: Precision, device: Device) -> Trace: ...

    def _empty(self, launches: tuple[Launch, ...] = ()) -> Trace:
        return Trace(self.name, "", Options(cache="in-model"), launches, Storages())

    def step(self) -> Step:
        asked, held = self.asked, self.held(self.precision)
        return Step(
            self.name, self.kind, asked.batch, self.context, self.tokens, self.precision.name,
            held.parameters, held.weight_bytes, held.cache_bytes, self.precision.cache,
            asked.engine, "graph" if asked.is_captured else "eager", asked.draft,
            asked.accepted_drafts,
        )  # fmt: skip

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        precision = self.precision.on(device)
        refusals = tuple(
            Finding(
                "dtype", "error", "docs", f"{device.product} has no {x}. {_mend(x.bits)}", "model"
            )
            for x in precision.lacking(device)
        )
        trace = (
            replace(self._empty(), findings=refusals)
            if refusals
            else self._trace(precision, device)
        )
        return replace(
            trace, call=str(self.step()), notes=(*trace.notes, *self.notes), fuses=self.asked.fused
        )


def _mend(bits: int) -> str:
    return f"Use int{bits} or bf16."
