"""Tunes a subject: the sites of its source if it has any, and else the tile of each op."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, cast

from ascendsim.api.path import judged, outcome, result_or_raise, verdict_of
from ascendsim.api.progress import shown
from ascendsim.api.site_tuner import SiteTuner
from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Trace
from ascendsim.ops.rules.judgement import refuses
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel
from ascendsim.ops.stacks.library.ai_cpu import CpuKernel
from ascendsim.ops.stacks.problem import OpKernel, Problem
from ascendsim.reports.results.kernel_tuning import KernelTuning
from ascendsim.reports.results.model_tuning import ModelTuning
from ascendsim.reports.results.result import RuleError
from ascendsim.reports.results.tuning import Tuning, second_opinion_text
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.search.next_step import tile_map, under_pypto
from ascendsim.simulator.search.search import (
    THOROUGH,
    Search,
    kernel_of,
    with_best_tiles,
    with_tile,
)

if TYPE_CHECKING:
    from concurrent.futures import Executor

DEFAULT_BUDGET_S = 300.0  # Far more than any search's work takes.


def _is_of_ops(trace: Trace) -> bool:
    """The library's kernels on the links and on the AI CPU have no tile, and no source either."""
    return all(isinstance(x, OpKernel | CollectiveKernel | CpuKernel) for x in trace.kernels)


def tuned(
    subject: Subject, device: Device, top: int, budget_s: float, executor: Executor | None
) -> Tuning | ModelTuning | KernelTuning:
    trace = subject.trace(device, None, Need.VERDICT)
    if not _is_of_ops(trace):
        return SiteTuner(subject, trace, device, executor).tune(budget_s)
    if isinstance(trace.alone, OpKernel):
        return _ranked_tiles(trace.alone, top)
    own = result_or_raise(trace := trace.with_kernels(with_tile), device)
    best = result_or_raise(with_best_tiles(trace, device, budget_s), device)
    return ModelTuning(own, min(own, best, key=lambda result: result.time_us))


def best_choices(subject: Subject, device: Device, executor: Executor | None) -> Choices | None:
    """None if it has no sites, or is refused whatever is chosen."""
    if _is_of_ops(trace := subject.trace(device, None, Need.VERDICT)):
        return None
    try:
        return Choices(SiteTuner(subject, trace, device, executor).tune(DEFAULT_BUDGET_S).best.tile)
    except RuleError:
        return None


def with_tuned_ops(trace: Trace, device: Device) -> Trace:
    """A trace that is refused is left as it is, for its verdict."""
    if isinstance(kernel := trace.alone, OpKernel):
        search = _search(kernel, 1)
        best = (
            kernel_of(kernel.problem, *search.best()[0])
            if search
            else kernel.problem.kernel(None, is_free=True)
        )
        return trace.with_kernels(lambda _: best)
    trace = trace.with_kernels(with_tile)
    is_sound = _is_of_ops(trace) and judged(trace, device).ok
    return with_best_tiles(trace, device, DEFAULT_BUDGET_S) if is_sound else trace


def _search(kernel: OpKernel, top: int, progress: Progress | None = None) -> Search | None:
    problem = kernel.problem
    if refuses(problem.rules.call_findings, problem.options):
        return None
    search = Search(problem, THOROUGH, top, kernel.tile, progress)
    return search if search.timed else None


def _ranked_tiles(kernel: OpKernel, top: int) -> Tuning:
    problem, device = kernel.problem, kernel.problem.device
    with shown("tuning") as progress:
        search = _search(kernel, top, progress)
    if search is None:  # A kernel with no tile is refused with the reason.
        trace = Trace.of(problem.kernel(None, is_free=True))
        raise RuleError(verdict_of(trace, judged(trace, device), device))
    kernels = [kernel_of(problem, *found) for found in search.best()]
    results = [result_or_raise(Trace.of(x), device) for x in kernels]
    best = cast(Tile, min(zip(results, kernels, strict=True), key=lambda x: x[0].time_us)[1].tile)
    options = problem.stack.tiling(problem.call, device, problem.options).options
    own = outcome(Trace.of(with_tile(kernel)), device) if kernel.tile or options.form else None
    return Tuning(
        sorted(results, key=lambda x: x.time_us), own, len(search.legal), len(search.timed),
        partial(tile_map, problem, best), partial(_second_opinion, problem, best),
    )  # fmt: skip


def _second_opinion(problem: Problem, tile: Tile) -> str:
    return second_opinion_text(under_pypto(problem, tile), problem.call.op.name)
