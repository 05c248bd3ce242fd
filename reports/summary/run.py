"""Sums the timings of a trace up as a Run, whatever its subject."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from ascendsim.configs.model import Device
from ascendsim.ops.ir.compile_cost import CompileCost
from ascendsim.ops.ir.cube import capacities
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.program import DISPATCH, SCALAR, Program, Stage, walk
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.stacks.library.ai_cpu import AI_CPU
from ascendsim.reports.summary.check import request_of
from ascendsim.reports.summary.lines import critical_path, line_times
from ascendsim.reports.summary.records import (
    Breakdown,
    BufferUse,
    Cores,
    MemoryUse,
    PipeUse,
    Roofline,
    Run,
    Traffic,
)
from ascendsim.reports.summary.shares import shares_of
from ascendsim.reports.summary.traffic import l2_hit_share, paths_of
from ascendsim.simulator.measured.trust import Trust
from ascendsim.simulator.pipes.links import LINKS
from ascendsim.simulator.schedule.launches import Timed
from ascendsim.simulator.schedule.step import Clock, costs_of
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import (
    COMPUTE_PIPES,
    Totals,
    busier_unit,
)

_NOTES_SHOWN = 4  # Of those that lowering makes on the blocks of a kernel.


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
    if bound == LINKS:
        return "bound by the links between the dies"
    if bound == DISPATCH:
        return "bound by handing out its blocks: each has too little work"
    if traffic.hbm_gb_s * whole_us > 0.7 * traffic.hbm_peak_gb_s * total and bound not in (
        *COMPUTE_PIPES,
        SCALAR,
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
        SCALAR: "the scalar unit's work",
        AI_CPU: "kernels that the AI cores lack",
    }
    return f"bound by {bound}: {doing.get(bound, 'loads from global memory')}"


def _cores_of_an_op(program: Program, timing: Timing) -> tuple[str, int, int, int]:
    """The unit, cores, tiles and steps of its main stage: one on the cube, or else the longest."""
    if not program.stages:
        return "vector", 0, 0, 1
    spent = (
        [x.cycles for x in timing.stages] if timing.in_turn else [x.tiles for x in program.stages]
    )
    main = max(zip(program.stages, spent, strict=True), key=lambda x: (x[0].unit == "cube", x[1]))[
        0
    ]
    used = min(main.cores, main.tiles) if timing.in_turn else timing.cores[main.unit]
    loads = (n for step, n in walk(main.classes[0].body) if step.pipe == "MTE2")
    return main.unit, used, main.tiles, max(loads, default=1)


def _cores(timed: Timed) -> Cores:
    trace, programs, device = timed.trace, timed.programs, timed.device
    if trace.alone and trace.alone.is_an_op:
        unit, used, tiles, steps = _cores_of_an_op(programs[trace.alone][0], timed.whole)
    else:
        unit = busier_unit(timed.whole, device)
        used, steps = timed.whole.cores.get(unit, 0), 1
        tiles = sum(
            stage.tiles * len(block.order) * launches
            for kernel, launches in trace.kernels.items()
            for block, program in zip(
                cast(Dataflow, kernel.dataflow).blocks, programs[kernel], strict=True
            )
            for stage in program.stages
            if stage.unit == unit
        )
    whole = timed.whole
    tasks = {unit: whole.tasks(unit) for unit in ("cube", "vector")} if whole.as_tasks else None
    most = ceil_div(tiles, max(1, used))
    return Cores(unit, used, device.cores_of(unit), tiles, most, steps, tasks)


def _notes(timed: Timed) -> tuple[str, ...]:
    kernel = timed.trace.alone
    if kernel is None:
        return timed.trace.notes
    lowering = list(dict.fromkeys(x for program in timed.programs[kernel] for x in program.notes))
    return (*timed.trace.notes, *kernel.notes, *lowering[: _NOTES_SHOWN if kernel.lines else None])


def summarise(
    timed: Timed, totals: Totals, trust: Trust, judgement: Judgement, cost: CompileCost | None
) -> Run:
    trace, device, timing = timed.trace, timed.device, timed.whole
    clock_mhz, peak_gb_s = device.clock_mhz, device.bandwidth.hbm_peak_gb_s
    time_us, bound, hbm_bytes = (
        timing.cycles / clock_mhz,
        totals.bound(timing),
        round(totals.hbm_bytes),
    )
    breakdown = Breakdown(*(part / clock_mhz for part in (timing.launch_cycles, *totals.parts)))
    moved_bytes = round(totals.read_bytes), round(totals.write_bytes), hbm_bytes
    sent_bytes = round(timing.links.sent_bytes) if timing.links else 0
    hbm_gb_s, paths = hbm_bytes / time_us / 1e3, paths_of(timing, device)
    traffic = Traffic(*moved_bytes, hbm_gb_s, peak_gb_s, sent_bytes, paths, l2_hit_share(paths))
    compute_us, memory_us = totals.roofline_us(device)
    if bound == "dispatch":
        verdict = f"bound by {timing.delays.cause}"
    else:
        startup_us = timing.startup_cycles / clock_mhz * timing.as_tasks
        verdict = verdict_in_words(bound, breakdown, traffic, startup_us)
    stages = (
        x for kernel in trace.kernels for program in timed.programs[kernel] for x in program.stages
    )
    lines = {source: x for kernel in trace.kernels for source, x in kernel.lines.items()}
    is_one_task = timing.in_turn and len(timing.uses) == 1  # Then it is its own critical path.
    choices = trace.alone.choices if trace.alone else None
    clock = Clock(trace, costs_of(timed.timings, clock_mhz), device.host)
    return Run(
        **vars(request_of(trace, device)),
        time_us=time_us,
        aicore_us=timing.aicore_cycles / clock_mhz,
        cycles=round(timing.cycles),
        bound=bound,
        verdict=verdict,
        trust=trust,
        cores=_cores(timed),
        pipes={name: PipeUse(x / clock_mhz, x / timing.cycles) for name, x in totals.busy.items()},
        memory=memory_use(stages, device, any(x.options.force for x in trace.kernels)),
        traffic=traffic,
        breakdown=breakdown,
        roofline=Roofline(
            compute_us,
            memory_us,
            compute_us / time_us,
            memory_us / time_us,
            totals.cube_cycles / clock_mhz,
        ),
        notes=_notes(timed) + judgement.remarks,
        findings=judgement.findings,
        sources=line_times(timing, lines, device) if lines else (),
        critical_path=critical_path(timing, lines, device) if lines and not is_one_task else (),
        choices=None if choices is None else dict(choices),
        compile_cost=cost,
        form=str(trace.alone.options.form or "") if trace.alone else "",
        **({} if trace.alone else shares_of(timed)),
        **(vars(clock.step_time()) if trace.storages else {}),
    )
