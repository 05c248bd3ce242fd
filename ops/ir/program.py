"""The tile program: loop nests of loads, computes and stores on named on-chip buffers.

A stage covers an iteration space with tiles. Every shape in it has that space's rank, with
extent 1 on the axes that a tensor does not span. Equal tiles are one class with a count and
loops are never unrolled, so a program's size does not grow with its tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.tensors import Scalar, Shape, Spec, View

Array = NDArray[Any]

# What an instruction computes, in NumPy. It sees tiles in batches: axis a of the space is axes 2a
# (which tile) and 2a + 1 (where in the tile), so that a batch stays in the tensor's memory order.
Compute = Callable[..., Any]

# The scalar unit issues a core's instructions, so none starts before the scalar work ahead of it.
SCALAR = "SCALAR"
DISPATCH = "DISPATCH"  # Not of the core: what hands it the next block of a grid.

# Hardware instructions with how often each runs.
Mix = tuple[tuple[str, float], ...]


@dataclass(frozen=True, slots=True)
class Buffer:
    """On-chip storage with one address for each slot. Slots are filled in turn."""

    name: str
    memory: str  # UB, L1, L0A, L0B, L0C, BT, FB; or REG and WORKSPACE, which have no capacity.
    size_bytes: int
    addresses: tuple[int, ...]
    helper: int = 0  # 1 or 2 if it lies in a vector core that helps a cube core.


@dataclass(frozen=True, slots=True)
class Operand:
    """A tile in a buffer. With a `frame`, it is the window at position % frame of a larger one."""

    buffer: int
    dtype: DType
    shape: Shape
    frame: Shape | None = None

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Picks:
    """Where the elements of a tile lie, if strides cannot say: in pages, groups or padding.

    `index` takes the tile's coordinates along each axis of the space. It gives an index
    into `tensor`, and which elements exist. The others are zero, or not stored.
    """

    tensor: View
    index: Callable[..., tuple[tuple[Any, ...], Any]]
    by_table: bool = False  # Such as of pages, so that neighbouring tiles lie far apart.


@dataclass(frozen=True, slots=True)
class Region:
    """A tile in global memory at the current position, or at position // `per` if that is set.

    If the view is Indexed, the instruction's reads after the first are its index tiles.
    With `picks`, the view and shape only stand for what it moves, in runs and in reuse.
    """

    view: View
    shape: Shape
    per: Shape | None = None
    weights: bool = False  # Inside a model, no earlier op has left it in L2.
    picks: Picks | None = None
    # Where the view is only one tile: all that the stage reads of the storage, or all that it
    # writes, with an axis for each of the stage's grid.
    footprint: View | None = None

    @property
    def reused(self) -> View:
        """What L2 must hold for later tiles to find it there."""
        return self.footprint or self.view

    @property
    def window(self) -> View:
        """All that it may touch."""
        return self.picks.tensor if self.picks else self.view


@dataclass(frozen=True, slots=True)
class Constant:
    """A scalar, rounded to `dtype` and then held as `held_as`."""

    value: Scalar
    dtype: DType
    held_as: DType


@dataclass(frozen=True, slots=True)
class Coordinate:
    """Each element's index along one axis of the space."""

    axis: int
    extent: int


Source = Operand | Region | Constant | Coordinate


class VectorWork(NamedTuple):
    mix: Mix
    dtype: DType
    rows: int
    columns: int
    issues: int = 1  # How many separate instructions the rows take.
    ub_accesses: int = 0  # Register loads and stores for each repeat.
    starts_function: bool = True  # False if it runs in its predecessor's register loop.


class CubeWork(NamedTuple):
    rate: str  # A key of the device's cube.macs_per_cycle.
    dtype: DType
    m: int
    k: int
    n: int
    pads_k: bool = True  # To whole fractals. If not, it stands for a step that ends on one.


class MoveWork(NamedTuple):
    """From L1 to L0. Without it, a tile's first axis is the one that is summed over."""

    k: int
    pads_k: bool = True


class ScalarWork(NamedTuple):
    figure: str  # The key of the device's time for one of them, in ns.
    times: float = 1


class Flag(NamedTuple):
    """Something to wait for: a buffer's slot has been filled, or other pipes are done with it."""

    buffer: int
    state: Literal["filled", "free"]


@dataclass(frozen=True, slots=True)
class Instruction:
    """write = compute(*reads), or with `combine`, write = combine(write, compute(*reads))."""

    name: str
    pipe: str
    reads: tuple[Source, ...]
    write: Operand | Region
    compute: Compute | None = None  # None copies.
    combine: np.ufunc | None = None
    work: tuple[VectorWork | CubeWork | MoveWork | ScalarWork, ...] = ()
    waits: tuple[Flag, ...] = ()  # Nothing else orders two pipes.
    helper: int = 0
    source: str = ""
    folds: bool = False  # It reduces a tile, for which the scalar unit has more to set up.
    lag: int = 0  # It is issued this many steps late, so that it overlaps with later steps.
    in_place: bool = False  # It writes the slot that is current, and takes no new one.
    is_a_flag: bool = False  # It only hands a buffer on, and takes no time.


@dataclass(frozen=True, slots=True)
class Loop:
    """Runs `body` at `count` positions on `axis`, `step` apart and from `start` further on."""

    axis: int
    start: int
    step: int
    count: int
    body: Body
    batchable: bool = False  # Its iterations meet only in instructions that combine.
    pipelined: bool = False  # Each iteration is a step, by which instructions lag.
    # If tiles of one class differ in how often it runs: the count at a tile's position. Then
    # `count` is their mean, which serves where equal cores are folded.
    count_at: Callable[[Sequence[int]], int] | None = None


Body = tuple[Instruction | Loop, ...]


@dataclass(frozen=True, slots=True)
class TileClass:
    """A box of equal tiles: the whole ones, or one ragged edge."""

    origin: Shape
    counts: Shape
    shape: Shape
    body: Body

    @property
    def tiles(self) -> int:
        return prod(self.counts)


@dataclass(frozen=True, slots=True)
class Stage:
    """Tiles that are independent of one another, dealt in turn to cores of one kind."""

    unit: Literal["vector", "cube"]
    cores: int
    tile: Shape
    buffers: tuple[Buffer, ...]
    classes: tuple[TileClass, ...]
    prologue: tuple[Instruction, ...] = ()  # Run once by each core: loads that every tile shares.
    band: tuple[int, int] | None = None  # (axis, tiles): see `position`.
    row_bursts: bool = False  # Rows move one by one, even where they are contiguous.
    splits_ragged_rows: bool = False  # As for a Form.
    tile_by_tile: bool = False  # Its instructions compute one tile at a time, and no batch of them.
    general: bool = False  # As for an Op.
    is_paced: bool = False  # Each multiply is set up by the library's general matmul routine.
    # What starts a block of a launch. Its scalar part waits for every pipe.
    opening: tuple[Instruction, ...] = ()
    opens_each_tile: bool = False  # If not, each core has one block, which loops over its tiles.
    grid: Shape | None = None  # How many tiles lie along each axis, if the classes are no boxes.
    timed_by_sample: bool = False  # Its tiles are long and alike, so a few stand for all.
    fed_by_helpers: bool = False  # The loads that set its pace are those of the vector cores.

    @property
    def tiles(self) -> int:
        return sum(tile_class.tiles for tile_class in self.classes)

    @property
    def counts(self) -> Shape:
        """How many tiles lie along each axis."""
        if self.grid:
            return self.grid
        last = max(self.classes, key=lambda tile_class: tile_class.origin)
        return tuple(
            o // n + c for o, n, c in zip(last.origin, self.tile, last.counts, strict=True)
        )

    def position(self, tile_class: TileClass, number: int) -> Shape:
        """Where a class's tile lies. Tiles go in row-major order, but that a band of the axis
        `band` is swept first, so that the tiles of one wave share their operands."""
        counts, index = tile_class.counts, [0] * len(self.tile)
        if self.band is not None:
            axis, width = self.band
            sweep = prod(counts[axis + 1 :])
            number, within = divmod(number, counts[axis] * sweep)
            first = within // (width * sweep) * width
            across, down = divmod(within - first * sweep, min(width, counts[axis] - first))
            number = (number * counts[axis] + first + down) * sweep + across
        for axis in reversed(range(len(counts))):
            number, index[axis] = divmod(number, counts[axis])
        steps = zip(tile_class.origin, index, self.tile, strict=True)
        return tuple(origin + i * extent for origin, i, extent in steps)

    def instructions(self) -> Iterator[tuple[Instruction, int]]:
        """Each instruction, with how often it runs on all cores together."""
        yield from walk(self.prologue, min(self.cores, self.tiles))
        for tile_class in self.classes:
            yield from walk(tile_class.body, tile_class.tiles)

    def regions(self) -> Iterator[tuple[Region, bool, int]]:
        """Each transfer's end in global memory, whether it is written, and how often."""
        for instruction, times in self.instructions():
            for source in instruction.reads:
                if isinstance(source, Region):
                    yield source, False, times
            if isinstance(instruction.write, Region):
                yield instruction.write, True, times

    def windows(self) -> list[tuple[View, bool]]:
        """What it touches in global memory, and whether it writes that."""
        return list(dict.fromkeys((x.window, writes) for x, writes, _ in self.regions()))


class TaskGroup(NamedTuple):
    """Stages whose tiles PyPTO would regroup into tasks, less the transfers that this spares."""

    stages: tuple[int, ...]
    kinds: tuple[Stage, ...]  # Of equal tasks, with a tile for each task.


@dataclass(frozen=True, slots=True)
class Program:
    """Stages that run one after another, on storages in global memory."""

    stages: tuple[Stage, ...]
    storage_bytes: tuple[int, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    notes: tuple[str, ...] = ()  # Where the lowering had to depart from what was asked.
    task_groups: tuple[TaskGroup, ...] = ()  # Only where a runtime hands out tasks.
    uncached: frozenset[int] = frozenset()  # Storages that bypass L2.
    # What atomic stores do on their way. Values run these after the others, and they take no time.
    by_atomics: tuple[Stage, ...] = ()

    @property
    def written(self) -> set[int]:
        """The storages that some instruction stores to."""
        return {
            x.view.storage for stage in self.stages for x, writes, _ in stage.regions() if writes
        }


def walk(body: Body, times: int = 1) -> Iterator[tuple[Instruction, int]]:
    """Each instruction of `body`, with how often it runs."""
    for item in body:
        if isinstance(item, Loop):
            yield from walk(item.body, times * item.count)
        else:
            yield item, times
