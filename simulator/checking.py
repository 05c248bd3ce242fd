"""A problem and a tile as a Check: every finding at once, and a tile that passes."""

from __future__ import annotations

from itertools import accumulate, chain

from ascendsim.ops.options import Tile
from ascendsim.ops.problem import Problem
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.simulator.records import BufferUse, Check, MemoryUse
from ascendsim.simulator.summary import plain_tile, request_fields
from ascendsim.simulator.tile_spaces import space_of

# The only target that PyPTO 0.2.0 compiles for, and so the only one with real verdicts.
_OBSERVED_ARCHITECTURE = "2201"


def refuses(problem: Problem, findings: tuple[Finding, ...]) -> bool:
    return bool(findings) if problem.options.strict else has_error(findings)


def compiles(findings: tuple[Finding, ...]) -> bool:
    return all(finding.basis != "compiler" for finding in findings)


def passes(problem: Problem, tile: Tile | None) -> bool:
    if tile is None or refuses(problem, problem.call_findings + problem.tile_findings(tile)):
        return False
    return not (problem.options.strict and problem.advice(tile, problem.program(tile)))


def _quiet_tile(problem: Problem, legal: Tile) -> Tile | None:
    """What `strict` accepts: a tile that draws no advice either."""
    tiles = chain([legal], problem.candidates(), space_of(problem).grid())
    return next((tile for tile in tiles if passes(problem, tile)), None)


def judge(problem: Problem, tile: Tile | None) -> Check:
    findings = problem.call_findings + problem.tile_findings(tile)
    if tile is not None and not has_error(findings):
        findings += problem.advice(tile, problem.program(tile))
    suggestion, notes = problem.suggestion(tile), []
    if suggestion is not None and problem.options.strict:
        suggestion = _quiet_tile(problem, suggestion)
        if suggestion is None:
            notes.append("Each tile that was tried draws a warning. Leave strict out to get one.")
    memory = {}
    for name, (capacity_bytes, terms) in problem.compiler_footprint(tile).items():
        starts = accumulate((term.size_bytes for term in terms), initial=0)
        buffers = tuple(
            BufferUse(term.name, term.size_bytes, (start,))
            for term, start in zip(terms, starts, strict=False)
        )
        memory[name] = MemoryUse(sum(b.size_bytes for b in buffers), capacity_bytes, buffers)
    if problem.device.architecture != _OBSERVED_ARCHITECTURE and not problem.options.force:
        notes.append(
            f"No compiler verdicts exist for {problem.device.product}: the rules observed on A2 "
            "are applied to its capacities."
        )
    return Check(
        **request_fields(problem, tile),
        ok=not refuses(problem, findings),
        compiles=compiles(findings),
        findings=tuple(sorted(findings, key=lambda finding: finding.level)),
        suggestion=plain_tile(suggestion),
        memory=memory,
        notes=tuple(notes),
    )
