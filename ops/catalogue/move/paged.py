"""Gathers of rows from a paged cache, through its block table."""

from __future__ import annotations

from typing import Any

from ascendsim.ops.catalogue.common import axis_keyword
from ascendsim.ops.catalogue.move.parts import giving, part
from ascendsim.ops.ir.graph import Builder
from ascendsim.ops.ir.op import (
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
from ascendsim.ops.ir.options import parse_count, parse_flag
from ascendsim.ops.ir.recipes import Emitter, Value
from ascendsim.ops.ir.tensors import Indexed, Spec, View, indexed

_OPERANDS = ("param", "indices", "block_table")
_BLOCK_SIZE = Keyword(None, parse_count, required=True)
_IN_MEMORY = InKernel(in_memory="param")


def _columns(call: Call) -> int:
    table, *indices = call.tensors
    if any(len(x.shape) != 2 for x in call.tensors) or any(x.shape[0] != 1 for x in indices):
        raise MeaninglessCallError(
            "rank", f"{call.op.name} takes a cache [rows, columns], indices [1, k] and a block "
            "table [1, blocks]. Reshape them.",
        )  # fmt: skip
    if any(x.dtype.kind not in "iu" for x in indices):
        raise MeaninglessCallError("dtype", "Indices and block numbers are integers. Cast them.")
    if call.keywords.get("axis", 0) not in (0, -2):
        raise MeaninglessCallError("attr", "gather_in_ub picks rows. Give axis=-2.")
    if (columns := call.keywords.get("size", table.shape[1])) > table.shape[1]:
        raise MeaninglessCallError(
            "attr", f"size must be at most the cache's {table.shape[1]} columns."
        )
    return int(columns)


def _geometry(call: Call) -> Geometry:
    """is_b_matrix and is_trans only tell the chip how to lay the rows out in L1."""
    columns = _columns(call)
    return giving((call.tensors[1].shape[1], columns), call.dtype)


def _rows(emit: Emitter, call: Call, cache: Indexed, blocks: Indexed, index: Value) -> Value:
    """The chip's scalar unit does this arithmetic. It is costed as vector work on the indices."""
    size = call.keywords["block_size"]
    page = emit.map("page", lambda at: at // size, [index], "muls")
    block = emit.lookup(blocks, [page], "block table")
    row = emit.map("row", lambda at, number: number * size + at % size, [index, block], "muls add")
    return emit.lookup(cache, [row], "cache")


def _footprint(at: Footprint) -> list[list[Term]]:
    return [[at.buffer("rows", at.call.dtype)]]


_PAGED_LOAD = part("the paged load", ("cache", "blocks", "index"), _rows, _footprint, "block_size")


def _gather(
    graph: Builder, cache: View, indices: View, table: View, block_size: int, **keywords: Any
) -> View:
    count, columns = indices.shape[1], keywords.get("size", cache.shape[1])
    rows = indexed(cache.sliced((0, 0), (cache.shape[0], columns)), range(1), (count,))
    blocks = indexed(table.permuted((1, 0)), range(1), (count,))
    result = graph.allocate(Spec(rows.shape, cache.dtype))
    graph.place(
        _PAGED_LOAD,
        [rows, blocks, indices.permuted((1, 0))],
        [result],
        rows.shape,
        block_size=block_size,
    )
    return result


for _name, _keywords in (
    ("gather_in_ub", {"axis": axis_keyword(-2)}),
    (
        "gather_in_l1",
        {
            "size": _BLOCK_SIZE,
            "is_b_matrix": Keyword(False, parse_flag),
            "is_trans": Keyword(False, parse_flag),
        },
    ),
):
    declare(Op(
        name=f"experimental.{_name}", family="index", operands=_OPERANDS,
        geometry=_geometry, expand=_gather,
        page=Page(dtypes=everywhere("int8 fp16 bf16 fp32"), rank=(2, 2)), in_kernel=_IN_MEMORY,
        keywords={"block_size": _BLOCK_SIZE, **_keywords},
    ))  # fmt: skip
