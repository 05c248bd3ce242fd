"""What each instruction costs on a core of its own. The timeline adds the waiting."""

from __future__ import annotations

from math import prod
from operator import attrgetter
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.bursts import Bursts, bursts
from ascendsim.ops.ir.program import (
    CubeWork,
    Instruction,
    MoveWork,
    Operand,
    Region,
    ScalarWork,
    Stage,
    VectorWork,
)
from ascendsim.ops.ir.recipes import ON_SCALAR_UNIT
from ascendsim.ops.ir.tensors import Indexed, ceil_div, round_up
from ascendsim.simulator.pipes.reuse import Accesses, picks_to_hbm

Demand = tuple[
    float, float, float
]  # Bytes asked of HBM, of L2's read ports and of its write ports.


class Cost(NamedTuple):
    cycles: float  # For which the pipe is held.
    ideal_cycles: float  # The same with no padding, start-up or short bursts.
    latency_cycles: float = 0  # From then until the result can be used.
    hidden_cycles: float = 0  # The part of that which can pass while the transfer is queued.
    demand: Demand | None = None
    read_bytes: int = 0  # From global memory, without overheads.
    write_bytes: int = 0
    hbm_bytes: float = 0


def server_rates(device: Device) -> Demand:
    """Sustained bytes per cycle of the three shared servers."""
    shared = device.bandwidth
    return (
        device.bytes_per_cycle(shared.hbm_peak_gb_s * shared.hbm_efficiency),
        device.bytes_per_cycle(shared.l2_peak_gb_s * shared.l2_read_efficiency),
        device.bytes_per_cycle(shared.l2_peak_gb_s * shared.l2_write_efficiency),
    )


def cost_of(instruction: Instruction, stage: Stage, shares: Accesses, device: Device) -> Cost:
    source, target = instruction.reads[0] if instruction.reads else None, instruction.write
    if (
        instruction.pipe in ("MTE3", "FIXP")
        and isinstance(source, Operand)
        and isinstance(target, Operand)
    ):
        ends = (stage.buffers[x.buffer].memory for x in (source, target))
        if path := device.transfer.path(*ends):
            cycles = target.dtype.bytes_of(prod(target.shape)) / path.bytes_per_cycle
            return Cost(device.cube.l0_issue_cycles + cycles, cycles, path.latency_cycles)
    if instruction.pipe in ("MTE2", "MTE3", "FIXP"):
        return _transfer(instruction, stage, shares, device)
    if instruction.pipe == "MTE1":
        assert isinstance(target, Operand)
        k = next(
            (work.k for work in instruction.work if isinstance(work, MoveWork)), target.shape[0]
        )
        return _to_l0(target, k, stage.buffers[target.buffer].memory, device)
    cycles = ideal = 0.0
    for work in instruction.work:
        assert not isinstance(work, MoveWork)
        if isinstance(work, ScalarWork):
            cost = Cost(own := _scalar_cycles(work, device), own)
        else:
            cost = _multiply(work, device) if isinstance(work, CubeWork) else _vector(work, device)
        cycles, ideal = cycles + cost.cycles, ideal + cost.ideal_cycles
    read_bytes, write_bytes = (  # The scalar unit reaches global memory through its own cache.
        x.view.dtype.bytes_of(prod(x.shape)) if isinstance(x, Region) else 0
        for x in (source, target)
    )
    return Cost(max(cycles, 1.0), ideal, read_bytes=read_bytes, write_bytes=write_bytes)


def _scalar_cycles(work: ScalarWork, device: Device) -> float:
    return device.cycles(attrgetter(work.figure)(device)) * work.times


def _transfer(instruction: Instruction, stage: Stage, shares: Accesses, device: Device) -> Cost:
    transfer, loading = device.transfer, instruction.pipe == "MTE2"
    on_cube = stage.unit == "cube" and not instruction.helper
    paths = (
        (transfer.l0c_store, transfer.l1_load) if on_cube else (transfer.ub_store, transfer.ub_load)
    )
    path, latency_ns, conversion_ns = paths[loading], paths[loading].l2_latency_ns, 0.0
    far = instruction.reads[0] if loading else instruction.write
    if isinstance(far, Region):
        size_bytes = far.view.dtype.bytes_of(prod(far.shape))
        runs, (to_hbm, sharers) = (
            bursts(far, device, stage.row_bursts and not on_cube, instruction.pipe == "MTE3"),
            shares[far.reused, not loading],
        )
        if loading and isinstance(far.view, Indexed) and far.view.by_element:
            to_hbm = picks_to_hbm(far.view, to_hbm, min(stage.cores, stage.tiles), device)
        if on_cube and loading and far.view.format == "ND":
            conversion_ns = transfer.nd_to_nz_latency_ns
    else:  # A workspace, which is contiguous and never leaves L2.
        assert isinstance(far, Operand)
        parts = [x for x in instruction.reads if isinstance(x, Operand)] if loading else [far]
        size_bytes = sum(x.dtype.bytes_of(prod(x.shape)) for x in parts)
        runs, to_hbm, sharers = Bursts(1, size_bytes, 0, 0), 0.0, 1.0

    overhead = path.burst_overhead_bytes + runs.straddling * transfer.misaligned_burst_bytes
    charged = runs.runs * (round_up(runs.run_bytes, transfer.request_bytes) + overhead)
    cycles_per_byte = 1 / path.bytes_per_cycle
    if loading:
        core_gb_s = transfer.cube_core_hbm_gb_s if on_cube else transfer.core_hbm_gb_s
        cycles_per_byte += to_hbm * max(
            0.0, 1 / device.bytes_per_cycle(core_gb_s) - cycles_per_byte
        )
        # All who share a line that misses wait for it.
        latency_ns += min(1.0, to_hbm * sharers) * transfer.miss_latency_ns
        crowding = paths[1].same_address_cost if sharers > 1 else 1
        demand = charged * to_hbm, charged * path.l2_cost * crowding, 0.0
    else:
        demand = charged * to_hbm * device.bandwidth.hbm_write_cost, 0.0, charged * path.l2_cost
    padding_cycles = 0 if on_cube else runs.padded_rows * transfer.padded_row_cycles
    held_cycles = charged * cycles_per_byte + padding_cycles
    if runs.by_threads:
        held_cycles = max(held_cycles, runs.runs * transfer.simt_request_cycles)
    elif instruction.pipe == "MTE3" and runs.run_bytes < device.memory.block_bytes:
        held_cycles = max(held_cycles, runs.runs * transfer.short_store_cycles)
    return Cost(
        max(transfer.issue_cycles, held_cycles),
        size_bytes * cycles_per_byte,
        device.cycles(latency_ns + conversion_ns),
        device.cycles(latency_ns * transfer.hidden_latency_share),
        demand,
        size_bytes * loading,
        size_bytes * (not loading),
        size_bytes * to_hbm,
    )


def _to_l0(target: Operand, k: int, memory: str, device: Device) -> Cost:
    cube, size = device.cube, target.dtype.bits / 8
    rates = {"L0A": cube.l0a_bytes_per_cycle, "L0B": cube.l0b_bytes_per_cycle}
    moved = elements = prod(target.shape)
    if memory in rates:  # Whole fractals move.
        depth = max(1, int(device.memory.block_bytes / size))
        moved = round_up(k, depth) * round_up(elements // k, cube.fractal_rows)
    rate = rates.get(memory, cube.table_bytes_per_cycle) / size
    return Cost(cube.l0_issue_cycles + moved / rate, elements / rate, cube.l0_latency_cycles)


def _multiply(work: CubeWork, device: Device) -> Cost:
    cube, depth = device.cube, max(1, 8 * device.memory.block_bytes // work.dtype.bits)
    rows, rate = cube.fractal_rows, cube.rate(work.rate)
    padded = round_up(work.m, rows) * round_up(work.n, rows) * round_up(work.k, depth)
    return Cost(cube.startup_cycles + padded / rate, work.m * work.k * work.n / rate)


def _rate(name: str, dtype: DType, device: Device) -> tuple[float, float]:
    """Start-up cycles, and cycles for each repeat of `dtype`."""
    vector = device.vector
    if name in ON_SCALAR_UNIT:
        each_ns = vector.scalar_element_ns if name == "scalar" else vector.scalar_read_ns
        return 0, device.cycles(each_ns) * vector.width_bytes / dtype.size_bytes
    if (cost := vector.cost(name)) is None:
        raise InputError(
            f"{device.name} has no {name} instruction. Give its cost in a device file."
        )
    rates: dict[str, float] = cost.repeat_cycles  # type: ignore[assignment]
    if dtype.lanes in rates:
        return cost.startup_cycles, rates[dtype.lanes] / vector.issue_efficiency
    stand_in = rates.get("int32") or rates.get("fp32") or max(rates.values())
    # A 64-bit type is emulated; a narrower one is taken through 32-bit lanes.
    factor = vector.emulation_factor if dtype.size_bytes > 4 else 4 / dtype.size_bytes
    return cost.startup_cycles, stand_in * factor / vector.issue_efficiency


def _vector(work: VectorWork, device: Device) -> Cost:
    vector = device.vector
    row_bytes = work.columns * work.dtype.size_bytes
    repeats = work.rows * ceil_div(row_bytes, vector.width_bytes)
    rates = [(*_rate(name, work.dtype, device), count) for name, count in work.mix]
    per_repeat = sum(cycles * count for _, cycles, count in rates)
    # The sorter works on UB, an instruction at a time, even beside a register unit.
    if vector.operands_in == "registers" and work.mix[0][0] != "sort":
        per_repeat = max(per_repeat, work.ub_accesses * vector.ub_access_cycles)
        fixed = max(startup for startup, _, _ in rates)
        if work.starts_function:
            fixed += vector.barrier_cycles + vector.row_cycles * (work.rows - 1)
    else:
        masking = vector.partial_repeat_cycles * bool(row_bytes % vector.width_bytes)
        each = sum((startup + vector.barrier_cycles) * count for startup, _, count in rates)
        fixed = each * work.issues + masking
    ideal = per_repeat * work.rows * row_bytes / vector.width_bytes
    on_scalar_unit = work.mix[0][0] in ON_SCALAR_UNIT and len(work.mix) == 1
    return Cost(fixed + (ideal if on_scalar_unit else per_repeat * repeats), ideal)
