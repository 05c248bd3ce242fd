"""L2 from one instance of a block to the next: what is resident, and what is written back.

Data is found again if few other bytes have passed through L2 since it was last touched. A
temporary that is done with before then is workspace which is used again, and takes no room.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.bursts import held_bytes
from ascendsim.ops.ir.cells import History, Touch, history
from ascendsim.ops.ir.dataflow import Dataflow, Places
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.tensors import Indexed, View
from ascendsim.simulator.pipes.reuse import Carried, hit_share, warmth

_STEPS = 16  # Shares are rounded to so many, so that few states must be timed.
_MOST_EPOCHS = 1024
_EPOCHS_TO_FILL = 32

_Windows = dict[tuple[View, bool], bool]  # By view and whether it is written: is it weights?


def l2_states(
    dataflow: Dataflow, programs: Sequence[Program], device: Device, options: Options
) -> list[tuple[list[Carried], Array]]:
    """For each block, the different states of L2 that it meets, and which each instance meets."""
    windows: list[_Windows] = [{} for _ in programs]
    for block, program, own in zip(dataflow.blocks, programs, windows, strict=True):
        through_l2 = block.lasting.keys() - program.uncached
        for region, writes, _ in (x for stage in program.stages for x in stage.regions()):
            if region.view.storage in through_l2:
                own[region.window, writes] = region.weights
    cached = _long_lived(dataflow, windows, device)
    touches, weights, owners = [], [], []
    for number, block in enumerate(dataflow.blocks):
        for (view, writes), is_weights in windows[number].items():
            storages, offsets = block.lasting[view.storage]
            if len(rows := np.flatnonzero(cached[storages])):
                places = Places(storages[rows], offsets[rows])
                touches.append(Touch(view, places, block.order[rows], writes))
                marked = None if dataflow.weights is None else dataflow.weights[places.storages]
                weights.append(np.full(len(rows), is_weights) if marked is None else marked)
                owners.append((number, rows))
    crossing: list[dict[tuple[int, bool], Array]] = [{} for _ in programs]  # Bytes, to or from HBM.
    shares = _to_hbm(touches, weights, dataflow, device, options) if touches else []
    for touch, (number, rows), share in zip(touches, owners, shares, strict=True):
        nothing = np.zeros(len(dataflow.blocks[number].order), np.float32)
        column = crossing[number].setdefault((touch.view.storage, touch.writes), nothing)
        column[rows] += share * touch.view.size_bytes
    lengths = (len(block.order) for block in dataflow.blocks)
    return list(map(_states, windows, crossing, lengths))


def _long_lived(dataflow: Dataflow, windows: list[_Windows], device: Device) -> Array:
    traffic = np.zeros(dataflow.instances + 1)
    for block, own in zip(dataflow.blocks, windows, strict=True):
        traffic[block.order + 1] = sum(view.size_bytes for view, _ in own)
    clock, (first, last) = np.cumsum(traffic), dataflow.lifetimes()
    lived = clock[last + 1] - clock[first] > device.cache.full_hit_share * device.memory.l2_bytes
    lived[: dataflow.arguments] = True
    return np.asarray(lived)


def _to_hbm(
    touches: list[Touch], weights: list[Array], dataflow: Dataflow, device: Device, options: Options
) -> list[Array]:
    """For each row of each touch, the share that misses L2 or is evicted from it."""
    past, counts = history(touches, dataflow.families), [len(touch.when) for touch in touches]
    covered = np.bincount(past.rows, past.cell_bytes)
    density = np.minimum(1, np.repeat([t.view.size_bytes for t in touches], counts) / covered)
    size_bytes = past.cell_bytes * density[past.rows]
    if dataflow.weights is not None:  # Between launches. A kernel's loop goes on to read the gaps.
        spread = [held_bytes(t.view, device) / t.view.size_bytes for t in touches]
        size_bytes = size_bytes * np.repeat(spread, counts)[past.rows]
    # If an instance visits a cell several times, only the first visit can miss.
    numbers = np.arange(len(past.rows))
    leads = (numbers == past.firsts) | (np.diff(past.when, prepend=0) != 0)
    lead = np.maximum.accumulate(np.where(leads, numbers, 0))
    fresh = lead == past.firsts
    before = np.where(fresh, -1, past.when[lead - 1])

    total_bytes = size_bytes[fresh & leads].sum()
    is_weights = np.concatenate(weights)[past.rows]
    activation_bytes = size_bytes[fresh & leads & ~past.writes & ~is_weights].sum()
    warm = np.where(
        is_weights, *(warmth(x, activation_bytes, device, options) for x in (True, False))
    )
    passed = _Passing(past, before, size_bytes * leads, dataflow.instances, device)
    distances = passed.between(np.maximum(before, 0), past.when)
    hits = np.interp(distances / device.memory.l2_bytes, (device.cache.full_hit_share, 1), (1, 0))
    looked_up = np.repeat([isinstance(t.view, Indexed) for t in touches], counts)
    hits *= np.where(looked_up, density, 1)[past.rows[lead - 1]]
    hits = np.where(fresh, warm * hit_share(total_bytes, device), hits)

    dirty = np.bincount(past.firsts, past.writes, len(numbers))[past.firsts] > 0
    crowding = size_bytes * leads * np.where(dirty, 1, device.cache.read_crowding)
    passed = _Passing(past, before, crowding, dataflow.instances, device)
    rewrites = past.first_after(past.writes)[past.writes]
    at, until = (
        past.when[past.writes],
        np.where(rewrites < 0, dataflow.instances, past.when[rewrites]),
    )
    room_bytes = device.memory.l2_bytes - passed.between(np.minimum(at + 1, until), until)
    hits[past.writes] = np.clip(room_bytes / passed.between(at, at + 1), 0, 1)
    shares = 1 - np.bincount(past.rows, hits * past.cell_bytes) / covered
    return np.split(shares, np.cumsum(counts[:-1], dtype=int))


class _Passing:
    """Reuse distance: how many different bytes are touched from one instance up to another."""

    def __init__(
        self, past: History, before: Array, size_bytes: Array, instances: int, device: Device
    ) -> None:
        """`before` is the instance that last touched each visit's cell, or -1."""
        self._clock = np.cumsum(np.bincount(past.when + 1, size_bytes, instances + 1))
        fills = self._clock[-1] / device.memory.l2_bytes
        # Where nothing is touched twice, the clock alone tells how many bytes have passed.
        count = min(_MOST_EPOCHS, int(fills * _EPOCHS_TO_FILL) + 1) if before.max() >= 0 else 1
        epochs = np.minimum(count - 1, self._clock / self._clock[-1] * count).astype(np.int32)
        # Those in which no instance begins are left out, which keeps the table of few small.
        self._epochs = np.cumsum(np.diff(epochs, prepend=0) > 0, dtype=np.int32)
        count = int(self._epochs[-1]) + 1
        # Row a sums, up to each epoch, the bytes that were last touched before epoch a.
        pairs = np.where(before < 0, 0, self._epochs[before] + 1) * count + self._epochs[past.when]
        table = np.bincount(pairs, size_bytes, (count + 1) * count).reshape(-1, count)
        self._new = np.pad(table.cumsum(0).cumsum(1), ((0, 0), (1, 0)))

    def between(self, start: Array, stop: Array) -> Array:
        first, last = self._epochs[start], self._epochs[np.maximum(start, stop - 1)]
        different = self._new[first, last + 1] - self._new[first, first]
        return np.asarray(np.minimum(different, self._clock[stop] - self._clock[start]))


def _states(
    windows: _Windows, crossing: dict[tuple[int, bool], Array], instances: int
) -> tuple[list[Carried], Array]:
    sizes: dict[tuple[int, bool], int] = {}
    for view, writes in windows:
        sizes[view.storage, writes] = sizes.get((view.storage, writes), 0) + view.size_bytes
    steps = {
        key: np.rint(x * (_STEPS / sizes[key])).astype(np.int64) for key, x in crossing.items()
    }
    states, examples = np.zeros(instances, np.int64), np.zeros(1, np.int64)
    for column in steps.values():
        if (column != column[0]).any():
            _, examples, states = np.unique(states * (_STEPS + 1) + column, True, True)

    def state(row: int) -> Carried:
        shares = {key: int(steps[key][row]) / _STEPS if key in steps else 0.0 for key in sizes}
        return Carried(
            {storage: 1 - x for (storage, writes), x in shares.items() if not writes},
            {storage: x for (storage, writes), x in shares.items() if writes},
        )

    return list(map(state, examples.tolist())), states
