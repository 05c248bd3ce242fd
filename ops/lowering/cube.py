"""A matmul as a stage on the cube cores: GM to L1, L1 to L0, multiply into L0C, out by FIXP."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import convert
from ascendsim.ops.ir.cube import capacities
from ascendsim.ops.ir.program import (
    Array,
    Body,
    Compute,
    Constant,
    CubeWork,
    Instruction,
    Loop,
    Operand,
    Region,
    Stage,
)
from ascendsim.ops.ir.tensors import Shape, View, ceil_div, clip, pad_rank, with_extent
from ascendsim.ops.lowering.candidates import halved
from ascendsim.ops.lowering.cube_layout import CubeLayout, Product
from ascendsim.ops.lowering.tiling import Arena, flags, sweep, tile_classes
from ascendsim.ops.lowering.vector import BodyWriter, Pipeline


def multiply(mantissa_bits: int | None, a: Array, b: Array) -> Array:
    """Batches of A and B tiles at one k step. float64 holds sums of int8 products exactly."""
    exact: Any = np.float64 if a.dtype.kind == "i" else np.float32
    left = np.moveaxis(a[0, ..., 0, 0], 0, -1)
    right = np.moveaxis(b[0, ..., 0, 0, :, :], 0, -3)
    rows, columns = left.shape[-3:-1], right.shape[-2:]
    left = left.astype(exact, copy=False).reshape(*left.shape[:-3], prod(rows), -1)
    right = right.astype(exact, copy=False).reshape(*right.shape[:-2], prod(columns))
    if mantissa_bits is not None:
        left, right = _rounded(left, mantissa_bits), _rounded(right, mantissa_bits)
    product = left @ right
    return np.asarray(product.reshape(1, 1, *product.shape[:-2], *rows, *columns))


def _rounded(values: Array, mantissa_bits: int) -> Array:
    fraction, exponent = np.frexp(values)
    return np.asarray(
        np.ldexp(np.rint(fraction * 2 ** (mantissa_bits + 1)), exponent - mantissa_bits - 1)
    )


def _fixpipe(dtype: DType, relu: bool, sums: Array, scale: Array | None = None) -> Array:
    if scale is not None:
        sums = sums.astype(np.float32) * scale.astype(np.float32)
    if relu:
        sums = np.maximum(sums, 0)
    return sums if sums.dtype == dtype.numpy else convert(sums, dtype, "RINT", saturate=True)


class CubeWriter:
    """Allocates one layout's buffers and writes the instructions for each class of block.

    With an `epilogue`, each finished block is handed through a workspace in L2 to the two vector
    cores beside the cube core, which take half its rows each.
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
        self.arena, self.index = Arena(), dict[tuple[str, str], int]()
        self.m_axis, self.n_axis = len(product.space) - 2, len(product.space) - 1
        self.block = self._shape(layout.block_m, 1, layout.block_n)
        self.per: Shape | None = None
        self.single: list[str] = []
        room = capacities(device)
        for memory, held in layout.sizes(product).items():
            slots = 2 if buffers != 1 and 2 * sum(held.values()) <= room[memory] else 1
            if slots < (buffers or 2) and memory in ("L1", "L0A", "L0B"):
                self.single.append(memory)
            for name, size_bytes in held.items():
                self.index[memory, name] = self.arena.allocate(name, memory, size_bytes, slots)
        self.helpers = self._helpers(epilogue, epilogue_tile, buffers) if epilogue else []

    def stage(self, cores: int, k_chunk: int | None = None) -> Stage:
        """With `k_chunk`, each such piece of K is a product of its own, stored beside the last."""
        space, layout = self.product.space, self.layout
        tile = with_extent(self.block, 0, k_chunk or space[0])
        self.per = self._shape(1, k_chunk, 1) if k_chunk else None
        classes = tile_classes(space, tile, self._block)
        # A band of A stays in L2 while B streams past it. A wave should be about square.
        rows = max(1, round((cores * layout.block_n / layout.block_m) ** 0.5))
        band = self.m_axis, min(rows, ceil_div(space[-2], layout.block_m))
        return Stage("cube", cores, tile, tuple(self.arena.buffers), classes, band=band)

    def _helpers(
        self, epilogue: Pipeline, asked: Shape | None, buffers: int | None
    ) -> list[BodyWriter]:
        c = self.product.c
        size_bytes = prod(self.block) * c.dtype.size_bytes
        workspace = self.arena.allocate("C", "WORKSPACE", size_bytes, buffers or 2)
        self.index["WORKSPACE", "C"] = workspace
        count = max(1, self.device.vector_cores // self.device.cube_cores)
        tile = self._shape(ceil_div(self.layout.block_m, count), 1, self.layout.block_n)
        tile = clip(tile, pad_rank(asked, len(tile))) if asked else tile
        while epilogue.layout(tile, buffers or 2).ub_bytes > epilogue.capacity_bytes:
            if (smaller := halved(epilogue, tile)) is None:
                break
            tile = smaller
        piped = c, Operand(workspace, c.dtype, self.block, self.block)
        fit = epilogue.fit(tile, buffers)
        return [
            BodyWriter(epilogue, fit, self.arena, helper=n + 1, piped=piped) for n in range(count)
        ]

    def _shape(self, m: int, k: int, n: int) -> Shape:
        return (k, *(1,) * (self.m_axis - 1), m, n)

    def _operand(
        self, memory: str, name: str, dtype: DType, shape: Shape, frame: Shape | None = None
    ) -> Operand:
        return Operand(self.index[memory, name], dtype, shape, frame)

    def _instruction(
        self,
        name: str,
        pipe: str,
        reads: tuple[Operand | Region | Constant, ...],
        write: Operand | Region,
        compute: Compute | None = None,
        work: CubeWork | None = None,
    ) -> Instruction:
        waits = flags(reads, write, [True] * len(self.arena.buffers))
        combine, works = (np.add, (work,)) if work else (None, ())
        return Instruction(
            name, pipe, reads, write, compute, combine, works, waits, 0, self.product.source
        )

    def _to_table(self, name: str, table: str, view: View, shape: Shape) -> tuple[Body, Operand]:
        shape = clip(shape, view.shape)
        staged, held = (self._operand(memory, name, view.dtype, shape) for memory in ("L1", table))
        return (
            self._instruction(f"load {name}", "MTE2", (Region(view, shape),), staged),
            self._instruction(f"{name} to {table}", "MTE1", (staged,), held),
        ), held

    def _block(self, shape: Shape) -> Body:
        product, (k, *_, m, n) = self.product, shape
        c_shape = self._shape(m, 1, n)
        sums = self._operand("L0C", "C", product.accumulator, c_shape, self.block)
        head: Body = ()
        start: Operand | Constant = Constant(0, sums.dtype, sums.dtype)
        if product.bias is not None:
            head, start = self._to_table("bias", "BT", product.bias, c_shape)
        head += (self._instruction("start block", "CUBE", (start,), sums),)
        panels = sweep(0, k, self.layout.panel_k, lambda depth: self._panel(m, depth, n))

        tail: Body = ()
        reads: tuple[Operand | Constant, ...] = (sums,)
        if isinstance(product.scale, View):
            tail, scales = self._to_table("scale", "FB", product.scale, c_shape)
            reads += (scales,)
        elif product.scale is not None:
            reads += (Constant(product.scale, DType.FP32, DType.FP32),)
        target: Operand | Region = Region(product.c, c_shape, self.per)
        if self.helpers:
            target = self._operand("WORKSPACE", "C", product.c.dtype, c_shape, self.block)
        compute = partial(_fixpipe, product.c.dtype, product.relu)
        tail += (self._instruction("store C", "FIXP", reads, target, compute),)
        return head + panels + tail + self._epilogue(m, n)

    def _panel(self, m: int, k: int, n: int) -> Body:
        product, layout = self.product, self.layout
        loads = []
        for name, view, shape in (("A", product.a, (m, k, 1)), ("B", product.b, (1, k, n))):
            region = Region(view, self._shape(*shape), weights=view is product.b)
            held = self._in_l1(name, region.shape)
            loads.append(self._instruction(f"load {name}", "MTE2", (region,), held))

        def rows(depth: int) -> Body:
            return sweep(self.m_axis, m, layout.m, lambda height: self._row(height, depth, n))

        return (*loads, *sweep(0, k, layout.k, rows, batchable=True))

    def _in_l1(self, name: str, shape: Shape) -> Operand:
        layout = self.layout
        m, n = (layout.block_m, 1) if name == "A" else (1, layout.block_n)
        return self._operand(
            "L1", name, self.product.dtype, shape, self._shape(m, layout.panel_k, n)
        )

    def _to_l0(self, name: str, shape: Shape) -> tuple[Instruction, Operand]:
        held = self._operand(f"L0{name}", name, self.product.dtype, shape)
        return self._instruction(
            f"{name} to L0{name}", "MTE1", (self._in_l1(name, shape),), held
        ), held

    def _row(self, m: int, k: int, n: int) -> Body:
        product = self.product
        move_a, a = self._to_l0("A", self._shape(m, k, 1))
        bits = self.device.cube.hf32_mantissa_bits if product.rate == "hf32" else None

        def column(width: int) -> Body:
            move_b, b = self._to_l0("B", self._shape(1, k, width))
            shape = self._shape(m, 1, width)
            sums = self._operand("L0C", "C", product.accumulator, shape, self.block)
            work = CubeWork(product.rate, product.dtype, m, k, width)
            return move_b, self._instruction(
                "mmad", "CUBE", (a, b), sums, partial(multiply, bits), work
            )

        return (move_a, *sweep(self.n_axis, n, self.layout.n, column))

    def _epilogue(self, m: int, n: int) -> Body:
        body: Body = ()
        for number, helper in enumerate(self.helpers):
            share = ceil_div(m, len(self.helpers))
            if (rows := min(share, m - number * share)) > 0:
                pieces = sweep(self.m_axis, rows, helper.fit.tile[-2], self._pieces(helper, n))
                body += (Loop(self.m_axis, number * share, share, 1, pieces),)
        return body

    def _pieces(self, helper: BodyWriter, n: int) -> Callable[[int], Body]:
        return lambda rows: sweep(
            self.n_axis,
            n,
            helper.fit.tile[-1],
            lambda width: helper.body(self._shape(rows, 1, width)),
        )
