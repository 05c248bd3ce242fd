"""Flash attention over all keys, or those that a mask, a length or a window leaves.

A tile's m is query rows, its n the keys of one step, and its k the depth of one multiply. On A2 and
A3, nL1 keys make a step, and the cube takes nL0 of them at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ascendsim.configs.model import Device
from ascendsim.ops.catalogue.common import FLOATS, parse_real
from ascendsim.ops.catalogue.cube.attention_layouts import LAYOUTS, layout_keywords
from ascendsim.ops.catalogue.cube.attention_operands import (
    CACHE_CODES,
    ROW,
    Heads,
    reading,
    too_many_heads,
)
from ascendsim.ops.catalogue.cube.attention_plan import Steps, is_staged, merge_stage, plan, tiles
from ascendsim.ops.catalogue.cube.attention_quantised import (
    ExpandingFlash,
    StagedRoundingFlash,
    lacked_dtypes,
    scales_in_ub,
    terms_of,
    through_peers,
    widen,
    widens,
)
from ascendsim.ops.catalogue.cube.attention_staged import StagedFlash
from ascendsim.ops.catalogue.cube.attention_steps import Blocks, Flash, Walk
from ascendsim.ops.catalogue.cube.numbers import numbers_keyword
from ascendsim.ops.ir.algorithm import Algorithm, Job
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Objection, Op, Page, declare
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.program import Operand, Stage, TileClass
from ascendsim.ops.ir.tensors import Shape, Spec, View, clip
from ascendsim.ops.ir.tile_builder import TileBuilder


def _fetch(
    t: TileBuilder, heads: Heads, steps: Steps, name: str, cache: View, scales: View | None
) -> list[Operand]:
    def load(keys: int, memory: str) -> Operand:
        region = heads.keys_of(cache, keys, steps.rows)
        return t.load(name, region, memory, (1, 1, 1, keys, cache.shape[3]))

    def widened(keys: int) -> Operand:
        codes, region = load(keys, "UB"), heads.scales_of(scales, cache.shape[3])
        return widen(t, name, codes, scales_in_ub(t, f"{name} scale", region), heads.q.dtype)

    if widens(heads, t.device):
        return through_peers(t, name, steps.keys, widened)
    return [load(steps.keys, "L1")]


def _load_piece(
    t: TileBuilder, heads: Heads, steps: Steps, name: str, cache: View, keys: int, columns: int
) -> Operand:
    region, shape = heads.keys_of(cache, keys, steps.rows), (1, 1, 1, keys, columns)
    return t.load(name, replace(region, shape=clip(shape, region.shape)), "L1", shape)


def _flash(t: TileBuilder, job: Job, heads: Heads, rows: int, steps: Steps) -> Flash:
    terms = terms_of(heads, job.device)
    blocks = Blocks(
        dtype=(heads.k if terms else heads.q).dtype, scale=heads.scale, rows=steps.rows,
        keys=steps.keys, depth=heads.depth, width=heads.width, depth_in_l0=job.tile.k[0],
        keys_in_l0=steps.keys_in_l0, edges=heads.causal + bool(heads.window and heads.queries > 1),
        head_start=heads.is_quantised,
    )  # fmt: skip
    scales = [*map(heads.scales_of, (heads.k_scale, heads.v_scale), (heads.depth, heads.width))]
    if not is_staged(heads, job.tile, job.device):
        if terms:
            return ExpandingFlash(t, blocks, rows, scales=scales, count=terms)
        return Flash(t, blocks, rows)
    keys, values = (
        partial(_load_piece, t, heads, steps, *x) for x in (("K", heads.k), ("V", heads.v))
    )
    staged = t, blocks, rows, min(job.tile.n[0], steps.keys), keys, values
    return StagedRoundingFlash(*staged, scales=scales, count=1) if terms else StagedFlash(*staged)


def _tile(t: TileBuilder, job: Job, heads: Heads, rows: int, steps: Steps) -> None:
    flash = _flash(t, job, heads, rows, steps)

    def mask(own: int) -> Operand:
        region = heads.mask_of(own, steps.keys, steps.rows)
        return t.load("mask", region, "UB", (1, 1, own, steps.keys, 1))

    fetch = partial(_fetch, t, heads, steps)
    flash.begin(partial(heads.rows_of, heads.q))
    flash.walk(Walk(
        steps.count, steps.count_at, partial(heads.sees, steps.rows),
        keys=partial(fetch, "K", heads.k, heads.k_scale),
        values=None if heads.values_are_keys else partial(fetch, "V", heads.v, heads.v_scale),
        marks=mask if heads.mask else None,
    ))  # fmt: skip
    flash.end(steps.targets)
    if isinstance(flash, StagedFlash) and heads.causal and not heads.values_are_keys:
        flash.drain()


def _write(job: Job) -> Iterator[Stage]:
    heads, t = Heads(job.node.call), job.builder()
    tile, boxes, partials = plan(job, heads)
    written = [
        (TileClass(*box, t.body(_tile, t, job, heads, box[2][ROW], steps)), steps)
        for box, steps in boxes
    ]
    longest_first = sorted(written, key=lambda pair: (-pair[1].count, -pair[0].shape[ROW]))
    # Under a window or over a quantised cache, the cores are slow to reach a steady state.
    yield t.stage(
        "cube", job.cores, tile, [x for x, _ in longest_first], tile_by_tile=True,
        fed_by_helpers=widens(heads, job.device),
        timed_by_sample=heads.is_quantised or bool(heads.window),
    )  # fmt: skip
    if partials:
        yield merge_stage(job, heads, *partials)


def _geometry(call: Call) -> Geometry:
    shape = Heads(call).result_shape
    return Geometry((Spec(shape, call.dtype),), shape)


def _sizes(call: Call) -> Shape:
    heads = Heads(call)
    return heads.rows, heads.depth, heads.keys


def _has_quantised_cache(call: Call) -> bool:
    k, *others = (x.dtype for x in call.arguments[1:3] if isinstance(x, Spec))
    return k in CACHE_CODES and set(others) <= {k}


def _objections(call: Call, device: Device) -> Iterator[Objection]:
    yield from too_many_heads(call, device)
    yield from lacked_dtypes(call, device)


_OPTIONAL = "v", "mask", "k_scale", "v_scale"
declare(Op(
    name="attention", family="attention", operands=("q", "k", *_OPTIONAL), optional=_OPTIONAL,
    uniform=("q", "k", "v"), kinds="f", geometry=_geometry, unit="cube", cube_tiled=True,
    page=Page(dtypes=FLOATS, rank=(3, 4), any_size=True), mixes=_has_quantised_cache,
    algorithm=Algorithm(_write, _sizes, tiles), objections=_objections, reading=reading,
    keywords={
        "causal": Keyword(False, parse_flag),
        "window": Keyword(None, parse_count),
        "round_queries": Keyword(False, parse_flag),
        "scale": Keyword(None, parse_real),
        "kv_lengths": numbers_keyword(1, "[1024, 77]"),
        "page_size": Keyword(None, parse_count),
        "block_table": numbers_keyword(2, "[[0, 2], [1, 3]]"),
        "value_size": Keyword(None, parse_count),
        **layout_keywords(LAYOUTS),
    },
))  # fmt: skip
