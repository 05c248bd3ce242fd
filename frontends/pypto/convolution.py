"""pypto.conv and its tile, which has a setter and rules of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.algorithm import cube_tile
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Shape, pad_rank, round_up
from ascendsim.ops.stacks.pypto.compiler.refusals import MistakeError, refuse
from ascendsim.pypto import settings
from ascendsim.pypto.enums import DataType
from ascendsim.pypto.failures import forgiving
from ascendsim.pypto.operations import apply
from ascendsim.pypto.products import extras_of
from ascendsim.pypto.tensors import Tensor

_FRACTAL, _BLOCK_BYTES = 16, 32


@dataclass
class TileL1Info:
    tileHin: int = 0
    tileHout: int = 0
    tileWin: int = 0
    tileWout: int = 0
    tileCinFmap: int = 0
    tileCinWeight: int = 0
    tileN: int = 0
    tileBatch: int = 0


@dataclass
class TileL0Info:
    tileH: int = 0
    tileW: int = 0
    tileK: int = 0
    tileN: int = 0


def set_conv_tile_shapes(tile_l1_info: TileL1Info, tile_l0_info: TileL0Info | None = None) -> None:
    if not (isinstance(tile_l1_info, TileL1Info) and isinstance(tile_l0_info, TileL0Info | None)):
        raise InputError("Give set_conv_tile_shapes pypto_impl's TileL1Info and TileL0Info.")
    settings.change(conv_tile=(tile_l1_info, tile_l0_info))


def get_conv_tile_shapes() -> tuple[TileL1Info, TileL0Info, bool]:
    outer, inner = settings.current.get().conv_tile or (TileL1Info(), None)
    return outer, inner or TileL0Info(), inner is not None


def _tile_faults(x: Shape, w: Shape, y: Shape, groups: int, dtype: DType) -> Iterator[str]:
    """As conv_operation_impl.cpp checks them. The buffers are checked as for any conv."""
    (outer, inner, has_inner), block = get_conv_tile_shapes(), _BLOCK_BYTES // dtype.size_bytes
    (height, width), (rows, columns) = (pad_rank(shape[2:], 3)[1:] for shape in (x, y))
    depths = [n * prod(w[2:]) for n in (outer.tileCinFmap, outer.tileCinWeight)]
    bounds = [  # Each is a multiple of the first figure, up to the second.
        ("tileHin", outer.tileHin, 1, height),
        ("tileWin", outer.tileWin, 1, width),
        ("tileBatch", outer.tileBatch, 1, 1),
        ("tileCinFmap", outer.tileCinFmap, block, w[1]),
        ("tileCinWeight", outer.tileCinWeight, block, w[1]),
        ("L1's tileN", outer.tileN, _FRACTAL, w[0] // groups),
        ("tileHout", outer.tileHout, 1, 1 if columns % _FRACTAL else rows),
        ("tileWout", outer.tileWout, _FRACTAL, columns),
    ] + has_inner * [
        ("tileH", inner.tileH, 1, outer.tileHout),
        ("tileW", inner.tileW, _FRACTAL, outer.tileWout),
        ("tileK", inner.tileK, block, min(depths)),
        ("L0's tileN", inner.tileN, _FRACTAL, outer.tileN),
    ]
    for name, extent, unit, most in bounds:
        if extent % unit or not 0 < extent <= round_up(most, unit):
            steps = f", in steps of {unit}" * (unit > 1)
            yield f"{name} is {extent}. Keep it from {unit} to {round_up(most, unit)}{steps}."
    if inner.tileK > 0 and any(depth % inner.tileK for depth in depths):
        yield f"tileK is {inner.tileK}. Make it divide {' and '.join(map(str, set(depths)))}."


@forgiving
def conv(
    input_conv: Tensor,
    weight: Tensor,
    out_dtype: DataType,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    *,
    groups: int = 1,
    transposed: bool = False,
    output_paddings: Sequence[int] | None = None,
    extend_params: Mapping[str, Any] | None = None,
) -> Any:
    op, now, extras = find_op("conv"), settings.current.get(), extras_of(extend_params)
    if now.conv_tile is None:
        raise MistakeError("tile", "conv has no tile. Call pypto.set_conv_tile_shapes first.")
    if extras["scale"] is not None:
        raise InputError("conv's scale is not modelled. Multiply after it.")
    window = {"strides": strides, "paddings": paddings, "dilations": dilations, "groups": groups}
    x, w = input_conv._spec, weight._spec
    result = op.geometry(bind(op, (x, w), window)[0]).space
    for fault in _tile_faults(x.shape, w.shape, result, groups, x.dtype):
        refuse("tile", fault)
    outer, inner = now.conv_tile
    inner = inner or TileL0Info(outer.tileHout, outer.tileWout, _FRACTAL, outer.tileN)
    extents = (max(1, n) for n in (inner.tileH * inner.tileW, inner.tileK, inner.tileN))
    given = {"input_conv": input_conv, "weight": weight, "bias": extras["bias"], **window}
    given |= {"out_dtype": out_dtype, "transposed": transposed, "relu": extras["relu"]}
    settings.change(cube_tile=cube_tile(*extents), cube_site=None)
    try:
        return apply(op, given)
    finally:
        settings.current.set(now)
