"""Parts neighbours in UB, and joins them again.

A pair moves as one element of twice the width. So bursts stay whole, and no tile can cut a pair.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.move.parts import part, reinterpret
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Footprint, Term
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Spec, View

_PAIR_OF = {2: DType.INT32, 4: DType.INT64}  # By the bytes of one member.


def _member(place: int, dtype: DType, pairs: Array) -> Array:
    return pairs[..., np.newaxis].view(dtype.numpy)[..., place]


def _joined(dtype: DType, first: Array, second: Array) -> Array:
    return np.stack((first, second), axis=-1).view(dtype.numpy)[..., 0]


def _unzip(emit: Emitter, call: Call, pairs: Value) -> tuple[Value, ...]:
    """An estimate: a masked copy for each member, which reads both."""
    dtype = call.keywords["member"]
    take = partial(emit.map, inputs=[pairs], mix="copy*2", dtype=dtype, costed_as=dtype)
    return take("even", partial(_member, 0, dtype)), take("odd", partial(_member, 1, dtype))


def _zip(emit: Emitter, call: Call, first: Value, second: Value) -> Value:
    """An estimate: a gather of each member."""
    pair = _PAIR_OF[first.dtype.size_bytes]
    return emit.map("interleave", partial(_joined, pair), [first, second], "gather*2", dtype=pair)


def _footprint(at: Footprint) -> list[list[Term]]:
    member = at.call.keywords["member"]
    pairs = at.buffer("pairs", _PAIR_OF[member.size_bytes])
    return [[pairs, at.buffer("even", member), at.buffer("odd", member)]]


_UNZIP = part("the parting of pairs", ("pairs",), _unzip, _footprint, "member")
_ZIP = part("the joining of pairs", ("first", "second"), _zip, _footprint, "member")


def neighbours(graph: Builder, x: View) -> tuple[View, View]:
    """The even and the odd elements along the last axis."""
    pairs = reinterpret(graph, x, _PAIR_OF[x.dtype.size_bytes])
    even, odd = (graph.allocate(Spec(pairs.shape, x.dtype)) for _ in range(2))
    graph.place(_UNZIP, [pairs], [even, odd], pairs.shape, member=x.dtype)
    return even, odd


def interleave(graph: Builder, even: View, odd: View) -> View:
    pairs = graph.allocate(Spec(even.shape, _PAIR_OF[even.dtype.size_bytes]))
    graph.place(_ZIP, [even, odd], [pairs], pairs.shape, member=even.dtype)
    return reinterpret(graph, pairs, even.dtype)
