"""A kernel that is called as a function: it runs in the open profile, and says what is amiss."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ascendsim.api.calling import accounted_for, say_once
from ascendsim.api.computing import computed
from ascendsim.api.deferred import Compute, Span, deferred
from ascendsim.api.path import run, verdict_of
from ascendsim.api.profiles import Gate, current_profile, record, rules_in_force
from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.subject import Subject
from ascendsim.ops.ir.tensors import Indexed
from ascendsim.ops.ir.trace import Kernel, Trace, Use
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.rules.rule import KERNEL_RULE, TRAP, WRONG_RESULT
from ascendsim.ops.stacks.pypto.rules.kernel import KernelRules
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.pypto.bound import BoundKernel
from ascendsim.pypto.equivalence import on_our_tiles
from ascendsim.pypto.parameters import Passed, arrays_of, storages_of
from ascendsim.pypto.tracer import Tracer
from ascendsim.pypto.tracing import Body, survey_body, trace_body, trace_for_verdict
from ascendsim.reports.results.result import RuleError, Verdict
from ascendsim.reports.summary.check import plain_tile
from ascendsim.simulator.values.packing import packed_bytes


def launch_body(body: Body, warned: set[str]) -> None:
    """`warned` are the messages that have been printed already."""
    rules = rules_in_force()
    with accounted_for():
        kernel = _trace(body, rules)
    again = BoundKernel(body, rules.options).frozen(kernel.steering)
    launch_kernel(kernel, body.operands, rules, warned, again)


def _trace(body: Body, rules: KernelRules) -> Kernel:
    device, options, opened = rules.device, rules.options, current_profile()
    gate, fold = opened.gate, not opened.values or arrays_of(body.operands) is None
    if gate and gate.only_checks:
        kernel = trace_for_verdict(body, device, options, fold)
        if gate.launches is not None:
            gate.launches.append((kernel, BoundKernel(body, options).frozen(kernel.steering)))
        return kernel
    surveyed = survey_body(body, device, options) if gate else []
    try:
        return trace_body(body, device, options, fold, surveyed, partial(insist, rules))
    except Exception as error:
        if isinstance(error, _RefusedUseError):
            whole = body.traced(options, None, *(surveyed or survey_body(body, device, options)))
            error.complete(rules, whole)
        note_refusal(body, surveyed, rules)
        raise


class _RefusedUseError(RuleError):
    """The rules refuse one op of a kernel that is being called."""

    use: Use

    def complete(self, rules: KernelRules, whole: Kernel) -> None:
        """Adds what the rest of the kernel has to say, and a tile that suits its neighbours."""
        check, here = self.verdict._check, (self.use.line.file, self.use.line.number)
        errors = (x for x in rules.findings(whole) if x.level == "error")
        findings = (*check.findings, *(x for x in errors if (x.file, x.line) != here))
        tile = plain_tile(rules.suggestion(self.use, whole.uses))
        self.verdict = Verdict(replace(check, findings=findings, suggestion=tile))
        self.args = (self.verdict,)


def insist(rules: KernelRules, use: Use) -> None:
    problem, _, refusal = rules.on_use(use)
    if refusal is not None:
        error = _RefusedUseError(
            verdict_of(Trace.of(problem.kernel(use.tile)), refusal, rules.device)
        )
        error.use = use
        raise error


def note_refusal(body: Body, surveyed: Sequence[Tracer], rules: KernelRules) -> None:
    """For a kernel that is not launched. The script may catch the error, so a gate is told."""
    if gate := current_profile().gate:
        judgement = rules.judge(body.traced(rules.options, None, *surveyed))
        if not judgement.ok:
            gate.judgements.append(judgement)


def _refusal(kernel: Kernel, judgement: Judgement, rules: KernelRules) -> RuleError:
    return RuleError(verdict_of(Trace.of(kernel), judgement, rules.device))


def launch_kernel(
    kernel: Kernel,
    operands: Mapping[str, Passed],
    rules: KernelRules,
    warned: set[str],
    again: Subject | None = None,
) -> None:
    with accounted_for():
        written = _written_operands(kernel, operands)
        if (gate := current_profile().gate) and gate.only_checks:
            _check(kernel, operands, written, rules, gate)
        else:
            _time(kernel, operands, written, rules, warned, again)


def _written_operands(kernel: Kernel, operands: Mapping[str, Passed]) -> list[str]:
    names = storages_of(operands)
    written = [names[n] for n in kernel.dataflow.written_arguments()] if kernel.dataflow else []
    specs = [name for name in names if operands[name].array is None]
    steering = [names[n] for n in kernel.steering]  # These must have values, whatever else has.
    for name in sorted(set(written) - {*specs, *steering}) if specs else ():
        raise InputError(
            f"{kernel.name} writes {name}, which cannot be computed, since {specs[0]} is given "
            f"by its shape alone. Pass {specs[0]} with values, or {name} as a spec too."
        )
    return written


def _put_off(compute: Compute, operands: Mapping[str, Passed], written: Collection[str]) -> bool:
    """Whether the values can wait until they are read. If so, `compute` is left for then."""
    arrays = arrays_of(operands)
    if arrays is None or any(packed_bytes(array) is not None for array in arrays.values()):
        return False
    watched = {name for name in arrays if deferred.is_watched(operands[name].given)}
    if waits := bool(written) and watched.issuperset(written):
        deferred.put_off(compute, arrays, written, watched)
    return waits


def _up_to_date(operands: Mapping[str, Passed]) -> dict[str, Array] | None:
    if arrays := arrays_of(operands):
        deferred.before_access(list(map(Span.of, arrays.values())))
    return arrays


def _check(
    kernel: Kernel,
    operands: Mapping[str, Passed],
    written: Collection[str],
    rules: KernelRules,
    gate: Gate,
) -> None:
    """The script goes on past a refused kernel only if its true values can be had."""
    number = len(gate.judgements)
    gate.judgements.append(rules.judge(kernel))
    gate.checked[kernel.call] = kernel

    def compute(arrays: Mapping[str, Array]) -> None:
        shown, is_computed = _with_what_values_show(kernel, rules, arrays)
        gate.judgements[number] = rules.judge(shown)
        if not is_computed:
            gate.stopped_by = _refusal(kernel, gate.judgements[number], rules)
            raise gate.stopped_by

    # An index that is out of range shows only in the values, so those are part of the check.
    is_tuning = gate.launches is not None
    may_wait = rules.has_values(kernel) and (is_tuning or not _looks_up(kernel))
    if not (may_wait and _put_off(compute, operands, written)) and (x := _up_to_date(operands)):
        compute(x)


def _compute(
    kernel: Kernel, rules: KernelRules, arrays: Mapping[str, Array]
) -> tuple[Finding, ...]:
    """Runs it untimed, on tiles of our choice if its own are refused."""
    if kernel.dataflow and rules.refuse_an_op(kernel):
        kernel = on_our_tiles(kernel)
    return computed(kernel, stack_of(kernel.options).lower(kernel, rules.device), None, arrays)[1]


def _with_what_values_show(
    kernel: Kernel, rules: KernelRules, arrays: Mapping[str, Array]
) -> tuple[Kernel, bool]:
    """And whether its values could be computed."""
    if not rules.has_values(kernel):
        return kernel, False
    try:
        return replace(kernel, findings=kernel.findings + _compute(kernel, rules, arrays)), True
    except SimError as error:
        if line := kernel.lines.get(error.source):
            finding = Finding("out_of_range", "error", "advice", error.args[0], KERNEL_RULE)
            return replace(kernel, findings=(*kernel.findings, line.holding(finding))), False
        if not rules.refuse_an_op(kernel):
            raise
        return kernel, False


def _looks_up(kernel: Kernel) -> bool:
    blocks = kernel.dataflow.blocks if kernel.dataflow else ()
    views = (x for b in blocks for node in b.graph.nodes for x in (*node.inputs, *node.outputs))
    return any(isinstance(x, Indexed) and x.lookups and not x.runs for x in views)


def _time(
    kernel: Kernel,
    operands: Mapping[str, Passed],
    written: Collection[str],
    rules: KernelRules,
    warned: set[str],
    again: Subject | None,
) -> None:
    judgement = rules.judge(kernel)
    if any(finding.rule == WRONG_RESULT for finding in kernel.findings):
        if gate := current_profile().gate:
            gate.judgements.append(judgement)
        raise _refusal(kernel, judgement, rules)
    for finding in judgement.findings:
        if finding.level == "error":
            say_once("PyPTO would refuse this", finding, warned)
    may_wait = not (current_profile().values or rules.options.exact or _looks_up(kernel))
    waits = may_wait and _put_off(partial(_compute, kernel, rules), operands, written)
    trace = replace(Trace.of(kernel, None if waits else _up_to_date(operands)), again=again)
    result = run(trace, judgement, rules.device)
    record(result)
    for finding in result._run.findings:
        if finding.rule == TRAP:
            say_once("warning", finding, warned)
