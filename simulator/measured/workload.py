"""What a measured kernel did, in the simulator's terms."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, NamedTuple

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.algorithm import cube_tile
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.op import Argument, Call, find_op
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.tensors import Shape, Spec, ceil_div, pad_rank
from ascendsim.ops.lowering.cube_candidates import with_depth
from ascendsim.ops.rules.rule import has_error
from ascendsim.ops.stacks.problem import Problem
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.schedule.code import code_key, with_code_state
from ascendsim.simulator.search.search import LIBRARY, choose_tile

# Where the vendor's library differs from PyPTO's defaults.
_LIBRARY_KEYWORDS: dict[str, dict[str, Any]] = {
    "rsqrt": {"precision_type": "HIGH_PRECISION"},
    "conv": {"hf32": True},  # torch_npu.npu.conv.allow_hf32 is on by default.
    "conv_input_grad": {"hf32": True},
    "conv_weight_grad": {"hf32": True},
    "gelu": {"approximate": "tanh"},  # Both forms take the same time on every measured chip.
}
# These give every block its share of the work, though fewer would fetch their code sooner.
_SPREAD_EVENLY = ("elementwise", "layout")


class Assumption(NamedTuple):
    """What stands in for an attribute that shapes do not tell."""

    attribute: str
    text: str
    given: bool = False  # The caller supplied it.


@dataclass(frozen=True)
class Workload:
    """Holds nothing of the measured time, so that no prediction can read it."""

    op: str
    operands: tuple[Argument, ...]
    keywords: tuple[tuple[str, Any], ...]
    options: Options
    tile: Shape = ()  # Elements a copy, a TileShape, or a matmul's m x k x n.
    assumptions: tuple[Assumption, ...] = ()

    @property
    def code_key(self) -> Hashable:
        return code_key(self.op, [x for x in self.operands if isinstance(x, Spec)])

    def problem(self, device: Device, own_cores: bool = True) -> tuple[Problem, Tile]:
        """Without `own_cores`, the measured core count, which suited another chip, is dropped."""
        op = find_op(self.op)
        call, _ = bind(
            op,
            self.operands,
            dict(self.keywords) | (_LIBRARY_KEYWORDS.get(op.name, {}) if not self.tile else {}),
        )
        options = self.options if own_cores else replace(self.options, cores=None)
        by_rows = (op.family == "normalisation" or op.name == "swiglu") and not self.tile
        if options.in_a_model and not (options.cores or self.tile or by_rows):
            options = replace(options, cores=_library_cores(call, device))
        available = device.cores_of("cube" if op.cube_tiled else "vector")
        if (options.cores or 0) > available:  # Further blocks queue up on the same cores.
            options = replace(options, cores=available)
        if by_rows and options.buffers is None:
            options = replace(options, buffers=device.library.row_buffers)
        problem = Problem(call, device, options)
        if has_error(problem.rules.call_findings):
            raise InputError(problem.rules.call_findings[0].message)
        tile = (
            self._cube_tile(problem) if self.tile and problem.rules.on_cube else self.tile or None
        )
        # A PyPTO kernel that was measured has compiled, however its release fitted the tile in.
        judge = problem.rules if stack_of(options).dispatches else problem
        findings = () if tile is None else tuple(judge.tile_findings(tile))
        if has_error(findings):
            raise InputError(findings[0].message)
        if tile := _row_tile(problem) if by_rows else tile:
            return problem, tile
        chooser = problem
        if options.cache == "in-model" and op.family in _SPREAD_EVENLY:
            chooser = Problem(call, device, replace(options, cache="in-loop"))
        if chosen := choose_tile(chooser, LIBRARY):
            return problem, chosen[0].tile
        raise InputError(f"no tile of {call} fits {device.name}.")

    def _cube_tile(self, problem: Problem) -> CubeTile:
        if len(self.tile) != 3 or min(self.tile) < 1:
            raise InputError("a matmul's tile is m x k x n, such as 128x64x256.")
        m, k, n = self.tile
        if problem.rules.written:
            return cube_tile(m, k, n)
        deepest = with_depth(problem.plan().product, m, n, problem.device)
        return CubeTile((m, m), (k, max(1, deepest.k[1] // k if deepest else 1) * k), (n, n))


def _library_cores(call: Call, device: Device) -> int | None:
    """How many blocks the library launches, where profiles show its rule. It may be too many."""
    sizes, library = {x.elements for x in call.tensors} - {1}, device.library
    if not sizes or call.op.family != "elementwise":
        return None
    each = library.flat_core_elements if len(sizes) == 1 else library.broadcast_core_elements
    return ceil_div(max(sizes), each) if each else None


def _row_tile(problem: Problem) -> Shape | None:
    """The library's tile, or None if it is the best one or UB cannot hold a row."""
    pipeline, elements = problem.plan().pipeline, problem.device.library.row_tile_elements
    if (
        pipeline is None
        or not elements
        or any(a != len(pipeline.space) - 1 for a in pipeline.reduced)
    ):
        return None
    *outer, columns = pipeline.space
    rows = min(max(1, elements // columns), ceil_div(prod(outer), problem.plan().cores))
    tile = pad_rank((rows, columns), len(pipeline.space))[-len(pipeline.space) :]
    return None if problem.tile_findings(tile) else tile


@dataclass(frozen=True)
class Measurement:
    id: str
    name: str  # The op as the file calls it.
    device: str  # Empty if the file does not say.
    source: str
    measured_us: float | None
    workload: Workload | None
    skipped: str = ""  # Why there is no workload.
    off_core: str = ""  # What runs it, if the AI cores do not.
    code_age_bytes: float = inf  # In a profile: what has passed since its kernel last ran.

    def workload_on(self, device: Device) -> Workload:
        assert self.workload is not None
        options = with_code_state(self.workload.options, self.code_age_bytes, device)
        return replace(self.workload, options=options)
