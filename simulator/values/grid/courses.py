"""Sorts programs, and the iterations of their loops, into a few classes of like work.

Each class is then timed as the one member whose work is nearest its mean.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ascendsim.ops.ir.program import Array
from ascendsim.ops.stacks.triton.code.statements import ACCESSES, CONTROL, VIEWS, Scope, Statement
from ascendsim.ops.stacks.triton.launch import Course, Moved

_MOST_PROGRAM_CLASSES, _MOST_ITERATION_CLASSES = 12, 4
_ALIKE_WITHIN = 0.02
# A rough measure of work, only for telling visits apart: one unit is a byte moved.
_STATEMENT_WORK, _ELEMENT_WORK, _MULTIPLY_WORK = 64, 1.0, 1 / 64


class Visits(NamedTuple):
    """The times that a scope was seen to run."""

    parents: Array  # Each one's visit of the scope around it.
    weights: Array  # How many of the whole launch it stands for.


class Transfers(NamedTuple):
    """The times that an access moved anything. The first column is the visit of its scope."""

    visits: Array
    storages: Array
    extents: Array
    strides_bytes: Array
    firsts: Array
    ends: Array


def _own_work(statement: Statement) -> float:
    if statement.op in (*VIEWS, *CONTROL, "constant"):
        return 0
    elements = max([0, *(x.elements for x in statement.results)])
    if statement.op == "dot":
        return elements * statement.operands[0].shape[-1] * _MULTIPLY_WORK
    return _STATEMENT_WORK + elements * _ELEMENT_WORK


class _Sorter:
    def __init__(
        self, visits: Mapping[tuple[int, int], Visits], transfers: Mapping[int, Transfers]
    ) -> None:
        self._visits, self._transfers = visits, transfers
        self._work: dict[tuple[int, int], Array] = {}
        self._alignments = {n: int(np.gcd.reduce(x.firsts)) for n, x in transfers.items()}

    def _inner(self, statement: Statement) -> list[tuple[tuple[int, int], Scope]]:
        keyed = (((statement.number, n), x) for n, x in enumerate(statement.scopes))
        return [(key, scope) for key, scope in keyed if key in self._visits]

    def weigh(self, key: tuple[int, int], scope: Scope) -> Array:
        """The work of each visit, with all that it runs."""
        weights = self._visits[key].weights
        work = np.full(len(weights), 1.0 + sum(map(_own_work, scope.statements)))
        for statement in scope.statements:
            if statement.op in ACCESSES and (moved := self._transfers.get(statement.number)):
                work[moved.visits] += moved.extents.prod(1) * statement.detail.dtype.size_bytes
            for inner_key, inner in self._inner(statement):
                parents, shares = self._visits[inner_key]
                total = self.weigh(inner_key, inner) * shares
                work += np.bincount(parents, total, len(work)) / weights
        self._work[key] = work
        return work

    def courses(
        self, key: tuple[int, int], scope: Scope, members: Array, weight: float, most: int
    ) -> list[Course]:
        """Of some visits of a scope, whose parent stands for `weight`."""
        work, shares = self._work[key][members], self._visits[key].weights[members] / weight
        bins = ((work - work.min()) / (_ALIKE_WITHIN * work.max())).astype(int)
        if len(np.unique(bins)) > most:
            bins = ((work - work.min()) / np.ptp(work) * (most - 0.001)).astype(int)
        classes = sorted((np.flatnonzero(bins == n) for n in np.unique(bins)), key=lambda x: x[0])
        found, total = [], 0.0
        for own in classes:
            share, mean = shares[own].sum(), np.average(work[own], weights=shares[own])
            times, total = round(total + share) - round(total), total + share
            nearest = members[own[np.abs(work[own] - mean).argmin()]]
            found += [self._course(key, scope, int(nearest), times)] if times else []
        return found

    def _course(self, key: tuple[int, int], scope: Scope, visit: int, times: int) -> Course:
        moved, inner, weight = {}, {}, self._visits[key].weights[visit]
        for statement in scope.statements:
            number = statement.number
            if statement.op in ACCESSES and (all_of := self._transfers.get(number)):
                for row in np.flatnonzero(all_of.visits == visit):
                    extents, strides = (tuple(x[row].tolist()) for x in all_of[2:4])
                    storage = int(all_of.storages[row])
                    moved[number] = Moved(storage, extents, strides, self._alignments[number])
            ways = []
            for inner_key, own in self._inner(statement):
                if len(members := np.flatnonzero(self._visits[inner_key].parents == visit)):
                    found = self.courses(inner_key, own, members, weight, _MOST_ITERATION_CLASSES)
                    ways += [(inner_key[1], course) for course in found]
            if ways:
                inner[number] = tuple(ways)
        return Course(times, moved, inner)


def courses_of(
    scope: Scope, visits: Mapping[tuple[int, int], Visits], transfers: Mapping[int, Transfers]
) -> tuple[Course, ...]:
    """`visits` are by statement and scope, and those of the programs are under (-1, 0)."""
    if not visits:
        return ()
    sorter, top = _Sorter(visits, transfers), (-1, 0)
    programs = np.arange(len(sorter.weigh(top, scope)))
    return tuple(sorter.courses(top, scope, programs, 1, _MOST_PROGRAM_CLASSES))
