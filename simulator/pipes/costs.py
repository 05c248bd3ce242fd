"""What each instruction costs on a core of its own. The timeline adds the waiting."""

from __future__ import annotations

from math import prod
from operator import attrgetter
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.bursts import Bursts, bursts, has_odd_rows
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
from ascendsim.simulator.pipes.reuse import Accesses, filled_bytes, picks_to_hbm

Demand = tuple[
    float, float, float
]  # Bytes asked of HBM, of L2's read ports and of its write ports.


_PARTIAL_PRODUCTS = 3  # Of 32-bit halves, in one 64-bit product.


class Cost(NamedTuple):
    cycles: float  # For which the pipe is held.
    ideal_cycles: float  # The same with no padding, start-up or short bursts.
    latency_cycles: float = 0  # From then until the result can be used.
    hidden_cycles: float = 0  # The part of that which can pass while the transfer is queued.
    demand: Demand | None = None
    read_bytes: int = 0  # From global memory, without overheads.
    write_bytes: int = 0
    hbm_bytes: float = 0
    issue_cycles: float = 0  # For the scalar unit to set up the next one on its pipe.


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
    if instruction.is_a_flag:
        return Cost(1, 0)
    if instruction.pipe in ("MTE2", "MTE3", "FIXP"):
        return _transfer(instruction, stage, shares, device)
    if instruction.pipe == "MTE1":
        assert isinstance(target, Operand)
        moves = (x for x in instruction.work if isinstance(x, MoveWork))
        move = next(moves, MoveWork(target.shape[0]))
        return _to_l0(target, move, stage.buffers[target.buffer].memory, device)
    cycles = ideal = 0.0
    for work in instruction.work:
        assert not isinstance(work, MoveWork)
        if isinstance(work, ScalarWork):
            cost = Cost(own := scalar_cycles(work, device), own)
        else:
            cost = _multiply(work, device) if isinstance(work, CubeWork) else _vector(work, device)
        cycles, ideal = cycles + cost.cycles, ideal + cost.ideal_cycles
    read_bytes, write_bytes = (  # The scalar unit reaches global memory through its own cache.
        x.view.dtype.bytes_of(prod(x.shape)) if isinstance(x, Region) else 0
        for x in (source, target)
    )
    is_multiply = stage.is_paced and any(isinstance(x, CubeWork) for x in instruction.work)
    return Cost(
        max(cycles, 1.0), ideal, read_bytes=read_bytes, write_bytes=write_bytes,
        issue_cycles=device.cycles(device.scalar.multiply_ns) * is_multiply,
    )  # fmt: skip


def scalar_cycles(work: object, device: Device) -> float:
    """The part of any work that the scalar unit does."""
    if isinstance(work, ScalarWork):
        return device.cycles(attrgetter(work.figure)(device)) * work.times
    if not isinstance(work, VectorWork):
        return 0
    repeats = work.rows * work.columns * work.dtype.size_bytes / device.vector.width_bytes
    own = ((name, count) for name, count in work.mix if name in ON_SCALAR_UNIT)
    return sum(_rate(name, work.dtype, device)[1] * count * repeats for name, count in own)


def _lone_runs(far: object, runs: Bursts, device: Device) -> int:
    """Parts of lines whose rest no other core asks for at that time, as it does of a plain tile."""
    if not isinstance(far, Region) or runs.run_bytes >= device.transfer.line_bytes:
        return 0
    is_picked = far.picks.by_table if far.picks else isinstance(far.view, Indexed)
    return runs.runs * is_picked


def _transfer(instruction: Instruction, stage: Stage, shares: Accesses, device: Device) -> Cost:
    transfer, loading = device.transfer, instruction.pipe == "MTE2"
    on_cube = stage.unit == "cube" and not instruction.helper
    paths = (
        (transfer.l0c_store, transfer.l1_load) if on_cube else (transfer.ub_store, transfer.ub_load)
    )
    path, latency_ns, conversion_ns = paths[loading], paths[loading].l2_latency_ns, 0.0
    far, rate = instruction.reads[0] if loading else instruction.write, path.bytes_per_cycle
    if isinstance(far, Region):
        size_bytes = far.view.dtype.bytes_of(prod(far.shape))
        converts = on_cube and loading and far.view.format == "ND"
        by_rows = converts and has_odd_rows(far, device) if on_cube else stage.row_bursts
        runs = bursts(far, device, by_rows, instruction.pipe == "MTE3")
        to_hbm, sharers = shares[far.reused, not loading]
        if loading and isinstance(far.view, Indexed) and far.view.by_element:
            to_hbm = picks_to_hbm(far.view, to_hbm, min(stage.cores, stage.tiles), device)
        if converts:
            conversion_ns = transfer.nd_to_nz_latency_ns
            rate = min(rate, transfer.nd_to_nz_bytes_per_cycle or rate)
    else:  # A workspace, which is contiguous and never leaves L2.
        assert isinstance(far, Operand)
        parts = [x for x in instruction.reads if isinstance(x, Operand)] if loading else [far]
        size_bytes = sum(x.dtype.bytes_of(prod(x.shape)) for x in parts)
        runs, to_hbm, sharers = Bursts(1, size_bytes, 0, 0), 0.0, 1.0

    overhead = path.burst_overhead_bytes + runs.straddling * transfer.misaligned_burst_bytes
    charged = runs.runs * (round_up(runs.run_bytes, transfer.request_bytes) + overhead)
    cycles_per_byte = 1 / rate
    if loading:
        core_gb_s = transfer.cube_core_hbm_gb_s if on_cube else transfer.core_hbm_gb_s
        # One core's request fetches a line, and those that share it wait for the rest of its way.
        waiting = min(1.0, to_hbm * (1 + (sharers - 1) * transfer.follower_wait_share))
        cycles_per_byte += waiting * max(
            0.0, 1 / device.bytes_per_cycle(core_gb_s) - cycles_per_byte
        )
        latency_ns += min(1.0, to_hbm * sharers) * transfer.miss_latency_ns
        crowding = paths[1].same_address_cost if sharers > 1 else 1
        hbm_bytes = (charged + _lone_runs(far, runs, device) * transfer.picked_burst_bytes) * to_hbm
        demand = hbm_bytes, charged * path.l2_cost * crowding, 0.0
    else:
        hbm_bytes = charged * to_hbm * device.bandwidth.hbm_write_cost
        if isinstance(far, Region) and runs.run_bytes < transfer.request_bytes:
            hbm_bytes += runs.runs * filled_bytes(far.view, runs.run_bytes, device)
        demand = hbm_bytes, 0.0, charged * path.l2_cost
    padding_cycles = 0 if on_cube else runs.padded_rows * transfer.padded_row_cycles
    if stage.splits_ragged_rows and size_bytes >= runs.padded_rows * transfer.line_bytes:
        # One transfer has the row's whole blocks, and another the block that ends with it.
        padding_cycles = runs.padded_rows * 2 * transfer.issue_cycles
    held_cycles = charged * cycles_per_byte + padding_cycles
    if runs.by_threads:
        held_cycles = max(held_cycles, runs.runs * transfer.simt_request_cycles)
    elif instruction.pipe == "MTE3" and runs.run_bytes < device.memory.block_bytes:
        held_cycles = max(held_cycles, runs.runs * transfer.short_store_cycles)
    return Cost(
        max(transfer.issue_cycles * runs.transfers, held_cycles),
        size_bytes * cycles_per_byte,
        device.cycles(latency_ns + conversion_ns),
        device.cycles(latency_ns * transfer.hidden_latency_share),
        demand,
        size_bytes * loading,
        size_bytes * (not loading),
        size_bytes * to_hbm,
    )


def _to_l0(target: Operand, work: MoveWork, memory: str, device: Device) -> Cost:
    cube, size = device.cube, target.dtype.bits / 8
    rates = {"L0A": cube.l0a_bytes_per_cycle, "L0B": cube.l0b_bytes_per_cycle}
    moved = elements = prod(target.shape)
    if memory in rates:  # Whole fractals move.
        depth = max(1, int(device.memory.block_bytes / size)) if work.pads_k else 1
        moved = round_up(work.k, depth) * round_up(elements // work.k, cube.fractal_rows)
    rate = rates.get(memory, cube.table_bytes_per_cycle) / size
    return Cost(cube.l0_issue_cycles + moved / rate, elements / rate, cube.l0_latency_cycles)


def _multiply(work: CubeWork, device: Device) -> Cost:
    cube = device.cube
    depth = max(1, 8 * device.memory.block_bytes // work.dtype.bits) if work.pads_k else 1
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
    if dtype.size_bytes > 4 and name in ("mul", "muls"):
        stand_in = _PARTIAL_PRODUCTS * vector.instructions["mul"].repeat_cycles.get(
            "int32", stand_in
        )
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
