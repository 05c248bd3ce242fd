"""The online softmax that the vector cores keep while a row's keys go by."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.cube.attention_operands import DEPTH, KEY
from ascendsim.ops.ir.program import Array, Constant, Coordinate, Operand, Source, VectorWork
from ascendsim.ops.ir.tensors import Shape, Spec
from ascendsim.ops.ir.tile_builder import TileBuilder

FP32 = DType.FP32
ZERO, _NO_SINK = Constant(0, FP32, FP32), Constant(-np.inf, FP32, FP32)
# A row's state is its peak, the factor by which what went before now fades, and its total.
STATE_SIZE = 3


def _state_of_sinks(sinks: Array) -> Array:
    peak = np.maximum(np.array(sinks, np.float32, ndmin=10), np.finfo(np.float32).min)
    return np.concatenate([peak, np.zeros_like(peak), np.exp(sinks - peak)], -1)


def first_state(
    t: TileBuilder, name: str, rows: int, sinks: Operand | None, work: tuple[VectorWork, ...] = ()
) -> Operand:
    """A sink is a score that has no value."""
    state = t.buffer(name, "UB", FP32, (1, 1, rows, 1, STATE_SIZE))
    work = t.each("dup", state.shape) + work
    # As a second writer it gets slots of its own, and spares those that are still to be read.
    t.emit("first state", "VECTOR", (sinks or _NO_SINK,), state, _state_of_sinks, work)
    return state


@dataclass(frozen=True)
class Softmax:
    t: TileBuilder
    sees: Callable[..., Array]  # Takes coordinates along the first four axes, and any marks.
    scale: float

    def _masked(self, scores: Array, *place: Array) -> Array:
        return np.where(self.sees(*place), scores * np.float32(self.scale), -np.inf)

    def exponentials(self, state: Array, *seen: Array) -> Array:
        return np.asarray(np.exp(self._masked(*seen) - state[..., :1]))

    def _next_state(self, state: Array, *seen: Array) -> Array:
        peak = np.maximum(state[..., :1], self._masked(*seen).max(-3, keepdims=True))
        fade = np.exp(state[..., :1] - peak)
        added = self.exponentials(peak, *seen).sum(-3, keepdims=True)
        return np.concatenate([peak, fade, state[..., 2:] * fade + added], -1)

    def advance(
        self, name: str, state: Operand, scores: Operand, marks: Sequence[Operand]
    ) -> tuple[Source, ...]:
        """Brings the state `name` up to date. It gives what the weights are found from."""
        t, shape = self.t, scores.shape
        places = [Coordinate(axis, shape[axis]) for axis in range(DEPTH)]
        reads: tuple[Source, ...] = state, scores, *places, *marks
        scaling = t.each("muls", shape)
        for mark in marks:  # It is compared into bits, on which the scores are selected.
            scaling += t.each("cvt cmps", mark.shape, DType.FP16) + t.each("sel", shape)
        peaks = t.along_rows(np.maximum, shape) + t.each("max add exp mul add dup", shape[:KEY])
        t.vector(name, self._next_state, reads, state.spec, scaling, peaks)
        return reads

    def weights(self, reads: tuple[Source, ...], dtype: DType) -> Operand:
        shape = shape_of_scores(reads)
        work = self.t.each("add exp cvt", shape) + self.t.along_rows(np.add, shape)
        return self.t.vector("P", self.exponentials, reads, Spec(shape, dtype), work)


def shape_of_scores(reads: tuple[Source, ...]) -> Shape:
    assert isinstance(reads[1], Operand)
    return reads[1].shape


def faded_sum(old: Array, state: Array, new: Array) -> Array:
    return np.asarray(old * state[..., 1:2] + new)


def normalised(mixed: Array, state: Array) -> Array:
    return np.where(state[..., 2:] == 0, 0, mixed / state[..., 2:])  # A row may see no key.
