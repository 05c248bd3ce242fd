"""Gives the buffers their addresses, as the compiler's memory planner does.

A buffer lives from its first write to its last read. A result takes the place of an operand that
dies there. Multibuffer doubles what a transfer touches inside a `for` loop, if all of it fits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import capacities
from ascendsim.ops.ir.program import SCALAR
from ascendsim.ops.stacks.triton.compiler.machine import CARRY, Buffer, Nest, Step, Steps
from ascendsim.ops.stacks.triton.compiler.placement import (
    BY_ELEMENT,
    OTHERS,
    TRANSFERRED,
    Place,
    first_fit,
    searched,
    side_by_side,
)
from ascendsim.ops.stacks.triton.compiler.sizes import Layout

__all__ = ["MemoryPlan", "Place", "Usage", "plan_memory"]

MEMORIES = ("UB", "L1", "L0C")
# The compiler plans up to 20 times, and only which operand a result takes differs among them.
_ATTEMPTS, _WORTH_RETRYING = 20, 1.3


class Usage(NamedTuple):
    """Of one memory."""

    capacity_bytes: int
    peak_bytes: int  # The most that is alive at once.
    required_bytes: int  # Up to the highest address, holes included.
    step: Step  # At which the peak is reached.
    live: tuple[Place, ...]  # Then.

    @property
    def overflows(self) -> bool:
        return self.required_bytes > self.capacity_bytes


class MemoryPlan(NamedTuple):
    places: Mapping[Buffer, Place]
    usage: Mapping[str, Usage]
    in_place: frozenset[Step]  # Their results take an operand's place.

    @property
    def fits(self) -> bool:
        return not any(x.overflows for x in self.usage.values())


class _Lives:
    """Numbers the steps, and finds where each buffer is first written and last read."""

    def __init__(self, steps: Steps, is_looped: bool) -> None:
        self.steps: list[Step] = []
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, float] = {}
        self.looped: set[Step] = set()
        self.loops: dict[Buffer, Nest] = {}  # The innermost in which it is made.
        self.ranks: dict[Buffer, int] = {}
        self.homes_a_branch: set[Step] = set()  # Its operand is where the branch's result lies.
        self._follow(steps, is_looped)
        self._keep_arms()

    def starts_a_loop(self, carry: Step, now: int) -> bool:
        return not carry.aliases and carry.write is not None and self.first[carry.write] == now

    def _keep_arms(self) -> None:
        """A branch copies nothing, so the blocks of both arms live as long as its result."""
        homed: set[Buffer] = set()
        for now, step in reversed(list(enumerate(self.steps))):
            if step.aliases and step.write:
                (read,) = step.reads
                if self.last[read] == now and step.write not in homed:
                    homed.add(step.write)
                    self.homes_a_branch.add(step)
                self.last[read] = max(self.last[read], self.last[step.write])

    def _follow(self, steps: Steps, is_looped: bool) -> None:
        for step in steps:
            if isinstance(step, Nest):
                self._follow_nest(step, is_looped)
                continue
            now = len(self.steps)
            self.steps.append(step)
            self.looped.update([step] * is_looped)
            for buffer in step.buffers:
                self.first.setdefault(buffer, now)
                self.last[buffer] = now
                if step.pipe in ("MTE2", "MTE3") and buffer.shape:
                    self.ranks[buffer] = TRANSFERRED
                elif step.pipe == SCALAR or not buffer.shape:
                    self.ranks.setdefault(buffer, BY_ELEMENT)

    def _follow_nest(self, nest: Nest, is_looped: bool) -> None:
        begin, op = len(self.steps), nest.statement.op
        for scope in nest.scopes:
            self._follow(scope, op == "for" or (is_looped and op == "if"))
        for buffer in {x for step in self.steps[begin:] for x in step.buffers}:
            if self.first[buffer] < begin:  # It is freed only in the scope that made it.
                self.last[buffer] = len(self.steps) - 0.5
            elif op != "if":
                self.loops.setdefault(buffer, nest)


class _Merger:
    def __init__(
        self, lives: _Lives, layout: Layout, doubled: Sequence[str], random: Random | None
    ) -> None:
        """With `random`, a result takes any of the operands that die, and not the first."""
        self._random, self.had_a_choice, self._layout = random, False, layout
        self._lives, self.places, self.in_place = lives, dict[Buffer, Place](), set[Step]()
        for buffer, first in lives.first.items():
            size_bytes, rank = layout.size_bytes(buffer), lives.ranks.get(buffer, OTHERS)
            last, loop = lives.last[buffer], lives.loops.get(buffer)
            self.places[buffer] = Place([buffer], size_bytes, first, last, rank, {rank}, loop)
        for step in lives.looped:
            for buffer in step.buffers if step.pipe in ("MTE2", "MTE3") else ():
                if buffer.memory in doubled and (step.pipe == "MTE3" or buffer is step.write):
                    self.places[buffer].pipes.add(step.pipe)
        self._pinned: set[Place] = set()  # What a loop updates in place is shared with no other.
        carries = [(x, now) for now, x in enumerate(lives.steps) if x.name == CARRY]
        for step, now in sorted(carries, key=lambda x: lives.starts_a_loop(*x)):
            self._carry(step, now)
        for now, step in enumerate(lives.steps):
            if step.name == "concatenate":
                self._load_into_result(step, now)
            elif step.may_reuse:
                self._reuse(step, now)

    def _join(self, earlier: Place, later: Place, step: Step) -> None:
        earlier.buffers += later.buffers
        earlier.first, earlier.last = min(earlier.first, later.first), max(earlier.last, later.last)
        earlier.size_bytes = max(earlier.size_bytes, later.size_bytes)
        earlier.pipes |= later.pipes
        earlier.ranks |= later.ranks
        earlier.loop = earlier.loop if earlier.loop is later.loop else None
        earlier.rank = earlier.rank if later.rank == OTHERS else later.rank
        self._pinned.update([earlier] * (later in self._pinned))
        self.places |= dict.fromkeys(later.buffers, earlier)
        self.in_place.add(step)

    def _can_take(self, step: Step, operand: Buffer) -> bool:
        assert step.write is not None
        layout, result = self._layout, step.write
        places = self.places[operand], self.places[result]
        if operand.elements != result.elements or self._pinned.intersection(places):
            return False
        if step.name == "cast" and operand.dtype.bits != result.dtype.bits:
            is_narrowed = operand.dtype.bits > result.dtype.bits
            if not (is_narrowed and layout.is_dense(operand) and layout.is_dense(result)):
                return False
        # A doubled load and a doubled store would wait for one another in one place.
        stalls = len(places[0].pipes | places[1].pipes) > 1
        return layout.size_bytes(operand) >= layout.size_bytes(result) > 0 and not stalls

    def _reuse(self, step: Step, now: int) -> None:
        assert step.write is not None
        dying = [x for x in dict.fromkeys(step.reads) if self._lives.last[x] == now]
        if found := [x for x in dying if self._can_take(step, x)]:
            self.had_a_choice |= len(found) > 1
            taken = self._random.choice(found) if self._random else found[0]
            self._join(self.places[taken], self.places[step.write], step)

    def _load_into_result(self, step: Step, now: int) -> None:
        assert step.write is not None
        lives = self._lives
        if all(
            lives.steps[lives.first[x]].pipe == "MTE2" and lives.last[x] == now for x in step.reads
        ):
            for part in dict.fromkeys(step.reads):
                self._join(self.places[part], self.places[step.write], step)

    def _carry(self, step: Step, now: int) -> None:
        assert step.write is not None
        (read,), lives = step.reads, self._lives
        source, target = self.places[read], self.places[step.write]
        if source is target:
            self.in_place.add(step)
        elif step.aliases:
            if step in lives.homes_a_branch:
                self._join(source, target, step)
        elif lives.last[read] == now and not any(
            self.places[x] is target
            for other in lives.steps[source.first + 1 : now]
            for x in other.reads
        ):
            is_update = lives.steps[lives.first[read]].name == "insert_slice"  # No new buffer.
            self._pinned.update([target] * (not (is_update or lives.starts_a_loop(step, now))))
            self._join(source, target, step)


def _usage(places: list[Place], steps: Sequence[Step], capacity_bytes: int) -> Usage:
    sizes = [x.size_bytes * x.slots for x in places]
    changes: list[tuple[float, int, int]] = [
        (x.first, 0, n) for x, n in zip(places, sizes, strict=True)
    ]
    changes += [(x.last, 1, -n) for x, n in zip(places, sizes, strict=True)]
    peak = alive = at = 0
    for now, _, change in sorted(changes):
        alive += change
        peak, at = (alive, int(now)) if alive > peak else (peak, at)
    required = side_by_side(places) if sum(sizes) <= capacity_bytes else first_fit(places)
    if peak <= capacity_bytes < required:
        required = searched(places, capacity_bytes) or required
    live = tuple(x for x in places if x.first <= at <= x.last and x.size_bytes)
    return Usage(capacity_bytes, peak, required, steps[at], live)


def plan_memory(
    steps: Steps, layout: Layout, device: Device, doubled: Sequence[str], is_looped: bool
) -> MemoryPlan:
    """`doubled` are the memories that get multibuffer. `is_looped`: a loop is around it all."""
    lives, plans = _Lives(steps, is_looped), []
    room = capacities(device) | {"UB": device.memory.ub_usable_bytes}
    for attempt in range(_ATTEMPTS):
        merger, usage = _Merger(lives, layout, doubled, Random(attempt) if attempt else None), {}
        distinct = list(dict.fromkeys(merger.places.values()))
        for memory in MEMORIES:
            if places := [x for x in distinct if x.memory == memory]:
                usage[memory] = _usage(places, lives.steps, room[memory])
        plans.append(MemoryPlan(merger.places, usage, frozenset(merger.in_place)))
        is_near = all(x.peak_bytes <= _WORTH_RETRYING * x.capacity_bytes for x in usage.values())
        if plans[-1].fits or not (merger.had_a_choice and is_near):
            break
    return plans[-1] if plans[-1].fits else plans[0]
