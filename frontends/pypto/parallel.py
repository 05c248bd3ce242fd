"""Writes that the kernel declares to be independent, and whether they are."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ascendsim.ops.ir.cells import Touch, history
from ascendsim.ops.ir.dataflow import Places
from ascendsim.ops.ir.folding.varying import Cohort
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.tensors import View
from ascendsim.ops.stacks.pypto.compiler.unrolling import Bounds

_MIX = np.int64(6364136223846793005)


class OpenLoop(NamedTuple):
    number: int  # Among the loops that were begun.
    position: Any
    parallel: bool
    first_storage: int  # Later ones are an iteration's own.
    bounds: Bounds = Bounds(0, 0, 1)
    index_name: str | None = None


class _Write(NamedTuple):
    cohort: Cohort | None
    offset: Any
    group: list[Any]  # The indices of the serial loops around it.
    member: Any  # Its parallel index. Writes of one group that differ in it may run at once.


class ParallelWrites:
    def __init__(self) -> None:
        self.loops: list[OpenLoop] = []
        self._writes: dict[tuple[Line, View], list[_Write]] = {}

    def add(
        self, line: Line, view: View, cohort: Cohort | None, call: int | None, place: int
    ) -> None:
        """`call` numbers an assemble that is itself parallel, and `place` its sources."""
        spread = cohort.spread if cohort else int
        for depth, loop in enumerate(
            [*self.loops, OpenLoop(call or 0, place, call is not None, 1 << 62)]
        ):
            if loop.parallel and view.storage < loop.first_storage:
                around = (spread(outer.position) for outer in self.loops[:depth])
                group, member = [view.storage, loop.number, *around], spread(loop.position)
                write = _Write(cohort, spread(view.offset), group, member)
                self._writes.setdefault((line, replace(view, offset=0)), []).append(write)

    def overlapping(self) -> Iterator[Line]:
        columns = [np.concatenate(list(map(_rows, own)), 1) for own in self._writes.values()]
        if not sum(rows.size for rows in columns):
            return
        groups = np.unique(np.concatenate([rows[0] for rows in columns]))
        touches = [
            Touch(
                view,
                Places(np.asarray(np.searchsorted(groups, group)), at * view.dtype.size_bytes),
                member,
                True,
            )
            for (_, view), (group, member, at) in zip(self._writes, columns, strict=True)
        ]
        past = history(touches, np.zeros(len(groups), int))
        earlier = past.last_before(past.writes)
        clashes = past.rows[(earlier >= 0) & (past.when[earlier] != past.when)]
        owners = np.searchsorted(np.cumsum([len(x.when) for x in touches]), clashes, "right")
        lines = [line for line, _ in self._writes]
        yield from (lines[owner] for owner in np.unique(owners))


def _rows(write: _Write) -> Array:
    """Its group, member and offset, in each iteration that it came to stand for."""
    chosen: Any = slice(None)
    kept, cohort = np.ones(1, bool), write.cohort
    while cohort is not None:
        kept, chosen, cohort = (
            kept & cohort.following[chosen],
            cohort.in_outer[chosen],
            cohort.outer,
        )
    group = np.zeros(len(kept), np.int64)
    for part in write.group:
        group = (group + part + 1) * _MIX
    return np.array(np.broadcast_arrays(group, write.member, write.offset), np.int64)[:, kept]
