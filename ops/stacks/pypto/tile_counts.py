"""Into how many tiles PyPTO cuts an op. It compiles each of them."""

from __future__ import annotations

from math import prod

from ascendsim.ops.catalogue.cube.matmul import sizes_of
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.tensors import Shape, ceil_div


def vector_tiles(space: Shape, tile: Shape) -> int:
    return prod(map(ceil_div, space, tile))


def cube_tiles(call: Call, tile: CubeTile, in_l1: bool = False) -> int:
    """A matmul's multiplies, or with `in_l1` its loads of each operand."""
    batch, *sizes = sizes_of(call)
    return prod(batch) * prod(map(ceil_div, sizes, (tile.m[0], tile.k[in_l1], tile.n[0])))
