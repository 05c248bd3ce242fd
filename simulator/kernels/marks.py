"""A number for each element of a storage, such as which task wrote it last."""

from __future__ import annotations

from math import prod

import numpy as np

from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Indexed, View

UNMARKED = 0


class Marks:
    """It is one number until a part of the storage is marked differently from the rest."""

    def __init__(self, size_bytes: int, element_bytes: int) -> None:
        self.elements, self.element_bytes = size_bytes // element_bytes, element_bytes
        self._uniform = UNMARKED
        self._each: Array | None = None

    def _is_whole(self, view: View) -> bool:
        """One that is indexed by data, or of another dtype, is taken for the whole storage."""
        if isinstance(view, Indexed) and view.lookups:
            return True
        return view.dtype.size_bytes != self.element_bytes or prod(view.shape) >= self.elements

    def _window(self, each: Array, view: View) -> Array:
        if self._is_whole(view):
            return each
        return np.ndarray(
            view.shape, np.int32, each, 4 * view.offset, [4 * n for n in view.strides]
        )

    def mark(self, view: View, number: int) -> None:
        if self._is_whole(view):
            self._uniform, self._each = number, None
            return
        if self._each is None:
            self._each = np.zeros(self.elements, np.int32)  # Untouched pages cost no memory.
            if self._uniform:
                self._each.fill(self._uniform)
        self._window(self._each, view)[...] = number

    def found(self, view: View) -> list[int]:
        """The different marks on `view`."""
        if self._each is None:
            return [self._uniform]
        marks = self._window(self._each, view)
        if (lowest := int(marks.min())) == marks.max():
            return [lowest]
        flat = marks.reshape(-1)
        return [int(flat[0]), *set(flat[1:][flat[1:] != flat[:-1]].tolist())]

    def unmarked_share(self, view: View) -> float:
        if self._each is None:
            return float(self._uniform == UNMARKED)
        marks = self._window(self._each, view)
        return 1 - int(np.count_nonzero(marks)) / marks.size
