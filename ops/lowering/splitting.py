"""Spreads a long reduction, or a matmul's K, over cores that its few outputs would leave idle."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div
from ascendsim.ops.lowering.cube_layout import CubeLayout, Product
from ascendsim.ops.lowering.fusion import Fused, Habits

MIN_TILES_TO_SPLIT = 4  # Below this the barrier between the two stages costs more than it saves.


def can_split(fused: Fused) -> bool:
    """Whether the group reduces once and stores nothing that runs along the reduced axes."""
    short = all(value.shape[a] == 1 for value, _ in fused.stores for a in fused.reduced)
    if any(value.routine for value in fused.values):  # A scan needs its row from the start.
        return False
    return bool(fused.reduced) and short and max(fused.depths().values()) == 1


def chunk_of(
    fused: Fused, tile: Shape, cores: int, least_tiles: int = MIN_TILES_TO_SPLIT
) -> Shape | None:
    """The part of the space that one core should take, or None if it should take whole rows."""
    counts = list(map(ceil_div, fused.space, tile))
    along = prod(counts[axis] for axis in fused.reduced)
    spare = cores // (prod(counts) // along)
    if spare < 2 or along < least_tiles:
        return None
    chunk = list(tile)
    for axis in fused.reduced:
        tiles_each = ceil_div(counts[axis], min(spare, counts[axis]))
        chunk[axis] = min(tiles_each * tile[axis], fused.space[axis])
        spare //= ceil_div(counts[axis], tiles_each)
    return tuple(chunk)


def split(fused: Fused, chunk: Shape, allocate: Callable[[Spec], View]) -> tuple[Fused, Fused]:
    """One group that stores each chunk's partial results, and one that combines them."""
    parts = tuple(
        ceil_div(extent, chunk[axis]) if axis in fused.reduced else extent
        for axis, extent in enumerate(fused.space)
    )
    partials = {v: allocate(Spec(parts, v.dtype)) for v in fused.values if v.reducer}
    twins: dict[Value, Value] = {}
    later: list[Value] = []
    for value in fused.values:
        if value in partials:
            later.append(Value("partial", value.dtype, parts, view=partials[value]))
            twins[value] = replace(value, inputs=(later[-1],))
        elif all(value.shape[axis] == 1 for axis in fused.reduced):
            inputs = tuple(twins[x] if isinstance(x, Value) else x for x in value.inputs)
            twins[value] = replace(value, inputs=inputs)
        else:
            continue
        later.append(twins[value])
    return (
        Fused.of(fused.space, fused.reduced, fused.values, partials.items()),
        Fused.of(parts, fused.reduced, later, [(twins[v], view) for v, view in fused.stores]),
    )


def pays_in_rounds(fused: Fused, tile: Shape, cores: int, device: Device) -> bool:
    """Whether a group that reads its rows several times gains more from further cores than it
    loses to the two barriers of each round."""
    chunk = chunk_of(fused, tile, cores)
    if chunk is None or any(value.routine for value in fused.values):
        return False
    whole = tuple(fused.space[a] if a in fused.reduced else n for a, n in enumerate(tile))
    widest = max((value.dtype.size_bytes for value in fused.values if value.view), default=0)
    saved_us = (prod(whole) - prod(chunk)) * widest / device.transfer.core_hbm_gb_s / 1e3
    return saved_us > 2 * device.launch.barrier_us


def rounds(fused: Fused, allocate: Callable[[Spec], View]) -> list[Fused]:
    """Groups that each reduce once at most, and hand their results on through global memory."""
    depth, kept = fused.depths(), dict[Value, View]()
    last, groups = max(depth.values()), list[Fused]()
    short = all(value.shape[a] == 1 for value, _ in fused.stores for a in fused.reduced)
    for level in range(1, last + 2 - short):
        twins: dict[Value, Value] = {}
        for value in fused.values:
            if value in kept:
                twins[value] = Value(value.name, value.dtype, value.shape, view=kept[value])
            else:
                inputs = tuple(twins[x] if isinstance(x, Value) else x for x in value.inputs)
                twins[value] = replace(value, inputs=inputs)
        stores = fused.stores
        if level < last + 1 - short:
            ready = (v for v in fused.values if v.reducer and depth[v] == level)
            stores = tuple((v, allocate(Spec(v.shape, v.dtype))) for v in ready)
            kept |= stores
        reduced = fused.reduced if level <= last else ()
        stored = [(twins[value], view) for value, view in stores]
        groups.append(Fused.of(fused.space, reduced, list(twins.values()), stored))
    return groups


def k_chunk_of(product: Product, layout: CubeLayout, cores: int, habits: Habits) -> int | None:
    """How much of K one core takes, in whole panels; None for all of it."""
    k, *batch, m, n = product.space
    panels = ceil_div(k, layout.panel_k)
    if not product.split_k or panels < 2:
        return None
    parts = product.split_k
    if parts is True:
        blocks = prod(batch) * ceil_div(m, layout.block_m) * ceil_div(n, layout.block_n)
        parts = panels if habits.splits_every_panel else max(2, cores // blocks)
    return ceil_div(panels, parts) * layout.panel_k


def sum_of_parts(parts: View, result: View, device: Device) -> Fused:
    emit = Emitter(device, False, parts.shape, (0,))
    total = emit.cast(emit.reduce("sum", np.add, emit.load(parts, "parts")), result.dtype)
    return Fused.of(parts.shape, (0,), emit.values, [(total, result)])
