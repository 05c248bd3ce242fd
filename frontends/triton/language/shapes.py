"""Makes blocks, and rearranges them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir import tensors
from ascendsim.ops.ir.tensors import shape_text
from ascendsim.triton.language.tensors import (
    as_value,
    axis_of,
    builder,
    common,
    tensor,
    to_tensor,
    whole_numbers,
)
from ascendsim.triton.language.types import dtype as dtype_
from ascendsim.triton.language.types import need_dtype

__all__ = """
    arange broadcast broadcast_to cat expand_dims extract_slice flip full gather get_element
    insert_slice interleave join num_programs permute program_id ravel reshape set_element split
    swizzle2d trans view zeros zeros_like
""".split()


def _of_grid(op: str, axis: Any) -> tensor:
    (axis,) = whole_numbers([axis])
    need(axis in (0, 1, 2), f"a grid has the axes 0, 1 and 2, and no axis {axis}.")
    return tensor(builder().pure(op, (), DType.INT32, (), axis))


def program_id(axis: int) -> tensor:
    return _of_grid("program_id", axis)


def num_programs(axis: int) -> tensor:
    return _of_grid("num_programs", axis)


def arange(start: int, end: int) -> tensor:
    start, end = whole_numbers([start, end])
    need(0 <= start < end < 1 << 31, f"arange({start}, {end}) must rise from 0 or more.")
    return tensor(builder().pure("arange", (), DType.INT32, (end - start,), start))


def full(shape: Any, value: Any, dtype: dtype_) -> tensor:
    extents = whole_numbers([shape])
    need(all(n > 0 for n in extents), f"a block of {shape_text(extents)} has no elements.")
    scalar = as_value(value, need_dtype(dtype).held_as)
    need(scalar.elements == 1, "full takes one value, and no block.")
    return tensor(builder().broadcast(builder().reshape(scalar, ()), extents), dtype)


def zeros(shape: Any, dtype: dtype_) -> tensor:
    return full(shape, 0, dtype)


def zeros_like(input: tensor) -> tensor:
    return full(input.shape, 0, input.dtype)


def broadcast_to(input: Any, *extents: Any, shape: Any = None) -> tensor:
    block = to_tensor(input)
    return block.holding(builder().broadcast(block.handle, whole_numbers(extents or [shape])))


def broadcast(input: Any, other: Any) -> tuple[tensor, tensor]:
    a, b = to_tensor(input), to_tensor(other)
    shape = tensors.broadcast([a.shape, b.shape]) or a.shape
    return broadcast_to(a, shape), broadcast_to(b, shape)


def reshape(input: tensor, *extents: Any, shape: Any = None, can_reorder: bool = False) -> tensor:
    wanted = whole_numbers(extents or [shape])
    need(
        prod(wanted) == input.numel and all(n > 0 for n in wanted),
        f"a block of {shape_text(input.shape)} cannot be reshaped to {shape_text(wanted)}.",
    )
    return input.holding(builder().reshape(input.handle, wanted))


view = reshape


def ravel(x: tensor, can_reorder: bool = False) -> tensor:
    return reshape(x, x.numel)


def expand_dims(input: Any, axis: Any) -> tensor:
    input, axes = to_tensor(input), whole_numbers([axis])
    shape = list(input.shape)
    for new in sorted(axis_of(x, len(shape) + len(axes)) for x in axes):
        shape.insert(new, 1)
    return reshape(input, shape)


def permute(input: tensor, *order: Any, dims: Any = None) -> tensor:
    rank = len(input.shape)
    axes = tuple(axis_of(x, rank) for x in whole_numbers(order or [dims]))
    need(sorted(axes) == list(range(rank)), f"{axes} is no order of {rank} axes.")
    return input.holding(builder().permute(input.handle, axes))


def trans(input: tensor, *dims: Any) -> tensor:
    rank = len(input.shape)
    need(dims or rank >= 2, "trans needs a block of two axes, or their order.")
    return permute(input, *(dims or (*range(rank - 2), rank - 1, rank - 2)))


def flip(ptr: tensor, dim: int | None = -1) -> tensor:
    axis = axis_of(-1 if dim is None else dim, len(ptr.shape))
    return ptr.holding(builder().pure("flip", [ptr.handle], ptr.handle.dtype, ptr.shape, axis))


def cat(input: tensor, other: tensor, can_reorder: bool = False) -> tensor:
    need(len(input.shape) == len(other.shape) == 1, "cat takes blocks of one axis.")
    a, b = common([input, other])
    return tensor(builder().pure("concatenate", [a, b], a.dtype, (input.numel + other.numel,)))


def join(a: Any, b: Any) -> tensor:
    first, second = common(broadcast(a, b))
    return tensor(builder().pure("join", [first, second], first.dtype, (*first.shape, 2)))


def interleave(a: Any, b: Any) -> tensor:
    *outer, columns, _ = (joined := join(a, b)).shape if to_tensor(a).shape else (1, 2)
    return reshape(joined, *outer, 2 * columns) if to_tensor(a).shape else join(a, b)


def split(a: tensor) -> tuple[tensor, ...]:
    need(a.shape[-1:] == (2,), "split takes a block whose last axis has 2 elements.")
    write, shape = builder(), a.shape[:-1]
    return tuple(
        a.holding(write.pure("split", [a.handle], a.handle.dtype, shape, n)) for n in (0, 1)
    )


def gather(src: tensor, index: tensor, axis: int) -> tensor:
    axis = axis_of(axis, len(src.shape))
    others = [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in (src, index)]
    need(others[0] == others[1], "gather's index must have its source's extents, but on `axis`.")
    need(index.dtype.is_int(), f"gather's index holds integers, and not {index.dtype}.")
    operands = [src.handle, index.handle]
    return src.holding(
        builder().pure("gather", operands, src.handle.dtype, index.shape, axis, True)
    )


def _slice(
    op: str, blocks: Sequence[tensor], offsets: Sequence[Any], sizes: Any, strides: Any
) -> tensor:
    whole, detail = blocks[0], (whole_numbers([sizes]), whole_numbers([strides]))
    need(
        len(offsets) == len(detail[0]) == len(detail[1]) == len(whole.shape),
        f"a slice of {whole} needs an offset, a size and a stride for each axis.",
    )
    need(
        min(detail[0]) > 0 <= min(detail[1]),
        "a slice's sizes are positive, and no stride is negative.",
    )
    operands = [whole.handle, *(reshape(x, sizes).to(whole.dtype).handle for x in blocks[1:])]
    operands += [builder().reshape(as_value(x, DType.INT32), ()) for x in offsets]
    shape = whole.shape if blocks[1:] else detail[0]
    return whole.holding(builder().pure(op, operands, whole.handle.dtype, shape, detail, True))


def extract_slice(ful: tensor, offsets: Sequence[Any], sizes: Any, strides: Any) -> tensor:
    return _slice("extract_slice", [ful], offsets, sizes, strides)


def insert_slice(
    ful: tensor, sub: tensor, offsets: Sequence[Any], sizes: Any, strides: Any
) -> tensor:
    return _slice("insert_slice", [ful, sub], offsets, sizes, strides)


def get_element(src: tensor, indice: Sequence[Any]) -> tensor:
    ones = (1,) * len(src.shape)
    return reshape(extract_slice(src, indice, ones, ones), ())


def set_element(tensor: Any, indices: Any, values: Any) -> Any:
    """`indices` is a scalar, or a block with one for each axis."""
    indices, ones = to_tensor(indices), (1,) * len(tensor.shape)
    at = [get_element(indices, [n]) for n in range(indices.numel)] if indices.shape else [indices]
    return insert_slice(tensor, to_tensor(values), at, ones, ones)


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    """Renumbers a row-major grid so that each band of `size_g` rows is walked column by column."""
    number, band = to_tensor(i) * size_j + j, size_g * size_j
    first = number // band * size_g
    rows = (size_i - first).minimum(size_g)
    return first + number % band % rows, number % band // rows
