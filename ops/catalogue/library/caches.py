"""Kernels that write new tokens into a server's cache. A token's slot is its row there.

A write takes as long whatever the cache's size, so the caches may be left out. Each then has a row
for each token.
"""

from __future__ import annotations

from functools import partial
from math import prod

from ascendsim.ops.catalogue.library.declaring import ANYTHING, listed_op
from ascendsim.ops.catalogue.move.indexed_parts import store_indexed
from ascendsim.ops.catalogue.signatures import (
    EPSILON,
    by_column,
    extents,
    floats,
    indices,
    operand,
    refuse,
)
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Keyword
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.tensors import Spec, View, ceil_div, indexed

_NZ_BLOCK_BITS = 256  # Part of the format.


def _cached(graph: Builder, slots: View, new: View, cache: View | None) -> View:
    cache, width = cache or graph.allocate(Spec(new.shape, new.dtype)), prod(new.shape[1:])
    table, rows = (graph.reshape(x, (x.shape[0], width)) for x in (cache, new))
    store_indexed(graph, indexed(table, range(1), slots.shape), [slots.unsqueezed(1)], rows)
    return graph.reshape(table, cache.shape)


def _in_pages(new: Spec, pages: int, page_size: int) -> Spec:
    """A cache in NZ, where each block of a row lies with those of the page's other rows."""
    lanes = _NZ_BLOCK_BITS // new.dtype.bits
    return Spec((pages, prod(new.shape[1:]) // lanes, page_size, lanes), new.dtype)


def _cached_nz(graph: Builder, slots: View, new: View, cache: View | None, page_size: int) -> View:
    cache = cache or graph.allocate(_in_pages(new, ceil_div(slots.elements, page_size), page_size))
    table = indexed(cache.swapped(1, 2), range(2), slots.shape)
    store_indexed(
        graph, table, [slots.unsqueezed(1).unsqueezed(2)], graph.reshape(new, table.shape)
    )
    return cache


def _check_pages(call: Call, name: str, new: Spec, page_size: int) -> None:
    if prod(new.shape[1:]) * new.dtype.bits % _NZ_BLOCK_BITS:
        refuse(f"A cache in NZ needs rows of whole 32 B blocks, unlike {new}. Pad them.", "format")
    cache = operand(call, name)
    wanted = _in_pages(new, cache.shape[0] if cache and cache.shape else 1, page_size)
    if cache and (cache.shape, cache.dtype) != (wanted.shape, wanted.dtype):
        refuse(f"With nz_page_size, {name} must be {wanted}, not {cache}. Change it.")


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
        elif page_size := call.keywords["nz_page_size"]:
            _check_pages(call, cache, new, page_size)
        else:
            _check_cache(call, cache, new)


@listed_op(
    "index", _check_tokens, {"nz_page_size": Keyword(None, parse_count)}, ANYTHING, "fiub",
    uniform=("keys",), optional=("values", "key_cache", "value_cache"),
)  # fmt: skip
def cache_tokens(
    graph: Builder, slots: View, keys: View, values: View | None, key_cache: View | None,
    value_cache: View | None, nz_page_size: int | None,
) -> tuple[View, ...]:  # fmt: skip
    pairs = (keys, key_cache), (values, value_cache)
    write = partial(_cached_nz, page_size=nz_page_size) if nz_page_size else _cached
    return tuple(write(graph, slots, new, cache) for new, cache in pairs if new)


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
