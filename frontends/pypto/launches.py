"""A kernel that is called as a function: it runs in the open profile, and says what is amiss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial

from ascendsim.api import path as launching
from ascendsim.api.deferred import Compute, Span, deferred
from ascendsim.api.profiles import Gate, current_profile, record, rules_in_force
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Indexed
from ascendsim.ops.ir.trace import Choices, Retrace, Traced
from ascendsim.ops.rules.rule import TRAP, WRONG_RESULT, Finding
from ascendsim.ops.stacks.pypto.rules.kernel import KernelRules
from ascendsim.pypto.parameters import Passed, arrays_of, storages_of
from ascendsim.pypto.tracer import Tracer
from ascendsim.pypto.tracing import Body, survey_body, trace_body, trace_for_verdict
from ascendsim.reports.results.result import RuleError, Verdict
from ascendsim.reports.views.text import printable
from ascendsim.simulator.values.packing import packed_bytes

# The steps of the NPU graph that is being captured, which run only when it is replayed.
capturing: ContextVar[list[Callable[[], object]] | None] = ContextVar("capturing", default=None)


def launch_or_capture(step: Callable[[], object]) -> None:
    if (steps := capturing.get()) is None:
        step()
    else:
        steps.append(step)


def launch_body(body: Body, warned: set[str]) -> None:
    """`warned` are the messages that have been printed already."""
    rules = rules_in_force()
    with _accounted_for():
        traced = _trace(body, rules)
    launch_traced(traced, body.operands, rules, warned)


@contextmanager
def _accounted_for() -> Iterator[None]:
    """The script may catch what stops a launch, so a gate is told of it first."""
    try:
        yield
    except Exception as error:
        if (gate := current_profile().gate) and not isinstance(error, RuleError):
            gate.unchecked.append(error)
        raise


def _trace(body: Body, rules: KernelRules) -> Traced:
    device, options, opened = rules.device, rules.options, current_profile()
    gate, fold = opened.gate, not opened.values or arrays_of(body.operands) is None
    if gate and gate.only_checks:
        traced = trace_for_verdict(body, device, options, fold)
        if gate.launches is not None:
            gate.launches.append((traced, _retracer(body, rules, traced.steering)))
        return traced
    surveyed = survey_body(body, device, options) if gate else []
    try:
        return trace_body(body, device, options, fold, surveyed, rules.insist)
    except Exception as error:
        if isinstance(error, RuleError):
            rules.complete(
                error, body.traced(None, *(surveyed or survey_body(body, device, options)))
            )
        note_refusal(body, surveyed, rules)
        raise


def note_refusal(body: Body, surveyed: Sequence[Tracer], rules: KernelRules) -> None:
    """For a kernel that is not launched. The script may catch the error, so a gate is told."""
    if (gate := current_profile().gate) and not (
        check := rules.check(body.traced(None, *surveyed))
    ).ok:
        gate.checks.append(check)


def _retracer(body: Body, rules: KernelRules, steering: Collection[int]) -> Retrace:
    """For use after the script has gone on, and changed its settings, globals and lengths."""
    context, names, firsts = copy_context(), dict(body.names or {}), storages_of(body.operands)
    arrays = (body.operands[firsts[storage]].array for storage in steering)
    copies = {Span.of(array): array.copy() for array in arrays if array is not None}
    operands = {
        name: x._replace(array=copies.get(x.memory, x.array) if x.memory else None)
        for name, x in body.operands.items()
    }

    def retrace(choices: Choices | None, surveys: bool) -> Traced:
        (body.names or {}).update(names)
        again = replace(body, operands=operands, choices=choices)
        return context.run(trace_for_verdict, again, rules.device, rules.options, True, surveys)

    return retrace


def launch_traced(
    traced: Traced, operands: Mapping[str, Passed], rules: KernelRules, warned: set[str]
) -> None:
    with _accounted_for():
        written = _written_operands(traced, operands)
        if (gate := current_profile().gate) and gate.only_checks:
            _check(traced, operands, written, rules, gate)
        else:
            _time(traced, operands, written, rules, warned)


def _written_operands(traced: Traced, operands: Mapping[str, Passed]) -> list[str]:
    names = storages_of(operands)
    written = [names[n] for n in traced.trace.written_arguments()] if traced.trace else []
    specs = [name for name in names if operands[name].array is None]
    steering = [names[n] for n in traced.steering]  # These must have values, whatever else has.
    for name in sorted(set(written) - {*specs, *steering}) if specs else ():
        raise InputError(
            f"{traced.name} writes {name}, which cannot be computed, since {specs[0]} is given "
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
    traced: Traced,
    operands: Mapping[str, Passed],
    written: Collection[str],
    rules: KernelRules,
    gate: Gate,
) -> None:
    """The script goes on past a refused kernel only if its true values can be had."""
    number = len(gate.checks)
    gate.checks.append(rules.check(traced))

    def compute(arrays: Mapping[str, Array]) -> None:
        gate.checks[number], is_computed = launching.checked(traced, rules, arrays)
        if not is_computed:
            raise RuleError(Verdict(gate.checks[number]))

    # An index that is out of range shows only in the values, so those are part of the check.
    is_tuning = gate.launches is not None
    may_wait = rules.has_values(traced) and (is_tuning or not _looks_up(traced))
    if not (may_wait and _put_off(compute, operands, written)) and (x := _up_to_date(operands)):
        compute(x)


def _looks_up(traced: Traced) -> bool:
    blocks = traced.trace.blocks if traced.trace else ()
    views = (x for b in blocks for node in b.graph.nodes for x in (*node.inputs, *node.outputs))
    return any(isinstance(x, Indexed) and x.lookups and not x.runs for x in views)


def _time(
    traced: Traced,
    operands: Mapping[str, Passed],
    written: Collection[str],
    rules: KernelRules,
    warned: set[str],
) -> None:
    if any(finding.rule == WRONG_RESULT for finding in traced.findings):
        check = rules.check(traced)
        if gate := current_profile().gate:
            gate.checks.append(check)
        raise RuleError(Verdict(check))
    for finding in rules.findings(traced):
        if finding.level == "error":
            _say("PyPTO would refuse this", finding, warned)
    may_wait = not (current_profile().values or rules.options.exact)
    waits = may_wait and _put_off(partial(launching.compute, traced, rules), operands, written)
    result = launching.launch(traced, rules, None if waits else _up_to_date(operands))
    record(result)
    for finding in result._run.findings:
        if finding.rule == TRAP:
            _say("warning", finding, warned)


def _say(heading: str, finding: Finding, warned: set[str]) -> None:
    if finding.message not in warned:
        warned.add(finding.message)
        print(f"{heading}: {printable(finding.message)}", file=sys.stderr)
