"""Ops that are one launch on the chip, and would decompose on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.overrides import handle_torch_function

from ascendsim.torch.rows import Row, flat, laid, unrecorded

Note = Callable[[Row], None]


class _WholeOp(torch.autograd.Function):  # type: ignore[misc]
    """One launch forwards, and one backwards that reads what `rows` says."""

    @staticmethod
    def forward(context: Any, note: Note, rows: Any, result: Any, *tensors: Any) -> Any:
        context.note, context.rows = note, rows
        context.save_for_backward(*tensors)
        made = result()
        note(rows(None, [made]))
        return made

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        gradients = [x.new_empty(x.shape) for x in context.saved_tensors]
        context.note(context.rows(gradient, gradients))
        return None, None, None, *gradients


def attend(query: Any, key: Any, value: Any, causal: bool, value_size: int | None = None) -> Any:
    """Attention as the chip has it, for use while a recording is made.

    Unlike in torch, the last query of a causal one sees every key. With `value_size` in place of
    `value`, the values are the first columns of the keys.
    """
    return handle_torch_function(attend, (query,), query, key, value, causal, value_size)


def attention(
    note: Note, query: Any, key: Any, value: Any, causal: bool, value_size: int | None = None
) -> Any:
    if min(query.ndim, key.ndim) > 2 and query.shape[-3] % key.shape[-3]:
        raise ValueError(f"{query.shape[-3]} heads cannot share {key.shape[-3]} heads of keys")
    tensors = [query, key] + [value] * (value is not None)

    def by_token(x: Any) -> Any:
        *outer, heads, tokens, depth = (1,) * (x.ndim < 3) + tuple(x.shape)
        with unrecorded():
            return laid(x, prod(outer), tokens, heads, depth)

    def rows(gradient: Any, outputs: list[Any]) -> Row:
        attributes = {"causal": causal} | ({"value_size": value_size} if value_size else {})
        reads, writes = list(map(by_token, tensors)), list(map(by_token, outputs))
        if gradient is None:
            return Row("attention", "Attention", reads, writes, attributes)
        reads.append(by_token(gradient))
        return Row("attention_backward", "AttentionGrad", reads, writes, attributes)

    def result() -> Any:
        shape = *query.shape[:-1], value_size or value.shape[-1]
        if query.ndim != 4:
            return query.new_empty(shape)
        # As the fused kernels lay it out, so that putting the tokens first again is free.
        return query.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2).detach()

    return _WholeOp.apply(note, rows, result, *tensors)


def torch_attention(
    note: Note, query: Any, key: Any, value: Any, is_causal: bool, enable_gqa: bool
) -> Any:
    """Checks and broadcasts as `scaled_dot_product_attention` does."""
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"attention needs one dtype, not {query.dtype}, {key.dtype}, {value.dtype}")
    fits = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]
    own = min(3, query.ndim, key.ndim, value.ndim)  # Axes that need not broadcast.
    shares_heads = own == 3 and key.shape[-3] not in (1, query.shape[-3])
    if not fits or (shares_heads and not enable_gqa):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"attention cannot take the shapes {shapes} with {enable_gqa=}")
    outer = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
    query, key, value = (x.expand(*outer, *x.shape[-own:]) for x in (query, key, value))
    if is_causal and (queries := query.shape[-2]) < key.shape[-2]:  # No query sees the rest.
        key, value = key[..., :queries, :], value[..., :queries, :]
    return attention(note, query, key, value, is_causal and query.shape[-2] == key.shape[-2])


def rms_norm(
    note: Note, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = 0
) -> Any:
    spanned = tuple(normalized_shape)
    if input.shape[-len(spanned) :] != spanned or (weight is not None and weight.shape != spanned):
        raise ValueError(f"rms_norm over {list(spanned)} cannot take {list(input.shape)}")

    def rows(gradient: Any, outputs: list[Any]) -> Row:
        with unrecorded():
            x = laid(input, *input.shape[: -len(spanned)], prod(spanned))
            gamma = weight if weight is None else flat(weight)
        if gradient is None:
            return Row("rms_norm", "RmsNorm", [x, gamma], outputs)
        return Row("rms_norm_backward", "RmsNormGrad", [gradient, x, gamma], outputs)

    tensors = [input] + [weight] * (weight is not None)
    return _WholeOp.apply(note, rows, lambda: torch.empty_like(input), *tensors)
