"""The gated delta rule token by token, on the vector cores, for decoding.

As in vllm-ascend's kernel, a core takes a whole head of one sequence. It reads some rows of the
state, takes them through all tokens and writes them back. A tile is the number of those rows.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.serving.delta_operands import (
    KEY,
    OPERANDS,
    SCALE,
    TOKEN,
    VALUE,
    DeltaHeads,
    checked_extents,
    shape_with,
)
from ascendsim.ops.catalogue.signatures import FLOAT_PAGE, all_floats, refuse
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, declare
from ascendsim.ops.ir.options import parse_flag
from ascendsim.ops.ir.program import Array, Operand, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, clip
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.ops.ir.vector_algorithm import VectorAlgorithm, VectorJob

MOST_TOKENS = 16  # The kernel's limit.
_ALONG_KEYS = 2 * KEY + 1


def _geometry(call: Call) -> Geometry:
    n, v, state = checked_extents(call), call.tensors[2], call.tensors[5]
    if n["S"] > MOST_TOKENS:
        refuse(
            f"recurrent_gated_delta_rule takes at most {MOST_TOKENS} tokens of a sequence, not "
            f"{n['S']:,}. Use chunk_gated_delta_rule."
        )
    states = (n["B"], *[n["S"]] * call.keywords["every_state"], *state.shape[1:])
    return Geometry((Spec(v.shape, v.dtype), Spec(states, state.dtype)), (n["Dv"],))


def _copy(x: Array) -> Array:
    return x


def _updated(state: Array, *token: Array) -> Array:
    k, v, g, beta = (x.astype(np.float32) for x in token)
    faded = state * np.exp(g)
    return np.asarray(faded + k * (beta * (v - (faded * k).sum(_ALONG_KEYS, keepdims=True))))


def _read_out(scale: float, state: Array, q: Array) -> Array:
    scaled = q.astype(np.float32) * np.float32(scale)
    return np.asarray((state * scaled).sum(_ALONG_KEYS, keepdims=True))


def _head(t: TileBuilder, job: VectorJob, heads: DeltaHeads, shape: Shape) -> None:
    (result, new_state), (_, _, tokens, keys, values) = job.node.outputs, shape
    every_state = job.node.call.keywords["every_state"]
    axes = {"q": KEY, "k": KEY, "v": VALUE, "g": VALUE, "beta": VALUE}
    loaded = [
        t.load(x, heads.by_token(getattr(heads, x), tokens, a), "UB") for x, a in axes.items()
    ]
    mixes = "cvt muls", "cvt", "cvt", "exp", "cvt"
    wide = [
        t.vector(f"fp32 {name}", _copy, (x,), Spec(x.shape, DType.FP32), mix)
        for name, x, mix in zip(axes, loaded, mixes, strict=True)
    ]

    def conversion(dtype: DType) -> str:
        return "copy" if dtype is DType.FP32 else "cvt"

    def write_back(state: Operand, plane: Shape) -> None:
        like, work = Spec(state.shape, new_state.dtype), t.each(conversion(new_state.dtype), plane)
        narrow = t.vector("new state", _copy, (state,), like, work)
        t.store("state", narrow, heads.of_state(new_state, plane[0]))

    for rows in t.loop(VALUE, values, job.tile[0]):
        plane, one = (rows, keys), shape_with(1, keys, rows)
        old = t.load("old state", heads.of_state(heads.state, rows), "UB")
        work = t.each(conversion(old.dtype), plane)
        state = t.vector("state", _copy, (old,), Spec(one, DType.FP32), work)
        t.buffer("products", "UB", DType.FP32, plane)
        q, *token = (replace(x, shape=clip(x.shape, one), frame=x.shape) for x in wide)
        summed = t.along_rows(np.add, plane)
        update = (
            t.each("muls mul", plane) + summed + t.each("add muls", (rows,))
            + t.stretching(plane) + t.each("madd", plane)
        )  # fmt: skip
        for _ in t.loop(TOKEN, tokens, 1):
            t.vector("state", _updated, (state, *token), state.spec, update)
            like, compute = (
                Spec(shape_with(values=rows), result.dtype),
                partial(_read_out, heads.scale),
            )
            out = t.vector("result", compute, (state, q), like, t.each("mul", plane), summed, "cvt")
            t.store("result", out, heads.by_token(result, 1, VALUE, rows))
            if every_state:
                write_back(state, plane)
        if not every_state:
            write_back(state, plane)


def _write(job: VectorJob) -> Stage:
    heads, t = DeltaHeads.of(job.node.call), job.builder()
    batch, tokens, count, values = heads.v.shape
    tile = shape_with(tokens, heads.k.shape[3], values)
    classes = tile_classes((batch, count, *tile[2:]), tile, partial(t.body, _head, t, job, heads))
    return t.stage("vector", job.cores, tile, classes, tile_by_tile=True)


declare(Op(
    name="recurrent_gated_delta_rule", family="linear attention", kinds="f", fuses=False,
    operands=OPERANDS, uniform=("q", "k", "v"), geometry=_geometry, page=FLOAT_PAGE,
    objections=all_floats, algorithm=VectorAlgorithm(_write, lambda node, cores: node.space),
    keywords={"scale": SCALE, "every_state": Keyword(False, parse_flag)},
))  # fmt: skip
