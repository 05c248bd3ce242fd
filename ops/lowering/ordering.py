"""Orders a fused group's instructions and gives each a buffer, for a tile of any size."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import ceil
from typing import Literal

import numpy as np

from ascendsim.ops.ir.program import Constant
from ascendsim.ops.ir.recipes import Value, parse_mix
from ascendsim.ops.ir.reduction import identity
from ascendsim.ops.ir.tensors import Shape, View, round_up, with_extent
from ascendsim.ops.lowering.fusion import Fused

Kind = Literal["load", "map", "reduce", "clear", "accumulate", "store"]


@dataclass(slots=True, eq=False)
class Action:
    """An instruction that has no tile yet."""

    kind: Kind
    value: Value
    reads: tuple[Action | Constant, ...] = ()
    into: Action | None = None  # The accumulator, or a scan's carry.
    view: View | None = None
    function: int = 0  # Neighbours with one number can share a register loop.
    starts_function: bool = True
    buffer: int = -1

    @property
    def shape(self) -> Shape:
        """An accumulator is a whole tile: tiles are combined first and reduced last."""
        whole = self.kind in ("clear", "accumulate")
        return self.value.operands[0].shape if whole else self.value.shape

    @property
    def sources(self) -> list[Action]:
        return [read for read in (*self.reads, self.into) if isinstance(read, Action)]


@dataclass(slots=True, eq=False)
class Block:
    actions: list[Action] = field(default_factory=list)
    looped: bool = False  # A pass over the tiles of the reduced axes.


@dataclass(slots=True, eq=False)
class Place:
    """A buffer that has no size yet."""

    name: str
    shape: Shape
    element_bytes: float
    memory: str = "UB"
    streamed: bool = False  # A transfer fills or drains it, so a second slot buys overlap.
    shared: bool = False  # Every tile reads the same data from it.


@dataclass(frozen=True, slots=True, eq=False)
class Ordering:
    blocks: tuple[Block, ...]
    places: tuple[Place, ...]


def plane(span: Shape, tile: Shape) -> tuple[int, int]:
    """Rows and columns in UB of a tile of a value. Trailing axes that it lacks cost no padding."""
    rows = columns = 1
    for whole, extent in zip(span, tile, strict=True):
        if whole != 1:
            rows, columns = rows * columns, min(extent, whole)
    return rows, columns


def place_bytes(place: Place, tile: Shape, block_bytes: int) -> int:
    rows, columns = plane(place.shape, tile)
    return rows * round_up(ceil(columns * place.element_bytes), block_bytes)


def ordered(
    fused: Fused, *, in_passes: bool, cut: tuple[bool, ...], tight: bool, registers: bool
) -> Ordering:
    """`cut` marks the axes that take several tiles; `tight` lets results overwrite inputs."""
    blocks = _passes(fused) if in_passes else [_block(fused.values, fused.stores, {})]
    for block in blocks:
        for before, action in pairwise(block.actions):
            if before.kind == "map" and action.kind in ("map", "reduce", "accumulate"):
                across_lanes = bool(action.value.routine or before.value.routine)
                action.starts_function = across_lanes or _runs_over(action) != before.shape
    for before, action in pairwise(action for block in blocks for action in block.actions):
        action.function = before.function + action.starts_function
    return Ordering(tuple(blocks), _assign_places(blocks, cut, tight, registers))


def _runs_over(action: Action) -> Shape:
    over_input = action.kind == "reduce" or (action.kind == "map" and action.value.routine)
    return action.value.operands[0].shape if over_input else action.shape


def _block(
    values: Iterable[Value], stores: Iterable[tuple[Value, View]], done: dict[Value, Action]
) -> Block:
    """Loads first and stores last, so that the transfers of neighbouring tiles overlap."""
    block = Block()
    for value in sorted(values, key=lambda value: value.view is None or bool(value.inputs)):
        if value.scattered:
            continue
        kind: Kind = "load" if value.view else "reduce" if value.reducer else "map"
        reads = tuple(done[x] if isinstance(x, Value) else x for x in value.inputs)
        done[value] = Action(kind, value, reads, view=value.view)
        block.actions.append(done[value])
    for value, view in stores:
        moved = value.operands if value.scattered else [value]
        block.actions.append(Action("store", value, tuple(done[x] for x in moved), view=view))
    return block


def _carry_of(scan: Value, combine: np.ufunc, axes: Shape) -> tuple[Value, Value]:
    """The carry as the first tile finds it, and as each tile leaves it."""
    shape, dtype = with_extent(scan.shape, axes[0], 1), scan.dtype

    def carry(instruction: str) -> partial[Value]:
        costs = ((parse_mix(instruction), dtype),)
        return partial(Value, "carry", dtype, shape, costs=costs, source=scan.source)

    last = partial(np.take, indices=[-1], axis=2 * axes[0] + 1)
    return carry("dup")((identity(combine, dtype),)), carry("copy")((scan,), last)


def _carry_scans(before: Block, sweep: Block, axes: Shape) -> None:
    """Gives each scan a carry: set before the pass, read by each tile and then brought forward."""
    for scan in [action for action in sweep.actions if action.kind == "map"]:
        if scan.value.routine and scan.value.routine.carried:
            first, latest = _carry_of(scan.value, scan.value.routine.carried, axes)
            carry = Action("map", first, tuple(x for x in first.inputs if isinstance(x, Constant)))
            before.actions.append(carry)
            scan.reads += (carry,)
            after = sweep.actions.index(scan) + 1
            sweep.actions.insert(after, Action("map", latest, (scan,), carry))


def _passes(fused: Fused) -> list[Block]:
    """For rows that span several tiles: one pass for each round of reductions, and one to store.

    A pass loads its inputs again and recomputes, which moves fewer bytes than spilling would.
    """
    depth = fused.depths()

    def along(value: Value) -> bool:
        return any(value.shape[axis] != 1 for axis in fused.reduced)

    blocks, rows, last = [], dict[Value, Action](), max(depth.values())
    for level in range(last + 1):
        stores = [(value, view) for value, view in fused.stores if level == last]
        values = [v for v in fused.values if depth[v] == level and not along(v) and v not in rows]
        blocks.append(_block(values, [s for s in stores if not along(s[0])], rows))

        reductions = [v for v in fused.values if v.reducer and depth[v] == level + 1]
        stores = [store for store in stores if along(store[0])]
        wanted = {value for value, _ in stores} | {v.operands[0] for v in reductions}
        for value in reversed(fused.values):
            if value in wanted and along(value):
                wanted.update(value.operands)
        done = dict(rows)
        sweep = _block([v for v in fused.values if v in wanted and along(v)], stores, done)
        sweep.looped, finish = True, Block()
        _carry_scans(blocks[-1], sweep, fused.reduced)
        for value in reductions:
            clear = Action("clear", value)
            blocks[-1].actions.append(clear)
            sweep.actions.append(Action("accumulate", value, (done[value.operands[0]],), clear))
            rows[value] = Action("reduce", value, (clear,))
            finish.actions.append(rows[value])
        blocks += [sweep, finish]
    return [block for block in blocks if block.actions]


def _assign_places(
    blocks: list[Block], cut: tuple[bool, ...], tight: bool, registers: bool
) -> tuple[Place, ...]:
    """Linear scan: a result takes the place of a dead one of its shape."""
    actions = [action for block in blocks for action in block.actions]
    readers: dict[Action, list[Action]] = {action: [] for action in actions}
    dies_at: dict[Action, Action] = {}
    for block in blocks:
        inside = set(block.actions) if block.looped else None
        for action in block.actions:
            for source in action.sources:
                readers[source].append(action)
                outlives = inside is not None and source not in inside
                dies_at[source] = block.actions[-1] if outlives else action
    dying: dict[Action, list[Action]] = {}
    for source, action in dies_at.items():
        dying.setdefault(action, []).append(source)

    places: list[Place] = []
    loaded: dict[Value, int] = {}
    idle: list[int] = []
    for action in actions:
        dead = [source.buffer for source in dying.get(action, ())]
        dead = [b for b in dead if _reusable(places[b], tight)]
        size = action.value.dtype.size_bytes
        stored = any(reader.kind == "store" for reader in readers[action])
        place = Place("output" if stored else action.value.name, action.shape, size)
        if action.kind == "load":
            place.name = action.value.name
            place.shared = not any(n != 1 and c for n, c in zip(action.shape, cut, strict=True))
            place.shared &= any(cut) and not action.reads
            place.streamed = not place.shared
            action.buffer = loaded.setdefault(action.value, len(places))
        elif action.into is not None:
            action.buffer = action.into.buffer
        elif action.kind != "store":
            local = all(reader.function == action.function for reader in readers[action])
            place.streamed = stored
            if registers and local and not stored:
                place.memory = "REG"
            # Only an elementwise result of the same width can overwrite its own input.
            free = idle + [b for b in dead if places[b].element_bytes == size]
            if action.kind == "clear":  # The next pass loads into its input's place again.
                free = [b for b in free if b not in loaded.values()]
            fitting = (
                b
                for b in free
                if places[b].shape == place.shape and places[b].element_bytes >= size
            )
            reuses = place.memory == "UB" and (tight or not stored)
            action.buffer = next(fitting, len(places)) if reuses else len(places)
        if action.buffer == len(places):
            places.append(place)
        idle = [b for b in idle + dead if b != action.buffer]

    # Registers hold an elementwise routine's temporaries, but not those of a whole row.
    routines = [a for a in actions if a.value.scratch_tiles and (a.value.routine or not registers)]
    if routines:
        shape = tuple(map(max, zip(*map(_runs_over, routines), strict=True)))
        places.append(Place("scratch", shape, max(_scratch_bytes(a.value) for a in routines)))
    return tuple(places)


def _scratch_bytes(value: Value) -> float:
    """For each element."""
    return value.scratch_tiles * (value.costs[0][1] if value.costs else value.dtype).size_bytes


def _reusable(place: Place, tight: bool) -> bool:
    return place.memory == "UB" and not place.shared and (tight or not place.streamed)
