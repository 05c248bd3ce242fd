"""Normalises each sample's groups of channels. Tiles cut [N, groups, channels of one, the rest]."""

from __future__ import annotations

from math import prod

from ascendsim.ops.catalogue.common import FLOATS, parse_real
from ascendsim.ops.catalogue.fused.composites import divided, float_weights, widened
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Geometry, Keyword, MeaninglessCallError, Op, Page, declare
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.tensors import MAX_RANK, Shape, Spec, View

_WITHIN_A_GROUP = (2, 3)


def _grouped(shape: Shape, groups: int) -> Shape:
    return shape[0], groups, shape[1] // groups, prod(shape[2:])


def _geometry(call: Call) -> Geometry:
    x, groups = call.tensors[0], call.keywords["groups"]
    if len(x.shape) < 2:
        raise MeaninglessCallError(
            "rank", f"group_norm takes [N, C, ...], not {x.shape}. Add an axis for the batch."
        )
    channels = x.shape[1]
    if channels % groups:
        raise MeaninglessCallError(
            "attr", f"{channels:,} channels do not divide into {groups:,} groups. Use a divisor."
        )
    for name, weights in zip(call.op.operands[1:], call.arguments[1:], strict=True):
        if isinstance(weights, Spec) and weights.shape != (channels,):
            raise MeaninglessCallError(
                "broadcast", f"group_norm's {name} must have the shape {(channels,)}, not "
                f"{weights.shape}.",
            )  # fmt: skip
    return Geometry((Spec(x.shape, x.dtype),), _grouped(x.shape, groups), _WITHIN_A_GROUP)


def _group_norm(
    graph: Builder, x: View, gamma: View | None, beta: View | None, groups: int, epsilon: float
) -> View:
    space = _grouped(x.shape, groups)

    def mean(of: View) -> View:
        total = graph("sum", of, dim=_WITHIN_A_GROUP, keepdim=True)
        return divided(graph, total, float(prod(space[2:])))

    def by_channel(weights: View) -> View:
        return widened(graph, graph.reshape(weights, (1, *space[1:3], 1)))

    wide = widened(graph, graph.reshape(x, space))
    centred = graph("sub", wide, mean(wide))
    deviation = graph("sqrt", graph("add", mean(graph("mul", centred, centred)), epsilon))
    factor = divided(graph, 1.0, deviation)
    if gamma is not None:  # One factor a channel spares a multiply of every element.
        factor = graph("mul", by_channel(gamma), factor)
    result = graph("mul", centred, factor)
    if beta is not None:
        result = graph("add", result, by_channel(beta))
    return graph.cast(result, x.dtype)


declare(
    Op(
        name="group_norm", family="normalisation", operands=("x", "gamma", "beta"),
        optional=("gamma", "beta"), uniform=("x",), kinds="f", geometry=_geometry,
        page=Page(dtypes=FLOATS, rank=(1, MAX_RANK)), expand=_group_norm, objections=float_weights,
        keywords={
            "groups": Keyword(None, parse_count, required=True),
            "epsilon": Keyword(1e-5, parse_real),
        },
    )
)  # fmt: skip
