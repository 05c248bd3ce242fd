"""What compiling a kernel costs. PyPTO expands each op of each body into one op for each tile."""

from __future__ import annotations

from math import prod

from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.ir.trace import Kernel
from ascendsim.ops.stacks.stack import CompileCost


def _tiles(node: Node, tile: Tile | None) -> int:
    if isinstance(tile, CubeTile):
        *batch, m, n = node.space
        k = node.inputs[0].shape[-2 if node.call.keywords.get("a_trans") else -1]
        return prod(batch) * prod(map(ceil_div, (m, k, n), (pair[0] for pair in tile)))
    return prod(map(ceil_div, node.space, tile or ()))


def compile_cost(kernel: Kernel) -> CompileCost | None:
    if kernel.dataflow is None:
        return None
    nodes = (node for block in kernel.dataflow.blocks for node in block.graph.nodes)
    tile_ops = sum(_tiles(node, node.tile or kernel.tile) for node in nodes)
    return CompileCost(4 + 4e-3 * tile_ops, 400_000_000 + 150_000 * tile_ops)
