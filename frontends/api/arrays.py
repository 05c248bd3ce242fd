"""NumPy arrays as the tensors of a recording, and arrays that stand for shapes alone."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import parse_dtype
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.simulator.measured.recording import EagerCall, Recording, Stored
from ascendsim.simulator.measured.workload import Workload


class _NoValues(np.ndarray[Any, Any]):
    """One element, which all of an array repeats."""


def _owner(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def without_values(like: Spec) -> Array:
    element = _NoValues((1,), like.dtype.numpy)
    element[0] = 1
    return np.ndarray(like.shape, element.dtype, element, 0, (0,) * len(like.shape))


def has_values(array: Array) -> bool:
    return not isinstance(_owner(array), _NoValues)


def spec_of(given: Any) -> Any:
    return spec(given.shape, parse_dtype(given.dtype)) if isinstance(given, np.ndarray) else given


class ArrayRecorder:
    def __init__(self) -> None:
        self.recording = Recording("paddle", "the Paddle calls of a profile")
        self._storages: dict[int, tuple[weakref.ref[Array], int]] = {}

    def _stored(self, array: Array, existed: set[int]) -> Stored:
        owner = _owner(array)
        known = self._storages.get(id(owner))
        if known is None or known[0]() is not owner:
            known = weakref.ref(owner), self.recording.allocate(array.nbytes)
            self._storages[id(owner)] = known
            existed.add(known[1])
        return Stored(known[1], 0, array.nbytes, array.flags.c_contiguous or not has_values(array))

    def note(
        self, op: str, operands: Sequence[Any], keywords: Mapping[str, Any], result: Array
    ) -> None:
        workload = Workload(op, tuple(map(spec_of, operands)), tuple(keywords.items()), Options())
        arrays = (x for x in operands if isinstance(x, np.ndarray))
        reads = tuple(self._stored(x, self.recording.inputs) for x in arrays)
        self.recording.calls.append(EagerCall(op, workload, reads, (self._stored(result, set()),)))
