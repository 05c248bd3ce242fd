"""The aten calls that copy, join, stretch, pick or put."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import torch

from ascendsim.torch.rows import (
    Arguments,
    Launches,
    Translations,
    flat,
    laid,
    tensors_in,
    without_repeats,
)


def _order(x: Any) -> list[int]:
    """Of its axes in memory."""
    strides = x.squeeze().stride()
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _copied(source: Any, result: Any) -> Launches:
    x = without_repeats(source)
    if not x.is_meta:  # A number from the host.
        yield "zeros", [], [result]
    elif x.dtype != result.dtype:
        stretches = x.numel() < result.numel()
        cast = result.new_empty(x.shape) if stretches else result
        yield "cast", [x], [cast]
        if stretches:
            yield "BroadcastTo", [cast], [result]
    elif x.numel() < result.numel():
        yield "BroadcastTo", [x], [result]
    elif x.shape != result.shape or (order := _order(x)) == (wanted := _order(result)):
        into_window = result.nbytes < result.untyped_storage().nbytes()
        yield ("ViewCopy", [None, x], [result]) if into_window else ("clone", [x], [result])
    else:
        views = (y.squeeze().permute(axes) for y, axes in ((x, order), (result, wanted)))
        yield "Transpose", *([view] for view in views), {"perm": tuple(map(order.index, wanted))}


def _copy(arguments: Arguments, outputs: list[Any]) -> Launches:
    return _copied(arguments.get("src", arguments["self"]), outputs[0])


def _repeat(arguments: Arguments, outputs: list[Any]) -> Launches:
    x, (result,) = arguments["self"], outputs
    if x.numel() == result.numel():
        yield "clone", [x], outputs
    else:
        wide = laid(result, result.numel() // x.numel(), x.numel())
        yield "BroadcastTo", [laid(x, 1, x.numel())], [wide]


def _shuffle(arguments: Arguments, outputs: list[Any]) -> Launches:
    """Between the channels and blocks of pixels, in either direction."""
    x, (y,), spreads = arguments["self"], outputs, "upscale_factor" in arguments
    side = arguments["upscale_factor" if spreads else "downscale_factor"]
    rows, columns = (x if spreads else y).shape[-2:]
    planes = x.numel() // (rows * columns * side * side)
    deep, wide = (planes, side, side, rows, columns), (planes, rows, side, columns, side)
    if spreads:
        yield "Transpose", [laid(x, *deep)], [laid(y, *wide)], {"perm": (0, 3, 1, 4, 2)}
    else:
        yield "Transpose", [laid(x, *wide)], [laid(y, *deep)], {"perm": (0, 2, 4, 1, 3)}


def _pad_backward(arguments: Arguments, outputs: list[Any]) -> Launches:
    yield "Slice", [arguments["grad_output"]], outputs


def _stack(arguments: Arguments, outputs: list[Any]) -> Launches:
    dim = arguments["dim"] % outputs[0].ndim
    yield "Concat", [x.unsqueeze(dim) for x in arguments["tensors"]], outputs, {"dim": dim}


def _masked_fill(arguments: Arguments, outputs: list[Any]) -> Launches:
    yield "where", [without_repeats(arguments["mask"]), arguments["self"], None], outputs


def _index_fill(arguments: Arguments, outputs: list[Any]) -> Launches:
    (x,), index = outputs, flat(arguments["index"])
    dim = arguments["dim"] % max(1, x.ndim)
    filling = x.new_empty(*x.shape[:dim], len(index), *x.shape[dim + 1 :])
    yield "IndexAdd", [x, index, filling], outputs, {"dim": dim}


def _indexing(arguments: Arguments, outputs: list[Any]) -> Launches:
    """As whole rows that one list of indices picks."""
    x, indices = arguments["self"], arguments["indices"]
    given, puts = tensors_in(indices), "values" in arguments
    if puts and any(index.dtype == torch.bool for index in given):
        yield "where", [x.new_empty(x.shape, dtype=torch.bool), x, None], outputs
        return
    extents = iter(x.shape)
    rows = 1
    for index in indices:
        spanned = index.ndim if index is not None and index.dtype == torch.bool else 1
        extent = prod(next(extents) for _ in range(spanned))
        rows *= 1 if index is None else extent
    table = laid(x, rows, x.numel() // rows)
    if puts:
        picks = prod(torch.broadcast_shapes(*(index.shape for index in given)))
    else:
        picks = outputs[0].numel() // table.shape[1]
    places = given[0] if given[0].dtype != torch.bool else x.new_empty(picks, dtype=torch.int64)
    moved = laid(arguments.get("values", outputs[0]), picks, table.shape[1])
    if puts:
        yield "IndexAdd", [table, laid(places, picks), moved], [table], {"dim": 0}
    else:
        yield "GatherV2", [table, laid(places, picks)], [moved], {"dim": 0}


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
    "clone _to_copy copy flip roll": _copy,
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
