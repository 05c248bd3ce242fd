"""A bounded picture of the timeline, for traces and charts."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import islice

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Region
from ascendsim.ops.ir.tensors import shape_text
from ascendsim.simulator.pipes.core import Event
from ascendsim.simulator.pipes.links import LinkTiming
from ascendsim.simulator.pipes.stage import Folding, StageTiming, instruction_count, run_stage
from ascendsim.simulator.pipes.steps import Costed, deal, walk_steps
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import main_source


@dataclass(frozen=True)
class Track:
    """One pipe of `cores` neighbouring cores that run in step. The last four fields are columns."""

    unit: str
    core: int
    cores: tuple[int, ...]
    helper: int
    pipe: str
    label: tuple[int, ...]
    start_us: tuple[float, ...]
    duration_us: tuple[float, ...]


@dataclass(frozen=True)
class Label:
    name: str
    tile: str
    source: str


@dataclass(frozen=True)
class Timeline:
    labels: tuple[Label, ...]
    tracks: tuple[Track, ...]
    left_out: str  # Empty if every instruction is here.


TASK = "task"  # In place of a pipe, in a swimlane.


@dataclass(slots=True)
class TrackWriter:
    device: Device
    labels: dict[Label, int] = field(default_factory=dict)
    rows: dict[tuple[str, int, int, str], list[tuple[int, int, float, float]]] = field(
        default_factory=dict
    )

    def add(
        self, track: tuple[str, int, int, str], cores: int, label: Label, start: float, end: float
    ) -> None:
        """Slices on one pipe do not overlap: each begins once the last one's data has arrived."""
        rows = self.rows.setdefault(track, [])
        start_us, end_us = (round(cycles / self.device.clock_mhz, 6) for cycles in (start, end))
        start_us = max(start_us, rows[-1][3]) if rows else start_us
        rows.append(
            (
                cores,
                self.labels.setdefault(label, len(self.labels)),
                start_us,
                max(start_us, end_us),
            )
        )

    def add_events(
        self,
        unit: str,
        events: Iterable[Event],
        offset_cycles: float,
        core: int | None = None,
        scale: float = 1,
    ) -> None:
        """With `core`, the events are put on that one core, and not on those that they ran on."""
        for event in events:
            instruction = event.instruction
            far = [x for x in (*instruction.reads, instruction.write) if isinstance(x, Region)]
            shape = (far[0] if far else instruction.write).shape
            shape = tuple(n for n in shape if n != 1) or (1,) if unit == "cube" else shape
            label = Label(instruction.name, shape_text(shape), instruction.source)
            start, end = (
                offset_cycles + (at + event.skipped_cycles) * scale
                for at in (event.start, event.end)
            )
            first, cores = (event.core, event.weight) if core is None else (core, 1)
            self.add((unit, first, instruction.helper, instruction.pipe), cores, label, start, end)

    def timeline(self, left_out: str) -> Timeline:
        tracks = []
        for (unit, core, helper, pipe), rows in self.rows.items():
            cores, labels, starts, ends = zip(*rows, strict=True)
            durations = tuple(
                round(end - start, 6) for start, end in zip(starts, ends, strict=True)
            )
            tracks.append(Track(unit, core, cores, helper, pipe, labels, starts, durations))
        return Timeline(tuple(self.labels), tuple(tracks), left_out)


def _unfolded_count(costed: Costed) -> int:
    each = [sum(times for _, times in walk_steps(body)) for body in costed.bodies]
    return sum(
        len(costed.prologue) + sum(each[part.tile_class] * part.tiles for part in share.segments)
        for share in deal(costed.stage, fold=True)
    )


def link_lane(level: str) -> str:
    return f"links: {level}"


def _on_links(links: LinkTiming, device: Device, most_slices: int) -> Timeline:
    writer = TrackWriter(device)
    for level, name, *span in links.crossings[:most_slices]:
        start, end = ((links.start_us + us) * device.clock_mhz for us in span)
        writer.add(("links", 0, 0, link_lane(level)), 1, Label(name, "", ""), start, end)
    left_out = f"Only the first {most_slices:,} transfers are shown."
    return writer.timeline(left_out * (len(links.crossings) > most_slices))


def timeline_of(timing: Timing, device: Device, most_slices: int) -> Timeline:
    if timing.links and not timing.uses:
        return _on_links(timing.links, device, most_slices)
    return (_in_turn if timing.in_turn else _as_tasks)(timing, device, most_slices)


def _as_tasks(timing: Timing, device: Device, most_slices: int) -> Timeline:
    """Each task shows the instructions of the one that was timed, stretched to its own time."""
    writer, shown, slices, cut_short = TrackWriter(device), 0, 0, False

    @cache
    def first_core(timed: StageTiming) -> list[Event]:
        events = run_stage(timed.costed, device, Folding.CORES_AND_LOOPS, record=True).events
        return [event for event in events if event.core == 0]

    for offset, wave, placement in timing.placed():
        if cut_short := slices >= most_slices:
            break
        bundle = placement.bundle
        own = first_core(bundle.timed)
        scale = (placement.end - placement.start) / bundle.timed.cycles / bundle.repeats
        for core in placement.cores:
            if slices < most_slices:
                origin = offset + placement.start
                writer.add_events(wave.unit, own[: most_slices - slices], origin, core, scale)
                shown, slices = shown + 1, slices + len(own)
    tasks = timing.tasks("cube", "vector")
    left_out = f"Only the first {shown:,} of {tasks:,} tasks are shown."
    return writer.timeline(left_out if cut_short or shown < tasks else "")


def _in_turn(timing: Timing, device: Device, most_slices: int) -> Timeline:
    """Equal cores are drawn once. Steady loops are skipped only if they would not fit."""
    stages = [stage.costed for stage in timing.stages]
    whole = sum(map(_unfolded_count, stages)) <= most_slices
    writer, shown = TrackWriter(device), 0
    barriers = min(
        device.cycles(1e3 * device.launch.barrier_us), timing.launch_cycles / max(1, len(stages))
    )
    offset = timing.launch_cycles - barriers * (len(stages) - 1)
    for stage in timing.stages:
        folding = Folding.CORES if whole else Folding.CORES_AND_LOOPS
        events = run_stage(stage.costed, device, folding, record=True).events
        kept = list(islice(events, most_slices if whole else most_slices // len(stages)))
        writer.add_events(stage.costed.stage.unit, kept, offset)
        shown += sum(event.weight for event in kept)
        offset += stage.cycles + barriers
    total = instruction_count(stages)
    left_out = (
        f"{total - shown:,} of {total:,} instructions are left out: the gaps are loops in their "
        "steady state, which go on as just before."
    )
    return writer.timeline(left_out if shown < total else "")


def swimlane_of(timing: Timing, device: Device, most_slices: int) -> Timeline:
    """A slice for each task, named by its costliest line."""
    writer, shown, slices = TrackWriter(device), 0.0, 0
    label = cache(lambda timed: Label(main_source(timed), "", ""))
    for offset, wave, placement in timing.placed():
        if slices >= most_slices:
            break
        held = [(wave.unit, n) for n in placement.cores] + [
            ("vector", n) for n in placement.helpers
        ]
        for unit, core in held:
            span = offset + placement.start, offset + placement.freed
            writer.add((unit, core, 0, TASK), 1, label(placement.bundle.timed), *span)
        shown, slices = shown + len(placement.cores) * placement.bundle.repeats, slices + len(held)
    tasks = timing.tasks("cube", "vector")
    return writer.timeline(
        f"Only the first {shown:,.0f} of {tasks:,} tasks are shown." * (round(shown) < tasks)
    )
