"""What share of each transfer goes to HBM, from reuse distances and L2's capacity."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.bursts import held_bytes
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.ir.tensors import Indexed, View


class Access(NamedTuple):
    to_hbm: float  # The share of the bytes that miss L2, or are evicted from it.
    sharers: float = 1  # How many cores of one wave read the same addresses.


# By view, and whether it is written.
Accesses = dict[tuple[View, bool], Access]


class Carried(NamedTuple):
    """What the rest of a kernel means for one program's storages, as shares of their bytes."""

    resident: Mapping[int, float]  # In L2 when it begins.
    evicted: Mapping[int, float]  # Written back to HBM before the kernel ends.


def hit_share(distance_bytes: float, device: Device) -> float:
    """How much is still in L2 after that much other data: all at first, none at its capacity."""
    filled = distance_bytes / device.memory.l2_bytes
    return min(1.0, max(0.0, (1 - filled) / (1 - device.cache.full_hit_share)))


def picks_to_hbm(view: Indexed, first_miss: float, cores: int, device: Device) -> float:
    """The share of single elements whose request goes to HBM. Each brings its neighbours along,
    and later picks find those in L2 while it can hold what the cores are picking from."""
    (lookup,), table_bytes = view.lookups, view.reach_bytes()
    first = min(1.0, table_bytes / (view.elements * device.transfer.request_bytes))
    span_bytes = view.dtype.bytes_of(lookup.shape[0] * lookup.strides[0])
    later_miss = 1 - hit_share(min(table_bytes, cores * span_bytes), device)
    return first * first_miss + (1 - first) * later_miss


def filled_bytes(view: View, run_bytes: int, device: Device) -> float:
    """What L2 fetches for each scattered store that is shorter than a request: the line round it,
    unless an earlier one has brought that."""
    if not isinstance(view, Indexed) or not view.lookups:
        return 0.0
    table_bytes = view.reach_bytes()
    each_bytes = min(device.transfer.line_bytes, table_bytes * run_bytes / view.size_bytes)
    return each_bytes * (1 - hit_share(table_bytes, device))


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
    in_order: bool,
) -> float:
    """How often each byte of `view` is fetched into L2, if it is read `reads` times.

    If the tiles do not run `in_order`, any of the stage's data may pass between two waves.
    """
    fetches = 1.0
    for level, together in _sharers(view, loops, cores).items():
        # Tiles of one wave share a fetch, whatever the distance.
        count, outer = loops[level][1], loops[: level + 1] * in_order
        missing = 1 - hit_share(_footprint(held, outer), device)
        fetches *= 1 + (count / together - 1) * missing
        reads /= count
    wave_bytes = min(cores, prod(count for _, count in loops)) * _footprint(held, loops)
    return fetches * (1 + max(0.0, reads - 1) * (1 - hit_share(wave_bytes, device)))


def warmth(weights: bool, activation_bytes: float, device: Device, options: Options) -> float:
    """How much of an operand was left in L2 before the launch, if there is room for it all."""
    if not options.in_a_model:
        return float(options.cache == "warm")
    # In a model the previous kernels left some activations in L2, but no weights.
    resident_bytes = device.cache.in_model_resident_share * device.memory.l2_bytes
    share = 1.0 if options.inplace else min(1.0, resident_bytes / max(1.0, activation_bytes))
    return 0.0 if weights else share


def accesses(
    program: Program, device: Device, options: Options, carried: Carried | None = None
) -> list[Accesses]:
    """For each stage. Without `carried`, the program is the whole launch."""
    uncached = program.uncached | {view.storage for view in program.inputs if options.l2_bypass}
    in_order = not program.task_groups
    resident, evicted = carried or Carried({}, {})
    # When a storage was last written, or a window read, in bytes that had passed through L2.
    touched: dict[int | tuple[int, int, int], float] = {}
    found, passed_bytes = [], 0.0
    for stage in program.stages:
        read_bytes: dict[View, int] = {}
        written: set[View] = set()
        weights: set[View] = set()
        for region, writes, times in stage.regions():
            if writes:
                written.add(region.reused)
                continue
            moved = times * region.view.dtype.bytes_of(prod(region.shape))
            read_bytes[region.reused] = read_bytes.get(region.reused, 0) + moved
            if region.weights:
                weights.add(region.reused)

        bypassing = {v for v in read_bytes if v.storage in uncached}
        held = [view for view in read_bytes if view not in bypassing]
        cached = [view for view in written if view.storage not in program.uncached]
        held += [] if options.inplace and held else sorted(cached, key=lambda v: v.storage)
        total_bytes = max(1.0, _footprint(held, []))
        gap_bytes = _gap_bytes(read_bytes, program, device)
        fits = hit_share(total_bytes + gap_bytes, device)
        activation_bytes = _footprint(read_bytes.keys() - weights, []) + gap_bytes
        shares: Accesses = {}
        loops = _grid(stage)
        for view, moved in read_bytes.items():
            since = touched.get(view.storage, touched.get(_window(view)))
            if since is not None:
                there = hit_share(passed_bytes - since, device)
            elif (there := resident.get(view.storage, -1)) < 0:
                there = warmth(view in weights, activation_bytes, device, options) * fits
            reads = moved / view.size_bytes
            fetches = _fetches(view, reads, held, loops, stage.cores, device, in_order)
            fetched = min(reads, fetches) - there * min(1.0, reads)
            sharers = prod(_sharers(view, loops, stage.cores).values())
            shares[view, False] = Access(1.0 if view in bypassing else fetched / reads, sharers)
        # What was written last is still in L2 when the kernel ends, and is not waited for.
        written_bytes = _footprint(cached, [])
        crowding_bytes = max(0.0, total_bytes - written_bytes) * device.cache.read_crowding
        kept = min(1.0, device.memory.l2_bytes / max(1.0, written_bytes + crowding_bytes))
        for view in written:
            shares[view, True] = Access(
                evicted.get(view.storage, 1 - kept) if view in cached else 1.0
            )
            touched[view.storage] = passed_bytes
        touched |= {_window(v): passed_bytes for v in read_bytes if not isinstance(v, Indexed)}
        passed_bytes += total_bytes
        found.append(shares)
    return found


def _gap_bytes(views: Collection[View], program: Program, device: Device) -> int:
    """What L2 must hold beside the operands that a stage reads, if their runs are short."""
    gap_bytes = 0
    for storage in {view.storage for view in views}:
        own = [view for view in views if view.storage == storage]
        if gaps := sum(held_bytes(view, device) - view.size_bytes for view in own):
            unread_bytes = program.storage_bytes[storage] - sum(view.size_bytes for view in own)
            gap_bytes += max(0, min(gaps, unread_bytes))
    return gap_bytes


def _window(view: View) -> tuple[int, int, int]:
    return view.storage, view.offset, view.size_bytes
