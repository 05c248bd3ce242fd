"""How many bytes each buffer takes on its core, with the padding that its users force on it."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import fractal
from ascendsim.ops.ir.tensors import Shape, ceil_div, round_up, with_extent
from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Folding, Step

_L0C_ALIGNMENT_BYTES = 512


class Layout:
    """With `peers` of 2, each of a cube core's two vector cores takes half of every block."""

    def __init__(self, steps: Iterable[Step], device: Device, peers: int) -> None:
        self._device, self.peers, steps = device, peers, list(steps)
        self._leaders: dict[Buffer, Buffer] = {}
        self._rows = {x.shape[0] for s in steps for x in s.buffers if len(x.shape) > 1}
        self._widened: dict[Buffer, int] = {}  # Scratch that is padded as its operand is.
        self.in_registers: set[Buffer] = set()
        if device.vector.operands_in == "registers":
            self._padded = self._spread = set[Buffer]()
            self.in_registers = _never_stored(steps)
            return
        for step in steps:  # Blocks that one instruction takes element by element lie alike.
            if step.write and step.name not in ("deinterleave", "transpose"):
                for other in (*step.reads, *step.scratch):
                    is_alike = _long(other.shape) == _long(step.write.shape) or other in step.alike
                    if is_alike and other.memory == step.write.memory:
                        self._leaders[self._leader(other)] = self._leader(step.write)
        self._padded = {self._leader(x) for s in steps if not s.is_flat for x in s.buffers}
        moved = (s.write or s.reads[0] for s in steps if s.spreads)
        self._spread = set(map(self._leader, moved))
        for step in (x for x in steps if x.scratch and x.reads):
            # A row that is spread is summed as a column.
            is_folding = any(isinstance(work, Folding) for work in step.work)
            if share := 1 if is_folding and self.is_spread(step.reads[0]) else step.scratch_share:
                size_bytes = int(share * self._in_ub_bytes(step.reads[0]))
                self._widened[step.scratch[0]] = round_up(size_bytes, device.memory.block_bytes)

    def _leader(self, buffer: Buffer) -> Buffer:
        while (above := self._leaders.get(buffer, buffer)) is not buffer:
            self._leaders[buffer] = buffer = self._leaders.get(above, above)
        return buffer

    def share(self, shape: Shape) -> Shape:
        """One vector core's part of a block."""
        if self.peers == 1 or not shape or (len(shape) == 1 and shape[0] not in self._rows):
            return shape
        return with_extent(shape, 0, ceil_div(shape[0], self.peers))

    def is_spread(self, buffer: Buffer) -> bool:
        return self._leader(buffer) in self._spread

    def is_dense(self, buffer: Buffer) -> bool:
        """Whether it has no gaps, so that an instruction can take it as one row."""
        shape = self.share(buffer.shape)
        whole = round_up(buffer.dtype.bytes_of(prod(shape)), self._device.memory.block_bytes)
        return self.size_bytes(buffer) <= whole

    def size_bytes(self, buffer: Buffer) -> int:
        shape, dtype, block = buffer.shape, buffer.dtype, self._device.memory.block_bytes
        if buffer.memory in ("L1", "L0C"):
            rows, depth = self._device.cube.fractal_rows, fractal(dtype, self._device)
            depth = rows if buffer.memory == "L0C" else block // dtype.size_bytes
            size = dtype.bytes_of(
                prod(shape[:-2]) * round_up(shape[-2], rows) * round_up(shape[-1], depth)
            )
            return round_up(size, _L0C_ALIGNMENT_BYTES if buffer.memory == "L0C" else block)
        if buffer in self.in_registers:
            return 0
        if buffer.is_scratch:
            return self._widened.get(buffer) or round_up(ceil_div(shape[0], self.peers), block)
        return max(buffer.least_bytes // self.peers, self._in_ub_bytes(buffer))

    def _in_ub_bytes(self, buffer: Buffer) -> int:
        shape, dtype, block = buffer.shape, buffer.dtype, self._device.memory.block_bytes
        shape = self.share(shape) if buffer.memory == "UB" else shape
        if self.is_spread(buffer):
            return prod(shape) * block
        columns = next((n for n in reversed(shape) if n != 1), 1)
        bits = 1 if dtype is DType.BOOL else dtype.bits
        # A mask's rows follow its data's, and those are whole blocks from eight elements on.
        if self._leader(buffer) in self._padded and (bits > 1 or columns % 8):
            return prod(shape) // columns * round_up(ceil_div(columns * bits, 8), block)
        return round_up(ceil_div(prod(shape) * bits, 8), block)


def _long(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent > 1)


def _never_stored(steps: list[Step]) -> set[Buffer]:
    """On a register unit, a chain of elementwise steps keeps its inner results in registers."""

    def is_chained(step: Step) -> bool:
        return step.pipe == "VECTOR" and step.name not in ("carry", "transpose", "sort", "gather")

    def is_folding(step: Step) -> bool:
        return any(isinstance(x, Folding) for x in step.work)

    passes, made, stored = 0, dict[Buffer, int](), set[Buffer]()
    for step in steps:
        # What is read again after a reduction has ended must wait in UB meanwhile.
        stored |= {x for x in step.reads if not is_chained(step) or made.get(x, -1) < passes}
        passes += is_folding(step)
        if step.write and is_chained(step) and not is_folding(step):
            made[step.write] = passes
    return made.keys() - stored
