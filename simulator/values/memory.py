"""Global memory with values in it, as both executors see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import (
    Array,
    Constant,
    Coordinate,
    Instruction,
    Operand,
    Picks,
    Program,
    Region,
)
from ascendsim.ops.ir.tensors import Shape, View

POISON = 0xFF  # NaN in every float format.
# The first tile's position, and on each axis the number of tiles and the step between them.
TileGrid = tuple[Sequence[int], Sequence[int], Sequence[int]]


def as_storage(values: Array) -> Array:
    """The array's bytes in row-major order. It is copied only if it is not laid out so."""
    dense = np.ascontiguousarray(
        values, values.dtype.newbyteorder("=") if not values.dtype.isnative else None
    )
    return dense.reshape(-1).view(np.uint8)


def allocated(size_bytes: int, fill: int) -> Array:
    try:
        return np.full(size_bytes, fill, np.uint8) if fill else np.zeros(size_bytes, np.uint8)
    except MemoryError:
        raise InputError(
            f"the values need {size_bytes:,} B more memory than this machine gives. "
            "Pass specs to get the timing alone."
        ) from None


def window(storage: Array, view: View) -> Array:
    size = view.dtype.size_bytes
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, view.dtype.numpy, storage, view.offset * size, strides)


def batched_shape(shape: Shape, counts: Sequence[int] | None = None) -> list[int]:
    """(tiles, extent) for each axis in turn: the layout that `Compute` sees."""
    return [n for pair in zip(counts or [1] * len(shape), shape, strict=True) for n in pair]


def window_of(operand: Operand, position: Sequence[int]) -> tuple[slice, ...]:
    """Where an operand lies in its frame, in the layout that `Compute` sees."""
    assert operand.frame is not None
    cuts: list[slice] = []
    for at, whole, extent in zip(position, operand.frame, operand.shape, strict=True):
        start = at % whole * (extent < whole)
        cuts += slice(None), slice(start, start + extent)
    return tuple(cuts)


def constant(given: Constant) -> Array:
    # A narrower integer tensor may have been widened, or a whole float compared with one.
    value = np.array(given.value, np.float64 if given.dtype.kind == "f" else None)
    return value.astype(given.dtype.numpy).astype(given.held_as.numpy)


def coordinates(
    given: Coordinate, position: Sequence[int], counts: Sequence[int], steps: Sequence[int]
) -> Array:
    axis, shape = given.axis, [1] * (2 * len(position))
    shape[2 * axis : 2 * axis + 2] = counts[axis], given.extent
    firsts = position[axis] + steps[axis] * np.arange(counts[axis])
    return np.add.outer(firsts, np.arange(given.extent)).reshape(shape)


def evaluate(instruction: Instruction, inputs: list[Array]) -> Array:
    write = instruction.write
    dtype = write.view.dtype if isinstance(write, Region) else write.dtype
    result = inputs[0] if instruction.compute is None else instruction.compute(*inputs)
    return np.asarray(result).astype(dtype.numpy, copy=False)


@dataclass(slots=True)
class Cursor:
    """Values are computed long after their lines have run, so the executors say where they are."""

    source: str = ""


class GlobalMemory:
    def __init__(
        self, program: Program, given: Mapping[int, Array], fill: int, cursor: Cursor | None = None
    ) -> None:
        """`given` are the storages that exist, by number. The others are allocated on first
        use, and begin with `fill` in every byte."""
        self.program, self.storages, self.fill = program, dict(given), fill
        self.cursor = cursor or Cursor()

    def storage(self, number: int) -> Array:
        if number not in self.storages:
            self.storages[number] = allocated(self.program.storage_bytes[number], self.fill)
        return self.storages[number]

    def tiles(
        self, region: Region, position: Sequence[int], counts: Sequence[int], steps: Sequence[int]
    ) -> Array:
        """A batch of tiles, `counts` of them `steps` apart on each axis. NumPy checks bounds."""
        view, size = region.view, region.view.dtype.size_bytes
        offset, shape, strides = view.offset, list[int](), list[int]()
        for axis, stride in enumerate(view.strides):
            per = region.per[axis] if region.per else 1
            offset += position[axis] // per * stride
            shape += counts[axis] if view.shape[axis] != 1 else 1, region.shape[axis]
            strides += steps[axis] // per * stride * size, stride * size
        return np.ndarray(
            shape, view.dtype.numpy, self.storage(view.storage), offset * size, strides
        )

    def _picked(
        self, picks: Picks, shape: Shape, batch: TileGrid
    ) -> tuple[Array, tuple[Array, ...], Any]:
        at = [coordinates(Coordinate(axis, extent), *batch) for axis, extent in enumerate(shape)]
        tensor = window(self.storage(picks.tensor.storage), picks.tensor)
        index, exists = picks.index(at)
        return (
            tensor,
            tuple(np.broadcast_to(x, np.shape(x) or (1, 1) * len(shape)) for x in index),
            exists,
        )

    def load_picks(self, picks: Picks, shape: Shape, batch: TileGrid) -> Array:
        tensor, index, exists = self._picked(picks, shape, batch)
        if np.all(exists):
            return np.asarray(tensor[index])
        inside = tuple(x.clip(0, n - 1) for x, n in zip(index, tensor.shape, strict=True))
        return np.where(exists, tensor[inside], np.zeros((), tensor.dtype))

    def store_picks(
        self, picks: Picks, batch: TileGrid, data: Array, combine: np.ufunc | None
    ) -> None:
        tensor, index, exists = self._picked(picks, data.shape[1::2], batch)
        data, exists, *places = np.broadcast_arrays(data, exists, *index)
        if combine is None:
            tensor[tuple(x[exists] for x in places)] = data[exists]
        else:
            combine.at(tensor, tuple(x[exists] for x in places), data[exists])
