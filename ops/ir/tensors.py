"""Tensors without their data: specs, and strided views of a storage."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt, unknown

Shape = tuple[int, ...]
Scalar = int | float

BYTE_BITS = 8
MAX_RANK = 8
MAX_EXTENT = 1 << 48


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def pad_rank(shape: Shape, rank: int, fill: int = 1) -> Shape:
    return (fill,) * (rank - len(shape)) + shape


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """The common shape by NumPy's rule, or None if there is none."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    common = []
    for extents in zip(*(pad_rank(shape, rank) for shape in shapes), strict=True):
        stretched_to = set(extents) - {1}
        if len(stretched_to) > 1:
            return None
        common.append(stretched_to.pop() if stretched_to else 1)
    return tuple(common)


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def clip(tile: Shape, space: Shape) -> Shape:
    return tuple(map(min, tile, space))


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "()"


def integers(given: Any, what: str, example: str) -> Shape:
    """One whole number or several, as a tuple."""
    if type(given) is tuple and all(type(n) is int and 0 <= n <= MAX_EXTENT for n in given):
        return given[: 8 * MAX_RANK + 1]  # The common case, and kernels' loops come here often.
    try:
        items = given if isinstance(given, Iterable) else (given,)
        if len(items) > 8 * MAX_RANK:  # type: ignore[arg-type]
            raise InputError(f"{what} has too many entries; the limit is {MAX_RANK}.")
        if isinstance(given, bytes) or any(isinstance(item, bool) for item in items):
            raise TypeError
        numbers = tuple(operator.index(item) for item in items)
    except TypeError:
        raise InputError(
            f"{what} must be whole numbers, such as {example}, not {excerpt(given)}."
        ) from None
    if any(abs(number) > MAX_EXTENT for number in numbers):
        raise InputError(f"{what} has an entry beyond the limit of 2^48. Use a smaller one.")
    return numbers


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor's shape, dtype and format, without values."""

    shape: Shape
    dtype: DType
    format: str = "ND"

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.dtype.bytes_of(prod(self.shape))

    @property
    def host_bytes(self) -> int:
        """What a storage takes for it: as in an array, an element of 4 bits has a byte."""
        return prod(self.shape) * self.dtype.size_bytes

    def __str__(self) -> str:
        suffix = "" if self.format == "ND" else f":{self.format}"
        return f"{shape_text(self.shape)}:{self.dtype}{suffix}"


@dataclass(frozen=True, slots=True)
class Strided(Spec):
    """An operand that is a window on its storage, with strides in elements."""

    strides: Shape = ()

    @property
    def host_bytes(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.size_bytes


def spec(shape: int | Sequence[int], dtype: object, format: str = "ND") -> Spec:
    """A tensor given by shape and dtype alone: it gets timing and verdicts, but no values."""
    extents = integers(shape, "a shape", "(64, 512)")
    if len(extents) > MAX_RANK:
        raise InputError(f"a shape has {len(extents)} axes; the limit is {MAX_RANK}. Merge some.")
    if any(extent < 0 for extent in extents):
        raise InputError(f"the shape {extents} has a negative extent. Give each axis its size.")
    layout = str(format).upper().rpartition("_")[2]
    if layout not in ("ND", "NZ"):
        raise unknown("format", format, ("ND", "NZ"))
    return Spec(extents, parse_dtype(dtype), layout)


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step if extent != 1 else 0)
        step *= extent
    return tuple(reversed(strides))


@dataclass(frozen=True, slots=True)
class View(Spec):
    """A window on a storage in global memory, in elements. An axis of extent 1 has stride 0."""

    storage: int = 0
    strides: Shape = ()
    offset: int = 0

    def _as(self, shape: Shape, strides: Shape, offset: int) -> View:
        strides = tuple(0 if n == 1 else step for n, step in zip(shape, strides, strict=True))
        return View(shape, self.dtype, self.format, self.storage, strides, offset)

    def padded(self, rank: int) -> View:
        if rank == len(self.shape):
            return self
        return self._as(pad_rank(self.shape, rank), pad_rank(self.strides, rank, 0), self.offset)

    def sliced(self, starts: Shape, shape: Shape) -> View:
        moved = sum(start * step for start, step in zip(starts, self.strides, strict=True))
        return self._as(shape, self.strides, self.offset + moved)

    def narrowed(self, axis: int, start: int, extent: int) -> View:
        starts = with_extent((0,) * len(self.shape), axis, start)
        return self.sliced(starts, with_extent(self.shape, axis, extent))

    def permuted(self, order: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in order)
        return self._as(shape, tuple(self.strides[axis] for axis in order), self.offset)

    def swapped(self, first: int, second: int) -> View:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        return self.permuted(order)

    def unsqueezed(self, axis: int) -> View:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return self._as(shape, (*self.strides[:axis], 0, *self.strides[axis:]), self.offset)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape, or None if strides cannot express that."""
        runs: list[tuple[int, int]] = []  # Extent and stride of each evenly spaced run.
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if runs and extent != 1 and runs[-1][1] == extent * stride:
                runs[-1] = runs[-1][0] * extent, stride
            elif extent != 1:
                runs.append((extent, stride))
        strides, left, stride = [], 1, 0
        for extent in reversed(shape):
            if left == 1 and extent != 1 and runs:
                left, stride = runs.pop()
            if extent == 0 or left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self._as(shape, tuple(reversed(strides)), self.offset)

    def reinterpreted(self, dtype: DType) -> View | None:
        """The same bytes as `dtype`, the last axis rescaled; None if strides cannot say that."""
        old, new = self.dtype.size_bytes, dtype.size_bytes
        if old == new:
            return replace(self, dtype=dtype)
        scaled = [n * old for n in (self.offset, self.shape[-1], *self.strides[:-1])]
        if self.strides[-1] > 1 or any(n % new for n in scaled):
            return None
        offset, columns, *outer = (n // new for n in scaled)
        return replace(self, dtype=dtype)._as((*self.shape[:-1], columns), (*outer, 1), offset)

    def may_overlap(self, other: View) -> bool:
        """False only if the two certainly share no byte."""
        if self.storage != other.storage:
            return False
        if isinstance(self, Indexed) or isinstance(other, Indexed):
            return True
        gap = other.offset * other.dtype.size_bytes - self.offset * self.dtype.size_bytes
        if (gap >= self.reach_bytes()) | (-gap >= other.reach_bytes()):
            return False
        # Windows side by side lie apart modulo their rows' pitch.
        pitches = {step * view.dtype.size_bytes for view in (self, other) for step in view.strides}
        return not any(
            self.reach_bytes(pitch) <= gap % pitch <= pitch - other.reach_bytes(pitch)
            for pitch in pitches - {0}
        )

    def axes(self) -> Iterator[tuple[int, int]]:
        """The extent and stride of each direction in which its addresses move."""
        return zip(self.shape, self.strides, strict=True)

    def reach_bytes(self, period: int = MAX_EXTENT**2) -> int:
        """How far the view reaches from its start, with addresses taken modulo `period`."""
        size = self.dtype.size_bytes
        return size + sum([(extent - 1) * (step * size % period) for extent, step in self.axes()])


class Lookup(NamedTuple):
    """The axes of a table that one index picks from. It counts through them in row-major order."""

    shape: Shape
    strides: Shape


class SortedRuns(NamedTuple):
    """Sorted runs along one axis. Each `ways` of them merge into one of at most `merged`."""

    length: int
    pitch: int  # From the start of one run to the start of the next.
    end: int  # Of the last run, which may be short.
    ways: int
    merged: int


@dataclass(frozen=True, slots=True)
class Indexed(View):
    """Elements of a table, in the shape of the iteration space that visits them.

    An element's address is the view's own plus one term for each lookup, taken from an index
    tile. With no lookups it is a plain window that is only ever updated in global memory.
    """

    lookups: tuple[Lookup, ...] = ()
    by_element: bool = False  # Each element has its own index, so no two are known neighbours.
    runs: SortedRuns | None = None  # If set, the index is a place in the runs' merged order.

    def padded(self, rank: int) -> View:
        shape, strides = pad_rank(self.shape, rank), pad_rank(self.strides, rank, 0)
        return replace(self, shape=shape, strides=strides)

    def axes(self) -> Iterator[tuple[int, int]]:
        for part in (Lookup(self.shape, self.strides), *self.lookups):
            yield from zip(part.shape, part.strides, strict=True)

    def distinct(self) -> Indexed:
        """Shrunk to what the table can hold: further lookups meet elements that L2 has seen."""
        room, shape = prod(prod(lookup.shape) for lookup in self.lookups), []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            shape.append(extent if stride else min(extent, room))
            room = room if stride else ceil_div(room, extent)
        return replace(self, shape=tuple(shape))


def indexed(
    table: View,
    axes: range,
    picks: Shape,
    lookups: int = 1,
    by_element: bool = False,
    runs: SortedRuns | None = None,
) -> Indexed:
    """`table` with `axes` replaced by the shape `picks`. Either one lookup picks from all of
    these axes, or each has its own."""
    start, stop = axes.start, axes.stop
    parts = [slice(start, stop)] if lookups == 1 else [slice(axis, axis + 1) for axis in axes]
    return Indexed(
        (*table.shape[:start], *picks, *table.shape[stop:]), table.dtype, table.format,
        table.storage, (*table.strides[:start], *(0,) * len(picks), *table.strides[stop:]),
        table.offset, tuple(Lookup(table.shape[part], table.strides[part]) for part in parts),
        by_element, runs,
    )  # fmt: skip
