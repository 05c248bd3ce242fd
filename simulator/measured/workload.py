"""What a measured kernel did, in the simulator's terms."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from typing import Any, NamedTuple, cast

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.configs.system import System
from ascendsim.ops.ir.algorithm import cube_tile
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.finding import has_error
from ascendsim.ops.ir.op import Argument, find_op
from ascendsim.ops.ir.options import CubeTile, Options
from ascendsim.ops.ir.tensors import Shape, Spec, Strided, View
from ascendsim.ops.lowering.cube_candidates import with_depth
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel, collective_kernel
from ascendsim.ops.stacks.problem import OpKernel, Problem, binary_of
from ascendsim.simulator.schedule.code import with_code_state
from ascendsim.simulator.search.search import with_tile

# Where the vendor's library differs from PyPTO's defaults.
_LIBRARY_KEYWORDS: dict[str, dict[str, Any]] = {
    "rsqrt": {"precision_type": "HIGH_PRECISION"},
    "conv": {"hf32": True},  # torch_npu.npu.conv.allow_hf32 is on by default.
    "conv_input_grad": {"hf32": True},
    "conv_weight_grad": {"hf32": True},
    "gelu": {"approximate": "tanh"},  # Both forms take the same time on every measured chip.
}


class Assumption(NamedTuple):
    """What stands in for an attribute that shapes do not tell."""

    attribute: str
    text: str
    given: bool = False  # The caller supplied it.


@dataclass(frozen=True, slots=True, eq=False)
class Input(Spec):
    """One of a library kernel's inputs, in whatever shape a rule reads it."""

    place: int = 0

    def __eq__(self, other: object) -> bool:
        """Rules compare inputs with one another, wherever they stand."""
        own = self.shape, self.dtype, self.format
        return isinstance(other, Spec) and own == (other.shape, other.dtype, other.format)

    __hash__ = Spec.__hash__


@dataclass(frozen=True, slots=True)
class StridedInput(Strided):
    """An input that the kernel reads where it lies."""

    place: int = 0


@dataclass(frozen=True)
class Workload:
    """Holds nothing of the measured time, so that no prediction can read it."""

    op: str
    operands: tuple[Argument, ...]
    keywords: tuple[tuple[str, Any], ...]
    options: Options
    tile: Shape = ()  # Elements a copy, a TileShape, or a matmul's m x k x n.
    assumptions: tuple[Assumption, ...] = ()
    outputs: tuple[int | None, ...] = ()  # The place of each result, if not the same as the op's.

    @property
    def name(self) -> str:
        """For reports. An op that wraps another, given as its keyword `op`, goes by that name."""
        return str(dict(self.keywords).get("op", self.op))

    @cached_property
    def input_places(self) -> list[int | None]:
        """For each tensor of the call, which of the library kernel's inputs it is, if any."""
        call, _ = bind(find_op(self.op), self.operands, dict(self.keywords))
        return [x.place if isinstance(x, Input | StridedInput) else None for x in call.tensors]

    def reading(self, place: int, window: View) -> Workload | None:
        """With the input at `place` as `window`. None if its rule needs the elements dense."""
        operands = list(self.operands)
        for n, x in enumerate(operands):
            if isinstance(x, Input) and x.place == place:
                if x.elements != window.elements or not (view := window.reshaped(x.shape)):
                    return None
                operands[n] = StridedInput(x.shape, x.dtype, x.format, view.strides, place)
        return replace(self, operands=tuple(operands))

    def writing(self, *places: int | None) -> Workload:
        """For a kernel whose outputs stand in another order than the op's results."""
        return replace(self, outputs=places)

    @property
    def binary(self) -> Hashable:
        return binary_of(self.op, [x for x in self.operands if isinstance(x, Spec)])

    def on_links(self, system: System) -> CollectiveKernel:
        call, _ = bind(find_op(self.op), self.operands, dict(self.keywords))
        return collective_kernel(call, system, self.options)

    def kernel(self, device: Device, own_cores: bool = True) -> OpKernel:
        """Without `own_cores`, the measured core count, which suited another chip, is dropped."""
        op, options = find_op(self.op), self.options
        defaults = {} if self.tile else _LIBRARY_KEYWORDS.get(op.name, {})
        call, _ = bind(op, self.operands, dict(self.keywords) | defaults)
        available = device.cores_of("cube" if op.cube_tiled else "vector")
        # Blocks beyond the cores queue up on the same cores.
        cores = min(options.cores, available) if own_cores and options.cores else None
        problem = Problem(call, device, replace(options, cores=cores), alone=False)
        if has_error(problem.rules.call_findings):
            raise InputError(problem.rules.call_findings[0].message)
        if not self.tile:
            kernel = cast(OpKernel, with_tile(problem.kernel(None, is_free=True)))
            if kernel.tile is None:
                raise InputError(f"no tile of {call} fits {device.name}.")
            return kernel
        tile = self._cube_tile(problem) if problem.rules.on_cube else self.tile
        findings = tuple(problem.rules.tile_findings(tile))
        # A runtime's compiler has fitted the tile into UB somehow, since it was measured.
        if not (has_error(findings) or problem.program(tile).task_groups):
            findings = problem.tile_findings(tile)
        if has_error(findings):
            raise InputError(findings[0].message)
        return problem.kernel(tile)

    def _cube_tile(self, problem: Problem) -> CubeTile:
        if len(self.tile) != 3 or min(self.tile) < 1:
            raise InputError("a matmul's tile is m x k x n, such as 128x64x256.")
        m, k, n = self.tile
        if problem.rules.written:
            return cube_tile(m, k, n)
        deepest = with_depth(problem.plan().product, m, n, problem.device)
        return CubeTile((m, m), (k, max(1, deepest.k[1] // k if deepest else 1) * k), (n, n))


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
    counters_us: dict[str, float] | None = None  # How long each pipe was busy.
    timer: str = ""  # If not the profiler's. Its usual part has been taken off `measured_us`.

    def workload_on(self, device: Device) -> Workload:
        assert self.workload is not None
        options = with_code_state(self.workload.options, self.code_age_bytes, device)
        return replace(self.workload, options=options)
