"""How far a time can be trusted: a range where its like was measured, and else what it assumes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ascendsim.configs.model import Device, ErrorRange
from ascendsim.configs.units import duration
from ascendsim.ops.ir.program import VectorWork
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel
from ascendsim.ops.stacks.problem import OpKernel, Problem
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.pipes.costs import server_rates
from ascendsim.simulator.pipes.links import LinkTiming
from ascendsim.simulator.pipes.steps import walk_steps
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.schedule.totals import Totals

_SIZE_MARGIN = 2  # A measured kernel speaks for those up to so many times shorter or longer.
_LEAST_TRANSFER_USE = 0.5  # Of a transfer's time, moving its bytes, in any measured tile.
_PLAIN_INSTRUCTIONS = 1  # An op of no more does as all others that only stream their operands.
_LEAST_SHARE = 0.02
_SERVERS = (
    ("bandwidth.hbm_peak_gb_s", "bandwidth.hbm_efficiency"),
    ("bandwidth.l2_peak_gb_s", "bandwidth.l2_read_efficiency"),
    ("bandwidth.l2_peak_gb_s", "bandwidth.l2_write_efficiency"),
)


@dataclass(frozen=True)
class Trust:
    """Where the chip's time should lie. With no range, the figure is extrapolated."""

    basis: str
    low_us: float | None = None
    high_us: float | None = None
    assumed_us: dict[str, float] | None = None  # The time that rests on each assumed figure.


MODEL_TRUST = Trust("extrapolated: ops are fitted one by one, and few whole models were measured")


def trust_in(trace: Trace, timing: Timing, totals: Totals, device: Device) -> Trust:
    if isinstance(kernel := trace.alone, OpKernel):
        trust = _op_trust(kernel.problem, timing)
    elif isinstance(kernel, CollectiveKernel) and timing.links:
        return _collective_trust(kernel, timing.links)
    elif trace.storages:
        trust = MODEL_TRUST
    else:
        trust = Trust(f"extrapolated: {stack_of(trace.options).unmeasured(device, None)}")
    return replace(trust, assumed_us=_assumed_us(timing, totals, device))


def _assumed_us(timing: Timing, totals: Totals, device: Device) -> dict[str, float] | None:
    """The time that rests on each figure of grade `assumed`, the largest first."""
    cycles = dict(timing.delays.cycles)
    for keys, asked, rate in zip(_SERVERS, totals.demand, server_rates(device), strict=True):
        if asked / rate > timing.aicore_cycles / 2:  # Else it hides behind the others.
            cycles |= dict.fromkeys(keys, min(asked / rate, timing.aicore_cycles))
    cycles = {key: x for key, x in cycles.items() if device.provenance[key].grade == "assumed"}
    of_links = timing.links.unmeasured_us if timing.links else {}
    cycles |= {key: us * device.clock_mhz for key, us in of_links.items()}
    always = max(of_links, key=of_links.__getitem__, default=None)
    found = {
        key: cycles[key] / device.clock_mhz
        for key in sorted(cycles, key=lambda key: -cycles[key])
        if cycles[key] > _LEAST_SHARE * timing.aicore_cycles or key == always
    }
    return found or None


def _is_plain(timing: Timing) -> bool:
    """Whether it is one instruction, with no helper, between its loads and its store."""
    work = [
        work
        for timed in timing.stages
        for step, _ in walk_steps(timed.costed.bodies[0])
        for work in step.instruction.work
    ]
    counts = (n for x in work if isinstance(x, VectorWork) for name, n in x.mix if name != "cvt")
    return sum(counts) <= _PLAIN_INSTRUCTIONS


def _has_short_transfers(timing: Timing) -> bool:
    """One short transfer on each core is lost in the launch, and many such were measured."""
    costed = max(timing.stages, key=lambda timed: timed.cycles * timing.uses[timed]).costed
    transfers = [(step.cost, times) for step, times in costed.steps() if step.rates]
    held = sum(cost.cycles * times for cost, times in transfers)
    moving = sum(cost.ideal_cycles * times for cost, times in transfers)
    repeated = max(times for _, times in transfers) * max(timing.uses.values()) > 2 * costed.cores
    return repeated and moving < _LEAST_TRANSFER_USE * held


def _unlike(errors: ErrorRange, problem: Problem, timing: Timing, time_us: float) -> str:
    """How the call differs from all that were measured."""
    op, cache, where = problem.call.op, problem.options.cache, problem.device.product
    plain = op.family == "elementwise" and _is_plain(timing)
    if errors.ops and op.name not in errors.ops.split() and not plain:
        return f"{op.name} was not measured on {where}, so its instructions are assumed"
    if errors.caches and cache not in errors.caches.split():
        return f"no {op.family} op was measured on {where} with cache={cache}"
    if errors.longest_us and not (
        errors.shortest_us / _SIZE_MARGIN <= time_us <= errors.longest_us * _SIZE_MARGIN
    ):
        span = f"{duration(errors.shortest_us)} to {duration(errors.longest_us)}"
        return f"the {op.family} ops that were measured took {span}"
    if timing.uses and _has_short_transfers(timing):
        return "no tile with such short transfers was measured, so their cost is assumed"
    return ""


def _collective_trust(kernel: CollectiveKernel, links: LinkTiming) -> Trust:
    system, time_us, kind = kernel.system, links.start_us + links.wire_us, links.kind
    if not links.crossings:
        return Trust("one die has nothing to send")
    outermost = max((x.level for x in links.crossings), key=lambda x: system.levels[x].dies)
    # However small a part the unmeasured figures are, they are what the reader should doubt.
    assumed_us = dict(sorted(links.unmeasured_us.items(), key=lambda x: -x[1])) or None
    errors = system.accuracy.get(kind)
    if outermost not in (x.level for x in system.accuracy.values()):
        unlike = f"no collective across the level {outermost} of {system.name} was measured"
    elif errors is None or kernel.name not in errors.ops.split():
        unlike = f"too few {kind} {kernel.name} calls were measured on {system.name}"
    else:
        basis = f"8 in 10 of {errors.rows} {kind} collectives on {system.name}, " + (
            f"with each of {errors.sources} sources left out of the fit"
            if errors.sources > 1
            else "cross-validated on one source"
        )
        return Trust(basis, time_us * errors.low, time_us * errors.high, assumed_us)
    return Trust(f"extrapolated: {unlike}", assumed_us=assumed_us)


def _op_trust(problem: Problem, timing: Timing) -> Trust:
    device, family = problem.device, problem.call.op.family
    time_us, key = timing.cycles / device.clock_mhz, problem.stack.error_key(family)
    if any(origin.grade == "user" for origin in device.provenance.values()):
        return Trust("extrapolated: this device's figures were changed, and not measured")
    if (errors := device.accuracy.get(key)) is None:
        return Trust(f"extrapolated: {problem.stack.unmeasured(device, family)}")
    if reason := _unlike(errors, problem, timing, time_us):
        return Trust(f"extrapolated: {reason}")
    basis = f"8 in 10 of {errors.rows} {key} kernels, " + (
        f"with each of {errors.sources} sources left out of the fit"
        if errors.sources
        else f"cross-validated on {errors.measured_on}"
    )
    if device.name not in errors.measured_on.split(", "):
        basis = f"extrapolated to this chip; {basis}"
    return Trust(basis, time_us * errors.low, time_us * errors.high)
