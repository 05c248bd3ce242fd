"""Splits a fused projection into q, k and v, and norms and rotates each head of q and k.

As in vllm-ascend's kernel, the cores share out the tokens. A tile is tokens by heads.
"""

from __future__ import annotations

from functools import partial
from typing import Any, cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.signatures import (
    EPSILON,
    FLOAT_PAGE,
    all_floats,
    extents,
    operand,
    refuse,
)
from ascendsim.ops.ir.algorithm import spread
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, declare
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.program import Array, Operand, Region, Stage, VectorWork
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.ops.ir.vector_algorithm import VectorAlgorithm, VectorJob

TOKEN, HEAD, COLUMN = range(3)


def _geometry(call: Call) -> Geometry:
    heads, kv_heads, gated = (call.keywords[name] for name in ("heads", "kv_heads", "gated"))
    n = extents(call, qkv="T width", cos="T R/2", sin="T R/2")
    size, rest = divmod(n["width"], slots := heads * (1 + gated) + 2 * kv_heads)
    if rest:
        gates = f", {heads} of the gate" * gated
        refuse(
            f"qkv's {n['width']:,} columns do not divide into {slots} heads ({heads} of q{gates}, "
            f"and {kv_heads} each of k and v). Check heads, kv_heads and gated."
        )
    if 2 * n["R/2"] > size:
        refuse(
            f"cos and sin have {n['R/2']} angles, and a head of {size} has only {size // 2} pairs. "
            "Give one angle for each pair."
        )
    extents(call, {"D": size}, q_gamma="D", k_gamma="D")
    counts = heads, kv_heads, kv_heads, *[heads] * gated
    outputs = tuple(Spec((n["T"], count, size), call.dtype) for count in counts)
    return Geometry(outputs, (n["T"], max(counts)))


def _turned(epsilon: float, x: Array, cos: Array, sin: Array, gamma: Array | None = None) -> Array:
    x, cos, sin = (y.astype(np.float32) for y in (x, cos, sin))
    if gamma is not None:
        mean = np.square(x).mean(-1, keepdims=True)
        x = x / np.sqrt(mean + np.float32(epsilon)) * gamma.astype(np.float32)
    a, b, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _work(t: TileBuilder, shape: Shape, pairs: int, normed: bool) -> tuple[VectorWork, ...]:
    work = t.each("cvt", shape)
    if normed:
        work += t.each("mul", shape) + t.along_rows(np.add, shape)
        work += t.each("muls adds sqrt div", (shape[TOKEN] * shape[HEAD],))
        work += t.stretching(shape) + t.each("mul*2", shape)
    return work + t.each("mul*4 add*2", (*shape[:COLUMN], pairs)) + t.each("cvt", shape)


def _sources(call: Call, size: int) -> list[View]:
    """Those of q, k, v and the gate. Each head of the gate lies after its head of q."""
    qkv, gated = cast(View, call.arguments[0]), call.keywords["gated"]
    tokens, heads, kv_heads = qkv.shape[0], call.keywords["heads"], call.keywords["kv_heads"]

    def by_head(start: int, count: int, width: int) -> View:
        view = qkv.narrowed(1, start, count * width).reshaped((tokens, count, width))
        assert view is not None
        return view

    queries = by_head(0, heads, size * (1 + gated))
    k, v = (by_head((heads * (1 + gated) + n * kv_heads) * size, kv_heads, size) for n in (0, 1))
    q, *gate = (queries.narrowed(COLUMN, n * size, size) for n in range(1 + gated))
    return [q, k, v, *gate]


def _tile(t: TileBuilder, job: VectorJob, gammas: dict[str, Operand], shape: Shape) -> None:
    call, (tokens, _, size) = job.node.call, shape
    cos, sin = (
        t.load(name, Region(spread(x, 3, TOKEN, COLUMN), (tokens, 1, x.shape[1])), "UB")
        for name, x in zip(("cos", "sin"), cast(Any, call.arguments[3:]), strict=True)
    )
    t.buffer("fp32 copies", "UB", DType.FP32, (2 * tokens, job.tile[HEAD], size))
    parts = zip(("q", "k", "v", "gate"), _sources(call, size), job.node.outputs, strict=False)
    for name, source, target in parts:
        for heads in t.loop(HEAD, source.shape[HEAD], job.tile[HEAD]):
            tile = t.load(name, Region(source, (tokens, heads, size)), "UB")
            if name in ("q", "k"):
                reads = tile, cos, sin, *filter(None, [gammas.get(name)])
                work = _work(t, tile.shape, cos.shape[COLUMN], name in gammas)
                compute = partial(_turned, call.keywords["epsilon"])
                tile = t.vector(f"turned {name}", compute, reads, tile.spec, work)
            t.store(name, tile, Region(target, tile.shape))


def _write(job: VectorJob) -> Stage:
    t, gammas = job.builder(), dict[str, Operand]()
    tokens, _, size = job.node.outputs[0].shape

    def load_gammas() -> None:
        for name in "qk":
            if isinstance(gamma := operand(job.node.call, f"{name}_gamma"), View):
                region = Region(spread(gamma, 3, COLUMN), (1, 1, size), weights=True)
                gammas[name] = t.load(f"{name}_gamma", region, "UB")

    prologue, tile = t.body(load_gammas), (job.tile[TOKEN], 1, size)
    classes = tile_classes((tokens, 1, size), tile, partial(t.body, _tile, t, job, gammas))
    return t.stage("vector", job.cores, tile, classes, prologue=prologue)


_COUNT = Keyword(None, parse_count, required=True)
declare(Op(
    name="qk_norm_rope", family="normalisation", kinds="f", fuses=False,
    operands=("qkv", "q_gamma", "k_gamma", "cos", "sin"), optional=("q_gamma", "k_gamma"),
    uniform=("qkv",), geometry=_geometry, page=FLOAT_PAGE, objections=all_floats,
    algorithm=VectorAlgorithm(_write, lambda x, cores: (ceil_div(x.space[0], cores), x.space[1])),
    keywords={
        "heads": _COUNT, "kv_heads": _COUNT, "gated": Keyword(False, parse_flag),
        "epsilon": EPSILON,
    },
))  # fmt: skip
