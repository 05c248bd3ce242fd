"""Joins stages that follow one another into subgraphs, each of which runs on one core."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ascendsim.ops.ir.directives import Scope
from ascendsim.ops.ir.program import Stage, walk
from ascendsim.ops.ir.tensors import Indexed, View
from ascendsim.ops.stacks.pypto.tasks.cap import estimated_cycles

# Groups of unequal counts join if both have this many subgraphs, or if one's are this short.
_PLENTY, _SHORT_CYCLES = 20, 512


class Origin(NamedTuple):
    """What task-making needs to know of the nodes that a stage was lowered from."""

    scope: Scope | None
    labels: frozenset[str]
    spills: bool = False  # UB has no room for what it hands on.
    pieces: int = 1  # Into how many tiles each of those that were asked for was subdivided.


class Part(NamedTuple):
    """Tiles of one class of one stage."""

    stage: int
    tile_class: int
    tiles: int
    held: frozenset[View] = frozenset()  # Operands that an earlier part has left in L1.


class Kind(NamedTuple):
    """Equal subgraphs."""

    number: int
    parts: tuple[Part, ...]

    def times(self, factor: int) -> tuple[Part, ...]:
        return tuple(part._replace(tiles=part.tiles * factor) for part in self.parts)

    def bundled(self, each: int, sets: int = 1) -> list[Kind]:
        """The tasks that result from merging `each` subgraphs at a time, within each equal set."""
        whole, rest = divmod(self.number // sets, each)
        kinds = Kind(whole * sets, self.times(each)), Kind(sets * bool(rest), self.times(rest))
        return [x for x in (*kinds, Kind(self.number % sets, self.parts)) if x.number]


@dataclass(eq=False)
class Group:
    """The subgraphs of some stages."""

    stages: list[int]
    kinds: list[Kind]
    scope: Scope | None
    cycles: int  # Of its largest subgraph, as the compiler estimates them.
    after: set[int] = field(default_factory=set)  # Stages that must come first, however far back.

    @property
    def subgraphs(self) -> int:
        return sum(kind.number for kind in self.kinds)


class Groups:
    """A block's groups. Two are never merged if a third must run between them."""

    def __init__(self, stages: Sequence[Stage], origins: Sequence[Origin]) -> None:
        self.stages, self.origins = stages, origins
        self.of: list[Group] = []
        # For each stage, those that it reads from, with the window as each of the two sees it.
        self.feeds: list[list[tuple[int, View, View]]] = []
        self.readers: list[set[int]] = [set() for _ in stages]
        touched: dict[int, list[tuple[int, View, bool]]] = {}
        for number, stage in enumerate(stages):
            kinds = [Kind(x.tiles, (Part(number, n, 1),)) for n, x in enumerate(stage.classes)]
            pieces = origins[number].pieces
            kinds = [whole for kind in kinds for whole in kind.bundled(pieces)]
            cycles = estimated_cycles(walk(stage.prologue + stage.classes[0].body, pieces))
            group, feeds = Group([number], kinds, origins[number].scope, cycles), []
            own = stage.windows()
            for view, writes in own:
                for earlier, other, wrote in touched.get(view.storage, ()):
                    if (writes or wrote) and view.may_overlap(other):
                        group.after |= {earlier, *self.of[earlier].after}
                        if not writes:
                            feeds.append((earlier, other, view))
                            self.readers[earlier].add(number)
            for view, writes in own:
                touched.setdefault(view.storage, []).append((number, view, writes))
            self.of.append(group)
            self.feeds.append(feeds)

    def all(self) -> list[Group]:
        return list(dict.fromkeys(self.of))

    def unit(self, group: Group) -> str:
        return self.stages[group.stages[0]].unit

    def producers(self, group: Group) -> list[Group]:
        found = {earlier for stage in group.stages for earlier, _, _ in self.feeds[stage]}
        return list(dict.fromkeys(self.of[n] for n in sorted(found - set(group.stages))))

    def consumers(self, group: Group) -> list[Group]:
        found = set[int]().union(*(self.readers[stage] for stage in group.stages))
        return list(dict.fromkeys(self.of[n] for n in sorted(found - set(group.stages))))

    def are_adjacent(self, one: Group, other: Group) -> bool:
        """Whether no third group must run between them."""
        both = {*one.stages, *other.stages}
        return all(self.of[n].after.isdisjoint(both) for n in (one.after | other.after) - both)

    def unite(self, one: Group, other: Group, kinds: list[Kind], cycles: int) -> None:
        one.stages, one.kinds, one.cycles = sorted(one.stages + other.stages), kinds, cycles
        one.scope, one.after = one.scope or other.scope, (one.after | other.after) - {*one.stages}
        for stage in other.stages:
            self.of[stage] = one
        for group in self.all():
            if not group.after.isdisjoint(one.stages):
                group.after |= one.after.union(one.stages)


def join_subgraphs(groups: Groups, cap: int) -> None:
    for number, origin in enumerate(groups.origins):
        alone = True
        for producer in groups.producers(groups.of[number]):
            group = groups.of[number]
            scoped = group.scope is not None and group.scope == producer.scope
            if scoped or alone or groups.consumers(producer) == [group]:
                alone &= not _join(groups, producer, group, None if scoped else cap)
        if origin.scope and origin.scope.takes_parallel:
            _collapse(groups.of[number])
            for other in dict.fromkeys(groups.of[:number]):
                if other.scope == origin.scope and other is not groups.of[number]:
                    _join(groups, other, groups.of[number], None)


def _join(groups: Groups, first: Group, second: Group, cap: int | None) -> bool:
    """With no `cap` they are of one scope, which joins them whatever that costs."""
    if groups.unit(first) != groups.unit(second) or not groups.are_adjacent(first, second):
        return False
    few, many = sorted((first, second), key=lambda group: group.subgraphs)
    nested = few.subgraphs == 1 or _nest(groups, first, second, few is first)
    cycles = few.cycles + many.cycles * (many.subgraphs // few.subgraphs)
    if cap is not None:
        scopes = [group.scope for group in (first, second) if group.scope]
        suited = few.subgraphs == many.subgraphs or (
            few.subgraphs >= _PLENTY or min(few.cycles, many.cycles) <= _SHORT_CYCLES
        )
        if (
            groups.unit(first) == "cube"
            or not (nested and suited and cycles <= cap)
            or few.subgraphs == 1 < many.subgraphs
            or len(scopes) > 1
            or not all(scope.takes_outsiders for scope in scopes)
        ):
            return False
    elif few.subgraphs == 1 or not nested:
        _collapse(few)
        _collapse(many)
        cycles = few.cycles + many.cycles
    pairs = list(zip(few.kinds, many.kinds, strict=False))
    if len(few.kinds) != len(many.kinds) or any(b.number % a.number for a, b in pairs):
        return False  # Their ragged edges differ.
    kinds = [
        Kind(a.number, tuple(sorted(a.parts + b.times(b.number // a.number)))) for a, b in pairs
    ]
    groups.unite(first, second, kinds, cycles)
    return True


def _collapse(group: Group) -> None:
    parts = sorted(part for kind in group.kinds for part in kind.times(kind.number))
    group.cycles, group.kinds = group.cycles * group.subgraphs, [Kind(1, tuple(parts))]


def _nest(groups: Groups, first: Group, second: Group, first_is_coarser: bool) -> bool:
    """Whether each subgraph of the finer group meets just one of the other."""
    for stage in second.stages:
        for earlier, written, read in groups.feeds[stage]:
            if earlier not in first.stages:
                continue
            if isinstance(written, Indexed) or isinstance(read, Indexed):
                return False
            cuts = [_cuts(groups.stages[earlier], written), _cuts(groups.stages[stage], read)]
            coarse, fine = cuts if first_is_coarser else cuts[::-1]
            if written.offset != read.offset or not all(
                any(piece and span == whole and step % piece == 0 for piece, whole in fine)
                for step, span in coarse
            ):
                return False
    return True


def _cuts(stage: Stage, view: View) -> list[tuple[int, int]]:
    """For each axis that tiles cut, the elements from one tile to the next and across them all.
    Both are 0 where every tile sees the same."""
    axes = zip(stage.tile, stage.counts, view.strides, view.shape, strict=True)
    return [
        (tile * stride * (extent > 1), extent * stride * (extent > 1))
        for tile, count, stride, extent in axes
        if count > 1
    ]
