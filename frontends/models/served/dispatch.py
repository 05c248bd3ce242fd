"""The three ways in which tokens get to their experts and back, and how many each expert gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import ceil, sqrt
from statistics import NormalDist
from typing import Literal, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.models.served.linear import Codes, arrived_codes, quantised
from ascendsim.models.served.peers import among
from ascendsim.models.served.writer import MOST_CAPTURED_ROWS, Pass, Tensor, Writer
from ascendsim.ops.ir.tensors import round_up

Way = Literal["all_gather", "fused", "all_to_all"]

_BUFFER_BYTES_PER_ELEMENT = 4  # Of the fused dispatch, by its README.


def way_of(w: Writer, at: Pass, experts: int, top: int) -> Way:
    """As vllm-ascend picks it for each step. A trainer always exchanges."""
    ep, rules = w.layout.ep, w.system.experts
    if ep == 1 or w.trains:
        return "all_gather" if ep == 1 else "all_to_all"
    is_short = at.rows <= MOST_CAPTURED_ROWS * (w.layout.tp if at.decodes else 1)
    if is_short and ep >= rules.fused_least_dies and experts // ep <= rules.fused_most_experts:
        return "fused"
    is_few = rules.large_steps == "all_gather on few dies" and ep <= top
    return "all_gather" if is_few or rules.large_steps == "all_gather" else "all_to_all"


def group_sizes(experts: int, top: int, tokens: int, real: int, dies: int) -> tuple[int, ...]:
    """The rows of each expert on the busiest of so many dies, for which the others wait.

    Each `real` token picks `top` at random, and all the others, which are padding, pick the same.
    The experts that get any rows share them evenly.
    """
    own, distinct = experts // dies, min(tokens, real + 1)
    # By how many standard deviations the largest of so many samples exceeds the mean, after Blom.
    excess = NormalDist().inv_cdf((dies - 0.375) / (dies + 0.25))

    def most(trials: int, chance: float) -> int:
        return round(trials * chance + excess * sqrt(trials * chance * (1 - chance)))

    rows = max(1, min(most(tokens * top, 1 / dies), tokens * min(top, own)))
    used = min(own, rows, max(ceil(top / dies), most(own, 1 - (1 - top / experts) ** distinct)))
    return (*(rows // used + (n < rows % used) for n in range(used)), *[0] * (own - used))


class Routed(NamedTuple):
    """A die's tokens, with the choices of its router."""

    x: Tensor
    chosen: Tensor
    weights: Tensor
    experts: int
    rows: int  # That its own experts get.
    codes: DType | None  # They take them quantised to this.


Compute = Callable[[Tensor | Codes], Tensor]


def _rows(x: Tensor, count: int) -> Tensor:
    return x.view(count, *x.shape[1:])


def by_permuting(w: Writer, routed: Routed, compute: Compute) -> Tensor:
    """The die has all tokens, and gives the terms of its own experts."""
    x, chosen, weights, _, rows, codes = routed
    as_int8 = codes is DType.INT8
    op = "moe_permute_quant" if as_int8 else "moe_permute"
    *given, order = w.launch(op, x, chosen, routed=rows)
    results = compute(Codes(*given) if as_int8 else given[0])
    return w("moe_unpermute", results, order.view(*chosen.shape), weights)


def by_fused_kernels(w: Writer, routed: Routed, compute: Compute) -> Tensor:
    x, chosen, weights, experts, rows, codes = routed
    needed_bytes = _BUFFER_BYTES_PER_ELEMENT * x.elements * (experts + chosen.shape[1])
    w.dispatch_buffer_bytes = max(w.dispatch_buffer_bytes, needed_bytes)
    sent = replace(x, dtype=codes or x.dtype)  # The kernel quantises what it sends.
    got = _rows(among(w, "ep", "moe_dispatch", sent, chosen, experts=experts), rows)
    results = compute(arrived_codes(w, got) if codes else got)
    back = _rows(results, chosen.elements)
    return among(w, "ep", "moe_combine", back, chosen, weights, experts=experts)


def by_exchanging(w: Writer, routed: Routed, compute: Compute) -> Tensor:
    x, chosen, weights, experts, rows, codes = routed
    sent_rows = round_up(chosen.elements, w.layout.ep)

    def exchanged(tensor: Tensor, arriving: int) -> Tensor:
        return _rows(among(w, "ep", "all_to_all", _rows(tensor, sent_rows)), arriving)

    # The host reads each expert's count, which gives the sizes of the exchange.
    among(w, "ep", "all_gather", w.fresh((experts,), DType.INT32))
    by_die, order = w.launch("moe_permute", x, chosen, routed=chosen.elements, follows_read=True)
    scales = None
    if codes is DType.INT8:
        by_die, scales = quantised(w, by_die, DType.INT8)
        scales = exchanged(scales, rows)
    got, places = exchanged(by_die, rows), None
    if experts > w.layout.ep:  # The rows arrive by sender, and are needed by expert.
        got, places = w.launch("moe_permute", got, w.given((rows, 1), chosen.dtype), routed=rows)
    results = compute(Codes(got, scales) if scales else got)
    if places:
        results = w("moe_unpermute", results, places.view(rows, 1), w.given((rows, 1)))
    back = exchanged(results, chosen.elements)
    return w("moe_unpermute", back, order.view(*chosen.shape), weights)
