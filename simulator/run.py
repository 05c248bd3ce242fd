"""From a problem to its timing and its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ascendsim.ops.options import Tile
from ascendsim.ops.problem import Problem
from ascendsim.ops.program import Array, Program
from ascendsim.simulator.batched import run_batched
from ascendsim.simulator.exact import run_exact
from ascendsim.simulator.memory import GlobalMemory, as_storage
from ascendsim.simulator.steps import Costed
from ascendsim.simulator.timeline import (
    Progress,
    Timing,
    cost_program,
    lower_bound_cycles,
    run_stages,
)


@dataclass(frozen=True, slots=True)
class Trial:
    """A tile, lowered and costed."""

    tile: Tile
    program: Program
    stages: list[Costed]

    @staticmethod
    def of(problem: Problem, tile: Tile) -> Trial:
        program = problem.program(tile)
        return Trial(tile, program, cost_program(program, problem.device, problem.options))

    def bound_cycles(self, problem: Problem) -> float:
        return lower_bound_cycles(self.stages, problem.device, problem.options)

    def folded(self, problem: Problem, record: bool = False) -> Timing:
        options = (
            replace(problem.options, exact=False) if problem.options.exact else problem.options
        )
        return run_stages(self.stages, problem.device, options, record=record)


def run_values(
    program: Program, timing: Timing, storages: Mapping[int, Array], exact: bool
) -> GlobalMemory:
    """Executes the program that was timed. In exact mode `timing` must hold its events."""
    memory = GlobalMemory(program, storages, poison=exact)
    with np.errstate(all="ignore"):  # The chip gives inf and NaN without a word, as IEEE says.
        if exact:
            for stage in timing.stages:
                run_exact(memory, stage.costed.stage, stage.events)
        else:
            run_batched(memory)
    return memory


def run_trial(
    problem: Problem,
    trial: Trial,
    arrays: Sequence[Array] | None,
    progress: Progress | None = None,
    folded: Timing | None = None,
) -> tuple[Timing, list[Array] | None]:
    """`folded` is the trial's folded timing, if that is known."""
    exact = problem.options.exact
    timing = folded if folded and not exact else run_stages(
        trial.stages, problem.device, problem.options,
        record=exact and arrays is not None, progress=progress,
    )  # fmt: skip
    if arrays is None:
        return timing, None
    pairs = zip(trial.program.inputs, arrays, strict=True)
    storages = {view.storage: as_storage(array) for view, array in pairs}
    for storage in (
        trial.program.written & storages.keys()
    ):  # An op in place must spare the caller's.
        storages[storage] = storages[storage].copy()
    outputs = run_values(trial.program, timing, storages, exact).outputs()
    # A result that is only a view of an operand must not let the caller change that operand.
    pairs = zip(trial.program.outputs, outputs, strict=True)
    return timing, [x.copy() if view.storage in storages else x for view, x in pairs]
