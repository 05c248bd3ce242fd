"""Which of its kernels the library takes for a call. The tables are in forms/."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ascendsim.ops.ir.form import Form
from ascendsim.ops.ir.tensors import ceil_div
from ascendsim.ops.stacks.problem import Problem

Fact = bool | float | str
Block = tuple[int, int]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cut(_Entry):
    """How a kernel shares out its work. cuts.py has a function for each `by`."""

    by: Literal[
        "rows",
        "library rows",
        "blocks of elements",
        "bytes",
        "base blocks",
        "columns",
        "listed",
        "steps",
    ]
    buffers: int | None = None
    # Rows: a step has as many as UB holds, at so many bytes for each element and each row.
    element_bytes: int = 0
    row_bytes: int = 0
    most_rows: int = 0
    most_columns: int = 0  # A longer row is cut into equal pieces, and read again.
    rows_a_pass: int = 0  # So many are summed before the first is read again.
    step: tuple[int, ...] = ()  # A step's extent on the outer axes. It takes the others whole.
    core_bytes: int = 0  # A core is launched for so many bytes.
    # Matmuls, as m x n. The small blocks are for matrices with too few of the others.
    blocks: tuple[Block, ...] = ()
    small_blocks: tuple[Block, ...] = ()
    filled_waves: int = 0  # With fewer waves of blocks, they are made lower to fill the last.
    # Each pair is the most columns of a share, and the multiple that such a share is rounded to.
    units: tuple[tuple[float, int], ...] = ()
    block: Block = (0, 0)  # The largest, among those that an algorithm lists.


class LibraryKernel(_Entry):
    ops: str  # Their names, or those of their families.
    when: dict[str, bool | str | tuple[float, float]] = {}  # By fact: it, its words or its bounds.
    form: Form
    cut: Cut | None = None  # With none, the likeliest of a few tiles.

    def takes(self, facts: Mapping[str, Fact]) -> bool:
        return all(name in facts and _meets(facts[name], x) for name, x in self.when.items())


def _meets(fact: Fact, condition: bool | str | tuple[float, float]) -> bool:
    if isinstance(condition, tuple):
        return condition[0] <= float(fact) <= condition[1]
    return fact in condition.split() if isinstance(condition, str) else fact == condition


_UNLISTED = LibraryKernel(ops="", form=Form(name="", source="closed, or not read"))


@cache
def library_kernels(architecture: str) -> tuple[LibraryKernel, ...]:
    text = (Path(__file__).parent / "forms" / f"{architecture}.toml").read_text("utf-8")
    return tuple(map(LibraryKernel.model_validate, tomllib.loads(text)["kernel"]))


def rows_and_columns(problem: Problem) -> tuple[int, int] | None:
    """A row is what is reduced, or else the last axis. None if an outer axis is reduced."""
    if (pipeline := problem.plan().pipeline) is None or problem.rules.on_cube:
        return None
    first = len(pipeline.space) - max(1, len(pipeline.reduced))
    if any(axis < first for axis in pipeline.reduced):
        return None
    return prod(pipeline.space[:first]), prod(pipeline.space[first:])


def _facts(problem: Problem) -> dict[str, Fact]:
    call, plan = problem.call, problem.plan()
    facts: dict[str, Fact] = {
        "dtype": call.dtype,
        "tensors": len(call.tensors),
        "is_by_rows": False,
        "broadcasts": len({x.elements for x in call.tensors} - {1}) > 1,
    }
    if isinstance(dim := call.keywords.get("dim"), int):
        facts["on_last_axis"] = dim in (-1, len(call.tensors[0].shape) - 1)
    if (node := problem.rules.written) and problem.rules.on_cube:
        m, groups = node.call.op.algorithm.sizes(node.call)[0], call.keywords.get("groups")
        return facts | {"m": m, "groups": groups or 1}
    if problem.rules.on_cube:
        product = plan.product
        k, *batch, m, n = product.space
        for size in (128, 256):
            blocks = prod(batch) * ceil_div(m, size) * ceil_div(n, size)
            facts[f"blocks_of_{size}_a_core"] = blocks / plan.cores
        return facts | {
            "m": m, "batch": prod(batch), "k_a_core": k / plan.cores,
            "k_bytes": product.dtype.bytes_of(k), "b_trans": product.b.strides[0] == 1,
            "is_plain": not (product.bias or product.scale is not None or product.relu),
            "result": problem.rules.graph.outputs[0].dtype,
        }  # fmt: skip
    if (geometry := call.op.geometry(call)).reduced:
        facts["reduced_extent"] = prod(geometry.space[a] for a in geometry.reduced)
    if sizes := rows_and_columns(problem):
        rows, columns = sizes
        return facts | {
            "is_by_rows": True, "columns": columns, "column_multiple": columns & -columns,
            "rows": rows, "rows_a_core": ceil_div(rows, plan.cores),
        }  # fmt: skip
    return facts


def library_kernel(problem: Problem) -> LibraryKernel:
    op, every = problem.call.op, library_kernels(problem.device.architecture)
    named = [x for x in every if {op.name, op.family} & set(x.ops.split())]
    facts = _facts(problem) if named else {}
    return next((x for x in named if x.takes(facts)), _UNLISTED)
