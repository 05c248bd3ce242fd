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
from ascendsim.ops.ir.tensors import ceil_div


def as_blocks(stage: Stage, blocks: int, source: str = "") -> Stage:
    """With fewer `blocks` than tiles, each block loops over its share of the tiles."""
    held = Operand(len(stage.buffers), DType.INT32, ())
    rounds = ceil_div(stage.tiles, stage.cores)
    # Cores that keep in step stand for cores that are handed their blocks in turn.
    dispatch = Instruction(
        "hand out block", DISPATCH, (), held, waits=(Flag(held.buffer, "free"),), source=source,
        work=(ScalarWork("triton.dispatch_ns", blocks / (rounds if blocks == stage.tiles else 1)),),
    )  # fmt: skip
    take = Instruction("take block", SCALAR, (held,), held, in_place=True, source=source)
    start = Instruction(
        "start block", SCALAR, (), replace(held, buffer=held.buffer + 1), source=source,
        work=(ScalarWork("triton.block_setup_ns"),),
    )  # fmt: skip
    registers = (Buffer(name, "REG", 0, (0,)) for name in ("block", "arguments"))
    stage = replace(stage, buffers=(*stage.buffers, *registers))
    return replace(stage, opening=(dispatch, take, start), opens_each_tile=blocks == stage.tiles)
