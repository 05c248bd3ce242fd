"""Runs a program's stages on the simpy timeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import simpy

from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.ops.options import Options
from ascendsim.ops.program import Program
from ascendsim.simulator.cache import accesses
from ascendsim.simulator.core import Chip, Core, Event
from ascendsim.simulator.costs import capacities
from ascendsim.simulator.fabric import Fabric
from ascendsim.simulator.folding import Folder
from ascendsim.simulator.launch import launch_of
from ascendsim.simulator.steps import Costed, cost_stage, deal, walk_steps
from ascendsim.simulator.tasks import Scheduler, Wave

MAX_EXACT_INSTRUCTIONS = 3_000_000

Progress = Callable[[int, int], None]  # Told how many of how many parts are done.


class Folding(Enum):
    NOTHING = auto()
    CORES = auto()
    CORES_AND_LOOPS = auto()


class DeadlockError(SimError):
    """Some pipe waits for what no other will ever do."""


@dataclass(frozen=True, slots=True)
class StageTiming:
    costed: Costed
    cycles: float
    mean_finish_cycles: float  # Of the cores that had work.
    busy_cycles: tuple[float, ...]  # By pipe, summed over the cores.
    events: tuple[Event, ...]


@dataclass(frozen=True, slots=True)
class Timing:
    stages: tuple[StageTiming, ...]
    launch_cycles: float  # With the barriers between stages, or PyPTO's dispatch of them as tasks.

    @property
    def cycles(self) -> float:
        return self.launch_cycles + sum(stage.cycles for stage in self.stages)


def cost_program(program: Program, device: Device, options: Options) -> list[Costed]:
    pairs = zip(program.stages, accesses(program, device, options), strict=True)
    return [cost_stage(stage, shares, device) for stage, shares in pairs]


def overhead_cycles(stages: list[Costed], device: Device, options: Options) -> float:
    return launch_of([costed.stage for costed in stages], options).cycles(device)


def lower_bound_cycles(stages: list[Costed], device: Device, options: Options) -> float:
    """No run beats its busiest pipe or server, nor the chain through its last tile."""
    total = overhead_cycles(stages, device, options)
    for costed in stages:
        per_tile, demand = [], [0.0, 0.0, 0.0]
        for tile_class, body in zip(costed.stage.classes, costed.bodies, strict=True):
            held = [0.0] * len(costed.pipes)
            for step, times in walk_steps(body):
                held[step.pipe] += step.cost.cycles * times
                for server, asked in enumerate(step.cost.demand or ()):
                    demand[server] += asked * times * tile_class.tiles
            per_tile.append(held)
        pipes = max(
            sum(per_tile[part.tile_class][pipe] * part.tiles for part in share.segments)
            for share in deal(costed.stage, fold=True)
            for pipe in range(len(costed.pipes))
        )
        servers = max(asked / rate for asked, rate in zip(demand, capacities(device), strict=True))
        last = min(
            s.cost.latency_cycles - s.cost.hidden_cycles
            for s, _ in walk_steps(costed.bodies[-1])
            if s.rates
        )
        total += max(pipes, servers) + last
    return total


def run_stages(
    stages: list[Costed],
    device: Device,
    options: Options,
    *,
    record: bool = False,
    progress: Progress | None = None,
) -> Timing:
    """With `record`, every instruction that was simulated is kept as an event."""
    if options.exact:
        count = instruction_count(stages)
        if count > MAX_EXACT_INSTRUCTIONS:
            raise InputError(
                f"exact mode would run {count:,} instructions, and its limit is "
                f"{MAX_EXACT_INSTRUCTIONS:,}. Leave exact out for the folded run, which gives the "
                "same answer, or use a larger tile."
            )
    total, done = sum(costed.stage.tiles for costed in stages), 0

    def tile_done() -> None:
        nonlocal done
        done += 1
        if progress is not None:
            progress(done, total)

    told = tile_done if progress and options.exact else None
    folding = Folding.NOTHING if options.exact else Folding.CORES_AND_LOOPS
    timings = [run_stage(costed, device, folding, record, told) for costed in stages]
    overhead = overhead_cycles(stages, device, options)
    if options.runtime == "pypto" and stages:
        waves = [Wave.of(timed.costed, timed.cycles) for timed in timings]
        chain = [range(max(0, number - 1), number) for number in range(len(waves))]
        dispatched = Scheduler(waves, chain, device, dispatch=True).run()
        overhead += max(0.0, dispatched - sum(wave.cycles for wave in waves))
    return Timing(tuple(timings), overhead)


def instruction_count(stages: list[Costed]) -> int:
    return sum(times for costed in stages for _, times in costed.steps())


def run_stage(
    costed: Costed,
    device: Device,
    folding: Folding,
    record: bool = False,
    tile_done: Callable[[], None] | None = None,
) -> StageTiming:
    env, events = simpy.Environment(), list[Event]()
    folder = Folder(env) if folding is Folding.CORES_AND_LOOPS else None
    chip = Chip(
        env, Fabric(env, capacities(device)), folder, events.append if record else None, tile_done
    )
    cores = [
        Core(chip, costed, share) for share in deal(costed.stage, folding is not Folding.NOTHING)
    ]
    if folder:
        folder.lanes += [core.lane for core in cores]
    env.run()
    for core in cores:
        stuck = [p for p, run in zip(costed.pipes, core.processes, strict=True) if run.is_alive]
        if stuck:
            raise DeadlockError(
                f"deadlock: on core {core.share.first_core}, {stuck[0][1]} waits for a buffer "
                "that nothing fills."
            )
    finishes = [
        (weight, max(job.done_at or 0 for job in last) + skipped)
        for core in cores
        for weight, last, skipped in core.finishes
    ]
    busy = tuple(
        sum(core.lane.last[pipe].busy_cycles + core.lane.skipped_busy[pipe] for core in cores)
        for pipe in range(len(costed.pipes))
    )
    mean = sum(weight * finish for weight, finish in finishes) / costed.cores
    return StageTiming(costed, max(finish for _, finish in finishes), mean, busy, tuple(events))
