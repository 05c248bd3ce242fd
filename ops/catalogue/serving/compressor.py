"""DeepSeek-V4's compressor: each group of tokens becomes one key, by a softmax over their gates."""

from __future__ import annotations

from functools import reduce

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.common import FLOATS
from ascendsim.ops.catalogue.fused.composites import divided, normalised, widened
from ascendsim.ops.catalogue.signatures import EPSILON, extents, floats, refuse
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, Page, declare
from ascendsim.ops.ir.options import parse_count
from ascendsim.ops.ir.tensors import Spec, View

FP32 = DType.FP32


def _geometry(call: Call) -> Geometry:
    ratio = call.keywords["ratio"]
    n = extents(
        call, {"ratio": ratio}, x="B S hidden", w_kv="C*D hidden", w_gate="C*D hidden",
        bias="ratio C*D", gamma="D",
    )  # fmt: skip
    floats(call, "bias", "gamma")
    if n["C*D"] not in (n["D"], 2 * n["D"]):
        refuse(
            f"compressor's w_kv has {n['C*D']:,} rows. Give it gamma's {n['D']:,}, or twice as "
            "many for windows that overlap."
        )
    state = Spec((n["B"], min(n["S"], n["C*D"] // n["D"] * ratio + n["S"] % ratio), n["C*D"]), FP32)
    keys = Spec((n["B"], n["S"] // ratio, n["D"]), call.dtype)
    return Geometry((keys,) * (n["S"] >= ratio) + (state, state), (n["B"] * n["S"], n["C*D"]))


def _pooled(graph: Builder, windows: list[tuple[View, View, View]]) -> View:
    """Each window has values and gates [B, groups, ratio, D], and the gates' bias."""

    def joined(op: str, reduction: str, parts: list[View]) -> View:
        reduced = (graph(reduction, x, dim=2, keepdim=True) for x in parts)
        return reduce(lambda a, b: graph(op, a, b), reduced)

    gates = [graph("add", gate, widened(graph, bias, 4)) for _, gate, bias in windows]
    peak = joined("maximum", "amax", gates)
    weights = [graph("exp", graph("sub", gate, peak)) for gate in gates]
    terms = [graph("mul", weight, x[0]) for weight, x in zip(weights, windows, strict=True)]
    return divided(graph, joined("add", "sum", terms), joined("add", "sum", weights))


def _compressor(
    graph: Builder, x: View, w_kv: View, w_gate: View, bias: View, gamma: View, ratio: int,
    epsilon: float,
) -> tuple[View, ...]:  # fmt: skip
    (batch, tokens, hidden), (depth,), width = x.shape, gamma.shape, w_kv.shape[0]
    rows, groups, series = (
        graph.reshape(x, (batch * tokens, hidden)),
        tokens // ratio,
        width // depth,
    )
    values, gates = (
        graph.reshape(
            graph("matmul", rows, w, b_trans=True, out_dtype=FP32), (batch, tokens, width)
        )
        for w in (w_kv, w_gate)
    )
    kept = min(tokens, series * ratio + tokens % ratio)
    state = tuple(y.narrowed(1, tokens - kept, kept) for y in (values, gates))
    if not groups:
        return state

    def window(first: int, count: int, column: int) -> tuple[View, View, View]:
        def grouped(y: View) -> View:
            part = y.sliced((0, first * ratio, column), (batch, count * ratio, depth))
            return graph.reshape(part, (batch, count, ratio, depth))

        return grouped(values), grouped(gates), bias.narrowed(1, column, depth)

    # Where windows overlap, a group also has the first series of the one before it.
    pooled, alone = (
        graph.allocate(Spec((batch, groups, 1, depth), FP32)),
        1 if series > 1 else groups,
    )
    graph.write(_pooled(graph, [window(0, alone, width - depth)]), pooled.narrowed(1, 0, alone))
    if later := groups - alone:
        both = [window(0, later, 0), window(1, later, depth)]
        graph.write(_pooled(graph, both), pooled.narrowed(1, 1, later))
    keys = normalised(graph, graph.reshape(pooled, (batch, groups, depth)), gamma, epsilon)
    return graph.cast(keys, x.dtype), *state


declare(Op(
    name="compressor", family="matmul", operands=("x", "w_kv", "w_gate", "bias", "gamma"),
    uniform=("x", "w_kv", "w_gate"), kinds="f", geometry=_geometry, cube_tiled=True,
    page=Page(dtypes=FLOATS, rank=(1, 3), takes_nz=True, any_size=True), expand=_compressor,
    keywords={"ratio": Keyword(None, parse_count, required=True), "epsilon": EPSILON},
    takes_first_tile=True,
))  # fmt: skip
