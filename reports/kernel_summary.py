"""Schedules a recorded kernel's tasks and sums it up as a Run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.lowering.stacks import stack_of
from ascendsim.ops.rules.rule import Finding
from ascendsim.reports.records import Cores, NextStep, Run, SourceTime, Timeline, Trust
from ascendsim.reports.summary import changed_options, figures, memory_use
from ascendsim.reports.tracks import TrackWriter
from ascendsim.simulator.kernels.pieces import Piece, WaveOf
from ascendsim.simulator.kernels.recording import Recording
from ascendsim.simulator.pipes.core import Event
from ascendsim.simulator.pipes.stage import Folding, run_stage
from ascendsim.simulator.schedule.startup import Startup
from ascendsim.simulator.schedule.tasks import Placement, Scheduler
from ascendsim.simulator.schedule.totals import Totals

_PLACEMENTS_KEPT = 3000


class Line(NamedTuple):
    """Where in the user's code an op was called."""

    where: str
    text: str
    label: str


@dataclass(frozen=True)
class KernelExplainer:
    device: Device
    placed: list[tuple[Piece, WaveOf, Placement]]
    launch_cycles: float
    tasks: int

    def next_step(self, run: Run) -> NextStep | None:
        return None

    def timeline(self, most_slices: int) -> Timeline:
        """Each task shows the instructions of its stage's first core, stretched to its own time."""
        writer, shown, slices = TrackWriter(self.device), 0, 0
        events: dict[tuple[Piece, int], list[Event]] = {}
        for piece, wave, placement in sorted(self.placed, key=lambda placed: placed[2].start):
            timed = piece.timing.stages[wave.stage]
            if (piece, wave.stage) not in events:
                recorded = run_stage(
                    timed.costed, self.device, Folding.CORES_AND_LOOPS, record=True
                )
                events[piece, wave.stage] = [event for event in recorded.events if event.core == 0]
            begin = wave.part * wave.wave.cycles
            own = [
                e
                for e in events[piece, wave.stage]
                if 0 <= e.start + e.skipped_cycles - begin < wave.wave.cycles
            ]
            scale = (placement.end - placement.start) / wave.wave.cycles
            for core in placement.cores:
                if slices < most_slices:
                    offset = self.launch_cycles + placement.start - begin * scale
                    writer.add_events(
                        wave.wave.unit, own[: most_slices - slices], offset, core, scale
                    )
                    shown, slices = shown + 1, slices + len(own)
        left_out = f"Only the first {shown:,} of {self.tasks:,} tasks are shown."
        return writer.timeline(left_out if shown < self.tasks or slices > most_slices else "")


def _sources(recording: Recording, lines: Mapping[str, Line]) -> tuple[SourceTime, ...]:
    cycles: dict[str, float] = {}
    for piece, uses in recording.uses.items():
        for timed in piece.timing.stages:
            for step, times in timed.costed.steps():
                source = step.instruction.source
                cycles[source] = cycles.get(source, 0) + step.cost.cycles * times * uses
    total, clock_mhz = sum(cycles.values()), recording.device.clock_mhz
    return tuple(
        SourceTime(*lines[source], cycles[source] / clock_mhz, cycles[source] / total)
        for source in sorted(
            lines.keys() & cycles.keys(), key=lambda source: (-cycles[source], source)
        )
    )


def report(
    recording: Recording,
    name: str,
    call: str,
    lines: Mapping[str, Line],
    findings: tuple[Finding, ...],
    notes: tuple[str, ...],
) -> tuple[Run, KernelExplainer]:
    device, options, waves = (
        recording.device,
        recording.options,
        [w.wave for _, w in recording.waves],
    )
    scheduler = Scheduler(
        waves, recording.after, device, stack_of(options).dispatches, _PLACEMENTS_KEPT
    )
    cycles = scheduler.run()
    working = min(cycles, Scheduler(waves, recording.after, device, dispatch=False).run())
    available = {"cube": device.cube_cores, "vector": device.vector_cores}
    load = {
        unit: sum(w.cycles * w.cores for w in waves if w.unit == unit) / n
        for unit, n in available.items()
    }
    unit = max(load, key=lambda unit: (load[unit], unit))
    totals, tiles = Totals(), 0
    for piece, uses in recording.uses.items():
        for timed in piece.timing.stages:
            stage = timed.costed.stage
            totals.add(timed, device, uses, unit)
            tiles += uses * stage.tiles * (stage.unit == unit)
    totals.parts[-1] = max(0.0, working - sum(totals.parts[:-1]))  # Cores that wait for a task.
    used = len({c for p in scheduler.placements if waves[p.wave].unit == unit for c in p.cores})
    launch_cycles = Startup(max(1, used), 0, False, 0, False, False, False).cycles(device)
    stages = [stage for piece in recording.uses for stage in piece.program.stages]
    lowering_notes = (note for piece in recording.uses for note in piece.program.notes)
    known = figures(totals, launch_cycles + cycles, launch_cycles + cycles - working, device)
    if known["bound"] == "launch" and cycles - working > launch_cycles:
        known["verdict"] = "bound by launching its tasks: make them fewer and larger"
    run = Run(
        op=name,
        call=call,
        device=device.name,
        product=device.product,
        options=changed_options(options),
        **known,
        trust=Trust("extrapolated: the task runtime is not calibrated against any chip"),
        cores=Cores(unit, used, available[unit], tiles, ceil_div(tiles, max(1, used))),
        memory=memory_use(stages, device, options.force),
        notes=(*notes, *list(dict.fromkeys(lowering_notes))[:4]),
        findings=findings,
        sources=_sources(recording, lines),
    )
    placed = [(*recording.waves[placement.wave], placement) for placement in scheduler.placements]
    return run, KernelExplainer(device, placed, launch_cycles, sum(wave.cores for wave in waves))
