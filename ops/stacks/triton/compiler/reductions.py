"""The instructions that work along an axis: reductions, scans, sorts and rearrangements."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.tensors import Shape, round_up
from ascendsim.ops.stacks.triton.compiler.machine import Folding, Held, Mix
from ascendsim.ops.stacks.triton.compiler.vector import INT64_WORK, VectorWriter

_FP32, _FP16, _INT32, _BOOL = DType.FP32, DType.FP16, DType.INT32, DType.BOOL
_SORT_BLOCKS = 6  # Of scratch, for each element of a row.
_INTEGER_INDEX = "The vector unit finds no index among integers. Cast the data to float32."
_SCAN_OF_ROWS = "A scan along the last axis has no instruction. Transpose, and scan along axis 0."


def reduce(
    writer: VectorWriter, function: str, x: Held, axis: int, shape: Shape, is_merged: bool = False
) -> Held:
    """`is_merged`: the axis stands for several, which the compiler reduces one after another."""
    if x.shape[axis] == 1:
        return x._replace(shape=shape)
    dtype, is_bitwise = x.dtype, function in ("and", "or", "xor")
    if dtype.bits == 64:
        x = _partly_reduced(writer, x) if is_merged else x
        return writer.by_element("reduction", [x], dtype, shape, INT64_WORK, False)
    if dtype is _BOOL:
        x, function = writer.cast(x, _FP16), "maximum"
    elif dtype.bits < 32 and (dtype.kind == "f" or dtype.bits == 8) and not is_bitwise:
        exact = function not in ("add", "mul") and dtype is not DType.BF16
        x = writer.cast(x, _FP16 if exact else _FP32)
    x = _partly_reduced(writer, x) if is_merged else x
    scratch_bytes = 0 if writer.in_registers else _scratch_bytes(function, x, axis, writer.device)
    is_down_columns = prod(x.shape[axis + 1 :]) > 1
    is_paired = not is_down_columns and _is_paired(x, axis, writer.device)
    found = writer.compute(
        function, "", [x], x.dtype, shape, False, is_flat=is_paired,
        scratch_share=0.5 if is_paired else int(is_down_columns),
        work=(Folding(function, x.dtype, x.shape, axis),), scratch=writer.scratch(scratch_bytes),
    )  # fmt: skip
    return found._replace(dtype=dtype) if dtype is _BOOL else writer.cast(found, dtype)


def _partly_reduced(writer: VectorWriter, x: Held) -> Held:
    """What the first axis leaves takes as much room as the whole. The next step has the work."""
    if writer.in_registers:
        return x
    scratch = writer.scratch(x.dtype.bytes_of(prod(x.shape)) * (x.dtype.bits < 64))
    work = (Mix("copy", x.dtype, (1,)),)
    return writer.compute("reduce", "", [x], x.dtype, x.shape, False, work=work, scratch=scratch)


def _is_paired(x: Held, axis: int, device: Device) -> bool:
    """Short rows of floats are folded pair by pair, and need no padding for it."""
    is_short = x.dtype.bytes_of(x.shape[axis]) < device.memory.block_bytes
    return x.dtype.kind == "f" and is_short and x.shape[axis] % 2 == 0


def _scratch_bytes(function: str, x: Held, axis: int, device: Device) -> int:
    width, block = device.vector.width_bytes, device.memory.block_bytes
    rows, row_bytes = prod(x.shape[:axis]), x.dtype.bytes_of(x.shape[axis])
    if prod(x.shape[axis + 1 :]) > 1:
        return x.dtype.bytes_of(prod(x.shape))
    size_bytes = rows * round_up(row_bytes, block)
    if x.dtype.kind != "f" or function == "mul":  # No instruction folds these, so they are halved.
        copies = 1 + (function == "xor")
        return rows * (copies * width + block) if row_bytes > width else (1 + copies) * size_bytes
    if row_bytes <= width:
        return size_bytes // 2 * _is_paired(x, axis, device)
    if row_bytes <= 2 * width or (rows == 1 and function != "add"):
        return rows * width
    return size_bytes // 2


def arg_reduce(writer: VectorWriter, x: Held, axis: int, shape: Shape) -> Held:
    """Floats are searched twice: for the best, and for a NaN."""
    if x.dtype.kind != "f" and x.dtype.bits > 8:
        return writer.by_element("argmax", [x], _INT32, shape, _INTEGER_INDEX, False)
    x = writer.cast(x, _FP32 if x.dtype.bits == 32 or x.dtype is DType.BF16 else _FP16)
    if axis < len(x.shape) - 1:
        x = transpose(writer, x, (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis]))
    work = (Folding("maximum", x.dtype, x.shape, len(x.shape) - 1),)
    best = writer.compute("argmax", "", [x], _INT32, shape, False, work=work, is_flat=False)
    marked = writer.select([writer.is_nan(x), *[Held(None, x.dtype)] * 2], x.shape)
    return writer.compute("argmax", "", [marked, best], _INT32, shape, False, work=work)


def scan(writer: VectorWriter, function: str, x: Held, axis: int) -> Held:
    dtype, shape = x.dtype, x.shape
    if dtype.bits < 32 and (dtype.kind == "f" or dtype.bits == 8) and not writer.in_registers:
        x = writer.cast(x, _FP32)
    if prod(shape[axis + 1 :]) == 1 or dtype.bits == 64:
        found = writer.by_element("scan", [x], x.dtype, shape, _SCAN_OF_ROWS, False)
    else:
        work = (Folding(function, x.dtype, shape, axis),)
        found = writer.compute(function, "", [x], x.dtype, shape, False, work=work, is_flat=False)
    return writer.cast(found, dtype)


def sort(writer: VectorWriter, x: Held, axis: int) -> Held:
    wide = writer.cast(x, _FP16 if x.dtype is _FP16 else _FP32)
    row = round_up(x.shape[axis], 32)  # It sorts 32 at a time.
    scratch = writer.scratch(_SORT_BLOCKS * _FP32.bytes_of(row))
    found = writer.compute("sort", "sort", [wide], wide.dtype, x.shape, False, scratch=scratch)
    for buffer in filter(None, (wide.buffer, found.buffer)):
        buffer.least_bytes = wide.dtype.bytes_of(prod(x.shape) // x.shape[axis] * row)
    return writer.cast(found, x.dtype)


def transpose(writer: VectorWriter, x: Held, shape: Shape) -> Held:
    found = writer.compute("transpose", "transpose", [x], x.dtype, shape, False, is_flat=False)
    if x.buffer and found.buffer and x.shape[-1] != shape[-1] and not writer.in_registers:
        # It swaps squares of 32 bytes a side, so both blocks are padded along both axes.
        unit = writer.device.memory.block_bytes // max(1, x.dtype.size_bytes)
        padded = prod(x.shape) // x.shape[-1] // shape[-1]
        padded *= round_up(x.shape[-1], unit) * round_up(shape[-1], unit)
        x.buffer.least_bytes = found.buffer.least_bytes = x.dtype.bytes_of(padded)
    return found


def interleave(writer: VectorWriter, halves: Sequence[Held], shape: Shape) -> Held:
    """Each element first goes to 32 bytes of its own."""
    dtype, elements = halves[0].dtype, prod(halves[0].shape)
    scratch_bytes = elements * (writer.device.memory.block_bytes + dtype.bytes_of(2))
    scratch = () if writer.in_registers else writer.scratch(scratch_bytes)
    merged = (*shape[:-2], prod(shape[-2:]))
    found = writer.compute("join", "gather", halves, dtype, merged, False, scratch=scratch)
    return found._replace(shape=shape)
