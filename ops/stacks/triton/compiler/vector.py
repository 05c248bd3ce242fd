"""The vector instructions of elementwise work, with the buffers that the compiler adds unasked.

The sequences were read off ascendnpu-ir 1.2.0's output.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import cast_route
from ascendsim.ops.ir.tensors import Shape, broadcast, round_up
from ascendsim.ops.stacks.triton.code.functions import FUNCTIONS
from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Held
from ascendsim.ops.stacks.triton.compiler.writer import StepWriter

_FP32, _FP16, _INT32, _BOOL = DType.FP32, DType.FP16, DType.INT32, DType.BOOL
_WITH_A_SCALAR = {"add": "adds", "mul": "muls", "max": "maxs"}
# These broadcast an operand along one axis. For the others it is broadcast first.
_BROADCAST_INLINE = ("add", "sub", "mul", "div", "maximum", "minimum", "and", "or")
_BITWISE = ("and", "or", "xor", "not")
_SHIFTS = ("shift_left", "shift_right")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# These begin by overwriting their operand, or a copy if it is read again.
_CONSUMING = ("log2", "rsqrt", "cos", "tan", "atan", "tanh", "erf")
INT64_WORK = "The vector unit has no int64 arithmetic. Cast the data to int32 or float32."
_INT16_COMPARISON = "The vector unit compares no int16. Cast the data to int32 or float32."
_INT_REMAINDER = "The vector unit has no integer %. Write a - a // b * b."
_SHIFT_BY_BLOCK = "The vector unit shifts only by a scalar. Multiply by a power of two instead."
_NO_UMULHI = "The vector unit has no umulhi, which tl.rand uses. Pass random numbers in."


class VectorWriter(StepWriter):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._before_cast: dict[Held, Held] = {}  # By a bf16 result: the fp32 that it was made of.

    def spread(self, x: Held, shape: Shape) -> Held:
        """A block of `shape` in a buffer of its own, from a scalar, a row or a column.

        Triton has made it before the compiler sees it, so it stands outside loops.
        """
        if x.buffer and x.shape == shape:
            return x
        with self.hoisted(x):
            return self._spread_here(x, shape)

    def _spread_here(self, x: Held, shape: Shape) -> Held:
        make = partial(self._broadcast, x, shape)
        return self.once((x, shape), make) if x.buffer or x.origin else make()

    def _broadcast(self, x: Held, shape: Shape) -> Held:
        if prod(x.shape) == 1:
            return self.compute("fill", "dup", [x], x.dtype, shape, in_place=False)
        if x.dtype is _BOOL and not self.in_registers:  # Bits are broadcast as fp16.
            wide = self.spread(self.cast(x, _FP16), shape)
            return self.compute("compare", "cmps not", [wide], _BOOL, shape)
        return self.compute(
            "broadcast", "row_expand", [x], x.dtype, shape, in_place=False,
            is_flat=x.shape[-1] == 1, scratch=self._for_columns([x], shape), alike=_rows_among([x]),
        )  # fmt: skip

    def _for_columns(self, operands: Sequence[Held], shape: Shape) -> tuple[Buffer, ...]:
        """Each element of a column is first copied across 32 bytes."""
        if self.in_registers or len(shape) < 2 or shape[-1] == 1:
            return ()
        rows = sum(round_up(x.shape[-2], 8) for x in operands if x.shape and x.shape[-1] == 1)
        return self.scratch(rows * self.device.memory.block_bytes)

    def cast(self, x: Held, dtype: DType) -> Held:
        if x.buffer is None or (
            x.dtype.lanes is dtype.lanes and (x.dtype is _BOOL) == (dtype is _BOOL)
        ):
            return x._replace(dtype=dtype)
        if dtype is _FP32 and x in self._before_cast:
            return self._before_cast[x]
        if self.in_registers:
            return self.compute("cast", "cvt", [x], dtype, x.shape)
        return self.once((x, dtype), partial(self._converted, x, dtype))

    def _converted(self, x: Held, dtype: DType) -> Held:
        if x.dtype is _BOOL:
            first = dtype if dtype.bits in (16, 32) else _FP16 if dtype.bits < 16 else _FP32
            scratch = self.scratch(3 * self.device.memory.block_bytes)
            found = self.compute("cast", "dup sel", [x], first, x.shape, False, scratch=scratch)
            if dtype.bits == 8:
                return self.compute("cast", "cvt", [found], dtype, x.shape)
            return self.cast(found, dtype)
        source, target = x.dtype.lanes, dtype.lanes
        if target.kind == "i" and target.bits < (source.bits if source.kind == "i" else 32):
            # The low bytes are picked out of whole int32, so that the value wraps.
            x = x if source.kind == "i" else self.cast(self.cast(x, _FP32), _INT32)
            x = self.cast(x, _INT32) if x.dtype.bits == 64 and target.bits < 32 else x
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
            exact = op in (*COMPARISONS, "select", "maximum", "minimum", "abs")
            return DType.INT16 if op in _SHIFTS else _FP16 if exact else _FP32
        is_divided = dtype.bits < {"quotient": 64, "remainder": 32}.get(op, 0)
        return _FP32 if is_divided else dtype

    def apply(self, op: str, operands: Sequence[Held], dtype: DType) -> Held:
        shape, own = broadcast([x.shape for x in operands]) or (), operands[-1].dtype
        if self.in_registers:
            return self.compute(op, FUNCTIONS[op].mix, operands, dtype, shape, is_flat=True)
        if (lanes := self._lanes_for(op, own)) is not own:
            return self._in_lanes(op, operands, dtype, lanes)
        if op == "select":
            return self.select(operands, shape)
        if op in COMPARISONS:
            return self._compare(op, operands, shape)
        if op in ("fmax", "fmin"):
            return self._ignoring_nans(operands, shape)
        if op in ("remainder", "fmod"):
            return self._remainder(operands, shape)
        if op == "xor":  # As (a | b) & ~(a & b).
            either, both = (self._plain(x, operands, dtype, shape) for x in ("or", "and"))
            return self.compute(op, "not and", [both, either], dtype, shape)
        if op == "umulhi":
            blocks = [self.spread(x, shape) for x in operands]
            return self.by_element(op, blocks, dtype, shape, _NO_UMULHI)
        if own.bits == 64 and op not in _BITWISE:
            return self.by_element(op, self._whole(operands, shape), dtype, shape, INT64_WORK)
        if op in _SHIFTS and prod(operands[1].shape) > 1:
            blocks = [self.spread(x, shape) for x in operands]
            return self.by_element(op, blocks, dtype, shape, _SHIFT_BY_BLOCK)
        if op == "abs" and own.kind != "f":
            negated = self.compute(op, "not adds", operands, dtype, shape)
            return self.compute(op, "max", [*operands, negated], dtype, shape)
        if op in ("isinf", "signbit"):  # They test the bits against a block of masks.
            masks = self.spread(Held(None, own), shape)
            mix = FUNCTIONS[op].mix.replace("dup ", "")
            return self.compute(op, mix, [masks, *operands], dtype, shape)
        return self._plain(op, operands, dtype, shape)

    def _in_lanes(self, op: str, operands: Sequence[Held], dtype: DType, lanes: DType) -> Held:
        wide = [x if x.dtype is _BOOL else self.cast(x, lanes) for x in operands]
        found = self.apply(
            "div" if op == "quotient" else op, wide, _BOOL if dtype is _BOOL else lanes
        )
        if lanes is _FP16 and dtype is not _BOOL:
            return self.compute("cast", "cvt", [found], dtype, found.shape)
        result = self.cast(found, dtype)
        if dtype is DType.BF16:  # The next op that wants fp32 takes it unrounded.
            self._before_cast[result] = found
        return result

    def _whole(self, operands: Sequence[Held], shape: Shape) -> list[Held]:
        """For an instruction that takes scalars, but no rows or columns."""
        return [x if prod(x.shape) == 1 else self.spread(x, shape) for x in operands]

    def _operand(self, op: str, x: Held, is_first: bool, shape: Shape) -> Held:
        if prod(x.shape) == prod(shape) == 1 and x.buffer:
            return x
        if prod(x.shape) > 1:
            is_inline = op in _BROADCAST_INLINE and x.dtype is not _BOOL and x.dtype.bits < 64
            is_inline &= sum(a != b for a, b in zip(x.shape, shape, strict=True)) < 2
            return x if is_inline else self.spread(x, shape)
        if op in _BITWISE or (op == "div" and is_first):  # The compiler itself fills a block.
            return self._spread_here(x, shape)
        return x if op in (*_BROADCAST_INLINE, *_SHIFTS) else self.spread(x, shape)

    def _plain(self, op: str, operands: Sequence[Held], dtype: DType, shape: Shape) -> Held:
        function, mix = FUNCTIONS[op], FUNCTIONS[op].mix
        if any(prod(x.shape) == 1 < prod(shape) for x in operands):
            mix = _WITH_A_SCALAR.get(mix, mix)
        operands = [self._operand(op, x, n == 0, shape) for n, x in enumerate(operands)]
        blocks = [x for x in operands if prod(x.shape) > 1]
        in_place = op in _CONSUMING or not function.scratch
        scratch = self._for_columns(blocks, shape)
        if op == "div" and len(blocks) == 1:  # No instruction divides by a scalar.
            scratch += self.scratch(self.device.memory.block_bytes)
        for _ in range(function.scratch - (not in_place)):
            scratch += (self.buffer(operands[0].dtype, shape),)
        return self.compute(
            op, mix, operands, dtype, shape, in_place, scratch=scratch,
            is_flat=all(x.shape == shape for x in blocks), alike=_rows_among(blocks),
        )  # fmt: skip

    def _remainder(self, operands: Sequence[Held], shape: Shape) -> Held:
        (a, b), dtype = operands, operands[0].dtype
        if dtype.kind == "f":
            ratio = self._plain("floor", [self._plain("div", operands, dtype, shape)], dtype, shape)
            return self._plain(
                "sub", [a, self._plain("mul", [b, ratio], dtype, shape)], dtype, shape
            )
        divisors = self.spread(b, shape)  # They are tested for zero afterwards.
        why = INT64_WORK if dtype.bits == 64 else _INT_REMAINDER
        found = self.by_element("remainder", self._whole(operands, shape), dtype, shape, why)
        if dtype.bits == 64:
            is_zero = self._compare_by_element("remainder", [divisors], shape)
        else:
            is_zero = self.compute("eq", "cmps", [divisors], _BOOL, shape)
        return self.select([is_zero, found, Held(None, dtype)], shape)

    def select(self, operands: Sequence[Held], shape: Shape) -> Held:
        mask, choices = self.spread(operands[0], shape), self._whole(operands[1:], shape)
        dtype = choices[0].dtype
        if dtype is _BOOL:
            return self.compute("select", "and*3 not", [mask, *choices], dtype, shape, False)
        # An instruction with scratch is never in place, and only int64 needs none.
        scratch = self.scratch(2 * self.device.memory.block_bytes * (dtype.bits < 64))
        return self.compute(
            "select", "sel", [mask, *choices], dtype, shape, not scratch, scratch=scratch
        )

    def select_by_bytes(self, operands: Sequence[Held], shape: Shape) -> Held:
        """Between two int64 blocks. The mask is widened to int32 and fp16."""
        blocks, scratch = [self.spread(x, shape) for x in operands], self.scratch(6 * prod(shape))
        return self.compute("select", "sel", blocks, blocks[1].dtype, shape, False, scratch=scratch)

    def _compare(self, op: str, operands: Sequence[Held], shape: Shape) -> Held:
        a, b = operands
        if a.dtype is not _BOOL and a.dtype.kind != "f" and a.dtype.bits != 32:
            return self._compare_by_element(op, [self.spread(x, shape) for x in operands], shape)
        if a.dtype.kind != "f" and op not in ("eq", "ne"):  # As max(a, b) != a.
            other = a if op in ("lt", "ge") else b
            other = self.spread(other, shape)
            operands = [self._plain("maximum", operands, a.dtype, shape), other]
        return self.compute(op, "cmp", [self.spread(x, shape) for x in operands], _BOOL, shape)

    def _compare_by_element(self, op: str, blocks: Sequence[Held], shape: Shape) -> Held:
        """The scalar unit writes bytes, and the vector unit packs them into bits."""
        why = INT64_WORK if blocks[0].dtype.bits == 64 else _INT16_COMPARISON
        found = self.cast(self.by_element(op, blocks, DType.INT8, shape, why), _FP16)
        return self._compare("ne", [found, Held(None, _FP16)], shape)

    def is_not_zero(self, x: Held) -> Held:
        """Integers are tested as floats, which have a comparison with a scalar."""
        if x.dtype.bits > 8:
            return self.compute("ne", "cmps", [self.cast(x, _FP32)], _BOOL, x.shape)
        wide = self.cast(x, _FP16)
        zeros = self.once(("zeros", x.shape), partial(self.spread, Held(None, _FP16), x.shape))
        return self.compute("ne", "cmp", [wide, zeros], _BOOL, x.shape)

    def is_nan(self, block: Held) -> Held:
        make = partial(self.compute, "isnan", "cmp", [block], _BOOL, block.shape)
        return self.once(("isnan", block), make)

    def _ignoring_nans(self, operands: Sequence[Held], shape: Shape) -> Held:
        a_is_nan, b_is_nan = map(self.is_nan, [self.spread(x, shape) for x in operands])
        a, b = operands
        found = self._plain("maximum", operands, a.dtype, shape)
        return self.select([b_is_nan, a, self.select([a_is_nan, b, found], shape)], shape)


def _rows_among(blocks: Sequence[Held]) -> tuple[Buffer, ...]:
    return tuple(x.buffer for x in blocks if x.buffer and x.shape[-1] > 1)
