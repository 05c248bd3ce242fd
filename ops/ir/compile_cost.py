"""The cost of compiling. Stacks estimate it, and reports show it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CompileCost:
    """What the real compiler is expected to take for one kernel, on one core of a server."""

    seconds: float  # Of CPU time.
    memory_bytes: int  # At the peak of its largest process.
