"""Executes the programs of a dataflow, on the caller's memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from math import inf

import numpy as np

from ascendsim.configs.errors import SimError
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.graph import Graph
from ascendsim.ops.ir.program import Array, Program
from ascendsim.simulator.progress import Progress, unwatched
from ascendsim.simulator.schedule.timing import Batch, Timing
from ascendsim.simulator.values.batched import run_batched
from ascendsim.simulator.values.exact import run_exact
from ascendsim.simulator.values.memory import (
    POISON,
    Cursor,
    GlobalMemory,
    allocated,
    as_storage,
    window,
)


def run_dataflow(
    dataflow: Dataflow,
    programs: Sequence[Program],
    timing: Timing | None,
    arguments: Sequence[Array],
    progress: Progress,
    fill: int = 0,
) -> list[str]:
    """Tasks run as `timing` has scheduled them, or else in program order.

    Temporaries begin poisoned in the first case, and with `fill` in every byte in the second.
    Gives the source lines that turned a finite value into inf. An error names its line too.
    """
    storages = _Storages(dataflow, programs, arguments, POISON if timing else fill)
    overflowing: dict[str, None] = {}

    def note_overflow(kind: str, flag: int) -> None:
        overflowing[storages.cursor.source] = None

    try:
        # The chip gives inf and NaN without a word, as IEEE says.
        with np.errstate(all="ignore", over="call", call=note_overflow):
            for batch in timing.batches if timing else ():
                _run_batch(batch, storages)
                progress(batch.first, dataflow.instances)
            for instance in range(0 if timing else dataflow.instances):
                run_batched(storages.seen_by(instance))
                storages.free(instance + 1)
                progress(instance, dataflow.instances)
    except SimError as error:
        error.source = storages.cursor.source
        raise
    return list(overflowing)


def results_of(program: Program, timing: Timing | None, operands: Iterable[Array]) -> list[Array]:
    """Runs one op. Its operands are never written, and its results share no memory with them."""
    if program.by_atomics:  # They have no events, so there is no order to follow.
        program, timing = replace(program, stages=program.stages + program.by_atomics), None
    graph = Graph((), program.storage_bytes, program.inputs, program.outputs)
    pairs = zip(graph.inputs, operands, strict=True)
    given = {view.storage: as_storage(array) for view, array in pairs}
    spared = given.keys() & (program.written | {view.storage for view in graph.outputs})
    held = {storage: x.copy() if storage in spared else x for storage, x in given.items()}
    for storage in (view.storage for view in graph.outputs if view.storage not in held):
        held[storage] = allocated(graph.storage_bytes[storage], POISON if timing else 0)
    run_dataflow(Dataflow.of(graph), [program], timing, list(held.values()), unwatched)
    return [window(held[view.storage], view) for view in graph.outputs]


class _Storages:
    def __init__(
        self, dataflow: Dataflow, programs: Sequence[Program], arguments: Sequence[Array], fill: int
    ) -> None:
        self._dataflow, self._programs, self._fill = dataflow, programs, fill
        self._held, self.cursor = dict(enumerate(arguments)), Cursor()
        self._blocks, self._rows = dataflow.sequence()
        self._last = dataflow.lifetimes()[1]
        self._expiring: list[tuple[int, int]] = []

    def seen_by(self, instance: int) -> GlobalMemory:
        number, row = self._blocks[instance], self._rows[instance]
        given = {
            storage: self._storage(int(storages[row]))[offsets[row] :]
            for storage, (storages, offsets) in self._dataflow.blocks[number].lasting.items()
        }
        return GlobalMemory(self._programs[number], given, self._fill, self.cursor)

    def _storage(self, number: int) -> Array:
        if number not in self._held:
            size_bytes = int(self._dataflow.storage_bytes[number])
            self._held[number] = allocated(size_bytes, self._fill)
            if (data := self._dataflow.constant(number)) is not None:
                self._held[number][:] = data
            heappush(self._expiring, (int(self._last[number]), number))
        return self._held[number]

    def free(self, before: int) -> None:
        """Drops the temporaries that only instances `before` that one need."""
        while self._expiring and self._expiring[0][0] < before:
            del self._held[heappop(self._expiring)[1]]


def _run_batch(batch: Batch, storages: _Storages) -> None:
    """A wave reads when it starts and writes when it ends, so a missing dependence shows."""
    waves = batch.schedule.waves
    starts, ends = [inf] * len(waves), [0.0] * len(waves)
    for placement in batch.schedule.placements:
        starts[placement.wave] = min(starts[placement.wave], placement.start)
        ends[placement.wave] = max(ends[placement.wave], placement.end)
    memories: dict[int, GlobalMemory] = {}
    stores: dict[int, list[Callable[[], None]]] = {}
    left = Counter(batch.owners)
    for moment in np.argsort(ends + starts, kind="stable").tolist():
        number = moment % len(waves)
        owner, wave = batch.owners[number], waves[number]
        if moment < len(waves):
            for store in stores.pop(number):
                store()
            left[owner] -= 1
            if not left[owner]:
                del memories[owner]
            continue
        if owner not in memories:
            memories[owner] = storages.seen_by(batch.first + owner)
        stores[number] = []
        for timed, (_, axis, start, stop) in zip(batch.events[number], wave.slabs, strict=True):
            for store in stores[number]:  # The stages of one task see each other's results.
                store()
            stage = timed.costed.stage
            shared = set(map(id, stage.prologue))
            events = [
                event
                for event in timed.events
                if start <= event.position[axis] // stage.tile[axis] < stop
                or id(event.instruction) in shared
            ]
            stores[number] = run_exact(memories[owner], stage, events, hold_stores=True)
    storages.free(batch.first + len(left))
