"""Tries choices on a subject's kernels. The tuner and a report's next steps both do so."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil, inf, log2
from typing import TYPE_CHECKING, Any

from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import has_error
from ascendsim.ops.ir.sites import CONSTANT, Choices, Move, Site, SiteValues, all_sites, is_constant
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.stacks.compiling import compile_cost_of
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.reports.results.kernel_tuning import MODEL_ERROR
from ascendsim.reports.summary.records import Run
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.schedule.launches import Timed, timed
from ascendsim.simulator.schedule.timing import weighted
from ascendsim.simulator.search.descent import Descent
from ascendsim.simulator.search.search import with_tile
from ascendsim.simulator.search.sites import TileJudge, tile_sites
from ascendsim.simulator.search.trials import REFUSED, Outcome, Trials

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

_AHEAD = 16  # So many trials are handed to an executor before the first is waited for.
_FREE_COMPILE_FACTOR, _FREE_COMPILE_S = 1.5, 5  # A patch may always add the larger of these.
# The work of a trial, about in seconds: for each thing that it has to handle.
_WORK = {
    "block": 3e-3, "op": 7e-4, "op again": 2e-4, "iteration": 5e-6, "stage": 8e-4, "task": 2.5e-5,
}  # fmt: skip


def _tracing_work(trace: Trace) -> float:
    flows = [x.dataflow for x in trace.kernels if x.dataflow]
    ops = sum(len(block.graph.nodes) for flow in flows for block in flow.blocks)
    iterations = sum(flow.instances for flow in flows)
    blocks = max(1, sum(len(flow.blocks) for flow in flows))
    again = max(0, sum(x.traced_ops for x in trace.kernels) - ops)
    counts = {"block": blocks, "op": ops, "op again": again, "iteration": iterations}
    return sum(_WORK[name] * count for name, count in counts.items())


def _timing_work(found: Timed) -> float:
    timings = {id(x): x for x in found.timings}.values()
    tasks = sum(len(schedule.placements) for x in timings for schedule in weighted(x.batches))
    return _WORK["stage"] * sum(len(x.uses) for x in timings) + _WORK["task"] * tasks


def _outcome(trace: Trace, device: Device, free_s: float, surcharge_us: float) -> Outcome:
    """Each doubling of the compile time beyond what is free must gain more than our error."""
    try:
        found = timed(trace, device)
    except InputError:
        return REFUSED._replace(work=_tracing_work(trace))
    time_us, cost = (
        sum(x.aicore_cycles for x in found.timings) / device.clock_mhz,
        compile_cost_of(trace.kernels, device),
    )
    doublings = max(0, ceil(log2(cost.seconds / free_s))) if cost else 0
    work = _tracing_work(trace) + _timing_work(found)
    return Outcome((time_us + surcharge_us) / (1 - MODEL_ERROR) ** doublings, time_us, work)


def _in_one_line(error: SimError) -> str:
    where = os.path.basename(error.place.partition(": ")[0])
    return f"{where}: " * bool(where) + " ".join(str(error).removeprefix(error.place).split())


def sites_of(trace: Trace) -> dict[Site, set[Any]]:
    return all_sites(kernel.sites for kernel in trace.kernels)


def single_values(sites: SiteValues) -> dict[str, Any]:
    return {x.key: next(iter(values)) for x, values in sites.items() if len(values) == 1}


class Bench:
    def __init__(
        self, subject: Subject, own: Trace, device: Device, executor: Executor | None
    ) -> None:
        self.subject, self.own, self.device, self._executor = subject, own, device, executor
        self.judge = TileJudge(
            (x for kernel in own.kernels for x in kernel.uses), device, own.options
        )
        self.sites = self.changeable(own)
        self.constants = [site for site in self.sites if site.kind == CONSTANT]
        own_s = cost.seconds if (cost := compile_cost_of(own.kernels, device)) else inf
        self._free_s = max(_FREE_COMPILE_FACTOR * own_s, own_s + _FREE_COMPILE_S)
        self._refused_work = _tracing_work(own)
        self._proven: dict[frozenset[tuple[str, Any]], bool] = {}
        self.refusals: dict[tuple[str, Any], str] = {}  # Why, by site and value.
        self._shares, self._units = dict[str, float](), set[str]()

    def changeable(self, trace: Trace) -> dict[Site, set[Any]]:
        every, editor = sites_of(trace), self.subject.editor
        keys = Counter(site.key for site in every)
        return {
            x: values
            for x, values in every.items()
            if keys[x.key] == 1 and editor.may_change(x, values, trace.kernels)
        }

    def begin(
        self, runs: Sequence[tuple[Run, int]], most_work: float, budget_s: float, progress: Progress
    ) -> Trials:
        """`runs` show which lines and cores matter. Each comes with how often it is launched."""
        elapsed_us = Counter[str]()
        for run, times in runs:
            elapsed_us.update({x.source: x.elapsed_us * times for x in run.sources})
            self._units |= {unit for unit, count in (run.cores.tasks or {}).items() if count}
        self._shares = {line: us / (elapsed_us.total() or 1) for line, us in elapsed_us.items()}
        self.trials = Trials(self._outcomes, most_work, budget_s, progress)
        return self.trials

    def entailed(self, choices: Choices) -> dict[Site, Any]:
        """What is not among the choices, but has to change with them."""
        kinds, before = self.subject.editor.entailed_kinds, single_values(self.sites)
        others = [x for x in self.sites if x.kind in kinds and x.key in before.keys() - choices]
        after = single_values(sites_of(self.traced(choices) or self.own)) if others else {}
        return {x: after[x.key] for x in others if after.get(x.key, before[x.key]) != before[x.key]}

    def mends(self, trace: Trace) -> Move:
        """Of the tiles that are refused."""
        uses = [use for kernel in trace.kernels for use in kernel.uses]
        if all(self.judge.accepts(use, use.tile) for use in uses):
            return {}
        groups = tile_sites(self.changeable(trace), uses, {}, self.judge)
        return {
            k: x
            for own in groups
            if len(own.keys) == 1 and not own.is_new
            for k, x in own.mend().items()
        }

    def traced(self, choices: Mapping[str, Any]) -> Trace | None:
        try:
            return (
                self.subject.trace(self.device, Choices(choices), Need.TRIAL)
                if choices
                else self.own
            )
        except SimError as error:
            self._note(choices, error)
            return None

    def _note(self, choices: Mapping[str, Any], error: SimError) -> None:
        """Only a value that was in doubt alone is to blame."""
        if len(doubted := self._in_doubt(Choices(choices))) == 1:
            self.refusals.setdefault(next(iter(doubted)), _in_one_line(error))

    def descent(self, constants: Move, mends: Move | None = None) -> Descent | None:
        if (trace := self.traced(constants)) is None:
            self.trials.charge(self._refused_work)
            return None
        self.trials.charge(2 * _tracing_work(trace))
        sites, uses = self.changeable(trace), [x for kernel in trace.kernels for x in kernel.uses]
        settings = {x: values for x, values in sites.items() if not x.is_structural}
        return Descent(
            self.trials, single_values(settings), tile_sites(sites, uses, self._shares, self.judge),
            self.subject.editor.moves(settings, self._units), constants,
            self.mends(trace) if mends is None else mends,
        )  # fmt: skip

    def _legal(self, choices: Choices) -> Trace | None:
        """None if the rules would not take it."""
        if (trace := self.traced(choices)) is None:
            return None
        for kernel in trace.kernels:
            accepted = all(self.judge.accepts(x, x.tile) for x in kernel.uses)
            if kernel.dataflow is None or not accepted or has_error(kernel.findings):
                return None
            # The ops of a kernel with uses have just been judged, and more quickly.
            if not (kernel.uses or stack_of(kernel.options).judge(kernel, self.device).ok):
                return None
        # The sites stay here, with the user's functions that they name.
        return trace.folded().with_kernels(lambda x: replace(with_tile(x), is_trial=True, sites={}))

    def _started(self, trace: Trace) -> Future[Outcome] | Outcome:
        surcharge_us = sum(
            self.subject.editor.surcharge_us(x) * n for x, n in trace.kernels.items()
        )
        given = trace, self.device, self._free_s, surcharge_us
        return self._executor.submit(_outcome, *given) if self._executor else _outcome(*given)

    def _outcomes(self, trials: Sequence[Choices]) -> Iterator[Outcome]:
        pending: deque[Future[Outcome] | Outcome] = deque()
        try:
            for number, choices in enumerate(trials, 1):
                if (trace := self._legal(choices)) is None:
                    pending.append(REFUSED._replace(work=self._refused_work))
                else:
                    pending.append(self._started(trace))
                ahead = _AHEAD if self._executor and number < len(trials) else 0
                while len(pending) > ahead:
                    first = pending.popleft()
                    yield first if isinstance(first, Outcome) else first.result()
        finally:
            for future in pending:
                if not isinstance(future, Outcome):
                    future.cancel()

    def _in_doubt(self, choices: Choices) -> frozenset[tuple[str, Any]]:
        """Those that might change the result."""
        doubts_all = self.subject.editor.needs_proof
        return frozenset(x for x in choices.items() if doubts_all or is_constant(x[0]))

    def keeps_result(self, choices: Choices) -> bool:
        """A trial only samples that."""
        if (key := self._in_doubt(choices)) and key not in self._proven:
            try:
                self._proven[key] = bool(self.subject.trace(self.device, choices, Need.VERDICT))
            except InputError as error:
                self._proven[key] = False
                self._note(choices, error)
        return self._proven.get(key, True)

    def best(self) -> Choices:
        """Of those that keep the result."""
        while True:
            found = self.trials.best(lambda x: self._proven.get(self._in_doubt(x), True))
            if self.keeps_result(found):
                return found
