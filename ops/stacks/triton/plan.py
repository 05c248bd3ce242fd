"""One op as a plain Triton kernel: a program for each tile, which loops over a reduced axis."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ascendsim.ops.ir.options import Tile
from ascendsim.ops.ir.program import Program, Stage
from ascendsim.ops.ir.tensors import Shape, ceil_div
from ascendsim.ops.lowering.fusion import Fused
from ascendsim.ops.lowering.plan import Draft, Plan
from ascendsim.ops.lowering.splitting import chunk_of
from ascendsim.ops.lowering.vector import Pipeline
from ascendsim.ops.stacks.triton.blocks import as_blocks
from ascendsim.ops.stacks.triton.launch import MAX_BLOCKS


class TritonPlan(Plan):
    """With the option `grid`, or more tiles than a grid may have, each program loops over tiles."""

    def lower(self, tile: Tile | None = None) -> Program:
        self._combining: Stage | None = None
        program = super().lower(tile)
        stages, by_atomics = program.stages, tuple[Stage, ...]()
        if stages and stages[-1] is self._combining:
            stages, by_atomics = stages[:-1], stages[-1:]
        notes = program.notes
        if not self.options.grid and any(x.tiles > MAX_BLOCKS for x in stages):
            notes += (f"A grid takes at most {MAX_BLOCKS:,} tiles, so one program a core loops.",)
        stages = tuple(map(self._launched, stages))
        return replace(program, stages=stages, by_atomics=by_atomics, notes=notes)

    def _chunk(self, fused: Fused, tile: Shape) -> Shape | None:
        """Programs share a reduced axis only if there is one result, or the grid is larger."""
        counts = map(ceil_div, fused.space, tile)
        kept = prod(n for axis, n in enumerate(counts) if axis not in fused.reduced)
        is_whole = all(n == 1 for axis, n in enumerate(fused.space) if axis not in fused.reduced)
        return chunk_of(fused, tile, self.options.grid or (MAX_BLOCKS if is_whole else kept), 2)

    def _combine(self, partial_results: Pipeline, draft: Draft) -> None:
        self._lower_whole_rows(partial_results, draft)
        self._combining = draft.stages[-1]
        draft.notes.append("Programs share the reduced axis, and combine their results by atomics.")

    def _launched(self, stage: Stage) -> Stage:
        blocks = self.options.grid or (stage.tiles if stage.tiles <= MAX_BLOCKS else stage.cores)
        if blocks < stage.tiles:
            cores = min(blocks, stage.cores)
            return as_blocks(replace(stage, cores=cores), cores)
        # No core keeps an operand from one block to the next.
        classes = tuple(replace(x, body=stage.prologue + x.body) for x in stage.classes)
        return as_blocks(replace(stage, prologue=(), classes=classes), stage.tiles)
