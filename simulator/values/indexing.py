"""Loads and stores whose addresses depend on data, as both executors make them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from math import prod

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array, Coordinate, Region
from ascendsim.ops.ir.tensors import Indexed, Lookup, SortedRuns
from ascendsim.simulator.values.memory import GlobalMemory, TileGrid, batched_shape, coordinates


def load_indexed(
    memory: GlobalMemory, region: Region, batch: TileGrid, indices: Sequence[Array]
) -> Array:
    view, elements = region.view, _elements(memory, region)
    assert isinstance(view, Indexed)
    if view.runs is not None:
        return _merged(elements, _addresses(region, batch, ()), indices[0], view.runs)
    return np.asarray(elements[_addresses(region, batch, indices)])


def store_indexed(
    memory: GlobalMemory,
    region: Region,
    batch: TileGrid,
    indices: Sequence[Array],
    combine: np.ufunc | None,
    data: Array,
) -> None:
    shape, elements = batched_shape(region.shape, batch[1]), _elements(memory, region)
    addresses = np.broadcast_to(_addresses(region, batch, indices), shape).ravel()
    data = np.broadcast_to(data, shape).ravel()
    if combine is None:
        elements[addresses] = data
    else:  # Unbuffered, so that each of several equal indices counts.
        combine.at(elements, addresses, data)


def _elements(memory: GlobalMemory, region: Region) -> Array:
    storage, dtype = memory.storage(region.view.storage), region.view.dtype
    return np.ndarray(len(storage) // dtype.size_bytes, dtype.numpy, storage)


def _addresses(region: Region, batch: TileGrid, indices: Sequence[Array]) -> Array:
    view = region.view
    assert isinstance(view, Indexed)
    addresses = np.full((1, 1) * len(view.shape), view.offset, np.int64)
    for lookup, index in zip(view.lookups, indices, strict=False):
        addresses = addresses + _offsets(lookup, index)
    for axis, stride in enumerate(view.strides):
        if stride:
            along = coordinates(Coordinate(axis, region.shape[axis]), *batch)
            addresses = addresses + stride * along
    return addresses


def _offsets(lookup: Lookup, index: Array) -> Array:
    count = prod(lookup.shape)
    for extreme in (int(index.min()), int(index.max())):
        if not 0 <= extreme < count:
            raise InputError(
                f"the index {extreme:,} is out of range: it picks from {count:,} entries. "
                f"Keep every index within 0 to {count - 1:,}."
            )
    left, offsets = index.astype(np.int64), np.zeros((), np.int64)
    for extent, stride in zip(lookup.shape[:0:-1], lookup.strides[:0:-1], strict=True):
        left, within = np.divmod(left, extent)
        offsets = offsets + within * stride
    return offsets + left * lookup.strides[0]


def _merged(elements: Array, rows: Array, places: Array, runs: SortedRuns) -> Array:
    """The records at `places` of each row's merged order. Only those records are moved."""
    first, stop = int(places.min()), int(places.max()) + 1
    found = np.empty((rows.size, stop - first), elements.dtype)
    for into, start in zip(found, rows.ravel().tolist(), strict=True):
        row = elements[start : start + runs.end]
        for group in range(first // runs.merged, (stop - 1) // runs.merged + 1):
            numbers = range(group * runs.ways, (group + 1) * runs.ways)
            ways = [row[n * runs.pitch : n * runs.pitch + runs.length] for n in numbers]
            base = group * runs.merged
            low, high = max(first, base), min(stop, base + runs.merged)
            cuts = zip(ways, _cut(ways, low - base), _cut(ways, high - base), strict=True)
            pieces = np.concatenate([way[begin:end] for way, begin, end in cuts])
            into[low - first : high - first] = np.sort(pieces, kind="stable")
    return np.asarray(found[np.arange(rows.size).reshape(rows.shape), places - first])


def _cut(ways: list[Array], count: int) -> list[int]:
    """How many of the `count` least records each run holds. No two records are equal."""
    if count in (0, sum(map(len, ways))):
        return [len(way) if count else 0 for way in ways]

    def place(record: np.uint64) -> int:
        return sum(int(way.searchsorted(record)) for way in ways)

    return [bisect_left(way, count, hi=min(count, len(way)), key=place) for way in ways]
