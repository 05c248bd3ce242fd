"""A program's instructions on named buffers, before those have addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import CubeWork, ScalarWork
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.statements import Statement, Value


@dataclass(eq=False, slots=True)
class Buffer:
    """Of one block. Its padding is settled when memory is planned."""

    memory: str  # UB, L1, L0C or WORKSPACE.
    dtype: DType
    shape: Shape
    line: Line
    name: str
    is_scratch: bool = False  # One instruction uses it, and leaves nothing in it.
    least_bytes: int = 0  # Where an instruction wants more padding than whole rows have.

    @property
    def elements(self) -> int:
        return prod(self.shape)


class Mix(NamedTuple):
    """Vector instructions on each element of a block."""

    instructions: str
    dtype: DType
    shape: Shape


class Folding(NamedTuple):
    """A reduction of a block along one axis."""

    function: str
    dtype: DType
    shape: Shape
    axis: int


Work = Mix | Folding | CubeWork | ScalarWork


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    name: str
    pipe: str
    reads: tuple[Buffer, ...]
    write: Buffer | None
    line: Line
    work: tuple[Work, ...] = ()
    scratch: tuple[Buffer, ...] = ()
    scratch_share: float = 0  # If its scratch is a part of its operand, padding included.
    access: Statement | None = None  # If it goes to global memory.
    may_reuse: bool = False  # Its result may take the place of an operand that it reads last.
    aliases: bool = False  # A branch hands its operand on where it lies.
    alike: tuple[Buffer, ...] = ()  # Operands of another shape whose rows lie as its result's do.
    updates: bool = False  # `write` has been written before, and keeps part of that.
    is_flat: bool = True  # It takes a dense block as one long row, so its rows need no padding.
    spreads: bool = False  # Its block is strided in GM, and takes 32 bytes an element in UB.
    turns_scalar: str = ""  # Why it runs an element at a time, and the mend.
    on_cube: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return *self.reads, *filter(None, [self.write]), *self.scratch


@dataclass(frozen=True, eq=False, slots=True)
class Nest:
    """A loop or a branch, with the steps of each of its scopes."""

    statement: Statement
    scopes: tuple[Steps, ...]


Steps = Sequence[Step | Nest]
CARRY = "carry"  # A copy into what a loop or a branch hands on. Planning spares most of them.


def walk(steps: Steps) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Nest):
            for scope in step.scopes:
                yield from walk(scope)
        else:
            yield step


class Held(NamedTuple):
    """Where a value lies. `shape` is its own, whatever the buffer was made for."""

    buffer: Buffer | None  # None for a scalar in a register.
    dtype: DType
    shape: Shape = ()
    origin: Value | None = None  # Which scalar it is, so that blocks filled with it are shared.

    @staticmethod
    def of(buffer: Buffer) -> Held:
        return Held(buffer, buffer.dtype, buffer.shape)

    @staticmethod
    def scalar(value: Value) -> Held:
        return Held(None, value.dtype, origin=value)


def without_unused(steps: Steps) -> Steps:
    """Instructions are written for every place where a block might be wanted. These are."""
    writers: dict[Buffer, list[Step]] = {}
    pending = []
    for step in walk(steps):
        if step.write is None:
            pending.append(step)
        else:
            writers.setdefault(step.write, []).append(step)
    live = set(pending)
    while pending:
        for buffer in pending.pop().reads:
            found = writers.pop(buffer, [])
            live.update(found)
            pending += found

    def kept(own: Steps) -> Steps:
        return [
            Nest(x.statement, tuple(map(kept, x.scopes))) if isinstance(x, Nest) else x
            for x in own
            if isinstance(x, Nest) or x in live
        ]

    return kept(steps)
