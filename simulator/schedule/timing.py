"""Runs a program's stages on the simpy timeline."""

from __future__ import annotations

from dataclasses import dataclass

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program
from ascendsim.ops.lowering.stacks import stack_of
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.reuse import accesses
from ascendsim.simulator.pipes.stage import Folding, StageTiming, instruction_count, run_stage
from ascendsim.simulator.pipes.steps import Costed, cost_stage, deal, walk_steps
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.startup import startup_of
from ascendsim.simulator.schedule.tasks import Scheduler, Wave

MAX_EXACT_INSTRUCTIONS = 3_000_000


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
    return startup_of([costed.stage for costed in stages], options).cycles(device)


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
        servers = max(
            asked / rate for asked, rate in zip(demand, server_rates(device), strict=True)
        )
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
    if stack_of(options).dispatches and stages:
        waves = [Wave.of(timed.costed, timed.cycles) for timed in timings]
        chain = [range(max(0, number - 1), number) for number in range(len(waves))]
        dispatched = Scheduler(waves, chain, device, dispatch=True).run()
        overhead += max(0.0, dispatched - sum(wave.cycles for wave in waves))
    return Timing(tuple(timings), overhead)
