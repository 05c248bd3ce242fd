"""What a reduction inside one tile costs and computes."""

from __future__ import annotations

from math import inf, prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array, Constant, VectorWork
from ascendsim.ops.ir.recipes import parse_mix
from ascendsim.ops.ir.tensors import Shape, ceil_div

# Each reducer's elementwise instruction, and the one that folds a whole repeat, if any.
_INSTRUCTIONS = {
    "add": ("add", "row_sum"),
    "maximum": ("max", "row_max"),
    "minimum": ("max", "row_max"),
    "multiply": ("mul", None),
}


def combining_instruction(reducer: np.ufunc) -> str:
    return _INSTRUCTIONS[reducer.__name__][0]


def identity(reducer: np.ufunc, dtype: DType) -> Constant:
    lowest, highest = (-inf, inf) if dtype.kind == "f" else dtype.limits
    value = {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[reducer.__name__]
    return Constant(value, dtype, dtype)


def reduce_tile(reducer: np.ufunc, axes: Shape, tiles: Array) -> Array:
    within = tuple(2 * axis + 1 for axis in axes)
    return np.asarray(reducer.reduce(tiles, axis=within, keepdims=True, dtype=tiles.dtype))


def reduction_work(
    reducer: np.ufunc, dtype: DType, shape: Shape, axes: Shape, device: Device
) -> tuple[VectorWork, ...]:
    """Outer axes go first, row against row; what is left of the last axis is then folded."""
    combine, fold = _INSTRUCTIONS[reducer.__name__]
    vector = device.vector
    in_ub = vector.operands_in == "ub"
    columns, all_rows = shape[-1], prod(shape[:-1])
    rows = prod(extent for axis, extent in enumerate(shape[:-1]) if axis not in axes)
    work = []
    if pairs := all_rows - rows:
        issues = pairs if in_ub else 1
        work.append(VectorWork(parse_mix("column"), dtype, pairs, columns, issues, 1))
    if len(shape) - 1 in axes and columns > 1:
        lanes = vector.width_bytes // dtype.size_bytes
        if folds := ceil_div(columns, lanes) - 1:
            levels = folds.bit_length() if in_ub else 1
            work.append(VectorWork(parse_mix(combine), dtype, rows, folds * lanes, levels, 1))
        left = min(columns, lanes)
        if fold is not None and vector.has(fold, dtype):
            work.append(VectorWork(parse_mix(fold), dtype, rows, left, 1, 2))
        elif in_ub:  # Down to one block with vector instructions, then on the scalar unit.
            block = device.memory.block_bytes // dtype.size_bytes
            if blocks := ceil_div(left, block) - 1:
                work.append(VectorWork(((combine, blocks),), dtype, rows, block))
            work.append(VectorWork(parse_mix("scalar"), dtype, rows, min(left, block)))
        else:  # A tree of shuffles.
            levels = (left - 1).bit_length()
            work.append(VectorWork(((combine, levels), ("copy", levels)), dtype, rows, left, 1, 2))
    work = work or [VectorWork(parse_mix("copy"), dtype, rows, columns, 1, 2)]
    return tuple(part._replace(starts_function=not n) for n, part in enumerate(work))
