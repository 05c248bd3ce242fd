"""The library's two ways to attend to a cache of 8 bits.

The vector cores may widen the cache on its way to L1. Where that way leads through a workspace,
a decode step would pay more for it than it saves. There the cache goes to the cube as it is, and
the queries and the weights are each expanded into two int8 terms. A caller who asks for it gets
one term of the cache's type, which is quicker and less exact.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import EVERY_DTYPE
from ascendsim.ops.catalogue.cube.attention_operands import DEPTH, HEAD, KEY, Heads
from ascendsim.ops.catalogue.cube.attention_softmax import FP32, Softmax, faded_sum, shape_of_scores
from ascendsim.ops.catalogue.cube.attention_staged import StagedFlash
from ascendsim.ops.catalogue.cube.attention_steps import Flash
from ascendsim.ops.ir.op import Call, Objection
from ascendsim.ops.ir.program import Array, Constant, Operand, Region, Source
from ascendsim.ops.ir.tensors import Spec, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder, part

_LARGEST_CODE, _NEXT_TERM = 127, 254  # What the first term leaves is at most a half.
_MOST_DECODED = 16  # Queries of a sequence, in the library's decode kernel.
# By the number of terms: the instructions that make them, and those that join their sums.
_MIXES = {1: ("muls cvt*2", "cvt mul"), 2: ("muls*2 add cvt*5", "cvt*2 muls add mul")}
_ONE = Constant(1, FP32, FP32)


def terms_of(heads: Heads, device: Device) -> int:
    """Of each query, or 0 if it stays wide. They lie along the axis of heads, of which a tile has
    only one."""
    if heads.rounds_queries:
        return 1
    is_decoding = heads.queries <= _MOST_DECODED
    return 2 * (
        heads.k.dtype is DType.INT8 and is_decoding and not device.transfer.path("UB", "L1")
    )


def widens(heads: Heads, device: Device) -> bool:
    return heads.is_quantised and not terms_of(heads, device)


def lacked_dtypes(call: Call, device: Device) -> Iterator[Objection]:
    for dtype in {x.dtype for x in call.tensors} - set(EVERY_DTYPE[device.architecture]):
        message = f"{device.product} has no {dtype}. Choose a 950, or use int8."
        yield Objection("dtype", message, despite_force=True)


def scales_in_ub(t: TileBuilder, name: str, scales: Region | None) -> Source:
    return t.load(name, scales, "UB") if scales else _ONE


def _scaled(codes: Array, scales: Array) -> Array:
    return np.asarray(codes.astype(np.float32) * scales.astype(np.float32))


def widen(t: TileBuilder, name: str, codes: Operand, scales: Source, dtype: DType) -> Operand:
    directly = t.device.vector.has("mul", dtype)
    work = t.each("cvt mul", codes.shape, dtype) if directly else "cvt*2.5 mul"
    return t.vector(f"wide {name}", _scaled, (codes, scales), Spec(codes.shape, dtype), work)


def through_peers(
    t: TileBuilder, name: str, keys: int, bring: Callable[[int], Operand]
) -> list[Operand]:
    """Each vector core will `bring` its share of the keys into UB, a step before L1 needs them."""
    needed_lag, pieces = t.lag, []
    for own in t.peers(KEY, keys, t.share_of(keys)):
        t.lag = needed_lag - 1
        pieces.append(t.move(name, bring(own), "L1", arrives=needed_lag))
    return pieces


def _row_peaks(q: Array, scales: Array) -> Array:
    return np.asarray(np.abs(_scaled(q, scales)).max(-1, keepdims=True))


class _Coding(Flash):
    """The keys' scales go into the queries, and the values' scales into the result."""

    def __init__(self, *flash: Any, scales: Sequence[Region | None], count: int) -> None:
        super().__init__(*flash)
        self.codes, self.count = self.blocks.dtype, count
        self.expanding, self.joining = _MIXES[count]
        self.key_scales, self.value_scales = scales
        self.peaks = dict[tuple[int, str], Operand]()

    def _terms(self, fractions: Array) -> Array:
        """Of numbers from -1 to 1."""
        whole = fractions * _LARGEST_CODE
        first = whole if self.codes.kind == "f" else np.rint(whole)
        terms = first, np.rint((whole - first) * _NEXT_TERM)
        return np.concatenate(terms[: self.count], 2 * HEAD + 1)

    def _joined(self, sums: Array) -> Array:
        first, *second = np.split(sums.astype(np.float32), self.count, 2 * HEAD + 1)
        return np.asarray((first + sum(second) / _NEXT_TERM) / _LARGEST_CODE)

    def _query_terms(self, q: Array, scales: Array, peaks: Array) -> Array:
        return self._terms(_scaled(q, scales) / np.where(peaks == 0, 1, peaks))

    def _coded_queries(self, name: str, queries: Region) -> Operand:
        t = self.t
        t.lag = 0  # The terms are made while the cube is still on the tile before.
        q = t.load("Q", queries, "UB")
        reads = q, scales_in_ub(t, "k scale", self.key_scales)
        work = t.each("cvt mul abs", q.shape) + t.along_rows(np.maximum, q.shape)
        like = Spec(with_extent(q.shape, DEPTH, 1), FP32)
        peaks = self.peaks[t.peer, name] = t.vector(f"peaks{name}", _row_peaks, reads, like, work)
        like = Spec(with_extent(q.shape, HEAD, self.count), self.codes)
        work = t.each(self.expanding, q.shape)
        return t.vector("terms", self._query_terms, (*reads, peaks), like, work)

    def _scores(self, name: str, sums: Operand) -> Operand:
        reads, like = (
            (sums, self.peaks[self.t.peer, name]),
            Spec(with_extent(sums.shape, HEAD, 1), FP32),
        )
        return self.t.vector(
            "scores", lambda s, peaks: self._joined(s) * peaks, reads, like, self.joining
        )

    def _weights(self, softmax: Softmax, reads: tuple[Source, ...]) -> Operand:
        shape = shape_of_scores(reads)
        t, like = self.t, Spec(with_extent(shape, HEAD, self.count), self.codes)
        work = t.each(f"add exp {self.expanding}", shape) + t.along_rows(np.add, shape)
        return t.vector(
            "P", lambda *seen: self._terms(softmax.exponentials(*seen)), reads, like, work
        )

    def _update(self, name: str, new: Operand) -> None:
        def update(old: Array, state: Array, sums: Array) -> Array:
            return faded_sum(old, state, self._joined(sums))

        mixed, state = self.mixed[self.t.peer, name], self.state[self.t.peer, name]
        self.t.vector(
            f"mixed{name}", update, (mixed, state, new), mixed.spec, f"{self.joining} add"
        )

    def _values(self, name: str) -> Operand:
        mixed = super()._values(name)
        reads = mixed, scales_in_ub(self.t, "v scale", self.value_scales)
        return self.t.vector(f"mixed{name}", _scaled, reads, mixed.spec, "mul")


class ExpandingFlash(_Coding):
    def _load_queries(self, queries: Callable[[int], Region]) -> None:
        t, self.terms = self.t, dict[int, Operand]()
        for own in self._peers():
            terms = self._coded_queries("", queries(own))
            self.terms[t.peer] = t.move("Q", terms, "L1", arrives=self.blocks.head_start)

    def _multiply_keys(self, keys: Sequence[Operand]) -> Operand:
        t, blocks = self.t, self.blocks
        scores = t.sums("S", self.codes, (1, self.count, self.rows, blocks.keys, 1))
        for depth in t.loop(DEPTH, blocks.depth, blocks.depth_in_l0):
            right = t.move("K", part(keys[0], DEPTH, depth), "L0B", summed=DEPTH)
            for _ in self._peers():
                left = t.move("Q", part(self.terms[t.peer], DEPTH, depth), "L0A", summed=DEPTH)
                t.multiply(left, right, scores, DEPTH)
        return scores


class StagedRoundingFlash(_Coding, StagedFlash):
    """With one term, the steps can be as long as over a wide cache."""

    slices_in_ub = 12  # It holds the queries too, and the scores both as sums and scaled.

    def _load_queries(self, queries: Callable[[int], Region]) -> None:
        terms = dict[int, Operand]()
        for name, own in self._slices():
            self._hand_over("Q", terms, self._coded_queries(name, queries(own)))
        self._lag(0)
        self.queries = self._take_over("Q", terms)
