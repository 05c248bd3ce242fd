"""A program as waves of tasks, and which of these follow which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.ir.cells import Touch
from ascendsim.ops.ir.dataflow import Places
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Program, TaskGroup
from ascendsim.ops.ir.tensors import View
from ascendsim.simulator.pipes.reuse import Accesses, accesses
from ascendsim.simulator.pipes.stage import Folding, StageTiming, run_stage
from ascendsim.simulator.pipes.steps import cost_stage
from ascendsim.simulator.schedule.dependences import dependences, distinct_pairs
from ascendsim.simulator.schedule.tasks import (
    Round,
    Slab,
    Wave,
    bundle_of,
    rounds_of,
    slabs_of,
    waves_of,
    windows_of,
)


class Ordered:
    def __init__(self, program: Program, options: Options) -> None:
        self.program, self.options, self._as_tasks = program, options, bool(program.task_groups)
        # Between barriers, a core's share of a stage is its one task.
        alone = (TaskGroup((number,), (stage,)) for number, stage in enumerate(program.stages))
        self._groups = program.task_groups or tuple(alone)

    @cached_property
    def _slabs(self) -> list[list[tuple[Slab, ...]]]:
        return [slabs_of(group, self.program.stages, self._as_tasks) for group in self._groups]

    def rounds(self, shares: Sequence[Accesses], device: Device) -> list[list[Round]]:
        """The rounds of tasks of each group of stages. `shares` are each stage's L2 misses."""
        stages = self.program.stages
        if self._as_tasks:
            return [rounds_of(group, stages, shares, device) for group in self._groups]
        costed = (cost_stage(*pair, device) for pair in zip(stages, shares, strict=True))
        return [[Round(stage, stage.cores)] for stage in costed]

    def waves(
        self, rounds: list[list[Round]], timings: Iterable[StageTiming], device: Device
    ) -> list[Wave]:
        """`timings` are those of the rounds, in order."""
        timed, waves = iter(timings), []
        for slabs, own in zip(self._slabs, rounds, strict=True):
            waves += waves_of(
                slabs, [bundle_of(next(timed), x.tasks, device, self._as_tasks) for x in own]
            )
        return waves

    def whole_stages(
        self, timings: Sequence[StageTiming], device: Device
    ) -> list[list[StageTiming]]:
        """For each wave, its stages with every instruction as an event. One task of each kind
        was timed, so where there are tasks the stages must run as well."""
        program = self.program
        if self._as_tasks:
            pairs = zip(program.stages, accesses(program, device, self.options), strict=True)
            costed = (cost_stage(*pair, device) for pair in pairs)
            timings = [run_stage(stage, device, Folding.NOTHING, record=True) for stage in costed]
        return [[timings[x.stage] for x in slabs] for slabs in chain.from_iterable(self._slabs)]

    @cached_property
    def windows(self) -> list[tuple[int, View, bool]]:
        """What each wave touches, and whether it writes that."""
        found = (
            (number, *window)
            for number, slabs in enumerate(chain.from_iterable(self._slabs))
            for slab in slabs
            for window in windows_of(slab, self.program.stages[slab.stage])
        )
        return list(dict.fromkeys(found))

    @cached_property
    def pairs(self) -> list[Sequence[int]]:
        if len(self._groups) < 2 or not self._as_tasks:
            return list(pairwise(range(len(self._groups))))
        written = {view.storage for _, view, writes in self.windows if writes}
        touches = [
            Touch(view, Places(np.array([view.storage]), np.zeros(1, int)), np.array([at]), writes)
            for at, view, writes in self.windows
            if view.storage in written
        ]
        return list(distinct_pairs(dependences(touches, np.arange(max(written) + 1))).tolist())
