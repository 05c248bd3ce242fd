"""Finds out what a launch's programs do: how often each loop runs, and what each access moves.

Only the statements that steer loops, branches, addresses and masks are run. A loop that carries
none of those from one iteration to the next is not run in order: its iterations become lanes, and
of a long one only a sample.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import Array
from ascendsim.ops.stacks.triton.code.flow import (
    grid_axes_behind,
    guards_of,
    needed_for,
    pointers_behind,
)
from ascendsim.ops.stacks.triton.code.statements import (
    ACCESSES,
    CONTROL,
    Code,
    Scope,
    Statement,
    Value,
)
from ascendsim.ops.stacks.triton.launch import Census, Footprint
from ascendsim.simulator.values.grid.courses import Transfers, Visits, courses_of
from ascendsim.simulator.values.grid.driver import Executor, Operands, batch_size
from ascendsim.simulator.values.grid.lanes import Held, Lanes, Unknown, in_batches
from ascendsim.simulator.values.grid.memory import (
    Boxes,
    address_of,
    boxes_of,
    out_of_bounds,
    race,
    storages_at,
)

_MOST_LANES = 1 << 13  # For the iterations of one loop, in all programs together.
_LEAST_SAMPLES = 4
_BATCH_ELEMENTS = 1 << 22
_VISIT, _WEIGHT = Value(DType.INT64), Value(DType.FP32)  # Lanes hold their own under these.


def _with_visits(scope: Scope) -> Scope:
    """Before each access stands a visit, which needs only where it goes."""
    statements: list[Statement] = []
    for x in scope.statements:
        if x.op in ACCESSES:
            statements.append(replace(x, op="visit", operands=x.detail.geometry, results=()))
        if x.op in CONTROL:
            x = replace(x, scopes=tuple(map(_with_visits, x.scopes)))
        statements.append(x)
    return replace(scope, statements=tuple(statements))


class Steering:
    """The part of a kernel's code that decides its course. It holds for any arguments."""

    def __init__(self, code: Code) -> None:
        self.code, self.pointers = code, pointers_behind(code)
        self.accesses = {x.number: x for x in code.statements if x.op in ACCESSES}
        self.guards = guards_of(code)
        whole = _with_visits(code.scope)
        roots = [x for x in whole.walk() if x.op == "visit" or x.op in CONTROL]
        while True:  # What the kernel stores and then steers by must be stored here too.
            self.scope = needed_for(whole, roots)
            kept = [x for x in self.scope.walk() if x.op in ACCESSES]
            self.read = {p for x in kept for p in self.pointers[x.number] if x.op != "store"}
            done = {x.number for x in kept}
            more = [
                x
                for x in whole.walk()
                if x.writes and x.number not in done and self.pointers[x.number] & self.read
            ]
            if not more:
                break
            roots += more
        self.writes = any(x.writes for x in kept)
        self.written = {
            p for x in self.accesses.values() if x.writes for p in self.pointers[x.number]
        }
        # It takes an address from a number, so it may reach any tensor.
        self.follows_addresses = not all(self.pointers.values())

    @cached_property
    def axes(self) -> dict[Value, set[int]]:
        return grid_axes_behind(self.code)

    def is_an_update(self, store: Statement) -> bool:
        """Whether it stores a sum or a product of what was loaded from the same place."""
        access, maker = store.detail, self.code.makers.get(store.detail.data)
        while maker and maker.op in ("cast", "broadcast", "reshape"):
            maker = self.code.makers.get(maker.operands[0])
        terms = maker.operands if maker and maker.op in ("add", "sub", "mul") else ()
        loads = (x.detail for x in map(self.code.makers.get, terms) if x and x.op == "load")
        return any((x.base, x.strides) == (access.base, access.strides) for x in loads)

    def axes_of(self, values: Collection[Value | None]) -> frozenset[int]:
        return frozenset(axis for x in values if x for axis in self.axes[x])


@dataclass
class _Log:
    """Pieces of arrays, which are joined when the run has ended."""

    count: int = 0
    parents: list[Array] = field(default_factory=list)
    weights: list[Array] = field(default_factory=list)


class _Taker(Executor):
    def __init__(self, steering: Steering, operands: Operands) -> None:
        code = steering.code
        places = dict(zip(code.scope.parameters, operands.arguments, strict=True))
        self.storage_of = {x: int(storages_at(places[x])[0]) for x in code.pointers}
        if steering.writes:
            operands = operands.on_copies({self.storage_of[x] for x in steering.read})
        super().__init__(Code(steering.scope, code.pointers), operands.memory(), operands.grid)
        self.looks_for_races, self.steering = False, steering
        self.most_lanes = min(_MOST_LANES, batch_size(steering.scope, 1, _BATCH_ELEMENTS))
        self.logs = defaultdict[tuple[int, int], _Log](_Log)  # By statement and scope.
        self.boxes = defaultdict[int, list[tuple[Array, Array, Boxes]]](list)
        self.unplaced: set[int] = set()  # Accesses whose addresses or masks are not all known.
        self._garbled: dict[int, Unknown] = {}  # Storages to which something unknown was stored.

    def storage_for(self, statement: Statement) -> int | None:
        pointers = self.steering.pointers[statement.number]
        return min((self.storage_of[x] for x in pointers), default=None)

    def entered(self, statement: Statement, number: int, lanes: Lanes) -> None:
        assert lanes.parent is not None
        parents = lanes.parent.known(_VISIT)
        self.note(
            (statement.number, number),
            lanes,
            parents if lanes.picked is None else parents[lanes.picked],
        )

    def note(self, scope: tuple[int, int], lanes: Lanes, parents: Array) -> None:
        log = self.logs[scope]
        log.parents.append(parents)
        log.weights.append(np.broadcast_to(lanes.known(_WEIGHT), lanes.count))
        lanes.held[_VISIT] = np.arange(log.count, log.count + lanes.count)
        log.count += lanes.count

    def repeat(self, statement: Statement, lanes: Lanes) -> list[Held]:
        if statement.results or self.steering.writes:
            return super().repeat(statement, lanes)
        start, step, trips = (
            np.broadcast_to(x, lanes.count) for x in self.bounds(statement, lanes)
        )
        picked, numbers, weights = _sampled(
            trips, max(_LEAST_SAMPLES, self.most_lanes // lanes.count)
        )
        if len(picked):
            (scope,), inner = statement.scopes, lanes.some(picked)
            index = scope.parameters[0]
            inner.held[index] = (start[picked] + numbers * step[picked]).astype(index.dtype.numpy)
            inner.held[_WEIGHT] = inner.known(_WEIGHT) * weights
            self.entered(statement, 0, inner)
            self.run(scope, inner)
        return []

    def effect(self, statement: Statement, lanes: Lanes) -> Held | None:
        if statement.op == "visit":
            self._visit(statement, lanes)
            return None
        missing = [x for x in map(lanes.__getitem__, statement.operands) if isinstance(x, Unknown)]
        numbers = [self.storage_of[x] for x in self.steering.pointers[statement.number]]
        for number in numbers:
            storage = self.memory.storages[number]
            missing += [Unknown(storage.name)] * (storage.data is None)
            missing += filter(None, [self._garbled.get(number)])
        if missing and statement.writes:
            self._garbled |= dict.fromkeys(numbers, missing[0])
        return missing[0] if missing else super().effect(statement, lanes)

    def _visit(self, statement: Statement, lanes: Lanes) -> None:
        """An address that is not known is taken as the storage's first, and a mask as whole."""
        access, geometry = statement.detail, list[Array]()
        start, size = address_of(self.storage_for(statement) or 0), access.dtype.size_bytes
        dense = [size * prod(access.shape[axis + 1 :]) for axis in range(len(access.shape))]
        assumed = start, 1, *dense, *(0 for _ in dense), *access.shape
        for value, default in zip(access.geometry, assumed, strict=True):
            if isinstance(found := lanes[value], Unknown):
                self.unplaced.add(statement.number)
            geometry.append(np.array([default]) if isinstance(found, Unknown) else found)
        geometry[0] = np.broadcast_to(geometry[0], lanes.count)
        boxes = boxes_of(access, geometry)
        own = (np.broadcast_to(lanes.known(x), lanes.count) for x in (_VISIT, self.PROGRAM))
        visits, programs = (x[boxes.lanes] for x in own)
        self.boxes[statement.number].append((visits, programs, boxes))


def _sampled(trips: Array, most: int) -> tuple[Array, Array, Array]:
    """For each iteration that is looked at: its lane, its number, and how many it stands for.

    The first and the last stand for themselves, and the others for equal shares of the rest.
    """
    taken = np.minimum(trips, most)
    lanes = np.repeat(np.arange(len(trips)), taken)
    places = np.arange(len(lanes)) - np.repeat(np.cumsum(taken) - taken, taken)
    trips, taken = trips[lanes], taken[lanes]
    share = np.maximum(trips - 2, 1) / np.maximum(taken - 2, 1)
    # Each lane looks at another spot of each share, so that no period of the kernel is missed.
    spot = np.random.default_rng(0).random(len(lanes))
    numbers = np.where(places == 0, 0, 1 + ((places - 1 + spot) * share).astype(np.int64))
    numbers = np.where(places == taken - 1, trips - 1, numbers)
    return lanes, numbers, np.where((places == 0) | (places == taken - 1), 1, share)


def take_census(steering: Steering, operands: Operands) -> Census:
    """Raises WrongAccessError for what the addresses alone show to be wrong."""
    taker, blocks = _Taker(steering, operands), prod(operands.grid)
    together = batch_size(steering.scope, blocks, _BATCH_ELEMENTS)
    with np.errstate(all="ignore"):
        for programs in in_batches(blocks, max(1, together)):
            lanes = taker.start(steering.scope, operands.arguments, programs)
            lanes.held[_WEIGHT] = np.ones(1)
            taker.note((-1, 0), lanes, np.zeros(len(programs), int))
            taker.run(steering.scope, lanes)
    visits = {
        scope: Visits(np.concatenate(log.parents), np.concatenate(log.weights))
        for scope, log in taker.logs.items()
    }
    homes = dict(_homes(steering.code.scope, (-1, 0)))
    transfers, footprints = {}, dict[tuple[int, bool], Footprint]()
    for number, pieces in taker.boxes.items():
        statement = steering.accesses[number]
        own, programs, *columns = (
            np.concatenate(x) for x in zip(*((v, p, *b) for v, p, b in pieces), strict=True)
        )
        if len(own):
            boxes = Boxes(*columns)
            transfers[number] = found = _placed(taker, statement, own, programs, boxes)
            _add_footprints(footprints, taker, statement, found, visits[homes[number]].weights[own])
    return Census(courses_of(steering.code.scope, visits, transfers), footprints)


def _homes(scope: Scope, key: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
    for statement in scope.statements:
        yield statement.number, key
        for n, inner in enumerate(statement.scopes):
            yield from _homes(inner, (statement.number, n))


def _placed(
    taker: _Taker, statement: Statement, visits: Array, programs: Array, boxes: Boxes
) -> Transfers:
    access, storages = statement.detail, taker.memory.storages
    numbers = storages_at(boxes.starts)
    is_inside = (numbers >= 0) & (numbers < len(storages))
    numbers = np.where(is_inside, numbers, taker.storage_for(statement) or 0)
    origins = address_of(0) + (address_of(1) - address_of(0)) * numbers
    sizes = np.array([x.size_bytes for x in storages] or [0])[numbers]
    firsts, ends = (x - origins for x in boxes.reach(access.dtype.size_bytes))
    if access.scattered or statement.number in taker.unplaced or not is_inside.all():
        firsts, ends = np.zeros_like(sizes), sizes
    elif not (access.mask or statement.number in taker.steering.guards):
        if (beyond := (firsts < 0) | (ends > sizes)).any():
            row = beyond.argmax()
            offset = firsts[row] if firsts[row] < 0 else ends[row] - access.dtype.size_bytes
            verb = {"load": "reads", "store": "writes"}.get(statement.op, "updates")
            program = taker.memory.program(programs[row])
            error = out_of_bounds(storages[numbers[row]], offset, access, verb, program)
            error.source = statement.line.where
            raise error
        if statement.op == "store":
            _refuse_a_race(taker, statement, programs, boxes.starts, numbers)
    return Transfers(
        visits, numbers, boxes.extents, boxes.strides, firsts.clip(0, sizes), ends.clip(0, sizes)
    )


def _refuse_a_race(
    taker: _Taker, statement: Statement, programs: Array, starts: Array, numbers: Array
) -> None:
    """Programs that share an address, and store there something made from what they found there.

    Without values, also those whose data follows an axis of the grid that their address does not.
    """
    steering, access = taker.steering, statement.detail
    has_values = all(x.data is not None for x in taker.memory.storages)
    axes = frozenset() if has_values else steering.axes_of([access.data])
    if steering.is_an_update(statement):
        axes = frozenset(range(len(taker.grid)))
    axes -= steering.axes_of([access.base, *access.strides])
    if not axes or any(x.op in ("barrier", "atomic") for x in steering.code.statements):
        return
    order = np.argsort(starts, kind="stable")
    ids = np.array(np.unravel_index(programs[order], taker.grid))[sorted(axes)]
    if (clash := (np.diff(starts[order]) == 0) & np.diff(ids).any(0)).any():
        first, second = order[clash.argmax() :][:2]
        number, name = numbers[first], taker.memory.program
        element = (starts[first] - address_of(int(number))) // access.dtype.size_bytes
        storage = taker.memory.storages[number].name
        error = race(name(programs[first]), name(programs[second]), storage, element)
        error.source = statement.line.where
        raise error


def _add_footprints(
    footprints: dict[tuple[int, bool], Footprint],
    taker: _Taker,
    statement: Statement,
    transfers: Transfers,
    weights: Array,
) -> None:
    access = statement.detail
    moved = weights * transfers.extents.prod(1) * access.dtype.size_bytes
    axes = taker.steering.axes_of([access.base, access.scattered])
    for number in np.flatnonzero(np.bincount(transfers.storages)).tolist():
        own = transfers.storages == number
        first, end = int(transfers.firsts[own].min()), int(transfers.ends[own].max())
        old = footprints.get((number, statement.writes), Footprint(0, first, end, axes))
        footprints[number, statement.writes] = Footprint(
            old.moved_bytes + float(moved[own].sum()), min(first, old.first_byte),
            max(end, old.end_byte), axes | old.axes,
        )  # fmt: skip
