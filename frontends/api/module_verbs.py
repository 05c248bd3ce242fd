"""The verbs, for a recording."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.reports.results.comparison import Comparison, twin_notes
from ascendsim.reports.results.model_tuning import (
    Launched,
    ModelExplainer,
    ModelTuning,
    summarise_model,
)
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.reports.summary.records import Check, Request
from ascendsim.reports.summary.run import changed_options
from ascendsim.reports.views.text import size
from ascendsim.simulator.measured.recording import Recording
from ascendsim.simulator.measured.trust import order_notes
from ascendsim.simulator.schedule.code import code_ages_bytes
from ascendsim.simulator.schedule.launches import in_sequence, time_launches
from ascendsim.simulator.search.fusion import Launch, Launcher, trace_of

_RULE = "model"
IN_MODEL = Options(cache="in-model", force=True)


def _name(launch: Launch) -> str:
    names = list(dict.fromkeys(call.name for call in launch.calls))
    return "+".join(names[:3]) + "+..." * (len(names) > 3)


def _roomy(device: Device) -> Device:
    """What does not fit gets a warning, and is timed as if it did."""
    memory = device.memory.model_copy(update={"hbm_bytes": sys.maxsize})
    return device.model_copy(update={"memory": memory})


def _missing(launches: Iterable[Launch]) -> Iterator[str]:
    by_name: dict[str, list[Launch]] = {}
    for launch in launches:
        if launch.missing:
            by_name.setdefault(_name(launch), []).append(launch)
    for name, own in by_name.items():
        moved = size(sum(launch.calls[0].moved_bytes for launch in own))
        yield f"{name} is timed as a copy of its {moved}: {own[0].missing.rstrip('.')}."


class _Outcome(NamedTuple):
    launched: list[Launched]
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class EagerRun:
    recording: Recording
    options: Options
    fused: bool = False

    def _request(self, device: Device) -> Request:
        given = replace(self.options, force=False)  # The library's tiles are always forced.
        options = changed_options(given) | ({"fused": True} if self.fused else {})
        return Request(
            op=self.recording.name, call=self.recording.call, device=device.name,
            product=device.product, options=options,
        )  # fmt: skip

    def _lacking_dtypes(self, device: Device) -> list[Finding]:
        workloads = (x.workload for x in self.recording.calls if not isinstance(x.workload, str))
        used = {x.dtype for w in workloads for x in w.operands if isinstance(x, Spec)}
        return [
            Finding(
                "dtype", "error", "docs", f"{device.product} has no {x}. Use int8 or bf16.", _RULE
            )
            for x in sorted(used)
            if x.is_low_precision and x.kind == "f" and x not in device.cube.macs_per_cycle
        ]

    def _too_large(self, device: Device) -> Iterator[tuple[str, str]]:
        recording, room_bytes = self.recording, device.memory.hbm_bytes
        room = f"and one die has {size(room_bytes)}."
        held_bytes = sum(recording.storage_bytes[n] for n in recording.weights | recording.inputs)
        if held_bytes > room_bytes:
            yield "size", f"Its weights and operands take {size(held_bytes)}, {room}"
        for call in nlargest(1, recording.calls, key=lambda call: call.moved_bytes):
            if call.moved_bytes > room_bytes:
                yield "op-size", f"One {call.name} moves {size(call.moved_bytes)}, {room}"

    def _judged(self, device: Device) -> tuple[Verdict, Launcher | None]:
        recording, findings = self.recording, self._lacking_dtypes(device)
        launcher = None if findings else Launcher(recording, _roomy(device), self.options)
        warnings = [("missing", text) for text in _missing(launcher.eager if launcher else ())]
        warnings += self._too_large(device)
        findings += (Finding(code, "warning", "advice", text, _RULE) for code, text in warnings)
        ok = not (has_error(findings) or (self.options.strict and findings))
        check = Check(
            **vars(self._request(device)), ok=ok, compiles=False, findings=tuple(findings),
            suggestion=None, of_kernel=True, beyond_compiler=True,
        )  # fmt: skip
        return Verdict(check), launcher if ok else None

    def check(self, device: Device) -> Verdict:
        return self._judged(device)[0]

    def _timed(self, launches: Sequence[Launch], device: Device) -> list[Launched]:
        trace, programs = trace_of(self.recording, launches)
        ages = list(code_ages_bytes((x.code.key, x.code.moved_bytes) for x in launches))
        timings = time_launches(trace, programs, ages, device, self.options)
        return [
            Launched(
                _name(x), x.calls[0].layer, bool(x.missing), x.code.problem.call, x.code.tile,
                timing,
            )
            for x, timing in zip(launches, timings, strict=True)
        ]  # fmt: skip

    def _outcome(self, device: Device, tuning_s: float) -> _Outcome:
        verdict, launcher = self._judged(device)
        if launcher is None:
            raise RuleError(verdict)
        if tuning_s:
            launcher.tune(tuning_s)
        # A fusion that is faster on its own may still lose, by what it leaves in L2.
        choices = [list(launcher.fused()), launcher.eager] if self.fused else [launcher.eager]
        timed = (self._timed(launches, device) for launches in choices)
        fastest = min(timed, key=lambda launched: sum(x.timing.cycles for x in launched))
        return _Outcome(fastest, verdict.findings)

    def _result(self, outcome: _Outcome, device: Device) -> Result:
        whole = in_sequence([x.timing for x in outcome.launched])
        run = summarise_model(self._request(device), outcome.launched, whole, device, self.options)
        run = replace(run, findings=outcome.findings, notes=tuple(self.recording.notes))
        return Result(run, None, ModelExplainer(whole, device))

    def simulate(self, device: Device, tuning_s: float = 0) -> Result:
        return self._result(self._outcome(device, tuning_s), device)

    def tune(self, device: Device, budget_s: float) -> ModelTuning:
        own, best = self.simulate(device), self.simulate(device, budget_s)
        return ModelTuning(own, min(own, best, key=lambda result: result.time_us))

    def compare(self, devices: Mapping[str, Device], tuning_s: float = 0) -> Comparison:
        results, refused = {}, {}
        outcomes: dict[str, _Outcome] = {}  # Products with one die, as A2 and A3, share theirs.
        for name, device in devices.items():
            die = repr(device.model_dump(exclude={"name", "product", "provenance", "accuracy"}))
            try:
                outcomes[die] = outcomes.get(die) or self._outcome(device, tuning_s)
                results[name] = self._result(outcomes[die], device)
            except RuleError as error:
                refused[name] = error.verdict
        runs = [result._run for result in results.values()]
        findings = dict.fromkeys(finding.message for run in runs for finding in run.findings)
        twins = twin_notes({name: devices[name] for name in results})
        notes = [*self.recording.notes, *findings, *twins, *order_notes(runs)]
        return Comparison(self.recording.call, results, refused, notes)
