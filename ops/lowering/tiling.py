"""Cutting an iteration space into classes of equal tiles, and laying buffers out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from ascendsim.ops.program import Body, Buffer, Flag, Loop, Operand, TileClass
from ascendsim.ops.tensors import Shape


class Run(NamedTuple):
    """Equal pieces of one axis."""

    start: int
    count: int  # type: ignore[assignment]
    extent: int


def runs(length: int, step: int) -> list[Run]:
    """The whole pieces, then the remainder."""
    whole, rest = divmod(length, step)
    return [run for run in (Run(0, whole, step), Run(whole * step, 1, rest)) if all(run[1:])]


def clip(tile: Shape, space: Shape) -> Shape:
    return tuple(map(min, tile, space))


def tile_classes(space: Shape, tile: Shape, body: Callable[[Shape], Body]) -> tuple[TileClass, ...]:
    """Larger tiles come first, so that the small ones even out the last wave."""
    classes = []
    for box in product(*map(runs, space, tile)):
        origin, counts, shape = zip(*box, strict=True)
        classes.append(TileClass(origin, counts, shape, body(shape)))
    return tuple(sorted(classes, key=lambda tile_class: -prod(tile_class.shape)))


def sweep(
    axis: int, length: int, step: int, body: Callable[[int], Body], batchable: bool = False
) -> Body:
    """Loops over `length` of an axis; `body` is given each piece's extent."""
    if length <= step:
        return body(length)
    return tuple(
        Loop(axis, run.start, step, run.count, body(run.extent), batchable)
        for run in runs(length, step)
    )


def flags(reads: Iterable[object], write: object, shared: Sequence[bool]) -> tuple[Flag, ...]:
    """What an instruction must wait for. `shared` marks the buffers that two pipes use."""
    waits = [Flag(x.buffer, "filled") for x in reads if isinstance(x, Operand) and shared[x.buffer]]
    if isinstance(write, Operand) and shared[write.buffer]:
        waits.append(Flag(write.buffer, "free"))
    return tuple(waits)


class Arena:
    """Hands out addresses, from the bottom of each memory up."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._top: dict[tuple[str, int], int] = {}

    def allocate(self, name: str, memory: str, size_bytes: int, slots: int, helper: int = 0) -> int:
        base = self._top.get((memory, helper), 0)
        self._top[memory, helper] = base + slots * size_bytes
        addresses = tuple(base + slot * size_bytes for slot in range(slots))
        self.buffers.append(Buffer(name, memory, size_bytes, addresses, helper))
        return len(self.buffers) - 1
