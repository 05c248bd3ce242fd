"""What a tile can hope for, before it is run."""

from __future__ import annotations

from collections.abc import Iterable

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.stacks.library.startup import startup_of
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.steps import deal, walk_steps
from ascendsim.simulator.schedule.scheduler import Handover
from ascendsim.simulator.schedule.tasks import Round


def launch_cycles(rounds: list[Round], device: Device, options: Options) -> float:
    stack = stack_of(options)
    barriers = 0 if stack.dispatches else max(0, len(rounds) - 1)
    startup = startup_of([costed.stage for costed, _ in rounds], options).cycles(device)
    return startup + barriers * Handover.of(device, stack).notice


def together(cycles: Iterable[float], options: Options) -> float:
    """The least that stages take. As tasks they may overlap."""
    return max(cycles, default=0) if stack_of(options).dispatches else sum(cycles)


def lower_bound_cycles(rounds: list[Round], device: Device, options: Options) -> float:
    """No run beats its busiest pipe or server, nor the chain through its last tile."""
    least, handover = [], Handover.of(device, stack_of(options))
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
    return launch_cycles(rounds, device, options) + together(least, options)
