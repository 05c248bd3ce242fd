"""Sums a timeline up into the figures of a report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.lowering.cube_layout import capacities
from ascendsim.ops.options import CubeTile, Options, Tile
from ascendsim.ops.problem import Problem
from ascendsim.ops.program import Program, Stage, walk
from ascendsim.ops.tensors import ceil_div
from ascendsim.simulator.records import (
    CUBE_LOADS,
    HELPER_LOADS,
    PIPES,
    Breakdown,
    BufferUse,
    Cores,
    MemoryUse,
    PipeUse,
    PlainTile,
    Roofline,
    Run,
    Traffic,
)
from ascendsim.simulator.timeline import StageTiming, Timing
from ascendsim.simulator.trust import trust_of

_COMPUTE_PIPES = ("CUBE", "VECTOR")
_NEAR_TIE = 0.95  # Loads in flight count as busy, so a compute pipe this close is the real limit.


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


def pipe_name(helper: int, pipe: str) -> str:
    return HELPER_LOADS if helper and pipe == "MTE2" else pipe


def bounding_pipe(busy: dict[str, float]) -> str:
    return max(busy, key=lambda pipe: busy[pipe] / (_NEAR_TIE if pipe in _COMPUTE_PIPES else 1))


@dataclass(slots=True)
class Totals:
    """Cycles and bytes, added up over stages."""

    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PIPES, 0.0))
    parts: list[float] = field(default_factory=lambda: [0.0] * 5)  # A Breakdown, less the launch.
    compute_cycles: float = 0
    read_bytes: int = 0
    write_bytes: int = 0
    hbm_bytes: float = 0

    def add(
        self, timing: StageTiming, device: Device, uses: int = 1, kernel_unit: str = ""
    ) -> None:
        """In a kernel, stages run side by side: pipes are averaged over every core of their kind,
        and only the stages on `kernel_unit`, the busier kind, explain the time."""
        costed, stage = timing.costed, timing.costed.stage
        names = [pipe_name(*pipe) for pipe in costed.pipes]
        busy, alone, ideal = (dict.fromkeys(names, 0.0) for _ in range(3))
        for name, cycles in zip(names, timing.busy_cycles, strict=True):
            busy[name] += cycles / names.count(name)
        for step, times in costed.steps():
            cost, name = step.cost, names[step.pipe]
            alone[name] += cost.cycles * times / names.count(name)
            ideal[name] += cost.ideal_cycles * times / names.count(name)
            self.read_bytes += cost.read_bytes * times * uses
            self.write_bytes += cost.write_bytes * times * uses
            self.hbm_bytes += cost.hbm_bytes * times * uses
        on_cube = stage.unit == "cube"
        cores = device.cores_of(stage.unit)
        for name, cycles in busy.items():
            name = pipe_name(kernel_unit == "cube" and not on_cube, name)
            name = CUBE_LOADS if kernel_unit == "vector" and on_cube and name == "MTE2" else name
            self.busy[name] = self.busy.get(name, 0) + uses * cycles / (
                cores if kernel_unit else costed.cores
            )
        if kernel_unit not in ("", stage.unit):
            return
        self.compute_cycles += uses * ideal.get("CUBE" if on_cube else "VECTOR", 0) / cores
        pipe, finish = bounding_pipe(busy), timing.mean_finish_cycles * costed.cores
        levels = [ideal[pipe], alone[pipe], busy[pipe], finish, timing.cycles * stage.cores]
        below = 0.0
        for number, level in enumerate(levels):
            level = min(max(level / stage.cores, below), timing.cycles)
            self.parts[number] += uses * (level - below)
            below = level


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
    if traffic.hbm_gb_s > 0.7 * traffic.hbm_peak_gb_s and bound not in _COMPUTE_PIPES:
        return f"bound by {bound}: HBM is running near its limit"
    if breakdown.uneven_cores_us > 0.35 * total:
        return f"bound by {bound} on a few cores, while the others are idle"
    if breakdown.padding_us > max(breakdown.ideal_us, breakdown.memory_wait_us):
        waste = "padding and start-up" if bound in _COMPUTE_PIPES else "short or misaligned bursts"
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


def figures(totals: Totals, cycles: float, launch_cycles: float, device: Device) -> dict[str, Any]:
    """The fields of a Run that follow from the totals."""
    time_us, peak_gb_s = cycles / device.clock_mhz, device.bandwidth.hbm_peak_gb_s
    bound = bounding_pipe(totals.busy)
    bound = bound if totals.busy[bound] > launch_cycles else "launch"
    breakdown = Breakdown(*(part / device.clock_mhz for part in (launch_cycles, *totals.parts)))
    hbm_bytes = round(totals.hbm_bytes)
    traffic = Traffic(
        totals.read_bytes, totals.write_bytes, hbm_bytes, hbm_bytes / time_us / 1e3, peak_gb_s
    )
    compute_us, memory_us = totals.compute_cycles / device.clock_mhz, hbm_bytes / peak_gb_s / 1e3
    return {
        "time_us": time_us,
        "cycles": round(cycles),
        "bound": bound,
        "verdict": verdict_in_words(bound, breakdown, traffic),
        "pipes": {n: PipeUse(b / device.clock_mhz, b / cycles) for n, b in totals.busy.items()},
        "traffic": traffic,
        "breakdown": breakdown,
        "roofline": Roofline(compute_us, memory_us, compute_us / time_us, memory_us / time_us),
    }


def summarise(problem: Problem, tile: Tile, program: Program, timing: Timing) -> Run:
    device, totals = problem.device, Totals()
    for stage_timing in timing.stages:
        totals.add(stage_timing, device)
    cores = Cores("vector", 0, device.vector_cores, 0, 0)
    if timing.stages:
        main = max(timing.stages, key=lambda t: (t.costed.stage.unit == "cube", t.cycles)).costed
        unit, tiles = main.stage.unit, main.stage.tiles
        available = device.cores_of(unit)
        loads = (n for step, n in walk(main.stage.classes[0].body) if step.pipe == "MTE2")
        steps = max(loads, default=1)
        cores = Cores(unit, main.cores, available, tiles, ceil_div(tiles, main.cores), steps)
    known = figures(totals, timing.cycles, timing.launch_cycles, device)
    return Run(
        **request_fields(problem, tile),
        **known,
        trust=trust_of(known["time_us"], problem.call.op.family, device, problem.options),
        cores=cores,
        memory=memory_use(program.stages, device, problem.options.force),
        notes=program.notes,
        findings=problem.call_findings
        + problem.tile_findings(tile)
        + problem.advice(tile, program),
    )
