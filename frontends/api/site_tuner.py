"""Tunes the sites of a subject's kernels, for the sum of their times on the cores."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from ascendsim.api.path import outcome
from ascendsim.api.progress import shown
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import has_error
from ascendsim.ops.ir.sites import CUBE_TILE, VEC_TILE, Choices, Site, all_sites
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.reports.results.kernel_tuning import Change, KernelTuning
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.simulator.schedule.launches import timed
from ascendsim.simulator.search.descent import Descent
from ascendsim.simulator.search.search import with_tile
from ascendsim.simulator.search.sites import TileJudge, tile_sites

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

_AHEAD = 16  # So many trials are handed to an executor before the first is waited for.


def _aicore_us(trace: Trace, device: Device) -> float:
    try:
        return sum(x.aicore_cycles for x in timed(trace, device).timings) / device.clock_mhz
    except InputError:
        return inf


class SiteTuner:
    def __init__(
        self, subject: Subject, own: Trace, device: Device, executor: Executor | None
    ) -> None:
        if any(kernel.choices is not None for kernel in own.kernels):
            raise InputError("tune starts from the kernel's own tiles. Leave tile out.")
        self._subject, self._trace, self._device, self._executor = subject, own, device, executor
        self._uses = [use for kernel in own.kernels for use in kernel.uses]
        self._judge = TileJudge(self._uses, device, own.options)
        every = _sites_of(own)
        keys = Counter(site.key for site in every)
        self._sites = {
            x: values
            for x, values in every.items()
            if keys[x.key] == 1 and subject.editor.may_change(x, values, own.kernels)
        }
        self._own = {
            x.key: next(iter(values)) for x, values in self._sites.items() if len(values) == 1
        }
        self._fixed = [
            x.line.where
            for x in every.keys() - self._sites.keys()
            if x.kind in (VEC_TILE, CUBE_TILE)
        ]

    def _trial(self, choices: Choices) -> Trace | None:
        """None if the rules would not take it."""
        try:
            trace = (
                self._subject.trace(self._device, choices, Need.TRIAL) if choices else self._trace
            )
        except SimError:
            return None
        judge = self._judge
        for kernel in trace.kernels:
            accepted = all(judge.accepts(judge.problem(x), x.tile) for x in kernel.uses)
            if kernel.dataflow is None or not accepted or has_error(kernel.findings):
                return None
            # The ops of a kernel with uses have just been judged, and more quickly.
            if not (kernel.uses or stack_of(kernel.options).judge(kernel, self._device).ok):
                return None
        return trace.folded().with_kernels(with_tile)

    def _times(self, trials: Sequence[Choices]) -> Iterator[float]:
        pending: deque[Future[float] | float] = deque()
        try:
            for number, choices in enumerate(trials, 1):
                if (trace := self._trial(choices)) is None:
                    pending.append(inf)
                elif self._executor is None:
                    pending.append(_aicore_us(trace, self._device))
                else:
                    pending.append(self._executor.submit(_aicore_us, trace, self._device))
                ahead = _AHEAD if self._executor and number < len(trials) else 0
                while len(pending) > ahead:
                    first = pending.popleft()
                    yield first if isinstance(first, float) else first.result()
        finally:
            for future in pending:
                if not isinstance(future, float):
                    future.cancel()

    def _outcomes(self, choices: Choices | None) -> list[Result | Verdict]:
        """One for each different kernel."""
        given = self._device, choices, Need.VERDICT
        trace = self._trace if choices is None else self._subject.trace(*given)
        return [outcome(Trace.of(kernel), self._device) for kernel in trace.kernels]

    def _results(self, choices: Choices) -> list[Result]:
        found = self._outcomes(choices)
        for refusal in (x for x in found if isinstance(x, Verdict)):
            raise RuleError(refusal)
        return [x for x in found if isinstance(x, Result)]

    def tune(self, budget_s: float) -> KernelTuning:
        began, own = monotonic(), self._outcomes(None)
        start = {key: x for kernel in self._trace.kernels for key, x in kernel.first_move.items()}
        if any(isinstance(x, Verdict) for x in own):
            for sites in tile_sites(self._sites, self._uses, {}, self._judge):
                start |= sites.mend() if len(sites.keys) == 1 else {}
        plain = self._results(Choices(start)) if start else own
        shares, units = Counter[str](), set[str]()
        for result, times in zip(plain, self._trace.kernels.values(), strict=True):
            if isinstance(result, Verdict):
                raise RuleError(result)
            shares.update({x.source: x.elapsed_us * times for x in result._run.sources})
            units |= {unit for unit, count in (result._run.cores.tasks or {}).items() if count}
        total = sum(shares.values()) or 1
        tiles = tile_sites(
            self._sites, self._uses, {x: us / total for x, us in shares.items()}, self._judge
        )
        with shown("tuning") as progress:
            search = Descent(
                self._times,
                self._own,
                tiles,
                self._subject.editor.moves(self._sites, units),
                progress,
            )
            search.run(start, budget_s - (monotonic() - began))
            while self._subject.editor.needs_proof and not self._is_proven(search.best):
                search.reject_best()
        return self._report(search, own)

    def _is_proven(self, choices: Choices) -> bool:
        try:
            return not choices or bool(self._subject.trace(self._device, choices, Need.VERDICT))
        except InputError:
            return False

    def _report(self, search: Descent, own: Sequence[Result | Verdict]) -> KernelTuning:
        editor = self._subject.editor
        changed = {site: search.best[site.key] for site in self._sites if site.key in search.best}
        best, changes = self._results(self._with_tiles(search.best)), []
        for site, value in changed.items():
            without = search.times.get(frozenset(search.without(site.key).items()))
            before = self._own.get(site.key)
            changes.append(Change(
                site.line.where, f"{site.kind} {site.argument}".rstrip(),
                "" if before is None else editor.text(site, before),
                editor.text(site, value), None if without == inf else without,
            ))  # fmt: skip
        notes = {
            "out of time": "The budget ended the search. A longer one may find more.",
            "interrupted": "It was interrupted. This is the best so far, and a change may be idle.",
        }
        fixed = (
            f"A patch cannot rewrite the tiles at {', '.join(sorted(self._fixed))}, so they stay."
        )
        diffs = editor.patch(changed, self._sites)
        said = [notes.get(search.ending), fixed * bool(self._fixed), editor.caveat * bool(changed)]
        if changed and not diffs and editor.kinds:
            said.append("No line was found that a patch could safely change, so set these by hand.")
        kernels = list(self._trace.kernels)
        return KernelTuning(
            list(own), best, list(self._trace.kernels.values()), changes,
            "".join(diffs.values()), len(search.times),
            list(filter(None, said)), [list(x.alternatives) for x in kernels], tuple(diffs),
        )  # fmt: skip

    def _with_tiles(self, choices: Choices) -> Choices:
        """Also the tiles that stay, which may follow from those that change."""
        now = _sites_of(self._subject.trace(self._device, choices, Need.TRIAL))
        stated = self._subject.editor.stated_kinds
        tiles = {x.key: now[x] for x in now if x in self._sites and x.kind in stated}
        kept = {key: x for key, (x, *more) in tiles.items() if not more and key in self._own}
        return Choices(kept | choices)


def _sites_of(trace: Trace) -> dict[Site, set[Any]]:
    return all_sites(kernel.sites for kernel in trace.kernels)
