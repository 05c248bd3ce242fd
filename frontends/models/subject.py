"""What both engines make of a config: a subject that also knows what it keeps in memory."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.models.asked import Asked
from ascendsim.models.layouts import by_preference, nearest_legal, usual_counts
from ascendsim.models.memory import OnDie, lasting_bytes, memory_of, usable_bytes
from ascendsim.models.precision import Precision
from ascendsim.models.served.writer import Writer
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Launch, Storages, Trace
from ascendsim.reports.summary.model import Layout, Memory, Step

_MOST_CHOSEN_DIES = 4096


class Held(NamedTuple):
    """What the whole model keeps from step to step, with nothing held twice."""

    parameters: int
    weight_bytes: int
    cache_bytes: int


class ModelStep(Subject):
    name: str
    kind: str
    context: int
    tokens: int
    notes: list[str]
    is_served = has_experts = False

    def __init__(self, source: str, config: Any, asked: Asked, precision: Precision) -> None:
        self.source, self.config, self.asked, self.precision = source, config, asked, precision
        self._holding: dict[Hashable, Layout | None] = {}

    @abstractmethod
    def held(self, precision: Precision) -> Held: ...

    @abstractmethod
    def _trace(self, precision: Precision, device: Device) -> Trace:
        """What one die launches in the layout that `layout_on` gives."""

    @abstractmethod
    def broken_rule(self, layout: Layout) -> str:
        """The first that it breaks, as a clause with no full stop, or nothing."""

    @abstractmethod
    def on_die(self, precision: Precision, device: Device, layout: Layout) -> OnDie:
        """For the fullest one."""

    def asking(self, asked: Asked) -> ModelStep:
        """Another step of the same model."""
        return type(self)(self.source, self.config, asked, self.precision)

    def written_on(self, device: Device) -> Writer | None:
        """Its launches before lowering, if it is made of blocks."""
        return None

    def layout_notes(self, layout: Layout) -> Iterable[str]:
        return ()

    @property
    def gained_tokens(self) -> float:
        """In one step, by each sequence."""
        return self.tokens + self.asked.accepted_drafts

    def rule_against(self, layout: Layout) -> str:
        return self.broken_rule(layout) or self.asked.broken_rule(layout)

    def check_layout(self) -> None:
        if (layout := self.asked.layout) and (rule := self.rule_against(layout)):
            nearest = nearest_legal(layout, self.rule_against).flags or "one die, with no such flag"
            raise InputError(
                f"{self.name} cannot run so: {rule}. The nearest legal layout is {nearest}."
            )

    def memory(self, device: Device, layout: Layout) -> Memory:
        on_die = self.on_die(self.precision.on(device), device, layout)
        return memory_of(on_die, device, layout, self.is_served)

    def fits(self, device: Device, layout: Layout) -> bool:
        return self.memory(device, layout).total_bytes <= device.memory.hbm_bytes

    def least_dies(self, device: Device) -> float:
        """If all that stays could be cut evenly, with nothing held twice."""
        return lasting_bytes(self.memory(device, Layout())) / usable_bytes(device, self.is_served)

    def holding(self, device: Device) -> Layout | None:
        """The usual layout on the fewest dies that hold it."""
        key = device.system, device.memory, self.precision.on(device)
        if key not in self._holding:
            self._holding[key] = self._find_holding(device)
        return self._holding[key]

    def _find_holding(self, device: Device) -> Layout | None:
        if self.fits(device, Layout()):
            return Layout()
        least, system = self.least_dies(device), device.system
        most = min(_MOST_CHOSEN_DIES, system.dies, round(16 * max(4, least)))
        for dies in (n for n in usual_counts(most) if n >= max(2, least)):
            ranked = by_preference(dies, self.rule_against, system)
            if found := next((x for x in ranked if self.fits(device, x)), None):
                return found
        return None

    def layout_on(self, device: Device) -> Layout:
        """Where no layout holds it, it is timed on one die."""
        return self.asked.layout or self.holding(device) or Layout()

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

    def refusals(self, device: Device) -> tuple[Finding, ...]:
        layout, system = self.asked.layout or Layout(), device.system
        causes = [
            ("dtype", f"{device.product} has no {x}. Use int{x.bits} or bf16.")
            for x in self.precision.on(device).lacking(device)
        ]
        if layout.dies > system.dies:
            has = f"The system {system.name} has {system.dies:,} dies, and not {layout.dies:,}."
            causes.append(("size", f"{has} Take fewer, or a larger --system."))
        return tuple(Finding(code, "error", "docs", text, "model") for code, text in causes)

    def trace(self, device: Device, choices: Choices | None, need: Need) -> Trace:
        if refusals := self.refusals(device):
            trace = replace(self._empty(), findings=refusals)
        else:
            trace = self._trace(self.precision.on(device), device)
        return replace(
            trace, call=str(self.step()), notes=(*trace.notes, *self.notes), fuses=self.asked.fused
        )
