"""The one path from a trace to its report: judge, lower, time, compute, and sum up.

The functions here can be sent to another process.
"""

from __future__ import annotations

from dataclasses import replace

from ascendsim.api.computing import computed
from ascendsim.api.explaining import Explainer
from ascendsim.api.progress import shown
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.rules.judgement import Judgement, refuses, together
from ascendsim.ops.stacks.compiling import compile_cost_of
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.reports.summary.check import check_of
from ascendsim.reports.summary.run import summarise
from ascendsim.simulator.measured.trust import trust_in
from ascendsim.simulator.schedule.launches import Timed, timed
from ascendsim.simulator.schedule.totals import totals_of
from ascendsim.simulator.search.fusion import fused
from ascendsim.simulator.search.search import with_tile


def judged(trace: Trace, device: Device) -> Judgement:
    found = [stack_of(kernel.options).judge(kernel, device) for kernel in trace.kernels]
    if trace.storages or trace.findings:  # No compiler is asked about a model as a whole.
        ok = not refuses(trace.findings, trace.options)
        found.append(
            Judgement(ok=ok, compiles=False, findings=trace.findings, beyond_compiler=True)
        )
    return together(found)


def verdict_of(trace: Trace, judgement: Judgement, device: Device) -> Verdict:
    return Verdict(check_of(trace, judgement, device, compile_cost_of(trace.kernels, device)))


def outcome(trace: Trace, device: Device) -> Result | Verdict:
    """The run, or the verdict that refuses it."""
    trace = trace.with_kernels(with_tile)
    judgement = judged(trace, device)
    return run(trace, judgement, device) if judgement.ok else verdict_of(trace, judgement, device)


def result_or_raise(trace: Trace, device: Device) -> Result:
    if isinstance(found := outcome(trace, device), Verdict):
        raise RuleError(found)
    return found


def timed_at_best(trace: Trace, device: Device) -> Timed:
    """A fusion that is faster on its own may still lose, by what it leaves in L2."""
    traces = [fused(trace, device), trace] if trace.fuses else [trace]
    with shown("simulating every instruction") as progress:
        return min((timed(x, device, progress) for x in traces), key=lambda x: x.whole.cycles)


def run(trace: Trace, judgement: Judgement, device: Device) -> Result:
    """Times it, and computes its values if it has any, whatever the judgement says."""
    fastest = timed_at_best(trace, device)
    if trace.arrays is None or trace.alone is None:
        return result_of(fastest, judgement)
    scheduled = fastest.whole if trace.options.exact else None
    outputs, found = computed(trace.alone, fastest.programs[trace.alone], scheduled, trace.arrays)
    return result_of(fastest, replace(judgement, findings=judgement.findings + found), outputs)


def result_of(
    timed: Timed, judgement: Judgement, outputs: list[Array] | None = None, advises: bool = True
) -> Result:
    totals = totals_of(timed.whole, timed.device)
    trust = trust_in(timed.trace, timed.whole, totals, timed.device)
    cost = compile_cost_of(timed.trace.kernels, timed.device)
    summary = summarise(timed, totals, trust, judgement, cost)
    return Result(summary, outputs, Explainer(timed, outcome if advises else None))
