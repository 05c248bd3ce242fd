"""The algorithm that HCCL picks for a collective, as transfers on a system's links."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import log2, prod

from ascendsim.configs.system import System
from ascendsim.ops.ir.exchange import Exchange, Leg, Pattern, Tier, Transfer, rounds_of
from ascendsim.ops.ir.op import Call

_LONGEST_RING = 7
_PIPELINE_PIECES = 8
_BLOCK_BYTES = 32


def _peers(system: System, dies: int, stride: int) -> dict[str, int]:
    """For each level, how many of the group's dies are first met there.

    A group that would fill its last server only in part is spread evenly over them all.
    """
    peers, inside = {}, 1
    for name, level in system.inside_out:
        room = min(dies, level.dies // stride)
        within = next((n for n in range(room, inside, -1) if not (dies % n or n % inside)), inside)
        if within > inside:
            peers[name], inside = within - inside, within
    return peers


def _pattern(algorithm: str, groups: int) -> Pattern:
    is_power = groups.bit_count() == 1
    if algorithm == "ring" or (
        algorithm == "by count" and not is_power and groups <= _LONGEST_RING
    ):
        return "ring"
    return "halving" if is_power and algorithm != "nhr" else "nhr"


def _tiers(system: System, peers: dict[str, int]) -> Iterator[Tier]:
    """A die's peers in a tier are its counterparts in the other groups of the tier before."""
    inside = 1
    for _, group in groupby(peers, lambda x: system.levels[x].algorithm == "direct" or x):
        own = {name: peers[name] // inside for name in group}
        algorithm = system.levels[next(iter(own))].algorithm
        tier = Tier(own, "direct")
        yield tier if algorithm == "direct" else Tier(own, _pattern(algorithm, tier.dies))
        inside *= tier.dies


def _partners(tier: Tier) -> int:
    """How many dies one sends to."""
    return {"direct": tier.dies - 1, "ring": 1}.get(tier.pattern, (tier.dies - 1).bit_length())


def _leg(name: str, tier: Tier, share_bytes: float, cost: float = 1) -> Leg:
    if tier.pattern == "direct":
        rounds = [tuple(Transfer(level, n, share_bytes) for level, n in tier.peers.items())]
    else:
        (level,) = tier.peers
        sent = map(len, rounds_of(tier.pattern, tier.dies))
        rounds = [(Transfer(level, 1, shares * share_bytes),) for shares in sent]
    return Leg(f"{name}, {tier.pattern}", tuple(rounds), cost)


def _scatter(name: str, tiers: Sequence[Tier], whole_bytes: float, cost: float = 1) -> list[Leg]:
    """Each tier works on the share that the one before has left. A gather is this backwards."""
    left = (whole_bytes / prod(x.dies for x in tiers[: n + 1]) for n in range(len(tiers)))
    return [_leg(name, tier, n, cost) for tier, n in zip(tiers, left, strict=True)]


def _on_vector_cores(call: Call, system: System, share_bytes: float) -> bool:
    hccl, sums = system.hccl, "scatter" in call.op.collective.steps
    most_bytes = hccl.aiv_most_summed_share_bytes if sums else hccl.aiv_most_share_bytes
    ranks = call.keywords["dies"] * call.keywords["stride"]
    return call.keywords["aiv"] and (share_bytes <= most_bytes or ranks <= hccl.aiv_any_size_dies)


def _start_us(call: Call, system: System, share_bytes: float, peers: int) -> dict[str, float]:
    """In each step a die signals to each of its peers."""
    hccl, steps, input_bytes = system.hccl, call.op.collective.steps, call.tensors[0].size_bytes
    # Sums are made in the buffer that the peers can reach. A gather then takes them out of it, and
    # else a copy.
    staged_bytes = input_bytes + share_bytes * (steps[-1] == "scatter")
    staging_us = {"hccl.staging_gb_s": staged_bytes / hccl.staging_gb_s / 1e3}
    if _on_vector_cores(call, system, share_bytes):
        signals_us = hccl.aiv_peer_us * peers * len(steps)
        return {"hccl.aiv_start_us": hccl.aiv_start_us, "hccl.aiv_peer_us": signals_us} | staging_us
    each = "exchange_peer_us" if "exchange" in steps else "peer_us"
    signals = peers * (len(steps) if input_bytes > hccl.one_step_most_bytes else 1)
    signals_us = getattr(hccl, each) * signals
    return {"hccl.start_us": hccl.start_us, f"hccl.{each}": signals_us} | staging_us


def _routed(call: Call, system: System, peers: dict[str, int]) -> Exchange:
    (rows, chosen, *_), dies, costs = call.tensors, call.keywords["dies"], system.experts
    share_bytes = chosen.elements * rows.dtype.bytes_of(rows.shape[1]) / dies
    slowing = 1 + costs.fused_doubling_cost * log2(dies)
    start_us = {"experts.fused_start_us": slowing * costs.fused_start_us}
    copying_us = chosen.elements * rows.shape[1] / costs.fused_elements_per_ns / 1e3
    rows_us = {"experts.fused_elements_per_ns": slowing * copying_us}
    return Exchange((_leg("route", Tier(peers, "direct"), share_bytes),), start_us, 1, rows_us)


def lower(call: Call, system: System, in_a_model: bool) -> Exchange:
    does, dies, hccl = call.op.collective, call.keywords["dies"], system.hccl
    if not (peers := _peers(system, dies, call.keywords["stride"])):
        return Exchange((), {})
    if does.steps == ("route",):
        return _routed(call, system, peers)
    whole_bytes = max(call.tensors[0].size_bytes, call.op.geometry(call).outputs[0].size_bytes)
    tiers, is_large = tuple(_tiers(system, peers)), whole_bytes >= hccl.pipeline_least_bytes
    share_bytes = whole_bytes / (1 if does.steps == ("send",) else dies)
    direct = sum(map(_partners, tiers))
    start_us = _start_us(
        call, system, share_bytes, dies - 1 if "exchange" in does.steps else direct
    )
    start_us["hccl.wait_peer_us"] = hccl.wait_peer_us * direct * in_a_model
    if does.steps[0] in ("exchange", "send"):
        return Exchange((_leg(does.steps[0], Tier(peers, "direct"), share_bytes),), start_us)
    # Alone and small, a scatter begins across the servers and a gather ends there, which keeps
    # each transfer in one piece.
    inside_first = is_large or len(does.steps) > 1
    order, legs = tiers if inside_first else tiers[::-1], []
    if "scatter" in does.steps:
        # An all_reduce picks its own shares. Of others, all but the first begin off an edge.
        is_off = len(does.steps) == 1 and share_bytes % _BLOCK_BYTES
        cost = 1 + (hccl.unaligned_sum_cost - 1) * (1 - 1 / dies) * bool(is_off)
        legs += _scatter("scatter", order, whole_bytes, cost)
    if "gather" in does.steps:
        legs += reversed(_scatter("gather", order, whole_bytes))
    pieces = _PIPELINE_PIECES if is_large and len(tiers) > 1 else 1
    return Exchange(tuple(legs), start_us, pieces, None, tiers, inside_first)
