"""One op as a plain Triton kernel: a program for each tile, which loops over a reduced axis."""

from __future__ import annotations

from dataclasses import replace

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.lowering.plan import Plan
from ascendsim.ops.stacks.triton.blocks import as_blocks
from ascendsim.ops.stacks.triton.launch import MAX_BLOCKS


class TritonPlan(Plan):
    """With the option `grid`, or more tiles than a grid may have, each program loops over tiles."""

    def lower(self, tile: Tile | None = None) -> Program:
        program = super().lower(tile)
        return replace(program, stages=tuple(map(self._launched, program.stages)))

    def _launched(self, stage: Stage) -> Stage:
        blocks = self.options.grid or (stage.tiles if stage.tiles <= MAX_BLOCKS else stage.cores)
        if blocks < stage.tiles:
            cores = min(blocks, stage.cores)
            return as_blocks(replace(stage, cores=cores), cores)
        # No core keeps an operand from one block to the next.
        classes = tuple(replace(x, body=stage.prologue + x.body) for x in stage.classes)
        return as_blocks(replace(stage, prologue=(), classes=classes), stage.tiles)
