"""Ops that shuffle neighbouring elements of the last axis.

Neighbours travel together as one wider integer, so transfers keep their long bursts and the
vector unit does the picking.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.catalogue.common import BINARY
from ascendsim.ops.catalogue.move.parts import (
    UP_TO_32_BITS,
    copy,
    giving,
    in_multiples,
    not_split,
    part,
    reinterpret,
    shape_of,
)
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
    BROADCASTS,
    Call,
    Footprint,
    Geometry,
    InKernel,
    Keyword,
    MeaninglessCallError,
    Op,
    Page,
    Term,
    declare,
    everywhere,
)
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Shape, Spec, View
from ascendsim.ops.ir.valid import in_whole_groups

_WIDEST_BYTES = 8
# By gathermask's pattern_mode: how many neighbours form a group, and which of them is kept.
PATTERNS = {1: (2, 0), 2: (2, 1), 3: (4, 0), 4: (4, 1), 5: (4, 2), 6: (4, 3), 7: (1, 0)}


def _wide(dtype: DType, group: int) -> DType:
    return parse_dtype(f"uint{8 * group * dtype.size_bytes}")


def _lane(dtype: DType, lane: int, groups: Array) -> Array:
    return groups[..., np.newaxis].view(dtype.numpy)[..., lane]


def _pair(wide: DType, first: Array, second: Array) -> Array:
    return np.stack(np.broadcast_arrays(first, second), -1).view(wide.numpy)[..., 0]


# An estimate: each result is costed as one pass of the vector unit's gather.
def _pick(emit: Emitter, call: Call, groups: Value) -> tuple[Value, ...]:
    dtype = call.keywords["out_dtype"]
    pick = partial(emit.map, inputs=[groups], mix="gather", dtype=dtype, costed_as=dtype)
    return tuple(pick("pick", partial(_lane, dtype, lane)) for lane in call.keywords["lanes"])


def _join(emit: Emitter, call: Call, first: Value, second: Value) -> Value:
    wide = _wide(call.dtype, 2)
    return emit.map("interleave", partial(_pair, wide), [first, second], "gather*2", dtype=wide)


def _pick_footprint(at: Footprint) -> list[list[Term]]:
    output = at.buffer("output", at.call.keywords["out_dtype"])._replace(promoted=False)
    return [[at.buffer("input", at.call.dtype), *[output] * len(at.call.keywords["lanes"])]]


def _join_footprint(at: Footprint) -> list[list[Term]]:
    return [[at.buffer(name, at.call.dtype) for name in (*BINARY, "first", "second")]]


_PICK = part("the pick", ("input",), _pick, _pick_footprint, "out_dtype lanes")
_JOIN = part("the interleave", BINARY, _join, _join_footprint)


def _every(x: View, group: int, lane: int) -> View:
    """Every `group`th element of the last axis, as strides. It moves element by element."""
    grouped = x.reshaped((*x.shape[:-1], x.shape[-1] // group, group))
    picked = grouped and grouped.narrowed(len(x.shape), lane, 1).reshaped(grouped.shape[:-1])
    assert picked is not None, "strides can always split an axis"
    return picked


def _pick_into(graph: Builder, x: View, group: int, lanes: Shape, into: Sequence[View]) -> None:
    if group * x.dtype.size_bytes <= _WIDEST_BYTES:
        groups = reinterpret(graph, x, _wide(x.dtype, group))
        graph.place(_PICK, [groups], into, groups.shape, out_dtype=x.dtype, lanes=lanes)
        return
    for lane, target in zip(lanes, into, strict=True):
        if group == 2:
            copy(graph, _every(x, group, lane), target)
        else:  # No integer is wide enough, so it takes two rounds.
            half = graph.allocate(Spec(_shrunk(x.shape, 2), x.dtype))
            _pick_into(graph, x, 2, (lane % 2,), [half])
            _pick_into(graph, half, 2, (lane // 2,), [target])


def _shrunk(shape: Shape, group: int) -> Shape:
    if shape[-1] % group:
        raise MeaninglessCallError(
            "attr", f"The last extent of {shape} must be a multiple of {group}. Pad it."
        )
    return (*shape[:-1], shape[-1] // group)


def _halves(x: View) -> Iterator[View]:
    half = x.shape[-1] // 2
    return (x.narrowed(len(x.shape) - 1, start, half) for start in (0, half))


def _pair_geometry(call: Call) -> Geometry:
    shape, other = shape_of(call), call.tensors[-1].shape
    if other != shape:
        raise MeaninglessCallError("broadcast", f"The shapes {shape} and {other} must be equal.")
    half = _shrunk(shape, 2)
    return Geometry((Spec(shape if len(call.tensors) == 2 else half, call.dtype),) * 2, shape)


def _interleave(graph: Builder, x: View, other: View) -> tuple[View, ...]:
    both = graph.allocate(Spec((*x.shape[:-1], 2 * x.shape[-1]), x.dtype))
    if 2 * x.dtype.size_bytes <= _WIDEST_BYTES:
        graph.place(_JOIN, [x, other], [reinterpret(graph, both, _wide(x.dtype, 2))], x.shape)
    else:
        copy(graph, x, _every(both, 2, 0))
        copy(graph, other, _every(both, 2, 1))
    return tuple(_halves(both))


def _deinterleave(graph: Builder, x: View, other: View | None) -> tuple[View, ...]:
    shape = x.shape if other else _shrunk(x.shape, 2)
    results = [graph.allocate(Spec(shape, x.dtype)) for _ in range(2)]
    if other is None:
        _pick_into(graph, x, 2, (0, 1), results)
    else:
        for source, *targets in zip((x, other), *map(_halves, results), strict=True):
            _pick_into(graph, source, 2, (0, 1), targets)
    return tuple(results)


def _pair_tile(call: Call, tile: Shape) -> Iterator[str]:
    if len(call.tensors) == 1:
        return in_multiples(call, tile, -1, 2)
    return not_split(call, tile, -1, shape_of(call)[-1])


_ONLY_950 = Page(dtypes={"2201": (), "3510": dtypes(UP_TO_32_BITS)}, tile_faults=_pair_tile)
_PAIRS: dict[str, Any] = {
    "family": "layout", "operands": BINARY, "uniform": BINARY, "geometry": _pair_geometry,
    "page": _ONLY_950,
}  # fmt: skip
declare(Op(name="interleave", expand=_interleave, in_kernel=BROADCASTS, **_PAIRS))
_IN_PAIRS = replace(BROADCASTS, adjusted=in_whole_groups(lambda call: 2 // len(call.tensors)))
declare(
    Op(
        name="deinterleave",
        expand=_deinterleave,
        optional=("other",),
        in_kernel=_IN_PAIRS,
        **_PAIRS,
    )
)


def _parse_pattern(name: str, given: Any) -> int:
    if parse_count(name, given) not in PATTERNS:
        raise InputError(f"{name} must be 1 to {len(PATTERNS)}, not {excerpt(given)}.")
    return int(given)


def _gathermask_geometry(call: Call) -> Geometry:
    group, _ = PATTERNS[call.keywords["pattern_mode"]]
    return giving(_shrunk(shape_of(call), group), call.dtype)


def _gathermask(graph: Builder, x: View, pattern_mode: int) -> View:
    group, lane = PATTERNS[pattern_mode]
    if group == 1:
        return copy(graph, x)
    result = graph.allocate(Spec(_shrunk(x.shape, group), x.dtype))
    _pick_into(graph, x, group, (lane,), [result])
    return result


def _group(call: Call) -> int:
    return PATTERNS[call.keywords["pattern_mode"]][0]


def _whole_groups(call: Call, tile: Shape) -> Iterator[str]:
    return in_multiples(call, tile, -1, _group(call))


_MASKED = everywhere("int16 uint16 int32 uint32 fp16 bf16 fp32")
declare(
    Op(
        name="gathermask", family="index", operands=("self",), geometry=_gathermask_geometry,
        page=Page(dtypes=_MASKED, tile_faults=_whole_groups),
        in_kernel=InKernel(adjusted=in_whole_groups(_group)),
        keywords={"pattern_mode": Keyword(None, _parse_pattern, required=True)}, expand=_gathermask,
    )
)  # fmt: skip
