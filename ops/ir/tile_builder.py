"""Writes a stage for a core group: a cube core, with its vector cores as peers.

An algorithm calls it once for each class of tile, as if it ran on one core. Buffers come into being
when they are first written, and get their slots from how far their readers lag behind.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf, prod
from typing import Any, Literal

import numpy as np

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.cube import capacities, rounded, sums_dtype
from ascendsim.ops.ir.products import product_of
from ascendsim.ops.ir.program import (
    Array,
    Body,
    Compute,
    Constant,
    CubeWork,
    Instruction,
    Loop,
    MoveWork,
    Operand,
    Region,
    Source,
    Stage,
    TileClass,
    VectorWork,
)
from ascendsim.ops.ir.recipes import parse_mix
from ascendsim.ops.ir.reduction import reduction_work
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, round_up, with_extent
from ascendsim.ops.ir.tiling import Arena, flags, stretches

# By where data leaves.
_PIPES = {"L1": "MTE1", "L0C": "FIXP", "REG": "FIXP", "UB": "MTE3", "WORKSPACE": "MTE2"}
_BY_FRACTALS = ("L1", "L0A", "L0B", "L0C")


@dataclass(slots=True)
class _Use:
    """Of a buffer whose slots are left to the builder."""

    frame: Shape
    first_lag: int
    last_lag: int
    writers: set[str] = field(default_factory=set)
    pipes: set[tuple[int, str]] = field(default_factory=set)


def part(tile: Operand, axis: int, extent: int) -> Operand:
    """So much of it along an axis, from the current position."""
    return replace(tile, shape=with_extent(tile.shape, axis, extent))


def contract(axis: int, mantissa_bits: int | None, a: Array, b: Array, *scales: Array) -> Array:
    """Sums the products along `axis`. The other axes of `a` must come before those of `b`."""
    at, exact = 2 * axis + 1, parse_dtype(a.dtype).kind == "i"
    wide = [x.astype(np.float64) if exact else widened(x) for x in (a, b)]
    wide = [x * by.astype(np.float32) for x, by in zip(wide, scales, strict=False)] or wide
    wide = [rounded(x, mantissa_bits) for x in wide] if mantissa_bits else wide
    left, right = (np.moveaxis(x, at, -1).reshape(-1, x.shape[at]) for x in wide)
    shape = with_extent(tuple(map(max, a.shape, b.shape)), at, 1)
    return product_of(left, right.T).reshape(shape)


class TileBuilder:
    def __init__(self, device: Device, source: str = "", buffers: int | None = None) -> None:
        """With `buffers` 1, nothing gets a spare slot."""
        self.device, self._source, self._buffers = device, source, buffers
        self.arena, self._numbers = Arena(), dict[tuple[str, str, int], int]()
        self._uses: dict[int, _Use] = {}
        self._bodies: list[list[Instruction | Loop]] = []
        self.lag = 0  # Of the instructions that follow.
        self.peer = 0  # The vector core, from 1, on which UB lies.

    def reserve(self, name: str, memory: str, size_bytes: int, slots: int) -> None:
        """Lays a buffer out in advance."""
        if (name, memory, 0) not in self._numbers:
            self._numbers[name, memory, 0] = self.arena.allocate(name, memory, size_bytes, slots)

    def buffer(
        self, name: str, memory: str, dtype: DType, shape: Shape, frame: Shape | None = None
    ) -> Operand:
        """A tile in it. Its first tile must be its largest.

        A `part` of the tile lies at the position modulo `frame`, by default that first tile.
        """
        key = name, memory, self.peer if memory == "UB" else 0
        if key not in self._numbers:
            size_bytes = self._padded_bytes(memory, dtype, frame or shape)
            self._numbers[key] = self.arena.allocate(name, memory, size_bytes, 1, key[2])
            self._uses[self._numbers[key]] = _Use(frame or shape, self.lag, self.lag)
        use = self._uses.get(number := self._numbers[key])
        in_parts = use and memory in ("L1", "L0C")
        return Operand(number, dtype, shape, frame or (use.frame if use and in_parts else None))

    def ledger(self, name: str, like: Spec, pipe: str) -> Operand:
        """Opens the next slot of a workspace, in which `pipe` will `enter` one part at a time."""
        whole = self.buffer(name, "WORKSPACE", like.dtype, like.shape, like.shape)
        self.open(name, whole, pipe)
        return whole

    def open(self, name: str, whole: Operand, pipe: str) -> None:
        """Takes the next slot of a buffer, which is then filled in parts."""
        corner = Operand(whole.buffer, whole.dtype, (1,) * len(whole.shape))
        self.emit(f"open {name}", pipe, (Constant(0, whole.dtype, whole.dtype),), corner)
        self._amend(helper=self.peer * (pipe == "MTE3"), is_a_flag=True)

    def enter(
        self,
        name: str,
        tile: Operand,
        window: Operand,
        compute: Compute | None = None,
        combine: np.ufunc | None = None,
    ) -> None:
        """Into a part of a `ledger`, or of a buffer that was opened."""
        writers, pipe = set(self._uses[window.buffer].writers), _PIPES[self.memory_of(tile)]
        verb = "load" if pipe == "MTE2" else "store"
        self.emit(f"{verb} {name}", pipe, (tile,), window, compute, combine=combine)
        self._uses[window.buffer].writers = writers
        self._amend(in_place=True)

    def _amend(self, **fields: Any) -> None:
        self._bodies[-1][-1] = replace(self._bodies[-1][-1], **fields)

    def _padded_bytes(self, memory: str, dtype: DType, shape: Shape) -> int:
        planes, unit = [_plane(shape)], 1
        if memory in _BY_FRACTALS:  # The axes between the first and the last may lie on either.
            planes, unit = [*planes, _plane(shape[::-1])[::-1]], self.device.cube.fractal_rows
        block_bytes = self.device.memory.block_bytes
        return min(
            round_up(rows, unit) * round_up(dtype.bytes_of(round_up(columns, unit)), block_bytes)
            for rows, columns in planes
        )

    def memory_of(self, tile: Operand) -> str:
        return self.arena.buffers[tile.buffer].memory

    def emit(
        self,
        name: str,
        pipe: str,
        reads: tuple[Source, ...],
        write: Operand | Region,
        compute: Compute | None = None,
        work: tuple[Any, ...] = (),
        combine: np.ufunc | None = None,
    ) -> None:
        ends = (x for x in (*reads, write) if isinstance(x, Operand))
        on_peer = pipe in ("VECTOR", "MTE2", "MTE3") and any(
            self.memory_of(x) == "UB" for x in ends
        )
        helper = self.peer if on_peer else 0
        for tile in (x for x in (*reads, write) if isinstance(x, Operand)):
            if use := self._uses.get(tile.buffer):
                use.last_lag = max(use.last_lag, self.lag)
                use.pipes.add((helper, pipe))
                use.writers.update([name] * (tile is write and combine is None))
        waits = flags(reads, write, [True] * len(self.arena.buffers))
        self.add(Instruction(
            name, pipe, reads, write, compute, combine, work, waits, helper, self._source,
            lag=self.lag,
        ))  # fmt: skip

    def add(self, *items: Instruction | Loop) -> None:
        self._bodies[-1] += items

    def load(
        self,
        name: str,
        region: Region,
        memory: str,
        shape: Shape | None = None,
        frame: Shape | None = None,
    ) -> Operand:
        """`shape` is the tile's, where the region only stands for it."""
        held = self.buffer(name, memory, region.view.dtype, shape or region.shape, frame)
        self.emit(f"load {name}", "MTE2", (region,), held)
        return held

    def store(
        self,
        name: str,
        tile: Operand,
        region: Region,
        compute: Compute | None = None,
        *more: Source,
    ) -> None:
        self.emit(f"store {name}", _PIPES[self.memory_of(tile)], (tile, *more), region, compute)

    def move(
        self,
        name: str,
        tile: Operand,
        memory: str,
        compute: Compute | None = None,
        *more: Source,
        like: Spec | None = None,
        summed: int = 0,
        arrives: int | None = None,
        frame: Shape | None = None,
        pads_k: bool = True,
    ) -> Operand:
        """Between two on-chip memories: directly, or else through a workspace in L2.

        `like` is the result, if `compute` changes it. `summed` is the axis that the cube will sum.
        `arrives` is the lag of whatever takes it out of the workspace, and of what follows.
        """
        source, result = self.memory_of(tile), like or tile.spec
        direct = source not in ("L0C", "UB") or self.device.transfer.path(source, memory)

        def hop(reads: tuple[Any, ...], to: str, *how: Any) -> Operand:
            own = f"{name} {self.peer}" if self.peer and to in ("L1", "WORKSPACE") else name
            whole = (frame or result.shape) if to == "L1" else None
            held = self.buffer(own, to, result.dtype, result.shape, whole)
            self.emit(f"{name} to {to}", _PIPES[self.memory_of(reads[0])], reads, held, *how)
            return held

        work = (MoveWork(result.shape[summed], pads_k),) * bool(summed or not pads_k)
        tile = hop((tile, *more), memory if direct else "WORKSPACE", compute, work)
        self.lag = self.lag if arrives is None else arrives
        return tile if direct else hop((tile,), memory)

    def streamed(self, name: str, sums: Operand) -> Operand:
        """The fixpipe follows the cube fractal by fractal, so the next block may begin at once."""
        self.reserve(name, "REG", self.arena.buffers[sums.buffer].size_bytes, 1)
        held = self.buffer(name, "REG", sums.dtype, sums.shape)
        self.emit(f"follow {name}", "FIXP", (sums,), held)
        self._amend(is_a_flag=True)
        return held

    def sums(
        self,
        name: str,
        dtype: DType,
        shape: Shape,
        start: Operand | None = None,
        frame: Shape | None = None,
    ) -> Operand:
        """Opens a block of L0C, for products of `dtype`."""
        wide = sums_dtype(dtype)
        held = self.buffer(name, "L0C", wide, shape, frame)
        self.emit("start block", "CUBE", (start or Constant(0, wide, wide),), held)
        return held

    def multiply(
        self,
        a: Operand,
        b: Operand,
        sums: Operand,
        summed: int,
        hf32: bool = False,
        scales: Sequence[Operand] = (),
        pads_k: bool = True,
    ) -> None:
        """Adds to the part of `sums` that the two span. `scales` are the block scales of each."""
        k, shape = a.shape[summed], with_extent(tuple(map(max, a.shape, b.shape)), summed, 1)
        rate, bits = ("hf32", self.device.cube.hf32_mantissa_bits) if hf32 else (a.dtype, None)
        work = CubeWork(rate, a.dtype, prod(a.shape) // k, k, prod(b.shape) // k, pads_k)
        compute, target = partial(contract, summed, bits), replace(sums, shape=shape)
        self.emit("mmad", "CUBE", (a, b, *scales), target, compute, (work,), np.add)

    def vector(
        self,
        name: str,
        compute: Compute | None,
        reads: tuple[Source, ...],
        like: Spec,
        *work: tuple[VectorWork, ...] | str,
    ) -> Operand:
        """Into the buffer `name`. One that is also read is carried from step to step.

        Work that is given as text is a mix of instructions on each element of the result.
        """
        held = self.buffer(name, "UB", like.dtype, like.shape)
        done = sum((self.each(x, like.shape) if isinstance(x, str) else x for x in work), ())
        self.emit(name if compute else f"clear {name}", "VECTOR", reads, held, compute, done)
        return held

    def table(self, name: str, region: Region, memory: str) -> Operand:
        """A row for the cube's table of biases (BT) or the fixpipe's of scales (FB)."""
        return self.move(name, self.load(name, region, "L1", frame=region.shape), memory)

    def each(self, mix: str, shape: Shape, dtype: DType = DType.FP32) -> tuple[VectorWork, ...]:
        """The work of `mix` on every element."""
        return (VectorWork(parse_mix(mix), dtype, *_plane(shape), ub_accesses=2),)

    def stretching(self, shape: Shape) -> tuple[VectorWork, ...]:
        """The work of spreading a column over `shape`. Register loads stretch for free."""
        in_ub = self.device.vector.operands_in == "ub"
        return self.each("row_expand", shape) if in_ub else ()

    def along_rows(self, reducer: np.ufunc, shape: Shape) -> tuple[VectorWork, ...]:
        (rows, columns), work = _plane(shape), list[VectorWork]()
        each = self.device.memory.block_bytes // DType.FP32.size_bytes
        # The library's routines reduce block by block, which is quicker than folding a row.
        while columns % each == 0 and self.device.vector.has("block_reduce", DType.FP32):
            work += self.each("block_reduce", (rows * columns,))
            columns //= each
        if work and columns == 1:
            return tuple(work)
        return (*work, *reduction_work(reducer, DType.FP32, (rows, columns), (1,), self.device))

    @contextmanager
    def repeated(self, axis: int, start: int, step: int, count: int, **how: Any) -> Iterator[None]:
        """`how` are further fields of the Loop."""
        self._bodies.append([])
        yield
        body = tuple(self._bodies.pop())
        self.add(Loop(axis, start, step, count, body, **how))

    def loop(self, axis: int, length: int, step: int, **how: Any) -> Iterator[int]:
        """Gives the extent of the whole pieces, and then that of the rest."""
        if length <= step and not how.get("pipelined"):
            yield length
            return
        for start, count, extent in stretches(length, step):
            with self.repeated(axis, start, step, count, **how):
                yield extent

    def share_of(self, length: int) -> int:
        """Of an axis, for each peer. The cube takes their parts in whole fractals."""
        peers = max(1, self.device.vector_cores // self.device.cube_cores)
        return round_up(ceil_div(length, peers), self.device.cube.fractal_rows)

    def peers(self, axis: int, length: int, share: int) -> Iterator[int]:
        """Gives each vector core's extent, with the position at its part."""
        for self.peer, start in enumerate(range(0, length, share), 1):
            with self.repeated(axis, start, share, 1):
                yield min(share, length - start)
        self.peer = 0

    def body(self, write: Callable[..., object], *arguments: Any) -> Body:
        """What `write` emits."""
        self._bodies.append([])
        self.lag = 0
        write(*arguments)
        return tuple(self._bodies.pop())

    def stage(
        self,
        unit: Literal["vector", "cube"],
        cores: int,
        tile: Shape,
        classes: Sequence[TileClass],
        **more: Any,
    ) -> Stage:
        slots = [len(buffer.addresses) for buffer in self.arena.buffers]
        for number, use in self._uses.items():
            behind = use.last_lag - use.first_lag
            slots[number] = (behind + 1) * len(use.writers) if behind else 1
        room = capacities(self.device) | {"UB": self.device.memory.ub_usable_bytes}
        taken = Counter[tuple[str, int]]()
        for buffer, count in zip(self.arena.buffers, slots, strict=True):
            taken[buffer.memory, buffer.helper] += count * buffer.size_bytes
        # What two pipes share gets a spare slot while there is room, the smallest first.
        shared = (n for n, use in self._uses.items() if len(use.pipes) > 1 and self._buffers != 1)
        smallest_first = sorted(shared, key=lambda n: self.arena.buffers[n].size_bytes)
        # L1 is large, so loads into it may run further ahead.
        ahead = [n for n in smallest_first if self.arena.buffers[n].memory == "L1"]
        for number in smallest_first + 2 * ahead:
            buffer = self.arena.buffers[number]
            place = buffer.memory, buffer.helper
            if taken[place] + buffer.size_bytes <= room.get(buffer.memory, inf):
                taken[place] += buffer.size_bytes
                slots[number] += 1
        arena = Arena()
        for buffer, count in zip(self.arena.buffers, slots, strict=True):
            arena.allocate(buffer.name, buffer.memory, buffer.size_bytes, count, buffer.helper)
        return Stage(unit, cores, tile, tuple(arena.buffers), tuple(classes), **more)


def _plane(shape: Shape) -> tuple[int, int]:
    """As rows and columns."""
    columns = next((n for n in reversed(shape) if n != 1), 1)
    return prod(shape) // columns, columns
