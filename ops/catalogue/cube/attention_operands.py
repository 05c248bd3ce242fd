"""What attention's operands mean: which key each query sees, and where each element lies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.cube.attention_layouts import Layout
from ascendsim.ops.ir.algorithm import picked, spread
from ascendsim.ops.ir.op import Call, MeaninglessCallError, Objection
from ascendsim.ops.ir.program import Array, Region
from ascendsim.ops.ir.tensors import Shape, Spec, View, broadcast, ceil_div

# The space. A KV head's queries are its rows, so the heads of a group share every load of K and V.
BATCH, HEAD, ROW, KEY, DEPTH = range(5)
# The limit in the documents of each of the library's attention kernels, and of their gradient.
MOST_HEADS = 256
CACHE_CODES = DType.INT8, DType.FP8E4M3


def _need(holds: Any, message: str, code: str = "shape") -> None:
    if not holds:
        raise MeaninglessCallError(code, message)


def check_cache(q: Spec, k: Spec, scales: dict[str, tuple[Spec | None, Shape]]) -> None:
    """`scales` are by name, each with the shape that it should have."""
    is_quantised = k.dtype in CACHE_CODES
    _need(
        q.dtype.bits == 16 or not is_quantised,
        f"With a cache of {k.dtype}, q must be fp16 or bf16, not {q.dtype}. Cast it.", "dtype",
    )  # fmt: skip
    for name, (scale, shape) in scales.items():
        if scale is None:
            continue
        message = f"{name} is for a cache of int8 or fp8e4m3, and this is {k.dtype}. Leave it out."
        _need(is_quantised, message, "dtype")
        _need(
            scale.shape == shape and scale.dtype.kind == "f" and scale.dtype.bits >= 16,
            f"{name} needs a float for each head and channel, {shape}, and is {scale}.",
        )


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
        self.values_are_keys, self.rounds_queries = values is None, keywords.get("round_queries")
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
        named: dict[str, Any] = dict(zip(call.op.operands, call.arguments, strict=True))
        self._read_window(keywords.get("window"))
        self._read_mask(named.get("mask"), keys)
        self._read_scales(named.get("k_scale"), named.get("v_scale"))

    def _read_window(self, window: int | None) -> None:
        _need(
            self.causal or self.queries == 1 or not window,
            "A window holds the keys up to each query. Give causal=True with it.", "attr",
        )  # fmt: skip
        self.window = window if window and window < self.keys else None

    def _read_mask(self, mask: View | None, keys: int) -> None:
        self.mask, scores = mask, (self.batch, self.query_heads, self.queries, keys)
        if mask is None:
            return
        _need(
            mask.dtype in (DType.BOOL, DType.UINT8),
            f"mask must be bool or uint8, with True to hide a key, not {mask.dtype}. For one that "
            "is added to the scores, pass mask < 0.", "dtype",
        )  # fmt: skip
        _need(
            broadcast([mask.shape, scores]) == scores,
            f"mask is {mask.shape}. It must broadcast to [batch, heads, queries, keys], {scores}.",
            "broadcast",
        )

    def _read_scales(self, of_keys: View | None, of_values: View | None) -> None:
        self.is_quantised = self.k.dtype in CACHE_CODES
        _need(
            self.is_quantised or not self.rounds_queries,
            "round_queries is for a cache of int8 or fp8e4m3. Leave it out.", "attr",
        )  # fmt: skip
        _need(
            not (of_values and self.values_are_keys),
            "With value_size the values are columns of k, so k_scale scales them. Drop v_scale.",
        )
        wanted = {
            "k_scale": (of_keys, (self.heads, self.depth)),
            "v_scale": (of_values, (self.heads, self.width)),
        }
        check_cache(self.q, self.k, dict(wanted))
        self.k_scale, self.v_scale = of_keys, of_keys if self.values_are_keys else of_values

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

    def span(self, rows: int) -> int:
        """The most keys that a tile of so many rows walks along."""
        if not self.window:
            return self.keys
        queries = ceil_div(rows, self.group) if rows % self.group == 0 else rows // self.group + 2
        return int(min(self.keys, self.window + min(queries, self.queries) - 1))

    def first_key(self, batch: Any, row: Any, rows: int) -> Any:
        """Where the walk begins, for the tile of so many `rows` that has this row."""
        if not self.window:
            return 0
        return np.maximum(0, self.seen(batch, row // rows * rows) - self.window)

    def sees(self, rows: int, batch: Any, _: Any, row: Any, step_key: Any, *masks: Array) -> Array:
        """Whether a row sees the key that lies so far along its tile's walk."""
        behind = self.seen(batch, row) - self.first_key(batch, row, rows) - step_key
        visible = (behind > 0) & (behind <= (self.window or self.keys))
        return np.asarray(visible & (masks[0] == 0) if masks else visible)

    def mask_of(self, own_rows: int, keys: int, rows: int) -> Region:
        """Heads that share the mask share what is moved of it."""
        assert self.mask is not None
        mask = self.mask.padded(4)
        (batch, heads, queries, length), strides = mask.shape, mask.strides

        def index(at: Sequence[Array]) -> Any:
            query, member = np.divmod(at[ROW], self.group)
            key = self.first_key(at[BATCH], at[ROW], rows) + at[KEY]
            place = self._sequence(at[BATCH]), at[HEAD] * self.group + member, query, key
            return tuple(x % n for x, n in zip(place, mask.shape, strict=True)), True

        each = self.group if heads > 1 else 1
        moved = min(queries * each, ceil_div(own_rows * each, self.group))
        shape = batch, heads // each, queries * each, min(length, self.span(rows)), 1
        steps = strides[0], strides[1] * each, strides[2] or strides[1], strides[3], 0
        return picked(mask, shape, steps, (1, 1, moved, keys, 1), index)

    def scales_of(self, scales: View | None, columns: int) -> Region | None:
        if scales is None:
            return None
        view = spread(scales.narrowed(1, 0, columns), 5, HEAD, DEPTH)
        return Region(view, (1, 1, 1, 1, columns), weights=True)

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

    def keys_of(self, tensor: View, keys: int, rows: int = 1) -> Region:
        """Of k or v, for tiles of so many `rows`. Nothing past a sequence's length is read."""

        def index(at: Sequence[Array]) -> Any:
            key = self.first_key(at[BATCH], at[ROW], rows) + at[KEY]
            sequence, exists = self._sequence(at[BATCH]), key < self._length(at[BATCH])
            if self.table is not None:
                page, within = np.divmod(key * exists, self.page_size)
                sequence, key = np.divmod(
                    self.table[sequence, page] * self.page_size + within, tensor.shape[1]
                )
            return (sequence, key, at[HEAD], at[DEPTH]), exists

        batch, key, head, last = tensor.strides
        shape, is_cache = (
            (self.batch, self.heads, 1, self.span(self.rows), tensor.shape[3]),
            self.queries < self.keys,
        )
        strides, tile = (batch, head, 0, key, last), (1, 1, 1, keys, shape[4])
        return picked(tensor, shape, strides, tile, index, is_cache, bool(self.page_size))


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
