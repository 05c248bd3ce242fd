"""Attention and its cache as a server has them: new keys are written where they stay."""

from __future__ import annotations

from contextvars import ContextVar
from itertools import chain, repeat
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ascendsim.configs.errors import InputError
from ascendsim.torch.rows import laid, tensors_in, unrecorded
from ascendsim.torch.whole_ops import attend

_IMPLEMENTATION = "ascendsim"
_latents: ContextVar[Any] = ContextVar("latents", default=None)  # From a cache to its attention.


class _InPlace:
    """Takes over a layer of a cache, as if that held all but the new tokens already."""

    def __init__(
        self, layer: Any, context: int, tokens: int, latent_size: int | None, is_chunked: bool
    ) -> None:
        self._context, self._tokens, self._latent_size = context, tokens, latent_size
        self._window = getattr(layer, "sliding_window", None)
        self._seen = min(context, (self._window or context) + tokens - 1)
        self._held = min(self._seen, self._window or self._seen)
        self._chunk = self._window if is_chunked else None  # Its cache is that of a window.
        if self._chunk:
            self._window, self._seen = None, (context - tokens) % self._chunk + tokens
        self._layer, self.size_bytes, self.is_latent = layer, 0, False
        layer.keys = layer.values = None
        layer.update = self._update
        layer.get_seq_length = lambda: context - tokens
        layer.get_mask_sizes = lambda _: (self._seen, context - self._seen)

    def _written(self, new: Any) -> Any:
        batch, heads, tokens, depth = new.shape
        with unrecorded():  # So that it counts as having been there.
            held = new.new_empty(batch, heads, self._seen, depth)
        held.view(batch, -1, heads, depth)[:, -tokens:] = new.transpose(1, 2)
        self.size_bytes += held.nbytes // self._seen * self._held
        held.window, held.chunk_size = self._window, self._chunk
        return held

    def _update(self, keys: Any, values: Any, *args: Any, **keywords: Any) -> tuple[Any, Any]:
        self.is_latent = (keys.shape[1], keys.shape[3]) == (1, self._latent_size)
        if not self.is_latent:
            return self._written(keys), self._written(values)
        # MLA. Expanding only the new latents is the same work as absorbing those weights.
        held = self._written(torch.cat([keys, values], -1))
        _latents.set(held if self._context > self._tokens else None)
        return keys, values


class ServedCache:
    def __init__(self, cache: Any, config: Any, context: int, tokens: int) -> None:
        self.cache = cache
        _latents.set(None)  # A step that failed may have left some.
        own = getattr(cache, "self_attention_cache", cache)
        for kind in {type(layer).__name__ for layer in own.layers}:
            if "Compressed" in kind or "Indexed" in kind:
                raise InputError(
                    f"{config.model_type} picks its keys by an index, which is not modelled. "
                    "Pass the module to sim.compare."
                )
        latent_size = getattr(config, "kv_lora_rank", None)
        kinds = chain(getattr(config, "layer_types", None) or (), repeat(""))
        self._layers = [
            _InPlace(layer, context, tokens, latent_size, kind == "chunked_attention")
            for layer, kind in zip(own.layers, kinds, strict=False)
            if isinstance(layer, DynamicLayer)
        ]

    @property
    def is_latent(self) -> bool:
        return any(layer.is_latent for layer in self._layers)

    @property
    def size_bytes(self) -> int:
        """After the step. With the states of recurrent layers, and the keys of an encoder."""
        sides = "self_attention_cache", "cross_attention_cache"
        caches = [getattr(self.cache, side) for side in sides if hasattr(self.cache, side)]
        parts = [part for cache in caches or [self.cache] for part in (cache, *cache.layers)]
        states = [x for x in tensors_in(list(map(vars, parts))) if x.ndim]
        return sum(x.size_bytes for x in self._layers) + sum(x.nbytes for x in states)


def plain_cache(config: Any) -> Any:
    """An empty one, or None if its layers hold more than keys and values."""
    cache = transformers.DynamicCache(config=config)
    kinds = set(map(type, cache.layers))
    return cache if kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer} else None


def _within_window(query: Any, key: Any, value: Any, window: int) -> Any:
    """The first queries see all keys before them, and the others a window's worth each."""
    early = max(0, window - 1 - (key.shape[2] - query.shape[2]))
    late = attend(query[:, :, early:], key[:, :, -window:], value[:, :, -window:], False)
    if not early:
        return late
    first = attend(query[:, :, :early], key[:, :, : window - 1], value[:, :, : window - 1], True)
    if late.requires_grad:  # The gradient must reach both.
        return torch.cat([first.transpose(1, 2), late.transpose(1, 2)], 1).transpose(1, 2)
    batch, heads, tokens, _ = query.shape
    return late.new_empty(batch, tokens, heads, late.shape[3]).transpose(1, 2)


def _within_chunks(query: Any, key: Any, value: Any, chunk: int) -> Any:
    """The keys begin where a chunk does. The whole chunks among the queries are one batch."""
    batch, heads, tokens, _ = query.shape
    first = min(tokens, (tokens - key.shape[2]) % chunk)
    whole, rest = divmod(tokens - first, chunk)
    runs = (1, first, key.shape[2] - tokens + first), (whole, chunk, chunk), (1, rest, rest)
    for count, queries, keys in filter(all, runs):
        sized = ((query, queries), (key, keys), (value, keys))
        q, k, v = (laid(x, batch * count, x.shape[1], n, x.shape[3]) for x, n in sized)
        attend(q, k, v, queries > 1)
    return query.new_empty(batch, tokens, heads, value.shape[3])


def _attention(module: Any, query: Any, key: Any, value: Any, *args: Any, **keywords: Any) -> Any:
    causal = keywords.get("is_causal")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    causal = bool(causal) and 1 < query.shape[2] <= key.shape[2]
    window = getattr(key, "window", None) or keywords.get("sliding_window")
    if (latents := _latents.get()) is not None:
        _latents.set(None)
        absorbed = query.new_empty(*query.shape[:3], latents.shape[3])
        mixed = attend(absorbed, latents, None, causal, module.kv_lora_rank).transpose(1, 2)
        return laid(mixed, *mixed.shape[:3], value.shape[3]), None
    if (chunk := getattr(key, "chunk_size", None)) and chunk < key.shape[2]:
        return _within_chunks(query, key, value, chunk), None
    if window and causal and window < key.shape[2]:
        return _within_window(query, key, value, window).transpose(1, 2), None
    if window and not causal and query.shape[2] > 1:  # An encoder looks to both sides.
        key, value = key[:, :, : 2 * window - 1], value[:, :, : 2 * window - 1]
    return attend(query, key, value, causal).transpose(1, 2), None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)


def serve(model: Any) -> None:
    """Makes its attention one kernel, and its experts grouped matmuls."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.config._experts_implementation = "grouped_mm"
            if module._can_set_attn_implementation():  # Else it has an attention of its own.
                module.config._attn_implementation = _IMPLEMENTATION
