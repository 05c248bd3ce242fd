"""A matmul as the cube sees it, and how a cube tile is held in L1 and L0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.configs.model import Device
from ascendsim.ops.ir.cube import (
    ACCUMULATOR_BYTES,
    MX_BLOCK,
    SCALE_BYTES,
    capacities,
    fractal,
    sums_dtype,
)
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, Picks, Region
from ascendsim.ops.ir.tensors import Scalar, Shape, View, ceil_div, round_up, with_extent


@dataclass(frozen=True, slots=True)
class Product:
    """The views are laid over the space (k, batch..., m, n)."""

    space: Shape
    a: View
    b: View
    c: View
    bias: View | None
    scale: View | Scalar | None
    rate: str
    relu: bool
    split_k: int
    source: str
    block_scales: tuple[Callable[[Shape], Region], ...] = ()  # For a tile of A, and of B.

    @property
    def dtype(self) -> DType:
        return self.a.dtype

    @property
    def accumulator(self) -> DType:
        return sums_dtype(self.dtype)

    @staticmethod
    def of(node: Node) -> Product:
        a, b, bias, scale, _, *scales = node.call.arguments
        assert isinstance(a, View) and isinstance(b, View)  # noqa: PT018
        keywords, rank = node.call.keywords, len(node.space) + 1
        a = (a.swapped(-1, -2) if keywords["a_trans"] else a).padded(rank).swapped(0, -1)
        b = (b.swapped(-1, -2) if keywords["b_trans"] else b).padded(rank).swapped(0, -2)
        pairs = zip(scales, (-2, -1), strict=False)
        block_scales = (partial(_scales_for, x, axis) for x, axis in pairs if isinstance(x, View))
        return Product(
            (a.shape[0], *node.space), a, b, node.outputs[0].padded(rank),
            bias.padded(rank) if isinstance(bias, View) else None,
            scale.padded(rank) if isinstance(scale, View) else scale,  # type: ignore[arg-type]
            "hf32" if keywords["hf32"] else a.dtype, keywords["relu"], keywords["split_k"],
            node.source,
            tuple(block_scales),
        )  # fmt: skip


def _scales_for(scales: View, axis: int, shape: Shape) -> Region:
    """`scales` are [batch..., rows, pairs, 2], and `axis` is that of the space for their rows."""
    pairs, padded = scales.shape[-2], scales.padded(len(shape) + 1)

    def index(at: Sequence[Array]) -> tuple[tuple[Any, ...], bool]:
        batch = (x % n for x, n in zip(at[1:-2], padded.shape[1:], strict=False))
        return (0, *batch, at[axis], at[0] // (2 * MX_BLOCK), at[0] // MX_BLOCK % 2), True

    sizes, strides = (
        with_extent((2 * pairs, *x[1:-3], n, n), axis % len(shape), x[-3])
        for x, n in ((padded.shape, 1), (padded.strides, 0))
    )
    # The cube reads them in blocks that are laid out for it.
    view = replace(padded, shape=sizes, strides=with_extent(strides, 0, 1), format="NZ")
    return Region(
        view, with_extent(shape, 0, ceil_div(shape[0], MX_BLOCK)), picks=Picks(padded, index)
    )


@dataclass(frozen=True, slots=True)
class CubeLayout:
    """One multiply is m x k x n. A core accumulates a block of C, a panel of K at a time."""

    m: int
    k: int
    n: int
    block_m: int
    panel_k: int
    block_n: int
    unit: int
    dtype: DType

    def _padded(self, first: int, second: int, dtype: DType) -> int:
        return dtype.bytes_of(round_up(first, self.unit) * round_up(second, self.unit))

    def sizes(self, product: Product) -> dict[str, dict[str, int]]:
        """The bytes of each buffer, by memory."""
        dtype, columns = self.dtype, round_up(self.block_n, self.unit)
        sizes = {
            "L1": {
                "A": self._padded(self.block_m, self.panel_k, dtype),
                "B": self._padded(self.block_n, self.panel_k, dtype),
            },
            "L0A": {"A": self._padded(self.m, self.k, dtype)},
            "L0B": {"B": self._padded(self.n, self.k, dtype)},
            "L0C": {"C": self._padded(self.block_m, self.block_n, product.accumulator)},
        }
        if product.bias is not None:
            sizes["L1"]["bias"] = columns * ACCUMULATOR_BYTES
            sizes["BT"] = {"bias": columns * ACCUMULATOR_BYTES}
        if isinstance(product.scale, View):
            sizes["L1"]["scale"] = columns * SCALE_BYTES
            sizes["FB"] = {"scale": columns * SCALE_BYTES}
        return sizes

    def overflowing(self, product: Product, device: Device) -> list[str]:
        room = capacities(device)
        return [
            name for name, held in self.sizes(product).items() if sum(held.values()) > room[name]
        ]


def layout_of(product: Product, tile: CubeTile, device: Device, blocks: bool) -> CubeLayout:
    """The tile clipped to the matrices. Without `blocks`, mL1 and nL1 count for nothing."""
    k, *_, m, n = product.space
    return CubeLayout(
        min(tile.m[0], m), min(tile.k[0], k), min(tile.n[0], n),
        min(tile.m[blocks], m), min(tile.k[1], k), min(tile.n[blocks], n),
        fractal(product.dtype, device), product.dtype,
    )  # fmt: skip


def shrunk_to_fit(layout: CubeLayout, product: Product, device: Device) -> CubeLayout:
    """Gives up sharing between blocks first, then the panel's depth, then the L0 tile."""

    def fewer(extent: int, step: int) -> int:
        return max(1, ceil_div(extent, step) // 2) * step

    while over := layout.overflowing(product, device):
        m, k, n, unit = layout.m, layout.k, layout.n, layout.unit
        if layout.block_m > m and layout.block_m * n >= layout.block_n * m:
            layout = replace(layout, block_m=fewer(layout.block_m, m))
        elif layout.block_n > n:
            layout = replace(layout, block_n=fewer(layout.block_n, n))
        elif over == ["L1"] and layout.panel_k > k:
            layout = replace(layout, panel_k=fewer(layout.panel_k, k))
        elif n > unit and over[-1] != "L0A":
            layout = replace(layout, n=fewer(n, unit), block_n=fewer(n, unit))
        elif k > unit and over[-1] in ("L1", "L0A", "L0B"):
            layout = replace(layout, k=fewer(k, unit), panel_k=fewer(k, unit))
        elif m > unit:
            layout = replace(layout, m=fewer(m, unit), block_m=fewer(m, unit))
        else:
            raise InputError(f"no cube tile fits this device's {over[0]}. Give it a larger one.")
    return layout
