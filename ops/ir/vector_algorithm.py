"""An op that writes its own stage for the vector cores alone, with the tile builder.

Its tile has an extent for each axis of its geometry's space, which leaves out the axes that the
algorithm never cuts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.program import Stage
from ascendsim.ops.ir.tensors import Shape, ceil_div, clip, pad_rank, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder


@dataclass(frozen=True)
class VectorJob:
    """What a vector algorithm is asked to write."""

    node: Node
    tile: Shape
    device: Device
    cores: int
    buffers: int | None

    @staticmethod
    def of(node: Node, tile: Shape, device: Device, cores: int, buffers: int | None) -> VectorJob:
        """A longer tile is read from the front, and a shorter one stands for the last axes."""
        return VectorJob(
            node, clip(pad_rank(tile, len(node.space)), node.space), device, cores, buffers
        )

    def builder(self) -> TileBuilder:
        return TileBuilder(self.device, self.node.source, self.buffers)


@dataclass(frozen=True)
class VectorAlgorithm:
    write: Callable[[VectorJob], Stage]
    shared_out: Callable[[Node, int], Shape]  # Its tile for so many cores, if UB had no limit.
    cut_first: int = 0  # The axis that gives way first, if that does not fit.

    def default_tile(self, node: Node, device: Device, cores: int) -> Shape:
        return roomy_tile(
            self.shared_out(node, cores),
            lambda tile: self.write(VectorJob(node, tile, device, cores, 1)),
            device,
            self.cut_first,
        )


def roomy_tile(
    tile: Shape, single: Callable[[Shape], Stage], device: Device, cut_first: int = 0
) -> Shape:
    """Cuts `tile` until UB has room for a spare slot of each buffer that is
    loaded or stored. `single` writes the stage with no spare slots."""
    while max(tile) > 1:
        stage = single(tile)
        transfers = (x for x, _ in stage.instructions() if x.pipe != "VECTOR")
        shared = {flag.buffer for x in transfers for flag in x.waits}
        needed_bytes = sum(x.size_bytes * (1 + (n in shared)) for n, x in enumerate(stage.buffers))
        if needed_bytes <= device.memory.ub_usable_bytes:
            break
        pieces = ceil_div(needed_bytes, device.memory.ub_usable_bytes)
        axis = next(axis for axis in (cut_first, *range(len(tile))) if tile[axis] > 1)
        extent = ceil_div(tile[axis], pieces)
        if axis == len(tile) - 1 and extent > (unit := device.transfer.line_bytes // 2):
            extent = extent // unit * unit  # Rows of 16-bit elements then begin on a line.
        tile = with_extent(tile, axis, extent)
    return tile
