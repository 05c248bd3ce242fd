"""The indexed load and the indexed store, which the index ops expand into."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.elementwise.declaring import Routine
from ascendsim.ops.catalogue.move.parts import copy, part
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Footprint, Objection, Term, members
from ascendsim.ops.ir.program import Constant
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import MAX_RANK, Indexed, Scalar, Shape, Spec, View, clip, with_extent

MOST_INDICES = MAX_RANK
_COMBINE = {None: None, "add": np.add, "multiply": np.multiply}
_SCALE = Routine(np.multiply, "muls")


def _load(emit: Emitter, call: Call, table: Indexed, index: Value) -> Value:
    return emit.lookup(table, [index], "table")


def _store(emit: Emitter, call: Call, data: Value | Scalar, *given: Value | None) -> Value:
    indices, dtype = list(filter(None, given)), call.keywords["dtype"]
    if not isinstance(data, Value):
        data = emit.fill(Constant(data, dtype, dtype), indices[0].shape)
    if call.keywords["alpha"] != 1:
        data = _SCALE.emit(emit, "alpha", dtype, data, call.keywords["alpha"])
    return emit.scatter(data, indices, _COMBINE[call.keywords["reduce"]])


def _index_tiles(at: Footprint) -> Iterator[Term]:
    for index in at.call.arguments[1:]:
        if isinstance(index, Spec):
            spanned = tuple(n for n in clip(at.tile, index.shape) if n != 1) or (1,)
            yield at.buffer("index", index.dtype, spanned)


def _footprint(at: Footprint) -> list[list[Term]]:
    return [[at.buffer("data", at.call.dtype), *_index_tiles(at)]]


def _held_bytes(shape: Shape, axis: int, extent: int, size_bytes: int) -> int:
    return prod(with_extent(shape, axis, extent)) * size_bytes


def _least_held_bytes(table: Spec, axis: int, device: Device) -> int:
    """What the table takes with the smallest aligned tile."""
    block = max(1, device.memory.block_bytes // table.dtype.size_bytes)
    tile = (*(1,) * (len(table.shape) - 1), block)
    return _held_bytes(tile, axis, table.shape[axis], table.dtype.size_bytes)


def _room_to_hold(device: Device) -> int:
    """UB, less the smallest tiles of data and of 64-bit indices."""
    return device.memory.ub_usable_bytes - 10 * device.memory.block_bytes


def _page_with_table(call: Call, tile: Shape, device: Device) -> tuple[int, str]:
    """Some pages keep the table in UB, whole along dim. If no tile can, the call is warned of.

    An outer dim is left to that warning, or it would drive the chosen tile down to one block.
    """
    axis, extent = call.keywords["held"] or (None, 0)
    if axis != len(tile) - 1:
        return 0, ""
    table = Spec(with_extent(tile, axis, extent), call.dtype)
    if _least_held_bytes(table, axis, device) >= _room_to_hold(device):
        return 0, ""
    data, index = prod(tile) * call.dtype.size_bytes, call.tensors[-1]
    index_bytes = prod(clip(tile, index.shape)) * index.dtype.size_bytes
    return table.size_bytes + data + index_bytes, (
        f"input, whole along axis {axis}, {table.size_bytes:,} B + data {data:,} B + index "
        f"{index_bytes:,} B"
    )


def too_long_to_hold(call: Call, device: Device) -> Iterator[Objection]:
    table, dim = call.tensors[0], call.keywords["dim"]
    if -len(table.shape) <= dim < len(table.shape):
        needed = _least_held_bytes(table, dim % len(table.shape), device)
        if needed >= _room_to_hold(device):
            yield Objection(
                "ub_overflow",
                f"By its page, {call.op.name} keeps input in UB whole along dim, and even the "
                f"smallest tile of that takes {needed:,} B of {device.memory.ub_usable_bytes:,}. "
                "index_select and index_add_ leave the table in global memory.",
                "warning",
            )


_LOAD = part(
    "the indexed load", ("table", "index"), _load, _footprint, "held", ub_bytes=_page_with_table
)
_STORE = part(
    "the indexed store", ("data", *members("index", MOST_INDICES)), _store, _footprint,
    "dtype reduce alpha held", ub_bytes=_page_with_table, uniform=("data",),
)  # fmt: skip


def _held(table: Indexed, axis: int | None) -> tuple[int, int] | None:
    return None if axis is None else (axis, table.lookups[0].shape[0])


def load_indexed(graph: Builder, table: Indexed, index: View, held_axis: int | None = None) -> View:
    result = graph.allocate(Spec(table.shape, table.dtype))
    graph.place(_LOAD, [table, index], [result], table.shape, held=_held(table, held_axis))
    return result


def store_indexed(
    graph: Builder,
    table: Indexed,
    indices: Sequence[View],
    data: View | Scalar,
    reduce: str | None = None,
    alpha: Scalar = 1,
    held_axis: int | None = None,
) -> None:
    operands = [
        copy(graph, x) if isinstance(x, View) and x.may_overlap(table) else x
        for x in (data, *indices)
    ]
    graph.place(
        _STORE, operands, [table], table.shape,
        dtype=table.dtype, reduce=reduce, alpha=alpha, held=_held(table, held_axis),
    )  # fmt: skip
