"""Multi-head latent attention (MLA), over all keys or over those that an indexer picks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.precision import Narrow
from ascendsim.models.served.grouped_query import cache_scales
from ascendsim.models.served.linear import by_head, joined, linear, quantised, wide_linear
from ascendsim.models.served.peers import gathered, summed
from ascendsim.models.served.writer import Pass, Tensor, Writer
from ascendsim.ops.ir.tensors import ceil_div

_MOST_PROLOG_ROWS = 1024
_EXPANDED_TOKENS = 128 * 1024  # Of the earlier context, over all sequences, at one time.


def turned(w: Writer, x: Tensor, heads: int, rotary: int, triton: bool = False) -> Tensor:
    """The rotary columns of each head."""
    rows = x.shape[0]
    angles = w.given((rows, 1, rotary))
    part = x.view(rows, heads, rotary)
    return w("rope", part, angles, angles, interleaved=not triton, triton=triton)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """It scores every cached key with small heads of its own, and keeps the best."""

    heads: int
    depth: int
    top: int
    is_borrowed: bool = False  # The layer uses what an earlier one picked.

    def queries(self, w: Writer, x: Tensor, low_q: Tensor, rotary: int) -> tuple[Tensor, Tensor]:
        """With the weight of each head."""
        weights = wide_linear(w, x, "weights_proj", self.heads)
        q = linear(w, low_q, "wq_b", self.heads * self.depth)
        turned(w, q, self.heads, rotary, triton=True)
        return q, weights

    def write(self, w: Writer, x: Tensor, low_q: Tensor, at: Pass, rotary: int) -> Tensor:
        if self.is_borrowed:
            return w.given((at.sequences, at.tokens, self.top), DType.INT32)
        with w.module("indexer"):
            gamma, beta = (w.weight(name, self.depth) for name in ("k_norm", "k_norm bias"))
            k = w("layer_norm", wide_linear(w, x, "wk", self.depth), gamma, beta)
            turned(w, k, 1, rotary, triton=True)
            w("cache_tokens", w.given((at.rows,), DType.INT32), k)
            q, weights = self.queries(w, x, low_q, rotary)
            dtype = w.precision.cache
            keys = w.cache("keys", at, at.context, (self.depth,), dtype)
            return self.picks(w, at, q, keys, weights)

    def picks(
        self, w: Writer, at: Pass, q: Tensor, keys: Tensor, weights: Tensor, ratio: int = 1
    ) -> Tensor:
        if keys.dtype is DType.INT8:
            q = w("dynamic_quant", q.view(-1, self.depth))
        elif keys.dtype is not w.dtype:
            q = w("cast", q, out_dtype=keys.dtype)
        q, weights = at.by_sequence(q, self.heads, self.depth), at.by_sequence(weights, self.heads)
        return w(
            "lightning_indexer",
            q,
            keys,
            weights,
            top=self.top,
            ratio=ratio,
            context=max(ratio, at.context),
        )


@dataclass(frozen=True, kw_only=True)
class Latent:
    module: ClassVar[str] = "self_attn"

    heads: int
    q_rank: int | None  # None if the queries come straight from the input.
    kv_rank: int
    plain: int  # The columns of a head of q or k that are not turned.
    rotary: int
    value: int
    indexer: Indexer | None = None

    def cuts(self) -> list[Cut]:
        return [Cut("query heads", self.heads)]

    def shard(self, tp: int) -> Latent:
        """The latents are one head, so each die computes and holds them all."""
        return replace(self, heads=self.heads // tp)

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        x, width = gathered(w, x), self.heads * self.value
        with w.between_graphs():
            latents = w.cache("latents", at, at.context, (1, self._row), w.precision.cache)
            if narrow := self._prolog_type(w, at):
                mixed = self._absorbed(w, at, self._prolog(w, x, at, narrow), latents)
            else:
                mixed = self._in_steps(w, x, at, latents)
            if not w.trains:  # It is copied into a buffer of the graph's size.
                padded = w("zeros", size=(at.rows, width), dtype=w.dtype)
                mixed = w("clone", mixed, into=(padded,))
            return summed(w, linear(w, mixed.view(at.rows, width), "o_proj", x.shape[1]))

    @property
    def _row(self) -> int:
        return self.kv_rank + self.rotary

    @property
    def _q_width(self) -> int:
        return self.heads * (self.plain + self.rotary)

    def _to_keys(self, w: Writer) -> Tensor:
        return w.weight("kv_b_proj keys", self.heads, self.plain, self.kv_rank)

    def _in_steps(self, w: Writer, x: Tensor, at: Pass, latents: Tensor) -> Tensor:
        columns = {"q_a_proj": self.q_rank} if self.q_rank else {"q_proj": self._q_width}
        first = joined(w, x, columns | {"kv_a_proj_with_mqa": self._row})
        q = low_q = w.columns(first, self.q_rank or self._q_width)
        if self.q_rank:
            low_q = w.norm(q, "q_a_layernorm")
            q = linear(w, low_q, "q_b_proj", self._q_width)
        angles, slots = w.given((at.rows, self.rotary)), w.given((at.rows,), DType.INT64)
        gamma = w.weight("kv_a_layernorm", 1, self.kv_rank)
        new = w("norm_rope_cache", w.columns(first, self._row), gamma, angles, angles, slots)
        turned(w, q, self.heads, self.rotary)
        if not (self.indexer or at.decodes):
            return self._expanded(w, at, q, new, latents)
        picks = self.indexer.write(w, x, low_q, at, self.rotary) if self.indexer else None
        return self._absorbed(w, at, by_head(w, q, self._to_keys(w)), latents, picks)

    def _prolog_type(self, w: Writer, at: Pass) -> Narrow | None:
        """One kernel does all before attention, for fp8 weights, or int8 ones with such a cache."""
        narrow, *others = {w.narrow(x) for x in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")}
        is_short = at.decodes and at.rows <= _MOST_PROLOG_ROWS
        if not (narrow and is_short and self.q_rank) or others or self.indexer:
            return None
        return narrow if narrow.inputs in (DType.FP8E4M3, w.precision.cache) else None

    def _prolog(self, w: Writer, x: Tensor, at: Pass, narrow: Narrow) -> Tensor:
        assert self.q_rank is not None
        shapes = {
            "q_a_proj": (x.shape[1], self.q_rank),
            "q_b_proj": (self.q_rank, self._q_width),
            "kv_a_proj": (x.shape[1], self._row),
        }
        down, up, to_latent = (w.weight(name, *n, dtype=narrow.dtype) for name, n in shapes.items())
        for name, shape in shapes.items():
            w.scales(name, narrow.scales(*shape, w.dtype))
        gammas = w.weight("q_a_layernorm", self.q_rank), w.weight("kv_a_layernorm", self.kv_rank)
        codes, angles = quantised(w, x, narrow.dtype).values, w.given((at.rows, self.rotary))
        scales = (w.given((n,), DType.FP32) for n in (at.rows, *(n for _, n in shapes.values())))
        operands = codes, down, up, self._to_keys(w), to_latent, *gammas, angles, angles, *scales
        return w("mla_prolog", *operands)

    def _up_projection(self, w: Writer) -> Tensor:
        """It stays wide, since a decode multiplies by its two halves head by head."""
        return w.weight("kv_b_proj", self.heads * (self.plain + self.value), self.kv_rank)

    def _absorbed(
        self, w: Writer, at: Pass, q: Tensor, latents: Tensor, picks: Tensor | None = None
    ) -> Tensor:
        """The queries are in the latents' space, so all heads share one head of keys."""
        to_values = w.weight("kv_b_proj values", self.heads, self.kv_rank, self.value)
        q = at.by_sequence(q, self.heads, self._row)
        common = {"value_size": self.kv_rank, "k_scale": cache_scales(w, latents)}
        if picks:
            mixed = w("sparse_attention", q, latents, picks, causal=True, **common)
        else:
            mixed = w(
                "attention",
                q,
                latents,
                causal=at.tokens > 1,
                round_queries=latents.dtype is not w.dtype,
                **common,
            )
        return by_head(w, mixed.view(at.rows, self.heads * self.kv_rank), to_values)

    def _attend(self, w: Writer, at: Pass, q: Tensor, latents: Tensor, causal: bool) -> Tensor:
        """To keys and values that it makes for each head from rows of latents."""
        rows, depth = latents.shape[0], self.plain + self.rotary
        both = w("matmul", latents, self._up_projection(w), b_trans=True).view(
            rows * self.heads, -1
        )
        k, v = w.columns(both, self.plain), w.columns(both, self.value)
        w("expand_clone", latents.view(rows, 1, self.rotary), shape=(rows, self.heads, self.rotary))
        keys = at.tokens if causal else rows // at.sequences
        k, v = (x.view(at.sequences, keys, self.heads, n) for x, n in ((k, depth), (v, self.value)))
        return w("attention", at.by_sequence(q, self.heads, depth), k, v, causal=causal)

    def _expanded(self, w: Writer, at: Pass, q: Tensor, new: Tensor, latents: Tensor) -> Tensor:
        mixed = self._attend(w, at, q, new, causal=True).view(-1, self.heads * self.value)
        if chunks := min(at.earlier, ceil_div(at.sequences * at.earlier, _EXPANDED_TOKENS)):
            rows = at.sequences * ceil_div(at.earlier, chunks)
            with w.repeated(chunks):
                old = w("cast", latents.view(rows, self.kv_rank), out_dtype=w.dtype)
                more = self._attend(w, at, q, old, causal=False)
                mixed = w("add", mixed, more.view(*mixed.shape))  # Weighted by their totals.
        return mixed
