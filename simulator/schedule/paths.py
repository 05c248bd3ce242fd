"""The bytes that the instructions move from one memory to another, and each path's peak."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Operand, Stage
from ascendsim.ops.stacks.library.ai_cpu import AI_CPU
from ascendsim.simulator.pipes.steps import Step
from ascendsim.simulator.schedule.timing import Timing

Ends = tuple[str, str]  # From where, and to where.
_TRANSFER_PIPES = ("MTE2", "MTE1", "FIXP", "MTE3")


def _moves(step: Step, stage: Stage) -> Iterator[tuple[Ends, float]]:
    instruction, cost = step.instruction, step.cost
    if instruction.pipe not in _TRANSFER_PIPES:
        filled = drained = AI_CPU if instruction.pipe == AI_CPU else "SCALAR"
    elif stage.unit == "cube" and not instruction.helper:
        filled, drained = "L1", "L0C"
    else:
        filled = drained = "UB"
    if cost.read_bytes:
        yield ("HBM", "L2"), cost.hbm_bytes
        yield ("L2", filled), cost.read_bytes
    if cost.write_bytes:
        yield (drained, "L2"), cost.write_bytes
        yield ("L2", "HBM"), cost.hbm_bytes
    is_moving = instruction.pipe in _TRANSFER_PIPES and not instruction.is_a_flag
    if is_moving and cost.demand is None:  # It asks nothing of L2.
        source, target = instruction.reads[0], instruction.write
        assert isinstance(source, Operand)
        assert isinstance(target, Operand)
        ends = stage.buffers[source.buffer].memory, stage.buffers[target.buffer].memory
        yield ends, target.dtype.bytes_of(prod(target.shape))


def bytes_by_path(timing: Timing) -> dict[Ends, float]:
    """Over all cores, without padding. A workspace lies in L2."""
    moved = defaultdict[Ends, float](float)
    for timed, uses in timing.uses.items():
        for step, times in timed.costed.steps():
            for ends, size_bytes in _moves(step, timed.costed.stage):
                moved[ends] += size_bytes * times * uses
    return moved


def peaks_gb_s(device: Device) -> dict[Ends, float]:
    """With every core at work. Both directions draw on the one peak of HBM."""
    transfer, cube, shared = device.transfer, device.cube, device.bandwidth
    of_a_core = {
        ("L2", "L1"): transfer.l1_load.bytes_per_cycle,
        ("L2", "UB"): transfer.ub_load.bytes_per_cycle,
        ("L0C", "L2"): transfer.l0c_store.bytes_per_cycle,
        ("UB", "L2"): transfer.ub_store.bytes_per_cycle,
        ("L1", "L0A"): cube.l0a_bytes_per_cycle,
        ("L1", "L0B"): cube.l0b_bytes_per_cycle,
    }
    for ends in (("L0C", "UB"), ("UB", "L1")):
        if direct := transfer.path(*ends):
            of_a_core[ends] = direct.bytes_per_cycle
    peaks = dict.fromkeys([("HBM", "L2"), ("L2", "HBM")], shared.hbm_peak_gb_s)
    for ends, bytes_per_cycle in of_a_core.items():
        by_vector_cores = ends[0] == "UB" or ends == ("L2", "UB")
        cores = device.vector_cores if by_vector_cores else device.cube_cores
        gb_s = cores * bytes_per_cycle * device.clock_mhz / 1e3
        peaks[ends] = min(gb_s, shared.l2_peak_gb_s) if "L2" in ends else gb_s
    return peaks
