"""The short way to declare a library kernel as an expansion over other ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from ascendsim.ops.catalogue.common import EVERY_DTYPE
from ascendsim.ops.catalogue.move.parts import ANY_RANK
from ascendsim.ops.catalogue.signatures import FLOAT_PAGE, refuse
from ascendsim.ops.ir.directives import Scope
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import Call, Geometry, Keyword, Op, Page, declare
from ascendsim.ops.ir.tensors import Spec

Expand = Callable[..., Any]
ANYTHING = Page(dtypes=EVERY_DTYPE, rank=ANY_RANK, any_size=True)


def plain_keywords(names: str) -> dict[str, Keyword]:
    """Only the table of op types calls these ops, and it has parsed what it passes."""
    return {name: Keyword(None, lambda _, given: given) for name in names.split()}


def _geometry_by_expanding(call: Call) -> Geometry:
    assert call.op.expand is not None
    graph = Builder()
    views = [graph.allocate(x) if isinstance(x, Spec) else x for x in call.arguments]
    result = call.op.expand(graph, *views, **call.keywords)
    outputs = result if isinstance(result, tuple) else (result,)
    spaces = [node.space for node in graph.nodes] or [outputs[0].shape]
    largest = max(spaces, key=lambda space: (prod(space), len(space)))
    return Geometry(tuple(Spec(x.shape, x.dtype) for x in outputs), largest)


def library_op(
    family: str,
    keywords: str = "",
    page: Page = ANYTHING,
    parsed: Mapping[str, Keyword] | None = None,
    **fields: Any,
) -> Callable[[Expand], Expand]:
    """Declares the function as an op of its name. Its positional parameters after the graph are
    the operands, and the shapes of its results are those that it gives. `parsed` are further
    keywords, which have a default or a parser."""
    every_keyword = plain_keywords(keywords) | dict(parsed or {})

    def declared(expand: Expand) -> Expand:
        names = expand.__code__.co_varnames[1 : expand.__code__.co_argcount]
        operands = tuple(name for name in names if name not in every_keyword)
        defaults: dict[str, Any] = {"geometry": _geometry_by_expanding, "listed": False}
        declare(Op(
            name=expand.__name__, family=family, operands=operands, page=page, expand=expand,
            keywords=every_keyword, **defaults | fields,
        ))  # fmt: skip
        return expand

    return declared


def listed_op(
    family: str,
    check: Callable[[Call], None],
    keywords: Mapping[str, Keyword] | None = None,
    page: Page = FLOAT_PAGE,
    kinds: str = "f",
    **fields: Any,
) -> Callable[[Expand], Expand]:
    """The same for one that users call. `check` refuses operands before its parts see them."""

    def geometry(call: Call) -> Geometry:
        if empty := next((x for x in call.tensors if 0 in x.shape), None):
            refuse(f"The tensor {empty} is empty. Every extent must be at least 1.", "size")
        check(call)
        return _geometry_by_expanding(call)

    return library_op(
        family, "", page, keywords, geometry=geometry, listed=True, kinds=kinds, **fields
    )


def next_pass(graph: Builder) -> None:
    """What follows reads its operands again, where fusing would store their fp32 copies."""
    graph.scope = Scope(len(graph.nodes))
