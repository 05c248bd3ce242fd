"""The routing kernels of a mixture of experts."""

from __future__ import annotations

from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.request import Request, Rules, as_rows, need, shaped
from ascendsim.simulator.measured.workload import Workload


def routed_rows(request: Request, rows: int, groups: int | None = None) -> int:
    """Of a buffer with room for every token's every choice, those for this chip's experts.

    The attribute `routing` is what other rows of a profile show: the sizes of such buffers, the
    experts on this chip, and all experts.
    """
    buffers, local, experts = request.attributes.get("routing", ((), 0, 0))
    if rows in buffers and groups in (None, local) and local < experts:
        share = local / experts
        text = f"tokens choose evenly among {experts} experts, of which this chip has {local}"
    else:
        share, text = 1.0, "every row goes to an expert on this chip"
    return max(1, round(rows * float(request.assume("routed_share", share, text))))


def _gating(score: str, request: Request) -> Workload:
    logits, bias = as_rows(request.input(0, 1)), request.optional(1)
    bias = bias if bias and bias.dtype.kind == "f" else None
    request.note("experts are chosen in one round, and not first by groups")
    return request.call("moe_gating", logits, bias, k=as_rows(request.output).shape[1], score=score)


def _permute(request: Request) -> Workload:
    x, chosen = as_rows(request.input(0, 2)), request.input(1, 1)
    chosen = shaped(chosen, x.shape[0], -1)
    return request.call("moe_permute", x, chosen, routed=routed_rows(request, chosen.elements))


def _unpermute(request: Request) -> Workload:
    rows, tokens = as_rows(request.input(0, 2)), as_rows(request.output).shape[0]
    places = next((x for x in request.tensors if x.dtype.kind == "i"), None)
    need(places, "it has no indices")
    assert places is not None
    places, routed = shaped(places, tokens, -1), routed_rows(request, places.elements)
    if routed == places.elements:
        return request.call("moe_unpermute", rows, places, Spec(places.shape, rows.dtype))
    owners, weights = (Spec((routed,), dtype) for dtype in (DType.INT32, rows.dtype))
    few = Spec((routed, rows.shape[1]), rows.dtype)
    return request.call("moe_unpermute_few", few, owners, weights, tokens=tokens)


GATINGS: Rules = {
    "MoeGatingTopK": partial(_gating, "sigmoid"),
    "MoeGatingTopKSoftmax": partial(_gating, "softmax"),
}
PERMUTES: Rules = {"MoeInitRouting MoeTokenPermute": _permute}
RULES: Rules = {**GATINGS, **PERMUTES, "MoeTokenUnpermute MoeFinalizeRouting": _unpermute}
