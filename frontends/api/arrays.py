"""NumPy arrays as the tensors of a trace, and arrays that stand for shapes alone."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ascendsim.api.path import result_of
from ascendsim.configs.dtypes import parse_dtype
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Spec, spec
from ascendsim.ops.ir.trace import Kernel, Launch, Storages, Stored, Trace
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.reports.results.result import Result
from ascendsim.simulator.schedule.launches import timed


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


class ArrayCall(NamedTuple):
    kernel: Kernel
    operands: Sequence[Array]
    result: Array


class ArrayRecorder:
    """Makes one trace of many calls. Arrays that share their memory lie in one storage."""

    def __init__(self, device: Device, options: Options) -> None:
        self._device, self._options, self._lock = device, options, threading.Lock()
        self.launches: list[Launch] = []
        self._storages = Storages()
        self._numbers: dict[int, tuple[weakref.ref[Array], int]] = {}  # By the id of their owner.
        self._kernels: dict[Hashable, Kernel] = {}
        self._listed: list[Result] = []
        self._settled = 1  # A single launch has its time already.

    def _stored(self, array: Array, existed: set[int]) -> Stored:
        owner = _owner(array)
        known = self._numbers.get(id(owner))
        if known is None or known[0]() is not owner:
            size_bytes = owner.nbytes if has_values(array) else array.nbytes
            known = self._numbers[id(owner)] = (
                weakref.ref(owner),
                self._storages.allocate(size_bytes),
            )
            existed.add(known[1])
        offset_bytes = byte_bounds(array)[0] - byte_bounds(owner)[0]
        is_dense = array.flags.c_contiguous or not has_values(array)
        return Stored(known[1], offset_bytes, array.nbytes, is_dense)

    def note(self, call: ArrayCall, listed: Result | None) -> None:
        """`listed` was timed as if the call stood alone, and `settle` will time it anew."""
        kernel, storages = call.kernel, self._storages
        with self._lock:
            kernel = self._kernels.setdefault((kernel.call, kernel.options), kernel)
            reads = tuple(self._stored(x, storages.inputs) for x in call.operands)
            # What no later call reads is taken to be a result that the caller needs.
            storages.results.difference_update(x.storage for x in reads)
            writes = (self._stored(call.result, storages.results),)
            self.launches.append(Launch(kernel, kernel.name, reads, writes))
            self._listed += [listed] if listed else []

    def trace(self) -> Trace:
        launches = tuple(self.launches)
        return Trace(
            "paddle", "the Paddle calls of a profile", self._options, launches, self._storages
        )

    def settle(self) -> None:
        with self._lock:
            if len(self._listed) <= self._settled:
                return
            together, self._settled = timed(self.trace(), self._device), len(self._listed)
            results: dict[int, Result] = {}
            for listed, launch, timing in zip(
                self._listed, self.launches, together.timings, strict=True
            ):
                if id(timing) not in results:
                    own = replace(together, trace=Trace.of(launch.kernel), timings=[timing])
                    judgement = Judgement(ok=True, compiles=False, findings=listed._run.findings)
                    results[id(timing)] = result_of(own, judgement, advises=False)
                listed._become(results[id(timing)])
