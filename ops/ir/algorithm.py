"""An op that writes its own stages for core groups, with the tile builder."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ascendsim.configs.model import Device
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Picks, Region, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, clip, round_up
from ascendsim.ops.ir.tile_builder import TileBuilder


@dataclass(frozen=True)
class Job:
    """What an algorithm is asked to write."""

    node: Node
    tile: CubeTile
    device: Device
    cores: int
    buffers: int | None
    allocate: Callable[[Spec], View]  # Gives scratch in global memory.

    def builder(self) -> TileBuilder:
        return TileBuilder(self.device, self.node.source, self.buffers)


@dataclass(frozen=True)
class Algorithm:
    write: Callable[[Job], Iterable[Stage]]
    sizes: Callable[[Call], Shape]  # The lengths that a tile's m, k and n cut up.
    tiles: Callable[[Call, Device, int], Iterable[CubeTile]]  # For so many cores, likeliest first.
    candidates: int = 2  # How many of those that fit are timed, to choose one.


def spread(tensor: View, rank: int, *axes: int) -> View:
    """Laid along those axes of a space of `rank`."""
    shape, strides = [1] * rank, [0] * rank
    for axis, extent, stride in zip(axes, tensor.shape, tensor.strides, strict=True):
        shape[axis], strides[axis] = extent, stride * (extent > 1)
    return replace(tensor, shape=tuple(shape), strides=tuple(strides))


def picked(
    tensor: View,
    shape: Shape,
    strides: Shape,
    tile: Shape,
    index: Callable[..., Any],
    weights: bool = False,
    by_table: bool = False,
) -> Region:
    """A tile of `tensor` that `index` picks. For its timing, the tensor is taken to lie over the
    space with `shape` and `strides`."""
    strides = tuple(stride * (n > 1) for n, stride in zip(shape, strides, strict=True))
    view = replace(tensor, shape=shape, strides=strides)
    return Region(view, clip(tile, shape), weights=weights, picks=Picks(tensor, index, by_table))


def even_extent(length: int, most: int, unit: int) -> int:
    """The least that cuts `length` into as few pieces as `most` does."""
    return round_up(ceil_div(length, ceil_div(length, max(unit, most // unit * unit))), unit)


def cube_tile(m: int, k: int, n: int, panel: int = 0) -> CubeTile:
    return CubeTile((m, m), (k, panel or k), (n, n))
