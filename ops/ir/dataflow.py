"""The dataflow of one kernel: its blocks of ops, and the storages through which they meet."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ascendsim.ops.ir.directives import Dispatch
from ascendsim.ops.ir.graph import Graph
from ascendsim.ops.ir.program import Array

MAX_INSTANCES = 5_000_000


class Places(NamedTuple):
    """Where one of a block's storages lies among the kernel's, in each of its instances."""

    storages: Array
    offsets_bytes: Array


@dataclass(frozen=True, eq=False)
class Block:
    """Straight code between the edges of loops. Each time that it runs is an instance."""

    graph: Graph
    order: Array  # Of its instances among all, rising.
    places: Mapping[int, Places]  # A storage that has none is private to each instance.

    @cached_property
    def lasting(self) -> dict[int, Places]:
        """The storages through which it meets other instances, or the caller."""
        views = (*self.graph.inputs, *self.graph.outputs)
        return {view.storage: self.places[view.storage] for view in views}


@dataclass(frozen=True, eq=False)
class Dataflow:
    blocks: tuple[Block, ...]
    storage_bytes: Array
    arguments: int  # The first storages are the caller's.
    constants: Mapping[int, Array]  # The bytes of other storages that begin with data.
    submits: Array  # Instances that must begin a batch.
    dispatch: Dispatch
    weights: Array | None = None  # Of each storage, if known. Else its role in an op tells.
    # The constants of folded loops: a first storage, and a row of bytes for it and each after it.
    constant_runs: tuple[tuple[int, Array], ...] = ()

    @staticmethod
    def of(graph: Graph) -> Dataflow:
        """One block that runs once. Its inputs, and then its outputs, are the caller's."""
        lasting = list(dict.fromkeys(view.storage for view in (*graph.inputs, *graph.outputs)))
        first = np.zeros(1, int)
        places = {storage: Places(first + n, first) for n, storage in enumerate(lasting)}
        sizes = np.array([graph.storage_bytes[storage] for storage in lasting])
        return Dataflow(
            (Block(graph, first, places),), sizes, len(sizes), {}, first[:0], Dispatch()
        )

    def constant(self, storage: int) -> Array | None:
        """The bytes that a storage begins with, if it has any."""
        if storage in self.constants:
            return self.constants[storage]
        at = bisect_right(self.constant_runs, storage, key=lambda run: run[0])
        for first, rows in self.constant_runs[max(0, at - 1) : at]:
            if storage < first + len(rows):
                return np.asarray(rows[storage - first])
        return None

    @cached_property
    def instances(self) -> int:
        return sum(len(block.order) for block in self.blocks)

    def sequence(self) -> tuple[Array, Array]:
        """For each instance in program order, its block and its place among that block's."""
        blocks, rows = np.empty((2, self.instances), np.int32)
        for number, block in enumerate(self.blocks):
            blocks[block.order], rows[block.order] = number, np.arange(len(block.order))
        return blocks, rows

    def written_arguments(self) -> set[int]:
        written = (
            block.places[view.storage].storages
            for block in self.blocks
            for view in block.graph.outputs
        )
        return {n for storages in written for n in storages[storages < self.arguments].tolist()}

    def lifetimes(self) -> tuple[Array, Array]:
        """For each storage, the first instance and the last that touch it."""
        first = np.full(len(self.storage_bytes), self.instances, np.int32)
        last = np.zeros_like(first)
        for block in self.blocks:
            for places in block.lasting.values():
                np.minimum.at(first, places.storages, block.order)
                np.maximum.at(last, places.storages, block.order)
        return first, last

    @cached_property
    def families(self) -> Array:
        """Storages that are likely to be cut up alike: the temporaries of one size."""
        families = self.storage_bytes.copy()
        families[: self.arguments] = -1 - np.arange(self.arguments)
        return families
