"""Rules on a cube tile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.matmul import Sizes
from ascendsim.ops.ir.algorithm import Job
from ascendsim.ops.ir.cube import ACCUMULATOR_BYTES, SCALE_BYTES, capacities, fractal
from ascendsim.ops.ir.graph import Builder, Node
from ascendsim.ops.ir.op import Call, Term
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.tensors import Spec, round_up
from ascendsim.ops.rules.rule import COMPILER, HARDWARE, OP_PAGE, RuleSet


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


CUBE_FORM_RULES = RuleSet[CubeTile | None]("The form of a cube tile")
CUBE_RULES = RuleSet[CubeTileOn]("The size of a cube tile")


@CUBE_FORM_RULES.rule("tile", "error", "compiler", COMPILER)
def cube_tile_is_set(tile: CubeTile | None) -> str | None:
    """A cube tile is set: PyPTO has no default."""
    return "No cube tile is set, and PyPTO has no default." if tile is None else None


@CUBE_FORM_RULES.rule("tile", "error", "compiler", COMPILER, despite_force=True)
def nested_levels(tile: CubeTile | None) -> str | None:
    """All extents are positive, and each L1 extent is a multiple of its L0 extent."""
    for axis, (inner, outer) in zip("mkn", tile or (), strict=False):
        if min(inner, outer) < 1:
            return f"Every extent of a cube tile must be at least 1, and {axis} is {inner, outer}."
        if outer % inner:
            nearest = max(1, round(outer / inner)) * inner
            return (
                f"{axis}L1 = {outer} must be a multiple of {axis}L0 = {inner}, such as {nearest}."
            )
    return None


def _misaligned(at: CubeTileOn, axis: str, unit: int) -> str | None:
    if (extent := getattr(at.tile, axis)[0]) % unit == 0:
        return None
    return (
        f"{axis}L0 = {extent} must be a multiple of {unit} for {at.call.dtype}. "
        f"Use {round_up(extent, unit)}."
    )


@CUBE_RULES.rule("alignment", "error", "compiler", COMPILER)
def aligned_k_and_n(at: CubeTileOn) -> str | None:
    """kL0 and nL0 are multiples of 16 elements and of 32 bytes."""
    return " ".join(filter(None, (_misaligned(at, axis, at.unit) for axis in "kn")))


@CUBE_RULES.rule("alignment", "error", "compiler", COMPILER)
def aligned_transposed_m(at: CubeTileOn) -> str | None:
    """With a_trans, mL0 is a multiple of 32 bytes."""
    unit = max(1, at.device.memory.block_bytes // at.call.dtype.size_bytes)
    fault = at.call.keywords["a_trans"] and _misaligned(at, "m", unit)
    return f"With a_trans, {fault}" if fault else None


@CUBE_RULES.rule("alignment", "warning", "docs", OP_PAGE)
def aligned_m(at: CubeTileOn) -> str | None:
    """The page wants mL0 aligned like the others. The compiler pads it."""
    fault = not aligned_transposed_m.broken(at) and _misaligned(at, "m", at.unit)
    return f"By matmul's page, {fault}" if fault else None


def cube_footprint(at: CubeTileOn) -> dict[str, tuple[int, list[Term]]]:
    m, k, n = (at.held(axis, 0) for axis in "mkn")
    size, room = at.call.dtype.bytes_of, capacities(at.device)
    held = {
        "L1": Term("A" if m >= n else "B", size(max(m, n) * at.held("k", 1))),
        "L0A": Term("A", size(m * k)),
        "L0B": Term("B", size(k * n)),
        "L0C": Term("C", m * n * ACCUMULATOR_BYTES),
    }
    return {memory: (room[memory], [term]) for memory, term in held.items()}


def _l0_overflow(at: CubeTileOn, memory: str, clipped: bool = True) -> str | None:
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


@CUBE_RULES.rule("l0a_overflow", "error", "compiler", COMPILER, despite_force=True)
def fits_l0a(at: CubeTileOn) -> str | None:
    """mL0 x kL0 fits L0A. Extents are clipped to the matrix, then padded to 16 (int8: 32)."""
    return _l0_overflow(at, "L0A")


@CUBE_RULES.rule("l0b_overflow", "error", "compiler", COMPILER, despite_force=True)
def fits_l0b(at: CubeTileOn) -> str | None:
    """kL0 x nL0 fits L0B."""
    return _l0_overflow(at, "L0B")


@CUBE_RULES.rule("l0c_overflow", "error", "compiler", COMPILER, despite_force=True)
def fits_l0c(at: CubeTileOn) -> str | None:
    """mL0 x nL0 accumulators of 4 bytes fit L0C."""
    return _l0_overflow(at, "L0C")


@CUBE_RULES.rule("l1_overflow", "error", "compiler", COMPILER, despite_force=True)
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


@CUBE_RULES.rule("l1_overflow", "warning", "docs", OP_PAGE)
def documented_l1_sum(at: CubeTileOn) -> str | None:
    """(mL1 + nL1) x kL1, as written, fits L1."""
    m, k, n = (at.held(axis, 1, clipped=False) for axis in "mkn")
    size, available = at.call.dtype.size_bytes, at.device.memory.l1_bytes
    if (needed := (m + n) * k * size) <= available or fits_l1.broken(at):
        return None
    return (
        f"By matmul's page, L1 needs {needed:,} B and {available:,} B are available: "
        f"(mL1 {m} + nL1 {n}) x kL1 {k} x {size} B. Shrink kL1."
    )


@CUBE_RULES.rule("l0_overflow", "warning", "docs", OP_PAGE)
def documented_l0(at: CubeTileOn) -> str | None:
    """The L0 tiles fit as written, before they are clipped to the matrix."""
    for memory in ("L0A", "L0B", "L0C"):
        if (fault := _l0_overflow(at, memory, clipped=False)) and not _l0_overflow(at, memory):
            return f"By matmul's page, which does not clip the tile, {fault}"
    return None


@CUBE_RULES.rule("table_overflow", "error", "compiler", COMPILER)
def fits_tables(at: CubeTileOn) -> str | None:
    """nL0 biases of 4 bytes fit the bias table, and nL0 scales of 8 the fixpipe's buffer."""
    room, given = (
        capacities(at.device),
        dict(zip(at.call.op.operands, at.call.arguments, strict=True)),
    )
    bias, scale, token_scale = map(given.get, ("bias", "scale", "token_scale"))
    for name, tensor, size, memory in (
        ("bias", bias, ACCUMULATOR_BYTES, "BT"),
        ("scale", None if token_scale else scale, SCALE_BYTES, "FB"),
    ):
        if isinstance(tensor, Spec) and (needed := at.held("n", 0) * size) > room[memory]:
            return (
                f"The {name} needs {needed:,} B of its table and {room[memory]:,} B are available. "
                f"Shrink nL0 to {room[memory] // size}."
            )
    return None


Held = Mapping[str, tuple[int, list[Term]]]  # By memory, its capacity and what lies in it.
ALGORITHM_RULES = RuleSet[Held]("The tile of attention, conv, and grouped or weight-only matmul")


def algorithm_footprint(
    node: Node, tile: CubeTile, device: Device
) -> dict[str, tuple[int, list[Term]]]:
    """With no buffer that could be spared."""
    room, found = capacities(device) | {"UB": device.memory.ub_usable_bytes}, {}
    job = Job(node, tile, device, device.cube_cores, 1, Builder().allocate)
    stage = next(iter(node.call.op.algorithm.write(job)))
    for memory, capacity_bytes in room.items():
        held = (x for x in stage.buffers if x.memory == memory and x.helper < 2)
        found[memory] = (
            capacity_bytes,
            [Term(x.name, x.size_bytes * len(x.addresses)) for x in held],
        )
    return found


@ALGORITHM_RULES.rule("overflow", "error", "docs", HARDWARE, despite_force=True)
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
