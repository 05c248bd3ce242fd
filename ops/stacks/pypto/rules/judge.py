"""PyPTO's rules on one call, on top of the hardware's."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.op import Objection
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.rules.cube_tile import Held
from ascendsim.ops.rules.judge import Judge
from ascendsim.ops.rules.operands import CallOn
from ascendsim.ops.rules.vector_tile import total_bytes
from ascendsim.ops.stacks.pypto.rules.advice import COMPILE_ADVICE, Compiled, few_enough_tiles
from ascendsim.ops.stacks.pypto.rules.cube_tile import CUBE_FORM_RULES, CUBE_RULES, cube_footprint
from ascendsim.ops.stacks.pypto.rules.operands import NODE_RULES, PAGE_RULES
from ascendsim.ops.stacks.pypto.rules.vector_tile import (
    FORM_RULES,
    VECTOR_RULES,
    TileForm,
    VectorTileOn,
    hungriest,
)
from ascendsim.ops.stacks.pypto.tile_counts import cube_tiles, vector_tiles


class PyptoJudge(Judge):
    counts_ub = True

    @cached_property
    def on_cube(self) -> bool:
        return self.call.op.cube_tiled

    @cached_property
    def _own_units(self) -> Shape:
        compiler = self.call.op.compiler
        has_units = self.geometry and compiler and compiler.tile_units
        return has_units(self.call) if has_units else ()

    def _call_findings(self, at: CallOn) -> Iterator[Finding]:
        yield from super()._call_findings(at)
        yield from PAGE_RULES.apply(at)
        for at_node in [CallOn(*node, self.device) for node in self._nodes] or [at]:
            yield from NODE_RULES.apply(at_node)

    def _heeds(self, objection: Objection) -> bool:
        return True

    def tile_findings(self, tile: Tile | None) -> Iterator[Finding]:
        physical = list(super().tile_findings(tile))
        if self.on_cube:
            yield from CUBE_FORM_RULES.apply(tile if isinstance(tile, CubeTile) else None)
            if at := self._on_matmul(tile):
                yield from CUBE_RULES.apply(at)
            yield from physical
            return
        assert not isinstance(tile, CubeTile)
        founding = self.call.op.page.founding
        rank = len(self.geometry.space) if self.geometry else len(tile or ())
        form = [*physical, *FORM_RULES.apply(TileForm(tile, rank), founding)]
        yield from form
        if tile is not None and all(finding.basis != "compiler" for finding in form):
            for at_node in self._vector_tiles(tile):
                yield from VECTOR_RULES.apply(at_node, founding)

    def _vector_tiles(self, tile: Shape) -> Iterator[VectorTileOn]:
        for call, geometry in () if self.written else self._nodes:
            space = geometry.space or (1,)
            if len(tile) >= len(space):
                yield VectorTileOn(call, space, geometry.reduced, tile[: len(space)], self.device)

    def compiler_footprint(self, tile: Tile | None) -> Held:
        if at := self._on_matmul(tile):
            return cube_footprint(at)
        if isinstance(tile, CubeTile):
            return self._held(tile) if self.written and min(map(min, tile)) > 0 else {}
        if self.written and not self.on_cube:
            return {"UB": self._held(tile)["UB"]} if tile and min(tile) > 0 else {}
        held = list(map(hungriest, self._vector_tiles(tile))) if tile and min(tile) > 0 else []
        room_bytes = self.device.memory.ub_usable_bytes
        return {"UB": (room_bytes, max(held, key=total_bytes))} if held else {}

    def _compiled(self, tile: Tile, ub_bytes: int = 0) -> Compiled | None:
        """None for an op that PyPTO does not cut into such tiles."""
        if isinstance(tile, CubeTile):
            if self._sizes is None:
                return None
            tiles = cube_tiles(self.call, tile)
        elif self.geometry is None or self.written:
            return None
        else:
            tiles = vector_tiles(self.geometry.space, tile)
        return Compiled(tiles, len(self.call.tensors), ub_bytes, self.device)

    def is_too_many(self, tile: Tile) -> bool:
        return bool((at := self._compiled(tile)) and few_enough_tiles.broken(at))

    def compile_advice(self, tile: Tile) -> tuple[Finding, ...]:
        held = () if isinstance(tile, CubeTile) else map(hungriest, self._vector_tiles(tile))
        at, op = self._compiled(tile, max(map(total_bytes, held), default=0)), self.call.op
        found = list(COMPILE_ADVICE.apply(at)) if at else []
        if op.page.tile_faults and self.geometry and not isinstance(tile, CubeTile):
            faults = op.page.tile_faults(self.call, tile[: len(self.geometry.space)])
            found += [Finding("tile", "warning", "docs", fault, op.name) for fault in faults]
        return tuple(found)
