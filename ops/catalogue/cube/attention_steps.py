"""One block of rows in flash attention: the cube multiplies while its vector cores keep an online
softmax. Where the keys come from, and which of them a row sees, is the caller's to say."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.cube.attention_operands import DEPTH, KEY, ROW
from ascendsim.ops.catalogue.cube.attention_softmax import (
    FP32,
    ZERO,
    Softmax,
    faded_sum,
    first_state,
    normalised,
)
from ascendsim.ops.ir.program import Array, Operand, Region, Source
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.ir.tile_builder import TileBuilder, part

VALUES_LAG, UPDATE_LAG = 2, 3  # In steps: the cube has other work while a softmax is under way.

# Brings a step's keys or values into L1, at the builder's lag, in equal pieces along the keys.
Fetch = Callable[[], Sequence[Operand]]


class Walk(NamedTuple):
    """A run of steps over one tensor of keys."""

    count: int  # type: ignore[assignment]
    count_at: Callable[[Sequence[int]], int]
    sees: Callable[..., Array]  # Takes coordinates along the first four axes, and any marks.
    keys: Fetch
    values: Fetch | None = None  # None if they are the first columns of the keys.
    # For so many rows, loads into UB what `sees` selects on: its part of a mask.
    marks: Callable[[int], Operand] | None = None


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """What all the blocks of a stage have in common."""

    dtype: DType  # That the cube multiplies.
    scale: float
    rows: int  # Of a whole block.
    keys: int  # Of a step.
    depth: int
    width: int  # Of the values.
    depth_in_l0: int
    keys_in_l0: int
    edges: int  # The steps of a block in which only some rows see a key.
    head_start: int = 0  # In steps, for keys or queries that pass through the vector cores.


class Flash:
    def __init__(self, t: TileBuilder, blocks: Blocks, rows: int) -> None:
        self.t, self.blocks, self.rows = t, blocks, rows
        # By vector core, and by the slice of its rows.
        self.state: dict[tuple[int, str], Operand] = {}
        self.mixed: dict[tuple[int, str], Operand] = {}

    def _peers(self) -> Iterator[int]:
        return self.t.peers(ROW, self.rows, self.t.share_of(self.blocks.rows))

    def _slices(self) -> Iterator[tuple[str, int]]:
        """The rows that a vector core takes at once, each with what ends its buffers' names."""
        return (("", own) for own in self._peers())

    def _lag(self, steps: int) -> int:
        self.t.lag = self.blocks.head_start + steps
        return self.t.lag

    def _pieces(self, pieces: Sequence[Operand]) -> Iterator[Operand]:
        """Each with the position at its keys."""
        if len(pieces) == 1:
            yield pieces[0]
            return
        for number, piece in enumerate(pieces):
            with self.t.repeated(KEY, number * piece.shape[KEY], piece.shape[KEY], 1):
                yield piece

    def begin(
        self, queries: Callable[[int], Region], sinks: Callable[[int], Region] | None = None
    ) -> None:
        """Each gives its region for so many rows."""
        t, blocks = self.t, self.blocks
        self._lag(0)
        self._load_queries(queries)
        for name, own in self._slices():
            self._lag(0)
            wide = Spec((1, 1, own, 1, blocks.width), FP32)
            # Only the steps on an edge are masked, so that is paid for once, here.
            masking = t.each("cvt muls add", (own, blocks.keys))
            first = t.load("sinks", sinks(own), "UB") if sinks else None
            work = masking * blocks.edges
            self.state[t.peer, name] = first_state(t, f"state{name}", own, first, work)
            self._lag(UPDATE_LAG)
            self.mixed[t.peer, name] = t.vector(f"mixed{name}", None, (ZERO,), wide, "dup")

    def walk(self, walk: Walk) -> None:
        t, blocks, weights = self.t, self.blocks, {}
        softmax = Softmax(t, walk.sees, blocks.scale)
        with t.repeated(KEY, 0, blocks.keys, walk.count, pipelined=True, count_at=walk.count_at):
            self._lag(0)
            keys = walk.keys()
            scores = self._multiply_keys(keys)
            for own in self._peers():
                self._lag(0)
                marks = [walk.marks(own)] if walk.marks else []
                arrived = self._scores("", t.move("S", part(scores, ROW, own), "UB"))
                reads = softmax.advance("state", self.state[t.peer, ""], arrived, marks)
                found = self._weights(softmax, reads)
                weights[t.peer] = t.move("P", found, "L1", arrives=t.lag + VALUES_LAG)

            added = self._multiply_values(weights, walk.values() if walk.values else keys)
            for own in self._peers():
                update_lag = self._lag(VALUES_LAG) + UPDATE_LAG - VALUES_LAG
                self._update("", t.move("O", part(added, ROW, own), "UB", arrives=update_lag))

    def end(self, targets: Callable[[int], tuple[Region, Region | None]]) -> None:
        """For so many rows: where the result goes, and if it is partial, the log of its total."""
        t = self.t
        for name, own in self._slices():
            self._lag(UPDATE_LAG)
            (result, logs), reads = targets(own), (self._values(name), self.state[t.peer, name])
            like = Spec(reads[0].shape, result.view.dtype)
            t.store("result", t.vector("result", normalised, reads, like, "div cvt"), result)
            if logs is not None:
                like = Spec(logs.shape, FP32)
                t.store("log", t.vector("log", _log_total, reads[1:], like, "ln add"), logs)

    def _load_queries(self, queries: Callable[[int], Region]) -> None:
        self.queries = self.t.load("Q", queries(self.rows), "L1")

    def _multiply_keys(self, keys: Sequence[Operand]) -> Operand:
        t, blocks = self.t, self.blocks
        count = sum(piece.shape[KEY] for piece in keys)
        scores = t.sums("S", blocks.dtype, (1, 1, self.rows, count, 1))
        for depth in t.loop(DEPTH, blocks.depth, blocks.depth_in_l0):
            left = t.move("Q", part(self.queries, DEPTH, depth), "L0A", summed=DEPTH)
            for piece in self._pieces(keys):
                right = t.move("K", part(piece, DEPTH, depth), "L0B", summed=DEPTH)
                t.multiply(left, right, scores, DEPTH)
        return scores

    def _scores(self, name: str, sums: Operand) -> Operand:
        return sums

    def _weights(self, softmax: Softmax, reads: tuple[Source, ...]) -> Operand:
        return softmax.weights(reads, self.blocks.dtype)

    def _multiply_values(self, weights: dict[int, Operand], values: Sequence[Operand]) -> Operand:
        t, blocks, first = self.t, self.blocks, weights[1]
        added = t.sums("O", first.dtype, (*first.shape[:ROW], self.rows, 1, blocks.width))
        for piece in self._pieces(values):
            for some in t.loop(KEY, piece.shape[KEY], blocks.keys_in_l0):
                columns = part(part(piece, DEPTH, blocks.width), KEY, some)
                right = t.move("V", columns, "L0B", summed=KEY)
                for _ in self._peers():
                    left = t.move("P", part(weights[t.peer], KEY, some), "L0A", summed=KEY)
                    t.multiply(left, right, added, KEY)
        return added

    def _update(self, name: str, new: Operand) -> None:
        reads = self.mixed[self.t.peer, name], self.state[self.t.peer, name], new
        self.t.vector(f"mixed{name}", faded_sum, reads, new.spec, "mul add")

    def _values(self, name: str) -> Operand:
        """The weighted sum that a peer has found."""
        return self.mixed[self.t.peer, name]


def _log_total(state: Array) -> Array:
    return np.asarray(state[..., :1] + np.log(state[..., 2:]))
