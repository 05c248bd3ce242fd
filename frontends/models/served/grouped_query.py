"""Grouped-query attention, over all keys, a sliding window or fixed chunks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.served.linear import joined, linear
from ascendsim.models.served.peers import among, gathered, summed
from ascendsim.models.served.writer import PAGE_TOKENS, Pass, Tensor, Writer

_FUSED_HEAD = 128  # The server's compiler joins the norms and the rope only for such heads.


def cached(w: Writer, at: Pass, *new: Tensor) -> None:
    """Writes the new tokens' rows to their pages. An 8-bit cache has static scales."""
    if w.trains:
        return
    rows = [x.view(at.rows, -1) for x in new]
    if w.precision.cache is not w.dtype:
        rows = [_narrowed(w, x) for x in rows]
    w.launch("cache_tokens", w.given((at.rows,), DType.INT32), *rows)


def _narrowed(w: Writer, x: Tensor) -> Tensor:
    by_channel = w.given((1, x.shape[1]))
    x = w("round", w("add", w("mul", x, by_channel), by_channel))
    return w("cast", w("clip", x, -128, 127), out_dtype=w.precision.cache)


def cache_scales(w: Writer, cache: Tensor) -> Tensor | None:
    return None if cache.dtype is w.dtype else w.given(cache.shape[2:])


@dataclass(frozen=True, kw_only=True)
class GroupedQuery:
    module: ClassVar[str] = "self_attn"

    heads: int
    kv_heads: int
    depth: int
    rotary: int  # How many columns of a head are turned.
    window: int | None = None
    chunk: int | None = None  # A query sees only the keys of its own chunk.
    norms: Literal["", "each head", "all heads"] = ""  # Of q and k.
    norms_values: bool = False
    keys_are_values: bool = False  # One matrix gives both, which are then cached apart.
    gated: bool = False
    qkv_bias: bool = False
    output_bias: bool = False

    def cuts(self) -> list[Cut]:
        return [Cut("query heads", self.heads), Cut("KV heads", self.kv_heads, may_be_copied=True)]

    def shard(self, tp: int) -> GroupedQuery:
        return replace(self, heads=self.heads // tp, kv_heads=max(1, self.kv_heads // tp))

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        width, kv_width = self.heads * self.depth, self.kv_heads * self.depth
        columns = {"q_proj": width * (1 + self.gated), "k_proj": kv_width}
        columns["v_proj"] = kv_width * (not self.keys_are_values)
        q, k, v, *gate = self._split(w, joined(w, gathered(w, x), columns, self.qkv_bias), at)
        with w.between_graphs():
            cached(w, at, k, v)
            mixed = w.fresh((at.rows, width))
            self._attend(w, at, q, k, v, mixed)
        if gate:
            mixed = w("mul", mixed, w("sigmoid", gate[0].view(at.rows, width)))
        return summed(w, linear(w, mixed, "o_proj", x.shape[1], self.output_bias))

    def _split(self, w: Writer, qkv: Tensor, at: Pass) -> tuple[Tensor, ...]:
        """q, k and v after their norms and the rope, and any gate."""
        rows, kv_width = at.rows, self.kv_heads * self.depth
        angles = w.given((rows, max(1, self.rotary // 2)))
        is_fused = self.gated or (w.captures and self.depth == _FUSED_HEAD and w.dtype.bits == 16)
        is_fused = is_fused and not (self.norms_values or w.trains)
        if self.rotary and self.norms == "each head" and is_fused:
            gammas = (w.weight(name, self.depth) for name in ("q_norm", "k_norm"))
            return w.launch(
                "qk_norm_rope", qkv, *gammas, angles, angles, triton=True,
                heads=self.heads, kv_heads=self.kv_heads, gated=self.gated,
            )  # fmt: skip
        q, k, v = (w.columns(qkv, n) for n in (self.heads * self.depth, kv_width, kv_width))
        if self.norms == "all heads":
            among(w, "tp", "all_reduce", w.fresh((rows, 2), DType.FP32))  # Their sums of squares.
        if self.norms:
            each = self.depth if self.norms == "each head" else None
            q, k = w.norm(q, "q_norm", each), w.norm(k, "k_norm", each)
        if self.norms_values:
            v = w("rms_norm", v.view(-1, self.depth))
        if self.rotary and w.trains:
            turns = [w.given((rows, 1, self.rotary))] * 2
            for x, heads in ((q, self.heads), (k, self.kv_heads)):
                w("rope", x.view(rows, heads, self.rotary), *turns, into=(x,))
        elif self.rotary:  # One kernel turns both in place.
            both = qkv.view(rows, self.heads + self.kv_heads, self.rotary)
            w("rope", both, *[angles.view(rows, 1, -1)] * 2, triton=True, into=(both,))
        return q, k, v, *([w.columns(qkv, q.shape[1])] if self.gated else [])

    def _runs(self, at: Pass) -> Iterator[tuple[int, int, int]]:
        """Runs of queries of each sequence: how many, their length and the keys that they see."""
        if not self.chunk:
            yield 1, at.tokens, min(at.context, (self.window or at.context) + at.tokens - 1)
            return
        begun = at.earlier % self.chunk
        first = min(at.tokens, -begun % self.chunk)
        whole, rest = divmod(at.tokens - first, self.chunk)
        runs = (1, first, begun + first), (whole, self.chunk, self.chunk), (1, rest, rest)
        yield from (run for run in runs if all(run))

    def _attend(self, w: Writer, at: Pass, q: Tensor, k: Tensor, v: Tensor, into: Tensor) -> None:
        held = min(at.context, (self.window or self.chunk or at.context) + at.tokens - 1)
        row = self.kv_heads, self.depth
        pages = [w.cache(name, at, held, row, w.precision.cache) for name in ("keys", "values")]
        k, v = pages if at.earlier else (k, v)  # With nothing cached, it reads no pages.
        for count, queries, keys in self._runs(at):
            batch = at.sequences * count
            k, v = (x.view(batch, keys, *row) for x in (k, v))
            scales, slides = cache_scales(w, k), self.window and keys > self.window
            operands = [q.view(batch, queries, self.heads, self.depth), k, v]
            if scales:  # Pages of 8 bits have the heads first, which keeps the bursts long.
                operands = [x.view(batch, x.shape[2], x.shape[1], self.depth) for x in operands]
            w(
                "attention", *operands, into=(into,), layout="BNSD" if scales else None,
                causal=queries > 1, window=self.window if slides else None,
                k_scale=scales, v_scale=scales, page_size=PAGE_TOKENS if at.earlier else None,
            )  # fmt: skip
