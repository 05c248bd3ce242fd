"""One call on one device with its options: which tiles pass, and the program of each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile, Options, Tile
from ascendsim.ops.ir.program import Program
from ascendsim.ops.lowering.plan import Plan
from ascendsim.ops.rules.advice import SPEED_ADVICE, Lowered
from ascendsim.ops.rules.judge import Judge, distinct
from ascendsim.ops.rules.rule import Finding, has_error
from ascendsim.ops.rules.vector_tile import PHYSICAL_RULES, Buffers


class Problem:
    def __init__(self, call: Call, device: Device, options: Options, alone: bool = True) -> None:
        """An op of a kernel is not `alone`: its own transfers and cores say nothing of speed."""
        self._alone = alone
        self.call, self.device, self.options = call, device, options
        self.rules = Judge(call, device, options.force)
        self._plans: dict[bool, Plan] = {}
        self._check_options()

    def __reduce__(self) -> tuple[object, ...]:
        return Problem, (self.call, self.device, self.options, self._alone)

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

    def plan(self, tile: Tile | None = None) -> Plan:
        """Under `force`, axes are merged unless the tile names them all."""
        rules = self.rules
        rank = len(rules.geometry.space) if rules.geometry else 0
        merge = rules.force and not rules.on_cube and (tile is None or len(tile) < rank)
        if merge not in self._plans:
            self._plans[merge] = Plan(rules.graph, self.device, self.options, merge)
        return self._plans[merge]

    def program(self, tile: Tile) -> Program:
        return self.plan(tile).lower(tile)

    def findings(self, tile: Tile | None) -> tuple[Finding, ...]:
        """On the call and the tile; advice aside."""
        return self.rules.call_findings + self.tile_findings(tile)

    def tile_findings(self, tile: Tile | None) -> tuple[Finding, ...]:
        return distinct(self._tile_findings(tile))

    def _tile_findings(self, tile: Tile | None) -> Iterator[Finding]:
        rules = self.rules
        yield from rules.tile_findings(tile)
        if not rules.force or rules.on_cube or not tile or isinstance(tile, CubeTile):
            return
        if (
            min(tile) > 0
            and not has_error(rules.call_findings)
            and (main := self.plan(tile).pipeline)
        ):
            fit = main.fit(self.plan(tile).fitted(main, tile), self.options.buffers)
            yield from PHYSICAL_RULES.apply(Buffers(main.terms(fit), main.capacity_bytes), True)

    def is_clean(self, tile: Tile) -> bool:
        """Whether `tile` draws neither an error nor a warning from a rule; advice aside."""
        return next(self._tile_findings(tile), None) is None

    def advice(self, tile: Tile, program: Program) -> tuple[Finding, ...]:
        if not program.stages:
            return ()
        if not self._alone:
            return self.rules.compile_advice(tile)
        stage = max(program.stages, key=lambda stage: (stage.unit == "cube", stage.tiles))
        at = Lowered(stage, self.device, self.options, lambda: self._most_tiles)
        return (*SPEED_ADVICE.apply(at, force=False), *self.rules.compile_advice(tile))

    @cached_property
    def _most_tiles(self) -> int:
        """How far the work can be shared out. The rows of a softmax, say, stay whole."""
        return max(stage.tiles for stage in self.program(self.rules.smallest_tile).stages)

    def refuses(self, findings: tuple[Finding, ...]) -> bool:
        return bool(findings) if self.options.strict else has_error(findings)

    def passes(self, tile: Tile | None) -> bool:
        if tile is None or self.refuses(self.findings(tile)):
            return False
        return not (self.options.strict and self.advice(tile, self.program(tile)))
