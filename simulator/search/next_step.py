"""Further simulations that a report shows: the next thing to try, and a map of tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ascendsim.ops.ir.options import Tile, tile_text
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.setters import has_setter
from ascendsim.ops.stacks.pypto.stack import PyptoStack
from ascendsim.ops.stacks.spaces import space_of
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.schedule.timing import TIED_WITHIN, Timing
from ascendsim.simulator.schedule.totals import totals_of
from ascendsim.simulator.search.search import SECOND_OPINION, Search, choose_tile
from ascendsim.simulator.search.trial import Trial

Loss = Literal[
    "dispatch", "chain", "idle", "reread", "reload", "spill", "narrow", "scalar", "short", "overlap"
]


@dataclass(frozen=True)
class NextStep:
    advice: str
    time_us: float | None = None  # Simulated, with the advice taken.
    # The rest is told of a kernel.
    source: str = ""
    cause: str = ""
    kind: Loss | None = None
    constant: str = ""  # The one that it sets, which `tune` can search.
    choices: dict[str, Any] | None = None  # As `simulate` takes them for `tile`.
    is_bound: bool = False  # No setting does it, and the time is that with this loss alone gone.


@dataclass(frozen=True)
class Cell:
    """One tile of a map over two extents: its time, or why it has none."""

    row: int
    column: int
    time_us: float | None
    cause: str = ""


@dataclass(frozen=True)
class TileMap:
    row_name: str
    column_name: str
    cells: tuple[Cell, ...]


class _Alternative(NamedTuple):
    cycles: float
    advice: str
    is_a_tile: bool = False


def _alternatives(problem: Problem, tile: Tile, timing: Timing) -> Iterator[_Alternative]:
    options, changes = problem.options, {}
    # With a tile of the caller's, the op is no longer the library's kernel.
    own = problem.under(replace(options, form=None)) if options.form else problem
    if (chosen := choose_tile(own)) is not None:
        yield _Alternative(chosen[1].cycles, f"the tile {tile_text(chosen[0].tile)}", True)
    if options.buffers == 1:
        changes["double buffers (buffers=2)"] = replace(options, buffers=None)
    if options.cores is not None:
        changes["leaving the core count free"] = replace(options, cores=None)
    totals = totals_of(timing, problem.device)
    if not options.l2_bypass and round(totals.hbm_bytes) > round(totals.read_bytes):
        changes["inputs that bypass L2 (l2_bypass)"] = replace(options, l2_bypass=True)
    for advice, changed in changes.items():
        other = problem.under(changed)
        yield _Alternative(Trial.of(other, tile).folded(other).cycles, advice)


def next_step(problem: Problem, tile: Tile, timing: Timing) -> tuple[NextStep, bool]:
    """The change that gains most when it is simulated, and whether that is another tile."""
    best = min(_alternatives(problem, tile, timing), key=lambda x: x.cycles, default=None)
    changeable = timing.aicore_cycles if timing.as_tasks else timing.cycles
    if best and best.cycles < timing.cycles - changeable * TIED_WITHIN:
        return NextStep(best.advice, best.cycles / problem.device.clock_mhz), best.is_a_tile
    return NextStep("nothing"), False


def tile_map(problem: Problem, best: Tile) -> TileMap:
    """Time over two extents of the tile, with the others as in `best`."""
    row_name, column_name, tiles = space_of(problem).plane(best)
    cells = []
    for (row, column), tile in tiles.items():
        errors = [f.code for f in problem.tile_findings(tile) if f.level == "error"]
        cycles = None if errors else Trial.of(problem, tile).folded(problem).cycles
        cells.append(
            Cell(row, column, cycles and cycles / problem.device.clock_mhz, "".join(errors[:1]))
        )
    return TileMap(row_name, column_name, tuple(cells))


class SecondOpinion(NamedTuple):
    """Times are on the cores, under PyPTO's runtime."""

    own_us: float
    best_us: float
    best: Tile


def under_pypto(problem: Problem, tile: Tile) -> SecondOpinion | None:
    """For a tile that was ranked under another stack, but will be pasted into a PyPTO kernel."""
    options = replace(problem.options, runtime=PyptoStack.name, exact=False)
    is_for_pypto = has_setter(problem.call.op.name) and not options.force
    is_for_pypto &= problem.options.runtime != "triton"
    if problem.stack is stack_of(options) or not is_for_pypto:
        return None
    there = problem.under(options)
    if not (timed := Search(there, SECOND_OPINION, own=tile).timed):
        return None
    own, (trial, best), clock_mhz = (
        Trial.of(there, tile).folded(there),
        timed[0],
        there.device.clock_mhz,
    )
    return SecondOpinion(own.aicore_cycles / clock_mhz, best.aicore_cycles / clock_mhz, trial.tile)
