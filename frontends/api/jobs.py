"""Simulating and tuning one problem, as functions that can be sent to another process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ascendsim.api.explaining import Explainer, Simulated
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Array
from ascendsim.ops.rules.advice import TILE_COUNT
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.rules.call import compiles, judge, lacking
from ascendsim.ops.stacks.spaces import suggestion
from ascendsim.reports.summary.records import Check, Run
from ascendsim.reports.summary.run import summarise
from ascendsim.simulator.progress import Progress
from ascendsim.simulator.search.search import THOROUGH, Search, choose_tile
from ascendsim.simulator.search.trial import Trial, run_trial


@dataclass(frozen=True)
class Tuned:
    best: list[Simulated]  # Fastest first.
    own: Simulated | Check | None  # The caller's tile.
    legal: int
    simulated: int


def _refusal(problem: Problem, tile: Tile | None) -> Check:
    """Where the tile was left to us, that it is unset is not the caller's fault."""
    check = judge(problem, tile)
    if tile is not None:
        return check
    findings = tuple(f for f in check.findings if not f.rule.endswith("tile_is_set"))
    if not findings and problem.options.strict and (legal := suggestion(problem, None)):
        return judge(problem, legal)
    if not findings:  # The call is sound, so even the smallest tile must be too large.
        findings = problem.tile_findings(problem.rules.smallest_tile)
    if not findings:
        raise InputError(f"no tile of {problem.call} fits this device. Give it larger buffers.")
    would_compile = compiles(findings) and not lacking(problem)
    return replace(check, ok=False, compiles=would_compile, findings=findings)


def _call_refused(problem: Problem) -> bool:
    return problem.refuses(problem.rules.call_findings)


def _as_ours(run: Run) -> Run:
    """A tile of our choice is one of too many only where no tile as fast is one of few enough."""
    if all(finding.code != TILE_COUNT for finding in run.findings):
        return run
    note = "So large a tensor is best taken in a pypto.loop over views: PyPTO compiles each tile."
    kept = tuple(finding for finding in run.findings if finding.code != TILE_COUNT)
    return replace(run, findings=kept, notes=(*run.notes, note))


def simulate(
    problem: Problem,
    tile: Tile | None,
    arrays: Sequence[Array] | None = None,
    progress: Progress | None = None,
) -> Simulated | Check:
    """The run, or the check that refuses it."""
    if tile is not None:
        if not problem.passes(tile):
            return _refusal(problem, tile)
        trial, folded = Trial.of(problem, tile), None
    else:
        chosen = None if _call_refused(problem) else choose_tile(problem)
        if chosen is None:
            return _refusal(problem, None)
        trial, folded = chosen
    timing, outputs = run_trial(problem, trial, arrays, progress, folded)
    run = summarise(problem, trial.tile, trial.program, timing)
    return Simulated(run if tile else _as_ours(run), outputs, Explainer(problem, trial.tile))


def tune(
    problem: Problem, top: int, own: Tile | None = None, progress: Progress | None = None
) -> Tuned | Check:
    search = None if _call_refused(problem) else Search(problem, THOROUGH, top, own, progress)
    if search is None or not search.timed:
        return _refusal(problem, None)
    best = []
    for trial, folded in search.best():
        timing, _ = run_trial(problem, trial, None, folded=folded)
        run = summarise(problem, trial.tile, trial.program, timing)
        best.append(Simulated(_as_ours(run), None, Explainer(problem, trial.tile)))
    best.sort(key=lambda simulated: simulated.run.time_us)
    return Tuned(
        best, simulate(problem, own) if own else None, len(search.legal), len(search.timed)
    )


def best_run(
    problem: Problem, tile: Tile | None, tuned: bool, arrays: Sequence[Array] | None = None
) -> Simulated | Check:
    if tuned:
        found = tune(problem, 1, tile)
        if isinstance(found, Check):
            return found
        tile = found.best[0].explainer.tile
    return simulate(problem, tile, arrays)
