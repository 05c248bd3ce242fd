"""A kernel that is called as a function: it runs in the open profile, and says what is amiss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar

from ascendsim import launching
from ascendsim.kernel_rules import KernelRules
from ascendsim.ops.ir.options import parse_options
from ascendsim.ops.ir.program import Array
from ascendsim.ops.rules.rule import TRAP, Finding
from ascendsim.ops.rules.traced import Traced
from ascendsim.profiles import current_profile, record
from ascendsim.pypto.tracing import Body, failure, survey_body, trace_body
from ascendsim.reports.result import RuleError
from ascendsim.reports.text import printable

_CHECKED_WITH_VALUES_BYTES = 4 << 20  # Later launches may be steered by what small ones compute.

# The steps of the NPU graph that is being captured, which run only when it is replayed.
capturing: ContextVar[list[Callable[[], object]] | None] = ContextVar("capturing", default=None)


def launch_or_capture(step: Callable[[], object]) -> None:
    if (steps := capturing.get()) is None:
        step()
    else:
        steps.append(step)


def rules_in_force() -> KernelRules:
    opened = current_profile()
    return KernelRules(opened.device, parse_options({"runtime": "pypto"} | opened.options))


def launch_body(body: Body, warned: set[str]) -> None:
    """`warned` are the messages that have been printed already."""
    opened, rules = current_profile(), rules_in_force()
    device, options, gate = rules.device, rules.options, opened.gate
    surveyed = survey_body(body, device, options) if gate else []
    only_checks = bool(gate and gate.only_checks)
    on_use = (lambda use: None) if only_checks else rules.insist
    try:
        traced, arrays = trace_body(body, device, options, wants_values(body), surveyed, on_use)
    except RuleError as error:
        whole = body.traced(None, *(surveyed or survey_body(body, device, options)))
        rules.complete(error, whole)
        raise
    except Exception as error:
        if not only_checks:
            raise
        traced, arrays = failure(body, error, surveyed, rules), None
    launch_traced(traced, rules, arrays, warned)


def wants_values(body: Body) -> bool:
    opened = current_profile()
    if opened.gate and opened.gate.only_checks:
        return sum(x.spec.size_bytes for x in body.operands.values()) <= _CHECKED_WITH_VALUES_BYTES
    return opened.values


def launch_traced(
    traced: Traced, rules: KernelRules, arrays: Mapping[str, Array] | None, warned: set[str]
) -> None:
    gate = current_profile().gate
    if gate and gate.only_checks:
        gate.checks.append(launching.checked(traced, rules, arrays))
        gate.skipped_values |= arrays is None
        return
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
