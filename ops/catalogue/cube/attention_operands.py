"""What attention's operands mean: which key each query sees, and where each element lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ascendsim.ops.ir.algorithm import picked
from ascendsim.ops.ir.op import Call, MeaninglessCallError
from ascendsim.ops.ir.program import Array, Region
from ascendsim.ops.ir.tensors import Shape, View

# The space. A KV head's queries are its rows, so the heads of a group share every load of K and V.
BATCH, HEAD, ROW, KEY, DEPTH = range(5)


def _need(holds: Any, message: str, code: str = "shape") -> None:
    if not holds:
        raise MeaninglessCallError(code, message)


class Heads:
    def __init__(self, call: Call) -> None:
        self.q, self.k, given = cast(tuple[Any, Any, Any], call.arguments)
        q, k, v, keywords = self.q, self.k, given or self.k, call.keywords
        _need(
            len(q.shape) == len(k.shape) == len(v.shape) == 4,
            "attention takes q [B, Sq, Hq, D], and k and v [B, Skv, Hkv, D]. Reshape them.", "rank",
        )  # fmt: skip
        _need(0 not in (*q.shape, *k.shape, *v.shape), "attention takes no empty tensor.", "size")
        _need(bool(given) != bool(keywords["value_size"]), "Give attention either v or value_size.")
        self.v, self.values_are_keys = v, given is None
        self.batch, self.queries, query_heads, self.depth = q.shape
        self.heads, self.width = k.shape[2], keywords["value_size"] or v.shape[3]
        _need(
            query_heads % self.heads == 0,
            f"q's {query_heads} heads must be a multiple of k's {self.heads}.",
        )
        _need(
            k.shape[3] == self.depth,
            f"q and k must have one depth, not {self.depth} and {k.shape[3]}.",
        )
        _need(
            v.shape[:3] == k.shape[:3],
            f"v must match k but for its depth, not {v.shape} and {k.shape}.",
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
        batch, keys = (table.shape[0], table.shape[1] * self.page_size) if table else k.shape[:2]
        _need(batch == self.batch, f"q has a batch of {self.batch}, and the keys one of {batch}.")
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
        return self.batch, self.queries, self.heads * self.group, self.width

    def _sequence(self, batch: Any) -> Any:
        return self._order[batch] if self.is_ragged else batch

    def _length(self, batch: Any) -> Any:
        return self._lengths[self._order[batch * self.is_ragged]]

    def seen(self, batch: Any, row: Any) -> Any:
        """How many keys a row sees."""
        later = self.queries - 1 - row // self.group
        return self._length(batch) - later * self.causal

    def rows_of(self, tensor: View, rows: int) -> Region:
        """Of q, or of the result."""

        def index(at: Sequence[Array]) -> Any:
            query, member = np.divmod(at[ROW], self.group)
            return (
                self._sequence(at[BATCH]),
                query,
                at[HEAD] * self.group + member,
                at[DEPTH],
            ), True

        batch, query, head, last = tensor.strides
        row = head if 1 in (self.queries, self.heads) else query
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
