"""Instantiates a fused group's ordering for one tile, as a stage on the vector cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.form import Form
from ascendsim.ops.ir.op import Term
from ascendsim.ops.ir.program import (
    Array,
    Body,
    Constant,
    Coordinate,
    Flag,
    Instruction,
    Operand,
    Picks,
    Region,
    ScalarWork,
    Source,
    Stage,
    VectorWork,
)
from ascendsim.ops.ir.recipes import Costs, parse_mix
from ascendsim.ops.ir.reduction import combining_instruction, identity, reduce_tile, reduction_work
from ascendsim.ops.ir.tensors import BYTE_BITS, Indexed, Shape, View, ceil_div, clip, with_extent
from ascendsim.ops.ir.tiling import Arena, flags, sweep, tile_classes
from ascendsim.ops.lowering.fusion import Fused
from ascendsim.ops.lowering.ordering import Action, Ordering, ordered, place_bytes, plane

_Work = tuple[VectorWork | ScalarWork, ...]


@dataclass(frozen=True, slots=True)
class Fit:
    """How a tile is held in UB."""

    tile: Shape
    ordering: Ordering
    slots: int
    ub_bytes: int


class Pipeline:
    """A fused group on one device. It serves many tiles, and keeps what they share."""

    def __init__(
        self, fused: Fused, device: Device, capacity_bytes: int, form: Form | None = None
    ) -> None:
        self.form = form
        self.fused, self.device, self.capacity_bytes = fused, device, capacity_bytes
        self.space, self.reduced = fused.space, fused.reduced
        self.run = max((value.routine.run for value in fused.values if value.routine), default=0)
        self.swept = () if self.run else self.reduced  # The axes that one core takes whole.
        self._orderings: dict[tuple[object, ...], Ordering] = {}

    def layout(self, tile: Shape, slots: int, tight: bool = False, in_passes: bool = False) -> Fit:
        if self.run and self.reduced:
            tile = with_extent(tile, self.reduced[0], self.run)
        tile = clip(tile, self.space)
        cut = tuple(extent < whole for extent, whole in zip(tile, self.space, strict=True))
        in_passes = in_passes or any(cut[axis] for axis in self.swept)
        key = (in_passes, cut, tight)
        if key not in self._orderings:
            registers = self.device.vector.operands_in == "registers"
            self._orderings[key] = ordered(
                self.fused, in_passes=in_passes, cut=cut, tight=tight, registers=registers
            )
        block_bytes = self.device.memory.block_bytes
        ub_bytes = sum(
            place_bytes(place, tile, block_bytes) * (slots if place.streamed else 1)
            for place in self._orderings[key].places
            if place.memory == "UB"
        )
        return Fit(tile, self._orderings[key], slots, ub_bytes)

    def fit(self, tile: Shape, buffers: int | None = None) -> Fit:
        """The roomiest layout that UB holds, or else the smallest, which the caller must refuse."""
        for slots, tight in ((2, False), (1, False), (1, True))[buffers == 1 :]:
            fit = self.layout(tile, slots, tight)
            if fit.ub_bytes <= self.capacity_bytes:
                return fit
        if self.run and any(tile[axis] < fit.tile[axis] for axis in self.reduced):
            return self._with_fewer_rows(fit, tile, buffers)
        return fit

    def terms(self, fit: Fit) -> list[Term]:
        """What `fit` holds in UB."""
        block_bytes = self.device.memory.block_bytes
        return [
            Term(x.name, place_bytes(x, fit.tile, block_bytes) * (fit.slots if x.streamed else 1))
            for x in fit.ordering.places
            if x.memory == "UB"
        ]

    def _with_fewer_rows(self, fit: Fit, tile: Shape, buffers: int | None) -> Fit:
        """A tile that was widened to a whole run makes up for that on its other axes."""
        for axis, extent in enumerate(fit.tile):
            if extent > 1 and axis not in self.reduced:
                return self.fit(with_extent(tile, axis, ceil_div(extent, 2)), buffers)
        raise InputError(
            f"sorting one run needs {fit.ub_bytes:,} B, and UB has {self.capacity_bytes:,}. "
            "Use a device with a larger UB."
        )

    def stage(self, fit: Fit, cores: int, chunk: Shape | None = None) -> Stage:
        """A core takes whole rows, or with `chunk` that much of them, for a partial result."""
        whole = tuple(
            self.space[a] if a in self.swept else extent for a, extent in enumerate(fit.tile)
        )
        arena = Arena()
        writer = BodyWriter(self, fit, arena, chunk=chunk)
        classes = tile_classes(self.space, chunk or whole, writer.body)
        return Stage(
            "vector", cores, chunk or whole, tuple(arena.buffers), classes, writer.prologue()
        )


def _bytes_of_bits(view: View, tile: Shape) -> Region:
    """Only the packed bytes are moved, and each element finds its own among them."""

    def index(at: Sequence[Array]) -> tuple[tuple[Array, ...], bool]:
        rows = (x * (extent > 1) for x, extent in zip(at, view.shape[:-1], strict=False))
        return (*rows, at[-1] // BYTE_BITS), True

    return Region(view, (*tile[:-1], ceil_div(tile[-1], BYTE_BITS)), picks=Picks(view, index))


class BodyWriter:
    """Allocates a ordering's buffers and writes its instructions for each class of tile."""

    def __init__(
        self,
        pipeline: Pipeline,
        fit: Fit,
        arena: Arena,
        *,
        chunk: Shape | None = None,
        helper: int = 0,
        piped: tuple[View, Callable[[Instruction], Instruction]] | None = None,
    ) -> None:
        """`piped` is a tensor that arrives from the cube core, and what becomes of its loads."""
        self.piped, self.form, self.space = piped, pipeline.form, pipeline.space
        self.device, self.reduced, self.fit = pipeline.device, pipeline.reduced, fit
        self.helper, self.first_buffer = helper, len(arena.buffers)
        self.per = chunk and tuple(n if a in self.reduced else 1 for a, n in enumerate(chunk))
        self.places = fit.ordering.places
        for place in self.places:
            size_bytes = place_bytes(place, fit.tile, self.device.memory.block_bytes)
            slots = fit.slots if place.streamed else 1
            arena.allocate(place.name, place.memory, size_bytes, slots, helper)
        self.actions = [action for block in fit.ordering.blocks for action in block.actions]
        self.shared = [True] * self.first_buffer + [False] * len(self.places)
        for action in self.actions:
            if action.kind in ("load", "store"):
                for moved in action.sources + [action] * (action.kind == "load"):
                    self.shared[self.first_buffer + moved.buffer] = True

    def prologue(self) -> tuple[Instruction, ...]:
        loads = {a.buffer: a for a in self.actions if self._hoisted(a)}
        return tuple(self.instruction(load, self.fit.tile) for load in loads.values())

    def body(self, shape: Shape) -> Body:
        body: Body = ()
        for block in self.fit.ordering.blocks:
            actions = [action for action in block.actions if not self._hoisted(action)]
            if block.looped:
                body += self._pass(actions, shape, self.reduced)
            else:
                body += self._pass(actions, clip(shape, self.fit.tile), ())
        return body

    def _hoisted(self, action: Action) -> bool:
        return action.kind == "load" and self.places[action.buffer].shared and not self.helper

    def _in_form(self, action: Action, tile: Shape, work: _Work) -> _Work:
        """The work of an instruction in the library's kernel."""
        if self.form is None:
            return work
        if self.form.reads_by_scalar and action.kind == "reduce":
            return *work, ScalarWork("vector.scalar_read_ns", prod(clip(tile, action.shape)))
        is_of_rows = self.reduced and all(action.shape[axis] == 1 for axis in self.reduced)
        if self.form.reads_by_scalar and action.kind == "map" and is_of_rows:
            return ()
        if self.form.further_work and action is self._on_every_element:
            mix = parse_mix(self.form.further_work)
            return *work, VectorWork(mix, action.value.dtype, *plane(self.space, tile))
        return work

    @cached_property
    def _on_every_element(self) -> Action | None:
        """It is given the form's further work: what is first summed, or else the widest step."""
        summed = (x.sources[0] for x in self.actions if x.kind in ("reduce", "accumulate"))
        maps = (x for x in self.actions if x.kind == "map" and x.shape == self.space)
        widest = max(maps, key=lambda x: x.value.dtype.bits, default=None)
        return next((x for x in summed if x.kind == "map"), widest)

    def _pass(self, actions: list[Action], shape: Shape, axes: Shape) -> Body:
        if not axes:
            return tuple(self.instruction(action, shape) for action in actions)
        axis = axes[0]

        def piece(extent: int) -> Body:
            return self._pass(actions, with_extent(shape, axis, extent), axes[1:])

        in_order = any(action.value.routine for action in actions)
        return sweep(axis, shape[axis], self.fit.tile[axis], piece, batchable=not in_order)

    def _operand(self, action: Action, tile: Shape) -> Operand:
        frame = clip(self.fit.tile, action.shape) if action.kind == "clear" else None
        buffer = self.first_buffer + action.buffer
        return Operand(buffer, action.value.dtype, clip(tile, action.shape), frame)

    def instruction(self, action: Action, tile: Shape) -> Instruction:
        value, kind = action.value, action.kind
        reads: tuple[Source, ...] = tuple(
            self._operand(read, tile) if isinstance(read, Action) else read for read in action.reads
        )
        name, pipe, compute, combine = value.name, "VECTOR", value.compute, None
        write: Operand | Region = self._operand(action.into or action, tile)
        work: _Work = ()
        if action.view is not None:
            shape = clip(tile, value.shape)
            view = action.view.distinct() if isinstance(action.view, Indexed) else action.view
            if kind == "load":
                region = _bytes_of_bits(view, shape) if value.packed else Region(view, shape)
                name, pipe, reads = f"load {name}", "MTE2", (region, *reads)
            else:
                name, pipe, compute, combine = "store", "MTE3", None, value.combine
                write = Region(view, shape, self.per)
        elif value.routine is not None:
            compute = partial(value.routine.compute, self.reduced)
            work = value.routine.work(
                clip(tile, value.operands[0].shape), self.reduced, self.device
            )
        elif value.reducer is None:
            work = self._work(action, tile, value.costs)
            if value.counts:
                axis = value.shape.index(max(value.shape))
                zero = Constant(0, value.dtype, value.dtype)
                reads = (Coordinate(axis, tile[axis]) if value.shape[axis] > 1 else zero,)
            elif value.by_column:
                reads += (Coordinate(len(tile) - 1, tile[-1]),)
        elif kind == "clear":
            name, reads = "clear", (identity(value.reducer, value.dtype),)
            work = self._work(action, tile, ((parse_mix("dup"), value.dtype),))
        elif kind == "accumulate":
            name, combine = f"{name} of tiles", value.reducer
            mix = parse_mix(combining_instruction(combine))
            work = self._work(action, tile, ((mix, value.dtype),))
        else:
            compute = partial(reduce_tile, value.reducer, self.reduced)
            shape = clip(tile, value.operands[0].shape)
            work = reduction_work(value.reducer, value.dtype, shape, self.reduced, self.device)
        made = Instruction(
            name, pipe, reads, write, compute, combine, self._in_form(action, tile, work), (),
            self.helper, value.source, folds=kind == "reduce",
        )  # fmt: skip
        if kind == "load" and self.piped and action.view == self.piped[0]:
            made = self.piped[1](made)
        waits = flags(made.reads, write, self.shared)
        return replace(made, waits=waits + (self._loads_of(action.view) if kind == "store" else ()))

    def _loads_of(self, view: View | None) -> tuple[Flag, ...]:
        """A store must not overtake a load of what it overwrites, even one it does not need."""
        return tuple(
            Flag(self.first_buffer + action.buffer, "filled")
            for action in self.actions
            if action.kind == "load" and action.view == view
        )

    def _work(self, action: Action, tile: Shape, costs: Costs) -> tuple[VectorWork, ...]:
        rows, columns = plane(action.shape, tile)
        if self.form and self.form.packs_rows:
            rows, columns = 1, rows * columns
        in_ub = [
            x
            for x in (*action.sources, action)
            if self.places[x.buffer].memory == "UB" and x.shape[-1] == action.shape[-1]
        ]
        return tuple(
            VectorWork(
                mix, dtype, rows, columns, rows if mix[0][0] == "row_expand" else 1,
                len(in_ub) * (not number), action.starts_function and not number,
            )
            for number, (mix, dtype) in enumerate(costs)
        )  # fmt: skip
