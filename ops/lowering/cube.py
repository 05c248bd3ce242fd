"""A matmul as a stage on the cube cores: GM to L1, L1 to L0, multiply into L0C, out by FIXP."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import cast

import numpy as np

from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import widened
from ascendsim.ops.ir.cube import capacities, fixpipe, rounded
from ascendsim.ops.ir.products import product_of
from ascendsim.ops.ir.program import (
    Array,
    Compute,
    Constant,
    CubeWork,
    Instruction,
    Operand,
    Region,
    Stage,
)
from ascendsim.ops.ir.tensors import Shape, View, ceil_div, clip, pad_rank, with_extent
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.ops.lowering.candidates import halved
from ascendsim.ops.lowering.cube_layout import CubeLayout, Product
from ascendsim.ops.lowering.vector import BodyWriter, Pipeline


def multiply(mantissa_bits: int | None, a: Array, b: Array) -> Array:
    """Batches of A and B tiles at one k step. float64 holds sums of int8 products exactly."""
    whole = parse_dtype(a.dtype).kind == "i"
    a, b = (x.astype(np.float64) if whole else widened(x) for x in (a, b))
    left = np.moveaxis(a[0, ..., 0, 0], 0, -1)
    right = np.moveaxis(b[0, ..., 0, 0, :, :], 0, -3)
    rows, columns = left.shape[-3:-1], right.shape[-2:]
    left = left.reshape(*left.shape[:-3], prod(rows), -1)
    right = right.reshape(*right.shape[:-2], prod(columns))
    if mantissa_bits is not None:
        left, right = rounded(left, mantissa_bits), rounded(right, mantissa_bits)
    product = product_of(left, right)
    return np.asarray(product.reshape(1, 1, *product.shape[:-2], *rows, *columns))


def _scaled_multiply(a: Array, b: Array, a_scales: Array, b_scales: Array) -> Array:
    return multiply(None, widened(a) * widened(a_scales), widened(b) * widened(b_scales))


class CubeWriter:
    """Writes one layout's instructions for each class of block.

    With an `epilogue`, each finished block goes to the two vector cores beside the cube core, which
    take half its rows each.
    """

    def __init__(
        self,
        product: Product,
        layout: CubeLayout,
        device: Device,
        buffers: int | None,
        epilogue: Pipeline | None = None,
        epilogue_tile: Shape | None = None,
    ) -> None:
        self.product, self.layout, self.device = product, layout, device
        self.tiles = TileBuilder(device, product.source, buffers)
        self.m_axis, self.n_axis = len(product.space) - 2, len(product.space) - 1
        self.block = self._shape(layout.block_m, 1, layout.block_n)
        self.per: Shape | None = None
        self.single: list[str] = []
        self.streams_sums = False  # As the library does, so that one slot of L0C is enough.
        room = capacities(device)
        for memory, held in layout.sizes(product).items():
            slots = 2 if buffers != 1 and 2 * sum(held.values()) <= room[memory] else 1
            if slots < (buffers or 2) and memory in ("L1", "L0A", "L0B"):
                self.single.append(memory)
            for name, size_bytes in held.items():
                self.tiles.reserve(name, memory, size_bytes, slots)
        self.fixpipe = partial(fixpipe, product.c.dtype, product.relu)
        self.is_direct = device.transfer.path("L0C", "UB") is not None
        self.finished: tuple[Operand | Constant, ...] = ()  # What the epilogue reads.
        self.helpers = self._helpers(epilogue, epilogue_tile, buffers) if epilogue else []

    def stage(self, cores: int, k_chunk: int | None = None) -> Stage:
        """With `k_chunk`, each such piece of K is a product of its own, stored beside the last."""
        space, layout = self.product.space, self.layout
        tile = with_extent(self.block, 0, k_chunk or space[0])
        self.per = self._shape(1, k_chunk, 1) if k_chunk else None
        classes = tile_classes(space, tile, partial(self.tiles.body, self._block))
        # A band of A stays in L2 while B streams past it. A wave should be about square.
        rows = max(1, round((cores * layout.block_n / layout.block_m) ** 0.5))
        # Of L2, for an operand that should stay there while the other passes.
        kept_bytes = 0.75 * self.device.cache.full_hit_share * self.device.memory.l2_bytes
        if self.product.b.size_bytes / prod(self.product.b.shape[1:-2]) > kept_bytes:
            # B comes from HBM again for each band, so the bands are as tall as L2 allows.
            rows = max(
                rows, int(kept_bytes // self.product.dtype.bytes_of(layout.block_m * space[0]))
            )
        band = self.m_axis, min(rows, ceil_div(space[-2], layout.block_m))
        return self.tiles.stage("cube", cores, tile, classes, band=band)

    def _helpers(
        self, epilogue: Pipeline, asked: Shape | None, buffers: int | None
    ) -> list[BodyWriter]:
        c = self.product.c
        if not self.is_direct:
            self.tiles.reserve(
                "C", "WORKSPACE", prod(self.block) * c.dtype.size_bytes, buffers or 2
            )
        count = max(1, self.device.vector_cores // self.device.cube_cores)
        tile = self._shape(ceil_div(self.layout.block_m, count), 1, self.layout.block_n)
        tile = clip(tile, pad_rank(asked, len(tile))) if asked else tile
        while epilogue.layout(tile, buffers or 2).ub_bytes > epilogue.capacity_bytes:
            if (smaller := halved(epilogue, tile)) is None:
                break
            tile = smaller
        fit, piped = epilogue.fit(tile, buffers), (c, self._fetch)
        return [
            BodyWriter(epilogue, fit, self.tiles.arena, helper=n + 1, piped=piped)
            for n in range(count)
        ]

    def _fetch(self, load: Instruction) -> Instruction:
        """In place of a vector core's load of the product."""
        reads = tuple(
            replace(x, shape=clip(load.write.shape, x.shape)) if isinstance(x, Operand) else x
            for x in self.finished
        )
        if not self.is_direct:
            return replace(load, reads=reads)
        return replace(
            load, name="C to UB", pipe="FIXP", reads=reads, compute=self.fixpipe, helper=0
        )

    def _shape(self, m: int, k: int, n: int) -> Shape:
        return (k, *(1,) * (self.m_axis - 1), m, n)

    def _to_table(self, name: str, table: str, view: View, shape: Shape) -> Operand:
        staged = self.tiles.load(name, Region(view, clip(shape, view.shape)), "L1")
        held = self.tiles.buffer(
            name, table, view.dtype, staged.shape, clip(self.block, view.shape)
        )
        self.tiles.emit(f"{name} to {table}", "MTE1", (staged,), held)
        return held

    def _block(self, shape: Shape) -> None:
        tiles, product, (k, *_, m, n) = self.tiles, self.product, shape
        c_shape = self._shape(m, 1, n)
        bias = self._to_table("bias", "BT", product.bias, c_shape) if product.bias else None
        sums = tiles.sums("C", product.dtype, c_shape, bias, self.block)
        for depth in tiles.loop(0, k, self.layout.panel_k):
            self._panel(sums, m, depth, n)
        is_alone = len(tiles.arena.buffers[sums.buffer].addresses) == 1
        if self.streams_sums and is_alone and not (self.helpers and self.is_direct):
            sums = tiles.streamed("C", sums)
        scale: tuple[Operand | Constant, ...] = ()
        if isinstance(product.scale, View):
            scale = (self._to_table("scale", "FB", product.scale, c_shape),)
        elif product.scale is not None:
            scale = (Constant(product.scale, DType.FP32, DType.FP32),)
        if not self.helpers:
            tiles.store("C", sums, Region(product.c, c_shape, self.per), self.fixpipe, *scale)
            return
        self.finished = (sums, *scale)
        if not self.is_direct:
            self.finished = (
                passed := tiles.buffer("C", "WORKSPACE", product.c.dtype, c_shape, self.block),
            )
            tiles.emit("store C", "FIXP", (sums, *scale), passed, self.fixpipe)
        self._epilogue(m, n)

    def _panel(self, sums: Operand, m: int, k: int, n: int) -> None:
        tiles, product, layout = self.tiles, self.product, self.layout
        frames = (
            self._shape(layout.block_m, layout.panel_k, 1),
            self._shape(1, layout.panel_k, layout.block_n),
        )
        shapes = self._shape(m, k, 1), self._shape(1, k, n)
        a = tiles.load("A", Region(product.a, shapes[0]), "L1", frame=frames[0])
        b = tiles.load("B", Region(product.b, shapes[1], weights=True), "L1", frame=frames[1])
        scales = [
            tiles.load(f"{name} scales", region_of(shape), "MX", shape, frame)
            for name, region_of, shape, frame in zip(
                "AB", product.block_scales, shapes, frames, strict=False
            )
        ]
        bits = self.device.cube.hf32_mantissa_bits if product.rate == "hf32" else None
        compute = cast(Compute, _scaled_multiply if scales else partial(multiply, bits))
        for depth in tiles.loop(0, k, layout.k, batchable=True):
            for height in tiles.loop(self.m_axis, m, layout.m):
                left = tiles.move("A", replace(a, shape=self._shape(height, depth, 1)), "L0A")
                for width in tiles.loop(self.n_axis, n, layout.n):
                    right = tiles.move("B", replace(b, shape=self._shape(1, depth, width)), "L0B")
                    own = (
                        replace(x, shape=y.shape)
                        for x, y in zip(scales, (left, right), strict=False)
                    )
                    work = CubeWork(product.rate, product.dtype, height, depth, width)
                    part = replace(sums, shape=self._shape(height, 1, width))
                    tiles.emit("mmad", "CUBE", (left, right, *own), part, compute, (work,), np.add)

    def _epilogue(self, m: int, n: int) -> None:
        tiles, share = self.tiles, ceil_div(m, len(self.helpers))
        for helper, start in zip(self.helpers, range(0, m, share), strict=False):
            with tiles.repeated(self.m_axis, start, share, 1):
                for rows in tiles.loop(self.m_axis, min(share, m - start), helper.fit.tile[-2]):
                    for width in tiles.loop(self.n_axis, n, helper.fit.tile[-1]):
                        tiles.add(*helper.body(self._shape(rows, 1, width)))
