"""The routing of a mixture of experts: taking tokens to their experts, and back."""

from __future__ import annotations

from ascendsim.configs.dtypes import DType
from ascendsim.ops.catalogue.fused.composites import widened
from ascendsim.ops.catalogue.library.declaring import ANYTHING, library_op, listed_op
from ascendsim.ops.catalogue.library.moves import put_rows, zeroed
from ascendsim.ops.catalogue.library.quantisers import quantised_by_row
from ascendsim.ops.catalogue.signatures import extents, floats, indices, operand, refuse
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Keyword
from ascendsim.ops.ir.options import parse_choice, parse_count
from ascendsim.ops.ir.tensors import View

_PERMUTING = {
    "routed": Keyword(None, parse_count),
    "gives": Keyword("order", lambda name, x: parse_choice(name, x, ("order", "places"))),
}


def _check_permute(call: Call) -> None:
    indices(call, "chosen")
    n = extents(call, x="T hidden", chosen="T k")
    if (routed := call.keywords["routed"] or 0) > (copies := n["T"] * n["k"]):
        refuse(
            f"routed is {routed:,}, and the tokens have only {copies:,} copies. Lower it.", "attr"
        )


@listed_op("index", _check_permute, _PERMUTING, ANYTHING, "fiub")
def moe_permute(
    graph: Builder, x: View, chosen: View, routed: int | None, gives: str
) -> tuple[View, View]:
    """The first `routed` copies of tokens in the order of their experts. With them come the number
    of each row's copy, or else the row of each copy, which `moe_unpermute` takes."""
    copies = chosen.elements
    order = graph("argsort", widened(graph, graph.reshape(chosen, (copies,))))
    tokens = graph("floor_div", order.narrowed(0, 0, routed or copies), chosen.shape[1])
    rows = graph("index_select", x, tokens, dim=0)
    if gives == "order":
        return rows, order
    numbers = graph.cast(graph("arange", end=copies), order.dtype)
    return rows, graph.reshape(put_rows(graph, order, numbers.unsqueezed(1), copies), chosen.shape)


def _check_permute_quant(call: Call) -> None:
    floats(call, "x")
    _check_permute(call)


@listed_op("index", _check_permute_quant, _PERMUTING)
def moe_permute_quant(
    graph: Builder, x: View, chosen: View, routed: int | None, gives: str
) -> tuple[View, ...]:
    """The copies in int8, their scales, and the order."""
    rows, order = moe_permute(graph, x, chosen, routed, gives)
    return *quantised_by_row(graph, rows), order


def _check_unpermute(call: Call) -> None:
    floats(call, "rows", "weights", "residual", "second_residual", "bias")
    indices(call, "places", "chosen")
    extents(
        call, rows="copies hidden", places="T k", weights="T k", residual="T hidden",
        second_residual="T hidden", bias="E hidden", chosen="T k",
    )  # fmt: skip
    if (operand(call, "bias") is None) != (operand(call, "chosen") is None):
        refuse("chosen says which row of bias each copy takes. Give both, or neither.", "attr")


@listed_op("index", _check_unpermute, optional=("residual", "second_residual", "bias", "chosen"))
def moe_unpermute(
    graph: Builder, rows: View, places: View, weights: View, residual: View | None,
    second_residual: View | None, bias: View | None, chosen: View | None,
) -> View:  # fmt: skip
    """Each token's weighted sum, plus its residuals. A row first gets its expert's bias."""
    picked = widened(graph, graph("index_select", rows, places, dim=0))
    factors = widened(graph, weights.unsqueezed(2))
    if bias:
        picked = graph("add", picked, widened(graph, graph("index_select", bias, chosen, dim=0)))
    weighted = graph("mul", picked, factors)
    # The sum keeps its axis, so that what follows lies in the same tiles.
    residuals = [x.unsqueezed(1) for x in (residual, second_residual) if x]
    total = graph("sum", weighted, dim=1, keepdim=bool(residuals))
    for x in residuals:
        total = graph("add", total, widened(graph, x))
    return graph.reshape(graph.cast(total, rows.dtype), (places.shape[0], rows.shape[1]))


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
