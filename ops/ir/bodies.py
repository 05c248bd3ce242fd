"""The code that is compiled, as opposed to the code that runs.

A loop's body is compiled for each unroll factor and each path through its branches, however many
iterations there are. This is the tree of the paths that a trace took. Its stretches name each other
by their places in a list, in which each comes after the one that leads to it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile, Tile


class Tiled(NamedTuple):
    call: Call  # On its nominal shapes.
    tile: Tile | None
    loads: int  # Its operands that no vector op before it, in this body, has read or made.
    fed_on: Tile | None  # The tile of such an op, for its first operand.


@dataclass(eq=False, slots=True)
class Stretch:
    """Straight code, and what ends it: a branch, a loop, or the end of the body."""

    calls: list[Tiled] = field(default_factory=list)
    in_loop: bool = False
    is_whole: bool = False  # An earlier iteration has listed its calls.
    conditions: set[int] = field(default_factory=set)  # Several, if unrolled copies differ in it.
    tests_an_end: bool = False  # It asks whether this is a loop's first iteration, or its last.
    sides: dict[bool, int] = field(default_factory=dict)
    loop: LoopBodies | None = None


@dataclass(eq=False, slots=True)
class LoopBodies:
    factors: Sequence[int]
    in_chunks: bool  # Each factor has a body of its own, on larger views, and not copies of one.
    after: int
    starts: dict[int, int] = field(default_factory=dict)  # By factor, or the only one under 1.


class Bodies:
    """Follows a trace. Iterations that take the same branches pass the same stretches."""

    def __init__(self) -> None:
        self._now = Stretch()
        self.stretches = [self._now]
        self.ends: set[int] = set()  # The conditions that test for an end of a loop.
        self._decided: set[int] = set()  # In the innermost iteration under way.
        self._held: dict[Hashable, Tile | None] = {}  # By vector ops, since the edge of a loop.

    def add(
        self, call: Call, tile: Tile | None, operands: Sequence[Hashable], result: Hashable
    ) -> None:
        held = self._held
        if not self._now.is_whole:
            loads = sum(x not in held for x in set(operands))
            fed_on = held.get(operands[0]) if operands else None
            self._now.calls.append(Tiled(call, tile, loads, fed_on))
        if not isinstance(tile, CubeTile):
            held.update(dict.fromkeys((*operands, result), tile))

    def branch(self, condition: int, side: bool) -> None:
        if condition in self._decided:  # It keeps its answer, and so makes no further path.
            return
        now = self._now
        self._decided.add(condition)
        now.conditions.add(condition)
        now.tests_an_end = condition in self.ends
        if side not in now.sides:
            now.sides[side] = self._new(now.in_loop)
        self._go(now.sides[side])

    @contextmanager
    def loop(self, factors: Sequence[int], in_chunks: bool) -> Iterator[LoopBodies]:
        before, decided = self._now, self._decided
        before.loop = before.loop or LoopBodies(factors, in_chunks, self._new(before.in_loop))
        try:
            yield before.loop
        finally:
            self._go(before.loop.after)
            self._decided, self._held = decided, {}

    def iteration(self, loop: LoopBodies, factor: int) -> None:
        if (key := factor if loop.in_chunks else 1) not in loop.starts:
            loop.starts[key] = self._new(in_loop=True)
        self._go(loop.starts[key])
        self._decided, self._held = set(), {}

    def _new(self, in_loop: bool) -> int:
        self.stretches.append(Stretch(in_loop=in_loop))
        return len(self.stretches) - 1

    def _go(self, place: int) -> None:
        self._now.is_whole, self._now = True, self.stretches[place]
