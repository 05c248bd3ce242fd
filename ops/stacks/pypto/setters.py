"""A tile as the line of PyPTO that sets it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ascendsim.ops.ir.op import REGISTRY
from ascendsim.ops.ir.options import tile_text


def has_setter(op: str) -> bool:
    """Whether a line of PyPTO takes the op's tile as it is. conv's setter wants other extents."""
    declared = REGISTRY.get(op)
    return not (declared and declared.cube_tiled) or declared.cube_setter == "set_cube_tile_shapes"


def paste_line(tile: Sequence[Any], op: str, runtime: object = None) -> str:
    """Under Triton's runtime there is no setter, so it is the command's flag."""
    if runtime == "triton":
        return f"--{'' if isinstance(tile[0], int) else 'cube-'}tile {tile_text(tile)}"
    if isinstance(tile[0], int):
        return f"pypto.set_vec_tile_shapes({', '.join(map(str, tile))})"
    if not has_setter(op):
        return f"--cube-tile {tile_text(tile)}"
    return f"pypto.set_cube_tile_shapes({', '.join(str(list(pair)) for pair in tile)})"
