"""One call on one device with its options: which tiles pass, and the program of each."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.finding import Finding, has_error
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.program import Program
from ascendsim.ops.ir.tensors import Spec, round_up
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.lowering.plan import Plan
from ascendsim.ops.rules.advice import SPEED_ADVICE, Lowered
from ascendsim.ops.rules.judge import Judge, distinct
from ascendsim.ops.rules.judgement import compiles, refuses
from ascendsim.ops.rules.vector_tile import PHYSICAL_RULES, Buffers
from ascendsim.ops.stacks.stack import stack_of


class Problem:
    def __init__(self, call: Call, device: Device, options: Options, alone: bool = True) -> None:
        """An op of a kernel is not `alone`: its own transfers and cores say nothing of speed."""
        self.alone, self.stack = alone, stack_of(options)
        self.call, self.device, self.options = call, device, options
        self.rules = (Judge if options.force else self.stack.judge_type)(call, device)
        self._plans: dict[bool, Plan] = {}
        self._programs: dict[Tile, Program] = {}
        self._check_options()

    def __reduce__(self) -> tuple[object, ...]:
        return Problem, (self.call, self.device, self.options, self.alone)

    def _check_options(self) -> None:
        unit = "cube" if self.rules.on_cube else "vector"
        available = self.device.cores_of(unit)
        if (self.options.cores or 0) > available:
            raise InputError(f"{self.device.name} has {available} {unit} cores. Ask for no more.")
        if self.options.inplace and self.rules.geometry is not None:
            output, inputs = self.rules.geometry.outputs[0], self.call.tensors[:1]
            if self.rules.on_cube or [(x.shape, x.dtype) for x in inputs] != [
                (output.shape, output.dtype)
            ]:
                raise InputError(
                    "inplace needs a vector op whose result has its first operand's shape and "
                    "dtype. Leave it out."
                )

    def under(self, options: Options) -> Problem:
        is_same = options == self.options
        return self if is_same else Problem(self.call, self.device, options, self.alone)

    def merges_axes(self, tile: Tile | None) -> bool:
        """Under `force`, axes are merged unless the tile names them all."""
        rules = self.rules
        rank = len(rules.geometry.space) if rules.geometry else 0
        return self.options.force and not rules.on_cube and (tile is None or len(tile) < rank)

    def plan(self, tile: Tile | None = None) -> Plan:
        if (merge := self.merges_axes(tile)) not in self._plans:
            given = self.rules.graph, self.device, self.options, merge
            self._plans[merge] = self.stack.plan_type(*given)
        return self._plans[merge]

    def kernel(self, tile: Tile | None, is_free: bool = False) -> OpKernel:
        call, is_sound = self.call, not has_error(self.rules.call_findings)
        return OpKernel(
            name=call.op.name, call=str(call), options=self.options,
            dataflow=Dataflow.of(self.rules.graph) if is_sound else None,
            tile=tile, merges_axes=self.merges_axes(tile), problem=self, is_free=is_free,
        )  # fmt: skip

    def program(self, tile: Tile) -> Program:
        if tile not in self._programs:
            self._programs[tile] = self.plan(tile).lower(tile)
        return self._programs[tile]

    def findings(self, tile: Tile | None) -> tuple[Finding, ...]:
        """On the call and the tile; advice aside."""
        return self.rules.call_findings + self.tile_findings(tile)

    def tile_findings(self, tile: Tile | None) -> tuple[Finding, ...]:
        return distinct(self._tile_findings(tile))

    def _tile_findings(self, tile: Tile | None) -> Iterator[Finding]:
        rules = self.rules
        yield from rules.tile_findings(tile)
        if rules.counts_ub or rules.on_cube or not tile or isinstance(tile, CubeTile):
            return
        if (
            min(tile) > 0
            and not has_error(rules.call_findings)
            and (main := self.plan(tile).pipeline)
        ):
            fit = main.fit(self.plan(tile).fitted(main, tile), self.options.buffers)
            yield from PHYSICAL_RULES.apply(Buffers(main.terms(fit), main.capacity_bytes))

    def as_written(self, tile: Tile) -> Tile | None:
        """A tile of the library's, with its rows padded as the rules want. None if they refuse."""
        if not (self.options.force or isinstance(tile, CubeTile)):
            tile = (*tile[:-1], round_up(tile[-1], self.rules.row_unit))
        return tile if self.passes(tile) and compiles(self.tile_findings(tile)) else None

    def is_clean(self, tile: Tile) -> bool:
        """Whether `tile` draws neither an error nor a warning from a rule; advice aside."""
        return next(self._tile_findings(tile), None) is None

    def advice(self, tile: Tile) -> tuple[Finding, ...]:
        program = self.program(tile)
        if not program.stages:
            return ()
        if not self.alone:
            return self.rules.compile_advice(tile)
        stage = max(program.stages, key=lambda stage: (stage.unit == "cube", stage.tiles))
        at = Lowered(stage, self.device, self.options, lambda: self._most_tiles)
        return (*SPEED_ADVICE.apply(at), *self.rules.compile_advice(tile))

    @cached_property
    def _most_tiles(self) -> int:
        """How far the work can be shared out. The rows of a softmax, say, stay whole."""
        return max(stage.tiles for stage in self.program(self.rules.smallest_tile).stages)

    def passes(self, tile: Tile | None) -> bool:
        if tile is None or refuses(self.findings(tile), self.options):
            return False
        return not (self.options.strict and self.advice(tile))


@dataclass(frozen=True, eq=False, kw_only=True)
class OpKernel(Kernel):
    """A kernel that is one call of an op."""

    is_an_op: ClassVar[bool] = True

    problem: Problem
    is_free: bool = False  # The caller left the tile to us. Until it is chosen, it is None.

    @property
    def binary(self) -> Hashable:
        return binary_of(self.name, self.problem.call.tensors)

    @property
    def known_program(self) -> Program | None:
        return self.problem.program(self.tile) if self.tile else None


def binary_of(op: str, tensors: Sequence[Spec]) -> Hashable:
    """The library has a binary for each op and dtype, and another for operands that broadcast."""
    return op, tuple(x.dtype for x in tensors), len({x.elements for x in tensors} - {1}) > 1
