"""How attention's queries, keys and values lie. Every layout becomes [B, S, H, D].

A layout is named by its axes: Batch, Sequence, Number of heads, Depth of a head, H for N times D,
and T for the packed tokens of all sequences.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd
from typing import NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.catalogue.cube.attention_operands import MOST_HEADS
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.request import Request, as_tuple, read_as, shaped

LAYOUTS = "BSH", "BSND", "BNSD", "TND", "NTD"
LATENT = 512  # MLA's cache: a head of this size is both keys and values.
_ROTARY = 64  # The part of an MLA head that is passed apart.
_USUAL_DEPTHS = 128, 64, *range(127, 0, -1)
_DEEPEST_PLAIN_HEAD = 256
_PAGE_UNIT = 16
_MOST_DECODED = 4  # Tokens of one sequence in a step, with speculation.
_STATISTIC_LANES = 8  # Training kernels keep each row's peak and total in a block of fp32.


class Heads(NamedTuple):
    q: Spec
    k: Spec
    v: Spec


class Operands(NamedTuple):
    """As stored. Profiles may leave out absent inputs, so `extras` are told apart by shape."""

    q: Spec
    k: Spec
    v: Spec
    extras: Sequence[Spec]
    rotary: Spec | None = None  # Of the queries.

    def first(self, dtype: DType, rank: int) -> Spec | None:
        return next((x for x in self.extras if (x.dtype, len(x.shape)) == (dtype, rank)), None)


def _checked(q: Spec, k: Spec, v: Spec) -> Heads:
    fits = q.shape[::3] == k.shape[::3] and k.shape[:3] == v.shape[:3]
    need(
        fits and q.shape[2] % k.shape[2] == 0,
        f"queries of {q.shape} do not suit keys of {k.shape} and values of {v.shape}",
    )
    return Heads(q, k, v)


def _head_size(request: Request, given: Operands) -> int:
    if given.rotary and given.rotary.shape[-1] % _ROTARY == 0:
        return max(1, given.q.shape[-1] * _ROTARY // given.rotary.shape[-1])
    common = gcd(given.q.shape[-1], given.k.shape[-1])
    usual = next(n for n in _USUAL_DEPTHS if common % n == 0)
    depth = int(request.assume("head_size", usual, f"a head has {usual} elements"))
    need(common % depth == 0, f"head_size must divide {common:,}")
    return depth


def _shared_out(tokens: Spec, sequences: int) -> Spec:
    return read_as(tokens, (sequences, round(tokens.shape[0] / sequences), *tokens.shape[1:]))


def _unpacked(request: Request, given: Operands, q: Spec, k: Spec, v: Spec) -> Heads:
    """From [T, N, D]. The list of lengths shows how many there are, but not what they are."""
    lengths, most = given.first(DType.INT64, 1), min(q.shape[0], k.shape[0])
    shown = min(lengths.elements, most) if lengths else 1
    text = f"{shown:,} sequences of equal length" if shown > 1 else "one sequence"
    count = int(request.assume("sequences", shown, f"its packed tokens are {text}"))
    need(count <= most, f"sequences must be at most its {most:,} tokens")
    return _checked(*(_shared_out(x, count) for x in (q, k, v)))


def _swapped(x: Spec, axis: int) -> Spec:
    """With the next axis."""
    shape = x.shape
    return read_as(x, (*shape[:axis], shape[axis + 1], shape[axis], *shape[axis + 2 :]))


def _contiguous_as(request: Request, given: Operands, layout: str) -> Heads:
    q, k, v = given[:3]
    need(len(q.shape) == len(k.shape) == len(v.shape) == len(layout), "their ranks differ")
    if layout in ("BNSD", "NTD"):
        q, k, v = (_swapped(x, layout.index("N")) for x in (q, k, v))
    if "T" in layout:
        return _unpacked(request, given, q, k, v)
    if "H" in layout:
        depth = _head_size(request, given)
        q, k = (shaped(x, *x.shape[:2], -1, depth) for x in (q, k))
        v = shaped(v, *v.shape[:2], k.shape[2], -1)
    return _checked(q, k, v)


def _read(request: Request, layouts: Sequence[str], read: Callable[[Request, str], Heads]) -> Heads:
    """In the first of `layouts` that the shapes allow. It is an assumption if others do too."""
    readings, faults = dict[str, Heads](), []
    for layout in layouts:
        try:
            heads = read(request.trial(), layout)
        except InputError as error:
            faults.append(f"as {layout}, {error}")
            continue
        if heads.q.shape[2] <= MOST_HEADS and heads.q.shape[3] <= LATENT + _ROTARY:
            readings[layout] = heads
        else:
            faults.append(f"as {layout}, it has {heads.q.shape[2]:,} heads of {heads.q.shape[3]:,}")
    need(readings, f"its shapes fit no layout: {'; '.join(faults)}")
    layout = next(iter(readings))
    if len(set(readings.values())) > 1:
        layout = request.assume("layout", layout, f"its layout is {layout}")
        need(layout in readings, f"its layout is {' or '.join(readings)}, not {layout}")
    return read(request, layout)


def _likely_layouts(q: Spec, heads_are_longer: bool, may_be_latent: bool) -> Sequence[str]:
    if len(q.shape) == 4:
        heads_first = (q.shape[1] > q.shape[2]) == heads_are_longer
        return ("BNSD", "BSND") if heads_first else ("BSND", "BNSD")
    is_a_head = q.shape[-1] <= _DEEPEST_PLAIN_HEAD or may_be_latent
    return ("TND", "BSH") if is_a_head else ("BSH", "TND")


def contiguous(request: Request, given: Operands) -> Heads:
    q, k, result = given.q, given.k, request.output.shape
    layouts = _likely_layouts(q, False, k.shape[1] == 1)
    if len(q.shape) == len(result) == 3 and q.shape[0] != result[0] == q.shape[1]:
        layouts = "NTD", "TND"  # Either gives its result in the other.
    return _read(request, layouts, lambda own, layout: _contiguous_as(own, given, layout))


def packed(request: Request, given: Operands) -> Heads:
    """From [T, N, D] or [T, H]."""
    q, k, v = given[:3]
    if len(q.shape) == 2:
        q = shaped(q, q.shape[0], -1, _head_size(request, given))
    need(len(q.shape) == 3, f"{q} is not packed tokens")
    k = shaped(k, k.shape[0], -1, q.shape[2])
    return _unpacked(request, given, q, k, shaped(v, *k.shape[:2], -1))


def by_statistics(request: Request, given: Operands, among: Sequence[Spec]) -> Heads:
    """A training kernel's are [B, N, S, 8] or [T, N, 8], whatever its layout."""
    found = [
        x.shape[:-1]
        for x in among
        if x.dtype is DType.FP32 and len(x.shape) in (3, 4) and x.shape[-1] == _STATISTIC_LANES
    ]
    need(found, "it has no softmax statistics to tell its heads by")
    if len(found[0]) == 2:
        return packed(request, given)
    (batch, heads, queries), (q, k, v) = found[0], given[:3]
    stored, q = q.shape, shaped(q, batch, queries, heads, -1)
    if len(k.shape) == 4:
        kv_heads = min(k.shape[1:3]) if heads == queries else k.shape[1 + (stored[1] == queries)]
    else:
        kv_heads = k.shape[-1] // q.shape[3]
    k = shaped(k, batch, -1, kv_heads, q.shape[3])
    return _checked(q, k, shaped(v, *k.shape[:3], -1))


def _paged_queries(request: Request, given: Operands, layout: str, batch: int) -> Spec:
    q = given.q
    need(len(q.shape) == len(layout), f"its queries have {len(q.shape)} axes")
    if layout == "TND":
        if q.shape[0] > batch:
            request.note(f"its tokens are shared equally among {batch:,} sequences")
        return _shared_out(q, min(batch, q.shape[0]))  # A table may have spare rows.
    need(q.shape[0] == batch, f"its table of pages is for {batch:,} sequences")
    if layout == "BSH":
        need(len(given.k.shape) == 3, "its cache would have 3 axes")
        return shaped(q, *q.shape[:2], -1, _head_size(request, given))
    return _swapped(q, 1) if layout == "BNSD" else q


def _page_size(cache: Spec, q: Spec, heads_first: bool) -> int:
    """Of [blocks, page, H], [blocks, page, N, D], [blocks, N, page, D] or those in fractals."""
    shape = cache.shape
    if len(shape) != 4 or shape[3] < q.shape[3]:
        return shape[-2]
    for page, heads in (shape[2:0:-1], shape[1:3])[:: 1 if heads_first else -1]:
        if page % _PAGE_UNIT == 0 and q.shape[2] % heads == 0:
            return page
    raise InputError(f"a cache of {shape} has no pages for {q.shape[2]} heads")


def paged(request: Request, given: Operands, table: Spec, heads_first: bool) -> Heads:
    """As if the keys were contiguous, and as many as the table and the cache have room for."""
    batch, pages = table.shape

    def read(own: Request, layout: str) -> Heads:
        q = _paged_queries(own, given, layout, batch)
        page, (sequences, queries, _, depth) = _page_size(given.k, q, heads_first), q.shape
        need(len(given.k.shape) != 4 or given.k.shape[3] <= depth, "its cache has deeper heads")
        blocks, _, kv_heads, _ = shaped(given.k, given.k.shape[0], page, -1, depth).shape
        width = shaped(given.v, blocks, page, kv_heads, -1).shape[3]
        keys = max(queries, page * max(1, min(pages, blocks // sequences)))
        if "kv_lengths" in own.attributes:  # Pages may be shared, so only the table limits it.
            keys = min(page * pages, max(1, *as_tuple(own.attributes["kv_lengths"])))
        k, v = (
            read_as(x or given.k, (sequences, keys, kv_heads, n), given.k.dtype)
            for x, n in ((given.k, depth), (given.v, width))
        )
        return _checked(q, k, v)

    is_decoding = min(given.q.shape[1:3]) <= _MOST_DECODED
    layouts = _likely_layouts(given.q, is_decoding, given.q.shape[1] > 1)
    return _read(request, layouts, read)
