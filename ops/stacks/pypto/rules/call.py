"""A problem and a tile as a Check: every finding at once, and a tile that passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

from ascendsim.configs.model import Device
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.rules.old_release import NEW_OPS
from ascendsim.ops.stacks.spaces import space_of, suggestion
from ascendsim.reports.summary.records import BufferUse, Check, MemoryUse
from ascendsim.reports.summary.run import plain_tile, request_fields
from ascendsim.reports.views.text import has_setter


def compiles(findings: tuple[Finding, ...]) -> bool:
    return all(finding.basis != "compiler" for finding in findings)


def _quiet_tile(problem: Problem, legal: Tile) -> Tile | None:
    """What `strict` accepts: a tile that draws no advice either."""
    tiles = chain([legal], (space := space_of(problem)).candidates(), space.grid())
    return next((tile for tile in tiles if problem.passes(tile)), None)


def borrowed_verdicts(device: Device, options: Options) -> tuple[str, ...]:
    note = (
        f"No compiler verdicts exist for {device.product}: the rules observed on A2 are applied to "
        "its capacities."
    )
    return (note,) * (device.verdicts == "borrowed" and not options.force)


def lacking(problem: Problem) -> str:
    """What is legal here, though PyPTO 0.2.0 has no such call."""
    call = problem.call
    if problem.options.force:
        return ""
    if call.op.name in NEW_OPS:
        return f"PyPTO 0.2.0 has no {call.op.name}. 9.2 has."
    if any(tensor.dtype.is_low_precision for tensor in call.tensors):
        return "PyPTO 0.2.0 was observed only on A2, and without low-precision types."
    if call.op.name != "conv" and (problem.rules.written or not has_setter(call.op.name)):
        return "PyPTO lacks this operator of the vendor's. Its tile has only to fit the buffers."
    return ""


def judge(problem: Problem, tile: Tile | None) -> Check:
    findings = problem.findings(tile)
    if tile is not None and not has_error(findings):
        findings += problem.advice(tile, problem.program(tile))
    mend, notes = suggestion(problem, tile), []
    if mend is not None and problem.options.strict:
        mend = _quiet_tile(problem, mend)
        if mend is None:
            notes.append("Each tile that was tried draws a warning. Leave strict out to get one.")
    memory = {}
    for name, (capacity_bytes, terms) in problem.rules.compiler_footprint(tile).items():
        starts = accumulate((term.size_bytes for term in terms), initial=0)
        buffers = tuple(
            BufferUse(term.name, term.size_bytes, (start,))
            for term, start in zip(terms, starts, strict=False)
        )
        memory[name] = MemoryUse(sum(b.size_bytes for b in buffers), capacity_bytes, buffers)
    lack = lacking(problem)
    notes += [lack] * bool(lack)
    return Check(
        **request_fields(problem, tile),
        ok=not problem.refuses(findings),
        compiles=compiles(findings) and not lack,
        findings=tuple(sorted(findings, key=lambda finding: finding.level)),
        suggestion=plain_tile(mend),
        memory=memory,
        beyond_compiler=bool(lack) and problem.call.op.name not in NEW_OPS,
        notes=(*problem.call.reading, *notes, *borrowed_verdicts(problem.device, problem.options)),
    )


def merged_checks(script: str, checks: Sequence[Check], notes: tuple[str, ...]) -> Check:
    """Of all the launches of a script."""
    findings = dict.fromkeys(finding for check in checks for finding in check.findings)
    return replace(
        checks[0],
        op=script,
        call=f"{script}: {len(checks):,} launch{'es' * (len(checks) > 1)}",
        ok=all(check.ok for check in checks),
        compiles=all(check.compiles for check in checks),
        beyond_compiler=any(check.beyond_compiler for check in checks)
        and compiles(tuple(findings)),
        findings=tuple(sorted(findings, key=lambda finding: finding.level)),
        notes=(*dict.fromkeys(note for check in checks for note in check.notes), *notes),
    )
