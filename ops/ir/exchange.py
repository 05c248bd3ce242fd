"""A collective after lowering: what one die sends, round by round. All dies do alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ascendsim.ops.ir.program import Array

Pattern = Literal["direct", "ring", "halving", "nhr"]
# Adds up one array from each die, in the order in which the share that a die owns is summed.
Summing = Callable[[Sequence[Array], int], Array]


@dataclass(frozen=True)
class Collective:
    """What an op does between dies."""

    # In turn: "scatter" leaves each die the sum of one share, and "gather" gives all to all.
    # "exchange" sends each peer its share, "route" each token's rows, and "send" all to one die.
    steps: tuple[Literal["scatter", "gather", "exchange", "route", "send"], ...]
    # From each operand's arrays, one a die, to each die's result.
    values: Callable[[Summing, Sequence[Sequence[Array]], Mapping[str, Any]], list[Array]]
    sums: bool = False


class Transfer(NamedTuple):
    level: str
    peers: int  # It goes to so many at once.
    size_bytes: float  # To each.


class Leg(NamedTuple):
    """Rounds among the dies that one level joins, or several levels that are used at once."""

    name: str
    rounds: tuple[tuple[Transfer, ...], ...]
    cost: float = 1  # A factor on the time of its bytes.


class Tier(NamedTuple):
    """Those dies, and how they pass their shares."""

    peers: Mapping[str, int]  # By level.
    pattern: Pattern

    @property
    def dies(self) -> int:
        return 1 + sum(self.peers.values())


@dataclass(frozen=True)
class Exchange:
    legs: tuple[Leg, ...]
    start_us: Mapping[str, float]  # Before the first transfer, by the figure that causes each part.
    pieces: int = 1  # So many follow one another through the legs.
    beside_us: Mapping[str, float] | None = None  # Work of the cores while the links are busy.
    tiers: tuple[Tier, ...] = ()  # From the inside out.
    sums_inside_first: bool = True


def rounds_of(pattern: Pattern, dies: int) -> list[list[tuple[int, int]]]:
    """How one share is summed: in each round, who adds to whom, by distance from its owner.

    Every die owns a share, so a die sends as many shares in a round as that has pairs.
    """
    steps = [1 << n for n in range((dies - 1).bit_length())]
    match pattern:
        case "direct":
            return [[(n, 0) for n in range(1, dies)]]
        case "ring":
            return [[(n, (n + 1) % dies)] for n in range(1, dies)]
        case "halving":
            return [[(n + step, n) for n in range(step)] for step in reversed(steps)]
    return [[(n, n - step) for n in range(step, dies, 2 * step)] for step in steps]


def member_at(pattern: Pattern, owner: int, distance: int, dies: int) -> int:
    return owner ^ distance if pattern == "halving" else (owner + distance) % dies
