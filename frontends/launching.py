"""A traced kernel on one device: judged, timed and, if it has values, run."""

from __future__ import annotations

import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Instruction
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.ops.rules.traced import Line, Traced, Use
from ascendsim.progress import shown
from ascendsim.reports.checking import borrowed_verdicts, compiles, judge
from ascendsim.reports.kernel_summary import KernelExplainer, kernel_request, summarise_kernel
from ascendsim.reports.records import Check
from ascendsim.reports.result import Result, RuleError, Verdict
from ascendsim.reports.text import paste_line, printable
from ascendsim.simulator.schedule.batches import lower_blocks, time_trace
from ascendsim.simulator.search.problem import Problem
from ascendsim.simulator.values.kernel import run_trace
from ascendsim.simulator.values.memory import as_storage


class Traceable(ABC):
    """What the verbs take in place of an op's name."""

    @property
    @abstractmethod
    def parameters(self) -> Collection[str]: ...

    @abstractmethod
    def trace(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        device: Device,
        options: Options,
        values: bool,
    ) -> tuple[Traced, dict[str, Array] | None]: ...


def place_of(line: Line) -> str:
    return f"{printable(line.file)}:{line.number}: {printable(line.text)}"


def failed_line(error: SimError, lines: Mapping[str, Line]) -> Line | None:
    """Values are computed long after their line has run. Only the executor knows which it was."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(instruction := frame.f_locals.get("instruction"), Instruction):
            return lines.get(instruction.source)
    return None


class KernelRules:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._judged: dict[int, tuple[Use, tuple[Finding, ...], Check | None]] = {}

    def _judge(self, use: Use) -> tuple[tuple[Finding, ...], Check | None]:
        """Its findings, and the check that refuses it."""
        if id(use) not in self._judged:
            problem, tile = Problem(use.call, self.device, self.options), use.tile
            if tile is None or not problem.passes(tile):
                refusal = judge(problem, tile)
                self._judged[id(use)] = use, _with_mend(refusal), refusal
            else:
                found = problem.findings(tile) + problem.rules.compile_advice(tile)
                found = tuple(f for f in found if not (use.typed and "Element" in f.message))
                self._judged[id(use)] = use, found, None
        return self._judged[id(use)][1:]

    def insist(self, use: Use) -> None:
        if (refusal := self._judge(use)[1]) is not None:
            raise RuleError(Verdict(refusal))

    def findings(self, traced: Traced) -> tuple[Finding, ...]:
        """One of a kind for each line."""
        found: dict[tuple[str, ...], Finding] = {}
        for use in traced.uses:
            for finding in self._judge(use)[0]:
                key = use.line.where, finding.rule, finding.code
                found.setdefault(key, use.line.holding(finding))
        return (*found.values(), *traced.findings)

    def check(self, traced: Traced) -> Check:
        findings = self.findings(traced)
        refused = any(self._judge(use)[1] for use in traced.uses)
        return Check(
            **kernel_request(traced, self.device, self.options),
            ok=not (refused or has_error(findings) or (self.options.strict and findings)),
            compiles=compiles(findings),
            findings=tuple(sorted(findings, key=lambda finding: finding.level)),
            suggestion=None,
            notes=borrowed_verdicts(self.device, self.options),
            of_kernel=True,
        )


def _with_mend(refusal: Check) -> tuple[Finding, ...]:
    if refusal.suggestion is None or not refusal.findings:
        return refusal.findings
    first, *others = refusal.findings
    mend = f"{first.message} This fits: {paste_line(refusal.suggestion)}"
    return replace(first, message=mend), *others


def launch(traced: Traced, rules: KernelRules, arrays: Mapping[str, Array] | None) -> Result:
    """`arrays` are the arguments' memory, by name. Those that the kernel writes are its outputs."""
    trace, device, options = traced.trace, rules.device, rules.options
    assert trace is not None, "the rules refuse an op that has no meaning"
    programs = lower_blocks(trace, device, options)
    timing = time_trace(trace, programs, device, options)
    outputs = []
    if arrays is not None:
        written = trace.written_arguments()
        for storage, (name, array) in enumerate(arrays.items()):
            if storage in written and not array.flags.writeable:
                raise InputError(
                    f"the kernel writes {name}, but that array is read-only. Pass a copy."
                )
            outputs += [array] * (storage in written)
        memory = list(map(as_storage, arrays.values()))
        try:
            with shown(f"computing the values of {traced.name}") as progress:
                run_trace(trace, programs, timing, memory, options.exact, progress)
        except SimError as error:
            if line := failed_line(error, traced.lines):
                error.place = place_of(line)
            raise
    run = summarise_kernel(traced, rules.findings(traced), programs, timing, device, options)
    return Result(
        run, outputs, KernelExplainer(traced, device, options, None if options.exact else timing)
    )


def outcome(
    traced: Traced, device: Device, options: Options, arrays: Mapping[str, Array] | None = None
) -> Result | Verdict:
    rules = KernelRules(device, options)
    check = rules.check(traced)
    return launch(traced, rules, arrays) if check.ok else Verdict(check)
