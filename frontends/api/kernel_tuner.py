"""Tunes the launches of one kernel, or of a script, for the sum of their times on the cores."""

from __future__ import annotations

import linecache
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from ascendsim.api.path import outcome
from ascendsim.api.progress import shown
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.trace import (
    CUBE_TILE,
    MERGES,
    UNCACHED,
    UNROLL,
    VEC_TILE,
    Choices,
    Retrace,
    Site,
    Traced,
)
from ascendsim.ops.rules.rule import has_error
from ascendsim.pypto import patches
from ascendsim.reports.results.kernel_tuning import Change, KernelTuning
from ascendsim.reports.results.result import Result, RuleError, Verdict
from ascendsim.simulator.schedule.batches import lower_blocks, time_trace
from ascendsim.simulator.search.descent import Descent
from ascendsim.simulator.search.sites import Move, TileJudge, option_moves, tile_sites

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

DEFAULT_BUDGET_S = 30.0
_WORTH_BYPASSING_BYTES = 256 << 10
_AHEAD = 16  # So many trials are handed to an executor before the first is waited for.
_SAMPLES: dict[str, Any] = {UNROLL: (2, 1), UNCACHED: True} | dict.fromkeys(MERGES, 2)


class Launch(NamedTuple):
    own: Traced
    retrace: Retrace
    times: int = 1  # How often it is launched.


def distinct_launches(found: Iterable[tuple[Traced, Retrace]]) -> list[Launch]:
    launches: dict[Hashable, Launch] = {}
    for traced, retrace in found:
        if (key := _likeness(traced)) not in launches:
            if _likeness(retrace(None, True)) != key:
                raise InputError(
                    f"{traced.name} reads something that the script changes after its launch, so "
                    "it cannot be traced again. Pass that as an argument."
                )
            launches[key] = Launch(traced, retrace, 0)
        launches[key] = launches[key]._replace(times=launches[key].times + 1)
    return list(launches.values())


def _likeness(traced: Traced) -> Hashable:
    blocks = traced.trace.blocks if traced.trace else ()
    uses = frozenset((str(use.call), use.tile, use.line) for use in traced.uses)
    return traced.call, uses, tuple((len(x.order), x.graph.directives) for x in blocks)


def _aicore_us(traces: Sequence[tuple[Dataflow, int]], device: Device, options: Options) -> float:
    try:
        timings = (
            (time_trace(x, lower_blocks(x, device, options), device, options), n) for x, n in traces
        )
        return sum(timing.aicore_cycles * times for timing, times in timings) / device.clock_mhz
    except InputError:
        return inf


def _may_change(site: Site, values: set[Any], launches: Sequence[Launch]) -> bool:
    """Its source must have a form that a patch can rewrite, if it has a source at all."""
    if site.kind == UNCACHED and not all(
        _only_reads(x.own, site) for x in launches if site in x.own.sites
    ):
        return False
    if not linecache.getlines(site.line.file):
        return True
    if site.kind == UNROLL and not patches.is_innermost_loop(site):
        return False
    return patches.can_rewrite(site, _SAMPLES.get(site.kind, next(iter(values))), values)


def _only_reads(traced: Traced, site: Site) -> bool:
    """And whether the argument is large enough to matter."""
    names, trace = [x.argument for x in traced.sites if x.kind == UNCACHED], traced.trace
    if trace is None or len(names) != trace.arguments:  # One array may be passed twice.
        return False
    storage = names.index(site.argument)
    large = trace.storage_bytes[storage] >= _WORTH_BYPASSING_BYTES
    return bool(large) and storage not in trace.written_arguments()


class KernelTuner:
    def __init__(
        self,
        launches: Sequence[Launch],
        device: Device,
        options: Options,
        executor: Executor | None,
    ) -> None:
        self._launches, self._device, self._executor = launches, device, executor
        self._options, self._quick = options, replace(options, exact=False)
        self._uses = [use for launch in launches for use in launch.own.uses]
        self._judge = TileJudge(self._uses, device, options)
        every: dict[Site, set[Any]] = {}
        for site, values in (item for launch in launches for item in launch.own.sites.items()):
            every.setdefault(site, set()).update(values)
        keys = Counter(site.key for site in every)
        self._sites = {
            x: values
            for x, values in every.items()
            if keys[x.key] == 1 and _may_change(x, values, launches)
        }
        self._own = {
            x.key: next(iter(values)) for x, values in self._sites.items() if len(values) == 1
        }
        self._fixed = [
            x.line.where
            for x in every.keys() - self._sites.keys()
            if x.kind in (VEC_TILE, CUBE_TILE)
        ]

    def _traces(self, choices: Choices) -> list[tuple[Dataflow, int]] | None:
        """None if the rules would not take them."""
        traces = []
        for own, retrace, times in self._launches:
            try:
                traced = retrace(choices, False) if choices else own
            except SimError:
                return None
            accepted = all(self._judge.accepts(self._judge.problem(x), x.tile) for x in traced.uses)
            if traced.trace is None or not accepted or has_error(traced.findings):
                return None
            traces.append((traced.trace, times))
        return traces

    def _times(self, trials: Sequence[Choices]) -> Iterator[float]:
        pending: deque[Future[float] | float] = deque()
        try:
            for number, choices in enumerate(trials, 1):
                job = self._traces(choices), self._device, self._quick
                if job[0] is None:
                    pending.append(inf)
                elif self._executor is None:
                    pending.append(_aicore_us(job[0], *job[1:]))
                else:
                    pending.append(self._executor.submit(_aicore_us, job[0], *job[1:]))
                ahead = _AHEAD if self._executor and number < len(trials) else 0
                while len(pending) > ahead:
                    first = pending.popleft()
                    yield first if isinstance(first, float) else first.result()
        finally:
            for future in pending:
                if not isinstance(future, float):
                    future.cancel()

    def _outcomes(self, choices: Choices | None) -> list[Result | Verdict]:
        traces = (x.own if choices is None else x.retrace(choices, True) for x in self._launches)
        return [outcome(traced, self._device, self._options) for traced in traces]

    def _results(self, choices: Choices) -> list[Result]:
        found = self._outcomes(choices)
        for refusal in (x for x in found if isinstance(x, Verdict)):
            raise RuleError(refusal)
        return [x for x in found if isinstance(x, Result)]

    def tune(self, budget_s: float) -> KernelTuning:
        began, own = monotonic(), self._outcomes(None)
        start: Move = {}
        if any(isinstance(x, Verdict) for x in own):
            for sites in tile_sites(self._sites, self._uses, {}, self._judge):
                start |= sites.mend() if len(sites.keys) == 1 else {}
        plain = self._results(Choices(start)) if start else own
        shares, units = Counter[str](), set[str]()
        for result, launch in zip(plain, self._launches, strict=True):
            if isinstance(result, Verdict):
                raise RuleError(result)
            shares.update({x.source: x.elapsed_us * launch.times for x in result._run.sources})
            units |= {unit for unit, count in (result._run.cores.tasks or {}).items() if count}
        total = sum(shares.values()) or 1
        tiles = tile_sites(
            self._sites, self._uses, {x: us / total for x, us in shares.items()}, self._judge
        )
        with shown("tuning") as progress:
            search = Descent(
                self._times, self._own, tiles, option_moves(self._sites, units), progress
            )
            search.run(start, budget_s - (monotonic() - began))
        return self._report(search, own)

    def _report(self, search: Descent, own: Sequence[Result | Verdict]) -> KernelTuning:
        changed = {site: search.best[site.key] for site in self._sites if site.key in search.best}
        best, changes = self._results(self._with_tiles(search.best)), []
        for site, value in changed.items():
            without = search.times.get(frozenset(search.without(site.key).items()))
            before = self._own.get(site.key)
            changes.append(Change(
                site.line.where, f"{site.kind} {site.argument}".rstrip(),
                "" if before is None else patches.value_text(site, before),
                patches.value_text(site, value), None if without == inf else without,
            ))  # fmt: skip
        notes = {
            "out of time": "The budget ended the search. A longer one may find more.",
            "interrupted": "It was interrupted. This is the best so far, and a change may be idle.",
        }
        fixed = (
            f"A patch cannot rewrite the tiles at {', '.join(sorted(self._fixed))}, so they stay."
        )
        diffs = patches.patch_of(changed, self._sites)
        return KernelTuning(
            list(own), best, [launch.times for launch in self._launches], changes,
            "".join(diffs.values()), len(search.times),
            [*filter(None, [notes.get(search.ending)]), *[fixed] * bool(self._fixed)], tuple(diffs),
        )  # fmt: skip

    def _with_tiles(self, choices: Choices) -> Choices:
        """Also the tiles that stay, which may follow from those that change."""
        tiles: dict[str, set[Any]] = {}
        for launch in self._launches:
            for site, values in launch.retrace(choices, False).sites.items():
                if site in self._sites and site.kind in (VEC_TILE, CUBE_TILE):
                    tiles.setdefault(site.key, set()).update(values)
        kept = {key: x for key, (x, *more) in tiles.items() if not more and key in self._own}
        return Choices(kept | choices)
