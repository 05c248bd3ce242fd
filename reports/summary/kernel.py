"""Sums a kernel's schedule up as a Run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.ir.trace import Traced
from ascendsim.ops.rules.rule import Finding
from ascendsim.reports.summary.lines import critical_path, line_times, listing_of
from ascendsim.reports.summary.records import Cores, Run, Timeline
from ascendsim.reports.summary.run import changed_options, figures, memory_use, task_counts
from ascendsim.simulator.measured.trust import kernel_trust
from ascendsim.simulator.schedule.batches import lower_blocks, time_trace
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import busier_unit
from ascendsim.simulator.schedule.tracks import swimlane_of, timeline_of

_NOTES_SHOWN = 4


@dataclass(frozen=True)
class KernelExplainer:
    traced: Traced
    device: Device
    options: Options
    timing: Timing | None

    def __reduce__(self) -> tuple[object, ...]:
        return KernelExplainer, (self.traced, self.device, self.options, None)

    def explained(self, run: Run) -> Run:
        return replace(run, listing=listing_of(self.traced.lines.values()))

    @cached_property
    def _timing(self) -> Timing:
        trace, device, options = self.traced.trace, self.device, replace(self.options, exact=False)
        assert trace is not None
        return self.timing or time_trace(
            trace, lower_blocks(trace, device, options), device, options
        )

    def timeline(self, most_slices: int) -> Timeline:
        return timeline_of(self._timing, self.device, most_slices)

    def swimlane(self, most_slices: int) -> Timeline | None:
        return swimlane_of(self._timing, self.device, most_slices)


def kernel_request(traced: Traced, device: Device, options: Options) -> dict[str, Any]:
    return {
        "op": traced.name,
        "call": traced.call,
        "device": device.name,
        "product": device.product,
        "options": changed_options(options),
    }


def summarise_kernel(
    traced: Traced,
    findings: tuple[Finding, ...],
    programs: Sequence[Program],
    timing: Timing,
    device: Device,
    options: Options,
) -> Run:
    unit = busier_unit(timing, device)
    assert traced.trace is not None
    runs = zip(programs, (len(block.order) for block in traced.trace.blocks), strict=True)
    stages = [(stage, times) for program, times in runs for stage in program.stages]
    tiles = sum(stage.tiles * times for stage, times in stages if stage.unit == unit)
    used, notes = (
        timing.cores[unit],
        dict.fromkeys(x for program in programs for x in program.notes),
    )
    return Run(
        **kernel_request(traced, device, options),
        **figures(timing, device, options, kernel_trust(device, options)),
        cores=Cores(
            unit,
            used,
            device.cores_of(unit),
            tiles,
            ceil_div(tiles, max(1, used)),
            tasks=task_counts(timing, options),
        ),
        memory=memory_use((stage for stage, _ in stages), device, options.force),
        notes=(*traced.notes, *list(notes)[:_NOTES_SHOWN]),
        findings=findings,
        sources=line_times(timing, traced.lines, device),
        critical_path=critical_path(timing, traced.lines, device),
        choices=None if traced.choices is None else dict(traced.choices),
    )
