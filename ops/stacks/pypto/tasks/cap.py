"""The cap on a subgraph's estimated cycles, and the cutting of fused groups that pass it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod

from ascendsim.ops.ir.program import Instruction, Operand, Region, Stage
from ascendsim.ops.ir.recipes import Value
from ascendsim.ops.ir.tensors import Shape, Spec, View, clip
from ascendsim.ops.lowering.fusion import Fused

# The compiler's own constants, which are the same for every chip.
_OP_CYCLES, _BYTES_A_CYCLE = 10, 256
_CAPS = ((10_000_000, 5_000_000), (290_000, 150_000), (50_000, 10_000), (0, 1536))


def _op_cycles(sizes_bytes: Iterable[int]) -> int:
    return _OP_CYCLES + (max(sizes_bytes) - 1) // _BYTES_A_CYCLE


def estimated_cycles(instructions: Iterable[tuple[Instruction, int]]) -> int:
    """As the compiler guesses them: by each op's largest tile, whatever the op."""
    total = 0
    for instruction, times in instructions:
        tiles = [
            x for x in (*instruction.reads, instruction.write) if isinstance(x, Operand | Region)
        ]
        total += times * _op_cycles(
            prod(x.shape) * (x.view if isinstance(x, Region) else x).dtype.size_bytes for x in tiles
        )
    return total


def cap_cycles(stages: Sequence[Stage]) -> int:
    """The more work a block has, the larger its subgraphs may be."""
    total = sum(estimated_cycles(stage.instructions()) for stage in stages)
    return next(cap for least, cap in _CAPS if total >= least)


def _is_load(value: Value) -> bool:
    return value.view is not None and not value.inputs


def subgraph_of(fused: Fused, tile: Shape, cap: float) -> dict[Value, int]:
    """For each value that is computed. A load goes with each subgraph that reads it."""
    whole = any(value.routine or value.scattered for value in fused.values)
    stored = [value for value, _ in fused.stores]
    found, number, spent, loaded = {}, 0, 0, set[Value]()

    def cycles(*values: Value) -> int:
        return _op_cycles(prod(clip(tile, x.shape)) * x.dtype.size_bytes for x in values)

    for value in (value for value in fused.values if not _is_load(value)):
        loads = set(filter(_is_load, value.operands))
        own = cycles(value, *value.operands) + cycles(value) * stored.count(value)
        if spent and not whole and spent + own + sum(map(cycles, loads - loaded)) > cap:
            number, spent, loaded = number + 1, 0, set()
        found[value], spent = number, spent + own + sum(map(cycles, loads - loaded))
        loaded |= loads
    return found


def cut(fused: Fused, subgraphs: dict[Value, int], allocate: Callable[[Spec], View]) -> list[Fused]:
    """What passes from one part to another goes through global memory, and is not rounded."""
    last, read = max(subgraphs.values()), {x.view.storage for x in fused.values if x.view}
    stores: list[list[tuple[Value, View]]] = [[] for _ in range(last + 1)]
    for value, view in fused.stores:  # An input is overwritten only when no part needs it.
        stores[last if view.storage in read else subgraphs.get(value, last)].append((value, view))
    uses = [(x, number) for value, number in subgraphs.items() for x in value.operands]
    uses += [(value, number) for number, own in enumerate(stores) for value, _ in own]
    passed: dict[Value, View] = {}
    for value, number in uses:
        if subgraphs.get(value, number) != number and value not in passed:
            own = stores[subgraphs[value]]
            if all(value is not x for x, _ in own):
                own.append((value, allocate(Spec(value.shape, value.dtype))))
            passed[value] = next(view for x, view in own if x is value)

    parts = []
    for number, own in enumerate(stores):
        twins: dict[Value, Value] = {}
        for value in fused.values:
            if subgraphs.get(value, number) == number:
                inputs = tuple(twins[x] if isinstance(x, Value) else x for x in value.inputs)
                twins[value] = replace(value, inputs=inputs)
            elif value in passed:
                twins[value] = Value(
                    value.name, value.dtype, value.shape, view=passed[value], source=value.source
                )
        part = Fused.of((), (), list(twins.values()), [(twins[x], view) for x, view in own])
        space = tuple(map(max, zip(*(value.shape for value in part.values), strict=True)))
        reduced = fused.reduced if any(value.reducer for value in part.values) else ()
        parts.append(replace(part, space=space, reduced=reduced))
    return parts
