"""The next steps in a kernel's report: what to change, why, and what the simulator then gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from math import inf

from ascendsim.api.trying import Bench, single_values
from ascendsim.configs.errors import SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.sites import CONSTANT, Choices, Line, Site
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.summary.causes import cause_of
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.progress import unwatched
from ascendsim.simulator.schedule.launches import Timed
from ascendsim.simulator.search.descent import Descent, scan, with_least_change
from ascendsim.simulator.search.next_step import NextStep
from ascendsim.simulator.search.what_if import losses

Rerun = Callable[[Trace, Device], Result | Verdict]

_WORK = 2.5
_MOST_STEPS = 4
_DOUBT = 1.02  # What a constant that is further from the kernel's own must gain.
_LEAST_GAIN = 0.05  # Of the whole time.
_LEAST_ROOM = 0.2  # Nothing is tried for a kernel that is nearer than this share to its roofline.
_MANY_ITERATIONS = 8
_SMALL_STEP = "this loop's step is too small, and so are its tasks for their dispatch"
_LARGER_STEP = "take a larger step, or give it a name for `tune --param` to search"


def next_steps(own: Timed, run: Run, rerun: Rerun) -> list[NextStep]:
    """The best first."""
    flow, memory_us = own.trace.launches[0].kernel.dataflow, run.roofline.memory_us
    if flow is not None and run.traffic.hbm_bytes:  # What crosses HBM twice is room to gain.
        memory_us *= min(1, flow.storage_bytes[: flow.arguments].sum() / run.traffic.hbm_bytes)
    roofline_us = max(run.roofline.compute_us, memory_us)
    if run.aicore_us - roofline_us < _LEAST_ROOM * run.time_us:
        return []
    most_us, steps = run.time_us * (1 - _LEAST_GAIN), list[NextStep]()
    if subject := own.trace.again:
        with suppress(SimError):  # The kernel may need something of its script that is gone.
            steps += _Adviser(subject.exploring(), own, run).steps(rerun, most_us)
    told = {step.kind for step in steps}
    loop = None if any(x.constant for x in steps) else _loop_with_a_small_step(own, run)
    for step in losses(own, told - {"dispatch"} if loop else told):
        if loop and step.kind == "dispatch":
            step = replace(step, source=loop.where, cause=_SMALL_STEP, advice=_LARGER_STEP)
        steps += [step] * ((step.time_us or inf) < most_us)
    return sorted(steps, key=lambda step: step.time_us or inf)[:_MOST_STEPS]


def _loop_with_a_small_step(own: Timed, run: Run) -> Line | None:
    """Round the costliest line, if no constant names its step and no iteration fills the cores."""
    kernel, tasks = own.trace.launches[0].kernel, sum((run.cores.tasks or {}).values())
    if not (own.trace.again and kernel.dataflow and run.sources):
        return None
    iterations = max(len(block.order) for block in kernel.dataflow.blocks)
    line = kernel.lines.get(max(run.sources, key=lambda x: x.elapsed_us).source)
    if line is None or iterations < _MANY_ITERATIONS or tasks >= iterations * run.cores.available:
        return None
    found: Line | None = own.trace.again.bare_loop_round(line)
    return found


class _Adviser:
    def __init__(self, subject: Subject, own: Timed, run: Run) -> None:
        self._subject, self._run, self._likeness = (
            subject,
            run,
            own.trace.launches[0].kernel.likeness,
        )
        self._device: Device = own.device

    def steps(self, rerun: Rerun, most_us: float) -> Iterator[NextStep]:
        trace = self._subject.trace(self._device, Choices(), Need.TRIAL)
        if trace.launches[0].kernel.likeness != self._likeness:  # What it reads has changed since.
            return
        bench = Bench(self._subject, trace, self._device, None)
        trials = bench.begin([(self._run, 1)], _WORK, inf, unwatched)
        if not (base := bench.descent({}, {})) or (own := trials.score(Choices())) == inf:
            return
        gaining = [
            (site, x)
            for site, x in self._candidates(bench, base)
            if trials.score(x) < own * (1 - _LEAST_GAIN)
        ]
        for site, choices in sorted(gaining, key=lambda pair: trials.score(pair[1]))[
            : _MOST_STEPS - 1
        ]:
            if not bench.keeps_result(choices):
                continue
            trace = self._subject.trace(self._device, choices, Need.VERDICT).folded()
            choices = Choices(choices | {x.key: y for x, y in bench.entailed(choices).items()})
            if isinstance(other := rerun(trace, self._device), Result) and other.time_us < most_us:
                kind, cause = cause_of(self._run, other._run)
                advice = self._advice(bench, site, choices)
                yield NextStep(
                    advice,
                    other.time_us,
                    site.line.where,
                    cause,
                    kind,
                    site.argument * (site.kind == CONSTANT),
                    dict(choices),
                )

    def _candidates(self, bench: Bench, base: Descent) -> list[tuple[Site, Choices]]:
        """For each site, the best with no other change than the tiles that a constant needs."""
        trials, own, found = bench.trials, single_values(bench.sites), list[tuple[Site, Choices]]()
        for number, site in enumerate(bench.constants):
            descents = list[Descent]()
            with trials.within(0.7 / min(2, len(bench.constants) - number)):
                scan(site, own[site.key], base, bench.descent, descents, is_brief=True)
            tried = [x.best() for x in descents if frozenset(x.best().items()) in trials.outcomes]
            sound = filter(
                bench.keeps_result,
                sorted(tried, key=lambda x: trials.score(x) * _DOUBT ** tried.index(x))[:2],
            )
            found += (
                [(site, with_least_change(trials, best, site, own[site.key], _DOUBT))]
                if tried
                and min(map(trials.score, tried)) < trials.score(Choices())
                and (best := next(sound, None))
                else []
            )
        with trials.within(1):
            alone = [x for x in base.tiles if len(x.keys) == 1]
            for sites in [x for x in alone if not x.is_new][:2]:
                base.step(Choices(), sites.far(2))
            for moves in base.options:
                base.climb(Choices(), moves)
            for sites in alone:
                base.step(Choices(), sites.far(6))
        for site in (x for x in bench.sites if x.kind != CONSTANT):
            best = trials.best(lambda x, key=site.key: x.keys() == {key})  # type: ignore[misc]
            found += [(site, best)] * bool(best)
        return found

    def _advice(self, bench: Bench, site: Site, choices: Choices) -> str:
        text = self._subject.editor.text
        others = (x for x in bench.sites if x.key in choices and x != site)
        beside = " and ".join(
            f"{x.name} {text(x, choices[x.key])} at {x.line.where}" for x in others
        )
        value = text(site, choices[site.key])
        change = f"add {site.name} {value}" if site.is_new else f"set {site.name} to {value}"
        return change + f", with {beside}" * bool(beside)
