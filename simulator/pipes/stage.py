"""Runs one stage on the simpy timeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import simpy

from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.simulator.pipes.core import Chip, Core, Event
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.fabric import Fabric
from ascendsim.simulator.pipes.folding import Folder
from ascendsim.simulator.pipes.steps import Costed, deal


class Folding(Enum):
    NOTHING = auto()
    CORES = auto()
    CORES_AND_LOOPS = auto()


class DeadlockError(SimError):
    """Some pipe waits for what no other will ever do."""


@dataclass(frozen=True, slots=True, eq=False)
class StageTiming:
    costed: Costed
    cycles: float
    mean_finish_cycles: float  # Of the cores that had work.
    busy_cycles: tuple[float, ...]  # By pipe, summed over the cores.
    events: tuple[Event, ...]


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
        env,
        Fabric(env, server_rates(device)),
        folder,
        events.append if record else None,
        tile_done,
        folding is not Folding.NOTHING,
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
