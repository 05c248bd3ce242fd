"""One query of sparse attention, as the library runs it.

A step is too large for UB, so each part of it is passed on through a workspace in L2. The vector
cores gather its keys. A step later the cube scores them and the vector cores take their softmax, a
few heads at a time. The total stays in the workspace: the vector cores fade it, and the cube adds
the next weighted values, both by atomic stores.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.cube.attention_operands import DEPTH, KEY, ROW
from ascendsim.ops.catalogue.cube.attention_quantised import scales_in_ub, widen
from ascendsim.ops.catalogue.cube.attention_softmax import (
    FP32,
    Softmax,
    first_state,
    normalised,
)
from ascendsim.ops.catalogue.serving.sparse_operands import QUERY, Keys, Sparse, rows_of
from ascendsim.ops.ir.program import Array, Operand
from ascendsim.ops.ir.tensors import Shape, Spec, View, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder, part

# For each key the scalar unit reads its index, reads the table of pages, and issues a copy.
_ADDRESSING = "scalar*3"
_GATHER_LAG, _SCORES_LAG, _VALUES_LAG, _RESULT_LAG = range(4)


@dataclass(frozen=True, kw_only=True)
class Cut:
    """How the walk along one tensor of keys is cut up."""

    keys: Keys
    step: int
    share: int  # Of a step, for each vector core to gather.
    gathered: int  # At a time.
    in_l1: int  # The keys of one multiply.
    columns: int  # Of one multiply, and of its result.

    def steps(self, query: Any) -> Any:
        return np.maximum(1, -(-self.keys.length(query) // self.step))

    def count_at(self, position: Sequence[int]) -> int:
        return int(self.steps(position[QUERY]))


class Query:
    def __init__(self, t: TileBuilder, sparse: Sparse, whole_rows: int, rows: int) -> None:
        """It has so many `rows` of the heads, where a whole tile has `whole_rows`."""
        self.t, self.sparse, self.rows, self.dtype = t, sparse, rows, sparse.q.dtype
        self.share, self.whole_rows = t.share_of(whole_rows), whole_rows
        # By vector core and first row of each few heads.
        self.states: dict[Shape, Operand] = {}

    def _peers(self) -> Iterator[int]:
        return self.t.peers(ROW, self.rows, self.share)

    def _few_heads(self, rows: int) -> Iterator[tuple[Shape, int]]:
        """Of a vector core's rows: which these are, and how many."""
        t, few = self.t, self.t.device.cube.fractal_rows
        for start in range(0, rows, few):
            with t.repeated(ROW, start, few, 1):
                yield (t.peer, start), min(few, rows - start)

    def _all_heads(self) -> Iterator[tuple[Shape, int]]:
        for own in self._peers():
            yield from self._few_heads(own)

    def begin(self) -> None:
        t, sparse = self.t, self.sparse
        t.lag, like = _SCORES_LAG, Spec((1, 1, self.whole_rows, 1, sparse.width), FP32)
        self.q = t.load("Q", rows_of(sparse.q, self.rows), "L1")
        self.total = t.ledger("total", like, "FIXP")
        for heads, few in self._all_heads():
            sinks = t.load("sinks", sparse.sinks_of(few), "UB") if sparse.sinks else None
            state = self.states[heads] = first_state(t, f"state {heads[1]}", few, sinks)
            t.enter("zeros", state, part(self.total, ROW, few), _fade)  # That is zero at first.

    def walk(self, cut: Cut, count: int) -> None:
        t = self.t
        with t.repeated(KEY, 0, cut.step, count, pipelined=True, count_at=cut.count_at):
            gathered = self._gather(cut) if cut.keys.passes_ub else {}
            weights = self._weigh(cut, self._score(cut, gathered))
            for heads, few in self._all_heads():
                t.enter("fade", self.states[heads], part(self.total, ROW, few), _fade, np.multiply)
            self._add_values(cut, gathered, weights)

    def end(self, result: View) -> None:
        t = self.t
        t.lag = _RESULT_LAG
        for heads, few in self._all_heads():
            reads = t.move("total", part(self.total, ROW, few), "UB"), self.states[heads]
            like = Spec(reads[0].shape, self.dtype)
            t.store(
                "result",
                t.vector("result", normalised, reads, like, "div cvt"),
                rows_of(result, few),
            )

    def _gather(self, cut: Cut) -> dict[int, Operand]:
        t, keys, queries, found = self.t, cut.keys, self.sparse.queries, {}
        t.lag, shape = _GATHER_LAG, (1, 1, 1, cut.share, self.sparse.depth)
        for _ in t.peers(KEY, cut.step, cut.share):
            found[t.peer] = t.ledger(f"{keys.name} {t.peer}", Spec(shape, self.dtype), "MTE3")
            scales = scales_in_ub(t, "scale", self.sparse.scales) if keys.is_quantised else None
            listed = with_extent(shape, DEPTH, 1)
            picks = keys.indices and t.load("picks", keys.picks(cut.share), "UB", listed, listed)
            for some in t.loop(KEY, cut.share, cut.gathered):
                rows = with_extent(shape, KEY, some)
                if picks:
                    own = part(picks, KEY, some)
                    work = t.each(_ADDRESSING, own.shape, DType.INT32)
                    places = t.vector("places", _places, (own,), own.spec, work)
                    held = t.buffer("K", "UB", keys.cache.dtype, rows)
                    t.emit("gather K", "MTE2", (keys.gathered(some, queries), places), held)
                else:
                    held = t.load("K", keys.in_turn(some, queries), "UB", rows)
                held = widen(t, "K", held, scales, self.dtype) if scales else held
                t.enter("K", held, part(found[t.peer], KEY, some))
        return found

    def _in_l1(
        self, name: str, cut: Cut, gathered: dict[int, Operand], columns: int
    ) -> Iterator[Operand]:
        """So many columns of a step's keys from the current position, a piece at a time."""
        t, shape = self.t, (1, 1, 1, cut.in_l1, columns)
        for _ in t.peers(KEY, cut.step, cut.share):
            for _ in t.loop(KEY, cut.share, cut.in_l1):
                source = (
                    replace(gathered[t.peer], shape=shape)
                    if gathered
                    else cut.keys.in_turn(cut.in_l1, self.sparse.queries, columns)
                )
                held = t.buffer(name, "L1", self.dtype, shape, shape)
                t.emit(f"load {name}", "MTE2", (source,), held)
                yield held

    def _score(self, cut: Cut, gathered: dict[int, Operand]) -> Operand:
        t, depth, shape = self.t, self.sparse.depth, (1, 1, self.rows, cut.in_l1, 1)
        t.lag, whole = _SCORES_LAG, Spec((1, 1, self.whole_rows, cut.step, 1), FP32)
        scores = t.ledger(f"S of {cut.keys.name}", whole, "FIXP")
        for keys in self._in_l1("K", cut, gathered, depth):
            sums = t.sums("S", self.dtype, shape, frame=shape)
            for some in t.loop(DEPTH, depth, cut.columns):
                left = t.move("Q", part(self.q, DEPTH, some), "L0A", summed=DEPTH)
                right = t.move("K", part(keys, DEPTH, some), "L0B", summed=DEPTH)
                t.multiply(left, right, sums, DEPTH)
            t.enter("S", sums, replace(scores, shape=shape))
        return scores

    def _weigh(self, cut: Cut, scores: Operand) -> list[Operand]:
        """Gives the weights that each vector core has found."""
        t, keys, found = self.t, cut.keys, {}
        softmax = Softmax(t, keys.sees, self.sparse.scale)
        for own in self._peers():
            like = Spec((1, 1, self.share, cut.step, 1), self.dtype)
            ledger = t.ledger(f"P of {keys.name} {t.peer}", like, "MTE3")
            listed = 1, 1, 1, cut.step, 1
            marks = (
                [t.load("all picks", keys.picks(cut.step), "UB", listed)] if keys.indices else []
            )
            for heads, few in self._few_heads(own):
                arrived, state = t.move("S", part(scores, ROW, few), "UB"), self.states[heads]
                reads = softmax.advance(f"state {heads[1]}", state, arrived, marks)
                t.enter("P", softmax.weights(reads, self.dtype), part(ledger, ROW, few))
            found[t.peer] = part(ledger, ROW, own)
        return list(found.values())

    def _add_values(self, cut: Cut, gathered: dict[int, Operand], parts: list[Operand]) -> None:
        t, shape = self.t, (1, 1, self.rows, cut.step, 1)
        t.lag = _VALUES_LAG
        weights = t.buffer("P", "L1", self.dtype, shape, shape)
        t.emit("load P", "MTE2", tuple(parts), weights, _stacked)
        for columns in t.loop(DEPTH, self.sparse.width, cut.columns):
            shape = 1, 1, self.rows, 1, columns
            sums = t.sums("O", self.dtype, shape, frame=shape)
            for values in self._in_l1("V", cut, gathered, columns):
                left = t.move("P", part(weights, KEY, cut.in_l1), "L0A", summed=KEY)
                t.multiply(left, t.move("V", values, "L0B", summed=KEY), sums, KEY)
            t.enter("O", sums, replace(self.total, shape=shape), combine=np.add)


def _fade(state: Array) -> Array:
    return state[..., 1:2]


def _stacked(*rows: Array) -> Array:
    return np.concatenate(rows, 2 * ROW + 1)


def _places(picks: Array) -> Array:
    """Where to read for each pick. One that picks nothing reads the first key, unseen."""
    return np.asarray(np.maximum(picks, 0))
