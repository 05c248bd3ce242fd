"""The routing of a mixture of experts: choosing experts, and taking tokens there and back."""

from __future__ import annotations

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.fused.composites import divided, widened
from ascendsim.ops.catalogue.fused.dynamic_quant import as_scalars
from ascendsim.ops.catalogue.library.declaring import library_op
from ascendsim.ops.catalogue.library.moves import put_rows, zeroed
from ascendsim.ops.catalogue.library.quantisers import quantised_by_row
from ascendsim.ops.ir.binding import make_call
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import View


@library_op("sort", "k score", optional=("bias",))
def moe_gating(
    graph: Builder, logits: View, bias: View | None, k: int, score: str
) -> tuple[View, View]:
    """The weights and numbers of each token's `k` experts. `score` is softmax or sigmoid."""
    scores = graph(score, widened(graph, logits))
    ranked = graph("add", scores, widened(graph, bias, 2)) if bias else scores
    weights, chosen = graph.add(make_call(find_op("topk"), ranked, k=k))
    if bias:  # It steers the choice, but not the weights.
        weights = graph("gather", scores, chosen, dim=1)
    total = graph("sum", weights, dim=-1, keepdim=True)
    # The source of MoeGatingTopK waits for the scalar unit three times a token, and the last
    # time for this sum.
    for _ in range(3 if score == "sigmoid" else 0):
        total = as_scalars(graph, total)
    shares = divided(graph, weights, total)
    return graph.cast(shares, logits.dtype), chosen


@library_op("index", "routed")
def moe_permute(graph: Builder, x: View, chosen: View, routed: int) -> tuple[View, View]:
    """The first `routed` copies of tokens in the order of their experts, and that order."""
    numbers = widened(graph, graph.reshape(chosen, (chosen.elements,)))
    order = graph("argsort", numbers)
    tokens = graph("floor_div", order.narrowed(0, 0, routed), chosen.elements // x.shape[0])
    return graph("index_select", x, tokens, dim=0), order


@library_op("index", "routed")
def moe_permute_quant(graph: Builder, x: View, chosen: View, routed: int) -> tuple[View, ...]:
    """The copies in int8, their scales, and the order."""
    rows, order = moe_permute(graph, x, chosen, routed)
    return *quantised_by_row(graph, rows), order


@library_op("index")
def moe_unpermute(graph: Builder, rows: View, places: View, weights: View) -> View:
    """Each token's weighted sum. `places` and `weights` are [tokens, k]."""
    picked = widened(graph, graph("index_select", rows, places, dim=0))
    weighted = graph("mul", picked, widened(graph, weights.unsqueezed(2)))
    return graph.cast(graph("sum", weighted, dim=1), rows.dtype)


@library_op("index", "tokens")
def moe_unpermute_few(graph: Builder, rows: View, owners: View, weights: View, tokens: int) -> View:
    """The same where most experts are on other chips: each row is added to its token."""
    result = zeroed(graph, (tokens, rows.shape[1]), rows.dtype)
    weighted = graph("mul", widened(graph, rows), graph.cast(weights.unsqueezed(1), DType.FP32))
    return graph("index_add_", result, owners, graph.cast(weighted, rows.dtype), dim=0)


@library_op("index")
def moe_unpermute_grad(
    graph: Builder, dy: View, rows: View, places: View, weights: View
) -> tuple[View, View]:
    """Those of the rows and of the weights."""
    slopes = widened(graph, dy.unsqueezed(1))
    picked = widened(graph, graph("index_select", rows, places, dim=0))
    of_weights = graph.cast(graph("sum", graph("mul", picked, slopes), dim=2), weights.dtype)
    shares = graph.cast(graph("mul", slopes, widened(graph, weights.unsqueezed(2))), rows.dtype)
    return put_rows(graph, places, shares, rows.shape[0]), of_weights
