"""The attention kernels: for training, for inference, and those of the ATB library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.catalogue.cube.attention_operands import CACHE_CODES
from ascendsim.ops.ir.tensors import Spec, broadcast, with_extent
from ascendsim.simulator.measured.library.heads import (
    LATENT,
    Heads,
    Operands,
    by_statistics,
    contiguous,
    packed,
    paged,
)
from ascendsim.simulator.measured.library.request import Request, Rules, as_tuple, read_as
from ascendsim.simulator.measured.workload import Workload


def _causal(request: Request, q: Spec, k: Spec, masked: bool) -> bool:
    if q.shape[1] == 1:  # The last query sees every key either way.
        return False
    masked &= q.shape[1] <= k.shape[1]  # A causal mask would leave the first queries no key.
    text = "its mask is causal" if masked else "it has no causal mask"
    return bool(request.assume("causal", masked, text))


def _has_mask(given: Operands, any_float: bool = False) -> bool:
    """One with a single row hides only padding. ATB's are floats, and the others' bytes."""
    return any(
        (x.dtype.bits == 8 or (any_float and x.dtype.kind == "f")) and x.shape[-2] > 1
        for x in given.extras
        if len(x.shape) > 1
    )


def _masking(request: Request, given: Operands, heads: Heads, masked: bool) -> dict[str, Any]:
    """A mask that is not causal is read in full."""
    q, k, _ = heads
    if _causal(request, q, k, masked):
        return {"causal": True}
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    masks = (
        x
        for x in given.extras
        if x.dtype.bits == 8
        and x.shape[-2:] == scores[2:]
        and broadcast([x.shape, scores]) == scores
    )
    mask = next(masks, None) if masked else None
    return {"causal": False} | ({"mask": read_as(mask, mask.shape, DType.BOOL)} if mask else {})


def _operands(request: Request, first_extra: int = 3, least_rank: int = 3) -> Operands:
    """MLA's rotary parts are neighbours among the extras: like q and k, but less deep."""
    q, k, v = (request.input(place, least_rank) for place in range(3))
    extras = [x for x in request.inputs[first_extra:] if x and x.shape]
    rotary = (
        of_q
        for of_q, of_k in pairwise(extras)
        if of_q.dtype.kind == of_k.dtype.kind == "f"
        and (of_q.shape[:-1], of_k.shape[0], len(of_k.shape))
        == (q.shape[:-1], k.shape[0], len(k.shape))
        and of_q.shape[-1] < q.shape[-1]
        and of_q.dtype.bits == 16
    )
    return Operands(q, k, v, extras, next(rotary, None))


def cache_dtype(request: Request, stored: DType, computed: DType) -> DType:
    """The nearest to that of a cache, among those that attention takes."""
    if stored.bits > 8 or computed.bits > 16:
        return computed
    codes = next(x for x in CACHE_CODES if (x.kind == "f") == (stored.kind == "f"))
    if codes is not stored:
        request.note(f"its cache of {stored} is read as {codes}")
    return codes


def _as_computed(request: Request, given: Operands, heads: Heads, has_cache: bool = False) -> Heads:
    """With any rotary parts joined on. Only a cache is left at 8 bits."""
    q, k, v = heads
    if given.rotary:
        depth = q.shape[3] + q.shape[3] * given.rotary.elements // given.q.elements
        q, k = (replace(x, shape=with_extent(x.shape, 3, depth)) for x in (q, k))
    dtype = q.dtype if q.dtype.bits > 8 else DType.FP16
    stored = cache_dtype(request, k.dtype, dtype) if has_cache else dtype
    if q.dtype is not dtype or (stored is dtype and {k.dtype, v.dtype} != {dtype}):
        request.note(
            f"its quantised {'operands' if stored is dtype else 'queries'} are read as {dtype}"
        )
    return Heads(read_as(q, q.shape, dtype), *(read_as(x, x.shape, stored) for x in (k, v)))


def _note_dropout(request: Request, given: Operands) -> None:
    if given.first(DType.UINT8, 1):
        request.note("its dropout costs nothing")


def _forward(request: Request) -> Workload:
    given = _operands(request)
    heads = _as_computed(request, given, by_statistics(request, given, request.outputs))
    _note_dropout(request, given)
    masking = _masking(request, given, heads, _has_mask(given))
    return request.call("attention", *heads, **masking).writing(-1)  # After its statistics.


def _gradient_of(request: Request, given: Operands, heads: Sequence[Spec]) -> Workload:
    q, k, v = heads
    dy = read_as(request.optional(3) or q, with_extent(q.shape, 3, v.shape[3]), q.dtype)
    log = Spec(with_extent(q.shape, 3, 1), DType.FP32)
    causal = _causal(request, q, k, _has_mask(given))
    return request.call("attention_grad", q, k, v, dy, Spec(dy.shape, dy.dtype), log, causal=causal)


def _backward(request: Request) -> Workload:
    given = _operands(request, first_extra=4)
    heads = _as_computed(request, given, by_statistics(request, given, given.extras))
    _note_dropout(request, given)
    return _gradient_of(request, given, heads)


def _plain(request: Request) -> Workload:
    """Its inputs are q, k, v and a mask, which is read as bytes whatever its dtype."""
    q, k, mask, known = (
        request.input(0, 4),
        request.input(1, 4),
        request.optional(3),
        request.attributes,
    )
    others = {x: known[x] for x in ("kv_lengths", "value_size", "window") if x in known}
    if mask:
        others["mask"] = read_as(mask, mask.shape, DType.BOOL)
    causal = _causal(request, q, k, False)
    return request.call("attention", q, k, request.optional(2), causal=causal, **others)


def _plain_gradient(request: Request) -> Workload:
    given = _operands(request, first_extra=4, least_rank=4)
    return _gradient_of(request, given, given[:3])


def _kv_lengths(request: Request, k: Spec) -> tuple[int, ...] | None:
    batch, keys = k.shape[:2]
    text = f"each sequence fills its room in the cache, {keys:,} tokens"
    if (given := request.assume("kv_lengths", None, text)) is None:
        return None
    lengths = as_tuple(given)
    need(len(lengths) in (1, batch), f"kv_lengths must be one number, or one for each of {batch:,}")
    need(0 < max(lengths) <= keys, f"the longest of kv_lengths must be from 1 to {keys:,}")
    return lengths


def _attend(
    request: Request, given: Operands, heads: Heads, masked: bool, is_paged: bool = False
) -> Workload:
    q, k, v = heads = _as_computed(request, given, heads, has_cache=True)
    keywords = _masking(request, given, heads, masked)
    if is_paged or q.shape[1] < k.shape[1]:
        keywords["kv_lengths"] = _kv_lengths(request, k)
    if v.shape[3] >= LATENT < k.shape[3]:
        return request.call("attention", q, k, **keywords, value_size=LATENT)
    return request.call("attention", q, k, v, **keywords)


def _inference(request: Request) -> Workload:
    given = _operands(request)
    for first, second in pairwise(given.extras):
        like_keys = first.shape[-1] == given.k.shape[-1] and len(first.shape) == len(given.k.shape)
        is_prefix = first == second and like_keys and first.dtype is given.k.dtype
        need(not is_prefix, "a shared prefix, or a list of keys, is not modelled")
    table = given.first(DType.INT32, 2)
    heads = paged(request, given, table, heads_first=True) if table else contiguous(request, given)
    return _attend(request, given, heads, _has_mask(given), bool(table))


def _atb(request: Request, given: Operands) -> Workload:
    table = given.first(DType.INT32, 2)
    heads = paged(request, given, table, heads_first=False) if table else packed(request, given)
    return _attend(request, given, heads, _has_mask(given, any_float=True), bool(table))


def _atb_paged(request: Request) -> Workload:
    given = _operands(request)
    need(given.first(DType.INT32, 2), "it has no table of pages")
    return _atb(request, given)


def _atb_prefill(request: Request) -> Workload:
    return _atb(request, _operands(request, least_rank=2))


def _mla_prefill(request: Request) -> Workload:
    """Its inputs are q, q's rotary part, k, k's rotary part, v and the mask."""
    q, rotary, k, _, v = (request.input(place, 2) for place in range(5))
    return _atb(request, Operands(q, k, v, request.tensors[5:], rotary))


def _mla_decode(request: Request) -> Workload:
    """Its inputs are q, q's rotary part, their two caches, and the table."""
    q, rotary, cache = (request.input(place, 3) for place in range(3))
    given = Operands(q, cache, cache, request.tensors[4:], rotary)
    need(given.first(DType.INT32, 2), "it has no table of pages")
    return _atb(request, given)


def _mla_in_one_cache(request: Request) -> Workload:
    return _atb_paged(replace(request, inputs=[*request.inputs[:2], *request.inputs[1:]]))


RULES: Rules = {
    "Attention": _plain,
    "AttentionGrad": _plain_gradient,
    "FlashAttentionScore": _forward,
    "FlashAttentionScoreGrad": _backward,
    "FusedInferAttentionScore IncreFlashAttention PromptFlashAttention": _inference,
    "PagedAttention PagedAttentionMaskNdKernel PagedAttentionDecoderNzMaskKernel": _atb_paged,
    "UnpadFlashAttentionNdKernel UnpadFlashAttentionBF16NdKernel": _atb_prefill,
    "RINGMLAPrefillBF16Kernel RINGMLAPrefillKernel RingMLA": _mla_prefill,
    "MLAPrefillBF16Kernel MLAPrefillKernel": _mla_prefill,
    "MLAKernel": _mla_decode,
    "PagedMultiLatentAttentionCombineCacheMaskNdKernel": _mla_in_one_cache,
}
