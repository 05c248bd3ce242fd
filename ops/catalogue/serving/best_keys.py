"""The best keys of a query so far, kept in UB as sorted records while more are scored."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.cube.attention_operands import BATCH, DEPTH, KEY
from ascendsim.ops.catalogue.reduce.records import RECORD, indices_in, merge_sort, records_of
from ascendsim.ops.catalogue.serving.reach import Reach
from ascendsim.ops.catalogue.serving.sparse_operands import QUERY
from ascendsim.ops.ir.algorithm import Job, spread
from ascendsim.ops.ir.program import (
    Array,
    Compute,
    Constant,
    Coordinate,
    Operand,
    Region,
    Source,
    Stage,
    VectorWork,
)
from ascendsim.ops.ir.tensors import Shape, Spec, View
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes

FP32 = DType.FP32
_NO_KEY = int(np.iinfo(np.uint64).max)  # It comes after every record.
_ONE = Constant(1, FP32, FP32)


def _merged(best: Array, more: Array) -> Array:
    both = np.concatenate([best.ravel(), more.ravel()])
    return np.sort(both)[: best.size].reshape(best.shape)


def _places(top: int, records: Array) -> Array:
    places = np.where(records == _NO_KEY, -1, indices_in(records).astype(np.int64))
    padding = [(0, 0)] * (places.ndim - 1) + [(0, top - places.shape[-1])]
    return np.pad(places, padding, constant_values=-1)


class Best:
    """Each vector core has its own. The records lie along the axis of depth."""

    def __init__(self, t: TileBuilder, top: int, keys: int) -> None:
        self.t, self.top, self.like = t, top, Spec((1, 1, 1, 1, min(top, keys)), RECORD)
        self._held: dict[int, Operand] = {}

    def _become(
        self, compute: Compute | None, reads: tuple[Source, ...], *work: tuple[VectorWork, ...]
    ) -> None:
        self._held[self.t.peer] = self.t.vector("best", compute, reads, self.like, *work)

    def clear(self) -> None:
        work = self.t.each("dup*2", self.like.shape)
        self._become(None, (Constant(_NO_KEY, RECORD, RECORD),), work)

    def _merging(self, more: int) -> tuple[VectorWork, ...]:
        """The sorter cannot write where it reads, so the result is copied back."""
        return self.t.each("sort", (self.like.elements + more,)) + self.t.each(
            "copy*2", self.like.shape
        )

    def take(self, scores: Sequence[Operand], scales: Operand | None, reach: Reach) -> None:
        """`scores` are consecutive pieces of a step, from the current position."""

        def compute(best: Array, query: Array, key: Array, scales: Array, *pieces: Array) -> Array:
            scaled = np.concatenate(pieces, 2 * KEY + 1) * scales.astype(np.float32)
            records = records_of(scaled, key, FP32, descending=True)
            return _merged(best, np.where(key < reach.seen(query), records, np.uint64(_NO_KEY)))

        t, keys = self.t, sum(x.shape[KEY] for x in scores)
        places = Coordinate(QUERY, 1), Coordinate(KEY, keys)
        numbering = t.each("dup adds*2" + " cvt mul" * bool(scales), (keys,))
        sorting = merge_sort(1, keys, keys)
        reads = self._held[t.peer], *places, scales or _ONE, *scores
        self._become(compute, reads, numbering, sorting, self._merging(keys))

    def merge(self, records: Operand) -> None:
        self._become(_merged, (self._held[self.t.peer], records), self._merging(self.like.elements))

    def store_records(self, partials: View, chunk: int) -> None:
        """As the part for the `chunk` of keys at the current position."""
        region = Region(partials, self.like.shape, (1, 1, 1, chunk, 1))
        self.t.store("records", self._held[self.t.peer], region)

    def store_indices(self, result: View) -> None:
        t, like = self.t, Spec((1, 1, 1, 1, self.top), DType.INT32)
        reads, work = (self._held[t.peer],), t.each("copy", like.shape, like.dtype)
        indices = t.vector("indices", partial(_places, self.top), reads, like, work)
        t.store("indices", indices, Region(spread(result, 5, BATCH, QUERY, DEPTH), like.shape))


def merge_stage(job: Job, partials: View, top: int) -> Stage:
    """Joins what several cores have found for one query."""
    t, (*_, parts, kept) = job.builder(), partials.shape

    def write(shape: Shape) -> None:
        best = Best(t, top, kept)
        best.clear()
        with t.repeated(KEY, 0, 1, parts):
            best.merge(t.load("records", Region(partials, best.like.shape), "UB"))
        best.store_indices(job.node.outputs[0])

    tile = 1, 1, 1, parts, kept
    classes = tile_classes(partials.shape, tile, partial(t.body, write))
    return t.stage("vector", job.device.vector_cores, tile, classes, tile_by_tile=True)
