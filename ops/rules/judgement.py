"""What a stack makes of one kernel, or of many."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from ascendsim.ops.ir.finding import Finding, has_error
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.rules.cube_tile import Held

PYPTO = "PyPTO 0.2.0"


@dataclass(frozen=True, kw_only=True)
class Judgement:
    ok: bool
    compiles: bool
    findings: tuple[Finding, ...] = ()
    compiler: str = PYPTO  # The one that `compiles` is about.
    beyond_compiler: bool = False  # The real compiler cannot be asked about such a kernel.
    suggestion: Tile | None = None  # For one op: a legal tile close to its own.
    footprint: Held = field(default_factory=dict)  # For one op: as the compiler counts it.
    notes: tuple[str, ...] = ()  # For the report of a check.
    remarks: tuple[str, ...] = ()  # For the report of a run.


def compiles(findings: Iterable[Finding]) -> bool:
    return all(finding.basis != "compiler" for finding in findings)


def refuses(findings: Collection[Finding], options: Options) -> bool:
    return bool(findings) if options.strict else has_error(findings)


def together(judgements: Sequence[Judgement]) -> Judgement:
    """One judgement on several launches."""
    if len(judgements) == 1:
        return judgements[0]
    findings = dict.fromkeys(finding for x in judgements for finding in x.findings)
    return Judgement(
        ok=all(x.ok for x in judgements),
        compiles=all(x.compiles for x in judgements),
        findings=tuple(sorted(findings, key=lambda finding: finding.level)),
        compiler=" and ".join(dict.fromkeys(x.compiler for x in judgements)),
        beyond_compiler=any(x.beyond_compiler for x in judgements) and compiles(findings),
        notes=tuple(dict.fromkeys(note for x in judgements for note in x.notes)),
    )
