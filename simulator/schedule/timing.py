"""Adds up the time of a launch, be it of one op or of a whole kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program
from ascendsim.ops.stacks.stack import Delays, Handover, Waits, stack_of
from ascendsim.simulator.pipes.links import LinkTiming
from ascendsim.simulator.pipes.reuse import Carried, accesses
from ascendsim.simulator.pipes.stage import Folding, StageTiming, run_stage
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.ordered import Ordered
from ascendsim.simulator.schedule.scheduler import Placement, Schedule, Scheduler
from ascendsim.simulator.schedule.tasks import Round, Wave

MAX_EXACT_INSTRUCTIONS = 3_000_000
TIED_WITHIN = 0.02  # Two captures of one kernel on a chip differ by this much.


@dataclass(frozen=True, slots=True)
class Batch:
    """Instances that are scheduled together. The next batch begins when all of them have ended."""

    first: int
    owners: Sequence[int]  # For each wave, its instance, counted from `first`.
    schedule: Schedule
    weight: float = 1  # How many times its length it stands for.
    events: Sequence[Sequence[StageTiming]] = ()  # For exact values: each wave's stages, whole.
    lead_cycles: float = 0  # Its own part of the start-up, if it is a launch of its own.

    @property
    def instances(self) -> int:
        return self.owners[-1] + 1


@dataclass(frozen=True, slots=True)
class Timing:
    uses: Mapping[StageTiming, float]  # How often each stage, or round of tasks, runs.
    batches: Sequence[Batch]  # Those that were scheduled, in order.
    in_turn: bool  # No two stages overlap.
    as_tasks: bool  # A runtime hands its stages to the cores as tasks.
    cores: Mapping[str, int]  # How many of each kind work.
    startup_cycles: float
    handover_cycles: float  # Barriers, or the dispatch of tasks, on the critical path.
    delays: Delays  # The two above, by the device figure that causes them.
    aicore_cycles: float  # From the first task's start to the last one's end.
    cycles: float
    links: LinkTiming | None = None  # Of its collectives.

    @property
    def stages(self) -> list[StageTiming]:
        return list(self.uses)

    @property
    def launch_cycles(self) -> float:
        return self.startup_cycles + self.handover_cycles

    def tasks(self, *units: str) -> int:
        own = ((x.costed, n) for x, n in self.uses.items() if x.costed.stage.unit in units)
        return round(sum(costed.cores * uses for costed, uses in own))

    def placed(self) -> Iterator[tuple[float, Wave, Placement]]:
        """The tasks as they start, with when their batch began, up to the first unscheduled one."""
        offset, following = self.startup_cycles - sum(x.lead_cycles for x in self.batches), 0
        for batch in self.batches:
            if batch.first != following:
                return
            offset += batch.lead_cycles
            for placement in sorted(batch.schedule.placements, key=lambda x: x.start):
                yield offset, batch.schedule.waves[placement.wave], placement
            offset, following = offset + batch.schedule.cycles, batch.first + batch.instances


def weighted(batches: Sequence[Batch]) -> dict[Schedule, float]:
    """Each different schedule, with how many times it runs."""
    weights = defaultdict[Schedule, float](float)
    for batch in batches:
        weights[batch.schedule] += batch.weight
    return weights


def add_up(
    uses: Mapping[StageTiming, float],
    batches: Sequence[Batch],
    programs: Sequence[Program],
    handover: Handover,
    device: Device,
    options: Options,
) -> Timing:
    """The time of one launch: its stack's start-up, and then its batches one after another."""
    stack, cores = stack_of(options), {"cube": 0, "vector": 0}
    cycles = working = late = tasks = dependences = 0.0  # The last two are on the critical path.
    for batch in batches:
        # A batch is built while the one before it runs, and the first before any.
        waited = max(0.0, handover.stitch * batch.instances - batch.schedule.cycles)
        late += waited * (batch.weight - (not batch.first))
    for schedule, weight in weighted(batches).items():
        cycles += weight * schedule.cycles
        for link, at_work, _ in schedule.critical_path():
            working += weight * at_work
            tasks += weight * link.bundle.repeats
            dependences += weight * (link.cause is None or not link.for_core)
        for placement in schedule.placements:
            unit = schedule.waves[placement.wave].unit
            cores[unit] = max(cores[unit], max(placement.cores) + 1)
    stages = [timed.costed.stage for timed in uses]
    starting = stack.startup(stages, options, max(1, *cores.values())).cycles(device)
    first_batch = handover.stitch * batches[0].instances if batches else 0
    startup, waiting = sum(starting.values()) + first_batch, max(0.0, cycles - working)
    delays = stack.delays(Waits(waiting, tasks, dependences, late, first_batch), handover)
    idle_ends = handover.dispatch + handover.start + handover.closing if batches else 0
    as_tasks = any(program.task_groups for program in programs)
    in_turn = not as_tasks and sum(batch.instances for batch in batches) <= 1
    return Timing(
        uses, batches, in_turn, as_tasks, cores, startup, waiting + late,
        delays._replace(cycles=starting | delays.cycles), cycles + late - idle_ends,
        startup + cycles + late,
    )  # fmt: skip


def cost_program(
    program: Program, device: Device, options: Options, carried: Carried | None = None
) -> list[list[Round]]:
    return Ordered(program, options).rounds(accesses(program, device, options, carried), device)


def refuse_endless(programs: Sequence[Program]) -> None:
    stages = (stage for program in programs for stage in program.stages)
    instructions = sum(times for stage in stages for _, times in stage.instructions())
    if instructions > MAX_EXACT_INSTRUCTIONS:
        raise InputError(
            f"exact mode would run {instructions:,} instructions, and its limit is "
            f"{MAX_EXACT_INSTRUCTIONS:,}. Leave exact out for the folded run, which gives the "
            "same answer, or use a larger tile."
        )


def time_program(
    program: Program,
    rounds: list[list[Round]],
    device: Device,
    options: Options,
    *,
    dispatch: Dispatch = Dispatch(),  # noqa: B008  It is frozen.
    record: bool = False,
    progress: Progress | None = None,
) -> Timing:
    """A launch of one block that runs once. `record` keeps every instruction as an event."""
    if options.exact:
        refuse_endless([program])
    every = list(chain.from_iterable(rounds))
    total, done = sum(costed.stage.tiles for costed, _ in every), 0

    def tile_done() -> None:
        nonlocal done
        done += 1
        if progress is not None:
            progress(done, total)

    told = tile_done if progress and options.exact else None
    folding = Folding.NOTHING if options.exact else Folding.CORES_AND_LOOPS
    timings = [run_stage(costed, device, folding, record, told) for costed, _ in every]
    ordered, batches = Ordered(program, options), []
    handover = stack_of(options).handover(device, dispatch)
    if waves := ordered.waves(rounds, timings, device):
        scheduler = Scheduler(waves, ordered.pairs, device, handover)
        events = ordered.whole_stages(timings, device) if record else ()
        batches.append(Batch(0, [0] * len(waves), scheduler.run(), events=events))
    uses = {timed: one.times for timed, one in zip(timings, every, strict=True)}
    return add_up(uses, batches, [program], handover, device, options)
