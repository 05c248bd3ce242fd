"""A kernel that is called as a function: it runs in the open profile, and says what is amiss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import replace

from ascendsim import launching
from ascendsim.kernel_rules import KernelRules
from ascendsim.ops.ir.program import Array
from ascendsim.ops.rules.rule import TRAP, Finding
from ascendsim.ops.rules.traced import Choices, Retrace, Traced
from ascendsim.profiles import current_profile, record, rules_in_force
from ascendsim.pypto.parameters import Passed
from ascendsim.pypto.tracer import Tracer
from ascendsim.pypto.tracing import Body, survey_body, trace_body, trace_for_verdict
from ascendsim.reports.result import RuleError
from ascendsim.reports.text import printable
from ascendsim.simulator.values.steering import NeedsValuesError

_STEERING_BYTES = 16 << 20  # Larger integer tensors are weights, and not lengths or tables.

# The steps of the NPU graph that is being captured, which run only when it is replayed.
capturing: ContextVar[list[Callable[[], object]] | None] = ContextVar("capturing", default=None)


def launch_or_capture(step: Callable[[], object]) -> None:
    if (steps := capturing.get()) is None:
        step()
    else:
        steps.append(step)


def uncomputed_operands(operands: Mapping[str, Passed]) -> dict[str, Passed]:
    uncomputed = current_profile().uncomputed
    return {
        name: x._replace(array=None)
        for name, x in operands.items()
        if x.array is not None and uncomputed.holds(x.array)
    }


@contextmanager
def _as_far_as_known(body: Body) -> Iterator[Body]:
    """What an earlier launch has left uncomputed counts as given by its shape alone."""
    unknown = uncomputed_operands(body.operands)
    try:
        yield replace(body, operands={**body.operands, **unknown})
    except NeedsValuesError as error:
        if error.operand in unknown:
            error.args = (
                f"this element steers the kernel, and it depends on {error.operand}, which an "
                "earlier launch has not computed. Run the launches with values.",
            )
        raise


def launch_body(body: Body, warned: set[str]) -> None:
    """`warned` are the messages that have been printed already."""
    rules = rules_in_force()
    with _as_far_as_known(body) as known:
        traced, arrays = _trace(known, rules)
    launch_traced(traced, body.operands, rules, arrays, warned)


def _trace(body: Body, rules: KernelRules) -> tuple[Traced, dict[str, Array] | None]:
    device, options, gate = rules.device, rules.options, current_profile().gate
    if gate and gate.only_checks:
        traced, arrays = trace_for_verdict(body, device, options, wants_values(body))
        if gate.launches is not None:
            gate.launches.append((traced, _retracer(body, rules)))
        return traced, arrays
    surveyed = survey_body(body, device, options) if gate else []
    try:
        return trace_body(body, device, options, wants_values(body), surveyed, rules.insist)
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


def _retracer(body: Body, rules: KernelRules) -> Retrace:
    """For use after the script has gone on, and changed its settings, globals and lengths."""
    context, names = copy_context(), dict(body.names or {})
    operands = {
        name: x._replace(array=x.array.copy())
        if x.array is not None and x.spec.dtype.kind != "f" and x.array.nbytes <= _STEERING_BYTES
        else x._replace(array=None)
        for name, x in body.operands.items()
    }

    def retrace(choices: Choices | None, surveys: bool) -> Traced:
        (body.names or {}).update(names)
        again = replace(body, operands=operands, choices=choices)
        return context.run(trace_for_verdict, again, rules.device, rules.options, False, surveys)[0]

    return retrace


def wants_values(body: Body) -> bool:
    opened = current_profile()
    if opened.gate and opened.gate.only_checks:
        return sum(x.spec.size_bytes for x in body.operands.values()) <= opened.gate.values_bytes
    return opened.values


def launch_traced(
    traced: Traced,
    operands: Mapping[str, Passed],
    rules: KernelRules,
    arrays: Mapping[str, Array] | None,
    warned: set[str],
) -> None:
    opened = current_profile()
    if opened.gate and opened.gate.only_checks:
        opened.gate.checks.append(launching.checked(traced, rules, arrays))
    else:
        _launch(traced, rules, arrays, warned)
    if arrays is None and opened.skips_values:
        opened.uncomputed.note_launch(_written_arrays(traced, operands))


def _written_arrays(traced: Traced, operands: Mapping[str, Passed]) -> list[Array]:
    written = traced.trace.written_arguments() if traced.trace else ()
    storages = {x.memory or name: x.array for name, x in operands.items()}.values()
    return [x for storage, x in enumerate(storages) if storage in written and x is not None]


def _launch(
    traced: Traced, rules: KernelRules, arrays: Mapping[str, Array] | None, warned: set[str]
) -> None:
    for finding in rules.findings(traced):
        if finding.level == "error":
            _say("PyPTO would refuse this", finding, warned)
    result = launching.launch(traced, rules, arrays)
    record(result)
    for finding in result._run.findings:
        if finding.rule == TRAP:
            _say("warning", finding, warned)


def _say(heading: str, finding: Finding, warned: set[str]) -> None:
    if finding.message not in warned:
        warned.add(finding.message)
        print(f"{heading}: {printable(finding.message)}", file=sys.stderr)
