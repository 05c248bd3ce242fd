"""The terms in which an op states what PyPTO's compiler keeps in UB for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.op import Call
from ascendsim.ops.tensors import Shape, round_up, shape_text


class Term(NamedTuple):
    """One buffer of the sum."""

    name: str
    size_bytes: int
    shape: Shape = ()
    dtype: DType | None = None
    promoted: bool = False

    def __str__(self) -> str:
        if self.dtype is None:
            return f"{self.name} {self.size_bytes:,} B"
        padding = self.size_bytes - prod(self.shape) * self.dtype.size_bytes
        held = f"promoted to {self.dtype}" if self.promoted else self.dtype
        padded = f", {padding:,} B of it row padding" if padding > 0 else ""
        return f"{self.name} {self.size_bytes:,} B ({shape_text(self.shape)} {held}{padded})"


@dataclass(frozen=True, slots=True)
class Footprint:
    """One call on one tile. Only the hungriest instruction counts, so each is listed apart."""

    call: Call
    space: Shape
    reduced: tuple[int, ...]
    tile: Shape  # Clipped to the space.
    device: Device

    def row_bytes(self, dtype: DType, columns: int) -> int:
        return round_up(columns * dtype.size_bytes, self.device.memory.block_bytes)

    def buffer(self, name: str, dtype: DType, shape: Shape | None = None) -> Term:
        shape = shape or self.tile or (1,)
        size_bytes = prod(shape[:-1]) * self.row_bytes(dtype, shape[-1])
        promoted = dtype is DType.FP32 and self.call.dtype is not DType.FP32
        return Term(name, size_bytes, shape, dtype, promoted)

    def working_dtype(self, in_fp32: bool = False) -> DType:
        dtype = self.call.dtype
        narrow = in_fp32 and dtype.size_bytes < 4
        return DType.FP32 if narrow or dtype is DType.BF16 else dtype

    def conversion(self, working: DType) -> list[list[Term]]:
        """The cast that the compiler puts in front, if any."""
        if working is self.call.dtype:
            return []
        return [[self.buffer("input", self.call.dtype), self.buffer("its copy", working)]]


def tiles(
    names: str, *, with_scalar: str | None = None, in_fp32: bool = False
) -> Callable[[Footprint], list[list[Term]]]:
    """The footprint of an op that holds one whole tile for each of `names`."""

    def footprint(at: Footprint) -> list[list[Term]]:
        held = names if with_scalar is None or at.call.scalar is None else with_scalar
        dtype = at.working_dtype(in_fp32)
        return [[at.buffer(name, dtype) for name in held.split()], *at.conversion(dtype)]

    return footprint
