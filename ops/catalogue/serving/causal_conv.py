"""The short convolution along tokens of a gated-delta layer, with one filter for each channel.

A tile is tokens by channels, of one sequence. The tokens before a sequence are its state.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise, product
from typing import cast

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.signatures import FLOAT_PAGE, all_floats, extents, refuse
from ascendsim.ops.ir.algorithm import spread
from ascendsim.ops.ir.graph import Node
from ascendsim.ops.ir.op import Call, Geometry, Op, declare
from ascendsim.ops.ir.program import Array, Region, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec, View, ceil_div, round_up
from ascendsim.ops.ir.tile_builder import TileBuilder
from ascendsim.ops.ir.tiling import Stretch, stretches
from ascendsim.ops.ir.vector_algorithm import VectorAlgorithm, VectorJob

BATCH, TOKEN, TAP, CHANNEL = range(4)
_LEAST_CHANNELS = 256  # Fewer would make short bursts.
_TOKENS_TO_A_STATE = 4  # A tile reads the tokens before it again, so it should be longer than they.


def _geometry(call: Call) -> Geometry:
    n = extents(call, x="B S C", weight="taps C")
    if n["taps"] < 2:
        refuse("causal_conv1d needs at least 2 taps. With one, use mul and silu.")
    extents(call, n | {"taps-1": n["taps"] - 1}, state="B taps-1 C", bias="C")
    x, _, state = call.tensors[:3]
    return Geometry((Spec(x.shape, x.dtype), Spec(state.shape, state.dtype)), x.shape[1:])


def _rows(*tiles: Array) -> Array:
    return np.concatenate([x.reshape(-1, x.shape[-1]).astype(np.float32) for x in tiles])


def _activated(before: Array, x: Array, weight: Array, *bias: Array) -> Array:
    rows, taps = _rows(before, x), _rows(weight)
    tokens = len(rows) - len(taps) + 1
    total = sum(rows[n : n + tokens] * tap for n, tap in enumerate(taps)) + sum(map(_rows, bias))
    return np.asarray(total / (1 + np.exp(-total))).reshape(x.shape)


def _latest(before: Array, x: Array) -> Array:
    kept = before.size // before.shape[-1]
    return _rows(before, x)[-kept:].reshape(1, 1, 1, 1, 1, kept, 1, -1)


def _tile(t: TileBuilder, job: VectorJob, first_token: int, shape: Shape) -> None:
    x, weight, state, *bias = cast(list[View], job.node.call.tensors)
    (result, new_state), (_, tokens, _, channels) = job.node.outputs, shape
    taps, along = weight.shape[0], spread(x, 4, BATCH, TOKEN, CHANNEL)
    of_state = 1, 1, taps - 1, channels
    if first_token:
        with t.repeated(TOKEN, 1 - taps, 1, 1):
            before = t.load("earlier", Region(along, (1, taps - 1, 1, channels)), "UB")
    else:
        before = t.load("state", Region(spread(state, 4, BATCH, TAP, CHANNEL), of_state), "UB")
    filters = Region(spread(weight, 4, TAP, CHANNEL), (1, 1, taps, channels), weights=True)
    shifts = (Region(spread(y, 4, CHANNEL), (1, 1, 1, channels), weights=True) for y in bias)
    weights = t.load("weight", filters, "UB"), *(t.load("bias", y, "UB") for y in shifts)
    held = t.load("x", Region(along, shape), "UB")
    t.buffer("fp32 copies", "UB", DType.FP32, (2 * taps + 1, channels))
    setup = t.each("cvt*2 madd*2", (taps - 1, channels))  # The weights, and the tokens before.
    each_token = f"cvt madd*{taps} muls exp adds div cvt"
    done = t.vector("result", _activated, (before, held, *weights), held.spec, setup, each_token)
    t.store("result", done, Region(spread(result, 4, BATCH, TOKEN, CHANNEL), shape))
    if first_token + tokens == x.shape[1]:
        latest = t.vector("new state", _latest, (before, held), Spec(of_state, state.dtype), "copy")
        t.store("state", latest, Region(spread(new_state, 4, BATCH, TAP, CHANNEL), of_state))


def _along_tokens(tokens: int, step: int) -> Iterator[Stretch]:
    """The first tile reads the state and the last writes it, so each is a class of its own."""
    last = ceil_div(tokens, step) - 1
    for start, stop in pairwise(sorted({0, 1, last, last + 1})):
        yield Stretch(start * step, stop - start, min(step, tokens - start * step))


def _write(job: VectorJob) -> Stage:
    (x, weight, *_), t = job.node.call.tensors, job.builder()
    (batch, tokens, channels), taps = x.shape, weight.shape[0]
    tile = 1, min(tokens, max(job.tile[0], taps - 1)), 1, job.tile[1]
    axes = (
        stretches(batch, 1), _along_tokens(tokens, tile[TOKEN]), stretches(1, 1),
        stretches(channels, tile[CHANNEL]),
    )  # fmt: skip
    classes = []
    for box in product(*axes):
        origin, counts, shape = zip(*box, strict=True)
        body = t.body(_tile, t, job, origin[TOKEN], shape)
        classes.append(TileClass(origin, counts, shape, body))
    return t.stage("vector", job.cores, tile, classes, tile_by_tile=True)


def _shared_out(node: Node, cores: int) -> Shape:
    """Channels are cut until there are tiles for all cores, and long sequences into runs."""
    (batch, tokens, channels), taps = node.call.tensors[0].shape, node.call.tensors[1].shape[0]
    run = min(tokens, _TOKENS_TO_A_STATE * taps)
    pieces = max(1, cores // (batch * ceil_div(tokens, run)))
    return run, min(channels, round_up(ceil_div(channels, pieces), _LEAST_CHANNELS))


declare(Op(
    name="causal_conv1d", family="conv", kinds="f", fuses=False,
    operands=("x", "weight", "state", "bias"), optional=("bias",), uniform=("x",),
    geometry=_geometry, page=FLOAT_PAGE, objections=all_floats,
    algorithm=VectorAlgorithm(_write, _shared_out, cut_first=1),
))  # fmt: skip
