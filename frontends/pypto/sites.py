"""PyPTO's kinds of site beyond its two tiles, and how values for them are written and read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ascendsim.configs.errors import unknown
from ascendsim.ops.ir.options import parse_count, parse_cube_tile, parse_flag, parse_tile
from ascendsim.ops.ir.sites import CONSTANT, CUBE_TILE, VEC_TILE, Choices, Site
from ascendsim.ops.ir.tensors import integers

UNROLL, UNCACHED = "unroll_list", "uncached"
STITCHED = "stitch_function_max_num"  # How many iterations the runtime builds tasks for at once.
MERGES = ("cube_l1_reuse_setting", "cube_nbuffer_setting", "vec_nbuffer_setting")  # Take a count.

_PARSERS: dict[str, Callable[[Any], Any]] = {
    VEC_TILE: parse_tile,
    CUBE_TILE: parse_cube_tile,
    CONSTANT: lambda value: value,
    UNROLL: lambda factors: integers(factors, UNROLL, "(4, 1)"),
    UNCACHED: partial(parse_flag, UNCACHED),
    **{kind: partial(parse_count, kind) for kind in (*MERGES, STITCHED)},
}


def merge_setting(kind: str, count: int) -> dict[int, int]:
    """With the keys that both releases know."""
    return {-2: 1, -1: count} if kind == "vec_nbuffer_setting" else {-1: count}


def parse_choices(given: Mapping[str, Any], sites: Iterable[Site]) -> Choices:
    kinds = {site.key: site.kind for site in sites}
    for key in given.keys() - kinds.keys():
        raise unknown("site", key, kinds)
    return Choices({key: _PARSERS[kinds[key]](value) for key, value in given.items()})
