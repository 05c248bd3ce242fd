"""Sums a timeline up into the figures of a report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import capacities
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.program import Program, Stage, walk
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.reports.summary.records import (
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
from ascendsim.simulator.measured.trust import assumed_us, op_trust
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import (
    COMPUTE_PIPES,
    totals_of,
)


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


def verdict_in_words(bound: str, breakdown: Breakdown, traffic: Traffic, startup_us: float) -> str:
    """`startup_us` is left out of every share."""
    whole_us = sum(vars(breakdown).values())
    total = whole_us - startup_us
    if bound == "launch":
        return "bound by launch: too little work to pay for starting it"
    if (
        traffic.hbm_gb_s * whole_us > 0.7 * traffic.hbm_peak_gb_s * total
        and bound not in COMPUTE_PIPES
    ):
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


def _handing_over(timing: Timing) -> str:
    """What in the kernel makes the runtime its bound."""
    delays = timing.delays_cycles
    first_batch = timing.startup_cycles - delays["runtime.startup_us"]
    causes = {
        "building its loops' tasks: an iteration has too little work": delays["runtime.stitch_us"]
        - first_batch,
        "handing out its tasks: they are too many for the schedulers": delays[
            "runtime.scheduler_cycles_per_task"
        ],
        "starting one short task after another": sum(
            delays[f"runtime.{key}"] for key in ("task_start_us", "task_setup_us", "completion_us")
        ),
    }
    return f"bound by {max(causes, key=causes.__getitem__)}"


def task_counts(timing: Timing, options: Options) -> dict[str, int] | None:
    counts = {unit: timing.tasks(unit) for unit in ("cube", "vector")}
    return counts if stack_of(options).dispatches else None


def figures(timing: Timing, device: Device, options: Options, trust: Trust) -> dict[str, Any]:
    """The fields of a Run that follow from the timing."""
    totals, cycles, launch_cycles = totals_of(timing, device), timing.cycles, timing.launch_cycles
    time_us, peak_gb_s = cycles / device.clock_mhz, device.bandwidth.hbm_peak_gb_s
    stack = stack_of(options)
    bound = totals.bound(timing, stack)
    breakdown = Breakdown(*(part / device.clock_mhz for part in (launch_cycles, *totals.parts)))
    hbm_bytes = round(totals.hbm_bytes)
    traffic = Traffic(
        round(totals.read_bytes),
        round(totals.write_bytes),
        hbm_bytes,
        hbm_bytes / time_us / 1e3,
        peak_gb_s,
    )
    compute_us, memory_us = totals.roofline_us(device)
    if bound == "dispatch":
        verdict = _handing_over(timing)
    else:
        startup_us = timing.startup_cycles / device.clock_mhz * stack.dispatches
        verdict = verdict_in_words(bound, breakdown, traffic, startup_us)
    return {
        "time_us": time_us,
        "aicore_us": timing.aicore_cycles / device.clock_mhz,
        "cycles": round(cycles),
        "bound": bound,
        "verdict": verdict,
        "trust": replace(trust, assumed_us=assumed_us(timing, totals, device)),
        "pipes": {n: PipeUse(b / device.clock_mhz, b / cycles) for n, b in totals.busy.items()},
        "traffic": traffic,
        "breakdown": breakdown,
        "roofline": Roofline(compute_us, memory_us, compute_us / time_us, memory_us / time_us),
    }


def summarise(problem: Problem, tile: Tile, program: Program, timing: Timing) -> Run:
    device = problem.device
    cores = Cores("vector", 0, device.vector_cores, 0, 0)
    if program.stages:
        spent = (
            [timed.cycles for timed in timing.stages]
            if timing.in_turn
            else [x.tiles for x in program.stages]
        )
        main = max(
            zip(program.stages, spent, strict=True), key=lambda x: (x[0].unit == "cube", x[1])
        )[0]
        used = min(main.cores, main.tiles) if timing.in_turn else timing.cores[main.unit]
        loads = (n for step, n in walk(main.classes[0].body) if step.pipe == "MTE2")
        cores = Cores(
            main.unit, used, device.cores_of(main.unit), main.tiles, ceil_div(main.tiles, used),
            max(loads, default=1), task_counts(timing, problem.options),
        )  # fmt: skip
    return Run(
        **request_fields(problem, tile),
        **figures(timing, device, problem.options, op_trust(problem, timing)),
        cores=cores,
        memory=memory_use(program.stages, device, problem.options.force),
        notes=program.notes,
        findings=problem.findings(tile) + problem.advice(tile, program),
    )
