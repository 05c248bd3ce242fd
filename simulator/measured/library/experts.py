"""The routing kernels of a mixture of experts."""

from __future__ import annotations

from functools import partial

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.request import Request, Rules, as_rows, shaped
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
    need(not bias or bias.shape == logits.shape[1:], f"its bias {bias} does not suit {logits}")
    request.note("experts are chosen in one round, and not first by groups")
    k, renormalise = as_rows(request.output).shape[1], score == "sigmoid"
    return request.call("moe_gating", logits, bias, k=k, score=score, renormalise=renormalise)


def _permute(request: Request) -> Workload:
    x, chosen = as_rows(request.input(0, 2)), request.input(1, 1)
    chosen = shaped(chosen, x.shape[0], -1)
    y = request.output  # It has fewer rows if some tokens are dropped.
    routed = min(routed_rows(request, chosen.elements), shaped(y, -1, x.shape[1]).shape[0])
    name = "moe_permute_quant" if x.dtype.bits > 8 >= y.dtype.bits else "moe_permute"
    return request.call(name, x, chosen, routed=routed)


def _places(request: Request, tokens: int) -> Spec:
    for x in request.tensors:
        if x.dtype.kind == "i":
            return shaped(x, tokens, -1)
    raise InputError("it has no indices")


def _unpermute(request: Request) -> Workload:
    rows = as_rows(request.input(0, 2))
    tokens = shaped(request.output, -1, rows.shape[1]).shape[0]
    places = _places(request, tokens)
    routed = routed_rows(request, places.elements)
    if any(x.elements == request.output.elements for x in request.floats[1:]):
        request.note("adding its residual costs nothing")
    if routed == places.elements:
        return request.call("moe_unpermute", rows, places, Spec(places.shape, rows.dtype))
    owners, weights = (Spec((routed,), dtype) for dtype in (DType.INT32, rows.dtype))
    few = Spec((routed, rows.shape[1]), rows.dtype)
    return request.call("moe_unpermute_few", few, owners, weights, tokens=tokens)


def _unpermute_grad(dy_place: int, request: Request) -> Workload:
    dy = as_rows(request.input(dy_place, 2))
    places = _places(request, dy.shape[0])
    rows = shaped(request.output, -1, dy.shape[1])
    return request.call("moe_unpermute_grad", dy, rows, places, Spec(places.shape, dy.dtype))


GATINGS: Rules = {
    "MoeGatingTopK": partial(_gating, "sigmoid"),
    "MoeGatingTopKSoftmax": partial(_gating, "softmax"),
}
PERMUTES: Rules = {"MoeInitRouting MoeInitRoutingQuant MoeTokenPermute": _permute}
RULES: Rules = {
    **GATINGS,
    **PERMUTES,
    "MoeTokenUnpermute MoeFinalizeRouting MoeTokenPermuteGrad MoeInitRoutingV2Grad": _unpermute,
    "MoeTokenUnpermuteGrad": partial(_unpermute_grad, 1),
    "MoeFinalizeRoutingV2Grad": partial(_unpermute_grad, 0),
}
