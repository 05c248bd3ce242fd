"""A timing as msprof's counters would show it: how long each pipe was busy, on the mean core."""

from __future__ import annotations

from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import SCALAR, VectorWork
from ascendsim.ops.ir.recipes import ON_SCALAR_UNIT
from ascendsim.ops.stacks.library.startup import SETUPS
from ascendsim.simulator.pipes.costs import scalar_cycles
from ascendsim.simulator.pipes.steps import Step
from ascendsim.simulator.schedule.timing import Timing

_NAMES = {
    "aic": {"CUBE": "mac", "MTE1": "mte1", "MTE2": "mte2", "FIXP": "fixpipe", SCALAR: "scalar"},
    "aiv": {"VECTOR": "vec", "MTE2": "mte2", "MTE3": "mte3", SCALAR: "scalar"},
}
COUNTERS = tuple(f"{core}_{name}" for core, names in _NAMES.items() for name in names.values())


def _scalar_part(step: Step, device: Device) -> float:
    """Of an instruction that is timed on another pipe, which waits for it."""
    if step.instruction.pipe != "VECTOR":
        return 0
    return sum(scalar_cycles(x, device) for x in step.instruction.work)


def _issues(step: Step) -> float:
    """How many of the chip's instructions it is."""
    vector = (x for x in step.instruction.work if isinstance(x, VectorWork))
    each = (x.issues * n for x in vector for name, n in x.mix if name not in ON_SCALAR_UNIT)
    return 0 if step.instruction.is_a_flag else max(1, sum(each))


def counters_us(timing: Timing, device: Device) -> dict[str, float]:
    """The scalar unit has the kernel's set-up, and sets up each instruction of the other pipes."""
    cycles, cores = dict.fromkeys(COUNTERS, 0.0), dict.fromkeys(_NAMES, 0)
    issue_cycles = device.cycles(device.scalar.issue_ns)
    in_registers = device.vector.operands_in == "registers"  # A whole mix is then one function.
    for timed, uses in timing.uses.items():
        costed = timed.costed
        kinds = ["aic" if costed.stage.unit == "cube" and not x else "aiv" for x, _ in costed.pipes]
        for kind, (helper, pipe), busy in zip(kinds, costed.pipes, timed.busy_cycles, strict=True):
            beside = device.vector_cores // device.cube_cores if helper else 1
            cores[kind] = max(cores[kind], costed.cores * beside)
            if pipe in _NAMES[kind]:
                cycles[f"{kind}_{_NAMES[kind][pipe]}"] += uses * busy
        # A compiler's own scalar work is among its instructions already.
        for step, times in () if costed.stage.opening else costed.steps():
            waited = _scalar_part(step, device)
            issuing = step.cost.issue_cycles or issue_cycles * (
                1 if in_registers else _issues(step)
            )
            if costed.stage.is_paced and step.instruction.pipe == "MTE1":
                issuing = 0  # A multiply's set-up includes that of its moves.
            cycles[f"{kinds[step.pipe]}_scalar"] += uses * times * (issuing + waited)
            cycles["aiv_vec"] -= uses * times * waited
    if timing.as_tasks:  # They move from core to core.
        cores = {"aic": timing.cores["cube"], "aiv": max(cores["aiv"], timing.cores["vector"])}
    # A general kernel's set-up shows on no counter, where an operator's is the reading of tables.
    is_general = any(x.costed.stage.general for x in timing.uses)
    keys = (key for key in SETUPS if not (is_general and key == "operator_setup_us"))
    setup = sum(timing.delays.cycles.get(f"launch.{key}", 0) for key in keys)
    # Issuing delays nothing on the timeline, so its sum may come to more than the kernel took.
    most = timing.cycles
    return {
        name: min(x / count + setup * name.endswith("scalar"), most) / device.clock_mhz
        if count
        else 0.0
        for name, x in cycles.items()
        for count in [cores[name[:3]]]
    }
