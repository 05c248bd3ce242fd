"""The verdict on a Triton kernel: what ascendnpu-ir 1.2.0 would refuse, and what would be slow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from operator import attrgetter

from ascendsim.configs.model import Device
from ascendsim.configs.units import duration, size
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.op import Term
from ascendsim.ops.ir.program import ScalarWork
from ascendsim.ops.ir.tensors import shape_text
from ascendsim.ops.rules.judgement import Judgement, compiles, refuses
from ascendsim.ops.rules.rule import KERNEL_RULE, WRONG_RESULT
from ascendsim.ops.stacks.triton.code.statements import Code
from ascendsim.ops.stacks.triton.compiler.compiled import Compiled, compiled
from ascendsim.ops.stacks.triton.compiler.machine import Step, walk
from ascendsim.ops.stacks.triton.compiler.planning import Place, Usage
from ascendsim.ops.stacks.triton.launch import MAX_BLOCKS, Answer, TritonKernel

COMPILER = "ascendnpu-ir 1.2.0"
OVERFLOWS = {"UB": "ub_overflow", "L1": "l1_overflow", "L0C": "l0c_overflow"}
MULTIBUFFER_DROPPED = "multibuffer_dropped"
_BUFFERS_NAMED = 6
_LEAST_SCALAR_ELEMENTS = 32  # Under this, a scalar loop costs little more than one instruction.
_INDICATIVE = (
    f"{COMPILER} could be asked about the 950 only with its detection overridden, so this verdict "
    "is indicative."
)


def place_name(place: Place) -> str:
    """By the first variable that lies there."""
    buffer = place.buffers[0]
    if buffer.is_scratch:
        return f"scratch of line {buffer.line.number}"
    return f"{buffer.name} of line {buffer.line.number}"


def _terms(usage: Usage) -> list[Term]:
    """The largest first, and the small ones together."""
    sized = [(x.size_bytes * len(x.addresses), x) for x in usage.live]
    sized.sort(key=lambda pair: -pair[0])
    terms = [Term(place_name(x), n, x.buffers[0].shape) for n, x in sized[:_BUFFERS_NAMED]]
    if rest := sized[_BUFFERS_NAMED:]:
        terms.append(Term(f"{len(rest)} more", sum(n for n, _ in rest)))
    if usage.overflows and (lost := usage.required_bytes - sum(n for n, _ in sized)) > 0:
        terms.append(Term("gaps, and room for other buffers", lost))
    return terms


def _overflow(memory: str, usage: Usage, built: Compiled) -> Finding:
    parts = []
    for place in sorted(usage.live, key=lambda x: -x.size_bytes)[:_BUFFERS_NAMED]:
        buffer = place.buffers[0]
        shape = shape_text(buffer.shape or (1,))
        kind = "" if buffer.is_scratch else f"{shape} {buffer.dtype}, "
        is_spread = memory == "UB" and built.layout.is_spread(buffer)
        padding = ", at 32 B an element since its last axis has a stride" * is_spread
        slots = "2 x " * (len(place.addresses) > 1)
        parts.append(f"{place_name(place)} ({kind}{slots}{place.size_bytes:,} B{padding})")
    more = f", and {len(usage.live) - len(parts)} more" * (len(usage.live) > len(parts))
    message = (
        f"{memory} overflows: it requires {usage.required_bytes:,} B "
        f"({8 * usage.required_bytes} bits), and has {usage.capacity_bytes:,}. Alive here: "
        f"{', '.join(parts)}{more}."
    )
    return usage.step.line.holding(
        Finding(OVERFLOWS[memory], "error", "compiler", message, KERNEL_RULE)
    )


def _scalar_ns(step: Step, device: Device) -> tuple[int, float]:
    """Its elements, and its time."""
    for work in step.work:
        if isinstance(work, ScalarWork):
            return round(work.times), work.times * attrgetter(work.figure)(device)
    elements, transfer = prod((step.write or step.reads[0]).shape), device.transfer
    cycles = transfer.request_bytes / transfer.ub_load.bytes_per_cycle + transfer.padded_row_cycles
    return elements, 1e3 * elements * cycles / device.clock_mhz


def _scalar_work(built: Compiled, device: Device) -> Iterator[Finding]:
    """One for each line and cause."""
    found: dict[tuple[str, str], tuple[Step, int, float]] = {}
    for step in walk(built.steps):
        if step.turns_scalar:
            elements, ns = _scalar_ns(step, device)
            key = step.line.where, step.turns_scalar
            found[key] = step, elements, ns + found.get(key, (step, 0, 0.0))[2]
    for step, elements, ns in found.values():
        if elements >= _LEAST_SCALAR_ELEMENTS:
            message = (
                f"This {step.name} takes its {elements:,} elements one at a time, for about "
                f"{duration(ns / 1e3)} each time that it runs. {step.turns_scalar}"
            )
            code = "strided_access" if step.spreads else "scalar_work"
            yield step.line.holding(Finding(code, "warning", "advice", message))


def _dropped(built: Compiled) -> Iterator[Finding]:
    for memory, usage in built.dropped.usage.items() if built.dropped and built.plan.fits else ():
        if usage.overflows:
            message = (
                "The compiler drops multibuffer, so loads no longer overlap the work: with it "
                f"{memory} would need {size(usage.required_bytes)} of {size(usage.capacity_bytes)}."
            )
            doubled = [x for x in usage.live if x.pipes] or usage.live
            line = max(doubled, key=lambda x: x.size_bytes).buffers[0].line
            yield line.holding(Finding(MULTIBUFFER_DROPPED, "warning", "advice", message))


def _foreign_types(code: Code, device: Device) -> Iterator[Finding]:
    low = (x for x in code.statements if any(v.dtype.is_low_precision for v in x.results))
    for statement in low:
        if (dtype := statement.results[0].dtype) not in device.cube.macs_per_cycle:
            message = f"{device.product} has no {dtype}. Use fp16 or bf16, or run it on a 950."
            yield statement.line.holding(
                Finding("dtype", "error", "compiler", message, KERNEL_RULE)
            )
            return


def _findings(kernel: TritonKernel, built: Compiled, device: Device) -> Iterator[Finding]:
    assert kernel.code is not None
    yield from _foreign_types(kernel.code, device)
    for memory, usage in built.plan.usage.items():
        if usage.overflows:
            yield _overflow(memory, usage, built)
    if kernel.is_past_the_grid_limit:
        message = (
            f"The grid has {kernel.blocks:,} programs, and a launch takes at most {MAX_BLOCKS:,}. "
            "Use larger blocks, loop inside the kernel, or set TRITON_ALL_BLOCKS_PARALLEL=1."
        )
        yield Finding("grid", "error", "compiler", message, KERNEL_RULE)
    yield from _dropped(built)
    yield from _scalar_work(built, device)


def _overruled(findings: list[Finding], answer: Answer) -> tuple[list[Finding], str]:
    """The real compiler outranks our model of it. The note tells whether they agree."""
    # The grid is refused at the launch, which the compiler never sees.
    ours = [x for x in findings if x.basis == "compiler" and x.code != "grid"]
    if not answer.refusal:
        codes = ", ".join(x.code for x in ours)
        note = f"compiles it, though the simulator expected {codes}" if ours else "compiles it too"
        return [x for x in findings if x not in ours], note
    code = OVERFLOWS.get(answer.overflowing or "", "compiler_refusal")
    if any(x.code == code for x in ours):
        return findings, f"refuses it too: {answer.refusal}"
    refusal = Finding(code, "error", "compiler", f"{answer.release}: {answer.refusal}", KERNEL_RULE)
    return [*findings, refusal], "refuses it, for a cause that the simulator did not foresee"


def judge_launch(kernel: TritonKernel, device: Device) -> Judgement:
    findings, footprint = list(kernel.findings), {}
    if kernel.code is not None:
        built = compiled(kernel.code, kernel.switches, device)
        findings += kernel.code.findings
        for x in _findings(kernel, built, device):
            mend = kernel.mends.get(x.code)
            findings.append(replace(x, message=f"{x.message} {mend}") if mend else x)
        footprint = {name: (x.capacity_bytes, _terms(x)) for name, x in built.plan.usage.items()}
    notes = (_INDICATIVE,) * (device.verdicts == "borrowed")
    if kernel.answer:
        findings, said = _overruled(findings, kernel.answer)
        notes += (f"The real compiler was asked about {kernel.name}, and {said}.",)
    findings.sort(key=lambda finding: finding.level)
    # `force` waives the compiler's limits, but nothing runs that has no meaning.
    is_meaningless = kernel.code is None or any(x.rule == WRONG_RESULT for x in findings)
    is_refused = is_meaningless if kernel.options.force else refuses(findings, kernel.options)
    return Judgement(
        ok=not is_refused, compiles=compiles(findings), findings=tuple(findings),
        footprint=footprint, notes=(*kernel.cautions, *notes),
        compiler=kernel.answer.release if kernel.answer else COMPILER,
    )  # fmt: skip
