"""Writes out what each kind of task runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from ascendsim.configs.model import Device
from ascendsim.ops.ir.directives import Directives
from ascendsim.ops.ir.program import (
    Body,
    Buffer,
    Flag,
    Instruction,
    Loop,
    Operand,
    Program,
    Region,
    Stage,
    TaskGroup,
    TileClass,
)
from ascendsim.ops.ir.tensors import Indexed, View, with_extent
from ascendsim.ops.stacks.pypto.tasks.merging import merge_cube, merge_vector, reuse_l1
from ascendsim.ops.stacks.pypto.tasks.subgraphs import Group, Groups, Kind, Origin, join_subgraphs

_HANDED_ON_SHARE = 0.5  # Of UB, for what stages hand on. The tiles that they work on take the rest.

_Place = TypeVar("_Place")


def with_tasks(
    program: Program, origins: Sequence[Origin], directives: Directives, cap: int, device: Device
) -> Program:
    groups = Groups(program.stages, origins)
    join_subgraphs(groups, cap)
    spared = _spared(groups, program, device)
    notes = merge_vector(groups, directives.vec_nbuffer)
    bands = reuse_l1(groups, directives.cube_l1_reuse, device)
    merge_cube(groups, directives.cube_nbuffer)
    stages = [
        replace(stage, band=(len(stage.tile) - 2, bands[number])) if number in bands else stage
        for number, stage in enumerate(program.stages)
    ]
    task_groups = [
        TaskGroup(tuple(x.stages), tuple(_task(kind, stages, spared) for kind in x.kinds))
        for x in sorted(groups.all(), key=lambda group: (len(group.after), group.stages))
    ]
    return replace(
        program,
        stages=tuple(stages),
        notes=(*program.notes, *notes),
        task_groups=tuple(task_groups),
    )


class _Spared(NamedTuple):
    """The storages that a stage finds in UB, and those of them that no other task needs."""

    loads: set[int]
    stores: set[int]


def _spared(groups: Groups, program: Program, device: Device) -> list[_Spared]:
    """For each stage, what it finds in UB already."""
    given, results = ({view.storage for view in x} for x in (program.inputs, program.outputs))
    readers: dict[int, set[Group]] = {}
    for stage, group in zip(groups.stages, groups.of, strict=True):
        for region in (x for x, writes, _ in stage.regions() if not writes):
            readers.setdefault(region.view.storage, set()).add(group)
    found = {}
    for group in groups.all():
        kept = _kept_on_core(group, groups, device) - given
        found[group] = _Spared(kept, {x for x in kept - results if readers[x] == {group}})
    return [found[group] for group in groups.of]


def _kept_on_core(group: Group, groups: Groups, device: Device) -> set[int]:
    """The storages that pass between a subgraph's stages without leaving UB."""
    spans: dict[int, tuple[int, int, int]] = {}
    barred = set()
    for stage in group.stages if groups.unit(group) == "vector" else ():
        for earlier, written, read in groups.feeds[stage]:
            first = spans.get(read.storage, (earlier,))[0]
            spans[read.storage] = first, stage, read.size_bytes // group.subgraphs
            looked_up = isinstance(written, Indexed) or isinstance(read, Indexed)
            if earlier not in group.stages or groups.origins[earlier].spills or looked_up:
                barred.add(read.storage)
    kept: dict[int, tuple[int, int, int]] = {}
    for storage, (first, last, size_bytes) in spans.items():
        beside = sum(size for start, stop, size in kept.values() if start < last and first < stop)
        room_bytes = _HANDED_ON_SHARE * device.memory.ub_usable_bytes
        if storage not in barred and beside + size_bytes <= room_bytes:
            kept[storage] = first, last, size_bytes
    return set(kept)


def _task(kind: Kind, stages: Sequence[Stage], spared: Sequence[_Spared]) -> Stage:
    """Stages with equal buffers take turns in them."""
    buffers, firsts, begun = list[Buffer](), dict[tuple[Buffer, ...], int](), set[int]()
    body: Body = ()
    for number, tile_class, tiles, held in kind.parts:
        stage = stages[number]
        own: Body = (Loop(0, 0, 0, tiles, stage.classes[tile_class].body),)
        own = own if tiles > 1 else stage.classes[tile_class].body
        if number not in begun:
            own = stage.prologue + own
        begun.add(number)
        if (first := firsts.setdefault(stage.buffers, len(buffers))) == len(buffers):
            buffers += stage.buffers
        body += _Rewriter(first, held, spared[number]).body(own)
    ones = (1,) * max(len(stages[number].tile) for number in begun)
    every = TileClass((0,) * len(ones), with_extent(ones, 0, kind.number), ones, body)
    return Stage(stage.unit, stage.cores, ones, tuple(buffers), (every,), row_bursts=True)


class _Rewriter:
    """Renumbers a stage's buffers, and takes out the transfers that the task is spared."""

    def __init__(self, first: int, held: Collection[View], spared: _Spared) -> None:
        self._first, self._held, self._spared = first, held, spared

    def body(self, body: Body) -> Body:
        if not (self._first or self._held or self._spared.loads):
            return body
        return tuple(
            replace(x, body=self.body(x.body)) if isinstance(x, Loop) else self._instruction(x)
            for x in body
            if isinstance(x, Loop) or not self._is_spared(x)
        )

    def _is_spared(self, instruction: Instruction) -> bool:
        source, target = instruction.reads[0], instruction.write
        return (isinstance(source, Region) and source.view in self._held) or (
            isinstance(target, Region) and target.view.storage in self._spared.stores
        )

    def _instruction(self, instruction: Instruction) -> Instruction:
        reads, source = instruction.reads, instruction.reads[0]
        if isinstance(source, Region) and source.view.storage in self._spared.loads:
            instruction, reads = replace(instruction, name="kept in UB", pipe="VECTOR"), ()
        return replace(
            instruction,
            reads=tuple(map(self._moved, reads)),
            write=self._moved(instruction.write),
            waits=tuple(Flag(buffer + self._first, state) for buffer, state in instruction.waits),
        )

    def _moved(self, place: _Place) -> _Place:
        return (
            replace(place, buffer=place.buffer + self._first)
            if isinstance(place, Operand)
            else place
        )
