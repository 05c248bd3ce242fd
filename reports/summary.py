"""Sums a timeline up into the figures of a report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import capacities
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.program import Program, Stage, walk
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.lowering.stacks import stack_of
from ascendsim.reports.records import (
    Breakdown,
    BufferUse,
    Cores,
    MemoryUse,
    PipeUse,
    PlainTile,
    Roofline,
    Run,
    Traffic,
    Trust,
)
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import (
    COMPUTE_PIPES,
    totals_of,
)
from ascendsim.simulator.search.problem import Problem


def plain_tile(tile: Tile | None) -> PlainTile | None:
    return tuple(tile) if isinstance(tile, CubeTile) else tile


def changed_options(options: Options) -> dict[str, Any]:
    values = ((f.name, getattr(options, f.name), f.default) for f in fields(options))
    return {name: value for name, value, default in values if value != default}


def request_fields(problem: Problem, tile: Tile | None) -> dict[str, Any]:
    return {
        "op": problem.call.op.name,
        "call": str(problem.call),
        "device": problem.device.name,
        "product": problem.device.product,
        "options": changed_options(problem.options),
        "tile": plain_tile(tile),
    }


def memory_use(stages: Iterable[Stage], device: Device, force: bool) -> dict[str, MemoryUse]:
    """Each memory as the stage that needs most of it lays it out."""
    room = {"UB": device.memory.ub_bytes if force else device.memory.ub_usable_bytes}
    room |= capacities(device)
    found = {name: MemoryUse(0, room[name], ()) for name in ("UB", "L1", "L0A", "L0B", "L0C")}
    for stage in stages:
        for name in {buffer.memory for buffer in stage.buffers} & set(room):
            held = [b for b in stage.buffers if b.memory == name and b.helper < 2]
            peak_bytes = max(max(b.addresses) + b.size_bytes for b in held)
            if name not in found or peak_bytes > found[name].peak_bytes:
                buffers = tuple(BufferUse(b.name, b.size_bytes, b.addresses) for b in held)
                found[name] = MemoryUse(peak_bytes, room[name], buffers)
    return {name: found[name] for name in room if name in found}


def verdict_in_words(bound: str, breakdown: Breakdown, traffic: Traffic) -> str:
    total = sum(vars(breakdown).values())
    if bound == "launch":
        return "bound by launch: too little work to pay for starting it"
    if traffic.hbm_gb_s > 0.7 * traffic.hbm_peak_gb_s and bound not in COMPUTE_PIPES:
        return f"bound by {bound}: HBM is running near its limit"
    if breakdown.uneven_cores_us > 0.35 * total:
        return f"bound by {bound} on a few cores, while the others are idle"
    if breakdown.padding_us > max(breakdown.ideal_us, breakdown.memory_wait_us):
        waste = "padding and start-up" if bound in COMPUTE_PIPES else "short or misaligned bursts"
        return f"bound by {bound}, which loses most of its time to {waste}"
    if breakdown.fill_drain_us > 0.35 * total:
        return f"bound by {bound}, which spends much of its time waiting for the other pipes"
    doing = {
        "CUBE": "the cube's arithmetic",
        "VECTOR": "the vector unit's arithmetic",
        "MTE1": "moves from L1 to L0",
        "MTE3": "stores to global memory",
        "FIXP": "stores from L0C",
    }
    return f"bound by {bound}: {doing.get(bound, 'loads from global memory')}"


def figures(timing: Timing, device: Device) -> dict[str, Any]:
    """The fields of a Run that follow from the timing."""
    totals, cycles, launch_cycles = totals_of(timing, device), timing.cycles, timing.launch_cycles
    time_us, peak_gb_s = cycles / device.clock_mhz, device.bandwidth.hbm_peak_gb_s
    bound = totals.bound(launch_cycles)
    breakdown = Breakdown(*(part / device.clock_mhz for part in (launch_cycles, *totals.parts)))
    hbm_bytes = round(totals.hbm_bytes)
    traffic = Traffic(
        totals.read_bytes, totals.write_bytes, hbm_bytes, hbm_bytes / time_us / 1e3, peak_gb_s
    )
    compute_us, memory_us = totals.roofline_us(device)
    verdict = verdict_in_words(bound, breakdown, traffic)
    if bound == "launch" and timing.handover_cycles > timing.startup_cycles:
        verdict = "bound by launching its tasks: make them fewer and larger"
    return {
        "time_us": time_us,
        "aicore_us": timing.aicore_cycles / device.clock_mhz,
        "cycles": round(cycles),
        "bound": bound,
        "verdict": verdict,
        "pipes": {n: PipeUse(b / device.clock_mhz, b / cycles) for n, b in totals.busy.items()},
        "traffic": traffic,
        "breakdown": breakdown,
        "roofline": Roofline(compute_us, memory_us, compute_us / time_us, memory_us / time_us),
    }


def trust_of(time_us: float, family: str, device: Device, options: Options) -> Trust:
    if stack_of(options).dispatches:
        return Trust("extrapolated: PyPTO's runtime is not calibrated against any chip")
    if any(origin.grade == "user" for origin in device.provenance.values()):
        return Trust("extrapolated: this device's figures were changed, and not measured")
    errors = device.accuracy.get(family)
    if errors is None:
        return Trust(f"extrapolated: no {family} op was measured on {device.product}")
    measured_here = device.name in errors.measured_on.split(", ")
    basis = f"8 in 10 of {errors.rows} {family} kernels, cross-validated on {errors.measured_on}"
    basis = basis if measured_here else f"extrapolated to this chip; {basis}"
    return Trust(basis, time_us * errors.low, time_us * errors.high)


def summarise(problem: Problem, tile: Tile, program: Program, timing: Timing) -> Run:
    device = problem.device
    cores = Cores("vector", 0, device.vector_cores, 0, 0)
    if timing.stages:
        main = max(timing.stages, key=lambda t: (t.costed.stage.unit == "cube", t.cycles)).costed
        unit, tiles = main.stage.unit, main.stage.tiles
        available = device.cores_of(unit)
        loads = (n for step, n in walk(main.stage.classes[0].body) if step.pipe == "MTE2")
        steps = max(loads, default=1)
        cores = Cores(unit, main.cores, available, tiles, ceil_div(tiles, main.cores), steps)
    known = figures(timing, device)
    return Run(
        **request_fields(problem, tile),
        **known,
        trust=trust_of(known["time_us"], problem.call.op.family, device, problem.options),
        cores=cores,
        memory=memory_use(program.stages, device, problem.options.force),
        notes=program.notes,
        findings=problem.findings(tile) + problem.advice(tile, program),
    )
