"""The instructions of loads and stores, by what their addresses and masks turned out to be."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Literal

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import SCALAR, ScalarWork
from ascendsim.ops.ir.tensors import with_extent
from ascendsim.ops.stacks.triton.code.statements import Access, Code, Statement
from ascendsim.ops.stacks.triton.compiler.machine import Buffer, Held
from ascendsim.ops.stacks.triton.compiler.reductions import interleave
from ascendsim.ops.stacks.triton.compiler.vector import VectorWriter
from ascendsim.ops.stacks.triton.compiler.writer import ELEMENT_NS

# One transfer; one with a stride on its last axis; one for each row; or a loop over the elements.
Pattern = Literal["dense", "strided", "rows", "elements"]

_ROW_ALIGNMENT_BYTES = 32  # The adapter moves irregular rows whole only if they are multiples.
_IRREGULAR = (
    "Its addresses along the last axis are not evenly spaced, or its rows no multiple of 32 bytes. "
    "Load whole rows, and pick from them with tl.gather."
)
_SCATTERED = "Its addresses along the last axis are not evenly spaced. Store whole rows."
_STRIDED = "Its last axis has a stride, so each element is a transfer's row. Load or store the \
block with its contiguous axis last, and use tl.trans."


def last_axis(access: Access) -> int:
    """The last that has more than one element, or -1."""
    return max([-1, *(axis for axis, extent in enumerate(access.shape) if extent > 1)])


def pattern_of(access: Access, code: Code) -> Pattern:
    if (axis := last_axis(access)) < 0:
        return "dense"
    if access.scattered and access.scattered.shape[axis] > 1:
        return "elements"
    step = code.constant(access.strides[axis])
    if access.scattered:
        is_whole = access.dtype.bytes_of(access.shape[axis]) % _ROW_ALIGNMENT_BYTES == 0
        return "rows" if is_whole and step == access.dtype.size_bytes else "elements"
    if step is not None and step <= 0:
        return "dense" if step == 0 else "elements"
    return "dense" if step == access.dtype.size_bytes else "strided"


def _is_one_run(access: Access, code: Code) -> bool:
    """Whether its rows follow one another in memory, and none is cut short."""
    run = access.dtype.size_bytes
    for axis in reversed(range(len(access.shape))):
        if access.shape[axis] > 1 and code.constant(access.strides[axis]) != run:
            return False
        if axis and code.constant(access.box.highs[axis]) != access.shape[axis]:
            return False
        run *= access.shape[axis]
    return True


def has_whole_rows(access: Access, code: Code) -> bool:
    axis = last_axis(access)
    return bool(code.constant(access.box.highs[axis]) == access.shape[axis])


def _stored_in_pairs(code: Code) -> dict[Statement, Statement]:
    """Two stores in a row, of the even and the odd elements of a block. Each with the other."""
    pairs: dict[Statement, Statement] = {}
    for scope in code.scope.with_inner():
        stores = (x for x in scope.statements if x.op == "store" and not x.detail.mask)
        halves = [x for x in stores if _step(x.detail, code) == 2 * x.detail.dtype.size_bytes]
        for first, second in zip(halves[::2], halves[1::2], strict=False):
            if (first.detail.shape, first.detail.strides) == (
                second.detail.shape,
                second.detail.strides,
            ):
                pairs |= {first: second, second: first}
    return pairs


def _step(access: Access, code: Code) -> int | None:
    """In bytes, if its last axis has a stride that is known when it is compiled."""
    is_strided = pattern_of(access, code) == "strided"
    return code.constant(access.strides[last_axis(access)]) if is_strided else None


class TransferWriter:
    def __init__(self, code: Code, writer: VectorWriter) -> None:
        self._code, self._writer = code, writer
        self._pairs, self._first_of_pair = _stored_in_pairs(code), dict[Statement, Held]()

    def _moved(
        self,
        statement: Statement,
        pipe: str,
        reads: Sequence[Held],
        write: Buffer | None,
        **how: object,
    ) -> None:
        access = statement.detail
        is_flat = pipe == SCALAR or _is_one_run(access, self._code)
        self._writer.emit(
            statement.op, pipe, reads, write, access=statement, is_flat=is_flat, **how
        )

    def load(
        self,
        statement: Statement,
        indices: Sequence[Held],
        mask: Held | None,
        other: Held | None,
    ) -> Held:
        """`indices` are the blocks from which the scalar unit works scattered addresses out."""
        access, writer = statement.detail, self._writer
        dtype, shape, pattern = access.dtype, access.shape, pattern_of(access, self._code)
        step = _step(access, self._code)
        # In a kernel with a dot, the adapter turns such a block round instead of spreading it.
        is_turned = self._code.uses_cube and len(shape) > 1
        if pattern == "elements" and not (mask or has_whole_rows(access, self._code)):
            counted = writer.compute("arange", "dup adds", (), DType.INT32, shape)
            mask = writer.apply("lt", [counted, Held(None, DType.INT32)], DType.BOOL)
        block = writer.buffer(dtype, shape)
        if pattern == "elements":  # An address that is computed lies near the last, and is cached.
            work = ScalarWork("scalar.gm_read_ns" if indices else ELEMENT_NS, prod(shape))
            self._moved(statement, SCALAR, indices, block, work=(work,), turns_scalar=_IRREGULAR)
        elif step == 2 * dtype.size_bytes and has_whole_rows(access, self._code):
            # Both of each pair are loaded, and then parted.
            block.shape = with_extent(shape, last_axis(access), 2 * shape[last_axis(access)])
            self._moved(statement, "MTE2", (), block)
        else:
            is_strided = pattern == "strided"
            self._moved(
                statement, "MTE2", indices, block, spreads=is_strided and not is_turned,
                turns_scalar=_STRIDED * is_strided,
            )  # fmt: skip
        found = Held.of(block)
        if step and not (writer.in_registers or is_turned):
            found = writer.compute(
                "deinterleave", "gather", [found._replace(shape=())], dtype, shape, False
            )
        if mask:
            return writer.apply("select", [mask, found, other or Held(None, dtype)], dtype)
        return found

    def is_scatter(self, access: Access) -> bool:
        return (
            bool(access.mask and access.scattered) or pattern_of(access, self._code) == "elements"
        )

    def scatter(self, statement: Statement, reads: Sequence[Held]) -> None:
        """The scalar unit works each element's address, mask and value out of `reads`."""
        work = (ScalarWork("scalar.gm_write_ns", prod(statement.detail.shape)),)
        staged = self._writer.scratch(self._writer.device.memory.block_bytes)  # One element.
        self._moved(
            statement, SCALAR, reads, None, work=work, scratch=staged, turns_scalar=_SCATTERED
        )

    def store(
        self, statement: Statement, data: Held, indices: Sequence[Held], mask: Held | None
    ) -> None:
        access, writer = statement.detail, self._writer
        pattern, shape = pattern_of(access, self._code), access.shape
        if data.buffer or not mask or statement.op != "store":  # A select takes a scalar.
            data = writer.spread(data, shape)
        if access.dtype is DType.BOOL:
            data = writer.cast(data, DType.INT8)
        if statement in self._pairs and not mask:  # The two are interleaved, and stored as one.
            if first := self._first_of_pair.pop(self._pairs[statement], None):
                both = interleave(writer, [first, data], (*shape, 2))
                self._moved(statement, "MTE3", [both], None)
            else:
                self._first_of_pair[statement] = data
            return
        if mask:  # The block is read, merged and written back. An atomic adds zeros instead.
            old = Held(None, data.dtype)
            if statement.op == "store":
                old = Held.of(writer.buffer(data.dtype, shape))
                self._moved(statement, "MTE2", indices, old.buffer, spreads=pattern == "strided")
            data = writer.apply("select", [mask, data, old], data.dtype)
        is_strided = pattern == "strided"
        self._moved(
            statement, "MTE3", [data, *indices], None, spreads=is_strided,
            turns_scalar=_STRIDED * is_strided,
        )  # fmt: skip
