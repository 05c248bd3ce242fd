"""How a stage runs when each of its tiles is a block of a Triton launch.

Blocks are handed to the cores one after another. On its core a block starts only when the one
before it has ended, so nothing of the two overlaps.
"""

from __future__ import annotations

from dataclasses import replace

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import (
    DISPATCH,
    SCALAR,
    Buffer,
    Flag,
    Instruction,
    Operand,
    ScalarWork,
    Stage,
)


def as_blocks(stage: Stage, blocks: int, source: str = "") -> Stage:
    """With fewer `blocks` than tiles, each block loops over its share of the tiles."""
    held = Operand(len(stage.buffers), DType.INT32, ())
    # A core's turn comes again when every other has been handed a block.
    dispatch = Instruction(
        "hand out block", DISPATCH, (), held, waits=(Flag(held.buffer, "free"),), source=source,
        work=(ScalarWork("triton.dispatch_ns", min(blocks, stage.cores)),),
    )  # fmt: skip
    take = Instruction("take block", SCALAR, (held,), held, in_place=True, source=source)
    start = Instruction(
        "start block", SCALAR, (), replace(held, buffer=held.buffer + 1), source=source,
        work=(ScalarWork("triton.block_setup_ns"),),
    )  # fmt: skip
    registers = (Buffer(name, "REG", 0, (0,)) for name in ("block", "arguments"))
    stage = replace(stage, buffers=(*stage.buffers, *registers))
    return replace(stage, opening=(dispatch, take, start), opens_each_tile=blocks == stage.tiles)
