"""Runs scopes for many programs in step. Where they part ways, each way runs for its own lanes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.flow import EFFECTS
from ascendsim.ops.stacks.triton.code.statements import Scope, Statement, Value
from ascendsim.simulator.values.grid.blocks import evaluate, fold_with, full, insert_slice

MAX_WHILE_ITERATIONS = 200_000


class Unknown(NamedTuple):
    """In place of values that come from an operand which was given by its shape alone."""

    operand: str


class NeedsValuesError(InputError):
    """The kernel's course depends on an operand that has no values."""


Held = Array | Unknown


class Lanes:
    """Programs at one place in the code, with their values. They are `picked` from a parent's."""

    def __init__(
        self, count: int, parent: Lanes | None = None, picked: Array | None = None
    ) -> None:
        self.count, self.parent, self.picked = count, parent, picked
        self.held: dict[Value, Held] = {}
        self.may_overwrite: Collection[Statement] = ()  # Their first operand has no other user.

    def __getitem__(self, value: Value) -> Held:
        found = self.held.get(value)
        if found is None:
            assert self.parent is not None, "a value is made before it is used"
            found = self.held[value] = self.own(self.parent[value])
        return found

    def own(self, values: Held) -> Held:
        """Of something that the parent holds."""
        if self.picked is None or isinstance(values, Unknown) or len(values) == 1:
            return values
        return values[self.picked]

    def some(self, picked: Array | None) -> Lanes:
        return Lanes(self.count if picked is None else len(picked), self, picked)

    def known(self, value: Value) -> Array:
        if isinstance(found := self[value], Unknown):
            raise NeedsValuesError(
                f"what the kernel does here depends on the values of {found.operand}, which is "
                f"given by its shape alone. Pass {found.operand} with values."
            )
        return found


class Runner:
    """A subclass says what memory holds, and may watch the scopes."""

    PROGRAM = Value(DType.INT64)  # Under this, lanes hold the numbers of their programs.

    def __init__(self, grid: Shape) -> None:
        self.grid = grid

    def start(self, scope: Scope, arguments: Sequence[Array], programs: Array) -> Lanes:
        lanes = Lanes(len(programs))
        lanes.held = {self.PROGRAM: programs, **dict(zip(scope.parameters, arguments, strict=True))}
        return lanes

    def effect(self, statement: Statement, lanes: Lanes) -> Held | None:
        """Does a load, or one of the EFFECTS, and gives its result."""
        raise NotImplementedError

    def entered(self, statement: Statement, number: int, lanes: Lanes) -> None:
        """`lanes` are about to run a scope of the statement."""

    def run(self, scope: Scope, lanes: Lanes) -> list[Held]:
        held = lanes.held
        for statement in scope.statements:
            try:
                found = self._results(statement, lanes)
            except SimError as error:
                error.source = error.source or statement.line.where
                raise
            held.update(zip(statement.results, found, strict=False))
        return [lanes[x] for x in scope.results]

    def _results(self, statement: Statement, lanes: Lanes) -> Sequence[Held]:
        op = statement.op
        if op == "for":
            return self.repeat(statement, lanes)
        if op == "while":
            return self._while(statement, lanes)
        if op == "if":
            return self._branch(statement, lanes)
        if op == "load" or op == "visit" or op in EFFECTS:
            found = self.effect(statement, lanes)
            return () if found is None else (found,)
        if op == "num_programs":
            return (np.array([self.grid[statement.detail]], np.int32),)
        if op == "program_id":
            ids = np.unravel_index(lanes.known(self.PROGRAM), self.grid)[statement.detail]
            return (ids[: 1 if self.grid[statement.detail] == 1 else None].astype(np.int32),)
        operands = [lanes[x] for x in statement.operands]
        arrays = [x for x in operands if not isinstance(x, Unknown)]
        if len(arrays) < len(operands):
            return [next(x for x in operands if isinstance(x, Unknown))] * len(statement.results)
        if statement.scopes:
            return fold_with(statement, arrays, partial(self._combined, statement.scopes[0], lanes))
        if statement in lanes.may_overwrite:
            return (insert_slice(statement, *arrays, in_place=True),)
        return (evaluate(statement, arrays),)

    def _combined(
        self, scope: Scope, outer: Lanes, left: Sequence[Array], right: Sequence[Array]
    ) -> list[Array]:
        """Here each element is a lane. Only constants come from outside."""
        lanes = Lanes(len(left[0]), outer)
        lanes.held.update(zip(scope.parameters, (*left, *right), strict=True))
        Runner(self.grid).run(scope, lanes)
        return [lanes.known(x) for x in scope.results]

    def _branch(self, statement: Statement, lanes: Lanes) -> list[Held]:
        taken = lanes.known(statement.operands[0])
        results: list[Held] = []
        for number, chosen in enumerate((taken, ~taken)):
            if chosen.any():
                inner = lanes.some(None if chosen.all() else np.flatnonzero(chosen))
                self.entered(statement, number, inner)
                found = self.run(statement.scopes[number], inner)
                results = _merged(statement, results, found, inner)
        return results

    def bounds(self, statement: Statement, lanes: Lanes) -> tuple[Array, Array, Array]:
        """The first index, the step and the number of iterations."""
        start, stop, step = (lanes.known(x).astype(np.int64) for x in statement.operands[:3])
        if not step.all():
            raise InputError("this loop has a step of 0, so it never ends. Give it another.")
        return start, step, np.maximum(0, -((start - stop) // step))

    def repeat(self, statement: Statement, lanes: Lanes) -> list[Held]:
        (scope,), (start, step, trips) = statement.scopes, self.bounds(statement, lanes)
        carried, done = [lanes[x] for x in statement.operands[3:]], 0
        index, *parameters = scope.parameters
        refilled = _refilled(scope)
        for until in np.unique(trips[trips > 0]).tolist():
            inner = lanes.some(None if trips.min() >= until else np.flatnonzero(trips >= until))
            own, first, stride = list(map(inner.own, carried)), inner.own(start), inner.own(step)
            for number in range(done, until):
                inner.held[index] = (first + np.multiply(stride, number)).astype(index.dtype.numpy)
                inner.held.update(zip(parameters, own, strict=True))
                self.entered(statement, 0, inner)
                own = self.run(scope, inner)
                inner.may_overwrite = refilled  # From now on those blocks are this loop's own.
            carried, done = _merged(statement, carried, own, inner), until
        return carried

    def _while(self, statement: Statement, lanes: Lanes) -> list[Held]:
        (test, body), inner = statement.scopes, lanes.some(None)
        carried = own = [lanes[x] for x in statement.operands]
        for _ in range(MAX_WHILE_ITERATIONS):
            inner.held.update(zip(test.parameters, own, strict=True))
            self.entered(statement, 0, inner)
            self.run(test, inner)
            if not (goes_on := inner.known(test.results[0])).all():
                carried = _merged(statement, carried, own, inner)
                if not goes_on.any():
                    return carried
                staying = np.flatnonzero(goes_on)
                inner = lanes.some(staying if inner.picked is None else inner.picked[staying])
                inner.held.update(zip(body.parameters, map(inner.own, carried), strict=True))
            self.entered(statement, 1, inner)
            own = self.run(body, inner)
        raise InputError(
            f"this loop has not ended after {MAX_WHILE_ITERATIONS:,} iterations. Check its "
            "condition. A program must not wait for one that comes after it in the grid."
        )


@lru_cache(maxsize=64)
def _refilled(scope: Scope) -> frozenset[Statement]:
    """The slices with which a loop fills a block that it carries, and does nothing else to.

    Copying the whole block for each would take time in the square of its rows.
    """
    uses = scope.uses
    carried = set(zip(scope.parameters[1:], scope.results, strict=True))
    slices = (x for x in scope.statements if x.op == "insert_slice")
    pairs = ((x, (x.operands[0], x.results[0])) for x in slices)
    return frozenset(
        x for x, pair in pairs if pair in carried and uses[pair[0]] == uses[pair[1]] == 1
    )


def _merged(
    statement: Statement, before: Sequence[Held], after: list[Held], inner: Lanes
) -> list[Held]:
    """`after` for the lanes of `inner`, and `before` for its parent's others."""
    if inner.picked is None or inner.parent is None:
        return after
    merged: list[Held] = []
    for n, (result, new) in enumerate(zip(statement.results, after, strict=True)):
        old = before[n] if before else np.zeros(1, result.dtype.numpy)
        if isinstance(old, Unknown) or isinstance(new, Unknown):
            merged.append(old if isinstance(old, Unknown) else new)
        else:
            merged.append(whole := full(old, result.shape, inner.parent.count).copy())
            whole[inner.picked] = full(new, result.shape)
    return merged


def in_batches(blocks: int, together: int) -> Iterator[Array]:
    return (np.arange(n, min(blocks, n + together)) for n in range(0, blocks, together))
