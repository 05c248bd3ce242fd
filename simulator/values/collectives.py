"""The values of a collective. Sums are rounded at each step, in the order of its algorithm."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from ascendsim.ops.ir.exchange import Exchange, member_at, rounds_of
from ascendsim.ops.ir.program import Array
from ascendsim.ops.stacks.hccl.stack import CollectiveKernel


def _summed(exchange: Exchange, parts: Sequence[Array], owner: int) -> Array:
    tiers = exchange.tiers
    # An axis for each tier, the outermost first, as the ranks are numbered.
    held = np.stack(parts).reshape(*(x.dies for x in reversed(tiers)), *parts[0].shape)
    places = range(len(tiers))
    for place in places if exchange.sums_inside_first else reversed(places):
        tier, axis = tiers[place], len(tiers) - 1 - place
        own = owner // prod(x.dies for x in tiers[:place]) % tier.dies
        members = [member_at(tier.pattern, own, n, tier.dies) for n in range(tier.dies)]
        sums = [held.take([member], axis) for member in members]
        for pairs in rounds_of(tier.pattern, tier.dies):
            for source, target in pairs:
                sums[target] = sums[target] + sums[source]
        held = sums[0]
    return held.reshape(parts[0].shape)


def collective_results(kernel: CollectiveKernel, arrays: Sequence[Array]) -> list[Array]:
    """`arrays` are each operand's in turn, one a die."""
    call, dies = kernel.op_call, kernel.op_call.keywords["dies"]
    given = [arrays[start : start + dies] for start in range(0, len(arrays), dies)]
    with np.errstate(over="ignore", invalid="ignore"):
        results: list[Array] = call.op.collective.values(
            partial(_summed, kernel.exchange), given, call.keywords
        )
    return results
