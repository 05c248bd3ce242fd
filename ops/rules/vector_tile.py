"""What the hardware refuses in a vector tile."""

from __future__ import annotations

from typing import NamedTuple

from ascendsim.ops.ir.op import Term
from ascendsim.ops.ir.tensors import Shape
from ascendsim.ops.rules.rule import COMPILER, HARDWARE, RuleSet


class Buffers(NamedTuple):
    terms: list[Term]
    capacity_bytes: int


EXTENT_RULES = RuleSet[Shape]("The extents of a vector tile")
PHYSICAL_RULES = RuleSet[Buffers]("The size of a vector tile under force")


@EXTENT_RULES.rule("tile", "error", "compiler", COMPILER)
def positive_extents(tile: Shape) -> str | None:
    """Every extent is positive."""
    if min(tile, default=0) < 1:
        return f"Every extent of a tile must be at least 1, and this one is {tile}."
    return None


def total_bytes(terms: list[Term]) -> int:
    return sum(term.size_bytes for term in terms)


@PHYSICAL_RULES.rule("ub_overflow", "error", "docs", HARDWARE)
def fits_physical_ub(at: Buffers) -> str | None:
    """The simulator's own buffers, single and reused in place, fit the whole physical UB."""
    if (needed := total_bytes(at.terms)) <= at.capacity_bytes:
        return None
    return (
        f"The tile needs {needed:,} B of UB and {at.capacity_bytes:,} B exist: "
        f"{' + '.join(map(str, at.terms))}. Shrink it."
    )
