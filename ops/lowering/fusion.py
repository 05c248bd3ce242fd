"""Groups neighbouring vector nodes, so that what passes between them stays on the core."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Graph, Node
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Indexed, Shape, View, pad_rank

MOST_STORES = 8  # Of windows that outlast a group. Each takes buffers of its own.


@dataclass(frozen=True, slots=True, eq=False)
class Fused:
    """One group as load, compute, store, for a tile of any size."""

    space: Shape
    reduced: Shape
    values: tuple[Value, ...]
    stores: tuple[tuple[Value, View], ...]

    @staticmethod
    def of(
        space: Shape, reduced: Shape, values: Sequence[Value], stores: Iterable[tuple[Value, View]]
    ) -> Fused:
        """Keeps only the values that a store needs."""
        kept = tuple(stores)
        live = {value for value, _ in kept}
        for value in reversed(values):
            if value in live:
                live.update(value.operands)
        return Fused(space, reduced, tuple(value for value in values if value in live), kept)

    def depths(self) -> dict[Value, int]:
        """How many rounds of reductions each value waits for."""
        depth: dict[Value, int] = {}
        for value in self.values:
            depth[value] = max((depth[x] for x in value.operands), default=0) + bool(value.reducer)
        return depth


@dataclass(slots=True)
class Group:
    lasting: Collection[int] = ()  # Storages that are needed after the last node.
    nodes: list[Node] = field(default_factory=list)
    space: Shape = (1,)
    reduced_from_end: Shape = ()  # Counted from the last axis, since the rank may still grow.
    settled: bool = False  # The space can no longer grow.
    read: dict[int, set[View]] = field(default_factory=dict)
    written: dict[int, set[View]] = field(default_factory=dict)

    def admit(self, node: Node, overwrites: bool) -> bool:
        """Takes `node` in if one tile of the group can compute its share of it alone."""
        rank = max(len(self.space), len(node.space))
        ours, theirs = pad_rank(self.space, rank), pad_rank(node.space, rank)
        reduced = tuple(axis - len(node.space) for axis in node.reduced)
        # Run again for every tile that stretches it, a reduction or an overwrite would be wrong.
        must_span = bool(reduced) or overwrites
        if self.nodes:
            grows = ours != theirs and _within(ours, theirs) and not self.settled
            if not (grows or ours == theirs or (_within(theirs, ours) and not must_span)):
                return False
            if reduced and self.reduced_from_end not in ((), reduced):
                return False
            first = self.nodes[0]
            if (node.tile, node.scope) != (first.tile, first.scope) or not self._sees_own_tile(
                node, rank
            ):
                return False
        self.nodes.append(node)
        self.space = tuple(map(max, ours, theirs))
        self.reduced_from_end = reduced or self.reduced_from_end
        self.settled |= must_span
        for view in node.inputs:
            self.read.setdefault(view.storage, set()).add(view)
        for view in stored_views(node):
            self.written.setdefault(view.storage, set()).add(view)
        return True

    def _sees_own_tile(self, node: Node, rank: int) -> bool:
        """Whether no tile would touch an element that another tile writes."""
        stored = stored_views(node)
        if (
            any(view.storage in self.lasting for view in stored)
            and sum(
                len(views) for storage, views in self.written.items() if storage in self.lasting
            )
            >= MOST_STORES
        ):
            return False
        return not any(
            _clash(view, other, rank)
            for views, others in ((node.inputs + stored, self.written), (stored, self.read))
            for view in views
            for other in others.get(view.storage, ())
        )


def _clash(first: View, second: View, rank: int) -> bool:
    same_tiles = first.padded(rank) == second.padded(rank) and not isinstance(first, Indexed)
    return not same_tiles and first.may_overlap(second)


def _within(inner: Shape, outer: Shape) -> bool:
    return all(a in (1, b) for a, b in zip(inner, outer, strict=True))


def stored_views(node: Node) -> list[View]:
    """The node's outputs, with any axes that it dropped put back."""
    views = list(node.outputs)
    for number, view in enumerate(views):
        if len(view.shape) < len(node.space):
            kept = tuple(1 if a in node.reduced else n for a, n in enumerate(node.space))
            views[number] = view.reshaped(kept) or view
    return views


class Habits(NamedTuple):
    """Choices in writing instructions, which differ from one compiler to the next."""

    promotes: bool = False  # It computes fp16 in fp32, and hands the unrounded result onward.
    shares_loads: bool = True  # The multiplies of one mL1 x nL1 block load their operands once.
    splits_every_panel: bool = False  # split_k makes a part of each panel, not just enough parts.
    streams_tiles: bool = True  # A core overlaps its tiles, so it has a use for double buffers.
    library_routines: bool = True  # It reorders and scales as the library's general routines do.


def group_nodes(graph: Graph) -> list[list[Node]]:
    touched = {view.storage for view in graph.inputs}
    lasting = touched | {view.storage for view in graph.outputs}
    groups = [Group(lasting)]
    for node in graph.nodes:
        overwrites = any(view.storage in touched for view in node.outputs)
        touched.update(view.storage for view in node.outputs)
        if node.call.op.unit == "cube" or not node.call.op.fuses:
            groups += [Group(lasting, [node]), Group(lasting)]
        elif not groups[-1].admit(node, overwrites):
            groups.append(Group(lasting))
            groups[-1].admit(node, overwrites)
    return [group.nodes for group in groups if group.nodes]


def fuse(
    nodes: Sequence[Node],
    needed: Collection[int],
    device: Device,
    habits: Habits,
    rank: int = 1,
    combines_axes: bool = True,
) -> Fused:
    """Runs the nodes' recipes. Only the storages in `needed` are stored."""
    rank = max(rank, *(len(node.space) for node in nodes))
    space = tuple(map(max, zip(*(pad_rank(node.space, rank) for node in nodes), strict=True)))
    reduced = next(
        (tuple(a + rank - len(n.space) for a in n.reduced) for n in nodes if n.reduced), ()
    )
    emit = Emitter(device, habits.promotes, space, reduced, combines_axes, habits.library_routines)
    held: dict[View, Value] = {}
    stores: dict[View, Value] = {}
    for node in nodes:
        call, emit.source = node.call, node.source
        operands: list[object] = []
        for name, argument in zip(call.op.operands, call.arguments, strict=True):
            if isinstance(argument, Indexed):  # The recipe has the indices to load it with.
                operands.append(argument.padded(rank))
            elif isinstance(argument, View):
                view = argument.padded(rank)
                if view not in held:
                    held[view] = emit.load(view, name)
                operands.append(held[view])
            else:
                operands.append(argument)
        assert call.op.recipe is not None, "composites are expanded when the graph is built"
        result = call.op.recipe(emit, call, *operands)
        results = result if isinstance(result, tuple) else (result,)
        for value, view in zip(results, stored_views(node), strict=True):
            held[view.padded(rank)] = value
            if view.storage in needed:
                stores[view.padded(rank)] = value
    return Fused.of(space, reduced, emit.values, [(v, view) for view, v in stores.items()])


def merge_axes(fused: Fused) -> Fused:
    """The same work with neighbouring axes merged wherever every tensor allows it."""
    views = [v.view for v in fused.values if v.view] + [view for _, view in fused.stores]
    keeps_columns = any(value.by_column for value in fused.values)
    runs: list[list[int]] = []
    for axis in (a for a, extent in enumerate(fused.space) if extent != 1):
        before = runs[-1][-1] if runs else None
        if (
            before is not None
            and not (keeps_columns and axis == len(fused.space) - 1)
            and (before in fused.reduced) == (axis in fused.reduced)
            and all((v.shape[before] == 1) == (v.shape[axis] == 1) for v in fused.values)
            and all(v.strides[before] == v.strides[axis] * v.shape[axis] for v in views)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    runs = runs or [[len(fused.space) - 1]]

    def merged(shape: Shape) -> Shape:
        return tuple(prod(shape[axis] for axis in run) for run in runs)

    def merged_view(view: View) -> View:
        strides = tuple(view.strides[run[-1]] for run in runs)
        return replace(view, shape=merged(view.shape), strides=strides)

    twins: dict[Value, Value] = {}
    for value in fused.values:
        twins[value] = replace(
            value,
            shape=merged(value.shape),
            inputs=tuple(twins[x] if isinstance(x, Value) else x for x in value.inputs),
            view=value.view and merged_view(value.view),
        )
    return Fused(
        merged(fused.space),
        tuple(number for number, run in enumerate(runs) if run[0] in fused.reduced),
        tuple(twins.values()),
        tuple((twins[value], merged_view(view)) for value, view in fused.stores),
    )
