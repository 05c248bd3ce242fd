"""What sparse attention's operands mean: which keys each query walks along, and where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.cube.attention_operands import (
    BATCH,
    CACHE_CODES,
    DEPTH,
    HEAD,
    KEY,
    ROW,
    check_cache,
)
from ascendsim.ops.catalogue.serving.reach import Reach, need
from ascendsim.ops.ir.algorithm import picked, spread
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.program import Array, Region
from ascendsim.ops.ir.tensors import Indexed, Lookup, View

QUERY = HEAD  # Queries share no keys, so each has the place of a KV head, and its heads are rows.


@dataclass(frozen=True)
class Keys:
    """A tensor [B, S, 1, D], of which a query walks along at most `most`."""

    name: str
    cache: View
    most: int
    reach: Reach | None  # None if every query may see them all.
    indices: View | None = None  # Without them, a query walks along the last keys that it sees.

    @property
    def is_quantised(self) -> bool:
        return self.cache.dtype in CACHE_CODES

    @property
    def passes_ub(self) -> bool:
        return self.is_quantised or self.indices is not None

    def _seen(self, query: Any) -> Any:
        return self.reach.seen(query) if self.reach else self.cache.shape[1]

    def length(self, query: Any) -> Any:
        """Of a query's walk."""
        return np.minimum(self.most, self._seen(query)) if self.reach else self.most

    def sees(self, _: Any, query: Any, row: Any, step_key: Any, *picks: Array) -> Array:
        visible = step_key < self.length(query)
        for pick in picks:
            visible = visible & (pick >= 0) & (pick < self._seen(query))
        return np.asarray(visible)

    def _footprint(self, queries: int) -> View:
        """The keys that all the queries of a sequence can reach between them."""
        reached = self.most * queries if self.indices else self.most + queries - 1
        part = self.cache.narrowed(1, 0, min(reached, self.cache.shape[1]))
        return spread(part, 5, BATCH, KEY, ROW, DEPTH)

    def in_turn(self, keys: int, queries: int, columns: int = 0) -> Region:
        def index(at: Sequence[Array]) -> Any:
            length = self.length(at[QUERY])
            key = self._seen(at[QUERY]) - length + at[KEY]
            return (at[BATCH], key, 0, at[DEPTH]), at[KEY] < length

        whole = self._footprint(queries)
        tile, is_cache = (
            (1, 1, 1, keys, columns or whole.shape[DEPTH]),
            queries < self.cache.shape[1],
        )
        return picked(self.cache, whole.shape, whole.strides, tile, index, is_cache)

    def picks(self, keys: int) -> Region:
        assert self.indices is not None
        view = spread(self.indices, 5, BATCH, QUERY, KEY)

        def index(at: Sequence[Array]) -> Any:
            return (at[BATCH], at[QUERY], at[KEY]), at[KEY] < self.length(at[QUERY])

        return picked(self.indices, view.shape, view.strides, (1, 1, 1, keys, 1), index)

    def gathered(self, keys: int, queries: int) -> Region:
        """Its load takes the places of the keys."""
        cache, (batch, length, _, depth) = self.cache, self.cache.shape
        view = Indexed(
            (batch, queries, 1, self.most, depth), cache.dtype, cache.format, cache.storage,
            (cache.strides[0], 0, 0, 0, cache.strides[3]), cache.offset,
            (Lookup((length,), cache.strides[1:2]),),
        )  # fmt: skip
        tile = 1, 1, 1, keys, depth
        return Region(view, tile, weights=queries < length, footprint=self._footprint(queries))


class Sparse:
    def __init__(self, call: Call) -> None:
        q, k, indices, recent, k_scale, sinks = cast(tuple[Any, ...], call.arguments)
        keywords, self.q, self.k_scale, self.sinks = call.keywords, q, k_scale, sinks
        need(
            all(x.elements for x in call.tensors), "sparse_attention takes no empty tensor.", "size"
        )
        need(len(q.shape) == 4, f"q must be [batch, tokens, heads, head size], not {q}.", "rank")
        self.batch, self.queries, self.heads, self.depth = q.shape
        need(k or recent, "sparse_attention needs keys. Give k, recent or both.")
        for name, cache in (("k", k), ("recent", recent)):
            need(
                not cache or (cache.shape[:1] + cache.shape[2:]) == (self.batch, 1, self.depth),
                f"{name} must be [{self.batch}, tokens, 1, {self.depth}] to suit q, not {cache}.",
            )
        check_cache(q, k or recent, {"k_scale": (k_scale, (1, self.depth))})
        need(
            not sinks or (sinks.shape, sinks.dtype.kind) == ((self.heads,), "f"),
            f"sinks must be a float for each of {self.heads} heads, not {sinks}.",
        )
        self.width = keywords["value_size"] or self.depth
        need(self.width <= self.depth, f"value_size must be at most k's depth, {self.depth}.")
        self.scale = self.depth**-0.5 if keywords["scale"] is None else keywords["scale"]
        need(k or not indices, "indices pick from k. Give that too.")
        need(recent or not keywords["window"], "window is that of recent. Give that too.", "attr")
        self.keys = [self._chosen(k, indices, keywords)] if k else []
        self.keys += [self._recent(recent, keywords["window"])] if recent else []
        self.keys.sort(key=lambda x: -x.most)  # The first to use a buffer must need most of it.

    def _chosen(self, k: View, indices: View | None, keywords: Any) -> Keys:
        ratio, context = keywords["ratio"], keywords["context"]
        is_causal = keywords["causal"] or ratio or context
        reach = Reach.of(self.queries, k.shape[1], ratio or 1, context) if is_causal else None
        if indices is None:
            need(reach, "Give the indices of the keys, or a ratio to see all earlier ones.", "attr")
            return Keys("k", k, k.shape[1], reach)
        need(
            (indices.shape[:-1], indices.dtype) == ((self.batch, self.queries), DType.INT32),
            f"indices must be int32 [{self.batch}, {self.queries}, picks], not {indices}.",
        )
        return Keys("k", k, indices.shape[2], reach, indices)

    def _recent(self, recent: View, window: int | None) -> Keys:
        length = recent.shape[1]
        need(
            length >= self.queries,
            f"recent ends with the keys of the {self.queries:,} queries themselves, and has only "
            f"{length:,}. Give those, after any earlier ones that the first query sees.",
        )
        return Keys("recent", recent, min(window or length, length), Reach(self.queries, length, 1))

    @property
    def longest(self) -> int:
        return max(x.most for x in self.keys)

    @property
    def scales(self) -> Region | None:
        view = self.k_scale and spread(self.k_scale, 5, ROW, DEPTH)
        return Region(view, view.shape, weights=True) if view else None

    def sinks_of(self, rows: int) -> Region:
        return Region(spread(self.sinks, 5, ROW), (1, 1, rows, 1, 1), weights=True)


def rows_of(tensor: View, rows: int) -> Region:
    """Of q or the result."""
    return Region(spread(tensor, 5, BATCH, QUERY, ROW, DEPTH), (1, 1, rows, 1, tensor.shape[3]))
