"""The kernels of DeepSeek's attention: MLA's prolog, the indexer, and sparse attention."""

from __future__ import annotations

from collections.abc import Sequence

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.tensors import Spec, with_extent
from ascendsim.simulator.measured.library.attention import cache_dtype
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    as_rows,
    as_tuple,
    read_as,
)
from ascendsim.simulator.measured.workload import Workload

# DeepSeek-V4's: its window, and its ratios in the layers that pick keys and in those that do not.
_WINDOW, _PICKED_RATIO, _PLAIN_RATIO = 128, 4, 128


def _table(extras: Sequence[Spec]) -> Spec | None:
    """Profiles may leave out absent inputs, so these are told apart by shape."""
    return next((x for x in extras if (x.dtype, len(x.shape)) == (DType.INT32, 2)), None)


def _queries(request: Request, extras: Sequence[Spec]) -> Spec:
    """As [B, S, N, D], from that or from packed tokens."""
    q, table = request.input(0, 3), _table(extras)
    if len(q.shape) == 4:
        return q
    need(len(q.shape) == 3, f"its queries must have 3 or 4 axes, and are {q}")
    listed = table or next((x for x in extras if x.dtype.kind == "i" and len(x.shape) == 1), None)
    count = min(q.shape[0], listed.shape[0] if listed else 1)  # A table may have spare rows.
    if q.shape[0] > count:
        text = f"{count:,} sequences of equal length" if count > 1 else "one sequence"
        count = int(request.assume("sequences", count, f"its packed tokens are {text}"))
        need(count <= q.shape[0], f"sequences must be at most its {q.shape[0]:,} tokens")
    return read_as(q, (count, round(q.shape[0] / count), *q.shape[1:]))


def _tokens(request: Request, q: Spec, cache: Spec, table: Spec | None) -> int:
    """Of each sequence. Unequal ones are taken at their mean."""
    need(cache.shape[-2] == 1, f"its keys must have one head, and are {cache}")
    room = cache.elements // cache.shape[-1] // q.shape[0]
    room = max(1, min(room, table.shape[1] * cache.shape[1]) if table else room)
    text = f"each sequence fills its room in the cache, {room:,} tokens"
    lengths = as_tuple(request.assume("kv_lengths", room, text))
    need(max(lengths) > 0, "the longest of kv_lengths must be 1 or more")
    return max(1, round(sum(lengths) / len(lengths)))


def _as_keys(request: Request, cache: Spec, q: Spec, tokens: int) -> Spec:
    shape = q.shape[0], tokens, 1, q.shape[3]
    return read_as(cache, shape, cache_dtype(request, cache.dtype, q.dtype))


def _as_picks(indices: Spec, q: Spec) -> Spec:
    return read_as(indices, (*q.shape[:2], indices.shape[-1]), DType.INT32)


def _sparse_flash(request: Request) -> Workload:
    """Its inputs are q, k, v and the indices; later come any table and rotary parts."""
    k, v, indices, extras = *(request.input(n, 3) for n in (1, 2, 3)), request.tensors[4:]
    q, rotary = _queries(request, extras), next((x for x in extras if x.dtype.kind == "f"), None)
    q = read_as(q, with_extent(q.shape, 3, q.shape[3] + (rotary.shape[-1] if rotary else 0)))
    keys = _as_keys(request, k, q, _tokens(request, q, k, _table(extras)))
    causal = q.shape[1] == 1 or request.assume("causal", True, "a query picks only earlier keys")
    return request.call(
        "sparse_attention", q, keys, _as_picks(indices, q), value_size=v.shape[-1], causal=causal
    )


def _shared_kv(request: Request) -> Workload:
    """After q and the window's cache come any compressed cache, indices, tables and sinks."""
    near, extras = request.input(1, 3), request.tensors[2:]
    q, many_axes = _queries(request, extras), [x for x in extras if len(x.shape) > 2]
    far = next((x for x in many_axes if x.dtype is near.dtype), None)
    indices = next((x for x in many_axes if x.dtype is DType.INT32), None)
    sinks = next((x for x in extras if x.shape == q.shape[2:3] and x.dtype.kind == "f"), None)
    tokens = max(q.shape[1], _tokens(request, q, near, _table(extras)))
    request.note(f"its window is {_WINDOW} tokens")
    recent = _as_keys(request, near, q, min(tokens, q.shape[1] + _WINDOW - 1))
    window = {"recent": recent, "window": _WINDOW, "sinks": sinks}
    if far is None:
        return request.call("sparse_attention", q, **window)
    ratio = _PICKED_RATIO if indices else _PLAIN_RATIO
    request.note(f"a compressed key stands for {ratio} tokens")
    keys = _as_keys(request, far, q, max(1, tokens // ratio))
    return request.call(
        "sparse_attention", q, keys, indices and _as_picks(indices, q), ratio=ratio, **window
    )


def _indexer(request: Request) -> Workload:
    k, weights, extras = request.input(1, 3), request.input(2, 2), request.tensors[3:]
    q = _queries(request, extras)
    shape = q.shape[0], _tokens(request, q, k, _table(extras))
    scales = Spec(shape, DType.FP16) if k.dtype.bits == 8 else None
    return request.call(
        "lightning_indexer", q, read_as(k, (*shape, k.shape[-1])), read_as(weights, q.shape[:3]),
        scales, top=request.output.shape[-1],
    )  # fmt: skip


def _prolog(request: Request) -> Workload:
    """Every version begins with x, four weights, two gammas, sin and cos."""
    x, sin, cos = (as_rows(request.input(place, 2)) for place in (0, 7, 8))
    w_dq, w_uq_qr, w_uk, w_dkv_kr = (request.input(place, 2) for place in range(1, 5))
    scaled = (x, 0), (w_dq, -1), (w_uq_qr, -1), (w_dkv_kr, -1)
    scales = (Spec((y.shape[n],), DType.FP32) if y.dtype.bits == 8 else None for y, n in scaled)
    operands = x, w_dq, w_uq_qr, w_uk, w_dkv_kr, request.input(5, 1), request.input(6, 1), cos, sin
    # The keys go to their rows of the caches.
    return request.call("mla_prolog", *operands, *scales).writing(0, 1, None, None)


RULES: Rules = {
    "SparseFlashAttention": _sparse_flash,
    "SparseAttnSharedkv": _shared_kv,
    "LightningIndexer LightningIndexerVllm LightningIndexerQuant": _indexer,
    "MlaProlog": _prolog,
}
