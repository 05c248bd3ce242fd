"""Attention, which is one launch on the chip and would decompose on the meta device.

`torch_attention` follows op-plugin's opapi/ScaledDotProductAttentionKernelNpuOpApi.cpp.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch.overrides import handle_torch_function

from ascendsim.torch.rows import Row, laid, read_as, unrecorded

Note = Callable[..., None]  # It takes the rows of one call.

# What op-plugin gives its fused kernel.
_FUSED_DTYPES = torch.float16, torch.bfloat16, torch.float32
_MOST_HEADS, _MOST_DEPTH, _FP32_DEPTH_UNIT = 2048, 512, 4
_CAUSAL_MASK_SIDE = 2048


class _Part(NamedTuple):
    """So many queries, and the keys that they see."""

    queries: int
    keys: int
    causal: bool


class _WholeOp(torch.autograd.Function):  # type: ignore[misc]
    """One call forwards, and one backwards that reads what `rows` says."""

    @staticmethod
    def forward(context: Any, note: Note, rows: Any, result: Any, *tensors: Any) -> Any:
        context.note, context.rows = note, rows
        context.save_for_backward(*tensors)
        made = result()
        note(*rows(None, [made]))
        return made

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        gradients = [x.new_empty(x.shape) for x in context.saved_tensors]
        context.note(*context.rows(gradient, gradients))
        return None, None, None, *gradients


def _fused(
    note: Note,
    tensors: Sequence[Any],
    parts: Sequence[_Part],
    shaped: Callable[..., Any],
    result: Callable[[], Any],
    mask: Any = None,
    **attributes: int,
) -> Any:
    """`shaped` is `read_as` if views are copied first, and else `laid`."""

    def by_token(given: Sequence[Any], part: _Part) -> Iterator[Any]:
        for x, tokens in zip(given, (part.queries, part.keys, part.keys), strict=False):
            *outer, heads, _, depth = (1,) * (x.ndim < 3) + tuple(x.shape)
            with unrecorded():
                own = shaped(x, prod(outer), tokens, heads, depth)
            yield own

    def rows(gradient: Any, outputs: list[Any]) -> Iterator[Row]:
        for part in parts:
            known = {"causal": part.causal, **attributes}
            reads, writes = list(by_token(tensors, part)), list(by_token(outputs, part))
            if gradient is None:
                reads += [mask] * (mask is not None)
                yield Row("attention", "Attention", reads, writes, known)
            else:
                reads += by_token([gradient], part)
                yield Row("attention_backward", "AttentionGrad", reads, writes, known)

    return _WholeOp.apply(note, rows, result, *tensors)


def attend(query: Any, key: Any, value: Any, causal: bool, value_size: int | None = None) -> Any:
    """Attention as a server has it, for use while a recording is made. It copies no view.

    Unlike in torch, the last query of a causal one sees every key. With `value_size` in place of
    `value`, the values are the first columns of the keys.
    """
    return handle_torch_function(attend, (query,), query, key, value, causal, value_size)


def _check_heads(query: Any, key: Any) -> None:
    if min(query.ndim, key.ndim) > 2 and query.shape[-3] % key.shape[-3]:
        raise ValueError(f"{query.shape[-3]} heads cannot share {key.shape[-3]} heads of keys")


def attention(
    note: Note, query: Any, key: Any, value: Any, causal: bool, value_size: int | None = None
) -> Any:
    def result() -> Any:
        shape = *query.shape[:-1], value_size or value.shape[-1]
        if query.ndim != 4:
            return query.new_empty(shape)
        # With the tokens first, so that merging the heads again is free.
        return query.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2).detach()

    _check_heads(query, key)
    tensors = [query, key] + [value] * (value is not None)
    parts = [_Part(query.shape[-2], key.shape[-2], causal)]
    sizes = {"value_size": value_size} if value_size else {}
    return _fused(note, tensors, parts, laid, result, **sizes)


def _check(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, enable_gqa: bool) -> None:
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"attention needs one dtype, not {query.dtype}, {key.dtype}, {value.dtype}")
    fits = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]
    has_heads = min(query.ndim, key.ndim, value.ndim) > 2
    shares_heads = has_heads and key.shape[-3] not in (1, query.shape[-3])
    if not fits or (shares_heads and not enable_gqa):
        shapes = ", ".join(str(list(x.shape)) for x in (query, key, value))
        raise ValueError(f"attention cannot take the shapes {shapes} with {enable_gqa=}")
    _check_heads(query, key)
    if mask is not None and is_causal:
        raise ValueError("torch_npu takes attn_mask or is_causal. Put the triangle into the mask.")
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        raise TypeError(
            f"torch_npu takes a mask of bool or {query.dtype}, not {mask.dtype}. Cast the mask."
        )


def _is_fused(query: Any, key: Any, value: Any, mask: Any) -> bool:
    is_ragged = any(x.shape[-1] % _FP32_DEPTH_UNIT for x in (query, value))
    return bool(
        query.ndim == key.ndim == value.ndim == 4
        and query.dtype in _FUSED_DTYPES
        and not (query.dtype == torch.float32 and is_ragged)
        and (mask is None or mask.dtype == torch.bool)
        and query.shape[1] <= _MOST_HEADS
        and query.shape[3] <= _MOST_DEPTH
    )


def _hidden_keys(mask: Any, scores: tuple[int, ...]) -> Any:
    """The kernel's mask marks what is hidden, and only a few of its shapes broadcast."""
    batch, heads, *matrix = scores
    whole = mask.expand(scores)
    outer = (), (1, 1), (batch, 1), (batch, heads)
    is_taken = list(mask.shape[-2:]) == matrix and mask.shape[:-2] in outer
    return (mask if is_taken else whole).logical_not()


def _parts(queries: int, keys: int, is_causal: bool) -> list[_Part]:
    """torch's triangle starts at the first key. Queries past its end see every key."""
    if not is_causal:
        return [_Part(queries, keys, False)]
    side = min(queries, keys)
    return [_Part(side, side, True)] + [_Part(queries - side, keys, False)] * (queries > side)


def torch_attention(
    note: Note,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention`: one fused kernel, or else torch's separate ops."""
    mask, is_causal = attn_mask, bool(is_causal)
    _check(query, key, value, mask, is_causal, enable_gqa)
    if not _is_fused(query, key, value, mask):
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -inf)
        return torch._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    (batch,) = torch.broadcast_shapes(*(x.shape[:1] for x in (query, key, value)))
    tensors = [x.expand(batch, *x.shape[1:]) for x in (query, key, value)]
    rows = tuple(tensors[0].shape[:3])
    if is_causal:  # op-plugin builds this anew for each call.
        query.new_ones(_CAUSAL_MASK_SIDE, _CAUSAL_MASK_SIDE, dtype=torch.bool).triu(1)
    elif mask is not None:
        mask = _hidden_keys(mask, (*rows, key.shape[2]))
    parts = _parts(query.shape[2], key.shape[2], is_causal)
    return _fused(
        note, tensors, parts, read_as, lambda: query.new_empty(*rows, value.shape[3]), mask
    )
