"""What share of each transfer goes to HBM, from reuse distances and L2's capacity."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Region, Stage
from ascendsim.ops.ir.tensors import View


class Access(NamedTuple):
    to_hbm: float  # The share of the bytes that miss L2, or are evicted from it.
    sharers: float = 1  # How many cores of one wave read the same addresses.


# By view, and whether it is written.
Accesses = dict[tuple[View, bool], Access]


def hit_share(distance_bytes: float, device: Device) -> float:
    """How much is still in L2 after that much other data: all at first, none at its capacity."""
    filled = distance_bytes / device.memory.l2_bytes
    return min(1.0, max(0.0, (1 - filled) / (1 - device.cache.full_hit_share)))


def _grid(stage: Stage) -> list[tuple[int, float]]:
    """The loops over tiles from the outermost in, as (axis, count)."""
    counts = stage.counts
    loops: list[tuple[int, float]] = list(enumerate(counts))
    if stage.band is not None:
        axis, width = stage.band
        loops[axis] = axis, counts[axis] / width
        loops.append((axis, width))
    return [(axis, count) for axis, count in loops if count > 1]


def _footprint(views: Iterable[View], outer: list[tuple[int, float]]) -> float:
    """The bytes that are touched while the `outer` loops stand still."""
    return sum(
        view.size_bytes / prod(count for axis, count in outer if view.shape[axis] != 1)
        for view in views
    )


def _sharers(view: View, loops: list[tuple[int, float]], cores: int) -> dict[int, float]:
    """For each loop that reuses `view`, how many of its iterations run in one wave."""
    return {
        level: min(count, max(1.0, cores / prod(inner for _, inner in loops[level + 1 :])))
        for level, (axis, count) in enumerate(loops)
        if view.shape[axis] == 1
    }


def _fetches(
    view: View,
    reads: float,
    held: Collection[View],
    loops: list[tuple[int, float]],
    cores: int,
    device: Device,
) -> float:
    """How often each byte of `view` is fetched into L2, if it is read `reads` times."""
    fetches = 1.0
    for level, together in _sharers(view, loops, cores).items():
        # Tiles of one wave share a fetch, whatever the distance.
        count, missing = (
            loops[level][1],
            1 - hit_share(_footprint(held, loops[: level + 1]), device),
        )
        fetches *= 1 + (count / together - 1) * missing
        reads /= count
    wave_bytes = min(cores, prod(count for _, count in loops)) * _footprint(held, loops)
    return fetches * (1 + max(0.0, reads - 1) * (1 - hit_share(wave_bytes, device)))


def accesses(program: Program, device: Device, options: Options) -> list[Accesses]:
    """For each stage."""
    inputs = {view.storage for view in program.inputs}
    resident: dict[int, float] = {}  # By storage: how much of it an earlier stage left in L2.
    found = []
    for stage in program.stages:
        read_bytes: dict[View, int] = {}
        written: set[View] = set()
        weights: set[View] = set()
        for instruction, times in stage.instructions():
            for region in instruction.reads:
                if isinstance(region, Region):
                    moved = times * prod(region.shape) * region.view.dtype.size_bytes
                    read_bytes[region.view] = read_bytes.get(region.view, 0) + moved
                    if region.weights:
                        weights.add(region.view)
            if isinstance(instruction.write, Region):
                written.add(instruction.write.view)

        bypassing = {v for v in read_bytes if options.l2_bypass and v.storage in inputs}
        held = [view for view in read_bytes if view not in bypassing]
        held += [] if options.inplace and held else sorted(written, key=lambda v: v.storage)
        total_bytes = max(1.0, _footprint(held, []))
        fits = hit_share(total_bytes, device)
        # In a model the previous kernels left some activations in L2, but no weights.
        activation_bytes = _footprint(read_bytes.keys() - weights, [])
        resident_bytes = device.cache.in_model_resident_share * device.memory.l2_bytes
        in_model_share = (
            1.0 if options.inplace else min(1.0, resident_bytes / max(1.0, activation_bytes))
        )
        shares: Accesses = {}
        loops = _grid(stage)
        for view, moved in read_bytes.items():
            in_model = in_model_share * (view not in weights)
            warmth = {"cold": 0.0, "warm": 1.0, "in-model": in_model}[options.cache]
            reads = moved / view.size_bytes
            saved = resident.get(view.storage, warmth * fits) * min(1.0, reads)
            fetched = min(reads, _fetches(view, reads, held, loops, stage.cores, device)) - saved
            sharers = prod(_sharers(view, loops, stage.cores).values())
            shares[view, False] = Access(1.0 if view in bypassing else fetched / reads, sharers)
        # What was written last is still in L2 when the kernel ends, and is not waited for.
        written_bytes = _footprint(written, [])
        crowding_bytes = max(0.0, total_bytes - written_bytes) * device.cache.read_crowding
        kept = min(1.0, device.memory.l2_bytes / max(1.0, written_bytes + crowding_bytes))
        for view in written:
            shares[view, True], resident[view.storage] = Access(1 - kept), fits
        found.append(shares)
    return found
