"""Executes the programs of a trace, on the caller's memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf

import numpy as np

from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.trace import Trace
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.timing import Batch, Timing
from ascendsim.simulator.values.batched import run_batched
from ascendsim.simulator.values.exact import run_exact
from ascendsim.simulator.values.memory import POISON, GlobalMemory, allocated


def run_trace(
    trace: Trace,
    programs: Sequence[Program],
    timing: Timing,
    arguments: Sequence[Array],
    exact: bool,
    progress: Progress,
) -> None:
    """Instances run in program order. With `exact`, tasks run as `timing` has scheduled them."""
    storages = _Storages(trace, programs, arguments, exact)
    with np.errstate(all="ignore"):
        if exact:
            for batch in timing.batches:
                _run_batch(batch, storages)
                progress(batch.first, trace.instances)
            return
        for instance in range(trace.instances):
            run_batched(storages.seen_by(instance))
            storages.free(instance + 1)
            progress(instance, trace.instances)


class _Storages:
    def __init__(
        self, trace: Trace, programs: Sequence[Program], arguments: Sequence[Array], poison: bool
    ) -> None:
        self._trace, self._programs, self._poison = trace, programs, poison
        self._held = dict(enumerate(arguments))
        self._blocks, self._rows = trace.sequence()
        self._last = trace.lifetimes()[1]
        self._expiring: list[tuple[int, int]] = []

    def seen_by(self, instance: int) -> GlobalMemory:
        number, row = self._blocks[instance], self._rows[instance]
        given = {
            storage: self._storage(int(storages[row]))[offsets[row] :]
            for storage, (storages, offsets) in self._trace.blocks[number].lasting.items()
        }
        return GlobalMemory(self._programs[number], given, self._poison)

    def _storage(self, number: int) -> Array:
        if number not in self._held:
            size_bytes = int(self._trace.storage_bytes[number])
            self._held[number] = allocated(size_bytes, POISON if self._poison else 0)
            if number in self._trace.constants:
                self._held[number][:] = self._trace.constants[number]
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
