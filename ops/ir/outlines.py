"""Straight code with its addresses taken out, so that a loop's iterations come out equal."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ascendsim.ops.ir.directives import Directives
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.tensors import Indexed, View


@dataclass(frozen=True, eq=False)
class Outline:
    """Nodes on storages that are numbered from 0."""

    nodes: tuple[Node, ...]
    storage_bytes: tuple[int, ...]
    directives: Directives = Directives()  # noqa: RUF009  It is frozen.


SUBMIT = Outline((), ())  # Stands where a batch must end.


class Instance(NamedTuple):
    """An outline, and where each of its storages lies."""

    outline: Outline
    storages: list[int]
    offsets_bytes: list[int]


class Outliner:
    """Offsets may stand for many iterations at once. `peek` gives that of the one that runs."""

    def __init__(self, peek: Callable[[int], int] = int) -> None:
        self._peek = peek
        self._known: dict[Hashable, Outline] = {}

    def instance(self, nodes: Sequence[Node], first_own: int, directives: Directives) -> Instance:
        """The storages from `first_own` on were allocated for these nodes, and stay whole. Of the
        others, each window becomes a storage of its own unless a write ties it to another."""
        views = [view for node in nodes for view in (*node.inputs, *node.outputs)]
        written = {id(view) for node in nodes for view in node.outputs}
        earlier: dict[int, dict[int, View]] = {}
        for view in views:
            if view.storage < first_own:
                earlier.setdefault(view.storage, {})[id(view)] = view
        anchors: dict[int, View] = {}
        for windows in earlier.values():
            anchors |= self._anchors(list(windows.values()), written)

        numbers: dict[Hashable, int] = {}
        storages, offsets, placed = list[int](), list[int](), list[tuple[int, int]]()
        for view in views:
            anchor = anchors.get(id(view))
            number = numbers.setdefault((id(anchor),) if anchor else view.storage, len(numbers))
            if number == len(storages):
                storages.append(view.storage)
                offsets.append(anchor.offset * anchor.dtype.size_bytes if anchor else 0)
            inner = 0 if view is anchor else view.offset - offsets[number] // view.dtype.size_bytes
            placed.append((number, int(inner)))
        key = (
            tuple(map(_call_key, nodes)),
            tuple(map(_layout_key, views)),
            tuple(placed),
            directives,
        )
        if key not in self._known:
            self._known[key] = Outline(*_localised(nodes, placed, len(storages)), directives)
        return Instance(self._known[key], storages, offsets)

    def _anchors(self, windows: list[View], written: set[int]) -> dict[int, View]:
        """For each window of one storage, the one from whose start its own is counted."""
        if len(windows) == 1:
            return {id(windows[0]): windows[0]}
        fixed = {
            id(x): x if type(x.offset) is int else replace(x, offset=self._peek(x.offset))
            for x in windows
        }
        if len({view.dtype.size_bytes for view in windows}) > 1:
            return dict.fromkeys(fixed, replace(windows[0], offset=0))
        groups: list[list[View]] = []
        open_groups: list[list[View]] = []  # Those that reach as far as the sweep has come.
        ends = {key: x.offset + x.reach_bytes() // x.dtype.size_bytes for key, x in fixed.items()}

        def tied(one: int, other: int) -> bool:
            if one in written or other in written:
                return fixed[one].may_overlap(fixed[other])
            return fixed[one].offset == fixed[other].offset

        for view in sorted(windows, key=lambda view: fixed[id(view)].offset):
            start = fixed[id(view)].offset
            open_groups = [g for g in open_groups if any(ends[id(x)] > start for x in g)]
            met = [g for g in open_groups if any(tied(id(view), id(x)) for x in g)]
            if not met:
                groups.append([view])
                open_groups.append(groups[-1])
                continue
            met[0].append(view)
            for group in met[1:]:
                met[0] += group
                group.clear()
        return {id(view): group[0] for group in groups for view in group}


def _call_key(node: Node) -> Hashable:
    call = node.call
    scalars = [x is not None and (isinstance(x, View) or repr(x)) for x in call.arguments]
    return call.op, tuple(scalars), repr(call.keywords), node.tile, node.source, node.scope


def _layout_key(view: View) -> Hashable:
    lookups = isinstance(view, Indexed) and (view.lookups, view.by_element, view.runs)
    return view.shape, view.strides, view.dtype, view.format, lookups


def _localised(
    nodes: Sequence[Node], placed: list[tuple[int, int]], storages: int
) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    places, sizes = iter(placed), [0] * storages

    def local(view: View) -> View:
        number, offset = next(places)
        sizes[number] = max(sizes[number], offset * view.dtype.size_bytes + view.reach_bytes())
        return replace(view, storage=number, offset=offset)

    return tuple([node.on(local) for node in nodes]), tuple(sizes)
