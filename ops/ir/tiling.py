"""Cutting an iteration space into classes of equal tiles, and laying buffers out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from ascendsim.ops.ir.program import Body, Buffer, Flag, Loop, Operand, TileClass
from ascendsim.ops.ir.tensors import Shape


class Stretch(NamedTuple):
    """Equal pieces of one axis."""

    start: int
    count: int  # type: ignore[assignment]
    extent: int


def stretches(length: int, step: int) -> list[Stretch]:
    """The whole pieces, then the remainder."""
    whole, rest = divmod(length, step)
    return [
        stretch
        for stretch in (Stretch(0, whole, step), Stretch(whole * step, 1, rest))
        if all(stretch[1:])
    ]


def tile_classes(space: Shape, tile: Shape, body: Callable[[Shape], Body]) -> tuple[TileClass, ...]:
    """Larger tiles come first, so that the small ones even out the last wave."""
    classes = []
    for box in product(*map(stretches, space, tile)):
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
        Loop(axis, stretch.start, step, stretch.count, body(stretch.extent), batchable)
        for stretch in stretches(length, step)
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


def bands(length: int, step: int, most: int, multiple: int = 1) -> list[Stretch]:
    """As `stretches`, with the whole pieces in up to `most` runs. Where they are long enough, each
    run but the first is a `multiple` of pieces."""
    found = []
    for start, count, extent in stretches(length, step):
        unit = multiple if count >= most * multiple else 1
        inner = (count * n // most for n in range(1, most))
        edges = sorted({0, count, *(count - round((count - x) / unit) * unit for x in inner)})
        found += [Stretch(start + a * step, b - a, extent) for a, b in pairwise(edges)]
    return found
