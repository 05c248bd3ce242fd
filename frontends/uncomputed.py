"""Remembers the arrays that launches would have written, had they computed values."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from zlib import crc32

import numpy as np

from ascendsim.ops.ir.program import Array

# Only lengths and tables steer a kernel. They are small, and are used soon after they are made.
_LARGEST_BYTES, _MOST_ARRAYS = 4 << 20, 64


class Uncomputed:
    def __init__(self) -> None:
        self.launches = 0
        self._arrays: deque[tuple[Array, int]] = deque(maxlen=_MOST_ARRAYS)

    def note_launch(self, written: Iterable[Array]) -> None:
        self.launches += 1
        self._arrays += ((x, crc32(x.tobytes())) for x in written if x.nbytes <= _LARGEST_BYTES)

    def holds(self, array: Array) -> bool:
        """Not once the script has put other values there."""
        return any(
            np.may_share_memory(array, own) and crc32(own.tobytes()) == checksum
            for own, checksum in self._arrays
        )
