"""Whether a launch with other constexprs or another grid still gives the same result.

It must reach the same bytes and write as many. And on random data, its first and last programs
must store what the original's do. A proof runs every program, on the caller's own data too.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from math import isclose, prod

import numpy as np

from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array
from ascendsim.ops.stacks.triton.compiler.compiled import compiled
from ascendsim.simulator.values.grid.driver import run_grid
from ascendsim.simulator.values.grid.memory import Memory, Storage
from ascendsim.simulator.values.sameness import agree, random_bytes
from ascendsim.triton.tracing import Settled

_PROGRAMS_AT_EACH_END = 2
_MOST_BYTES_PROVEN = 1 << 28  # That a launch moves. Past this, it is only sampled.
_SAMPLING_ERROR = 0.01  # Of the census, in the bytes that long loops move.


class Reference:
    def __init__(self, own: Settled, is_whole: bool = False, on_own_data: bool = False) -> None:
        self._is_whole, self._on_own_data = is_whole, on_own_data
        self._own, self._known = own, dict[Hashable, bool]()
        # With atomics a result is whole only after every program.
        self._is_summed = any(x.op == "atomic" for x in own.compiled[0].statements)

    @cached_property
    def _storages(self) -> list[Storage]:
        """The caller's own floats might be all zero, and so hide a difference."""
        return [
            x
            if x.data is not None
            and (self._on_own_data or x.dtype.kind != "f" or n in self._own.steering)
            else replace(x, data=random_bytes(x.dtype, x.size_bytes, n))
            for n, x in enumerate(self._own.arguments.storages)
        ]

    def _run(self, launch: Settled) -> Memory:
        launch.up_to_date(
            n for n, x in enumerate(self._storages) if self._on_own_data or x.dtype.kind != "f"
        )
        operands = replace(launch.operands, storages=self._storages).on_copies(launch.written)
        programs = np.arange(prod(launch.grid))
        if not (self._is_summed or self._is_whole):
            programs = np.union1d(
                programs[:_PROGRAMS_AT_EACH_END], programs[-_PROGRAMS_AT_EACH_END:]
            )
        return run_grid(launch.compiled[0], operands, programs=programs, is_trial=True)

    @cached_property
    def _expected(self) -> Memory:
        return self._run(self._own)

    def is_covered_by(self, launch: Settled) -> bool:
        try:
            own, other = self._own.census.footprints, launch.census.footprints
        except SimError:
            return False
        return own.keys() == other.keys() and all(
            x[1:3] == other[key][1:3]
            and (
                not key[1]
                or self._is_summed
                or isclose(x.moved_bytes, other[key].moved_bytes, rel_tol=_SAMPLING_ERROR)
            )
            for key, x in own.items()
        )

    def _results(self, memory: Memory, storage: int) -> tuple[Array, Array]:
        """Its elements, and which of them are finished."""
        dtype, data = memory.storages[storage].dtype, memory.storages[storage].data
        assert data is not None
        values = data[: len(data) // dtype.size_bytes * dtype.size_bytes].view(dtype.numpy)
        stored = memory.writers(storage, dtype.size_bytes)[: len(values)] != 0
        return values, stored | self._is_summed

    def _agrees(self, found: Memory, storage: int) -> bool:
        (want, done), (got, also_done) = (
            self._results(x, storage) for x in (self._expected, found)
        )
        both = done & also_done
        if self._is_whole and (done != also_done).any():
            return False
        if not both.any():
            return not (done.any() and also_done.any())
        return agree(want[both], got[both], found.storages[storage].dtype, self._on_own_data)

    def is_matched_by(self, launch: Settled, device: Device) -> bool:
        """One that does not fit is refused anyway, so it is not run."""
        code = launch.compiled[0]
        if (
            not compiled(code, launch.switches, device).plan.fits
            or launch.bare().is_past_the_grid_limit
        ):
            return True
        if (code, launch.grid) not in self._known:
            try:
                found = self.is_covered_by(launch) and self._run(launch)
                matches = bool(found) and all(self._agrees(found, n) for n in launch.written)  # type: ignore[arg-type]
            except SimError:
                matches = False
            self._known[code, launch.grid] = matches
        return self._known[code, launch.grid]


def proofs_of(own: Settled) -> list[Reference]:
    """Where data steers a kernel, any program may be the one that differs."""
    moved_bytes = sum(x.moved_bytes for x in own.census.footprints.values())
    is_whole = bool(own.steering) or moved_bytes <= _MOST_BYTES_PROVEN
    on_own_data = [Reference(own, is_whole, on_own_data=True)] * own.arguments.has_values
    return [Reference(own, is_whole), *on_own_data]
