"""DeepSeek-V4's attention: a short window of keys, and all earlier ones compressed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from ascendsim.configs.dtypes import DType
from ascendsim.models.layouts import Cut
from ascendsim.models.served.grouped_query import cache_scales
from ascendsim.models.served.latent import Indexer, turned
from ascendsim.models.served.linear import by_head, input_of, linear
from ascendsim.models.served.peers import gathered, summed
from ascendsim.models.served.writer import Pass, Tensor, Writer


@dataclass(frozen=True, kw_only=True)
class Compressed:
    module: ClassVar[str] = "self_attn"

    heads: int
    depth: int
    rotary: int
    q_rank: int
    groups: int  # Of heads, each with its own first matrix of the output.
    group_rank: int
    window: int
    ratio: int  # Tokens to a compressed key. With 0, the layer has only its window.
    indexer: Indexer | None = None  # Its layers' windows of compression overlap.

    def cuts(self) -> list[Cut]:
        return [Cut("groups of heads", self.groups)]

    def shard(self, tp: int) -> Compressed:
        return replace(self, heads=self.heads // tp, groups=self.groups // tp)

    def write(self, w: Writer, x: Tensor, at: Pass) -> Tensor:
        x = gathered(w, x)
        with w.between_graphs():
            low_q, q = self._front(w, at, x)
            mixed = self._attend(w, at, x, low_q, q).view(at.rows, self.heads * self.depth)
            turned(w, mixed, self.heads, self.rotary)
            each = mixed.shape[1] // self.groups
            low = by_head(w, mixed, w.weight("o_a_proj", self.groups, each, self.group_rank))
            return summed(w, linear(w, low, "o_b_proj", x.shape[1]))

    def _front(self, w: Writer, at: Pass, x: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, before and after their second matrix.

        The new keys are made beside them, on the vector cores while they need the cube, and on the
        cube while they need the vector cores.
        """
        for_q = input_of(w, x, "q_a_proj")
        with w.beside():
            for_kv = input_of(w, x, "kv_proj")
        low_q = linear(w, for_q, "q_a_proj", self.q_rank)
        with w.beside():
            kv = linear(w, for_kv, "kv_proj", self.depth)
        for_q = input_of(w, low_q := w.norm(low_q, "q_a_norm"), "q_b_proj")
        w.meet()
        with w.beside():
            kv = turned(w, w.norm(kv, "kv_norm"), 1, self.rotary).view(*kv.shape)
            w("cache_tokens", w.given((at.rows,), DType.INT32), kv)
        q = linear(w, for_q, "q_b_proj", self.heads * self.depth)
        w.meet()
        q = w("rms_norm", q.view(-1, self.depth)).view(*q.shape)
        turned(w, q, self.heads, self.rotary)
        return low_q, q

    def _compress(self, w: Writer, at: Pass, x: Tensor, depth: int, dtype: DType) -> Tensor:
        """Gives the cache of compressed keys, with the new ones in it."""
        overlap = 2 if self.indexer else 1
        matrices = (
            w.weight(name, overlap * depth, x.shape[1]) for name in ("kv_proj", "gate_proj")
        )
        bias = w.weight("position_bias", self.ratio, overlap * depth, dtype=DType.FP32)
        w.state("pending", (at.sequences, overlap * self.ratio, 2 * overlap * depth), DType.FP32)
        gamma, tokens = w.weight("kv_norm", depth), at.by_sequence(x, x.shape[1])
        w("compressor", tokens, *matrices, bias, gamma, ratio=self.ratio)
        new = max(1, at.sequences * at.tokens // self.ratio)
        w("cache_tokens", w.given((new,), DType.INT32), w.fresh((new, depth), dtype))
        return w.cache("keys", at, max(1, at.context // self.ratio), (depth,), dtype)

    def _attend(self, w: Writer, at: Pass, x: Tensor, low_q: Tensor, q: Tensor) -> Tensor:
        q, dtype = at.by_sequence(q, self.heads, self.depth), w.precision.cache
        held = min(at.context, self.window + at.tokens - 1)
        recent = w.cache("recent", at, held, (1, self.depth), dtype)
        common = {"value_size": self.depth, "k_scale": cache_scales(w, recent)}
        if not self.ratio:
            window = self.window if held > self.window else None
            return w("attention", q, recent, causal=at.tokens > 1, window=window, **common)
        with w.module("compressor"):
            keys, picks = self._compress(w, at, x, self.depth, dtype), None
        if indexer := self.indexer:
            with w.module("indexer"):
                small = self._compress(w, at, x, indexer.depth, DType.INT8)
                small_q, weights = indexer.queries(w, x, low_q, self.rotary)
                picks = indexer.picks(w, at, small_q, small, weights, self.ratio)
        return w(
            "sparse_attention", q, keys.view(at.sequences, -1, 1, self.depth), picks, recent=recent,
            window=self.window, ratio=self.ratio, context=max(self.ratio, at.context), **common,
        )  # fmt: skip
