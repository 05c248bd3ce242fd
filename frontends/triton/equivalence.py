"""Whether a launch with other constexprs or another grid still gives the same result.

It must reach the same bytes and write as many. And on random data, its first and last programs
must store what the original's do. A proof runs every program, on the caller's own data too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from math import isclose, prod

import numpy as np

from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.ops.stacks.triton.code.flow import spread
from ascendsim.ops.stacks.triton.code.statements import (
    ACCESSES,
    CONTROL,
    VIEWS,
    Scope,
    Statement,
)
from ascendsim.ops.stacks.triton.compiler.compiled import compiled
from ascendsim.ops.stacks.triton.launch import Course
from ascendsim.simulator.values.fillings import Filling, Pages
from ascendsim.simulator.values.grid.driver import run_grid
from ascendsim.simulator.values.sameness import (
    Arithmetic,
    Data,
    Results,
    Witness,
    Written,
    agrees_on_random_data,
    drawn,
    last_place,
)
from ascendsim.triton.tracing import Settled

# Of the bytes that are moved.
_MOST_PROVEN = 1 << 28  # By a launch. Past this, it is only sampled.
_MOST_TRIED = 1 << 23  # By a sample. Past this it is halved, and run only for a proof.
_SAMPLING_ERROR = 0.01  # Of the census, in the bytes that long loops move.


def _computes(statement: Statement) -> bool:
    is_moved = statement.op in (*ACCESSES, *CONTROL, *VIEWS, "constant", "select")
    return not is_moved and any(x.dtype.kind == "f" for x in statement.results)


def _runs(launch: Settled) -> Counter[Statement]:
    """How often each statement runs, in all programs together."""
    found = Counter[Statement]()

    def add(scope: Scope, courses: Iterable[Course], times: int) -> None:
        for course in courses:
            for statement in scope.statements:
                found[statement] += times * course.times
                for number, way in course.inner.get(statement.number, ()):
                    add(statement.scopes[number], [way], times * course.times)

    add(launch.compiled[0].scope, launch.census.courses, 1)
    return found


def arithmetic_of(launch: Settled) -> Arithmetic:
    runs = {x: n for x, n in _runs(launch).items() if _computes(x)}
    shapes = {y.shape for x in launch.compiled[0].statements for y in x.results}
    return Arithmetic({*shapes, launch.grid}, sum(runs.values()))


def _last_places(launch: Settled) -> dict[int, float]:
    code, steering = launch.compiled
    marks = {y: y.dtype for x in code.statements if _computes(x) for y in x.results}
    rounded = spread(code, marks, through_memory=True)
    steps = max(_runs(launch).values(), default=0) // max(1, prod(launch.grid))
    stores = [
        (launch.arguments.tensors[pointer.name][0], rounded[x.detail.data])
        for x in code.statements
        if x.writes
        for pointer in steering.pointers[x.number]
    ]
    return {
        n: last_place(x.dtype, (y for at, own in stores if at == n for y in own), steps)
        for n, x in enumerate(launch.arguments.storages)
    }


class Reference:
    def __init__(self, own: Settled) -> None:
        self._own, self._known = own, dict[Hashable, bool]()
        # With atomics a result is whole only after every program.
        self._is_summed = any(x.op == "atomic" for x in own.compiled[0].statements)

    @cached_property
    def _moved_bytes(self) -> float:
        return sum(x.moved_bytes for x in self._own.census.footprints.values())

    @cached_property
    def _is_dear(self) -> bool:
        share = 1 if self._is_summed else min(1, 4 / max(1, prod(self._own.grid)))
        return share * self._moved_bytes > _MOST_TRIED

    def _run(self, launch: Settled, data: Data, is_whole: bool = False) -> Results:
        launch.up_to_date(n for n, x in enumerate(data) if x.own is not None)
        pages = [Pages(x, n in launch.written) for n, x in enumerate(data)]
        storages = [
            replace(x, data=own.data, fill=own.fill)
            for x, own in zip(launch.arguments.storages, pages, strict=True)
        ]
        programs, at_each_end = np.arange(prod(launch.grid)), 1 if self._is_dear else 2
        if not (self._is_summed or is_whole):
            programs = np.union1d(programs[:at_each_end], programs[-at_each_end:])
        operands = replace(launch.operands, storages=storages).on_copies(())
        memory = run_grid(launch.compiled[0], operands, programs=programs, is_trial=True)
        return {
            n: Written(
                pages[n].data, data[n].dtype, pages[n].filled,
                None if self._is_summed else memory.writers(n, data[n].dtype.size_bytes),
            )
            for n in self._own.written
        }  # fmt: skip

    @cached_property
    def _given(self) -> Data:
        return tuple(
            Filling(
                x.dtype, x.size_bytes, n, x.data, n in self._own.steering and x.data is not None
            )
            for n, x in enumerate(self._own.arguments.storages)
        )

    @cached_property
    def _sample(self) -> Witness[Settled]:
        return Witness(self._own, self._run, drawn(self._given), _last_places(self._own))

    @cached_property
    def _proofs(self) -> list[Witness[Settled]]:
        """Where data steers a kernel, any program may be the one that differs."""
        is_whole = bool(self._own.steering) or self._moved_bytes <= _MOST_PROVEN
        proof = replace(self._sample, run=partial(self._run, is_whole=is_whole), is_whole=is_whole)
        on_own_data = [replace(proof, data=self._given)] * self._own.arguments.has_values
        return [proof] * (is_whole and not self._is_summed) + on_own_data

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

    def _agrees(self, launch: Settled, is_proven: bool) -> bool:
        if not is_proven:
            return self.is_covered_by(launch) and (
                self._is_dear or agrees_on_random_data(self._sample, launch)
            )
        return (not self._is_dear or agrees_on_random_data(self._sample, launch)) and all(
            x.is_matched_by(launch) for x in self._proofs
        )

    def is_matched_by(self, launch: Settled, device: Device, is_proven: bool) -> bool:
        """One that does not fit is refused anyway, so it is not run."""
        code = launch.compiled[0]
        if (
            not compiled(code, launch.switches, device).plan.fits
            or launch.bare().is_past_the_grid_limit
        ):
            return True
        for stage in (False, True)[: 1 + is_proven]:
            if (key := (code, launch.grid, stage)) not in self._known:
                self._known[key] = self._agrees(launch, stage)
            if not self._known[key]:
                return False
        return True
