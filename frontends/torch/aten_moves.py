"""The aten calls that copy, join, stretch, pick or put."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial
from math import prod
from typing import Any

import torch

from ascendsim.torch.routing import COPY, STAGING
from ascendsim.torch.rows import (
    Arguments,
    Launches,
    Translations,
    flat,
    laid,
    read_as,
    storage_id,
    tensors_in,
)


def _copy(arguments: Arguments, outputs: list[Any]) -> Launches:
    source, result = arguments.get("src", arguments["self"]), outputs[0]
    if not source.is_meta:  # A number from the host.
        yield "Fill", [], [result]
    elif source.numel() > result.numel():  # The real parts of complex numbers.
        yield COPY, [source[..., 0]], [result]
    else:
        yield COPY, [source], [result]


def own_table(x: Any, result: Any) -> Generator[Any, None, Any]:
    """The library's puts work in place, so one that does not starts with a copy."""
    if storage_id(x) != storage_id(result):
        yield STAGING, [x], [result]
    return result


def _repeat(arguments: Arguments, outputs: list[Any]) -> Launches:
    x, (result,) = arguments["self"], outputs
    if x.numel() == result.numel():
        yield COPY, [read_as(x, *result.shape)], outputs
    else:
        wide = laid(result, result.numel() // x.numel(), x.numel())
        yield "BroadcastTo", [read_as(x, 1, x.numel())], [wide]


def _shuffle(arguments: Arguments, outputs: list[Any]) -> Launches:
    """Between the channels and blocks of pixels, in either direction."""
    x, (y,), spreads = arguments["self"], outputs, "upscale_factor" in arguments
    side = arguments["upscale_factor" if spreads else "downscale_factor"]
    rows, columns = (x if spreads else y).shape[-2:]
    planes = x.numel() // (rows * columns * side * side)
    deep, wide = (planes, side, side, rows, columns), (planes, rows, side, columns, side)
    if spreads:
        yield "Transpose", [read_as(x, *deep)], [laid(y, *wide)], {"perm": (0, 3, 1, 4, 2)}
    else:
        yield "Transpose", [read_as(x, *wide)], [laid(y, *deep)], {"perm": (0, 2, 4, 1, 3)}


def _pad_backward(arguments: Arguments, outputs: list[Any]) -> Launches:
    yield "Slice", [arguments["grad_output"]], outputs


def _stack(arguments: Arguments, outputs: list[Any]) -> Launches:
    dim = arguments["dim"] % outputs[0].ndim
    yield "Concat", [x.unsqueeze(dim) for x in arguments["tensors"]], outputs, {"dim": dim}


def _masked_fill(arguments: Arguments, outputs: list[Any]) -> Launches:
    x = yield from own_table(arguments["self"], outputs[0])
    yield "MaskedFill", [x, arguments["mask"]], outputs


def _index_fill(arguments: Arguments, outputs: list[Any]) -> Launches:
    (x,), index = outputs, flat(arguments["index"])
    dim = arguments["dim"] % max(1, x.ndim)
    yield from own_table(arguments["self"], x)
    filling = x.new_empty(*x.shape[:dim], len(index), *x.shape[dim + 1 :])
    yield "IndexAdd", [x, index, filling], outputs, {"dim": dim}


def _indexing(arguments: Arguments, outputs: list[Any]) -> Launches:
    """As one list of indices into the middle axis of [outer, indexed, run]."""
    x, indices = arguments["self"], arguments["indices"]
    given, puts = tensors_in(indices), "values" in arguments
    if puts and any(index.dtype == torch.bool for index in given):
        yield "where", [x.new_empty(x.shape, dtype=torch.bool), x, None], outputs
        return
    is_indexed = [
        index is not None
        for index in indices
        for _ in range(index.ndim if index is not None and index.dtype == torch.bool else 1)
    ]
    axes = [axis for axis, indexed in enumerate(is_indexed) if indexed]
    outer, rows = prod(x.shape[: axes[0]]), prod(x.shape[axis] for axis in axes)
    run = x.numel() // (outer * rows)
    if puts:
        picks = prod(torch.broadcast_shapes(*(index.shape for index in given)))
    else:
        picks = outputs[0].numel() // (outer * run)
    is_whole = given[0].dtype != torch.bool and given[0].numel() == picks
    places = read_as(given[0], picks) if is_whole else x.new_empty(picks, dtype=torch.int64)
    attributes = {"dim": 1, "axes_apart": axes[-1] - axes[0] >= len(axes)}
    if not puts:
        inputs = [read_as(x, outer, rows, run), None, None, places]
        yield "Index", inputs, [read_as(outputs[0], outer, picks, run)], attributes
        return
    table = read_as((yield from own_table(x, outputs[0])), outer, rows, run)
    if picks:
        values, shape = arguments["values"], (outer, picks, run)
        is_whole = values.is_meta and values.numel() == prod(shape)
        moved = read_as(values, *shape) if is_whole else x.new_empty(shape)
        if not is_whole:
            yield "Fill", [], [moved]  # The values are stretched first.
        yield "IndexPut", [table, moved, None, None, places], [table], attributes


def _as_type(kind: str, arguments: Arguments, outputs: list[Any]) -> Launches:
    yield kind, tensors_in(arguments)[:1], outputs[:1]


def _resizings(rank: int) -> Translations:
    nearest = f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"
    linear = f"upsample_{('linear', 'bilinear', 'trilinear')[rank - 1]}{rank}d"
    return {
        f"reflection_pad{rank}d replication_pad{rank}d": partial(_as_type, "MirrorPad"),
        f"reflection_pad{rank}d_backward replication_pad{rank}d_backward": _pad_backward,
        " ".join(nearest): partial(_as_type, "UpsampleNearest"),
        " ".join(f"{x}_backward" for x in nearest): partial(_as_type, "UpsampleNearest2dGrad"),
        linear: partial(_as_type, "UpsampleBilinear2d"),
        f"{linear}_backward": partial(_as_type, "UpsampleBilinear2dGrad"),
    }


TRANSLATIONS: Translations = {
    "clone _to_copy copy": _copy,
    "flip roll": partial(_as_type, "TensorMove"),
    "tril": partial(_as_type, "Tril"),
    "triu": partial(_as_type, "Triu"),
    "repeat": _repeat,
    "pixel_shuffle pixel_unshuffle": _shuffle,
    "stack": _stack,
    "masked_fill": _masked_fill,
    "index_fill": _index_fill,
    "index _unsafe_index index_put _index_put_impl": _indexing,
    "nonzero": partial(_as_type, "NonZero"),
    "constant_pad_nd slice_backward": partial(_as_type, "Pad"),
    **_resizings(1),
    **_resizings(2),
    **_resizings(3),
}
