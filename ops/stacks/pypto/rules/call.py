"""PyPTO's judgement on one op: every finding at once, and a tile that passes."""

from __future__ import annotations

from itertools import chain

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.finding import Finding, has_error
from ascendsim.ops.ir.options import Options, Tile
from ascendsim.ops.rules.judgement import Judgement, compiles, refuses
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.pypto.rules.advice import TILE_COUNT
from ascendsim.ops.stacks.pypto.rules.old_release import NEW_OPS
from ascendsim.ops.stacks.pypto.setters import has_setter
from ascendsim.ops.stacks.spaces import space_of, suggestion

_TOO_LARGE = "So large a tensor is best taken in a pypto.loop over views: PyPTO compiles each tile."


def borrowed_verdicts(device: Device, options: Options) -> tuple[str, ...]:
    note = (
        f"No compiler verdicts exist for {device.product}: the rules observed on A2 are applied to "
        "its capacities."
    )
    return (note,) * (device.verdicts == "borrowed" and not options.force)


def _lacking(problem: Problem) -> str:
    """What is legal here, though PyPTO 0.2.0 has no such call."""
    op = problem.call.op
    if problem.options.force:
        return ""
    if op.name in NEW_OPS:
        return f"PyPTO 0.2.0 has no {op.name}. 9.2 has."
    if any(tensor.dtype.is_low_precision for tensor in problem.call.tensors):
        return "PyPTO 0.2.0 was observed only on A2, and without low-precision types."
    if op.cube_tiled and (not op.cube_setter or (problem.rules.written and has_setter(op.name))):
        return "PyPTO lacks this operator of the vendor's. Its tile has only to fit the buffers."
    return ""


def _quiet_tile(problem: Problem, legal: Tile) -> Tile | None:
    """What `strict` accepts: a tile that draws no advice either."""
    tiles = chain([legal], (space := space_of(problem)).candidates(), space.grid())
    return next((tile for tile in tiles if problem.passes(tile)), None)


def judge_call(problem: Problem, tile: Tile | None, is_free: bool = False) -> Judgement:
    """With `is_free` the tile was ours to choose, and None means that we found none."""
    findings = _without_a_tile(problem) if is_free and not tile else problem.findings(tile)
    if tile is not None and not has_error(findings):
        findings += problem.advice(tile)
    is_too_large = bool(is_free and tile and problem.rules.is_too_many(tile))
    findings = tuple(x for x in findings if not (is_too_large and x.code == TILE_COUNT))
    mend, notes = tile if is_free and tile else suggestion(problem, tile), []
    if mend is not None and problem.options.strict and not (mend := _quiet_tile(problem, mend)):
        notes.append("Each tile that was tried draws a warning. Leave strict out to get one.")
    lack = _lacking(problem)
    notes += [lack] * bool(lack)
    return Judgement(
        ok=not refuses(findings, problem.options),
        compiles=compiles(findings) and not lack,
        findings=tuple(sorted(findings, key=lambda finding: finding.level)),
        beyond_compiler=bool(lack) and problem.call.op.name not in NEW_OPS,
        suggestion=mend,
        footprint=problem.rules.compiler_footprint(tile),
        notes=(*problem.call.reading, *notes, *borrowed_verdicts(problem.device, problem.options)),
        remarks=(_TOO_LARGE,) * is_too_large,
    )


def _without_a_tile(problem: Problem) -> tuple[Finding, ...]:
    """Why no tile was found: the call itself, `strict`, or buffers too small for any tile."""
    findings = problem.rules.call_findings
    if not findings and problem.options.strict and (legal := suggestion(problem, None)):
        findings = problem.findings(legal) + problem.advice(legal)
    findings = findings or problem.tile_findings(problem.rules.smallest_tile)
    if not refuses(findings, problem.options):
        raise InputError(f"no tile of {problem.call} fits this device. Give it larger buffers.")
    return findings
