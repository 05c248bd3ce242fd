"""One core on the timeline: an in-order simpy process for each of its pipes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from math import inf

import simpy

from ascendsim.ops.ir.program import DISPATCH, Instruction
from ascendsim.ops.ir.tensors import Shape
from ascendsim.simulator.pipes.fabric import Fabric
from ascendsim.simulator.pipes.folding import Folder, Job, Lane, Repetition
from ascendsim.simulator.pipes.steps import Costed, Share, Step, Steps, walk_steps


@dataclass(frozen=True, slots=True)
class Event:
    """One instruction as it ran. Times are cycles from the start of its stage."""

    instruction: Instruction
    core: int
    weight: int
    position: Shape
    slots: tuple[int, ...]  # Of the buffers it reads, then of the one it writes.
    start: float
    end: float
    skipped_cycles: float  # Folded away before it, and not part of `start` and `end`.


@dataclass(slots=True)
class _Slot:
    writer: Job
    users: dict[int, Job] = field(default_factory=dict)  # The latest of each pipe.


@dataclass(frozen=True, slots=True)
class Chip:
    """What the cores of one run share."""

    env: simpy.Environment
    fabric: Fabric
    folder: Folder | None
    record: Callable[[Event], None] | None
    tile_done: Callable[[], None] | None
    folds_cores: bool


def _loads_of_a_step(body: Steps, pipe: int) -> int:
    loops = (x.body for x in body if not isinstance(x, Step) and x.loop.pipelined)
    return max([1, *(sum(n for x, n in walk_steps(loop) if x.pipe == pipe) for loop in loops)])


class Core:
    """Instructions are issued in program order. Issue stalls at a load until MTE2 takes it.

    A pipe that only computes knows when an instruction will end as soon as its inputs' times are
    known, so it runs ahead of the simulation's clock and spends no events on waiting.
    """

    def __init__(self, chip: Chip, costed: Costed, share: Share) -> None:
        self.chip, self.costed, self.share = chip, costed, share
        count = len(costed.pipes)
        self.lane = Lane(count, len(costed.stage.buffers))
        self.finishes: list[tuple[int, list[Job], float]] = []  # Cores, last jobs, skipped cycles.
        self._queues = [deque[Job]() for _ in range(count)]
        self._sleepers: list[simpy.Event | None] = [None] * count
        never = Job(None)
        self._slots = [[_Slot(never) for _ in buffer.addresses] for buffer in costed.stage.buffers]
        self._current = [-1] * len(self._slots)
        steps = (step for body in costed.bodies for step, _ in walk_steps(body))
        if costed.stage.fed_by_helpers:
            steps = (x for x in steps if x.instruction.helper and x.instruction.pipe == "MTE2")
        self._leader = next((step.pipe for step in steps if step.rates is not None), 0)
        # With no loads, a store leads, and the next tile must be under way while it drains.
        self._lookahead = 1 if costed.pipes[self._leader][1] == "MTE2" else 2
        if costed.stage.fed_by_helpers:  # The cube has its own issue, and must not wait for theirs.
            self._lookahead = _loads_of_a_step(costed.bodies[0], self._leader)
        self._weight, self._issued_all = 0, False
        self._lagging = deque[list[Job]]()  # For each step to come, what is issued at its end.
        self._stream = self._issue_all()
        self.processes = [chip.env.process(self._pipe(pipe)) for pipe in range(count)]

    def _issue_all(self) -> Iterator[None]:
        stage, chip, lane = self.costed.stage, self.chip, self.lane
        segments = self.share.segments
        self._weight = segments[0].weight
        yield from self._issue(self.costed.prologue, (0,) * len(stage.tile))
        for number, segment in enumerate(segments):
            self._weight, tile_class = segment.weight, stage.classes[segment.tile_class]
            for tile in self._repeat(segment.tiles):
                position: Shape = ()
                if chip.record or (stage.tile_by_tile and not chip.folds_cores):
                    position = stage.position(tile_class, segment.first + tile * self.costed.cores)
                yield from self._issue(self.costed.bodies[segment.tile_class], position)
                if chip.tile_done:
                    chip.tile_done()
            while self._lagging and number + 1 == len(segments):
                yield from self._end_step()
            staying = segments[number + 1].weight if number + 1 < len(segments) else 0
            self.finishes.append((segment.weight - staying, list(lane.last), lane.skipped_cycles))
            if chip.folder:
                chip.folder.contention_changed(lane, finished=not staying)
        self._issued_all = True
        for sleeper in self._sleepers:
            if sleeper is not None:
                sleeper.succeed()

    def _repeat(self, count: int) -> Iterator[int]:
        """The iterations of a loop that are run. Folding may drop some."""
        folder = self.chip.folder
        if folder is None or count < folder.SHORTEST_LOOP:
            yield from range(count)
            return
        repetition = Repetition(count)
        self.lane.repetitions.append(repetition)
        while repetition.left:
            repetition.left -= 1
            yield count - repetition.left - 1
            folder.iteration_issued(self.lane, repetition)
        self.lane.repetitions.pop()

    def _issue(self, steps: Steps, position: Shape) -> Iterator[None]:
        lane, current, now = self.lane, self._current, self.chip.env.now
        for step in steps:
            if not isinstance(step, Step):
                loop, inner = step.loop, position
                count = loop.count
                if loop.count_at and position and not self.chip.folds_cores:
                    count = loop.count_at(position)
                for number in self._repeat(count) if step.leads else range(count):
                    if position:
                        moved = position[loop.axis] + loop.start + number * loop.step
                        inner = (*position[: loop.axis], moved, *position[loop.axis + 1 :])
                    if loop.pipelined and self._lagging:
                        yield from self._end_step()
                    yield from self._issue(step.body, inner)
                now = self.chip.env.now
                continue
            _, _, pipe, _, opens, filled, free, uses, writes, follows = step
            job, slots = Job(None, step, self._weight, now), self._slots
            if follows:
                job.after += [lane.last[other] for other in follows if other != pipe]
            elif step.instruction.pipe == DISPATCH:  # It does not wait for the core to ask.
                job.issued_at = -inf
            for buffer in filled:
                job.after.append(slots[buffer][current[buffer]].writer)
            read_slots = [current[buffer] for buffer in uses] if self.chip.record else []
            if opens >= 0:
                current[opens] = (current[opens] + 1) % len(slots[opens])
            for buffer in free:
                for user, latest in slots[buffer][current[buffer]].users.items():
                    if user != pipe:
                        job.after.append(latest)
            for buffer in uses:
                slots[buffer][current[buffer]].users[pipe] = job
            if writes >= 0:
                slots[writes][current[writes]].writer = job
            if self.chip.record:
                used = (*read_slots[:-1], current[writes]) if writes >= 0 else tuple(read_slots)
                job.place = position, used, lane.skipped_cycles
            lane.last[pipe] = job
            if opens >= 0 and step.rates is not None:
                lane.last[len(self._queues) + opens] = job
            if lag := step.instruction.lag:
                self._lagging += ([] for _ in range(lag + 1 - len(self._lagging)))
                self._lagging[lag].append(job)
            elif self._queued(job, pipe):
                yield
                now = self.chip.env.now

    def _queued(self, job: Job, pipe: int) -> bool:
        """Whether issue must now wait for its pipe."""
        self._queues[pipe].append(job)
        if pipe != self._leader and (sleeper := self._sleepers[pipe]) is not None:
            self._sleepers[pipe] = None
            sleeper.succeed()
        return pipe == self._leader

    def _end_step(self) -> Iterator[None]:
        """Issues what has lagged long enough, in the order in which one step has it."""
        for job in sorted(
            self._lagging.popleft(), key=lambda x: x.step.instruction.lag if x.step else 0
        ):
            assert job.step is not None
            job.issued_at = self.chip.env.now
            if self._queued(job, job.step.pipe):
                yield

    def _head_start_cycles(self) -> float:
        """A round of blocks takes one dispatch. The first cores do not wait for all of it."""
        steps = walk_steps(self.costed.prologue + self.costed.bodies[0])
        cycles = next(x.cost.cycles for x, _ in steps if x.instruction.pipe == DISPATCH)
        return cycles * (
            1 - (self.share.first_core + self.share.segments[0].weight) / self.costed.cores
        )

    def _pipe(self, pipe: int) -> Generator[simpy.Event, object, None]:
        chip, env, queue = self.chip, self.chip.env, self._queues[pipe]
        lookahead = self._lookahead if pipe == self._leader else 0
        free_at = done_at = busy = 0.0
        if self.costed.pipes[pipe][1] == DISPATCH:
            free_at = -self._head_start_cycles()
            busy = free_at * self.share.segments[0].weight
        while True:
            while len(queue) < lookahead and not self._issued_all:
                next(self._stream, None)
            if not queue:
                if self._issued_all:
                    return
                sleeper = self._sleepers[pipe] = simpy.Event(env)
                yield sleeper
                continue
            job = queue.popleft()
            start = free_at if free_at > job.issued_at else job.issued_at
            for before in job.after:
                if before.done_at is None:
                    before.known = before.known or simpy.Event(env)
                    yield before.known
                assert before.done_at is not None
                if before.done_at > start:
                    start = before.done_at
            job.after.clear()
            step = job.step
            assert step is not None
            cycles, _, latency, hidden = step.cost[:4]
            if step.rates is None:
                free_at = start + max(cycles, step.cost.issue_cycles)
                busy += cycles * job.weight
                done_at = start + cycles + latency
            else:
                if start > env.now:
                    yield simpy.Timeout(env, start - env.now)
                yield chip.fabric.move(cycles, step.rates, job.weight)
                free_at = env.now
                queued = max(0.0, free_at - start - cycles)
                end = max(done_at, free_at + latency - min(queued, hidden))
                # As in the profiler, a transfer pipe is busy until its data has arrived.
                busy += (end - max(start, done_at)) * job.weight
                done_at = end
            job.done_at, job.busy_cycles = done_at, busy
            if job.known is not None:
                job.known.succeed()
            if chip.record and job.place:
                position, used, skipped = job.place
                core = self.share.first_core
                chip.record(
                    Event(
                        step.instruction,
                        core,
                        job.weight,
                        position,
                        used,
                        max(0.0, start),
                        done_at,
                        skipped,
                    )
                )
