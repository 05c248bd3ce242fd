"""A timed stage as tasks, and what each of them touches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Stage
from ascendsim.ops.ir.tensors import Indexed, View, ceil_div
from ascendsim.ops.lowering.stacks import Stack
from ascendsim.simulator.pipes.costs import Demand, server_rates
from ascendsim.simulator.pipes.stage import StageTiming
from ascendsim.simulator.pipes.steps import Costed, walk_steps

MAX_SLABS = 8  # A stage hands its results on in at most this many steps.


class Slab(NamedTuple):
    """Neighbouring tiles of a stage: those from `start` to `stop` along one axis."""

    stage: int
    axis: int
    start: int
    stop: int


class Wave(NamedTuple):
    """The equal tasks of one slab, timed on the pipes beforehand."""

    slab: Slab
    timed: StageTiming
    unit: str
    tasks: int
    cycles: float  # For which each holds its core.
    rates: Demand  # Of one task, while it does.
    tail_cycles: float  # From then until its results are there.
    handovers: float  # How many of the runtime's tasks each stands for.


def slabs_of(number: int, stage: Stage, stack: Stack) -> list[Slab]:
    """Along the outermost axis that is cut. Between barriers a stage stays whole."""
    if not stack.dispatches:
        return [Slab(number, 0, 0, stage.counts[0])]
    counts = stage.counts
    axis = next((axis for axis, count in enumerate(counts) if count > 1), 0)
    count = counts[axis]
    parts = min(MAX_SLABS, count, ceil_div(stage.tiles, stage.cores))
    if not all(_follows_tiles(x.view, stage, axis) for x, writes, _ in stage.regions() if writes):
        parts = 1
    return [Slab(number, axis, n * count // parts, (n + 1) * count // parts) for n in range(parts)]


def _follows_tiles(view: View, stage: Stage, axis: int) -> bool:
    return (
        not isinstance(view, Indexed)
        and len(view.shape) == len(stage.tile)
        and ceil_div(view.shape[axis], stage.tile[axis]) == stage.counts[axis]
    )


def windows_of(slab: Slab, stage: Stage) -> Iterator[tuple[View, bool]]:
    """What the slab touches, and whether it writes that."""
    _, axis, start, stop = slab
    for view, writes in dict.fromkeys((x.view, writes) for x, writes, _ in stage.regions()):
        if stop - start < stage.counts[axis] and _follows_tiles(view, stage, axis):
            first, end = start * stage.tile[axis], min(stop * stage.tile[axis], view.shape[axis])
            view = view.narrowed(axis, first, end - first)
        yield view, writes


def waves_of(slabs: list[Slab], timed: StageTiming, device: Device, stack: Stack) -> list[Wave]:
    costed, stage = timed.costed, timed.costed.stage
    demand, held = [0.0, 0.0, 0.0], [0.0] * len(costed.pipes)
    for step, times in costed.steps():
        held[step.pipe] += step.cost.cycles * times
        for server, asked in enumerate(step.cost.demand or ()):
            demand[server] += asked * times
    served = max(asked / rate for asked, rate in zip(demand, server_rates(device), strict=True))
    cycles = timed.cycles
    if not stack.dispatches:  # A core's next tiles are under way while these fill and drain.
        least = max(served, max(held) / costed.cores, costed.cycles_taking_turns())
        cycles = min(cycles, max(least, timed.mean_finish_cycles - _fill_and_drain_cycles(costed)))
    hbm, l2_reads, l2_writes = (asked / costed.cores / max(cycles, served) for asked in demand)
    # PyPTO bundles equal vector subgraphs into one task a core, but not cube ones.
    handovers = stage.tiles / costed.cores if stage.unit == "cube" else 1
    return [
        Wave(
            slab, timed, stage.unit, costed.cores, cycles / len(slabs), (hbm, l2_reads, l2_writes),
            timed.cycles - cycles, handovers / len(slabs),
        )
        for slab in slabs
    ]  # fmt: skip


def _fill_and_drain_cycles(costed: Costed) -> float:
    """The first transfer and the last, as far as spare buffers let other tiles overlap them."""
    transfers = [step for step, _ in walk_steps(costed.bodies[0]) if step.rates]
    buffers = costed.stage.buffers
    return sum(
        step.cost.latency_cycles + step.cost.cycles * (len(buffers[step.uses[0]].addresses) > 1)
        for step in (transfers[0], transfers[-1])
    )
