"""What a tile can hope for, before it is run."""

from __future__ import annotations

from collections.abc import Iterable

from ascendsim.configs.model import Device
from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.steps import deal, walk_steps
from ascendsim.simulator.schedule.tasks import Round


def launch_cycles(program: Program, rounds: list[Round], device: Device, options: Options) -> float:
    stack, stages = stack_of(options), [costed.stage for costed, _ in rounds]
    barriers = 0 if program.task_groups else max(0, len(rounds) - 1)
    startup = sum(stack.startup(stages, options).cycles(device).values())
    return startup + barriers * stack.handover(device, Dispatch()).notice


def least_of_stages(program: Program, cycles: Iterable[float]) -> float:
    """As tasks they may overlap, and between barriers they add up."""
    return max(cycles, default=0) if program.task_groups else sum(cycles)


def lower_bound_cycles(
    program: Program, rounds: list[Round], device: Device, options: Options
) -> float:
    """No run beats its busiest pipe or server, nor the chain through its last tile."""
    least, handover = [], stack_of(options).handover(device, Dispatch())
    for costed, tasks in rounds:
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
        each = max(pipes, servers) + last + handover.start + handover.setup
        least.append(each * max(1, tasks // costed.cores))
    return launch_cycles(program, rounds, device, options) + least_of_stages(program, least)
