"""Advice on tiles that PyPTO takes, but may not compile well."""

from __future__ import annotations

from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.rules.rule import TILING_GUIDE, RuleSet

# The vendor's limit on one op. What a whole kernel costs to compile is in compiler/cost.py.
MAX_COMPILED_TILES, TILE_COUNT = 18_000, "tile_count"


class Compiled(NamedTuple):
    tiles: int  # As PyPTO counts them.
    inputs: int
    compiler_ub_bytes: int
    device: Device


COMPILE_ADVICE = RuleSet[Compiled]("Advice on compiling")


@COMPILE_ADVICE.rule(TILE_COUNT, "warning", "advice", TILING_GUIDE)
def few_enough_tiles(at: Compiled) -> str | None:
    """Tiles x (1 + inputs) stays below 18,000, or PyPTO's compile may hang."""
    if at.tiles * (1 + at.inputs) < MAX_COMPILED_TILES:
        return None
    return (
        f"{at.tiles:,} tiles x (1 + {at.inputs} inputs) reaches {MAX_COMPILED_TILES:,}, so "
        "PyPTO's compile may hang. Use a larger tile, or a pypto.loop over views."
    )


@COMPILE_ADVICE.rule("ub_reserved", "warning", "advice", "Ascend C guide")
def clear_of_reserved_ub(at: Compiled) -> str | None:
    """The footprint stays out of the top 8 KiB of UB, which CANN may keep for itself."""
    memory = at.device.memory
    if at.compiler_ub_bytes <= memory.ub_usable_bytes - memory.ub_contested_bytes:
        return None
    return (
        f"The tile takes {at.compiler_ub_bytes:,} of UB's {memory.ub_usable_bytes:,} B, and CANN "
        f"may keep the top {memory.ub_contested_bytes:,} for itself. Shrink it a little."
    )
