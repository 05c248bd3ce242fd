"""Lowers a launch to one stage, whose tiles are the programs of its grid.

The instructions come from the compiler. How often each runs, and how much each transfer moves,
comes from the census of the same code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import fractal
from ascendsim.ops.ir.program import (
    SCALAR,
    Body,
    Buffer,
    CubeWork,
    Flag,
    Instruction,
    Loop,
    MoveWork,
    Operand,
    Program,
    ScalarWork,
    Stage,
    TileClass,
    VectorWork,
)
from ascendsim.ops.ir.recipes import parse_mix
from ascendsim.ops.ir.reduction import reduction_work
from ascendsim.ops.ir.tensors import ceil_div, with_extent
from ascendsim.ops.stacks.triton.blocks import as_blocks
from ascendsim.ops.stacks.triton.compiler import machine
from ascendsim.ops.stacks.triton.compiler.compiled import compiled
from ascendsim.ops.stacks.triton.compiler.machine import CARRY, Folding, Mix, Nest, Step, Steps
from ascendsim.ops.stacks.triton.compiler.planning import Place
from ascendsim.ops.stacks.triton.compiler.transfers import pattern_of
from ascendsim.ops.stacks.triton.launch import Course, Moved, TritonKernel
from ascendsim.ops.stacks.triton.regions import footprint_view, region_of
from ascendsim.ops.stacks.triton.verdict import place_name

_REDUCERS = {"mul": np.multiply, "add": np.add}  # Any other costs what a maximum does.
_ISSUE = ScalarWork("scalar.issue_ns")


def lower_launch(kernel: TritonKernel, device: Device) -> Program:
    assert kernel.dataflow is not None, "a kernel that means nothing is refused"
    graph = kernel.dataflow.blocks[0].graph
    stages = (_Writer(kernel, device).stage(),) if kernel.blocks else ()
    return Program(stages, graph.storage_bytes, graph.inputs, graph.outputs)


class _Writer:
    def __init__(self, kernel: TritonKernel, device: Device) -> None:
        assert kernel.code is not None
        assert kernel.census is not None, "it was traced to be timed"
        self._kernel, self._device = kernel, device
        self._code, self._census = kernel.code, kernel.census
        self._steps, self._layout, self._plan, _ = compiled(kernel.code, kernel.switches, device)
        # The vector cores that help a cube core. In a kernel with no dot, the core itself.
        self._peers = range(1, self._layout.peers + 1) if kernel.code.uses_cube else range(1)
        self._buffers: list[Buffer] = []
        self._numbers: dict[tuple[Any, int], int] = {}
        self._places = list(dict.fromkeys(self._plan.places.values()))
        self._neighbours: dict[Place, list[Place]] = {}

    def stage(self) -> Stage:
        kernel, classes, first = self._kernel, [], 0
        for course in self._census.courses:
            body = self._body(self._steps, course)
            classes.append(TileClass((first, 0, 0), (course.times, 1, 1), (1, 1, 1), body))
            first += course.times
        unit: Any = "cube" if self._code.uses_cube else "vector"
        cores = kernel.options.cores or self._device.cores_of(unit)
        stage = Stage(
            unit, cores, (1, 1, 1), tuple(self._buffers), tuple(classes), grid=kernel.grid
        )
        blocks = min(cores, first) if kernel.switches.loops_over_blocks else first
        return as_blocks(stage, blocks, next(iter(kernel.lines)))

    def _number(
        self, key: Any, helper: int, name: str, memory: str, size_bytes: int, at: Sequence[int]
    ) -> int:
        if (key, helper) not in self._numbers:
            self._numbers[key, helper] = len(self._buffers)
            self._buffers.append(Buffer(name, memory, size_bytes, tuple(at), helper))
        return self._numbers[key, helper]

    def _of_place(self, place: Place, helper: int) -> int:
        helper, addresses = helper * (place.memory == "UB"), place.addresses or [0]
        memory = place.memory if place.size_bytes else "REG"
        return self._number(place, helper, place_name(place), memory, place.size_bytes, addresses)

    def _operand(self, buffer: machine.Buffer, helper: int) -> Operand:
        shape = self._layout.share(buffer.shape) if helper else buffer.shape
        return Operand(self._of_place(self._plan.places[buffer], helper), buffer.dtype, shape)

    def _registers(self, helper: int) -> Operand:
        return Operand(
            self._number("registers", helper, "registers", "REG", 0, [0]), DType.INT32, ()
        )

    def _sharing(self, place: Place) -> list[Place]:
        """The others that lie in some of its bytes, at other times."""
        if place not in self._neighbours:
            self._neighbours[place] = [
                x
                for x in self._places
                if x is not place
                and x.memory == place.memory
                and len(x.addresses) == 1
                and any(
                    -place.size_bytes < a - x.addresses[0] < x.size_bytes for a in place.addresses
                )
            ]
        return self._neighbours[place]

    def _body(self, steps: Steps, course: Course) -> Body:
        body: list[Instruction | Loop] = []
        for step in steps:
            if isinstance(step, Nest):
                for scope, way in course.inner.get(step.statement.number, ()):
                    inner = self._body(step.scopes[scope], way)
                    body += [Loop(0, 0, 0, way.times, inner)] if way.times > 1 else inner
            elif not (step.name == CARRY and step in self._plan.in_place):
                for helper in self._cores_of(step):
                    body += self._instructions(step, course, helper)
        return _with_scalar_work_joined(body)

    def _cores_of(self, step: Step) -> Sequence[int]:
        if step.pipe == SCALAR and not step.buffers:  # Each core works its own addresses out.
            return sorted({0, *self._peers})
        # Where a path joins them, the cube hands each vector core its share.
        hands_over = step.write is not None and step.write.memory == "UB"
        return [0] if step.on_cube and not hands_over else self._peers

    def _instructions(
        self, step: Step, course: Course, helper: int
    ) -> Iterator[Instruction | Loop]:
        moved = course.moved.get(step.access.number) if step.access else None
        reads = tuple(self._operand(x, helper) for x in step.reads)
        write = self._operand(step.write, helper) if step.write else self._registers(helper)
        waits = [Flag(x.buffer, "filled") for x in reads]
        for buffer in (*step.scratch, *filter(None, [step.write])):
            place = self._plan.places[buffer]
            waits += [
                Flag(self._of_place(x, helper), "free") for x in (place, *self._sharing(place))
            ]
        work = tuple(x for own in step.work for x in self._work(own, step, helper))
        made = Instruction(
            step.name, step.pipe, reads, write, waits=tuple(waits), source=step.line.where,
            helper=helper * (not step.on_cube or step.pipe == SCALAR), work=work,
            in_place=step.updates or step.name == CARRY or step in self._plan.in_place,
        )  # fmt: skip
        if step.name == "dot":
            yield from self._dot(made, step)
        elif moved:
            yield from self._transfer(made, step, moved)
        elif not step.access:
            yield from self._issued(made)
        elif step.write:  # Its mask keeps nothing, so the buffer is only filled.
            yield from self._fill(made, step)

    def _fill(self, load: Instruction, step: Step) -> Iterator[Instruction]:
        assert step.write is not None
        if step.on_cube:
            return self._issued(replace(load, name="fill", pipe=SCALAR, reads=(), work=(_ISSUE,)))
        work = self._work(Mix("dup", step.write.dtype, step.write.shape), step, load.helper)
        return self._issued(replace(load, name="fill", pipe="VECTOR", reads=(), work=tuple(work)))

    def _issued(self, instruction: Instruction) -> Iterator[Instruction]:
        if instruction.pipe != SCALAR:
            helper, source = instruction.helper, instruction.source
            yield Instruction(
                "scalar",
                SCALAR,
                (),
                self._registers(helper),
                work=(_ISSUE,),
                helper=helper,
                source=source,
            )
        yield instruction

    def _work(self, work: machine.Work, step: Step, helper: int) -> Sequence[Any]:
        share = self._layout.share if helper else lambda shape: shape
        if isinstance(work, Folding):
            shape, reducer = share(work.shape), _REDUCERS.get(work.function, np.maximum)
            inner = prod(shape[work.axis + 1 :])
            shape = (prod(shape[: work.axis]), shape[work.axis], *[inner] * (inner > 1))
            return reduction_work(reducer, work.dtype, shape, (1,), self._device)
        if isinstance(work, ScalarWork) and step.turns_scalar and helper:
            return [work._replace(times=work.times / self._layout.peers)]
        if not isinstance(work, Mix):
            return [work]
        shape, dtype = share(work.shape), work.dtype
        elements, columns = prod(shape), next((n for n in reversed(shape) if n != 1), 1)
        if dtype is DType.BOOL:  # Masks are bits.
            dtype, elements = DType.INT16, ceil_div(elements, 16)
        if any(map(self._layout.is_spread, step.buffers)):
            elements *= self._device.memory.block_bytes // dtype.size_bytes
        columns = elements if step.is_flat or elements % columns else columns
        in_ub = [x for x in step.buffers if x not in self._layout.in_registers]
        starts = not any(x in self._layout.in_registers for x in step.reads)
        mix = parse_mix(work.instructions)
        return [VectorWork(mix, dtype, elements // columns, columns, 1, len(in_ub), starts)]

    def _dot(self, whole: Instruction, step: Step) -> Iterator[Instruction | Loop]:
        """The library's routine cuts k into pieces, two of which fit into L0A and L0B."""
        (work,), memory = step.work, self._device.memory
        assert isinstance(work, CubeWork)
        unit, size_bytes = fractal(work.dtype, self._device), work.dtype.size_bytes
        most = min(memory.l0a_bytes // work.m, memory.l0b_bytes // work.n) // (2 * size_bytes)
        pieces = ceil_div(work.k, max(unit, most // unit * unit))
        k, moves, held = ceil_div(work.k, pieces), [], []
        for source, name, extent in zip(whole.reads, ("L0A", "L0B"), (work.m, work.n), strict=True):
            assert isinstance(source, Operand)
            half = (memory.l0a_bytes if name == "L0A" else memory.l0b_bytes) // 2
            held.append(
                Operand(
                    self._number(name, 0, "pieces of k", name, half, [0, half]),
                    work.dtype,
                    (k, extent),
                )
            )
            waits = Flag(source.buffer, "filled"), Flag(held[-1].buffer, "free")
            moves.append(
                Instruction(
                    f"to {name}",
                    "MTE1",
                    (source,),
                    held[-1],
                    work=(MoveWork(k),),
                    waits=waits,
                    source=whole.source,
                )
            )
        waits_for = (
            *(Flag(x.buffer, "filled") for x in held),
            *(x for x in whole.waits if x.state == "free"),
        )
        piece = replace(
            whole, reads=tuple(held), work=(work._replace(k=k),), waits=waits_for, in_place=True
        )
        *issue, _ = self._issued(piece)
        yield from issue
        yield from [Loop(0, 0, 0, pieces, (*moves, piece))] if pieces > 1 else (*moves, piece)

    def _transfer(
        self, made: Instruction, step: Step, moved: Moved
    ) -> Iterator[Instruction | Loop]:
        assert step.access is not None
        access, writes, extents = step.access.detail, step.access.writes, moved.extents
        pattern = pattern_of(access, self._code)
        if made.pipe == SCALAR:  # Its loop ends where its mask does.
            share = prod(extents) / prod(access.shape)
            own = (x for x in made.work if isinstance(x, ScalarWork))
            made = replace(made, work=tuple(x._replace(times=x.times * share) for x in own))
            pattern = "elements"
        if made.helper and access.shape and self._layout.share(access.shape) != access.shape:
            extents = with_extent(extents, 0, ceil_div(extents[0], self._layout.peers))
        whole = self._census.footprints[moved.storage, writes]
        footprint = footprint_view(whole, moved.storage, self._kernel.grid)
        region, transfers = region_of(step, moved._replace(extents=extents), pattern, footprint)
        # A store may also load: what it will merge with, or what an atomic found there.
        if writes and step.write is None:
            made = replace(made, write=region)
        else:
            made = replace(made, reads=(region, *made.reads))
        into_ub = step.write and made.pipe == "MTE2" and not step.on_cube
        if into_ub and access.fills and moved.extents != access.shape:
            yield from self._fill(made, step)
            made = replace(made, in_place=True)
        yield from self._issued(made)
        if transfers > 1:
            yield Loop(0, 0, 0, transfers - 1, tuple(self._issued(replace(made, in_place=True))))


def _with_scalar_work_joined(body: list[Instruction | Loop]) -> Body:
    """Neighbouring scalar operations that touch no buffer become one instruction on each core."""
    joined: list[Instruction | Loop] = []
    open_at: dict[int, int] = {}  # By core: where its latest such instruction stands.
    for item in body:
        is_plain = (
            isinstance(item, Instruction) and item.name in ("scalar", "branch") and not item.reads
        )
        if isinstance(item, Loop):
            open_at.clear()
        elif not is_plain:
            open_at.pop(item.helper, None)
        elif item.helper in open_at and isinstance(
            old := joined[open_at[item.helper]], Instruction
        ):
            joined[open_at[item.helper]] = replace(
                old, work=old.work + item.work, source=item.source
            )
            continue
        else:
            open_at[item.helper] = len(joined)
        joined.append(item)
    return tuple(joined)
