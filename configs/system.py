"""What a system of dies is. Every figure's meaning is stated here, and its value in a TOML file."""

from __future__ import annotations

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ascendsim.configs.figures import Frozen, Provenance, numbers_in

MAX_DIES = 1 << 16
_MOST_LEVELS = 8

Rate = Annotated[float, Field(ge=1e-3, le=1e9)]
Amount = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=0, le=1 << 50)]
# Of a collective. A large one spends longer on the links than on its start.
Kind = Literal["small", "large", "aiv", "unaligned"]


class Level(Frozen):
    """Groups of dies, and the links between the smaller groups inside each."""

    dies: Annotated[int, Field(ge=2, le=MAX_DIES)]  # In one group.
    # In a mesh a die has a link to each peer. Through a switch all its peers share one port.
    topology: Literal["mesh", "switch"]
    bandwidth_gb_s: Rate  # Sustained, in one direction, on one link or port.
    latency_us: Amount  # Of each round of transfers.
    # Neighbouring direct levels are used at once. By count is a ring for under 8 groups that are
    # no power of two, halving for a power of two, and else NHR.
    algorithm: Literal["direct", "ring", "halving", "nhr", "by count"] = "by count"
    port: str = ""  # The level whose port it leaves through, if not its own.


class Hccl(Frozen):
    """What the vendor's library of collectives costs besides the links."""

    start_us: Amount
    peer_us: Amount  # For each die that it talks to directly, in a scatter and again in a gather.
    one_step_most_bytes: Count  # An all_reduce of no more pays that once.
    exchange_peer_us: Amount  # The same in an all_to_all, which works through them in pairs.
    aiv_start_us: Amount  # The two for a collective that runs on the vector cores.
    aiv_peer_us: Amount
    aiv_most_share_bytes: Count  # With more for each die, it falls back to the usual way.
    aiv_most_summed_share_bytes: Count  # The same for one that sums.
    aiv_any_size_dies: Count  # Among so many neighbours it never falls back.
    wait_peer_us: Amount  # In a model, for each direct peer: the dies do not arrive together.
    staging_gb_s: Rate  # The input is first copied to a buffer that the peers can reach.
    # The factor on a transfer that adds to a share off a block's edge.
    unaligned_sum_cost: Annotated[float, Field(ge=1, le=1e3)]
    pipeline_least_bytes: Count  # From here on, pieces of a tensor use all levels at once.
    buffer_bytes: Count  # That each group of dies takes from a die's memory.


class Experts(Frozen):
    """How a server takes tokens to experts on other dies."""

    fused_least_dies: Count  # From so many, the fused dispatch and combine are used,
    fused_most_experts: Count  # with up to so many experts on a die.
    fused_start_us: Amount
    fused_elements_per_ns: Rate  # Of the tokens' copies, while the links work.
    fused_doubling_cost: Amount  # The share that both gain with each doubling of the dies.
    # For more tokens than those take. Few dies are at most as many as a token has experts.
    large_steps: Literal["all_gather", "all_to_all", "all_gather on few dies"]


class Accuracy(Frozen):
    """Measured over predicted time, for 8 in 10 of the measured collectives of one kind."""

    ops: str
    level: str  # The outermost that they crossed.
    rows: Count
    sources: Count  # Each was left out of the fit in turn. With one, a fifth of the sizes were.
    low: Rate
    high: Rate


class System(Frozen):
    name: str
    levels: dict[str, Level]
    hccl: Hccl
    experts: Experts
    accuracy: dict[Kind, Accuracy] = Field(default_factory=dict)
    provenance: dict[str, Provenance] = Field(repr=False)  # By dotted key.

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def inside_out(self) -> list[tuple[str, Level]]:
        return sorted(self.levels.items(), key=lambda item: item[1].dies)

    @property
    def dies(self) -> int:
        return max(level.dies for level in self.levels.values())

    def figures(self) -> dict[str, float]:
        """Every number, by dotted key."""
        return numbers_in(self.model_dump(exclude={"provenance", "accuracy"}))

    def is_measured(self, key: str) -> bool:
        return self.provenance[key].grade in ("measured", "fitted", "derived")

    @model_validator(mode="after")
    def _nested(self) -> Self:
        if len(self.levels) > _MOST_LEVELS:
            raise ValueError(f"a system has at most {_MOST_LEVELS} levels")
        for (inner, small), (outer, large) in pairwise(self.inside_out):
            if large.dies % small.dies or large.dies == small.dies:
                raise ValueError(
                    f"the {large.dies:,} dies of {outer} are not several groups of the "
                    f"{small.dies:,} of {inner}. Make each level's dies a multiple of the last's, "
                    f"as levels.{outer}.dies = {max(2, large.dies // small.dies) * small.dies} is"
                )
        for name, level in self.levels.items():
            if level.port and level.port not in self.levels:
                raise ValueError(f"the port of {name} names no level. Choose from {[*self.levels]}")
        return self
