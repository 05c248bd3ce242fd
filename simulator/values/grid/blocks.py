"""The values of statements that touch no memory.

The first axis of every array counts lanes, which are the programs that run together. It has
extent 1 where they all agree. So may any axis of a block that was broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.cube import rounded
from ascendsim.ops.ir.products import product_of
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.builder import constant_array
from ascendsim.ops.stacks.triton.code.functions import ELEMENTWISE, FUNCTIONS, elementwise_values
from ascendsim.ops.stacks.triton.code.statements import Statement

Combine = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
_HF32_MANTISSA_BITS = 10


def ranked(values: Array, rank: int) -> Array:
    """A scalar of each lane, made ready to broadcast against blocks."""
    return values if values.ndim > rank else values.reshape(-1, *(1,) * rank)


def full(values: Array, shape: Shape, lanes: int = 0) -> Array:
    wanted = (lanes or len(values), *shape)
    return values if values.shape == wanted else np.broadcast_to(ranked(values, len(shape)), wanted)


def evaluate(statement: Statement, operands: Sequence[Array]) -> Array:
    op, result = statement.op, statement.results[0]
    if op in ELEMENTWISE:
        if rank := len(result.shape):
            operands = [ranked(x, rank) for x in operands]
        return elementwise_values(op, operands, result.dtype, statement.detail)
    if op == "constant":
        return np.asarray(constant_array(statement.detail, result.dtype))
    if op == "broadcast":
        return ranked(operands[0], len(result.shape))
    whole = [full(x, value.shape) for x, value in zip(operands, statement.operands, strict=True)]
    return np.asarray(_SHAPED[op](statement, *whole)).astype(result.dtype.numpy, copy=False)


def _wide(values: Array) -> Array:
    return values if values.dtype.kind in "iub" else widened(values)


def _together(*arrays: Array) -> list[Array]:
    lanes = max(map(len, arrays))
    return [full(x, x.shape[1:], lanes) for x in arrays]


def _reduce(statement: Statement, values: Array) -> Array:
    fold, wide = statement.detail, _wide(values)
    reducer: Any = FUNCTIONS[fold.function].compute
    return np.asarray(reducer.reduce(wide, axis=fold.axis + 1, dtype=wide.dtype))


def _scan(statement: Statement, values: Array) -> Array:
    fold, wide = statement.detail, _wide(values)
    reducer: Any = FUNCTIONS[fold.function].compute
    turned = (fold.axis + 1,) * fold.reverse
    found: Array = reducer.accumulate(np.flip(wide, turned), fold.axis + 1, wide.dtype)
    return np.flip(found, turned)


def _arg_reduce(statement: Statement, values: Array) -> Array:
    """With `reverse`, the last of equals wins."""
    axis, function, reverse = statement.detail
    find = np.argmax if function == "maximum" else np.argmin
    found = find(np.flip(_wide(values), (axis + 1,) * reverse), axis + 1)
    return np.asarray(values.shape[axis + 1] - 1 - found if reverse else found)


def _dot(statement: Statement, a: Array, b: Array, start: Array | None = None) -> Array:
    if a.dtype.kind in "iub":  # float64 holds every sum exactly, and has a fast product.
        product = product_of(a.astype(np.float64), b.astype(np.float64)).astype(np.int64)
    elif statement.detail == "hf32":
        product = product_of(rounded(a, _HF32_MANTISSA_BITS), rounded(b, _HF32_MANTISSA_BITS))
    else:
        product = product_of(widened(a), widened(b))
    return np.asarray(product if start is None else product + _wide(start))


def _sort(statement: Statement, values: Array) -> Array:
    axis, descending = statement.detail
    return np.flip(np.sort(_wide(values), axis + 1), (axis + 1,) * descending)


def _within(indices: Array, extent: int, what: str) -> Array:
    if indices.min() < 0 or indices.max() >= extent:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise InputError(
            f"{what} reaches index {wrong} of an axis of {extent}, so the chip would use "
            "another buffer's bytes. Keep it inside the block."
        )
    return indices


def _gather(statement: Statement, source: Array, indices: Array) -> Array:
    axis = statement.detail + 1
    indices = _within(indices, source.shape[axis], "this gather").astype(np.intp)
    return np.take_along_axis(source, indices, axis)


def _window(statement: Statement, block: Array, offsets: Sequence[Array]) -> tuple[Any, ...]:
    """The index of a slice in `block`."""
    sizes, steps = statement.detail
    axes = list(zip(offsets, sizes, steps, block.shape[1:], strict=True))
    if all(len(x) == 1 for x in offsets) and all(steps):
        index = [
            slice(at := x.item(), at + (size - 1) * step + 1, step) for x, size, step, _ in axes
        ]
        if all(x.start >= 0 and x.stop <= n for x, n in zip(index, block.shape[1:], strict=True)):
            return slice(None), *index
    spread = (
        _within(ranked(first, len(sizes)) + along * step, extent, "this slice")
        for along, (first, _, step, extent) in zip(
            np.indices(sizes, sparse=True), axes, strict=True
        )
    )
    return ranked(np.arange(len(block)), len(sizes)), *spread


def _extract_slice(statement: Statement, block: Array, *offsets: Array) -> Array:
    return np.asarray(block[_window(statement, block, offsets)])


def insert_slice(
    statement: Statement, block: Array, part: Array, *offsets: Array, in_place: bool = False
) -> Array:
    lanes = max(map(len, (block, part, *offsets)))
    result = (
        block if in_place and len(block) == lanes else full(block, block.shape[1:], lanes).copy()
    )
    result[_window(statement, result, offsets)] = ranked(part, result.ndim - 1)
    return result


def _histogram(statement: Statement, values: Array) -> Array:
    bins, lanes = statement.results[0].shape[0], len(values)
    values = values.reshape(lanes, -1).astype(np.int64)
    counted = (values + bins * np.arange(lanes)[:, None])[(values >= 0) & (values < bins)]
    return np.bincount(counted, minlength=lanes * bins).reshape(lanes, bins)


_SHAPED: dict[str, Callable[..., Array]] = {
    "arange": lambda s: s.detail + np.arange(s.results[0].elements)[None],
    "reshape": lambda s, x: x.reshape(len(x), *s.results[0].shape),
    "permute": lambda s, x: x.transpose(0, *(axis + 1 for axis in s.detail)),
    "flip": lambda s, x: np.flip(x, s.detail + 1),
    "join": lambda s, a, b: np.stack(_together(a, b), -1),
    "split": lambda s, x: x[..., s.detail],
    "concatenate": lambda s, a, b: np.concatenate(_together(a, b), 1),
    "reduce": _reduce,
    "scan": _scan,
    "arg_reduce": _arg_reduce,
    "dot": _dot,
    "sort": _sort,
    "gather": _gather,
    "extract_slice": _extract_slice,
    "insert_slice": insert_slice,
    "histogram": _histogram,
}


def fold_with(statement: Statement, operands: Sequence[Array], combine: Combine) -> list[Array]:
    """A reduce or a scan by the kernel's own function, which is given flat arrays."""
    axis, _, reverse = statement.detail
    blocks = _together(*(full(x, statement.operands[0].shape) for x in operands))
    rows = [np.moveaxis(x, axis + 1, 0)[:: -1 if reverse else 1] for x in blocks]

    def combined(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        found = combine([x.ravel() for x in left], [x.ravel() for x in right])
        return [np.broadcast_to(x, left[0].size).reshape(left[0].shape) for x in found]

    if statement.op == "reduce":
        while (count := len(rows[0])) > 1:
            pairs = combined([x[: count - 1 : 2] for x in rows], [x[1::2] for x in rows])
            rows = [
                np.concatenate([x, old[count // 2 * 2 :]])
                for x, old in zip(pairs, rows, strict=True)
            ]
        return [x[0] for x in rows]
    rows = [x.copy() for x in rows]
    for n in range(1, len(rows[0])):  # In order, as the chip's scalar unit does it.
        for row, new in zip(
            rows, combined([x[n - 1] for x in rows], [x[n] for x in rows]), strict=True
        ):
            row[n] = new
    return [np.moveaxis(x[:: -1 if reverse else 1], 0, axis + 1) for x in rows]
