"""Kernels that write new tokens into a server's cache. A token's slot is its row there.

A write takes as long whatever the cache's size, so the caches may be left out. Each then has a row
for each token.
"""

from __future__ import annotations

from math import prod

from ascendsim.ops.catalogue.library.declaring import ANYTHING, listed_op
from ascendsim.ops.catalogue.move.indexed_parts import store_indexed
from ascendsim.ops.catalogue.serving.signatures import (
    EPSILON,
    by_column,
    extents,
    floats,
    indices,
    operand,
    refuse,
)
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call
from ascendsim.ops.ir.tensors import Spec, View, indexed


def _cached(graph: Builder, slots: View, new: View, cache: View | None) -> View:
    cache, width = cache or graph.allocate(Spec(new.shape, new.dtype)), prod(new.shape[1:])
    table, rows = (graph.reshape(x, (x.shape[0], width)) for x in (cache, new))
    store_indexed(graph, indexed(table, range(1), slots.shape), [slots.unsqueezed(1)], rows)
    return graph.reshape(table, cache.shape)


def _check_cache(call: Call, name: str, new: Spec) -> None:
    cache = operand(call, name)
    if cache and (cache.shape[1:], cache.dtype) != (new.shape[1:], new.dtype):
        row = ", ".join(map(str, new.shape[1:]))
        refuse(
            f"{call.op.name}'s {name} must be {new.dtype} [slots, {row}], not {cache}. Change it."
        )


def _check_tokens(call: Call) -> None:
    indices(call, "slots")
    tokens = extents(call, slots="T")["T"]
    for name, cache in (("keys", "key_cache"), ("values", "value_cache")):
        if (new := operand(call, name)) is None:
            if operand(call, cache):
                refuse(f"cache_tokens has a {cache} and no {name}. Give them, or leave it out.")
        elif len(new.shape) < 2 or new.shape[0] != tokens:
            refuse(f"cache_tokens's {name} must be [{tokens}, ...], not {new.shape}. Reshape it.")
        else:
            _check_cache(call, cache, new)


@listed_op(
    "index", _check_tokens, page=ANYTHING, kinds="fiub", uniform=("keys",),
    optional=("values", "key_cache", "value_cache"),
)  # fmt: skip
def cache_tokens(
    graph: Builder, slots: View, keys: View, values: View | None, key_cache: View | None,
    value_cache: View | None,
) -> tuple[View, ...]:  # fmt: skip
    pairs = (keys, key_cache), (values, value_cache)
    return tuple(_cached(graph, slots, new, cache) for new, cache in pairs if new)


def _check_latents(call: Call) -> None:
    floats(call, "kv", "gamma", "cos", "sin")
    indices(call, "slots")
    n, gamma = extents(call, kv="T width", slots="T"), call.tensors[1]
    by_column(call, gamma.elements, "gamma")
    if (rotary := n["width"] - gamma.elements) <= 0 or rotary % 2:
        refuse(
            f"gamma norms {gamma.elements:,} of kv's {n['width']:,} columns, and the rest are "
            "turned in pairs. Leave an even number of them."
        )
    for name, table in zip(("cos", "sin"), call.tensors[2:], strict=False):
        if table.shape not in [(t, r) for t in (1, n["T"]) for r in (rotary, rotary // 2)]:
            refuse(
                f"norm_rope_cache takes {name} as {n['T'], rotary}, not {table.shape}. Give an "
                "angle for each turned column, or for each pair."
            )
    for name, width in (("latent_cache", gamma.elements), ("rope_cache", rotary)):
        _check_cache(call, name, Spec((n["T"], width), call.dtype))


@listed_op(
    "normalisation", _check_latents, {"epsilon": EPSILON}, optional=("latent_cache", "rope_cache")
)
def norm_rope_cache(
    graph: Builder, kv: View, gamma: View, cos: View, sin: View, slots: View,
    latent_cache: View | None, rope_cache: View | None, epsilon: float,
) -> tuple[View, ...]:  # fmt: skip
    """MLA's new keys: the first columns are normalised, the rest turned, and both cached."""
    latent = gamma.elements
    turned = graph("rope", kv.narrowed(1, latent, kv.shape[1] - latent), cos, sin, interleaved=True)
    normed = graph("rms_norm", kv.narrowed(1, 0, latent), gamma, epsilon=epsilon)
    return _cached(graph, slots, normed, latent_cache), _cached(graph, slots, turned, rope_cache)
