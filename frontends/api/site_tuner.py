"""Tunes the sites of a subject's kernels, for the sum of their times on the cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from ascendsim.api.path import outcome
from ascendsim.api.progress import shown
from ascendsim.api.trying import Bench, single_values, sites_of
from ascendsim.configs.errors import InputError, need
from ascendsim.configs.model import Device
from ascendsim.ops.ir.sites import CONSTANT, CUBE_TILE, VEC_TILE, Choices, Move, Site
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.compiling import compile_cost_of
from ascendsim.reports.results.kernel_tuning import MODEL_ERROR, Change, KernelTuning
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.progress import unwatched
from ascendsim.simulator.search.descent import (
    Descent,
    scan,
    with_least_change,
    without_idle_changes,
)

if TYPE_CHECKING:
    from concurrent.futures import Executor

# A search's work: at least, for each tile beyond three, for each constant, and at most.
_LEAST_WORK, _TILE_WORK, _CONSTANT_WORK, _MOST_WORK = 5, 2, 10, 40
_RIVALS = 3
_TILES = VEC_TILE, CUBE_TILE
_ENDINGS = {
    "out of time": "The budget cut the search short, so another run may differ. Give a longer one.",
    "interrupted": "It was interrupted. This is the best so far, and a change may be idle.",
}


class SiteTuner:
    def __init__(
        self, subject: Subject, own: Trace, device: Device, executor: Executor | None
    ) -> None:
        if any(kernel.choices is not None for kernel in own.kernels):
            raise InputError("tune starts from the kernel's own tiles. Leave tile out.")
        self._subject, self._trace, self._device = subject, own, device
        self._bench = Bench(subject, own, device, executor)
        self._own = single_values(self._bench.sites)
        for site in sites_of(own):
            need(not (why := subject.editor.hindrance(site, own.kernels)), why)

    def _outcomes(self, trace: Trace) -> list[Result | Verdict]:
        """One for each different kernel."""
        return [outcome(Trace.of(kernel), self._device) for kernel in trace.kernels]

    def _results(self, choices: Choices) -> tuple[Trace, list[Result]]:
        found = self._outcomes(trace := self._subject.trace(self._device, choices, Need.VERDICT))
        for refusal in (x for x in found if isinstance(x, Verdict)):
            raise RuleError(refusal)
        return trace, [x for x in found if isinstance(x, Result)]

    def _most_work(self) -> float:
        tiles = sum(x.kind in _TILES and not x.is_new for x in self._bench.sites)
        work = _LEAST_WORK + _TILE_WORK * max(0, tiles - 3)
        return min(_MOST_WORK, work + _CONSTANT_WORK * len(self._bench.constants))

    def tune(self, budget_s: float) -> KernelTuning:
        began, bench, own = monotonic(), self._bench, self._outcomes(self._trace)
        start = {key: x for kernel in self._trace.kernels for key, x in kernel.first_move.items()}
        if any(isinstance(x, Verdict) for x in own):
            start |= bench.mends(self._trace)
        plain = self._results(Choices(start))[1] if start else own
        for refusal in (x for x in plain if isinstance(x, Verdict)):
            raise RuleError(refusal)
        results = (x._run for x in plain if isinstance(x, Result))
        runs = list(zip(results, self._trace.kernels.values(), strict=True))
        with shown("tuning") as progress:
            trials = bench.begin(runs, self._most_work(), budget_s - monotonic() + began, progress)
            base = bench.descent({}, start)
            assert base is not None
            trials.run([base.start])
            try:
                self._search(base)
                best = bench.best()
                for site in bench.constants:
                    best = with_least_change(trials, best, site, self._own[site.key])
                best = without_idle_changes(trials, best)
                best = best if bench.keeps_result(best) else bench.best()
            except KeyboardInterrupt:
                trials.ending, best = "interrupted", bench.best()
            hints = [] if trials.ending else list(self._hints(runs))
        return self._report(best, own, hints)

    def _search(self, base: Descent) -> None:
        bench, trials, descents = self._bench, self._bench.trials, [base]
        sites = bench.constants * (1 + (len(bench.constants) > 1))  # One may move another's best.
        for number, site in enumerate(sites):
            with trials.within(0.4 / (len(sites) - number)):
                now = self._ranked(descents, 1)[0]
                now.glance(now.start)
                scan(site, {**self._own, **now.fixed}[site.key], now, bench.descent, descents)
        rivals = self._ranked(descents, _RIVALS)
        with trials.within(0.6):
            for descent in rivals * (len(rivals) > 1):  # Options may change their order.
                descent.survey(descent.best())
        for descent in self._ranked(rivals, _RIVALS):
            with trials.within(1):
                descent.search(descent.best())

    def _ranked(self, descents: Sequence[Descent], most: int) -> list[Descent]:
        """The best of those whose constants keep the result."""
        known = self._bench.trials.outcomes

        def score(descent: Descent) -> float:
            found = known.get(frozenset(descent.best().items()))
            return found.score if found else inf

        sound = (
            x
            for x in sorted(descents, key=score)
            if not x.fixed or (score(x) < inf and self._bench.keeps_result(x.best()))
        )
        return [x for _, x in zip(range(most), sound, strict=False)]

    def _hints(self, runs: Sequence[tuple[Run, int]]) -> Iterator[str]:
        """Constants that were not asked for, and gain at a first try."""
        subject, asked = self._subject.exploring(), {x.key for x in self._bench.constants}
        trace = subject.trace(self._device, Choices(), Need.TRIAL)
        others = [x for x in sites_of(trace) if x.kind == CONSTANT and x.key not in asked]
        if not others:
            return
        bench = Bench(subject, trace, self._device, None)
        trials = bench.begin(runs, 1, inf, unwatched)
        own = self._bench.trials.outcomes.get(frozenset())
        with trials.within(1):
            for site in others if own else ():
                larger = bench.descent({site.key: 2 * single_values(bench.sites)[site.key]})
                if (
                    larger
                    and own
                    and trials.score(larger.start) < own.score * (1 - MODEL_ERROR / 2)
                ):
                    yield (
                        f"Twice the {site.argument} of {site.line.where} is faster too. To search "
                        f"it with the tiles, add --param {site.argument}."
                    )

    def _dropped(self) -> Iterator[str]:
        """The values that the user asked for, and that nothing made sound."""
        for site in (x for x in self._bench.sites if x.is_asked):
            by_reason: dict[str, list[str]] = {}
            for value in sorted(site.trials) if site.is_open else site.trials:
                if reason := self._bench.refusals.get((site.key, value)):
                    by_reason.setdefault(reason, []).append(str(value))
            for reason, values in by_reason.items():
                yield f"{site.argument} cannot be {' or '.join(values)}: {reason}"

    def _change(self, site: Site, best: Choices, best_us: float) -> Change:
        editor, known = self._subject.editor, self._bench.trials.outcomes
        without = known.get(frozenset(x for x in best.items() if x[0] != site.key))
        # Trials are sampled more coarsely, so only their ratio counts.
        ratio = without.time_us / known[frozenset(best.items())].time_us if without else inf
        before = None if site.is_new else self._own.get(site.key)
        return Change(
            site.line.where, site.name, "" if before is None else editor.text(site, before),
            editor.text(site, best[site.key]), best_us * ratio if ratio < inf else None,
        )  # fmt: skip

    def _entailed(self, best: Choices) -> Iterator[Change]:
        text = self._subject.editor.text
        for site, value in self._bench.entailed(best).items():
            before = text(site, self._own[site.key])
            yield Change(site.line.where, site.name, before, text(site, value), None)

    def _report(
        self, best: Choices, own: Sequence[Result | Verdict], hints: list[str]
    ) -> KernelTuning:
        bench, editor, counts = (
            self._bench,
            self._subject.editor,
            list(self._trace.kernels.values()),
        )
        constants: Move = {x.key: best[x.key] for x in bench.constants if x.key in best}
        sites = (
            bench.changeable(bench.traced(constants) or self._trace) if constants else bench.sites
        )
        changed = {site: best[site.key] for site in sites if site.key in best}
        trace, results = self._results(self._with_tiles(best))
        best_us = sum(x.aicore_us * n for x, n in zip(results, counts, strict=True))
        fixed = [
            x.line.where
            for x in sites_of(self._trace).keys() - bench.sites.keys()
            if x.kind in _TILES and not x.is_new
        ]
        stay = f"A patch cannot rewrite the tiles at {', '.join(sorted(fixed))}, so they stay."
        diffs = editor.patch(changed, sites)
        said = [*hints, *self._dropped(), _ENDINGS.get(bench.trials.ending), stay * bool(fixed)]
        said.append(editor.caveat_on(changed) if changed else "")
        if changed and not diffs and editor.kinds:
            said.append("No line was found that a patch could safely change, so set these by hand.")
        changes = [*(self._change(site, best, best_us) for site in changed), *self._entailed(best)]
        return KernelTuning(
            list(own), results, counts, changes,
            "".join(diffs.values()), len(bench.trials.outcomes), list(filter(None, said)),
            [list(x.alternatives) for x in self._trace.kernels], tuple(diffs),
            [compile_cost_of(x.kernels, self._device) for x in (self._trace, trace)],
        )  # fmt: skip

    def _with_tiles(self, choices: Choices) -> Choices:
        """Also the tiles that stay, which may follow from those that change."""
        now = sites_of(self._subject.trace(self._device, choices, Need.TRIAL))
        stated = self._subject.editor.stated_kinds
        tiles = {
            x: now[x] for x in now if x in self._bench.sites and x.kind in stated and not x.is_new
        }
        return Choices(
            {key: x for key, x in single_values(tiles).items() if key in self._own} | choices
        )
