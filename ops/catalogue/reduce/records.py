"""Sorting as the hardware does it: on 8-byte records of a key and its index.

A record is a number whose order is the wanted one: 32 bits of key, 31 of index, which makes the
sort stable, and one that remembers a negative zero, which must tie with a positive one.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array, ScalarWork, VectorWork
from ascendsim.ops.ir.recipes import parse_mix
from ascendsim.ops.ir.tensors import Shape

RECORD = DType.UINT64
WAYS = 4  # How many sorted lists one merge instruction takes.
_FIRST_RUN = 32  # How many elements the first sorting instruction puts in order.
# An estimate of a pass of a radix selection: a byte of each key, its count, and those that stay.
_COUNTING = "shift and*2 cmp*2 add*8 sel gather*4"
_SIGN = np.uint32(1 << 31)


def records_of(values: Array, indices: Array, dtype: DType, descending: bool) -> Array:
    """NaN counts as the largest value."""
    negative_zero: Array | bool = False
    if dtype.kind == "f":
        wide = values.astype(np.float32)
        negative_zero = wide.view(np.uint32) == _SIGN
        bits = np.where(np.isnan(wide), np.float32("nan"), wide + np.float32(0)).view(np.uint32)
        keys = np.where(bits >= _SIGN, ~bits, bits | _SIGN)
    else:
        keys = (values.astype(np.int64) - int(dtype.limits[0])).astype(np.uint32)
    high = (~keys if descending else keys).astype(np.uint64) << np.uint64(32)
    return np.asarray(high | indices.astype(np.uint64) << np.uint64(1) | negative_zero)


def indices_in(records: Array) -> Array:
    return records.astype(np.uint32) >> np.uint32(1)


def values_in(records: Array, dtype: DType, descending: bool) -> Array:
    keys = (records >> np.uint64(32)).astype(np.uint32)
    keys = ~keys if descending else keys
    if dtype.kind != "f":
        return keys.astype(np.int64) + int(dtype.limits[0])
    sign = records.astype(np.uint32) << np.uint32(31)
    return np.asarray(np.where(keys >= _SIGN, keys ^ _SIGN, ~keys) | sign).view(np.float32)


@dataclass(frozen=True, slots=True)
class SortRun:
    """Sorts each row of a tile into records, and keeps the first `keep`."""

    run: int
    keep: int
    dtype: DType
    descending: bool
    by_radix: bool = False  # The kept ones are first found by counting, a byte of the key a pass.
    carried: None = None

    def compute(self, axes: Shape, *tiles: Array) -> Array:
        records = records_of(tiles[0], tiles[1], self.dtype, self.descending)
        for within in (2 * axis + 1 for axis in axes):
            records = np.sort(records, within)[(slice(None),) * within + (slice(self.keep),)]
        return records

    def work(
        self, shape: Shape, axes: Shape, device: Device
    ) -> tuple[VectorWork | ScalarWork, ...]:
        """An outer axis is transposed first."""
        length = prod(shape[axis] for axis in axes)
        rows, work = prod(shape) // length, list[VectorWork | ScalarWork]()
        if axes and prod(shape[axes[0] + 1 :]) > 1:
            work.append(VectorWork(parse_mix("transpose"), self.dtype, rows, length, 1, 2))
        if self.by_radix and self.keep < length:
            passes = rows * self.dtype.size_bytes
            work.append(VectorWork(parse_mix(_COUNTING), DType.INT32, passes, length, passes, 2))
            work.append(ScalarWork("vector.radix_pass_ns", passes))
            length = self.keep
        return (*merge_sort(rows, length, self.keep), *work)


def merge_sort(rows: int, length: int, keep: int) -> tuple[VectorWork, ...]:
    """One pass sorts 32 at a time, and each further one merges four lists, of which only the
    first `keep` records matter."""
    sort, run = parse_mix("sort"), _FIRST_RUN
    work = [VectorWork(sort, DType.FP32, rows, length, rows, 3)]
    while run < length:
        live = max(1, length * min(run, keep) // run)
        work.append(VectorWork(sort, DType.FP32, rows, live, rows, 4))
        run *= WAYS
    return tuple(work)
