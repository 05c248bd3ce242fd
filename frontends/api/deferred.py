"""Launches whose values are computed only when something reads them.

A launch may wait here only if every access to what it writes is announced first, which the
stand-in NPU can promise for its tensors. Whoever touches memory calls `before_access`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from ascendsim.ops.ir.program import Array
from ascendsim.simulator.values.packing import packed_bytes

# A waiting launch keeps its outputs alive. Past either limit the oldest one is computed.
_MOST_LAUNCHES, _MOST_BYTES = 1024, 8 << 30

Compute = Callable[[Mapping[str, Array]], object]


class Span(NamedTuple):
    """A range of this machine's memory."""

    address: int
    size_bytes: int

    @classmethod
    def of(cls, array: Array) -> Span:
        packed = packed_bytes(array)
        held = array if packed is None else packed
        return cls(held.ctypes.data, held.nbytes)

    def bytes(self, owner: object) -> Array:
        """As an array, which keeps the `owner` of that memory alive."""
        interface = {"shape": (self.size_bytes,), "typestr": "|u1", "data": (self.address, False)}
        held = SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner)
        return np.asarray(held) if self.size_bytes else np.zeros(0, np.uint8)

    def meets(self, others: Iterable[Span]) -> bool:
        end = self.address + self.size_bytes
        return any(start < end and self.address < start + size for start, size in others)


@dataclass(eq=False)
class _Waiting:
    compute: Compute
    arrays: dict[str, Array]
    writes: list[Span]
    reads: dict[str, Span]  # The inputs that still lie in the script's own memory.
    copied_bytes: int = 0

    def detach(self, name: str) -> None:
        """Takes a copy of an input, so that the script may change the original."""
        self.arrays[name] = self.arrays[name].copy()
        self.copied_bytes += self.reads.pop(name).size_bytes


class Deferred:
    def __init__(self) -> None:
        self._waiting: list[_Waiting] = []  # In the order of their launches.
        self.is_watched: Callable[[Any], bool] = lambda tensor: False
        self.is_paused = False

    def __len__(self) -> int:
        return len(self._waiting)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the simulator's own work, such as binding a launch's operands. None of it counts
        as an access."""
        outer, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = outer

    def put_off(
        self,
        compute: Compute,
        arrays: Mapping[str, Array],
        written: Collection[str],
        watched: Collection[str],
    ) -> None:
        """`written` and `watched` are names among `arrays`. All that is written must be watched."""
        spans = {name: Span.of(array) for name, array in arrays.items()}
        writes = [spans.pop(name) for name in written]
        launch = _Waiting(compute, dict(arrays), writes, spans)
        for name in spans.keys() - set(watched):
            self.before_access([spans[name]], may_write=False)
            launch.detach(name)
        self._waiting.append(launch)
        while len(self._waiting) > _MOST_LAUNCHES or self._held_bytes() > _MOST_BYTES:
            self._compute(self._waiting[:1])

    def _held_bytes(self) -> int:
        outputs = {span for launch in self._waiting for span in launch.writes}
        return sum(x.size_bytes for x in outputs) + sum(x.copied_bytes for x in self._waiting)

    def before_access(self, spans: Collection[Span], may_write: bool = True) -> None:
        """Computes the launches that write `spans`, and those that must run before them."""
        accessed, overwritten, due = set(spans), set[Span](), []
        for launch in reversed(self._waiting):
            if any(x.meets(accessed) for x in launch.writes) or any(
                x.meets(overwritten) for x in launch.reads.values()
            ):
                due.append(launch)
                accessed.update(launch.writes, launch.reads.values())
                overwritten.update(launch.writes)
        self._compute(due[::-1])
        for launch in self._waiting if may_write else ():
            for name in [name for name, span in launch.reads.items() if span.meets(spans)]:
                launch.detach(name)

    def compute_all(self) -> None:
        self._compute([] if self.is_paused else self._waiting[:])

    def _compute(self, due: list[_Waiting]) -> None:
        for launch in due:
            with self.paused():
                launch.compute(launch.arrays)  # One that fails stays, and fails the next read too.
            self._waiting.remove(launch)


class HandedOut(WeakSet[Any]):
    """The torch storages whose addresses a script has taken, and may have passed to a kernel."""

    def bytes_at(self, address: int) -> Array | None:
        spans = ((Span(x.data_ptr(), x.nbytes()), x) for x in self)
        return next((span.bytes(x) for span, x in spans if span.meets([Span(address, 1)])), None)


deferred, handed_out = Deferred(), HandedOut()  # Memory belongs to the process, and so do these.
