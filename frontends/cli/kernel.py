"""The command that runs a user's PyPTO or Triton script."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ascendsim.api.explaining import Explainer
from ascendsim.api.path import outcome
from ascendsim.api.profiles import Gate, profile
from ascendsim.cli.calls import DeviceNames, split_devices
from ascendsim.cli.output import Json, Output, ReportFile, TraceFile
from ascendsim.configs.errors import InputError
from ascendsim.configs.loader import DEFAULT_DEVICE, named_devices
from ascendsim.configs.model import Device
from ascendsim.host.scripts import refuse_if_tests, run_script
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.reports.results.result import Result
from ascendsim.reports.results.script import ScriptRun
from ascendsim.reports.summary.records import Run
from ascendsim.reports.views.terminal import finding_lines
from ascendsim.reports.views.text import remark


def _retimed(results: list[Result], device: Device) -> list[Result] | None:
    """The same launches on another device. None if the script must run there to tell."""
    found = []
    for result in results:
        explainer = result._explainer
        if not isinstance(explainer, Explainer) or not any(
            x.lines for x in explainer.trace.kernels
        ):
            return None
        again = outcome(replace(explainer.trace, again=None), device)  # Advice is for the first.
        if not isinstance(again, Result):
            return None
        found.append(again)
    return found


def kernel(
    script: Annotated[
        Path, Argument(help="A PyPTO or Triton script. What follows it is the script's.")
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ITS ARGUMENTS]", show_default=False)
    ] = None,
    device: DeviceNames = None,
    runtime: Annotated[
        str, Option(help="For PyPTO kernels: pypto, or static for no casts and no dispatch.")
    ] = "pypto",
    cache: Annotated[
        str | None, Option(help="cold (the default), warm, in-model or in-loop.")
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Run every instruction on every core.")] = False,
    force: Annotated[bool, Option("--force", help="Set the compiler's rules aside.")] = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on any error or warning.")] = False,
    no_values: Annotated[
        bool, Option("--no-values", help="Compute an npu tensor only if the script reads it.")
    ] = False,
    as_json: Json = False,
    report: ReportFile = None,
    trace: TraceFile = None,
) -> None:
    """Run a PyPTO or Triton script unmodified: right values, every launch checked and timed."""
    names, output = split_devices(device) or [DEFAULT_DEVICE], Output(as_json, report, trace)
    output.check([script, *names, *(arguments or ())])
    options: dict[str, Any] = {"runtime": runtime, "cache": cache, "exact": exact, "force": force}
    launches, status, portable = dict[str, list[Result]](), 0, None
    refusals, unchecked = list[Judgement](), list[Exception]()
    for name, chosen in named_devices(names).items():
        if portable and (again := _retimed(portable, chosen)):
            launches[name] = again
            continue
        with (
            profile(chosen, values=not no_values, **options) as opened,
            redirect_stdout(sys.stderr) if as_json else nullcontext(),
        ):
            opened.gate = Gate()
            failed = run_script(script, arguments or [])
            refusals += opened.gate.judgements
            unchecked += opened.gate.unchecked
        launches[name], status = opened.results, failed or status
        portable = None if failed or opened.consulted else opened.results
    if not (status or any(launches.values())):
        refuse_if_tests(script)
    if any(launches.values()) or as_json or not status:
        output.send(ScriptRun(script.name, launches))
    runs: Iterable[Run | Judgement] = (
        result._run for results in launches.values() for result in results
    )
    if strict and (
        findings := dict.fromkeys(x for run in chain(runs, refusals) for x in run.findings)
    ):
        remark(f"--strict fails on {len(findings)} finding{'s' * (len(findings) > 1)}:")
        print(*finding_lines(findings), sep="\n", file=sys.stderr)
        status = status or 1
    elif strict and unchecked and not status:
        raise InputError(f"{script} went on past a launch that failed: {unchecked[0]}")
    elif strict and not (status or any(launches.values())):
        raise InputError(f"{script} launched no kernel, so nothing was checked.")
    raise Exit(status)
