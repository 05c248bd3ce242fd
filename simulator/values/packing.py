"""Elements of 4 bits lie two to a byte in torch and on the chip, and one to a byte here."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape


class Unpacked(np.ndarray):
    """A copy of a caller's packed bytes, which remembers them so that a kernel can write them."""

    packed: Array | None = None  # None in an array that was derived from one.


def doubled(shape: Shape) -> Shape:
    """The shape of the elements in packed bytes of `shape`."""
    *outer, last = shape or (1,)
    return (*outer, 2 * last)


def unpacked(packed: Array, dtype: DType, shape: Shape | None = None) -> Array:
    """`packed` are uint8. Pairs lie along the last axis, the first in the low half of its byte."""
    array = np.empty(shape or doubled(packed.shape), dtype.numpy).view(Unpacked)
    array.packed = packed
    _read(array, packed)
    return array


def packed_bytes(array: Array) -> Array | None:
    return array.packed if isinstance(array, Unpacked) else None


def _codes(array: Array) -> Array:
    return np.asarray(array).reshape(-1).view(np.uint8)


def _read(array: Array, packed: Array) -> None:
    codes, pairs = _codes(array), packed.reshape(-1)
    codes[::2], codes[1::2] = pairs & 0xF, pairs[: len(codes) // 2] >> 4


def _write(array: Array, packed: Array) -> None:
    codes = _codes(array)
    pairs = codes[::2] & 0xF
    pairs[: len(codes) // 2] |= codes[1::2] << 4
    packed[...] = pairs.reshape(packed.shape)


def is_writeable(array: Array) -> bool:
    packed = packed_bytes(array)
    return bool((array if packed is None else packed).flags.writeable)


@contextmanager
def in_step(arrays: Sequence[Array], written: Collection[int]) -> Iterator[None]:
    """Around a kernel's run. The bytes are read anew, since a captured launch runs later."""
    copies = {n: packed for n, x in enumerate(arrays) if (packed := packed_bytes(x)) is not None}
    for number, packed in copies.items():
        _read(arrays[number], packed)
    yield
    for number in copies.keys() & written:
        _write(arrays[number], copies[number])
