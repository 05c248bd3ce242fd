"""Executes a program that has been timed."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain

import numpy as np

from ascendsim.ops.ir.program import Array, Program
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.values.batched import run_batched
from ascendsim.simulator.values.exact import run_exact
from ascendsim.simulator.values.memory import POISON, GlobalMemory


def run_values(
    program: Program, timing: Timing, storages: Mapping[int, Array], exact: bool
) -> GlobalMemory:
    """Executes the program that was timed. In exact mode `timing` must hold its events."""
    memory = GlobalMemory(program, storages, POISON if exact else 0)
    with np.errstate(all="ignore"):  # The chip gives inf and NaN without a word, as IEEE says.
        if exact:
            waves = (stages for batch in timing.batches for stages in batch.events)
            for stage in dict.fromkeys(chain.from_iterable(waves)):
                run_exact(memory, stage.costed.stage, stage.events)
        else:
            run_batched(memory)
    return memory
