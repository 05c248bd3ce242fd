"""What the hardware refuses in a cube tile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.matmul import Sizes
from ascendsim.ops.ir.algorithm import Job
from ascendsim.ops.ir.cube import ACCUMULATOR_BYTES, capacities, fractal
from ascendsim.ops.ir.graph import Builder, Node
from ascendsim.ops.ir.op import Call, Term
from ascendsim.ops.ir.options import CubeTile, Tile
from ascendsim.ops.ir.tensors import round_up
from ascendsim.ops.ir.vector_algorithm import VectorJob
from ascendsim.ops.rules.rule import COMPILER, HARDWARE, RuleSet


class CubeTileOn(NamedTuple):
    call: Call
    sizes: Sizes
    tile: CubeTile
    device: Device

    @property
    def unit(self) -> int:
        return fractal(self.call.dtype, self.device)

    def held(self, axis: str, level: int, clipped: bool = True) -> int:
        """An extent as a buffer holds it."""
        extent = getattr(self.tile, axis)[level]
        return round_up(min(extent, getattr(self.sizes, axis)) if clipped else extent, self.unit)


LEVEL_RULES = RuleSet[CubeTile]("The levels of a cube tile")
BUFFER_RULES = RuleSet[CubeTileOn]("The buffers of a matmul's tile")


@LEVEL_RULES.rule("tile", "error", "compiler", COMPILER)
def nested_levels(tile: CubeTile) -> str | None:
    """All extents are positive, and each L1 extent is a multiple of its L0 extent."""
    for axis, (inner, outer) in zip("mkn", tile, strict=True):
        if min(inner, outer) < 1:
            return f"Every extent of a cube tile must be at least 1, and {axis} is {inner, outer}."
        if outer % inner:
            nearest = max(1, round(outer / inner)) * inner
            return (
                f"{axis}L1 = {outer} must be a multiple of {axis}L0 = {inner}, such as {nearest}."
            )
    return None


def l0_overflow(at: CubeTileOn, memory: str, clipped: bool = True) -> str | None:
    first, second = {"L0A": ("m", "k"), "L0B": ("k", "n"), "L0C": ("m", "n")}[memory]
    size = ACCUMULATOR_BYTES if memory == "L0C" else at.call.dtype.bits / 8
    rows, columns = at.held(first, 0, clipped), at.held(second, 0, clipped)
    if (needed := round(rows * columns * size)) <= (available := capacities(at.device)[memory]):
        return None
    return (
        f"{memory} needs {needed:,} B and {available:,} B are available: {first}L0 {rows} x "
        f"{second}L0 {columns} x {size:g} B, with extents padded to {at.unit}. "
        f"Shrink {first if rows >= columns else second}L0."
    )


@BUFFER_RULES.rule("l0a_overflow", "error", "compiler", COMPILER)
def fits_l0a(at: CubeTileOn) -> str | None:
    """mL0 x kL0 fits L0A. Extents are clipped to the matrix, then padded to 16 (int8: 32)."""
    return l0_overflow(at, "L0A")


@BUFFER_RULES.rule("l0b_overflow", "error", "compiler", COMPILER)
def fits_l0b(at: CubeTileOn) -> str | None:
    """kL0 x nL0 fits L0B."""
    return l0_overflow(at, "L0B")


@BUFFER_RULES.rule("l0c_overflow", "error", "compiler", COMPILER)
def fits_l0c(at: CubeTileOn) -> str | None:
    """mL0 x nL0 accumulators of 4 bytes fit L0C."""
    return l0_overflow(at, "L0C")


@BUFFER_RULES.rule("l1_overflow", "error", "compiler", COMPILER)
def fits_l1(at: CubeTileOn) -> str | None:
    """The larger of mL0 x kL1 and nL0 x kL1 fits L1. mL1 and nL1 do not count."""
    axis = "m" if at.held("m", 0) >= at.held("n", 0) else "n"
    size, available = at.call.dtype.size_bytes, at.device.memory.l1_bytes
    if (needed := at.held(axis, 0) * at.held("k", 1) * size) <= available:
        return None
    return (
        f"L1 needs {needed:,} B and {available:,} B are available: {axis}L0 {at.held(axis, 0)} x "
        f"kL1 {at.held('k', 1)} x {size} B, with extents padded to {at.unit}. Shrink kL1."
    )


Held = Mapping[str, tuple[int, list[Term]]]  # By memory, its capacity and what lies in it.
ALGORITHM_RULES = RuleSet[Held]("The tile of attention, conv, and grouped or weight-only matmul")


def algorithm_footprint(
    node: Node, tile: Tile, device: Device
) -> dict[str, tuple[int, list[Term]]]:
    """With no buffer that could be spared."""
    room, found = capacities(device) | {"UB": device.memory.ub_usable_bytes}, {}
    write = node.call.op.algorithm.write
    if isinstance(tile, CubeTile):
        stages = write(Job(node, tile, device, device.cube_cores, 1, Builder().allocate))
        stage = next(x for x in stages if x.unit == "cube")
    else:
        stage = write(VectorJob.of(node, tile, device, device.vector_cores, 1))
    for memory, capacity_bytes in room.items():
        held = (x for x in stage.buffers if x.memory == memory and x.helper < 2)
        found[memory] = (
            capacity_bytes,
            [Term(x.name, x.size_bytes * len(x.addresses)) for x in held],
        )
    return found


@ALGORITHM_RULES.rule("overflow", "error", "docs", HARDWARE)
def buffers_fit(held: Held) -> str | None:
    """The buffers that the algorithm needs fit each memory."""
    for memory, (capacity_bytes, terms) in held.items():
        if (needed := sum(term.size_bytes for term in terms)) > capacity_bytes:
            sum_text = " + ".join(map(str, terms))
            return (
                f"{memory} needs {needed:,} B ({sum_text}) of {capacity_bytes:,}. Shrink the "
                "tile, or if none fits, the head or the window."
            )
    return None
