"""Computes a launch's values: runs its grid in batches of programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.stacks.triton.code.flow import guards_of
from ascendsim.ops.stacks.triton.code.statements import Code, Scope, Statement, Value
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.values.grid.blocks import full
from ascendsim.simulator.values.grid.lanes import Held, Lanes, Runner, Unknown, in_batches
from ascendsim.simulator.values.grid.memory import Memory, Storage, WrongAccessError

_BATCH_ELEMENTS = 1 << 19  # In the largest block of all lanes together, so that it stays cached.


@dataclass(frozen=True)
class Operands:
    """What a launch is given."""

    grid: Shape
    arguments: Sequence[Array]  # One element each, for the parameters of its code.
    storages: Sequence[Storage]
    at_host_address: Callable[[int], Array | None] = lambda address: None

    def memory(self) -> Memory:
        return Memory(self.storages, self.grid, self.at_host_address)

    def on_copies(self, written: Iterable[int]) -> Operands:
        """For a run that must leave the caller's tensors as they are."""
        storages, copies = list(self.storages), dict[int, Array]()
        for number in written:
            if (data := storages[number].data) is not None:
                storages[number] = replace(storages[number], data=data.copy())

        def at_host_address(address: int) -> Array | None:
            found = self.at_host_address(address)
            return None if found is None else copies.setdefault(found.ctypes.data, found.copy())

        return replace(self, storages=storages, at_host_address=at_host_address)


def takes_locks(scope: Scope) -> bool:
    """Programs that wait for one another cannot run in step."""
    loops = (x for x in scope.walk() if x.op == "while")
    return any(x.op == "atomic" for loop in loops for x in loop.scopes[0].walk()) or any(
        x.op == "atomic" and x.detail.expected for x in scope.walk()
    )


def batch_size(scope: Scope, blocks: int, elements: int = _BATCH_ELEMENTS) -> int:
    if any(x.op == "barrier" for x in scope.walk()):
        return blocks
    largest = max([1, *(r.elements for x in scope.walk() for r in (*x.results, *x.operands))])
    return 1 if takes_locks(scope) else max(1, elements // largest)


class Executor(Runner):
    def __init__(self, code: Code, memory: Memory, grid: Shape) -> None:
        super().__init__(grid)
        self.memory = memory
        self.looks_for_races = not takes_locks(code.scope) and not any(
            x.op == "barrier" for x in code.statements
        )
        self.prints, self._guards = True, guards_of(code)
        self._used = code.scope.uses

    def _load(self, statement: Statement, lanes: Lanes) -> Held:
        access = statement.detail
        try:
            return self.memory.load(access, lanes)
        except WrongAccessError:
            if statement.number not in self._guards:
                raise
        condition, when = self._guards[statement.number]
        if isinstance(holds := lanes[condition], Unknown):
            return holds
        seen = full(holds == when, access.shape)
        mask = Value(DType.BOOL, access.shape)
        lanes.held[mask] = (
            seen & full(lanes.known(access.mask), access.shape) if access.mask else seen
        )
        return self.memory.load(replace(access, mask=mask), lanes)

    def effect(self, statement: Statement, lanes: Lanes) -> Held | None:
        op, detail = statement.op, statement.detail
        if op == "load":
            return self._load(statement, lanes)
        if op == "atomic":
            return self.memory.atomic(detail, lanes, statement.results[0] in self._used)
        if op == "store":
            self.memory.store(detail, lanes, self.looks_for_races)
        elif op == "assert" and not (holds := lanes.known(statement.operands[0])).all():
            lane = int(holds.reshape(len(holds), -1).all(1).argmin())
            program = self.memory.program(lanes.known(self.PROGRAM)[lane])
            raise InputError(f"An assertion fails in program {program}. {detail}".strip())
        elif op == "print" and self.prints:
            blocks = [full(lanes.known(x), x.shape, lanes.count) for x in statement.operands]
            for lane, number in enumerate(lanes.known(self.PROGRAM)):
                print(f"pid {self.memory.program(number)} {detail}", *(x[lane] for x in blocks))
        return None


def run_grid(
    code: Code,
    operands: Operands,
    *,
    one_by_one: bool = False,
    programs: Array | None = None,
    is_trial: bool = False,
    progress: Progress | None = None,
) -> Memory:
    """By default all programs run. A trial prints nothing."""
    blocks = prod(operands.grid) if programs is None else len(programs)
    executor = Executor(code, operands.memory(), operands.grid)
    executor.prints = not is_trial
    together = 1 if one_by_one else batch_size(code.scope, blocks)
    with np.errstate(all="ignore"):
        for batch in in_batches(blocks, max(1, together)):
            chosen = batch if programs is None else programs[batch]
            executor.run(code.scope, executor.start(code.scope, operands.arguments, chosen))
            if progress:
                progress(int(batch[-1]) + 1, blocks)
    return executor.memory
