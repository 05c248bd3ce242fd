"""PyPTO's rules on a cube tile, beyond its fitting the buffers."""

from __future__ import annotations

from ascendsim.ops.ir.cube import ACCUMULATOR_BYTES, SCALE_BYTES, capacities
from ascendsim.ops.ir.op import Term
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.tensors import Spec, round_up
from ascendsim.ops.rules.cube_tile import CubeTileOn, fits_l1, l0_overflow
from ascendsim.ops.rules.rule import COMPILER, OP_PAGE, RuleSet

CUBE_FORM_RULES = RuleSet[CubeTile | None]("The form of a cube tile")


CUBE_RULES = RuleSet[CubeTileOn]("The size of a cube tile")


@CUBE_FORM_RULES.rule("tile", "error", "compiler", COMPILER)
def cube_tile_is_set(tile: CubeTile | None) -> str | None:
    """A cube tile is set: PyPTO has no default."""
    return "No cube tile is set, and PyPTO has no default." if tile is None else None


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
        if (fault := l0_overflow(at, memory, clipped=False)) and not l0_overflow(at, memory):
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
