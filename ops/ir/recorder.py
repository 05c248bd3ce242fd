"""Records calls as they are made, and gives the Dataflow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.dataflow import Dataflow, Places
from ascendsim.ops.ir.directives import Directives, Dispatch
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.outlines import SUBMIT, Instance, Outline, Outliner
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.pruning import Unpruned, pruned
from ascendsim.ops.ir.tensors import Spec, View

MAX_RECORDED_OPS = 2_000_000
MAX_BLOCK_OPS = 600  # Longer straight code is cut, which bounds the cost of fusing it.


class Instances(NamedTuple):
    """Instances of one outline."""

    outline: Outline
    order: Array
    shared: set[int]  # Those of its storages that other instances may touch.
    places: Callable[[int], Places]


class Recorder:
    def __init__(
        self, peek: Callable[[int], int] = int, directives: Callable[[], Directives] = Directives
    ) -> None:
        """`directives` gives those in force. A block takes the ones at its end, as in PyPTO."""
        self.builder, self._directives = Builder(), directives
        self.dispatch = Dispatch()
        self.uncached: set[int] = set()
        self.instances: list[Instance] = []
        self.arguments = 0
        self.constants: dict[int, Array] = {}
        self.shared: set[int] = set()  # Storages that outlast the instance that made them.
        self._outliner, self._first_own, self._ops = Outliner(peek), 0, 0

    def argument(self, spec: Spec) -> View:
        """Arguments come before all else."""
        self.arguments = self._first_own = self.arguments + 1
        return self.builder.allocate(spec)

    def constant(self, spec: Spec, data: Array) -> View:
        """`data` are its bytes, or one byte for all of them."""
        view = self.builder.allocate(spec)
        self.constants[view.storage] = data
        self.shared.add(view.storage)
        return view

    def cut(self) -> None:
        """Ends an instance."""
        nodes, self.builder.nodes = self.builder.nodes, []
        if nodes:
            self._ops += len(nodes)
            if self._ops > MAX_RECORDED_OPS:
                raise InputError(
                    f"a launch may run {MAX_RECORDED_OPS:,} ops one by one. Simulate fewer "
                    "iterations, or give specs, with which loops are folded."
                )
            self.instances.append(
                self._outliner.instance(nodes, self._first_own, self._directives())
            )
            self.shared.update([s for s in self.instances[-1].storages if s < self._first_own])
        self._first_own = len(self.builder.storage_bytes)

    def submit(self) -> None:
        """Ends a batch."""
        self.cut()
        self.instances.append(Instance(SUBMIT, [], []))

    def cut_if_long(self) -> None:
        if len(self.builder.nodes) >= MAX_BLOCK_OPS:
            self.cut()

    def gathered(self, instances: Sequence[Instance], order: Sequence[int]) -> list[Instances]:
        """Of instances that each stand for themselves alone."""
        by_outline: dict[Outline, list[int]] = {}
        for number, instance in enumerate(instances):
            by_outline.setdefault(instance.outline, []).append(number)
        shared = np.zeros(len(self.builder.storage_bytes), bool)
        shared[list(self.shared)] = True

        def together(outline: Outline, numbers: list[int]) -> Instances:
            storages = np.array([instances[n].storages for n in numbers], np.int32)
            offsets = np.array([instances[n].offsets_bytes for n in numbers], np.int64)
            return Instances(
                outline,
                np.array([order[n] for n in numbers], np.int32),
                set(np.flatnonzero(shared[storages].any(0)).tolist()),
                lambda storage: Places(storages[:, storage], offsets[:, storage]),
            )

        return [together(*item) for item in by_outline.items()]

    def dataflow(
        self, found: Iterable[Instances] | None = None, copies: Sequence[tuple[int, int]] = ()
    ) -> tuple[Dataflow, Array]:
        """The trace, and for each of its storages the number under which it was allocated.

        Where loops were folded, `found` are all the instances, and asking for their places fills
        `copies` with further storages: (allocation, how many).
        """
        self.cut()
        by_outline: dict[Outline, list[Instances]] = {}
        for part in found or self.gathered(self.instances, range(len(self.instances))):
            by_outline.setdefault(part.outline, []).append(part)
        drafts = sorted(map(_joined, by_outline.values()), key=lambda draft: draft.order[0])
        sizes = np.array(self.builder.storage_bytes, np.int64)
        copied = np.array(copies, np.int32).reshape(-1, 2)
        allocations = np.concatenate([np.arange(len(sizes), dtype=np.int32), np.repeat(*copied.T)])
        given, uncached = np.zeros((2, len(sizes)), bool)
        uncached[list(self.uncached)] = True
        given[[*range(self.arguments), *self.constants]] = True
        blocks, submits = pruned(drafts, given[allocations], uncached[allocations], self.arguments)
        return Dataflow(
            tuple(blocks),
            sizes[allocations],
            self.arguments,
            self.constants,
            submits,
            self.dispatch,
        ), allocations


def _joined(parts: list[Instances]) -> Unpruned:
    order = np.concatenate([part.order for part in parts])
    rising = np.argsort(order, kind="stable")

    def column(pieces: Sequence[Array]) -> Array:
        whole = np.concatenate(pieces)
        return whole[rising] if (whole != whole[0]).any() else np.broadcast_to(whole[0], len(whole))

    places = {
        storage: Places(*map(column, zip(*(part.places(storage) for part in parts), strict=True)))
        for storage in sorted(set[int]().union(*(part.shared for part in parts)))
    }
    return Unpruned(parts[0].outline, order[rising], places)
