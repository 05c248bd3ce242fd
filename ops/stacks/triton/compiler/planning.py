"""Gives the buffers their addresses, as the compiler's memory planner does.

A buffer lives from its first write to its last read. A result takes the place of an operand that
dies there. Multibuffer doubles what a transfer touches inside a `for` loop, if all of it fits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import capacities
from ascendsim.ops.ir.program import SCALAR
from ascendsim.ops.stacks.triton.compiler.machine import CARRY, Buffer, Nest, Step, Steps
from ascendsim.ops.stacks.triton.compiler.sizes import Layout

MEMORIES = ("UB", "L1", "L0C")
# The compiler plans up to 20 times, and only which operand a result takes differs among them.
_ATTEMPTS, _WORTH_RETRYING = 8, 1.3
_RANKS = {"MTE2": 0, "MTE3": 0, SCALAR: 2}


@dataclass(eq=False)
class Place:
    """Bytes that one buffer after another lies in."""

    buffers: list[Buffer]
    size_bytes: int
    first: int  # The step at which it comes to life.
    last: float
    pipes: set[str] = field(default_factory=set)  # The transfers that touch it inside a loop.
    rank: int = 1  # Those that a transfer touches are placed first, and the scalar unit's last.
    addresses: list[int] = field(default_factory=list)  # Of each slot.

    @property
    def memory(self) -> str:
        return self.buffers[0].memory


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
        self._follow(steps, is_looped)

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

    def _follow_nest(self, nest: Nest, is_looped: bool) -> None:
        begin, op = len(self.steps), nest.statement.op
        for scope in nest.scopes:
            self._follow(scope, op == "for" or (is_looped and op == "if"))
        inside = self.steps[begin:] if op != "if" else []
        for buffer in {x for step in inside for x in step.buffers if self.first[x] < begin}:
            # It is read again in the next iteration, so it outlives the last step of this one.
            self.last[buffer] = len(self.steps) - 0.5


def _last_reads(steps: Sequence[Step]) -> dict[tuple[Buffer, int], bool]:
    """Whether each read is the last before the buffer is carried into anew."""
    found, is_dead = dict[tuple[Buffer, int], bool](), dict[Buffer, bool]()
    for now in reversed(range(len(steps))):
        step = steps[now]
        if step.name == CARRY and step.write:
            is_dead[step.write] = True
        for buffer in step.reads:
            found.setdefault((buffer, now), is_dead.get(buffer, False))
            is_dead[buffer] = False
    return found


class _Merger:
    def __init__(
        self, lives: _Lives, layout: Layout, doubled: Sequence[str], random: Random | None
    ) -> None:
        """With `random`, a result takes any of the operands that die, and not the first."""
        self._random, self.had_a_choice = random, False
        self._lives, self.places, self.in_place = lives, dict[Buffer, Place](), set[Step]()
        for buffer, first in lives.first.items():
            last = lives.last[buffer]
            self.places[buffer] = Place([buffer], layout.size_bytes(buffer), first, last)
        for step in lives.looped:
            for buffer in step.buffers if step.pipe in ("MTE2", "MTE3") else ():
                if buffer.memory in doubled and (step.pipe == "MTE3" or buffer is step.write):
                    self.places[buffer].pipes.add(step.pipe)
        for step in reversed(lives.steps):
            for buffer in step.buffers if step.pipe in _RANKS else ():
                self.places[buffer].rank = _RANKS[step.pipe]
        self._before_a_carry = _last_reads(lives.steps)
        for now, step in enumerate(lives.steps):
            if step.name == CARRY:
                self._carry(step, now)
            elif step.may_reuse:
                self._reuse(step, now)

    def _join(self, kept: Place, joining: Place, step: Step) -> None:
        kept.buffers += joining.buffers
        kept.first, kept.last = min(kept.first, joining.first), max(kept.last, joining.last)
        kept.size_bytes = max(kept.size_bytes, joining.size_bytes)
        kept.pipes |= joining.pipes
        kept.rank = joining.rank if kept.rank == 1 else kept.rank
        self.places |= dict.fromkeys(joining.buffers, kept)
        self.in_place.add(step)

    def _reuse(self, step: Step, now: int) -> None:
        assert step.write is not None
        result = self.places[step.write]
        carried = [x for x in step.reads if self._before_a_carry[x, now]]
        dying = [x for x in step.reads if self._lives.last[x] == now]
        self.had_a_choice |= len(dying) > 1
        if self._random:
            self._random.shuffle(dying)
        for buffer in (*carried, *dying):
            place = self.places[buffer]
            is_alike = buffer.elements == step.write.elements and buffer.memory == "UB"
            # A doubled load and a doubled store would wait for one another in one place.
            stalls = len(place.pipes | result.pipes) > 1
            if is_alike and place.size_bytes >= result.size_bytes > 0 and not stalls:
                self._join(place, result, step)
                return

    def _carry(self, step: Step, now: int) -> None:
        assert step.write is not None
        (read,), lives = step.reads, self._lives
        source, target = self.places[read], self.places[step.write]
        if source is target:
            self.in_place.add(step)
        elif lives.last[read] == now and not any(
            self.places[x] is target
            for other in lives.steps[source.first + 1 : now]
            for x in other.reads
        ):
            self._join(target, source, step)


def _placed(places: Sequence[Place]) -> int:
    """Each slot goes to the lowest address that is free for its whole life. Gives the top."""
    taken: list[tuple[int, int, Place]] = []
    for place in places:
        place.addresses = []
        for _ in range(1 + bool(place.pipes)):
            address = 0
            for start, end, _ in sorted(
                (x for x in taken if x[2].first <= place.last and place.first <= x[2].last),
                key=lambda x: x[0],
            ):
                if start >= address + place.size_bytes:
                    break
                address = max(address, end)
            place.addresses.append(address)
            taken.append((address, address + place.size_bytes, place))
    return max(end for _, end, _ in taken)


def _usage(places: list[Place], steps: Sequence[Step], capacity_bytes: int) -> Usage:
    sizes = [x.size_bytes * (1 + bool(x.pipes)) for x in places]
    changes: list[tuple[float, int, int]] = [
        (x.first, 0, n) for x, n in zip(places, sizes, strict=True)
    ]
    changes += [(x.last, 1, -n) for x, n in zip(places, sizes, strict=True)]
    peak = alive = at = 0
    for now, _, change in sorted(changes):
        alive += change
        peak, at = (alive, int(now)) if alive > peak else (peak, at)
    if (required := sum(sizes)) <= capacity_bytes:  # Then nothing is reused.
        top = 0
        for place in places:
            place.addresses = [top + n * place.size_bytes for n in range(1 + bool(place.pipes))]
            top = place.addresses[-1] + place.size_bytes
    else:
        required = _placed(sorted(places, key=lambda x: (x.rank, x.first)))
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
