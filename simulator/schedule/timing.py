"""Adds up the time of a launch, be it of one op or of a whole kernel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.cells import Touch
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.ir.trace import Places
from ascendsim.ops.lowering.stacks import Stack, stack_of
from ascendsim.simulator.pipes.reuse import accesses
from ascendsim.simulator.pipes.stage import Folding, StageTiming, instruction_count, run_stage
from ascendsim.simulator.pipes.steps import Costed, cost_stage
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.dependences import dependences, distinct_pairs
from ascendsim.simulator.schedule.scheduler import Handover, Placement, Schedule, Scheduler
from ascendsim.simulator.schedule.startup import startup_of
from ascendsim.simulator.schedule.tasks import Wave, slabs_of, waves_of, windows_of

MAX_EXACT_INSTRUCTIONS = 3_000_000


@dataclass(frozen=True, slots=True)
class Batch:
    """Instances that are scheduled together. The next batch begins when all of them have ended."""

    first: int
    owners: Sequence[int]  # For each wave, its instance, counted from `first`.
    schedule: Schedule
    weight: float = 1  # How many times its length it stands for.


@dataclass(frozen=True, slots=True)
class Timing:
    uses: Mapping[StageTiming, int]  # How often each stage runs.
    batches: Sequence[Batch]  # Those that were scheduled, in order.
    in_turn: bool  # No two stages overlap.
    tasks: int
    cores: Mapping[str, int]  # How many of each kind work.
    startup_cycles: float
    handover_cycles: float  # Barriers, or the dispatch of tasks, on the critical path.
    aicore_cycles: float  # From the first task's start to the last one's end.
    cycles: float

    @property
    def stages(self) -> list[StageTiming]:
        return list(self.uses)

    @property
    def launch_cycles(self) -> float:
        return self.startup_cycles + self.handover_cycles

    def placed(self) -> Iterator[tuple[float, Wave, Placement]]:
        """The tasks as they start, with when their batch began, up to the first unscheduled one."""
        offset, following = self.startup_cycles, 0
        for batch in self.batches:
            if batch.first != following:
                return
            for placement in sorted(batch.schedule.placements, key=lambda x: x.start):
                yield offset, batch.schedule.waves[placement.wave], placement
            offset, following = offset + batch.schedule.cycles, batch.first + batch.owners[-1] + 1


def add_up(
    uses: Mapping[StageTiming, int],
    batches: Sequence[Batch],
    instances: int,
    tasks: int,
    device: Device,
    options: Options,
) -> Timing:
    stack, cores = stack_of(options), {"cube": 0, "vector": 0}
    handover = Handover.of(device, stack)
    cycles = working = 0.0
    for batch in batches:
        schedule = batch.schedule
        cycles += batch.weight * schedule.cycles
        working += batch.weight * sum([at_work for _, at_work, _ in schedule.critical_path()])
        for placement in schedule.placements:
            unit = schedule.waves[placement.wave].unit
            cores[unit] = max(cores[unit], max(placement.cores) + 1)
    idle_ends = batches[0].schedule.placements[0].start + handover.closing if batches else 0
    stages = [timed.costed.stage for timed in uses]
    startup = startup_of(stages, options, max(1, *cores.values())).cycles(device)
    in_turn = instances <= 1 and (not stack.dispatches or len(stages) <= 1)
    return Timing(
        uses, batches, in_turn, tasks, cores, startup, max(0.0, cycles - working),
        cycles - idle_ends, startup + cycles,
    )  # fmt: skip


class Ordered:
    """A program's stages in slabs, and which of these follow which."""

    def __init__(self, stages: Sequence[Stage], stack: Stack) -> None:
        self.stages, self.stack = stages, stack
        self.slabs = [slabs_of(number, stage, stack) for number, stage in enumerate(stages)]

    def waves(self, timings: Sequence[StageTiming], device: Device) -> list[Wave]:
        pairs = zip(self.slabs, timings, strict=True)
        return [wave for pair in pairs for wave in waves_of(*pair, device, self.stack)]

    @cached_property
    def windows(self) -> list[tuple[int, View, bool]]:
        """What each slab touches, and whether it writes that."""
        return [
            (number, *window)
            for number, slab in enumerate(chain.from_iterable(self.slabs))
            for window in windows_of(slab, self.stages[slab.stage])
        ]

    @cached_property
    def pairs(self) -> list[Sequence[int]]:
        if len(self.stages) < 2 or not self.stack.dispatches:
            return list(pairwise(range(len(self.stages))))
        written = {view.storage for _, view, writes in self.windows if writes}
        touches = [
            Touch(view, Places(np.array([view.storage]), np.zeros(1, int)), np.array([at]), writes)
            for at, view, writes in self.windows
            if view.storage in written
        ]
        return list(distinct_pairs(dependences(touches, np.arange(max(written) + 1))).tolist())


def cost_program(program: Program, device: Device, options: Options) -> list[Costed]:
    pairs = zip(program.stages, accesses(program, device, options), strict=True)
    return [cost_stage(stage, shares, device) for stage, shares in pairs]


def refuse_endless(instructions: int) -> None:
    if instructions > MAX_EXACT_INSTRUCTIONS:
        raise InputError(
            f"exact mode would run {instructions:,} instructions, and its limit is "
            f"{MAX_EXACT_INSTRUCTIONS:,}. Leave exact out for the folded run, which gives the "
            "same answer, or use a larger tile."
        )


def time_op(
    stages: list[Costed],
    device: Device,
    options: Options,
    *,
    record: bool = False,
    progress: Progress | None = None,
) -> Timing:
    """A launch of one instance. With `record`, every instruction that ran is kept as an event."""
    if options.exact:
        refuse_endless(instruction_count(stages))
    total, done = sum(costed.stage.tiles for costed in stages), 0

    def tile_done() -> None:
        nonlocal done
        done += 1
        if progress is not None:
            progress(done, total)

    told = tile_done if progress and options.exact else None
    folding = Folding.NOTHING if options.exact else Folding.CORES_AND_LOOPS
    timings = [run_stage(costed, device, folding, record, told) for costed in stages]
    ordered, batches = Ordered([costed.stage for costed in stages], stack_of(options)), []
    if waves := ordered.waves(timings, device):
        scheduler = Scheduler(waves, ordered.pairs, device, Handover.of(device, ordered.stack))
        batches.append(Batch(0, [0] * len(waves), scheduler.run()))
    return add_up(
        dict.fromkeys(timings, 1), batches, 1, sum(wave.tasks for wave in waves), device, options
    )
