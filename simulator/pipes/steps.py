"""A stage made ready for the timeline: costed steps, and the share of each core."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import DISPATCH, SCALAR, Body, Instruction, Loop, Operand, Stage, walk
from ascendsim.simulator.pipes.costs import Cost, Demand, cost_of
from ascendsim.simulator.pipes.reuse import Accesses

_PHASES = 4  # So many groups of cores stand for those that start one after another.


class Step(NamedTuple):
    instruction: Instruction
    cost: Cost
    pipe: int
    rates: Demand | None
    opens: int  # The buffer whose next slot this takes, or -1.
    filled: tuple[int, ...]
    free: tuple[int, ...]
    uses: tuple[int, ...]
    writes: int
    follows: tuple[int, ...]  # The pipes whose latest instructions it waits for.


class StepLoop(NamedTuple):
    loop: Loop
    body: Steps
    leads: bool  # It holds a transfer of its own core, so time passes while it is issued.


Steps = tuple[Step | StepLoop, ...]


class Segment(NamedTuple):
    """`tiles` tiles of one class on each of `weight` cores, numbered from `first` for the first."""

    tile_class: int
    tiles: int
    first: int
    weight: int


class Share(NamedTuple):
    """The work of neighbouring cores that keep in step. Some may stop before the others."""

    first_core: int
    segments: tuple[Segment, ...]


@dataclass(frozen=True, slots=True)
class Costed:
    stage: Stage
    pipes: tuple[tuple[int, str], ...]  # (helper, name)
    prologue: Steps
    bodies: tuple[Steps, ...]

    @property
    def cores(self) -> int:
        return min(self.stage.cores, self.stage.tiles)

    def steps(self) -> Iterator[tuple[Step, int]]:
        """Each step, with how often it runs on all cores together."""
        yield from walk_steps(self.prologue, self.cores)
        for tile_class, body in zip(self.stage.classes, self.bodies, strict=True):
            yield from walk_steps(body, tile_class.tiles)

    def likeness(self) -> Hashable:
        """Equal for stages that run alike on the pipes and come from the same lines."""

        def of(steps: Steps) -> Hashable:
            return tuple(
                (x.instruction.source, x.instruction.lag, *x[1:])
                if isinstance(x, Step)
                else (x.loop.count, of(x.body))
                for x in steps
            )

        stage = self.stage
        counts = stage.cores, *(tile_class.tiles for tile_class in stage.classes)
        return counts, self.pipes, stage.buffers, *map(of, (self.prologue, *self.bodies))

    def cycles_taking_turns(self) -> float:
        """The users of a buffer with one slot cannot overlap. This is their longest queue."""
        queues = [0.0] * len(self.stage.buffers)
        for step, times in self.steps():
            for buffer in set(step.uses):
                queues[buffer] += step.cost.cycles * times
        single = [len(buffer.addresses) == 1 for buffer in self.stage.buffers]
        return max(compress(queues, single), default=0) / self.cores


def walk_steps(steps: Steps, times: int = 1) -> Iterator[tuple[Step, int]]:
    for step in steps:
        if isinstance(step, Step):
            yield step, times
        else:
            yield from walk_steps(step.body, times * step.loop.count)


def cost_stage(stage: Stage, shares: Accesses, device: Device) -> Costed:
    pipes: dict[tuple[int, str], int] = {}
    if stage.opening:
        every = (*stage.opening, *(x for x, _ in stage.instructions()))
        pipes = {key: n for n, key in enumerate(dict.fromkeys((x.helper, x.pipe) for x in every))}

    def follows(instruction: Instruction) -> tuple[int, ...]:
        if not stage.opening or instruction.pipe == DISPATCH:
            return ()
        if any(instruction is x for x in stage.opening):
            return tuple(pipes.values())
        return (pipes.get((instruction.helper, SCALAR), pipes[0, SCALAR]),)

    def step(instruction: Instruction) -> Step:
        cost, write, waits = (
            cost_of(instruction, stage, shares, device),
            instruction.write,
            instruction.waits,
        )
        writes = write.buffer if isinstance(write, Operand) else -1
        rates = cost.demand and tuple(asked / cost.cycles for asked in cost.demand)
        return Step(
            instruction,
            cost,
            pipes.setdefault((instruction.helper, instruction.pipe), len(pipes)),
            rates,  # type: ignore[arg-type]
            writes if instruction.combine is None and not instruction.in_place else -1,
            tuple([flag.buffer for flag in waits if flag.state == "filled"]),
            tuple([flag.buffer for flag in waits if flag.state == "free"]),
            tuple([x.buffer for x in (*instruction.reads, write) if isinstance(x, Operand)]),
            writes,
            follows(instruction),
        )

    def steps(body: Body) -> Steps:
        return tuple(loop(x) if isinstance(x, Loop) else step(x) for x in body)

    def loop(item: Loop) -> StepLoop:
        transfers = (x for x, _ in walk(item.body) if x.pipe in ("MTE2", "MTE3"))
        leads = any(stage.fed_by_helpers or not x.helper for x in transfers)
        return StepLoop(item, steps(item.body), leads)

    each, once = (stage.opening, ()) if stage.opens_each_tile else ((), stage.opening)
    bodies = tuple(steps(each + tile_class.body) for tile_class in stage.classes)
    prologue = steps(once + stage.prologue)
    return Costed(stage, tuple(pipes), prologue, bodies)


def deal(stage: Stage, fold: bool) -> list[Share]:
    """Deals the tiles to the cores in turn, class after class."""
    cores, starts = min(stage.cores, stage.tiles), [0]
    for tile_class in stage.classes:
        starts.append(starts[-1] + tile_class.tiles)
    # Cores that are handed their blocks in turn are out of step, and so fill one another's gaps.
    phases = {n * cores // _PHASES for n in range(_PHASES) if stage.opening}
    ends = sorted({start % cores for start in starts} | {cores} | phases)
    edges = ends if fold else range(cores + 1)
    shares: list[Share] = []
    for core, stop in pairwise(edges):
        segments = []
        for number, (start, end) in enumerate(pairwise(starts)):
            first = (core - start) % cores
            if tiles := len(range(first, end - start, cores)):
                segments.append(Segment(number, tiles, first, stop - core))
        joined = (
            _joined(shares[-1].segments, segments, cores)
            if fold and shares and core not in phases
            else None
        )
        if joined:
            shares[-1] = Share(shares[-1].first_core, joined)
        else:
            shares.append(Share(core, tuple(segments)))
    return shares


def _joined(longer: tuple[Segment, ...], shorter: list[Segment], cores: int) -> tuple[Segment, ...]:
    """Cores whose work is the beginning of others' keep in step with them until it ends."""
    joined, rest = [], list(longer)
    for tile_class, tiles, _, weight in shorter:
        while tiles:
            if not rest or rest[0].tile_class != tile_class:
                return ()
            ours, common = rest.pop(0), tiles
            if ours.tiles > common:
                rest.insert(
                    0, ours._replace(tiles=ours.tiles - common, first=ours.first + common * cores)
                )
            common = min(common, ours.tiles)
            joined.append(ours._replace(tiles=common, weight=ours.weight + weight))
            tiles -= common
    return (*joined, *rest)
