"""The vector instructions of each statement, with the buffers that the compiler adds unasked.

The sequences were read off ascendnpu-ir 1.2.0's output.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import cast_route
from ascendsim.ops.ir.program import SCALAR, ScalarWork
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import Shape, broadcast, ceil_div, round_up
from ascendsim.ops.stacks.triton.code.functions import FUNCTIONS
from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Folding, Held, Mix, Nest, Step

ELEMENT_NS = "vector.scalar_element_ns"
_FP32, _FP16, _INT32, _BOOL = DType.FP32, DType.FP16, DType.INT32, DType.BOOL
_WITH_A_SCALAR = {"add": "adds", "mul": "muls", "max": "maxs"}
# These take a row or a column in place of a block. For the others it is broadcast first.
_BROADCAST_INLINE = ("add", "sub", "mul", "div", "maximum", "minimum", "fmax", "fmin", "and", "or")
_BITWISE = ("and", "or", "xor", "not")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
INT64_WORK = "The vector unit has no int64 arithmetic. Cast the data to int32 or float32."
_INT_REMAINDER = "The vector unit has no integer %. Write a - a // b * b."
_SORT_BLOCKS = 6  # Of scratch, for each element of a row.


class VectorWriter:
    """Appends to `steps`. What it makes takes the current `line` and `name`."""

    def __init__(self, device: Device, line: Line) -> None:
        self.device, self.line, self.name = device, line, ""
        self.steps: list[Step | Nest] = []
        self.in_registers = device.vector.operands_in == "registers"
        self._before_cast: dict[Held, Held] = {}  # By a bf16 result: the fp32 that it was made of.

    def buffer(self, dtype: DType, shape: Shape, memory: str = "UB") -> Buffer:
        return Buffer(memory, dtype, shape, self.line, self.name)

    def scratch(self, size_bytes: int) -> tuple[Buffer, ...]:
        made = Buffer("UB", DType.UINT8, (size_bytes,), self.line, "scratch", is_scratch=True)
        return (made,) * bool(size_bytes)

    def emit(
        self, name: str, pipe: str, reads: Sequence[Held], write: Buffer | None, **how: Any
    ) -> None:
        buffers = tuple(x.buffer for x in reads if x.buffer)
        self.steps.append(Step(name, pipe, buffers, write, self.line, **how))

    def compute(
        self, name: str, mix: str, reads: Sequence[Held], dtype: DType, shape: Shape,
        in_place: bool = True, **how: Any,
    ) -> Held:  # fmt: skip
        widest = max([dtype, *(x.dtype for x in reads)], key=lambda x: (x is not _BOOL, x.bits))
        result = self.buffer(dtype, shape)
        how.setdefault("work", (Mix(mix, widest, shape),))
        self.emit(name, "VECTOR", reads, result, may_reuse=in_place, **how)
        return Held.of(result)

    def by_element(
        self, name: str, reads: Sequence[Held], dtype: DType, shape: Shape, why: str,
        in_place: bool = True,
    ) -> Held:  # fmt: skip
        elements = max(prod(shape), *(prod(x.shape) for x in reads))
        result, work = self.buffer(dtype, shape), (ScalarWork(ELEMENT_NS, elements),)
        self.emit(name, SCALAR, reads, result, work=work, may_reuse=in_place, turns_scalar=why)
        return Held.of(result)

    def spread(self, x: Held, shape: Shape) -> Held:
        """A block of `shape` in a buffer of its own, from a scalar, a row or a column."""
        if x.buffer and x.shape == shape:
            return x
        if prod(x.shape) == 1:
            return self.compute("fill", "dup", [x], x.dtype, shape, in_place=False)
        if x.dtype is _BOOL and not self.in_registers:  # Bits are broadcast as fp16.
            wide = self.spread(self.cast(x, _FP16), shape)
            return self.compute("compare", "cmps not", [wide], _BOOL, shape)
        return self.compute(
            "broadcast", "row_expand", [x], x.dtype, shape, in_place=False, is_flat=False,
            scratch=self._for_columns([x], shape),
        )  # fmt: skip

    def _for_columns(self, operands: Sequence[Held], shape: Shape) -> tuple[Buffer, ...]:
        """Each element of a column is first copied across 32 bytes."""
        if self.in_registers or len(shape) < 2 or shape[-1] == 1:
            return ()
        rows = sum(round_up(x.shape[-2], 8) for x in operands if x.shape and x.shape[-1] == 1)
        return self.scratch(rows * self.device.memory.block_bytes)

    def cast(self, x: Held, dtype: DType) -> Held:
        if x.dtype.lanes is dtype.lanes and (x.dtype is _BOOL) == (dtype is _BOOL):
            return x._replace(dtype=dtype)
        if x.buffer is None:
            return Held(None, dtype, x.shape)
        if dtype is _FP32 and x in self._before_cast:
            return self._before_cast[x]
        if self.in_registers:
            return self.compute("cast", "cvt", [x], dtype, x.shape)
        if x.dtype is _BOOL:
            first = dtype if dtype.bits in (16, 32) else _FP16 if dtype.bits < 16 else _FP32
            found = self.compute("cast", "dup sel", [x], first, x.shape, False)
            if dtype.bits == 8:
                return self.compute("cast", "cvt", [found], dtype, x.shape)
            return self.cast(found, dtype)
        source, target = x.dtype.lanes, dtype.lanes
        if target.kind == "i" and target.bits < (source.bits if source.kind == "i" else 32):
            # The low bytes are picked out of whole int32, so that the value wraps.
            x = x if source.kind == "i" else self.cast(self.cast(x, _FP32), _INT32)
            scratch = self.scratch(2 * x.dtype.bytes_of(prod(x.shape)) * (target.bits == 8))
            return self.compute("cast", "gather", [x], dtype, x.shape, False, scratch=scratch)
        for _, step in pairwise(cast_route(self.device, source, target) or (source, target)):
            x = self.compute("cast", "cvt", [x], step, x.shape)
        return x._replace(dtype=dtype)

    def _lanes_for(self, op: str, dtype: DType) -> DType:
        """The type in which the vector unit computes it."""
        if dtype is DType.BF16 or (dtype is _FP16 and not FUNCTIONS[op].takes_fp16):
            return dtype if op == "select" else _FP32
        if dtype.bits == 8 and dtype is not _BOOL and op not in _BITWISE:
            exact = op in (*_COMPARISONS, "select", "maximum", "minimum", "abs")
            return DType.INT16 if op.startswith("shift") else _FP16 if exact else _FP32
        return dtype

    def apply(self, op: str, operands: Sequence[Held], dtype: DType) -> Held:
        shape, own = broadcast([x.shape for x in operands]) or (), operands[-1].dtype
        if self.in_registers:
            return self.compute(op, FUNCTIONS[op].mix, operands, dtype, shape, is_flat=True)
        if (lanes := self._lanes_for(op, own)) is not own:
            wide = [x if x.dtype is _BOOL else self.cast(x, lanes) for x in operands]
            found = self.apply(op, wide, _BOOL if dtype is _BOOL else lanes)
            if lanes is _FP16 and dtype is not _BOOL:
                return self.compute("cast", "cvt", [found], dtype, shape)
            result = self.cast(found, dtype)
            if dtype is DType.BF16:  # The next op that wants fp32 takes it unrounded.
                self._before_cast[result] = found
            return result
        if op == "select":
            return self._select(operands, shape)
        if own.bits == 64 and op not in _BITWISE:
            return self._of_int64(op, operands, dtype, shape)
        if op in _COMPARISONS:
            return self._compare(op, operands, shape)
        if op in ("fmax", "fmin"):
            return self._ignoring_nans(operands, shape)
        if why := _scalar_reason(op, operands):
            blocks = [self.spread(x, shape) for x in operands]
            return self.by_element(op, blocks, dtype, shape, why, op != "remainder")
        return self._plain(op, operands, dtype, shape)

    def _plain(self, op: str, operands: Sequence[Held], dtype: DType, shape: Shape) -> Held:
        function, mix = FUNCTIONS[op], FUNCTIONS[op].mix
        is_scalar = [prod(x.shape) == 1 and prod(shape) > 1 for x in operands]
        takes_scalar = op in _BROADCAST_INLINE and op not in _BITWISE and dtype is not _BOOL
        takes_scalar |= op in ("quotient", "shift_left", "shift_right")
        operands = [
            x
            if (takes_scalar and not (n == 0 and op in ("div", "quotient")))
            and (is_scalar[n] or op in _BROADCAST_INLINE)
            else self.spread(x, shape)
            for n, x in enumerate(operands)
        ]
        mix = _WITH_A_SCALAR.get(mix, mix) if any(is_scalar) else mix
        blocks = [x for x in operands if prod(x.shape) > 1]
        scratch = self._for_columns(blocks, shape)
        for _ in range(function.scratch - 1):
            scratch += (self.buffer(operands[0].dtype, shape),)
        return self.compute(
            op, mix, operands, dtype, shape, not function.scratch, scratch=scratch,
            is_flat=all(x.shape == shape for x in blocks),
        )  # fmt: skip

    def _select(self, operands: Sequence[Held], shape: Shape) -> Held:
        mask, *choices = operands
        mask, dtype = self.spread(mask, shape), choices[0].dtype
        choices = [x if prod(x.shape) == 1 else self.spread(x, shape) for x in choices]
        if dtype is _BOOL:
            return self.compute("select", "and*3 not", [mask, *choices], dtype, shape, False)
        scratch = self.scratch(2 * self.device.memory.block_bytes)
        if dtype.bits == 64 and all(x.shape == shape for x in choices):
            scratch = self.scratch(6 * shape[-1])  # Its mask is widened to int32 and fp16.
        return self.compute("select", "sel", [mask, *choices], dtype, shape, False, scratch=scratch)

    def _of_int64(self, op: str, operands: Sequence[Held], dtype: DType, shape: Shape) -> Held:
        if dtype is not _BOOL:
            return self.by_element(op, operands, dtype, shape, INT64_WORK)
        blocks = [self.spread(x, shape) for x in operands]
        found = self.cast(self.by_element(op, blocks, DType.INT8, shape, INT64_WORK), _FP16)
        return self._compare("ne", [found, Held(None, _FP16)], shape)

    def _compare(self, op: str, operands: Sequence[Held], shape: Shape) -> Held:
        a, b = operands
        if a.dtype.kind != "f" and op not in ("eq", "ne"):  # As max(a, b) != a.
            larger = self._plain("maximum", operands, a.dtype, shape)
            operands = [larger, a if op in ("lt", "ge") else b]
        blocks = [self.spread(x, shape) for x in operands]
        return self.compute(op, "cmp", blocks, _BOOL, shape)

    def is_not_zero(self, x: Held) -> Held:
        """Integers are tested as floats, which have a comparison with a scalar."""
        return self.compute("ne", "cmps", [self.cast(x, _FP32)], _BOOL, x.shape)

    def _ignoring_nans(self, operands: Sequence[Held], shape: Shape) -> Held:
        a, b = (x if prod(x.shape) == 1 else self.spread(x, shape) for x in operands)
        a_is_nan, b_is_nan = (
            self.compute("isnan", "cmp", [self.spread(x, shape)], _BOOL, shape) for x in (a, b)
        )
        found = self._plain("maximum", [a, b], a.dtype, shape)
        return self._select([b_is_nan, a, self._select([a_is_nan, b, found], shape)], shape)

    def reduce(self, function: str, x: Held, axis: int, shape: Shape) -> Held:
        dtype = x.dtype
        if dtype.bits == 64:
            return self.by_element(function, [x], dtype, shape, INT64_WORK, False)
        if dtype is _BOOL:
            x, function = self.cast(x, _FP16), "maximum"
        elif (
            dtype.bits < 32 and (dtype.kind == "f" or dtype.bits == 8) and function not in _BITWISE
        ):
            exact = function not in ("add", "mul") and dtype is not DType.BF16
            x = self.cast(x, _FP16 if exact else _FP32)
        size_bytes, width = x.dtype.bytes_of(prod(x.shape)), self.device.vector.width_bytes
        row_bytes = x.dtype.bytes_of(x.shape[axis])
        if function == "xor":
            scratch_bytes = 3 * size_bytes
        elif prod(x.shape[axis + 1 :]) > 1:
            scratch_bytes = size_bytes
        elif row_bytes <= width:
            scratch_bytes = size_bytes * bool(row_bytes % self.device.memory.block_bytes)
        elif size_bytes == row_bytes and (function != "add" or x.dtype.kind != "f"):
            scratch_bytes = width
        else:
            scratch_bytes = ceil_div(size_bytes, 2)
        found = self.compute(
            function, "", [x], x.dtype, shape, False, is_flat=False,
            work=(Folding(function, x.dtype, x.shape, axis),),
            scratch=self.scratch(0 if self.in_registers else scratch_bytes),
        )  # fmt: skip
        return found._replace(dtype=dtype) if dtype is _BOOL else self.cast(found, dtype)

    def arg_reduce(self, x: Held, axis: int, shape: Shape) -> Held:
        """Floats are searched twice: for the best, and for a NaN."""
        if x.dtype.kind != "f" and x.dtype.bits > 8:
            why = "The vector unit finds no index among integers. Cast the data to float32."
            return self.by_element("argmax", [x], _INT32, shape, why, False)
        x = self.cast(x, _FP32 if x.dtype.bits == 32 or x.dtype is DType.BF16 else _FP16)
        if axis < len(x.shape) - 1:
            x = self.transpose(x, (*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis]))
        work = (Folding("maximum", x.dtype, x.shape, len(x.shape) - 1),)
        best = self.compute("argmax", "", [x], _INT32, shape, False, work=work, is_flat=False)
        nans = self.compute("isnan", "cmp", [x], _BOOL, x.shape)
        marked = self._select([nans, *[Held(None, x.dtype)] * 2], x.shape)
        return self.compute("argmax", "", [marked, best], _INT32, shape, False, work=work)

    def scan(self, function: str, x: Held, axis: int) -> Held:
        if prod(x.shape[axis + 1 :]) == 1 or x.dtype.bits == 64:
            why = "A scan along the last axis has no instruction. Transpose, and scan along axis 0."
            return self.by_element(function, [x], x.dtype, x.shape, why, False)
        work = (Folding(function, x.dtype, x.shape, axis),)
        return self.compute(function, "", [x], x.dtype, x.shape, False, work=work, is_flat=False)

    def transpose(self, x: Held, shape: Shape) -> Held:
        found = self.compute("transpose", "transpose", [x], x.dtype, shape, False, is_flat=False)
        if x.buffer and found.buffer and x.shape[-1] != shape[-1] and not self.in_registers:
            # It swaps squares of 32 bytes a side, so both blocks are padded along both axes.
            unit = self.device.memory.block_bytes // max(1, x.dtype.size_bytes)
            padded = prod(x.shape) // x.shape[-1] // shape[-1]
            padded *= round_up(x.shape[-1], unit) * round_up(shape[-1], unit)
            x.buffer.least_bytes = found.buffer.least_bytes = x.dtype.bytes_of(padded)
        return found

    def interleave(self, halves: Sequence[Held], shape: Shape) -> Held:
        """Each element first goes to 32 bytes of its own."""
        dtype, elements = halves[0].dtype, prod(halves[0].shape)
        scratch = self.scratch(elements * (self.device.memory.block_bytes + dtype.bytes_of(2)))
        scratch = () if self.in_registers else scratch
        merged = (*shape[:-2], prod(shape[-2:]))
        found = self.compute("join", "gather", halves, dtype, merged, False, scratch=scratch)
        return found._replace(shape=shape)

    def sort(self, x: Held, axis: int) -> Held:
        wide = self.cast(x, _FP16 if x.dtype is _FP16 else _FP32)
        scratch = self.scratch(_SORT_BLOCKS * _FP32.bytes_of(round_up(x.shape[axis], 32)))
        found = self.compute("sort", "sort", [wide], wide.dtype, x.shape, False, scratch=scratch)
        for buffer in filter(None, (wide.buffer, found.buffer)):  # It sorts 32 at a time.
            buffer.least_bytes = wide.dtype.bytes_of(
                prod(x.shape) // x.shape[axis] * round_up(x.shape[axis], 32)
            )
        return self.cast(found, x.dtype)


def _scalar_reason(op: str, operands: Sequence[Held]) -> str:
    if op == "remainder" and operands[0].dtype.kind != "f":
        return _INT_REMAINDER
    if op.startswith("shift") and prod(operands[1].shape) > 1:
        return "The vector unit shifts only by a scalar. Multiply by a power of two instead."
    if op == "umulhi":
        return "The vector unit has no umulhi, which tl.rand uses. Pass random numbers in."
    return ""
