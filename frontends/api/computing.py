"""Computes a kernel's values on the caller's arrays, and says what they show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import singledispatch

import numpy as np

from ascendsim.api.progress import shown
from ascendsim.configs.errors import InputError, SimError
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.program import Array, Program
from ascendsim.ops.ir.sites import Line
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.rules.rule import ASIDE, TRAP
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel
from ascendsim.ops.stacks.problem import OpKernel
from ascendsim.reports.views.text import printable
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.values.collectives import collective_results
from ascendsim.simulator.values.driver import results_of, run_dataflow
from ascendsim.simulator.values.memory import as_storage
from ascendsim.simulator.values.packing import in_step, is_writeable


def place_of(line: Line) -> str:
    return f"{printable(line.file)}:{line.number}: {printable(line.text)}"


@singledispatch
def computed(
    kernel: Kernel, programs: Sequence[Program], timing: Timing | None, arrays: Mapping[str, Array]
) -> tuple[list[Array], tuple[Finding, ...]]:
    """An op gives new arrays. Any other kernel writes its arguments, and gives those.

    A language whose kernels are no dataflow of ops registers its own way.
    """
    if isinstance(kernel, OpKernel):
        return results_of(programs[0], timing, arrays.values()), ()
    if isinstance(kernel, CollectiveKernel):
        return collective_results(kernel, list(arrays.values())), ()
    assert kernel.dataflow is not None, "a kernel that means nothing is refused"
    written, outputs = kernel.dataflow.written_arguments(), []
    for storage, (name, array) in enumerate(arrays.items()):
        if storage in written and not is_writeable(array):
            raise InputError(f"the kernel writes {name}, but that array is read-only. Pass a copy.")
        outputs += [array] * (storage in written)
    memory = list(map(as_storage, arrays.values()))
    try:
        with (
            shown(f"computing the values of {kernel.name}") as progress,
            in_step(list(arrays.values()), written),
        ):
            overflowing = run_dataflow(kernel.dataflow, programs, timing, memory, progress)
    except SimError as error:
        if line := kernel.lines.get(error.source):
            error.place = place_of(line)
        raise
    lines = filter(None, map(kernel.lines.get, overflowing[:1]))
    return outputs, tuple(line.holding(_overflow(outputs)) for line in lines)


def _overflow(outputs: Sequence[Array]) -> Finding:
    """Where no output shows it, as in 1 / (1 + exp(-x)), it may well be meant."""
    with np.errstate(all="ignore"):
        shows = not all(np.isfinite(widened(output)).all() for output in outputs)
    message = "A finite value overflows to inf here. Scale it down, or compute in fp32."
    return Finding("overflow", "warning", "advice", message, TRAP if shows else ASIDE)
