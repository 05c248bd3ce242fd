"""Runs one stage on the simpy timeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
import simpy

from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import DISPATCH
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.simulator.pipes.core import Chip, Core, Event
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.fabric import Fabric
from ascendsim.simulator.pipes.folding import Folder
from ascendsim.simulator.pipes.steps import Costed, deal, walk_steps

_SAMPLED_ROUNDS = 3
_LEAST_SAMPLED_INSTRUCTIONS = 100_000  # A shorter grid is quick to run whole.

_INSTRUCTIONS_OF_A_SAMPLE = 200  # Enough to fill a tile's pipeline.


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


def _sample_of(costed: Costed) -> Costed | None:
    """A few rounds of a long grid, with its classes in the same shares.

    Cores that are on different classes never reach a steady state together, so no loop folds.
    """
    stage = costed.stage
    share = _SAMPLED_ROUNDS * stage.cores / max(1, stage.tiles)
    if not stage.opens_each_tile or len(stage.classes) < 5 or share > 0.5:
        return None
    if instruction_count([costed]) < _LEAST_SAMPLED_INSTRUCTIONS:
        return None
    counts = (max(1, round(share * x.tiles)) for x in stage.classes)
    classes = tuple(replace(x, counts=(n,)) for x, n in zip(stage.classes, counts, strict=True))
    return replace(costed, stage=replace(stage, classes=classes))


def _scaled(sample: StageTiming, whole: Costed) -> StageTiming:
    """The wait for the first block, and the uneven end, come only once."""

    def cycles_by_pipe(costed: Costed) -> list[float]:
        found = [0.0] * len(costed.pipes)
        for step, times in costed.steps():
            found[step.pipe] += step.cost.cycles * times
        return found

    part, all_of = cycles_by_pipe(sample.costed), cycles_by_pipe(whole)
    steps = (x for x, _ in walk_steps(whole.bodies[0]) if x.instruction.pipe == DISPATCH)
    waited = next(steps).cost.cycles / 2
    more = (sample.mean_finish_cycles - waited) * (sum(all_of) / sum(part) - 1)
    busy = tuple(x * a / (b or 1) for x, a, b in zip(sample.busy_cycles, all_of, part, strict=True))
    return StageTiming(whole, sample.cycles + more, sample.mean_finish_cycles + more, busy, ())


def _by_rounds(costed: Costed, device: Device) -> StageTiming:
    """Runs a few rounds of the first class, and then twice as many. Further tiles add what those
    did, in proportion to the work of their busiest pipe."""
    stage, folding = costed.stage, Folding.CORES_AND_LOOPS
    instructions = sum(times for _, times in walk_steps(costed.bodies[0]))
    rounds = min(_SAMPLED_ROUNDS, ceil_div(_INSTRUCTIONS_OF_A_SAMPLE, instructions))
    if stage.tiles <= 2 * rounds * stage.cores:
        return _run(costed, device, folding)

    def sampled_cycles(count: int) -> float:
        sample = replace(stage, classes=(replace(stage.classes[0], counts=(count * stage.cores,)),))
        return _run(replace(costed, stage=sample, bodies=costed.bodies[:1]), device, folding).cycles

    by_pipe, demands = np.zeros((len(costed.bodies), len(costed.pipes))), np.zeros(3)
    for number, body in enumerate(costed.bodies):
        for step, times in walk_steps(body):
            by_pipe[number, step.pipe] += step.cost.cycles * times
            if step.cost.demand:
                demands += np.multiply(step.cost.demand, times * stage.classes[number].tiles)
    first, busiest = sampled_cycles(rounds), by_pipe.max(1)
    pace = max(busiest[0], (sampled_cycles(2 * rounds) - first) / rounds)
    paces, ends = pace * busiest / busiest[0], max(0.0, first - rounds * pace)
    tiles = np.array([x.tiles for x in stage.classes])
    longest = max(
        sum(paces[x.tile_class] * x.tiles for x in share.segments) for share in deal(stage, True)
    )
    served = (demands / server_rates(device)).max()
    cycles, mean = (float(ends + max(x, served)) for x in (longest, paces @ tiles / stage.cores))
    return StageTiming(costed, cycles, mean, tuple((tiles @ by_pipe).tolist()), ())


def run_stage(
    costed: Costed,
    device: Device,
    folding: Folding,
    record: bool = False,
    tile_done: Callable[[], None] | None = None,
) -> StageTiming:
    if folding is Folding.CORES_AND_LOOPS and not record and (sample := _sample_of(costed)):
        return _scaled(_run(sample, device, folding), costed)
    if folding is Folding.CORES_AND_LOOPS and not record and costed.stage.timed_by_sample:
        return _by_rounds(costed, device)
    return _run(costed, device, folding, record, tile_done)


def _run(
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
