"""What the pipes did, added up over stages."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import DISPATCH
from ascendsim.simulator.pipes.links import LINKS
from ascendsim.simulator.pipes.stage import StageTiming
from ascendsim.simulator.schedule.timing import Timing

PIPES = ("MTE2", "MTE1", "CUBE", "FIXP", "VECTOR", "MTE3")
# Where both kinds of core work, MTE2 is that of the busier kind, and the other's has its own name.
HELPER_LOADS = "AIV_MTE2"
CUBE_LOADS = "AIC_MTE2"
COMPUTE_PIPES = ("CUBE", "VECTOR")
_NEAR_TIE = 0.95  # Loads in flight count as busy, so a compute pipe this close is the real limit.


def pipe_name(helper: int, pipe: str) -> str:
    return HELPER_LOADS if helper and pipe == "MTE2" else pipe


def bounding_pipe(busy: dict[str, float]) -> str:
    """Blocks are handed out while others run, so that holds a core up only if it takes longer."""
    if DISPATCH in busy and 2 * busy[DISPATCH] < sum(busy.values()):
        busy = busy | {DISPATCH: 0.0}
    return max(busy, key=lambda pipe: busy[pipe] / (_NEAR_TIE if pipe in COMPUTE_PIPES else 1))


@dataclass(slots=True)
class Totals:
    """Cycles and bytes, added up over stages."""

    busy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PIPES, 0.0))
    parts: list[float] = field(default_factory=lambda: [0.0] * 5)  # A Breakdown, less the launch.
    compute_cycles: float = 0
    cube_cycles: float = 0  # The ideal work of each kind of core.
    vector_cycles: float = 0
    read_bytes: float = 0
    write_bytes: float = 0
    hbm_bytes: float = 0
    demand: list[float] = field(default_factory=lambda: [0.0] * 3)  # Of the shared servers.

    def add(
        self, timing: StageTiming, device: Device, uses: float = 1, kernel_unit: str = ""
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
            for server, asked in enumerate(cost.demand or ()):
                self.demand[server] += asked * times * uses
        on_cube = stage.unit == "cube"
        cores = device.cores_of(stage.unit)
        for name, cycles in busy.items():
            name = pipe_name(kernel_unit == "cube" and not on_cube, name)
            name = CUBE_LOADS if kernel_unit == "vector" and on_cube and name == "MTE2" else name
            self.busy[name] = self.busy.get(name, 0) + uses * cycles / (
                cores if kernel_unit else costed.cores
            )
        cube, vector = (uses * ideal.get(pipe, 0) / cores for pipe in COMPUTE_PIPES)
        self.cube_cycles += cube
        self.vector_cycles += vector
        if kernel_unit:
            self.compute_cycles = max(self.cube_cycles, self.vector_cycles)
        elif DISPATCH in names:  # A Triton kernel is one stage, on both kinds of core.
            self.compute_cycles += max(cube, vector)
        else:
            self.compute_cycles += cube if on_cube else vector
        if kernel_unit not in ("", stage.unit):
            return
        pipe, finish = bounding_pipe(busy), timing.mean_finish_cycles * costed.cores
        levels = [ideal[pipe], alone[pipe], busy[pipe], finish, timing.cycles * stage.cores]
        below = 0.0
        for number, level in enumerate(levels):
            level = min(max(level / stage.cores, below), timing.cycles)
            self.parts[number] += uses * (level - below)
            below = level

    def bound(self, timing: Timing) -> str:
        """Nothing in a kernel changes the start-up of a runtime, so that is left aside."""
        pipe = bounding_pipe(self.busy)
        if timing.as_tasks:
            return pipe if timing.handover_cycles < sum(self.parts) else "dispatch"
        return pipe if self.busy[pipe] > timing.launch_cycles else "launch"

    def roofline_us(self, device: Device) -> tuple[float, float]:
        """The arithmetic alone with every core at its peak, and the HBM bytes at HBM's."""
        memory_us = round(self.hbm_bytes) / device.bandwidth.hbm_peak_gb_s / 1e3
        return self.compute_cycles / device.clock_mhz, memory_us


def totals_of(timing: Timing, device: Device) -> Totals:
    totals, unit = Totals(), "" if timing.in_turn else busier_unit(timing, device)
    for timed, uses in timing.uses.items():
        totals.add(timed, device, uses, unit)
    if timing.links:
        totals.busy[LINKS] = timing.links.wire_us * device.clock_mhz
        totals.parts[0] += totals.busy[LINKS]
    if unit:  # Cores wait for a task for the rest, and stages that overlap hide fill and drain.
        left = timing.cycles - timing.launch_cycles
        for number in range(len(totals.parts) - 1):
            totals.parts[number] = min(totals.parts[number], left)
            left -= totals.parts[number]
        totals.parts[-1] = left
    return totals


def busier_unit(timing: Timing, device: Device) -> str:
    load = {"cube": 0.0, "vector": 0.0}
    for timed, uses in timing.uses.items():
        load[timed.costed.stage.unit] += uses * timed.cycles * timed.costed.cores
    return max(load, key=lambda unit: (load[unit] / device.cores_of(unit), unit))


def cycles_by_line(timed: StageTiming) -> dict[str, float]:
    """Of the handing out of blocks, only what the work does not hide."""
    cycles, handing_out = defaultdict[str, float](float), defaultdict[str, float](float)
    for (instruction, cost, *_), times in timed.costed.steps():
        own = handing_out if instruction.pipe == DISPATCH else cycles
        own[instruction.source] += cost.cycles * times
    for source, total in handing_out.items():
        cycles[source] += max(0, total - sum(cycles.values()))
    return cycles


def main_source(timed: StageTiming) -> str:
    """The line that costs its tasks most."""
    cycles = cycles_by_line(timed)
    return max(cycles, key=cycles.__getitem__)
