"""The next thing to try, and its gain, found by simulating it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ascendsim.ops.ir.options import Tile, tile_text
from ascendsim.ops.stacks.problem import Problem
from ascendsim.reports.summary.records import NextStep, Run
from ascendsim.simulator.search.search import choose_tile
from ascendsim.simulator.search.trial import Trial

ANOTHER_TILE = "the tile"
WORTHWHILE_GAIN = 0.02  # Less is within the noise between two captures on a chip.


def _alternatives(problem: Problem, tile: Tile, run: Run) -> Iterator[tuple[str, float]]:
    call, device, options = problem.call, problem.device, problem.options
    if (chosen := choose_tile(problem)) is not None:
        yield f"{ANOTHER_TILE} {tile_text(chosen[0].tile)}", chosen[1].cycles
    changes = {}
    if options.buffers == 1:
        changes["double buffers (buffers=2)"] = replace(options, buffers=None)
    if options.cores is not None:
        changes["leaving the core count free"] = replace(options, cores=None)
    if not options.l2_bypass and run.traffic.hbm_bytes > run.traffic.gm_read_bytes:
        changes["inputs that bypass L2 (l2_bypass)"] = replace(options, l2_bypass=True)
    for advice, changed in changes.items():
        other = Problem(call, device, changed)
        yield advice, Trial.of(other, tile).folded(other).cycles


def next_step(problem: Problem, tile: Tile, run: Run) -> NextStep:
    tried = _alternatives(problem, tile, run)
    advice, cycles = min(tried, key=lambda pair: pair[1], default=("", run.cycles))
    clock_mhz = problem.device.clock_mhz
    changeable = (run.aicore_us or 0) * clock_mhz if run.cores.tasks else run.cycles
    if cycles < run.cycles - changeable * WORTHWHILE_GAIN:
        return NextStep(advice, cycles / clock_mhz)
    return NextStep("nothing")
