"""Loads, stores and atomics, through pointers, block pointers and descriptors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import nan
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import excerpt, need
from ascendsim.ops.ir.tensors import Shape, broadcast, with_extent
from ascendsim.ops.stacks.triton.code.addresses import Addresses
from ascendsim.ops.stacks.triton.code.statements import Access, Value
from ascendsim.triton.language import shapes
from ascendsim.triton.language.tensors import (
    as_value,
    axis_of,
    builder,
    logical_and,
    tensor,
    to_tensor,
    truth,
    warn_of_release,
    whole_numbers,
)
from ascendsim.triton.language.types import dtype, pointer_type

__all__ = """
    advance atomic_add atomic_and atomic_cas atomic_max atomic_min atomic_or atomic_xchg atomic_xor
    index_select_simd load load_tensor_descriptor make_block_ptr make_tensor_descriptor store
    store_tensor_descriptor
""".split()


@dataclass(frozen=True, eq=False)
class BlockPointer:
    base: tensor
    extents: tuple[tensor, ...]  # Of the whole tensor.
    strides: tuple[tensor, ...]
    offsets: tuple[tensor, ...]
    block_shape: Shape
    order: Shape  # Its axes from the fastest on.

    @property
    def dtype(self) -> dtype:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Sequence[Any]) -> BlockPointer:
        need(len(offsets) == len(self.offsets), "advance takes an offset for each axis.")
        moved = (old + x for old, x in zip(self.offsets, _wide(offsets), strict=True))
        return replace(self, offsets=tuple(moved))

    def layout(self) -> list[int]:
        """The order of its axes in the transfer. The compiler trusts `order`, right or wrong."""
        return list(self.order[::-1])

    def spelt_out(self, checked: Any) -> tuple[tensor, tensor | None]:
        """Its pointers and its mask, in the order of `layout`."""
        rank, pointers, bounds = len(self.order), self.base, []
        checked = [
            axis_of(x, rank) for x in whole_numbers([checked or ()] if checked != 0 else [0])
        ]
        for place, axis in enumerate(self.layout()):
            along = shapes.arange(0, extent := self.block_shape[axis]) + self.offsets[axis]
            along = shapes.reshape(along, with_extent((1,) * rank, place, extent))
            pointers = pointers + along * self.strides[axis]
            bounds += [along >= 0, along < self.extents[axis]] if axis in checked else []
        return pointers, reduce(logical_and, bounds) if bounds else None


def _wide(given: Any) -> tuple[tensor, ...]:
    items = given if isinstance(given, tuple | list) else [given]
    return tuple(tensor(builder().reshape(as_value(x, DType.INT64), ())) for x in items)


def make_block_ptr(
    base: tensor, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any
) -> BlockPointer:
    parts = (
        *map(_wide, (shape, strides, offsets)),
        *(whole_numbers([x]) for x in (block_shape, order)),
    )
    need(len(set(map(len, parts))) == 1, "a block pointer takes one of each for every axis.")
    need(
        sorted(whole_numbers([order])) == list(range(len(parts[0]))),
        f"{order} is no order of its axes.",
    )
    return BlockPointer(_pointer(base), *parts)  # type: ignore[arg-type]


def advance(base: BlockPointer, offsets: Sequence[Any]) -> BlockPointer:
    return base.advance(offsets)


def _pointer(given: Any) -> tensor:
    need(isinstance(given, tensor) and given.is_pointer, f"{excerpt(given)} is no pointer.")
    return given  # type: ignore[no-any-return]


def _access(pointer: Any, mask: Any, data: Any, writes: bool = True) -> tuple[Access, dtype]:
    """With the type of what it points at."""
    pointer, write = _pointer(pointer), builder()
    assert isinstance(pointer.dtype, pointer_type)
    element = pointer.dtype.element_ty
    held = DType.INT8 if element.is_int1() else element.held_as
    if isinstance(mask, tensor) and not (mask.dtype.is_int1() or mask.was_bool):
        warn_of_release(f"a mask of {mask.dtype}. Compare it, as in mask != 0.")
    mask = None if mask is None else truth(mask).handle
    data = None if data is None else as_value(truth(data) if element.is_int1() else data, held)
    others = [x.shape for x in (mask, data) if x]
    shape = pointer.shape or broadcast([(), *others]) or ()
    need(pointer.shape or shape.count(1) == len(shape), "a block needs a block of pointers.")
    access = Addresses(write).access(held, write.broadcast(pointer.handle, shape), mask, writes)
    if data and data.shape:
        data = write.broadcast(data, shape)
    return replace(access, data=data, fills=mask is not None), element


def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    care_padding: bool = True,
) -> tensor:
    if isinstance(pointer, BlockPointer):
        need(mask is None and other is None, "a block pointer takes boundary_check, and no mask.")
        pointers, mask = pointer.spelt_out(boundary_check)
        other = nan if padding_option == "nan" and mask is not None else None
        order = pointer.layout()
        found = _load(pointers, mask, other, is_transposed=order != sorted(order))
        return shapes.permute(found, [order.index(n) for n in sorted(order)])
    need(mask is not None or other is None, "`other` needs a mask. Give one, or leave it out.")
    return _load(pointer, mask, other, care_padding or other is not None)


def _load(
    pointer: Any, mask: Any, other: Any, fills: bool = True, is_transposed: bool = False
) -> tensor:
    access, element = _access(pointer, mask, other, writes=False)
    if access.data and builder().unbroadcast(access.data).shape and not access.mask:
        warn_of_release("a block as `other`. Load with a number there, and use tl.where.")
    access = replace(access, fills=access.fills and fills, is_transposed=is_transposed)
    found = builder().pure("load", access.operands, access.dtype, access.shape, access, True)
    return tensor(found, None if element.is_int1() else element, was_bool=element.is_int1())


def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if isinstance(pointer, BlockPointer):
        need(mask is None, "a block pointer takes boundary_check, and no mask.")
        value = shapes.permute(shapes.broadcast_to(value, pointer.block_shape), pointer.layout())
        pointer, mask = pointer.spelt_out(boundary_check)
    access, _ = _access(pointer, mask, to_tensor(value))
    builder().emit("store", access.operands, (), access)


def _update(combine: str, pointer: Any, value: Any, mask: Any, expected: Any = None) -> tensor:
    access, _ = _access(pointer, mask, value)
    if expected is not None:
        access = replace(access, expected=as_value(expected, access.dtype))
    access, old = replace(access, combine=combine), Value(access.dtype, access.shape)
    builder().emit("atomic", access.operands, [old], access)
    return tensor(old)


def _atomic(combine: str) -> Callable[..., tensor]:
    def function(
        pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
    ) -> tensor:
        return _update(combine, pointer, val, mask)

    return function


atomic_add, atomic_max, atomic_min = map(_atomic, ("add", "maximum", "minimum"))
atomic_and, atomic_or, atomic_xor, atomic_xchg = map(_atomic, ("and", "or", "xor", "exchange"))


def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> tensor:
    return _update("compare_exchange", pointer, val, None, cmp)


class TensorDescriptor(BlockPointer):
    """A block pointer that is given its offsets at each access, and always checks its bounds."""

    @property
    def dtype(self) -> dtype:
        return self.base.dtype.element_ty  # type: ignore[no-any-return]

    def load(self, offsets: Any) -> tensor:
        return load(replace(self, offsets=_wide(offsets)), boundary_check=self.order)

    def store(self, offsets: Any, value: Any) -> None:
        store(replace(self, offsets=_wide(offsets)), value, boundary_check=self.order)


def make_tensor_descriptor(base: tensor, shape: Any, strides: Any, block_shape: Any) -> Any:
    rank = len(block_shape)
    made = make_block_ptr(base, shape, strides, [0] * rank, block_shape, list(range(rank))[::-1])
    return TensorDescriptor(**vars(made))


def load_tensor_descriptor(desc: TensorDescriptor, offsets: Any) -> tensor:
    return desc.load(offsets)


def store_tensor_descriptor(desc: TensorDescriptor, offsets: Any, value: Any) -> None:
    desc.store(offsets, value)


def index_select_simd(
    src: tensor, dim: int, index: tensor, src_shape: Any, src_offset: Any, read_shape: Any
) -> tensor:
    """Rows of a dense tensor. Along the other axes, what lies beyond it is left out."""
    rank, pointers, bounds, stride = len(src_shape), src, [], 1
    for axis in reversed(range(rank)):
        is_picked = axis == axis_of(dim, rank)
        along = index if is_picked else shapes.arange(0, read_shape[axis]) + src_offset[axis]
        along = shapes.reshape(along, with_extent((1,) * rank, axis, along.numel))
        bounds += [] if is_picked else [along < src_shape[axis]]
        pointers, stride = pointers + along * stride, stride * src_shape[axis]
    return load(pointers, reduce(logical_and, bounds) if bounds else None)
