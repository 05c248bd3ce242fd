"""The attention kernels, whose many layouts all become [B, S, H, D]."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.tensors import Spec, with_extent
from ascendsim.simulator.measured.library.request import Request, Rules, need, shaped
from ascendsim.simulator.measured.workload import Workload

_USUAL_HEAD = 128
_LATENT = 512  # MLA's cache: a head of this size is both keys and values.
_STATISTIC_LANES = 8  # Training kernels keep each row's peak and total in a block of fp32.

Heads = tuple[Spec, Spec, Spec]


def _causal(request: Request, q: Spec, masked: bool) -> bool:
    if q.shape[1] == 1 and "causal" not in request.attributes:
        return False
    text = "its mask is causal" if masked else "it has no mask, so it is not causal"
    return bool(request.assume("causal", masked, text))


def _has_mask(request: Request) -> bool:
    return any(x.dtype.bits == 8 and len(x.shape) > 1 for x in request.tensors[3:])


def _sequences(request: Request) -> int:
    return int(request.assume("sequences", 1, "its packed tokens are one sequence"))


def _unpacked(request: Request, tensors: Heads) -> Heads:
    """From [tokens, H, D]."""
    count = _sequences(request)
    q, k, v = (Spec((count, max(1, x.shape[0] // count), *x.shape[1:]), x.dtype) for x in tensors)
    return q, k, v


def _sized(tensors: Heads, batch: int, heads: int, queries: int, heads_first: bool) -> Heads:
    q, k, v = tensors
    q = shaped(q, batch, queries, heads, -1)
    kv_heads = k.shape[1 if heads_first else 2] if len(k.shape) == 4 else k.shape[-1] // q.shape[3]
    k = shaped(k, batch, -1, kv_heads, q.shape[3])
    return q, k, shaped(v, *k.shape[:3], -1)


def _given(request: Request, rank: int = 3) -> Heads:
    return request.input(0, rank), request.input(1, rank), request.input(2, rank)


def _by_statistics(request: Request, among: list[Spec]) -> Heads:
    """They are [B, H, Sq, 8], or [tokens, H, 8], whatever the layout."""
    tensors = _given(request)
    found = [
        x.shape for x in among if x.dtype is DType.FP32 and x.shape[-1:] == (_STATISTIC_LANES,)
    ]
    need(found and len(found[0]) in (3, 4), "it has no softmax statistics to tell its heads by")
    if len(found[0]) == 3:
        return _unpacked(request, tensors)
    batch, heads, queries, _ = found[0]
    return _sized(tensors, batch, heads, queries, tensors[0].shape[1:3] == (heads, queries))


def _forward(request: Request) -> Workload:
    q, k, v = _by_statistics(request, list(request.outputs))
    return request.call("attention", q, k, v, causal=_causal(request, q, _has_mask(request)))


def _gradient_of(request: Request, q: Spec, k: Spec, v: Spec) -> Workload:
    dy, log = shaped(request.input(3), *q.shape[:3], v.shape[3]), with_extent(q.shape, 3, 1)
    causal = _causal(request, q, _has_mask(request))
    return request.call("attention_grad", q, k, v, dy, dy, Spec(log, DType.FP32), causal=causal)


def _backward(request: Request) -> Workload:
    return _gradient_of(request, *_by_statistics(request, request.tensors[4:]))


def _plain(request: Request) -> Workload:
    q, known = request.input(0, 4), request.attributes
    others = {name: known[name] for name in ("kv_lengths", "value_size") if name in known}
    causal = _causal(request, q, False)
    return request.call(
        "attention", q, request.input(1, 4), request.optional(2), causal=causal, **others
    )


def _plain_gradient(request: Request) -> Workload:
    return _gradient_of(request, *_given(request, 4))


def _head_size(request: Request) -> int:
    return int(request.assume("head_size", _USUAL_HEAD, f"a head has {_USUAL_HEAD} elements"))


def _is_packed(q: Spec) -> bool:
    """[tokens, H, D], and not [B, S, H * D]."""
    return len(q.shape) == 3 and q.shape[2] <= _LATENT + _USUAL_HEAD


def _contiguous(request: Request, tensors: Heads) -> Heads:
    q, k, _ = tensors
    if _is_packed(q):
        return _unpacked(request, tensors)
    if len(q.shape) == 3:
        return _sized(tensors, q.shape[0], q.shape[2] // _head_size(request), q.shape[1], False)
    fits = [axis for axis in (1, 2) if q.shape[axis] % k.shape[axis] == 0]
    need(fits, f"the heads of {q.shape} are no multiple of those of {k.shape}")
    if len(fits) > 1:
        request.note("of the two middle axes, the shorter is the heads")
    axis = min(fits, key=lambda axis: k.shape[axis])
    return _sized(tensors, q.shape[0], q.shape[axis], q.shape[3 - axis], axis == 1)


def _paged(request: Request, tensors: Heads, table: Spec) -> Heads:
    """With the keys as if they were contiguous, and as many as the table and the cache allow."""
    (q, k, v), (batch, pages) = tensors, table.shape
    depth = q.shape[-1] if len(q.shape) == 4 or _is_packed(q) else _head_size(request)
    heads = q.shape[1] if _is_packed(q) else q.shape[2] // depth if len(q.shape) == 3 else 0
    q = shaped(q, batch, -1, heads or max(q.shape[1:3]), depth)
    page = max(k.shape[1:3]) if len(k.shape) == 4 else k.shape[1]
    kv_heads = shaped(k, k.shape[0], page, -1, depth).shape[2]
    keys = page * max(1, min(pages, k.shape[0] // batch))
    lengths = request.attributes.get("kv_lengths", keys)
    keys = lengths if isinstance(lengths, int) else max(lengths)
    width = prod(v.shape[1:]) // (page * kv_heads)
    k, v = (Spec((batch, keys, kv_heads, n), q.dtype) for n in (depth, width))
    return q, k, v


def _inference(request: Request) -> Workload:
    tensors, extras = _given(request), request.tensors[3:]
    table = next((x for x in extras if x.dtype is DType.INT32 and len(x.shape) == 2), None)
    q, k, v = _paged(request, tensors, table) if table else _contiguous(request, tensors)
    if tensors[1].dtype is not q.dtype:
        request.note(f"its quantised cache is read as {q.dtype}")
        k, v = (replace(x, dtype=q.dtype) for x in (k, v))
    keywords: dict[str, object] = {"causal": _causal(request, q, _has_mask(request))}
    if table or q.shape[1] < k.shape[1]:
        lengths = request.assume("kv_lengths", None, "each sequence fills its room in the cache")
        keywords["kv_lengths"] = (lengths,) if isinstance(lengths, int) else lengths
    # MLA passes the rotary part of its queries and keys apart.
    rotary = [x for x in extras if x.dtype is q.dtype and x.shape[:-1] == tensors[0].shape[:-1]]
    if rotary:
        depth = q.shape[3] + rotary[0].elements // prod(q.shape[:3])
        q, k = (replace(x, shape=with_extent(x.shape, 3, depth)) for x in (q, k))
        if v.shape[3] == _LATENT:
            return request.call("attention", q, k, **keywords, value_size=_LATENT)
    return request.call("attention", q, k, v, **keywords)


def _mla_prefill(request: Request) -> Workload:
    """Its inputs are q, q's rotary part, k, k's rotary part, v and the mask."""
    q, rotary, k, _, v = (request.input(place, 3) for place in range(5))
    depth = q.shape[2] + rotary.shape[2]
    q, k = (replace(x, shape=(*x.shape[:2], depth)) for x in (q, k))
    q, k, v = _unpacked(request, (q, k, v))
    return request.call("attention", q, k, v, causal=_causal(request, q, bool(request.optional(5))))


RULES: Rules = {
    "Attention": _plain,
    "AttentionGrad": _plain_gradient,
    "FlashAttentionScore": _forward,
    "FlashAttentionScoreGrad": _backward,
    "FusedInferAttentionScore IncreFlashAttention PromptFlashAttention": _inference,
    "PagedAttention PagedAttentionMaskNdKernel": _inference,
    "RINGMLAPrefillBF16Kernel RINGMLAPrefillKernel RingMLA": _mla_prefill,
}
