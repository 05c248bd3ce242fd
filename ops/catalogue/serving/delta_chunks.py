"""The gated delta rule in chunks of tokens, for prefill, in the vendor's three stages.

All chunks are prepared at once (`delta_within`). Then one core group takes each head's state from
chunk to chunk, and sequences take turns. Last, each chunk adds what its own tokens give.
A tile's m is the tokens of a chunk. Heads are never cut, so its k and n do not count.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.serving.delta_operands import (
    BATCH,
    KEY,
    OPERANDS,
    SCALE,
    TOKEN,
    VALUE,
    DeltaHeads,
    checked_extents,
    shape_with,
)
from ascendsim.ops.catalogue.serving.delta_within import (
    Prepared,
    add_within,
    prepare,
    rows_of,
)
from ascendsim.ops.catalogue.signatures import FLOAT_PAGE, all_floats, refuse
from ascendsim.ops.ir.algorithm import Algorithm, Job, cube_tile
from ascendsim.ops.ir.op import Call, Geometry, Op, declare
from ascendsim.ops.ir.options import CubeTile
from ascendsim.ops.ir.program import Array, Operand, Stage
from ascendsim.ops.ir.tensors import Shape, Spec
from ascendsim.ops.ir.tile_builder import TileBuilder, part
from ascendsim.ops.ir.tiling import tile_classes

FP32 = DType.FP32
MOST_CHUNK_TOKENS, MOST_HEAD_SIZE = 64, 128  # The vendor's chunk, and its kernel's limit.


def _geometry(call: Call) -> Geometry:
    n, v, state = checked_extents(call), call.tensors[2], call.tensors[5]
    if (size := max(n["Dk"], n["Dv"])) > MOST_HEAD_SIZE:
        refuse(
            f"chunk_gated_delta_rule takes heads of at most {MOST_HEAD_SIZE}, not {size}. Use "
            "smaller heads, or recurrent_gated_delta_rule."
        )
    return Geometry((Spec(v.shape, v.dtype), Spec(state.shape, state.dtype)), v.shape)


def _copy(x: Array) -> Array:
    return x


def _corrected(correction: Array, values: Array) -> Array:
    return np.asarray(correction + values.astype(np.float32))


def _advanced(state: Array, update: Array, decays: Array) -> Array:
    return np.asarray(state * np.exp(np.take(decays, [-1], 2 * TOKEN + 1)) + update)


def _step(
    t: TileBuilder, job: Job, heads: DeltaHeads, made: Prepared, states: dict[int, Operand],
    tokens: int,
) -> None:  # fmt: skip
    """One chunk. Each vector core holds some rows of the state."""
    dtype, (values, keys) = heads.q.dtype, heads.state.shape[2:]
    peers = partial(t.peers, VALUE, values, t.share_of(values))
    erasing, queries, faded_keys = (
        t.load(name, rows_of(x, tokens, KEY), "L1")
        for name, x in (("erasing", made.erasing), ("q", made.queries), ("k", made.keys))
    )
    in_l1, new_values = {}, {}
    for _ in peers():
        state = states[t.peer]
        narrow = t.vector("narrow state", _copy, (state,), Spec(state.shape, dtype), "cvt")
        in_l1[t.peer] = t.move("state", narrow, "L1")

    def times_state(name: str, rows: Operand) -> Operand:
        sums = t.sums(name, dtype, shape_with(tokens, 1, values))
        left = t.move("rows", rows, "L0A", summed=KEY)
        for _ in peers():
            t.multiply(left, t.move("state", in_l1[t.peer], "L0B", summed=KEY), sums, KEY)
        return sums

    correction = times_state("correction", erasing)
    for own in peers():
        region = rows_of(made.values, tokens, VALUE, own)
        given = t.load("v", region, "UB")
        added = t.move("correction", part(correction, VALUE, own), "UB")
        new = t.vector("new v", _corrected, (added, given), given.spec, "cvt add cvt")
        new_values[t.peer] = t.move("new v", new, "L1")
        t.store("new v", new, rows_of(made.new_values, tokens, VALUE, own))
    t.store("result", times_state("result", queries), heads.by_token(job.node.outputs[0], tokens))

    update = t.sums("update", dtype, shape_with(1, keys, values))
    left = t.move("rows", faded_keys, "L0A", summed=TOKEN)
    for _ in peers():
        t.multiply(left, t.move("new v", new_values[t.peer], "L0B", summed=TOKEN), update, TOKEN)
    for own in peers():
        decays = t.load("decays", rows_of(made.decays, tokens, KEY), "UB")
        reads = states[t.peer], t.move("update", part(update, VALUE, own), "UB"), decays
        t.vector("state", _advanced, reads, states[t.peer].spec, "muls add")


def _scan(t: TileBuilder, job: Job, heads: DeltaHeads, made: Prepared, chunk: int) -> None:
    (batch, tokens, _, values), new_state = heads.v.shape, job.node.outputs[1]
    peers = partial(t.peers, VALUE, values, t.share_of(values))
    for _ in t.loop(BATCH, batch, 1):
        states = {}
        for own in peers():
            held = t.load("stored state", heads.of_state(heads.state, own), "UB")
            states[t.peer] = t.vector("state", _copy, (held,), Spec(held.shape, FP32), "cvt")
        for extent in t.loop(TOKEN, tokens, chunk):
            _step(t, job, heads, made, states, extent)
        for own in peers():
            like = Spec(states[t.peer].shape, new_state.dtype)
            held = t.vector("stored state", _copy, (states[t.peer],), like, "cvt")
            t.store("state", held, heads.of_state(new_state, own))


def _write(job: Job) -> Iterator[Stage]:
    heads = DeltaHeads.of(job.node.call)
    batch, tokens, count, _ = heads.v.shape
    chunk = min(job.tile.m[0], MOST_CHUNK_TOKENS, tokens)
    made, tile = Prepared.allocated(job, heads, chunk), shape_with(chunk)

    def by_chunk(write: partial[None]) -> Stage:
        t = job.builder()
        classes = tile_classes((batch, count, tokens, 1, 1), tile, partial(t.body, write, t))
        return t.stage("cube", job.cores, tile, classes, tile_by_tile=True)

    yield by_chunk(partial(prepare, heads, made))
    t, whole = job.builder(), (batch, 1, tokens, 1, 1)
    classes = tile_classes(
        (batch, count, tokens, 1, 1), whole, lambda _: t.body(_scan, t, job, heads, made, chunk)
    )
    yield t.stage("cube", job.cores, whole, classes, tile_by_tile=True)
    yield by_chunk(partial(add_within, heads, made, job.node.outputs[0]))


def _sizes(call: Call) -> Shape:
    q, _, v = call.tensors[:3]
    return min(q.shape[1], MOST_CHUNK_TOKENS), q.shape[3], v.shape[3]


def _tiles(call: Call, device: Device, cores: int) -> list[CubeTile]:
    return [cube_tile(MOST_CHUNK_TOKENS, MOST_HEAD_SIZE, MOST_HEAD_SIZE)]


declare(Op(
    name="chunk_gated_delta_rule", family="linear attention", kinds="f", unit="cube",
    cube_tiled=True, operands=OPERANDS, uniform=("q", "k", "v"), geometry=_geometry,
    page=FLOAT_PAGE, objections=all_floats, algorithm=Algorithm(_write, _sizes, _tiles),
    keywords={"scale": SCALE},
))  # fmt: skip
