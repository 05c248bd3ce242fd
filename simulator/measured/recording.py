"""What a program has launched, free of any device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ascendsim.simulator.measured.workload import Workload


class Stored(NamedTuple):
    """Where a tensor lies. One with gaps is taken to lie densely from its first element."""

    storage: int
    offset_bytes: int
    size_bytes: int
    is_dense: bool = True


@dataclass(frozen=True, slots=True)
class EagerCall:
    name: str
    workload: Workload | str  # Or why there is none.
    reads: tuple[Stored, ...]
    writes: tuple[Stored, ...]
    layer: str = ""

    @property
    def moved_bytes(self) -> int:
        return sum(x.size_bytes for x in self.reads + self.writes)


@dataclass
class Recording:
    name: str
    call: str
    calls: list[EagerCall] = field(default_factory=list)
    storage_bytes: list[int] = field(default_factory=list)
    inputs: set[int] = field(default_factory=set)  # Storages of the caller's operands,
    weights: set[int] = field(default_factory=set)  # of all else that was there before,
    results: set[int] = field(default_factory=set)  # and of what is needed afterwards.
    notes: list[str] = field(default_factory=list)

    def allocate(self, size_bytes: int) -> int:
        self.storage_bytes.append(size_bytes)
        return len(self.storage_bytes) - 1
