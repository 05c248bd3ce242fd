"""What attention's operands mean: which key each query sees, and where each element lies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.attention_layouts import Layout
from ascendsim.ops.ir.algorithm import picked
from ascendsim.ops.ir.op import Call, MeaninglessCallError, Objection
from ascendsim.ops.ir.program import Array, Region
from ascendsim.ops.ir.tensors import Shape, View

# The space. A KV head's queries are its rows, so the heads of a group share every load of K and V.
BATCH, HEAD, ROW, KEY, DEPTH = range(5)
# The limit in the documents of each of the library's attention kernels, and of their gradient.
MOST_HEADS = 256


def _need(holds: Any, message: str, code: str = "shape") -> None:
    if not holds:
        raise MeaninglessCallError(code, message)


class Heads:
    """Its tensors are views [B, S, N, D], whatever their layout in memory."""

    def __init__(self, call: Call) -> None:
        queries, cache, values = cast(tuple[Any, Any, Any], call.arguments[:3])
        keywords, self.layout = call.keywords, Layout(call.keywords["layout"])
        _need(
            all(0 not in x.shape for x in call.tensors), "attention takes no empty tensor.", "size"
        )
        _need(
            bool(values) != bool(keywords["value_size"]), "Give attention either v or value_size."
        )
        q, k, v = self.q, self.k, self.v = self.layout.operands(
            queries, cache, values or cache, keywords["num_heads"]
        )
        self.values_are_keys = values is None
        self.batch, self.queries, query_heads, self.depth = q.shape
        self.heads, self.width = k.shape[2], keywords["value_size"] or v.shape[3]
        _need(
            query_heads % self.heads == 0,
            f"q's {query_heads} heads must be a multiple of k's {self.heads}. {self.layout.mend}",
        )
        _need(
            k.shape[3] == self.depth,
            f"q and k must have one depth, not {self.depth} and {k.shape[3]}.",
        )
        _need(
            v.shape[:3] == k.shape[:3],
            f"v must match k but for its depth, not {values} and {cache}.",
        )
        _need(self.width <= v.shape[3], f"value_size must be at most k's depth, {self.depth}.")
        self.group = query_heads // self.heads
        self.rows, self.causal = self.queries * self.group, keywords["causal"]
        self.scale = self.depth**-0.5 if keywords["scale"] is None else keywords["scale"]
        self.page_size, table = keywords["page_size"], keywords["block_table"]
        self.table = table and table.values
        _need(
            self.page_size or not table, "A block_table needs its page_size. Give that too.", "attr"
        )
        _need(
            self.layout.has_batch_first or not table,
            f"A cache in the layout {self.layout.name} has no pages. Use BSH.", "attr",
        )  # fmt: skip
        batch, keys = (table.shape[0], table.shape[1] * self.page_size) if table else k.shape[:2]
        _need(
            batch == self.batch,
            f"q has a batch of {self.batch}, and the keys one of {batch}. {self.layout.mend}",
        )
        lengths = keywords["kv_lengths"].values if keywords["kv_lengths"] else np.array([keys])
        _need(
            len(lengths) in (1, batch),
            f"kv_lengths needs {batch} numbers, not {len(lengths)}.",
            "attr",
        )
        _need(
            0 <= lengths.min() <= lengths.max() <= keys,
            f"Keep kv_lengths from 0 to {keys:,}.",
            "attr",
        )
        # The longest sequences go first, so that the short ones even out the cores.
        self.is_ragged, self.keys = lengths.min() < lengths.max(), max(1, int(lengths.max()))
        self._order, self._lengths = np.argsort(-lengths, kind="stable"), lengths
        if table:
            self._check_pages(k.shape[0] * k.shape[1] // self.page_size)

    def _check_pages(self, pages: int) -> None:
        used = np.arange(self.table.shape[1]) * self.page_size < self._lengths[:, None]
        for row, column in np.argwhere(used & ((self.table < 0) | (self.table >= pages)))[:1]:
            raise MeaninglessCallError(
                "attr", f"block_table[{row}, {column}] is {self.table[row, column]}, and the cache "
                f"has {pages:,} pages. Keep it from 0 to {pages - 1:,}.",
            )  # fmt: skip

    @property
    def result_shape(self) -> Shape:
        return self.layout.result.shape(self.batch, self.queries, self.query_heads, self.width)

    @property
    def query_heads(self) -> int:
        return int(self.heads * self.group)

    def like_queries(self, tensor: View) -> View:
        """A tensor that lies as the result does, with a row for each query."""
        return self.layout.result.by_token(tensor, self.query_heads)

    def like_keys(self, tensor: View) -> View:
        return self.layout.by_token(tensor, self.heads)

    def _sequence(self, batch: Any) -> Any:
        return self._order[batch] if self.is_ragged else batch

    def _length(self, batch: Any) -> Any:
        return self._lengths[self._order[batch * self.is_ragged]]

    def seen(self, batch: Any, row: Any) -> Any:
        """How many keys a row sees."""
        later = self.queries - 1 - row // self.group
        return self._length(batch) - later * self.causal

    def rows_of(self, tensor: View, rows: int) -> Region:
        """Of q, or of what `like_queries` gives."""

        def index(at: Sequence[Array]) -> Any:
            query, member = np.divmod(at[ROW], self.group)
            return (
                self._sequence(at[BATCH]),
                query,
                at[HEAD] * self.group + member,
                at[DEPTH],
            ), True

        batch, query, head, last = tensor.strides
        # Where one query's heads end just as the next one's begin, the rows are evenly spaced.
        row = head if self.queries == 1 or query == head * self.group else query
        shape = self.batch, self.heads, self.rows, 1, tensor.shape[3]
        return picked(
            tensor,
            shape,
            (batch, head * self.group, row, 0, last),
            (1, 1, rows, 1, shape[4]),
            index,
        )

    def keys_of(self, tensor: View, keys: int) -> Region:
        """Of k or v. What lies past a sequence's length is not read."""

        def index(at: Sequence[Array]) -> Any:
            sequence, key, exists = (
                self._sequence(at[BATCH]),
                at[KEY],
                at[KEY] < self._length(at[BATCH]),
            )
            if self.table is not None:
                page, within = np.divmod(key * exists, self.page_size)
                sequence, key = np.divmod(
                    self.table[sequence, page] * self.page_size + within, tensor.shape[1]
                )
            return (sequence, key, at[HEAD], at[DEPTH]), exists

        batch, key, head, last = tensor.strides
        shape, is_cache = (
            (self.batch, self.heads, 1, self.keys, tensor.shape[3]),
            self.queries < self.keys,
        )
        return picked(
            tensor, shape, (batch, head, 0, key, last), (1, 1, 1, keys, shape[4]), index, is_cache
        )


def _as_read(call: Call) -> tuple[Layout, View, View] | None:
    """The layout with q and k, if it can read them at all. They may still disagree."""
    (q, k, *_), layout = call.tensors, Layout(call.keywords["layout"])
    try:
        queries, keys, _ = layout.operands(q, k, k, call.keywords["num_heads"])
    except MeaninglessCallError:
        return None
    return layout, queries, keys


def reading(call: Call) -> tuple[str, ...]:
    """Swapped heads and tokens are often a legal call too, so every report spells the axes out."""
    if (read := _as_read(call)) is None:
        return ()
    layout, q, k = read
    (batch, queries, heads, depth), (_, keys, kv_heads, _) = q.shape, k.shape
    pages = " a block" * bool(call.keywords.get("block_table"))
    return (
        f"The axes are read as layout={layout.name}: batch {batch:,}, heads {heads:,}, tokens "
        f"{queries:,}, head size {depth:,}. The keys have heads {kv_heads:,}, tokens "
        f"{keys:,}{pages}.",
    )


def too_many_heads(call: Call, device: Device) -> Iterator[Objection]:
    if (read := _as_read(call)) and (heads := read[1].shape[2]) > MOST_HEADS:
        message = f"q has {heads:,} heads, and the vendor's library takes at most {MOST_HEADS}."
        yield Objection("size", f"{message} {read[0].mend}")
