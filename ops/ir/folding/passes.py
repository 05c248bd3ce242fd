"""The record of folded loops, and from it the order and the storages of every instance."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.dataflow import MAX_INSTANCES, Dataflow, Places
from ascendsim.ops.ir.folding.varying import UnfoldableError
from ascendsim.ops.ir.outlines import Instance
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recorder import Instances, Recorder


@dataclass(eq=False)
class Pass:
    """One run of a loop's body, and the iterations that it stands for. The root is the kernel."""

    loop: FoldedLoop | None
    iterations: Array
    first_storage: int
    handed: Mapping[int, int]  # For each loop-carried storage, its slot in the loop state.
    handed_on: Mapping[int, int] = field(default_factory=dict)
    # In program order. An instance's offsets are ints, or arrays over the iterations.
    items: list[Instance | FoldedLoop] = field(default_factory=list)
    inner: list[FoldedLoop] = field(default_factory=list)
    constants: dict[int, Array] = field(default_factory=dict)  # By storage, a row an iteration.
    _storages: dict[int, Array] = field(default_factory=dict)

    def keep(self, kept: Array) -> None:
        """Forgets the iterations that `kept` does not mark."""
        if kept.all():
            return
        self.iterations = self.iterations[kept]
        self.constants = {storage: rows[kept] for storage, rows in self.constants.items()}
        for item in self.items:
            if isinstance(item, FoldedLoop):
                item.keep(kept)
            else:
                offsets: list[Any] = item.offsets_bytes
                offsets[:] = [x[kept] if isinstance(x, np.ndarray) else x for x in offsets]

    def lengths(self) -> Array:
        """How many instances each iteration runs."""
        own = np.full(len(self.iterations), len(self.items) - len(self.inner))
        return sum((loop.lengths for loop in self.inner), own)

    def placed(self, starts: Array) -> Iterator[tuple[Pass, Instance, Array]]:
        """Every instance, with its places in the program's order."""
        for item in self.items:
            if isinstance(item, FoldedLoop):
                yield from item.placed(starts)
                starts = starts + item.lengths
            else:
                yield self, item, starts
                starts = starts + 1

    def storages(self, number: int, copies: Copies) -> Array:
        """For each iteration, its own storage in place of the traced allocation `number`."""
        if number not in self._storages:
            self._storages[number] = self._find(number, copies)
        return self._storages[number]

    def _find(self, number: int, copies: Copies) -> Array:
        loop = self.loop
        if loop is not None and number < loop.first_storage:
            return np.asarray(loop.outer.storages(number, copies)[loop.owners[self.iterations]])
        if loop is not None and number < self.first_storage:
            return np.asarray(
                loop.handed_on(copies)[self.iterations - 1, _slot(self.handed, number)]
            )
        at = bisect_right(self.inner, number, key=lambda loop: loop.first_storage)
        if at and number < (inner := self.inner[at - 1]).end_storage:
            lasts = np.searchsorted(inner.owners, np.arange(len(self.iterations)), "right") - 1
            return np.asarray(inner.handed_on(copies)[lasts, _slot(inner.left, number)])
        if loop is None:
            return np.array([number], np.int32)
        return copies.of(number, len(self.iterations), self.constants.get(number))


def _slot(slots: Mapping[int, int], storage: int) -> int:
    if storage not in slots:
        raise UnfoldableError("a tensor leaves its iteration through a global or an object")
    return slots[storage]


@dataclass(eq=False)
class FoldedLoop:
    """A loop, in all the iterations that the pass around it stands for."""

    outer: Pass
    owners: Array  # For each iteration, the iteration of the outer pass that holds it.
    first_storage: int
    end_storage: int = 0
    passes: list[Pass] = field(default_factory=list)
    left: Mapping[int, int] = field(default_factory=dict)  # The slots after the last iteration.
    _handed_on: Array | None = None

    def keep(self, kept_owners: Array) -> None:
        kept = kept_owners[self.owners]
        self.owners = (np.cumsum(kept_owners, dtype=np.int32) - 1)[self.owners[kept]]
        renumbered = np.cumsum(kept, dtype=np.int32) - 1
        for one in self.passes:
            one.keep(kept[one.iterations])
            one.iterations = renumbered[one.iterations]

    @cached_property
    def _each(self) -> Array:
        lengths = np.zeros(len(self.owners), np.int64)
        for one in self.passes:
            lengths[one.iterations] = one.lengths()
        return lengths

    @cached_property
    def lengths(self) -> Array:
        return np.bincount(self.owners, self._each, len(self.outer.iterations)).astype(np.int64)

    def placed(self, starts: Array) -> Iterator[tuple[Pass, Instance, Array]]:
        before = np.cumsum(self._each) - self._each
        begins = before + (starts - np.cumsum(self.lengths) + self.lengths)[self.owners]
        for one in self.passes:
            yield from one.placed(begins[one.iterations])

    def handed_on(self, copies: Copies) -> Array:
        """The storage in each slot after each iteration."""
        if self._handed_on is not None:
            return self._handed_on
        width = max(len(one.handed_on) for one in self.passes)
        table = np.zeros((len(self.owners), width), np.int32)
        sources = np.arange(table.size).reshape(table.shape)
        for one in self.passes:
            for number, slot in one.handed_on.items():
                if number in one.handed:  # It comes from the iteration before.
                    sources[one.iterations, slot] = (one.iterations - 1) * width + one.handed[
                        number
                    ]
                else:
                    table[one.iterations, slot] = one.storages(number, copies)
        flat = sources.reshape(-1)
        while ((further := flat[flat]) != flat).any():
            flat = further
        self._handed_on = table.reshape(-1)[flat].reshape(table.shape)
        return self._handed_on


class Copies:
    """Numbers the storages that one allocation in a pass stands for."""

    def __init__(self, recorder: Recorder) -> None:
        self._count, self._constants = len(recorder.builder.storage_bytes), recorder.constants
        self.made: list[tuple[int, int]] = []
        self.constant_runs: list[tuple[int, Array]] = []

    def of(self, allocation: int, count: int, rows: Array | None) -> Array:
        """`rows` are the bytes of a constant that differs from one iteration to the next."""
        if rows is None and (data := self._constants.get(allocation)) is not None:
            rows = np.broadcast_to(data, (count, len(data)))
        if rows is not None:
            self.constant_runs.append((self._count, rows))
        self.made.append((allocation, count))
        self._count += count
        return np.arange(self._count - count, self._count, dtype=np.int32)


def unfolded(root: Pass, recorder: Recorder) -> tuple[Dataflow, Array]:
    if (count := int(root.lengths()[0])) > MAX_INSTANCES:
        raise too_many_iterations(count)
    copies = Copies(recorder)

    def instances(one: Pass, instance: Instance, order: Array) -> Instances:
        def places(storage: int) -> Places:
            offsets = np.broadcast_to(instance.offsets_bytes[storage], len(order))
            return Places(one.storages(instance.storages[storage], copies), offsets)

        shared = {n for n, number in enumerate(instance.storages) if number in recorder.shared}
        return Instances(instance.outline, order.astype(np.int32), shared, places)

    found = [instances(*placed) for placed in root.placed(np.zeros(1, np.int64))]
    trace, allocations = recorder.dataflow(found, copies.made)
    return replace(trace, constant_runs=tuple(copies.constant_runs)), allocations


def too_many_iterations(count: int) -> InputError:
    return InputError(
        f"a launch may run {MAX_INSTANCES:,} iterations of its loops, not {count:,}. Simulate "
        "fewer, such as one head of many, and multiply."
    )
