"""What a running sum or product computes and costs in one tile."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array, VectorWork
from ascendsim.ops.ir.recipes import parse_mix
from ascendsim.ops.ir.reduction import combining_instruction
from ascendsim.ops.ir.tensors import Shape


@dataclass(frozen=True, slots=True)
class Scan:
    carried: np.ufunc
    dtype: DType
    run: int = 0

    def compute(self, axes: Shape, *tiles: Array) -> Array:
        tile, within = tiles[0], 2 * axes[0] + 1
        if len(tiles) > 1:  # The carry enters at the first element, so rounding ignores tiling.
            tile = np.broadcast_arrays(*tiles)[0].copy()
            first = tile[(slice(None),) * within + (slice(1),)]
            self.carried(tiles[1], first, out=first)
        return self.carried.accumulate(tile, within, tile.dtype)

    def work(self, shape: Shape, axes: Shape, device: Device) -> tuple[VectorWork, ...]:
        """An estimate, since no scan has been measured. An outer axis goes row against row. The
        last takes log2 steps, each of which shifts the row and combines it with itself."""
        (axis,), combine = axes, combining_instruction(self.carried)
        rows, columns = prod(shape[:-1]), shape[-1]
        if prod(shape[axis + 1 :]) > 1:
            issues = shape[axis] if device.vector.operands_in == "ub" else 1
            return (VectorWork(parse_mix(combine), self.dtype, rows, columns, issues, 3),)
        steps = max(1, (shape[axis] - 1).bit_length())
        mix = (combine, steps), ("copy", steps)
        return (VectorWork(mix, self.dtype, prod(shape[:axis]), shape[axis], 1, 3 * steps),)
