"""A timed stage as tasks, and what each of them touches."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from math import prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Stage, TaskGroup
from ascendsim.ops.ir.tensors import Indexed, View, ceil_div, with_extent
from ascendsim.simulator.pipes.costs import Demand, server_rates
from ascendsim.simulator.pipes.reuse import Access, Accesses
from ascendsim.simulator.pipes.stage import StageTiming
from ascendsim.simulator.pipes.steps import Costed, cost_stage, walk_steps

MAX_SLABS = 8  # A stage hands its results on in at most this many steps.
_MOST_ROUNDS = 16  # Past so many tasks a core in a slab, one stands for several.


class Slab(NamedTuple):
    """Neighbouring tiles of a stage: those from `start` to `stop` along one axis."""

    stage: int
    axis: int
    start: int
    stop: int


class Round(NamedTuple):
    """Equal tasks side by side, as many as will run together, and how many there are in all."""

    costed: Costed
    tasks: int

    @property
    def times(self) -> float:
        return self.tasks / self.costed.cores


class Bundle(NamedTuple):
    """Equal tasks, timed on the pipes beforehand."""

    timed: StageTiming
    tasks: int
    cycles: float  # How long each task holds its core.
    rates: Demand  # What one task asks of HBM and L2 meanwhile.
    tail_cycles: float  # From freeing its core until its results have arrived.
    helpers: int  # The vector cores that each takes beside its cube core.
    repeats: float = 1  # How many of the runtime's tasks each stands for.


class Wave(NamedTuple):
    """The tasks that become ready together."""

    slabs: tuple[Slab, ...]  # What they compute, stage after stage.
    unit: str
    bundles: tuple[Bundle, ...]


def slabs_of(group: TaskGroup, stages: Sequence[Stage], as_tasks: bool) -> list[tuple[Slab, ...]]:
    """A stage that makes tasks of its own is cut along its outermost axis that has several."""
    number, stage = group.stages[0], stages[group.stages[0]]
    axis = next((axis for axis, count in enumerate(stage.counts) if count > 1), 0)
    count, rounds = stage.counts[axis], sum(kind.tiles for kind in group.kinds) // stage.cores
    parts = min(MAX_SLABS, count, rounds) if as_tasks and len(group.stages) == 1 else 1
    parts = 1 if any(x.picks for x, _, _ in stage.regions()) else parts
    if parts < 2 or not all(
        _follows_tiles(x.view, stage, axis) for x, writes, _ in stage.regions() if writes
    ):
        return [tuple(Slab(n, 0, 0, stages[n].counts[0]) for n in group.stages)]
    return [
        (Slab(number, axis, n * count // parts, (n + 1) * count // parts),) for n in range(parts)
    ]


def _follows_tiles(view: View, stage: Stage, axis: int) -> bool:
    return (
        not isinstance(view, Indexed)
        and len(view.shape) == len(stage.tile)
        and ceil_div(view.shape[axis], stage.tile[axis]) == stage.counts[axis]
    )


def windows_of(slab: Slab, stage: Stage) -> Iterator[tuple[View, bool]]:
    """What the slab touches, and whether it writes that."""
    _, axis, start, stop = slab
    for view, writes in stage.windows():
        if stop - start < stage.counts[axis] and _follows_tiles(view, stage, axis):
            first, end = start * stage.tile[axis], min(stop * stage.tile[axis], view.shape[axis])
            view = view.narrowed(axis, first, end - first)
        yield view, writes


def rounds_of(
    group: TaskGroup, stages: Sequence[Stage], shares: Sequence[Accesses], device: Device
) -> list[Round]:
    """Tasks fill the cores round after round, and those of the last meet less contention."""
    own = _shares_of_tasks(group, stages, shares)
    cores, rounds = group.kinds[0].cores, []
    total = sum(kind.tiles for kind in group.kinds)
    in_full_rounds = total - total % cores
    for kind in group.kinds:
        costed, full = cost_stage(kind, own, device), min(kind.tiles, in_full_rounds)
        in_full_rounds -= full
        for tasks, together in ((full, cores), (kind.tiles - full, total % cores)):
            if tasks:
                side_by_side = replace(kind.classes[0], counts=with_extent(kind.tile, 0, together))
                stage = replace(kind, classes=(side_by_side,))
                rounds.append(Round(replace(costed, stage=stage), tasks))
    return rounds


def _shares_of_tasks(
    group: TaskGroup, stages: Sequence[Stage], shares: Sequence[Accesses]
) -> Accesses:
    """Tasks may load a window more or less often than their stages, but HBM gives it as often."""

    def moved(stage: Stage) -> Iterator[tuple[tuple[View, bool], int]]:
        return (((x.view, writes), n * prod(x.shape)) for x, writes, n in stage.regions())

    crossing, total, own = (
        defaultdict[tuple[View, bool], float](float),
        Counter[tuple[View, bool]](),
        Accesses(),
    )
    for number in group.stages:
        own |= shares[number]
        for key, elements in moved(stages[number]):
            crossing[key] += elements * shares[number][key].to_hbm
    for key, elements in chain.from_iterable(map(moved, group.kinds)):
        total[key] += elements
    return {key: Access(min(1.0, crossing[key] / n), own[key].sharers) for key, n in total.items()}


def bundle_of(timed: StageTiming, tasks: int, device: Device, as_tasks: bool) -> Bundle:
    costed = timed.costed
    demand, held = [0.0, 0.0, 0.0], [0.0] * len(costed.pipes)
    for step, times in costed.steps():
        held[step.pipe] += step.cost.cycles * times
        for server, asked in enumerate(step.cost.demand or ()):
            demand[server] += asked * times
    served = max(asked / rate for asked, rate in zip(demand, server_rates(device), strict=True))
    cycles = timed.cycles
    if not as_tasks:  # A core's next tiles are under way while these fill and drain.
        least = max(served, max(held) / costed.cores, costed.cycles_taking_turns())
        cycles = min(cycles, max(least, timed.mean_finish_cycles - _fill_and_drain_cycles(costed)))
    hbm, l2_reads, l2_writes = (asked / costed.cores / max(cycles, served) for asked in demand)
    helpers = max(helper for helper, _ in costed.pipes)
    return Bundle(timed, tasks, cycles, (hbm, l2_reads, l2_writes), timed.cycles - cycles, helpers)


def waves_of(slabs: list[tuple[Slab, ...]], bundles: Sequence[Bundle]) -> list[Wave]:
    """The tasks are dealt to the slabs in their order, in whole rounds."""
    stage, left = bundles[0].timed.costed.stage, deque(bundles)
    total, dealt, waves = sum(bundle.tasks for bundle in bundles), 0, []
    for number, slab in enumerate(slabs, 1):
        own, until = [], number * (total // stage.cores) // len(slabs) * stage.cores
        while left and (number == len(slabs) or dealt < until):
            bundle = left.popleft()
            if number < len(slabs) and bundle.tasks > until - dealt:
                left.appendleft(bundle._replace(tasks=bundle.tasks - (until - dealt)))
                bundle = bundle._replace(tasks=until - dealt)
            dealt += bundle.tasks
            if (repeats := bundle.tasks / (_MOST_ROUNDS * stage.cores)) > 1:
                bundle = bundle._replace(tasks=_MOST_ROUNDS * stage.cores, repeats=repeats)
            own.append(bundle)
        waves.append(Wave(slab, stage.unit, tuple(own)))
    return waves


def _fill_and_drain_cycles(costed: Costed) -> float:
    """The first transfer and the last, as far as spare buffers let other tiles overlap them."""
    transfers = [step for step, _ in walk_steps(costed.bodies[0]) if step.rates]
    buffers = costed.stage.buffers
    return sum(
        step.cost.latency_cycles + step.cost.cycles * (len(buffers[step.uses[0]].addresses) > 1)
        for step in (*transfers[:1], *transfers[-1:])
    )
