"""The data on which two kernels are compared. It is made only where a run reaches."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.program import Array

_PATTERN_ELEMENTS = 100_003  # A prime, so that no block or row repeats another.
_RUN_ELEMENTS, _HALVINGS = 16, 6  # Each run has a size of its own, so that grouping shows.
_PAGE_BYTES = 1 << 18
# As a share of the number. Even a short sum in fp32 is off by several of its true last places.
LAST_PLACES = {DType.FP32: 2.0**-18, DType.FP16: 2.0**-10, DType.BF16: 2.0**-7}


@lru_cache(maxsize=32)
def _pattern(dtype: DType, seed: int, power: int) -> Array:
    random = np.random.default_rng(seed)
    sizes = 0.5 ** random.integers(0, _HALVINGS, _PATTERN_ELEMENTS // _RUN_ELEMENTS + 1)
    found: Array = random.uniform(-1, 1, _PATTERN_ELEMENTS)
    found *= sizes.repeat(_RUN_ELEMENTS)[:_PATTERN_ELEMENTS]
    if dtype.kind == "f":
        found *= 2.0**power
    elif power:
        found = (np.abs(found) if dtype.kind == "u" else found) * min(2**power, dtype.limits[1])
    else:
        found = random.integers(0, 2, _PATTERN_ELEMENTS)
    return found.astype(dtype.numpy).view(np.uint8)


def _nudged(data: Array, dtype: DType) -> Array:
    """Each float moves by up to half a last place, and is rounded again."""
    if len(data) % dtype.size_bytes:  # Tensors of several types share it.
        return data
    values = data.view(dtype.numpy)
    shifts = np.resize(_pattern(DType.BOOL, 0, 0) - np.float32(0.5), len(values))
    with np.errstate(all="ignore"):
        moved = widened(values) * (1 + shifts * LAST_PLACES[dtype])
        return np.asarray(moved.astype(dtype.numpy).view(np.uint8))


@dataclass(frozen=True)
class Filling:
    """What one argument holds: the caller's own bytes, or random numbers up to 2**power.

    With a power of 0, integers are only 0 or 1, which will do as indices and as flags.
    """

    dtype: DType
    size_bytes: int
    seed: int
    own: Array | None = field(default=None, compare=False)
    steers: bool = False  # Its values decide the kernel's course, so they must stay.
    power: int = 0
    is_nudged: bool = False

    def between(self, start: int, stop: int) -> Array:
        if self.own is not None:
            found = self.own[start:stop]
        else:
            pattern = _pattern(self.dtype, self.seed, self.power)
            found = np.resize(np.roll(pattern, -start), stop - start)
        return _nudged(found, self.dtype) if self.is_nudged else found


class Pages:
    """An argument's memory in one run. A page takes no room until it is filled."""

    def __init__(self, filling: Filling, is_written: bool) -> None:
        own = None if is_written or filling.is_nudged else filling.own
        self.data = np.zeros(filling.size_bytes, np.uint8) if own is None else own
        self._filling = filling
        self._is_filled = np.full(-(-filling.size_bytes // _PAGE_BYTES), own is not None)

    def _range(self, page: int) -> tuple[int, int]:
        return page * _PAGE_BYTES, min((page + 1) * _PAGE_BYTES, len(self.data))

    @property
    def filled(self) -> list[tuple[int, int]]:
        return list(map(self._range, np.flatnonzero(self._is_filled).tolist()))

    def fill(self, starts: Array, size_bytes: int) -> None:
        """So many bytes from each start on."""
        if self._is_filled.all():
            return
        firsts = starts // _PAGE_BYTES
        lasts = (starts + size_bytes - 1) // _PAGE_BYTES
        for first, last in set(zip(firsts.tolist(), lasts.tolist(), strict=True)):
            for page in range(max(0, first), min(last + 1, len(self._is_filled))):
                if not self._is_filled[page]:
                    start, stop = self._range(page)
                    self.data[start:stop] = self._filling.between(start, stop)
                    self._is_filled[page] = True
