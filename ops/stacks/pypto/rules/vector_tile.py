"""PyPTO's rules on a vector TileShape."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ascendsim.configs.model import Device
from ascendsim.ops.ir.op import Call, Footprint, Term
from ascendsim.ops.ir.tensors import Shape, round_up
from ascendsim.ops.rules.rule import COMPILER, OP_PAGE, TILING_GUIDE, RuleSet
from ascendsim.ops.rules.vector_tile import total_bytes

DOCUMENTED_REDUCTION_BYTES = 64 * 1024


class TileForm(NamedTuple):
    tile: Shape | None
    rank: int


class VectorTileOn(NamedTuple):
    call: Call
    space: Shape
    reduced: Shape
    tile: Shape  # As written, with the rank of the space.
    device: Device


FORM_RULES = RuleSet[TileForm]("The form of a vector tile")
VECTOR_RULES = RuleSet[VectorTileOn]("The size of a vector tile (each op of a composite)")


@FORM_RULES.rule("tile", "error", "compiler", COMPILER)
def tile_is_set(at: TileForm) -> str | None:
    """A TileShape is set: PyPTO has no default."""
    return "No TileShape is set, and PyPTO has no default." if at.tile is None else None


@FORM_RULES.rule("tile_rank", "error", "compiler", COMPILER)
def enough_extents(at: TileForm) -> str | None:
    """The tile has an extent for each axis of the output (of the input, for a reduction)."""
    if at.tile and len(at.tile) < at.rank:
        return f"The tile {at.tile} needs an extent for each of the {at.rank} axes."
    return None


@FORM_RULES.rule("tile_rank", "warning", "docs", OP_PAGE)
def no_spare_extents(at: TileForm) -> str | None:
    """The tile has no more extents than that. The compiler reads the leading ones."""
    if at.tile and len(at.tile) > max(at.rank, 1):
        return (
            f"The tile {at.tile} must have the tensor's rank, {at.rank}. "
            f"The compiler would read only {at.tile[: at.rank]}."
        )
    return None


def hungriest(at: VectorTileOn) -> list[Term]:
    """What the compiler holds in UB for the op's hungriest instruction."""
    if at.call.op.compiler is None:
        return []
    clipped = tuple(map(min, at.tile, at.space))
    footprint = Footprint(at.call, at.space, at.reduced, clipped, at.device)
    return max(at.call.op.compiler.footprint(footprint), key=total_bytes)


def _which_to_shrink(at: VectorTileOn, needed: int, available: int) -> str:
    clipped = tuple(map(min, at.tile, at.space))
    enough = [axis for axis, extent in enumerate(clipped) if extent * available >= needed]
    axis = enough[0] if enough else clipped.index(max(clipped))
    return f"Shrink axis {axis}, now {at.tile[axis]}."


@VECTOR_RULES.rule("ub_overflow", "error", "compiler", COMPILER)
def fits_ub(at: VectorTileOn) -> str | None:
    """The hungriest instruction's buffers fit UB. The tile is clipped to the tensor, rows are
    padded to 32 bytes, some types are promoted to fp32, and exactly full passes."""
    terms, available = hungriest(at), at.device.memory.ub_usable_bytes
    if (needed := total_bytes(terms)) <= available:
        return None
    return (
        f"{at.call.op.name} needs {needed:,} B of UB and {available:,} B are available: "
        f"{' + '.join(map(str, terms))}. {_which_to_shrink(at, needed, available)}"
    )


@VECTOR_RULES.rule("ub_overflow", "warning", "docs", OP_PAGE)
def documented_ub_formula(at: VectorTileOn) -> str | None:
    """The page's formula, on the tile as written, stays strictly below UB. For bitwise_xor that
    is three buffers."""
    formula, available = at.call.op.page.ub_bytes, at.device.memory.ub_usable_bytes
    if formula is None:
        return None
    needed, parts = formula(at.call, at.tile, at.device)
    if needed < available:
        return None
    return (
        f"By its page, {at.call.op.name} needs {needed:,} B for the tile {at.tile}, which must "
        f"stay below UB's {available:,} B: {parts}."
    )


@VECTOR_RULES.rule("alignment", "error", "docs", "PyPTO 9.2's source")
def whole_units(at: VectorTileOn) -> str | None:
    """quant_mx's tile holds whole rows in performance mode, and multiples of 64 on axis -2."""
    compiler = at.call.op.compiler
    units = compiler.tile_units(at.call) if compiler and compiler.tile_units else ()
    for axis, (extent, unit) in enumerate(zip(at.tile, units, strict=False)):
        if extent % unit:
            return (
                f"{at.call.op.name} needs axis {axis} of the tile in multiples of {unit}"
                f"{', which is the whole axis' * (unit == at.space[axis])}. "
                f"Use {round_up(extent, unit)}, not {extent}."
            )
    return None


@VECTOR_RULES.rule("alignment", "error", "compiler", COMPILER)
def whole_bytes(at: VectorTileOn) -> str | None:
    """With a uint8 condition, the last extent of where's tile, as written, is a multiple of 8."""
    compiler = at.call.op.compiler
    return compiler.tile_fault(at.call, at.tile) if compiler and compiler.tile_fault else None


def _unaligned(at: VectorTileOn) -> str | None:
    size, block = at.call.dtype.size_bytes, at.device.memory.block_bytes
    if at.tile[-1] * size % block == 0:
        return None
    return (
        f"a multiple of {block} B, and {at.tile[-1]} {at.call.dtype} elements are "
        f"{at.tile[-1] * size} B. Use {round_up(at.tile[-1], max(1, block // size))}."
    )


def _reduces_rows(at: VectorTileOn) -> bool:
    return at.call.op.family == "reduction" and len(at.space) - 1 in at.reduced


@VECTOR_RULES.rule("alignment", "warning", "compiler", COMPILER)
def aligned_reduction(at: VectorTileOn) -> str | None:
    """A reduction over the last axis needs a last extent of whole 32-byte blocks, as written.
    PyPTO 9.2 has lifted this."""
    fault = _reduces_rows(at) and _unaligned(at)
    return (
        f"To reduce the last axis, PyPTO 0.2.0 needs a last extent that is {fault}"
        if fault
        else None
    )


@VECTOR_RULES.rule("alignment", "warning", "docs", TILING_GUIDE)
def aligned_rows(at: VectorTileOn) -> str | None:
    """The last extent is whole 32-byte blocks. The compiler only pads."""
    fault = not _reduces_rows(at) and _unaligned(at)
    return f"PyPTO's guide wants the tile's last extent to be {fault}" if fault else None


@VECTOR_RULES.rule("ub_overflow", "warning", "docs", OP_PAGE)
def reduction_within_64_kb(at: VectorTileOn) -> str | None:
    """A reduction's tile, as written, is at most 64 KB."""
    size_bytes = prod(at.tile) * at.call.dtype.size_bytes
    if at.call.op.family != "reduction" or size_bytes <= DOCUMENTED_REDUCTION_BYTES:
        return None
    return (
        f"{at.call.op.name}'s page limits a tile to {DOCUMENTED_REDUCTION_BYTES:,} B, and "
        f"{at.tile} in {at.call.dtype} takes {size_bytes:,} B."
    )
