"""Global memory as a kernel's pointers see it: loads, stores and atomics, with their bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.functions import FUNCTIONS, elementwise_values
from ascendsim.ops.stacks.triton.code.statements import Access
from ascendsim.simulator.values.grid.blocks import full, ranked
from ascendsim.simulator.values.grid.lanes import Lanes, Runner

# Storages lie far apart and above this machine's own addresses, so a stray one meets no other.
_STORAGE_BITS = 48
_MOST_WINDOW_SHAPES = 24  # Past so many among the lanes, element addresses are quicker.


class WrongAccessError(InputError):
    """`code` is that of its finding."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Storage:
    name: str
    size_bytes: int
    data: Array | None = None  # Its bytes, if it has values.
    dtype: DType = DType.UINT8  # Of the tensor that it was passed as.
    # For bytes that are made only when needed: it is told where windows start, and their length.
    fill: Callable[[Array, int], None] | None = None


def address_of(storage: int, offset_bytes: int = 0) -> int:
    return ((2 * storage + 3) << (_STORAGE_BITS - 1)) + offset_bytes


def storages_at(addresses: Array) -> Array:
    """-1 for an address of this machine, which the kernel has read from a table."""
    return np.asarray((addresses >> _STORAGE_BITS) - 1)


class Boxes(NamedTuple):
    """An access for each lane that moves anything. Rows are lanes, and columns axes."""

    lanes: Array
    starts: Array  # The address of the box's first element.
    strides: Array
    lows: Array
    extents: Array

    def reach(self, size_bytes: int) -> tuple[Array, Array]:
        """The first address of each, and the one after its last."""
        spans = self.strides * (self.extents - 1)
        return (
            self.starts + np.minimum(spans, 0).sum(1),
            self.starts + np.maximum(spans, 0).sum(1) + size_bytes,
        )


def boxes_of(access: Access, geometry: Sequence[Array]) -> Boxes:
    """`geometry` are the values of `access.geometry`. If all lanes agree, there is one row."""
    rank, table = len(access.shape), np.empty((len(geometry), max(map(len, geometry))), np.int64)
    for row, values in zip(table, geometry, strict=True):
        row[:] = values
    strides, lows, highs = (table[2 + n * rank : 2 + (n + 1) * rank].T for n in range(3))
    lows = np.maximum(lows, 0)
    extents = np.minimum(highs, access.shape).astype(np.int64) - lows
    found = Boxes(np.arange(len(lows)), table[0] + (lows * strides).sum(1), strides, lows, extents)
    moves = (extents > 0).all(1) & (table[1] != 0)
    return found if moves.all() else Boxes(*(x[moves] for x in found))


def out_of_bounds(
    storage: Storage, offset_bytes: int, access: Access, verb: str, program: Shape
) -> WrongAccessError:
    size = access.dtype.size_bytes
    mend = "Mask the access, or check the grid and the strides."
    if offset_bytes < 0 and storage.size_bytes // size > 1 << 31:
        mend = "An int32 offset has wrapped round. Work it out in int64, with .to(tl.int64)."
    return WrongAccessError(
        "out_of_bounds",
        f"Program {program} {verb} element {offset_bytes // size:,} of {storage.name}, which has "
        f"{storage.size_bytes // size:,}. {mend}",
    )


class _Part(NamedTuple):
    """Elements of one storage: `memory[at]` lie at `block[where]`, for the programs `owners`."""

    storage: int
    at: Array  # Offsets in bytes.
    where: tuple[Any, ...]
    owners: Array
    extents: Shape = ()
    strides: Shape = ()


class Memory:
    def __init__(
        self,
        storages: Sequence[Storage],
        grid: Shape,
        at_host_address: Callable[[int], Array | None],
    ) -> None:
        """`at_host_address` gives the bytes of the tensor that holds an address of this machine."""
        self.storages, self._grid, self._at_host_address = list(storages), grid, at_host_address
        self._writers: dict[tuple[int, int], Array] = {}  # By storage and element size.

    def program(self, number: Any) -> Shape:
        ids = tuple(map(int, np.unravel_index(int(number), self._grid)))
        return ids[: max([1, *(axis + 1 for axis, n in enumerate(self._grid) if n > 1)])]

    def _rebased(self, addresses: Array) -> Array:
        """With this machine's addresses, as `data_ptr` gives them, turned into ours."""
        addresses = addresses.copy()
        while (foreign := (addresses >> _STORAGE_BITS) == 0).any():
            first = int(addresses[foreign][0])
            if (data := self._at_host_address(first)) is None:
                break
            start = data.ctypes.data
            known = [x.data is not None and x.data.ctypes.data == start for x in self.storages]
            if not any(known):
                self.storages.append(Storage("a tensor given by its address", len(data), data))
            number = [*known, True].index(True)
            addresses[(addresses >= start) & (addresses < start + len(data))] += (
                address_of(number) - start
            )
        return addresses

    def _located(self, addresses: Array, owners: Array, verb: str) -> tuple[Array, Array]:
        """The storage of each, and the offset in it."""
        if addresses.min() >> _STORAGE_BITS <= 0:
            addresses = self._rebased(addresses)
        numbers = storages_at(addresses)
        if (stray := (numbers < 0) | (numbers >= len(self.storages))).any():
            raise WrongAccessError(
                "out_of_bounds",
                f"Program {self.program(owners[stray][0])} {verb} an address that lies in no "
                "tensor. Mask the access, or check the pointer.",
            )
        return numbers, addresses - (numbers << _STORAGE_BITS) - address_of(0)

    def _check(self, part: _Part, access: Access, verb: str) -> _Part:
        storage, size = self.storages[part.storage], access.dtype.size_bytes
        last = sum(step * (n - 1) for step, n in zip(part.strides, part.extents, strict=True))
        low, high = part.at.argmin(), part.at.argmax()
        for row, offset in ((low, part.at[low]), (high, part.at[high] + last)):
            if not 0 <= offset <= storage.size_bytes - size:
                raise out_of_bounds(storage, offset, access, verb, self.program(part.owners[row]))
        if storage.fill:
            storage.fill(part.at, last + size)
        return part

    def _parts(self, access: Access, lanes: Lanes, verb: str, count: int) -> Iterator[_Part]:
        """For `count` lanes. A box that many lanes share the shape of is one strided window."""
        geometry = [lanes.known(x) for x in access.geometry]
        geometry[0] = full(geometry[0], (), count)
        boxes = boxes_of(access, geometry)
        if not len(boxes.lanes):
            return
        owners = full(lanes.known(Runner.PROGRAM), (), lanes.count)[boxes.lanes]
        if not (access.scattered or access.mask or access.combine) and (boxes.strides >= 0).all():
            numbers, offsets = self._located(boxes.starts, owners, verb)
            table = np.column_stack([numbers, *boxes[2:]])
            if (table == table[0]).all():
                kinds, which = table[:1], np.zeros(len(table), int)
            else:
                kinds, which = np.unique(table, axis=0, return_inverse=True)
            if len(kinds) <= _MOST_WINDOW_SHAPES:
                for n, kind in enumerate(kinds):
                    own = which.ravel() == n
                    strides, lows, extents = kind[1:].reshape(3, len(access.shape)).tolist()
                    window = (slice(low, low + x) for low, x in zip(lows, extents, strict=True))
                    rows = slice(None) if own.sum() == count else boxes.lanes[own]
                    part = _Part(
                        int(kind[0]), offsets[own], (rows, *window), owners[own], tuple(extents),
                        tuple(strides),
                    )  # fmt: skip
                    yield self._check(part, access, verb)
                return
        yield from self._elements(access, lanes, verb, boxes, count)

    def _elements(
        self, access: Access, lanes: Lanes, verb: str, boxes: Boxes, count: int
    ) -> Iterator[_Part]:
        shape, rank = access.shape, len(access.shape)
        addresses, inside = ranked(boxes.starts, rank), np.ones(1, bool)
        for axis, steps in enumerate(np.indices(shape, sparse=True)):
            steps = steps - ranked(boxes.lows[:, axis], rank)
            addresses = addresses + steps * ranked(boxes.strides[:, axis], rank)
            inside = inside & (steps >= 0) & (steps < ranked(boxes.extents[:, axis], rank))
        if access.scattered:
            addresses = addresses + full(lanes.known(access.scattered), shape, count)[boxes.lanes]
        if access.mask:
            inside = inside & full(lanes.known(access.mask), shape, count)[boxes.lanes]
        rows, *within = found = np.nonzero(np.broadcast_to(inside, addresses.shape))
        if not len(rows):
            return
        where = boxes.lanes[rows], *within
        owners = full(lanes.known(Runner.PROGRAM), (), lanes.count)[where[0]]
        numbers, offsets = self._located(addresses[found], owners, verb)
        is_one = numbers.min() == numbers.max()
        for number in numbers[:1].tolist() if is_one else np.unique(numbers).tolist():
            own = slice(None) if is_one else numbers == number
            part = _Part(number, offsets[own], tuple(x[own] for x in where), owners[own])
            yield self._check(part, access, verb)

    def _windows(self, part: _Part, dtype: Any, data: Array | None = None, scale: int = 1) -> Array:
        """Row n is the window that starts at byte n. With `scale`, `data` has one element for
        each `scale` bytes of the storage, and row n starts at its element n."""
        data = self.storages[part.storage].data if data is None else data
        assert data is not None, "a storage with no values is not accessed"
        unit, rows = data.itemsize, int(part.at.max()) // scale + 1
        strides = (unit, *(step // scale * unit for step in part.strides))
        return np.ndarray((rows, *part.extents), dtype, data, 0, strides)

    def load(self, access: Access, lanes: Lanes) -> Array:
        count = max(len(lanes.known(x)) for x in access.operands)
        dtype, result = access.dtype.numpy, None
        for part in self._parts(access, lanes, "reads", count):
            found = self._windows(part, dtype)[part.at]
            if found.shape == (count, *access.shape):
                return np.asarray(found)
            result = self._filled(access, lanes, count) if result is None else result
            result[part.where] = found
        return self._filled(access, lanes, count) if result is None else result

    @staticmethod
    def _filled(access: Access, lanes: Lanes, count: int) -> Array:
        other = lanes.known(access.data) if access.data else np.zeros(1, access.dtype.numpy)
        return full(other, access.shape, count).copy()

    def _writable(self, part: _Part) -> _Part:
        storage = self.storages[part.storage]
        if storage.data is not None and not storage.data.flags.writeable:
            raise InputError(
                f"the kernel writes {storage.name}, but that array is read-only. Pass a copy."
            )
        return part

    def store(self, access: Access, lanes: Lanes, looks_for_races: bool) -> None:
        assert access.data is not None
        bits = f"u{access.dtype.size_bytes}"
        data = full(lanes.known(access.data), access.shape, lanes.count)
        for part in map(self._writable, self._parts(access, lanes, "writes", lanes.count)):
            memory, values = self._windows(part, bits), data[part.where].view(bits)
            if looks_for_races:
                self._store_alone(part, memory, values, access.dtype.size_bytes)
            else:
                memory[part.at] = values

    def writers(self, storage: int, size_bytes: int) -> Array:
        """For each element, 1 more than the number of the program that stored it, or 0."""
        if (storage, size_bytes) not in self._writers:
            dtype = np.min_scalar_type(np.prod(self._grid))
            elements = self.storages[storage].size_bytes // size_bytes + 1
            self._writers[storage, size_bytes] = np.zeros(elements, dtype)
        return self._writers[storage, size_bytes]

    def _store_alone(self, part: _Part, memory: Array, values: Array, size_bytes: int) -> None:
        """Two programs may store to one element only if they store the same."""
        table, at = self.writers(part.storage, size_bytes), part.at // size_bytes
        writers = self._windows(part, table.dtype, table, size_bytes)
        own = ranked((part.owners + 1).astype(table.dtype), len(part.extents))

        def check(others: Array) -> None:
            """`others` have stored what the memory now holds."""
            if (shared := (others != own) & (others != 0)).any() and (
                clash := shared & (memory[part.at] != values)
            ).any():
                row, *within = (int(x[0]) for x in np.nonzero(clash))
                offset = part.at[row] + np.dot(within, part.strides).astype(int)
                first, second = sorted([others[(row, *within)] - 1, part.owners[row]])
                name = self.storages[part.storage].name
                raise race(self.program(first), self.program(second), name, offset // size_bytes)

        check(writers[at])
        memory[part.at], writers[at] = values, own
        if len(at) > 1:
            check(writers[at])

    def atomic(self, access: Access, lanes: Lanes, gives_old: bool) -> Array | None:
        """Programs take their turns in the order of the grid."""
        assert access.data is not None
        dtype, shape = access.dtype, access.shape
        data = full(lanes.known(access.data), shape, lanes.count)
        old = np.zeros(data.shape, dtype.numpy) if gives_old else None
        for part in map(self._writable, self._parts(access, lanes, "updates", lanes.count)):
            memory, values = self._windows(part, dtype.numpy), data[part.where]
            if old is None and access.combine in FUNCTIONS:
                combine: Any = FUNCTIONS[access.combine].compute
                elements = memory[int(part.at[0]) % dtype.size_bytes :: dtype.size_bytes]
                combine.at(elements, part.at // dtype.size_bytes, values)
                continue
            for turn in _turns(part.at):
                where, before = tuple(x[turn] for x in part.where), memory[part.at[turn]]
                after = values[turn]
                if access.expected:
                    expected = full(lanes.known(access.expected), shape, lanes.count)[where]
                    after = np.where(before == expected, after, before)
                elif access.combine in FUNCTIONS:
                    after = elementwise_values(access.combine, [before, after], dtype, None)
                memory[part.at[turn]] = after
                if old is not None:
                    old[where] = before
        return old


def _turns(offsets: Array) -> list[Array]:
    """The first of each address, then the second of each, and so on."""
    order = np.argsort(offsets, kind="stable")
    ordered = offsets[order]
    ranks = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


def race(first: Shape, second: Shape, name: str, element: int) -> WrongAccessError:
    return WrongAccessError(
        "race",
        f"Programs {first} and {second} store different values to element {element:,} of {name}, "
        "so the chip's result depends on their order. Give each program its own elements, or use "
        "an atomic.",
    )
