"""Tensors without their data: specs, and strided views of a storage."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt, unknown

Shape = tuple[int, ...]
Scalar = int | float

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


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "()"


def integers(given: Any, what: str, example: str) -> Shape:
    """One whole number or several, as a tuple."""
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
        return prod(self.shape) * self.dtype.size_bytes

    def __str__(self) -> str:
        suffix = "" if self.format == "ND" else f":{self.format}"
        return f"{shape_text(self.shape)}:{self.dtype}{suffix}"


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
