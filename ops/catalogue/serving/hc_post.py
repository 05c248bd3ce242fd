"""The kernel after each block of DeepSeek-V4, whose residual is M streams.

Stream n becomes post[n] * y + the sum over m of comb[m, n] * x[m]. As in vllm-ascend's kernel, the
cores share out the tokens. A tile is tokens by hidden columns.
"""

from __future__ import annotations

from functools import partial
from typing import cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.signatures import FLOAT_PAGE, all_floats, extents
from ascendsim.ops.ir.algorithm import spread
from ascendsim.ops.ir.op import Call, Geometry, Op, declare
from ascendsim.ops.ir.program import Array, Region, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, clip
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.ops.ir.vector_algorithm import VectorAlgorithm, VectorJob

TOKEN, OLD, NEW, COLUMN = range(4)


def _geometry(call: Call) -> Geometry:
    n = extents(call, x="T M hidden", y="T hidden", post="T M", comb="T M M")
    return Geometry((Spec(call.tensors[1].shape, call.dtype),), (n["T"], n["hidden"]))


def _mixed(*tiles: Array) -> Array:
    y, x, post, comb = (tile.astype(np.float32) for tile in tiles)
    return np.asarray(post * y + (comb * x).sum(2 * OLD + 1, keepdims=True))


def _tile(t: TileBuilder, job: VectorJob, shape: Shape) -> None:
    y, x, post, comb = cast(list[View], job.node.call.tensors)
    tokens, streams, _, hidden = shape

    def region(tensor: View, columns: int, *axes: int) -> Region:
        view = spread(tensor, 4, TOKEN, *axes)
        return Region(view, clip((tokens, streams, streams, columns), view.shape))

    shares = (
        t.load("post", region(post, 1, NEW), "UB"),
        t.load("comb", region(comb, 1, OLD, NEW), "UB"),
    )
    for columns in t.loop(COLUMN, hidden, job.tile[1]):
        block = t.load("y", region(y, columns, COLUMN), "UB")
        old = t.load("x", region(x, columns, OLD, COLUMN), "UB")
        t.buffer("fp32 copies", "UB", DType.FP32, (3 * tokens * streams, columns))
        target = region(job.node.outputs[0], columns, NEW, COLUMN)
        work = t.each("cvt", block.shape), f"cvt mul*{streams + 1} add*{streams} cvt"
        new = t.vector("result", _mixed, (block, old, *shares), Spec(target.shape, x.dtype), *work)
        t.store("result", new, target)


def _write(job: VectorJob) -> Stage:
    t, (tokens, streams, hidden) = job.builder(), job.node.outputs[0].shape
    tile = job.tile[0], streams, streams, hidden
    classes = tile_classes((tokens, *tile[1:]), tile, partial(t.body, _tile, t, job))
    return t.stage("vector", job.cores, tile, classes)


declare(Op(
    name="hc_post", family="residual", kinds="f", fuses=False, operands=("y", "x", "post", "comb"),
    uniform=("y", "x"), geometry=_geometry, page=FLOAT_PAGE, objections=all_floats,
    algorithm=VectorAlgorithm(_write, lambda x, cores: (ceil_div(x.space[0], cores), x.space[1])),
))  # fmt: skip
