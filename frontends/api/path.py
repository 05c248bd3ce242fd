"""A traced kernel on one device: judged, timed and, if it has values, run."""

from __future__ import annotations

import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ascendsim.api.progress import shown
from ascendsim.configs.errors import InputError, SimError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.dataflow import Block
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.program import Array, Instruction, Program
from ascendsim.ops.ir.trace import Choices, Line, Traced
from ascendsim.ops.rules.rule import ASIDE, KERNEL_RULE, TRAP, Finding
from ascendsim.ops.stacks.pypto.rules.kernel import KernelRules
from ascendsim.reports.results.result import Result, Verdict
from ascendsim.reports.summary.kernel import KernelExplainer, summarise_kernel
from ascendsim.reports.summary.records import Check
from ascendsim.reports.views.text import printable
from ascendsim.simulator.schedule.batches import lower_blocks, time_trace
from ascendsim.simulator.schedule.timing import Timing
from ascendsim.simulator.values.driver import run_trace, running_instruction
from ascendsim.simulator.values.memory import as_storage
from ascendsim.simulator.values.packing import in_step, is_writeable


class Traceable(ABC):
    """What the verbs take in place of an op's name."""

    @property
    @abstractmethod
    def parameters(self) -> Collection[str]: ...

    @abstractmethod
    def trace(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        device: Device,
        options: Options,
        values: bool,
        choices: Choices | None = None,
        surveys: bool = True,
    ) -> tuple[Traced, dict[str, Array] | None]: ...


def place_of(line: Line) -> str:
    return f"{printable(line.file)}:{line.number}: {printable(line.text)}"


def failed_line(error: BaseException, lines: Mapping[str, Line]) -> Line | None:
    """Values are computed long after their line has run. Only the executor knows which it was."""
    instruction = running_instruction(reversed(list(traceback.walk_tb(error.__traceback__))))
    return lines.get(instruction.source) if instruction else None


def _computed(
    traced: Traced, programs: Sequence[Program], timing: Timing | None, arrays: Mapping[str, Array]
) -> tuple[list[Array], Traced]:
    """The arrays that it writes, and `traced` with what the values have shown."""
    assert traced.trace is not None
    written, outputs = traced.trace.written_arguments(), []
    for storage, (name, array) in enumerate(arrays.items()):
        if storage in written and not is_writeable(array):
            raise InputError(f"the kernel writes {name}, but that array is read-only. Pass a copy.")
        outputs += [array] * (storage in written)
    memory = list(map(as_storage, arrays.values()))
    try:
        with (
            shown(f"computing the values of {traced.name}") as progress,
            in_step(list(arrays.values()), written),
        ):
            overflowing = run_trace(traced.trace, programs, timing, memory, progress)
    except SimError as error:
        if line := failed_line(error, traced.lines):
            error.place = place_of(line)
        raise
    found = _overflow(overflowing, traced.lines, outputs)
    return outputs, replace(traced, findings=(*traced.findings, *found))


def _overflow(
    overflowing: Sequence[Instruction], lines: Mapping[str, Line], outputs: Sequence[Array]
) -> Iterator[Finding]:
    """Of the first. Where no output shows it, as in 1 / (1 + exp(-x)), it may well be meant."""
    for instruction in overflowing[:1]:
        with np.errstate(all="ignore"):
            shows = not all(np.isfinite(widened(output)).all() for output in outputs)
        message = "A finite value overflows to inf here. Scale it down, or compute in fp32."
        finding = Finding("overflow", "warning", "advice", message, TRAP if shows else ASIDE)
        if line := lines.get(instruction.source):
            yield line.holding(finding)


def launch(traced: Traced, rules: KernelRules, arrays: Mapping[str, Array] | None) -> Result:
    """`arrays` are the arguments' memory, by name. Those that the kernel writes are its outputs."""
    trace, device, options = traced.trace, rules.device, rules.options
    assert trace is not None, "the rules refuse an op that has no meaning"
    programs = lower_blocks(trace, device, options)
    timing, outputs = time_trace(trace, programs, device, options), list[Array]()
    if arrays is not None:
        outputs, traced = _computed(traced, programs, timing if options.exact else None, arrays)
    run = summarise_kernel(traced, rules.findings(traced), programs, timing, device, options)
    return Result(
        run, outputs, KernelExplainer(traced, device, options, None if options.exact else timing)
    )


def _on_our_tiles(block: Block) -> Block:
    nodes = tuple(replace(node, tile=None) for node in block.graph.nodes)
    return replace(block, graph=replace(block.graph, nodes=nodes))


def compute(traced: Traced, rules: KernelRules, arrays: Mapping[str, Array]) -> Traced:
    """Runs it untimed, on tiles of our choice if its own are refused."""
    trace = traced.trace
    assert trace is not None, "the rules refuse an op that has no meaning"
    if rules.refuse_an_op(traced):
        trace = replace(trace, blocks=tuple(map(_on_our_tiles, trace.blocks)))
    programs = lower_blocks(trace, rules.device, rules.options)
    return _computed(traced, programs, None, arrays)[1]


def checked(traced: Traced, rules: KernelRules, arrays: Mapping[str, Array]) -> tuple[Check, bool]:
    """The verdict with what its values show, and whether they could be computed."""
    if not rules.has_values(traced):
        return rules.check(traced), False
    try:
        return rules.check(compute(traced, rules, arrays)), True
    except SimError as error:
        if line := failed_line(error, traced.lines):
            finding = Finding("out_of_range", "error", "advice", error.args[0], KERNEL_RULE)
            traced = replace(traced, findings=(*traced.findings, line.holding(finding)))
        elif not rules.refuse_an_op(traced):
            raise
        return rules.check(traced), False


def outcome(
    traced: Traced, device: Device, options: Options, arrays: Mapping[str, Array] | None = None
) -> Result | Verdict:
    rules = KernelRules(device, options)
    check = rules.check(traced)
    return launch(traced, rules, arrays) if check.ok else Verdict(check)
