"""Values by default: equal tiles run together, in batches that stay in the host's cache."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from ascendsim.ops.ir.program import (
    Array,
    Body,
    Constant,
    Coordinate,
    Instruction,
    Loop,
    Operand,
    Region,
    Source,
    Stage,
    TileClass,
)
from ascendsim.ops.ir.tensors import Indexed
from ascendsim.simulator.values.indexing import load_indexed, store_indexed
from ascendsim.simulator.values.memory import (
    GlobalMemory,
    batched_shape,
    constant,
    coordinates,
    evaluate,
    window_of,
)

VECTOR_BATCH_ELEMENTS = 1 << 19
CUBE_BATCH_EXTENT = 512  # Rows and columns of C: enough for the host's matmul to be efficient.


def run_batched(memory: GlobalMemory) -> None:
    for stage in memory.program.stages:
        for tile_class in stage.classes:
            _Batch(memory, stage, tile_class).run()


def _loops(body: Body) -> list[Loop]:
    return [x for item in body if isinstance(item, Loop) for x in (item, *_loops(item.body))]


def _combined(combine: np.ufunc, tiles: Array, axis: int) -> Array:
    """The tiles along `axis` as one. Halving keeps NumPy's inner loops long if tiles are short."""
    lead = (slice(None),) * axis
    while tiles.shape[axis] % 2 == 0 and prod(tiles.shape[axis + 1 :]) < 256:
        half = tiles.shape[axis] // 2
        tiles = combine(tiles[(*lead, slice(half))], tiles[(*lead, slice(half, None))])
    if tiles.shape[axis] == 1:
        return tiles
    return np.asarray(combine.reduce(tiles, axis, tiles.dtype, keepdims=True))


class _Batch:
    def __init__(self, memory: GlobalMemory, stage: Stage, tile_class: TileClass) -> None:
        self.memory, self.stage, self.tile_class = memory, stage, tile_class
        self.position, self.steps = list(tile_class.origin), list(stage.tile)
        self.counts = [1] * len(stage.tile)
        self.k_steps = 1  # A panel's equal k steps lie side by side, and are multiplied at once.
        self.held: dict[int, Array] = {}
        self.overwritten = {
            x.write.view.storage for x, _ in stage.instructions() if isinstance(x.write, Region)
        }
        self.inner = {
            loop.axis: loop
            for loop in reversed(_loops(tile_class.body))
            if loop.batchable and stage.unit == "vector"
        }
        self.sizes = self._batch_sizes()

    def _batch_sizes(self) -> list[int]:
        """Tiles to a batch on each axis, filled from the innermost so as to keep memory order."""
        if self.stage.tile_by_tile:
            return [1] * len(self.counts)
        shape, counts = list(self.tile_class.shape), list(self.tile_class.counts)
        for axis, loop in self.inner.items():
            shape[axis], counts[axis] = loop.step, loop.count
        room = VECTOR_BATCH_ELEMENTS
        if self.stage.unit == "cube":
            shape[0], counts[0], room = 1, 1, 2 * CUBE_BATCH_EXTENT**2
            counts[-1] = min(counts[-1], max(1, 2 * CUBE_BATCH_EXTENT // shape[-1]))
        sizes: list[int] = []
        for count in reversed(counts):
            sizes.append(max(1, min(count, room // (prod(shape) * prod(sizes)))))
        return sizes[::-1]

    def run(self) -> None:
        tile_class = self.tile_class
        sizes = [1 if axis in self.inner else size for axis, size in enumerate(self.sizes)]
        starts = (range(0, n, size) for n, size in zip(tile_class.counts, sizes, strict=True))
        for first in product(*starts):
            for axis, index in enumerate(first):
                self.position[axis] = tile_class.origin[axis] + index * self.stage.tile[axis]
                self.counts[axis] = min(sizes[axis], tile_class.counts[axis] - index)
            self._body(self.stage.prologue + tile_class.body)

    def _body(self, body: Body) -> None:
        for item in body:
            if isinstance(item, Instruction):
                self._execute(item)
                continue
            axis = item.axis
            if item.batchable and self.stage.unit == "cube":
                self.k_steps, self.position[axis] = item.count, self.position[axis] + item.start
                self._body(item.body)
                self.k_steps, self.position[axis] = 1, self.position[axis] - item.start
                continue
            outer = self.position[axis], self.counts[axis], self.steps[axis]
            size = self.sizes[axis] if item.batchable else 1
            count = item.count_at(self.position) if item.count_at else item.count
            for index in range(0, count, size):
                self.position[axis] = outer[0] + item.start + index * item.step
                if item.batchable:
                    self.counts[axis], self.steps[axis] = min(size, item.count - index), item.step
                self._body(item.body)
            self.position[axis], self.counts[axis], self.steps[axis] = outer

    def _read(self, source: Source) -> Array:
        if isinstance(source, Operand):
            held = self.held[source.buffer]
            if source.frame is None:
                return held
            if self.k_steps > 1 and source.frame[0] > 1:
                source = replace(source, shape=(source.shape[0] * self.k_steps, *source.shape[1:]))
            return held[window_of(source, self.position)]
        if isinstance(source, Constant):
            return constant(source)
        if isinstance(source, Coordinate):
            return coordinates(source, self.position, self.counts, self.steps)
        tiles = self.memory.tiles(source, self.position, self.counts, self.steps)
        return tiles.copy() if source.view.storage in self.overwritten else tiles

    def _execute(self, instruction: Instruction) -> None:
        self.memory.cursor.source = instruction.source
        reads, write = instruction.reads, instruction.write
        batch = self.position, self.counts, self.steps
        if isinstance(reads[0], Region) and isinstance(reads[0].view, Indexed):
            inputs = [load_indexed(self.memory, reads[0], batch, list(map(self._read, reads[1:])))]
        elif isinstance(reads[0], Region) and reads[0].picks:
            inputs = [self.memory.load_picks(reads[0].picks, write.shape, batch)]
        else:
            inputs = [self._read(source) for source in reads]
        result = evaluate(instruction, inputs)
        if isinstance(write, Region) and isinstance(write.view, Indexed):
            store_indexed(self.memory, write, batch, inputs[1:], instruction.combine, result)
        elif isinstance(write, Region) and write.picks:
            self.memory.store_picks(write.picks, batch, result, instruction.combine)
        elif isinstance(write, Region):
            self.memory.tiles(write, self.position, self.counts, self.steps)[...] = result
        elif instruction.combine is not None:
            total = self._read(write)
            for axis in self.inner:  # A stretched value is held once, but counts for each tile.
                if result.shape[2 * axis] < self.counts[axis]:
                    result = np.repeat(result, self.counts[axis], 2 * axis)
            for axis in range(0, total.ndim, 2):
                if result.shape[axis] > total.shape[axis]:
                    result = _combined(instruction.combine, result, axis)
            instruction.combine(total, result, out=total)
        elif write.frame is not None and instruction.in_place:  # It fills one part of a buffer.
            if not self.held[write.buffer].flags.writeable:
                self.held[write.buffer] = np.empty(batched_shape(write.frame), result.dtype)
            self._read(write)[...] = result
        elif write.frame is not None and instruction.pipe in ("VECTOR", "CUBE"):
            # An accumulator: each tile of the batch needs its own.
            self.held[write.buffer] = np.empty(
                batched_shape(write.shape, self.counts), result.dtype
            )
            self.held[write.buffer][...] = result
        elif result.shape[1::2] != write.shape and self.k_steps == 1:
            counts = result.shape[::2] or None
            self.held[write.buffer] = np.broadcast_to(result, batched_shape(write.shape, counts))
        else:
            self.held[write.buffer] = result
