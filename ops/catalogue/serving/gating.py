"""Chooses each token's experts in one stage. A tile is a number of tokens.

The library has two kernels. MoeGatingTopKSoftmax takes many tokens at once, and does not
renormalise. MoeGatingTopK, which servers launch, goes token by token.
"""

from __future__ import annotations

from functools import partial
from typing import cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import parse_real
from ascendsim.ops.catalogue.reduce.records import merge_sort
from ascendsim.ops.catalogue.signatures import (
    FLOAT_PAGE,
    by_column,
    extents,
    floats,
    refuse,
)
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, declare
from ascendsim.ops.ir.options import parse_choice, parse_count, parse_flag
from ascendsim.ops.ir.program import Array, Operand, Region, Stage
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import tile_classes
from ascendsim.ops.ir.vector_algorithm import VectorAlgorithm, VectorJob

FP32 = DType.FP32
_WAITS_A_TOKEN = 3  # For the scalar unit, in MoeGatingTopK's source.


def _geometry(call: Call) -> Geometry:
    floats(call, "logits")
    tokens, experts = extents(call, logits="T E").values()
    by_column(call, experts, "bias")
    k, groups = call.keywords["k"], call.keywords["groups"]
    if experts % groups or (kept := call.keywords["top_groups"] or groups) > groups:
        message = f"groups must divide the {experts:,} experts, and be at least top_groups."
        refuse(f"{message} Change it from {groups:,}.", "attr")
    if k > (choices := experts // groups * kept):
        refuse(f"k is {k:,}, and there are only {choices:,} experts to choose. Lower it.", "attr")
    return Geometry((Spec((tokens, k), call.dtype), Spec((tokens, k), DType.INT32)), (tokens,))


def _by_token(call: Call) -> bool:
    return bool(call.keywords["renormalise"] or call.keywords["score"] == "sigmoid")


def _scores(score: str, logits: Array) -> Array:
    wide = logits.astype(np.float32)
    if score == "sigmoid":
        return np.asarray(1 / (1 + np.exp(-wide)))
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _best_first(x: Array) -> Array:
    return np.argsort(-x, -1, kind="stable")


def _chosen(call: Call, scores: Array, *bias: Array) -> Array:
    """The bias steers the choice, but not the weights. A group is as good as its best two."""
    ranked = scores + sum(x.astype(np.float32) for x in bias)
    if kept := call.keywords["top_groups"]:
        groups = ranked.reshape(*ranked.shape[:-1], call.keywords["groups"], -1)
        places = _best_first(np.sort(groups, -1)[..., -2:].sum(-1)).argsort(-1)
        ranked = np.where(places[..., None] < kept, groups, -np.inf).reshape(ranked.shape)
    return _best_first(ranked)[..., : call.keywords["k"]]


def _weights(call: Call, scores: Array, chosen: Array) -> Array:
    weights = np.take_along_axis(scores, chosen, -1)
    total = weights.sum(-1, keepdims=True) if call.keywords["renormalise"] else 1
    return np.asarray(weights / total * np.float32(call.keywords["scale"]))


def _tile(t: TileBuilder, job: VectorJob, bias: list[Operand], shape: Shape) -> None:
    call, (tokens, experts) = job.node.call, shape
    k, score, groups = (call.keywords[name] for name in ("k", "score", "groups"))
    logits = t.load("logits", Region(cast(View, call.arguments[0]), shape), "UB")
    work = t.each("cvt muls exp adds div", shape)
    if score == "softmax":
        work = t.along_rows(np.maximum, shape) + t.along_rows(np.add, shape)
        work += t.each("cvt add exp div", shape)
    scores = t.vector("scores", partial(_scores, score), (logits,), Spec(shape, FP32), work)

    t.buffer("records and their merge", "UB", FP32, (4 * tokens, experts))
    work = t.each("add", shape) * len(bias) + merge_sort(tokens, experts, k)
    if kept := call.keywords["top_groups"]:
        work += t.each("gather add", (tokens, 2 * groups)) + merge_sort(tokens, groups, kept)
    few = Spec((tokens, k), DType.INT32)
    chosen = t.vector("chosen", partial(_chosen, call), (scores, *bias), few, work, "gather")

    work = t.each("gather muls cvt", few.shape)
    if call.keywords["renormalise"]:
        work += t.along_rows(np.add, few.shape) + t.each("div", few.shape)
    if _by_token(call) and t.device.vector.scalar_read_ns:
        work += t.each("scalar_read", (tokens * _WAITS_A_TOKEN,))
    like = Spec(few.shape, call.dtype)
    weights = t.vector("weights", partial(_weights, call), (scores, chosen), like, work)
    t.store("weights", weights, Region(job.node.outputs[0], few.shape))
    t.store("chosen", chosen, Region(job.node.outputs[1], few.shape))


def _write(job: VectorJob) -> Stage:
    (logits, *given), t = cast(list[View], job.node.call.tensors), job.builder()
    tile, bias = (job.tile[0], logits.shape[1]), list[Operand]()
    rows = [Region(x.padded(2), (1, tile[1]), weights=True) for x in given]
    prologue = t.body(lambda: bias.extend(t.load("bias", x, "UB") for x in rows))
    classes = tile_classes(logits.shape, tile, partial(t.body, _tile, t, job, bias))
    return t.stage("vector", job.cores, tile, classes, prologue=prologue)


def _shared_out(node: Node, cores: int) -> Shape:
    return (1 if _by_token(node.call) else ceil_div(node.space[0], cores),)


declare(Op(
    name="moe_gating", family="sort", kinds="f", fuses=False, operands=("logits", "bias"),
    optional=("bias",), geometry=_geometry, page=FLOAT_PAGE,
    algorithm=VectorAlgorithm(_write, _shared_out),
    keywords={
        "k": Keyword(None, parse_count, required=True),
        "score": Keyword("softmax", lambda name, x: parse_choice(name, x, ("softmax", "sigmoid"))),
        "renormalise": Keyword(True, parse_flag),
        "scale": Keyword(1.0, parse_real),
        "groups": Keyword(1, parse_count),
        "top_groups": Keyword(None, parse_count),
    },
))  # fmt: skip
