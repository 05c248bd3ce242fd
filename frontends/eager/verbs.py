"""The verbs, for a recording."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ascendsim.configs.model import Device
from ascendsim.eager.launching import Launch, Launcher, trace_of
from ascendsim.eager.recording import Recording
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.tensors import Spec
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.reports.comparison import Comparison, twin_notes
from ascendsim.reports.model_summary import Launched, ModelExplainer, ModelTuning, summarise_model
from ascendsim.reports.records import Check, Request
from ascendsim.reports.result import Result, RuleError, Verdict
from ascendsim.reports.summary import changed_options
from ascendsim.reports.text import size
from ascendsim.reports.trust import order_notes
from ascendsim.simulator.schedule.code import code_ages_bytes
from ascendsim.simulator.schedule.launches import in_sequence, time_launches

_RULE = "model"
IN_MODEL = Options(cache="in-model", force=True)


def _name(launch: Launch) -> str:
    names = list(dict.fromkeys(call.name for call in launch.calls))
    return "+".join(names[:3]) + "+..." * (len(names) > 3)


@dataclass(frozen=True)
class EagerRun:
    recording: Recording
    options: Options
    fused: bool = False

    def _request(self, device: Device) -> Request:
        options = changed_options(self.options) | ({"fused": True} if self.fused else {})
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

    def _judged(self, device: Device) -> tuple[Verdict, Launcher | None]:
        recording, findings = self.recording, self._lacking_dtypes(device)
        launcher = None if findings else Launcher(recording, device, self.options)
        missing = {_name(x): x.missing for x in (launcher.eager if launcher else ()) if x.missing}
        warnings = [
            ("missing", f"{name} is timed as a copy of its bytes: {reason.rstrip('.')}.")
            for name, reason in missing.items()
        ]
        held_bytes = sum(recording.storage_bytes[n] for n in recording.weights | recording.inputs)
        if held_bytes > (room_bytes := device.memory.hbm_bytes):
            held = f"Its weights and operands take {size(held_bytes)}"
            warnings.append(("size", f"{held}, and one die has {size(room_bytes)}."))
        findings += (Finding(code, "warning", "advice", text, _RULE) for code, text in warnings)
        ok = not (has_error(findings) or (self.options.strict and findings))
        check = Check(
            **vars(self._request(device)), ok=ok, compiles=ok, findings=tuple(findings),
            suggestion=None, of_kernel=True,
        )  # fmt: skip
        return Verdict(check), launcher if ok else None

    def check(self, device: Device) -> Verdict:
        return self._judged(device)[0]

    def simulate(self, device: Device, tuning_s: float = 0) -> Result:
        verdict, launcher = self._judged(device)
        if launcher is None:
            raise RuleError(verdict)
        if tuning_s:
            launcher.tune(tuning_s)
        launches = list(launcher.fused()) if self.fused else launcher.eager
        trace, programs = trace_of(self.recording, launches)
        ages = list(code_ages_bytes((x.code.key, x.code.moved_bytes) for x in launches))
        timings = time_launches(trace, programs, ages, device, self.options)
        launched = [
            Launched(
                _name(x),
                x.calls[0].layer,
                bool(x.missing),
                x.code.problem.call,
                x.code.tile,
                timing,
            )
            for x, timing in zip(launches, timings, strict=True)
        ]
        whole = in_sequence(timings)
        run = summarise_model(self._request(device), launched, whole, device, self.options)
        run = replace(run, findings=verdict.findings, notes=tuple(self.recording.notes))
        return Result(run, None, ModelExplainer(whole, device))

    def tune(self, device: Device, budget_s: float) -> ModelTuning:
        own, best = self.simulate(device), self.simulate(device, budget_s)
        return ModelTuning(own, min(own, best, key=lambda result: result.time_us))

    def compare(self, devices: Mapping[str, Device], tuning_s: float = 0) -> Comparison:
        results, refused = {}, {}
        for name, device in devices.items():
            try:
                results[name] = self.simulate(device, tuning_s)
            except RuleError as error:
                refused[name] = error.verdict
        runs = [result._run for result in results.values()]
        findings = dict.fromkeys(finding.message for run in runs for finding in run.findings)
        notes = [*self.recording.notes, *findings, *twin_notes(dict(devices)), *order_notes(runs)]
        return Comparison(self.recording.call, results, refused, notes)
