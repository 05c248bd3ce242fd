"""Grouped matmuls: an expert's rows times its weights, and the gradient of those weights."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.catalogue.cube.matmul import CUBE_DTYPES
from ascendsim.ops.ir.tensors import Spec, ceil_div
from ascendsim.simulator.measured.library.experts import routed_rows
from ascendsim.simulator.measured.library.matmuls import columns_of, oriented, unpacked
from ascendsim.simulator.measured.library.request import Request, Rules, as_rows, read_as
from ascendsim.simulator.measured.workload import Workload

_MOST_GROUPS = 4096


def _group_sizes(request: Request, rows: int, groups: int) -> tuple[int, ...]:
    need(groups <= _MOST_GROUPS, f"it has {groups:,} groups, and the limit is {_MOST_GROUPS:,}")
    routed = rows if "group_sizes" in request.attributes else routed_rows(request, rows, groups)
    even = [routed // groups + (number < routed % groups) for number in range(groups)]
    sizes = request.assume("group_sizes", even, "its groups are equal")
    sizes = (sizes,) * groups if isinstance(sizes, int) else tuple(sizes)
    need(
        len(sizes) == groups and 0 < sum(sizes) <= rows,
        f"group_sizes must be {groups} numbers that add up to between 1 and {rows:,}",
    )
    return sizes


def _weights(request: Request) -> tuple[Spec, list[Spec]]:
    """As [G, K, N], from one tensor or a list of matrices, and the inputs after them."""
    w, later = request.input(1, 2), request.tensors[1:]
    count = 1 if len(w.shape) > 2 else len(list(takewhile(lambda x: x == w, later)))
    w = w if len(w.shape) > 2 else replace(w, shape=(count, *w.shape))
    need(len(w.shape) == 3, f"only weights of [groups, K, N] are modelled, not {w.shape}")
    return unpacked(w), later[count:]


def _extras(request: Request, x: Spec, w: Spec, later: list[Spec], n: int) -> dict[str, Any]:
    """Profiles may leave out absent inputs, so the bias and scales are told by shape and dtype."""
    groups, is_narrow = w.shape[0], w.dtype.bits <= 8
    by_group = [y for y in later if len(y.shape) > 1 and y.elements % (groups * n) == 0]
    bias = next((y for y in by_group if not is_narrow or y.dtype is DType.INT32), None)
    found: dict[str, Any] = {"bias": read_as(bias, (groups, n))} if bias else {}
    if not is_narrow or request.output.dtype is DType.INT32:
        return found
    if x.dtype.bits > 8:
        steps = max((y.elements // (groups * n) for y in by_group), default=1)
        return found | {"scale": Spec((groups, steps, n), x.dtype)}
    by_token = request.attributes.get("scaled") or any(
        y.dtype.kind == "f" and y.shape[0] == request.input(0).shape[0] and y not in by_group
        for y in later
    )
    token_scale = Spec(x.shape[:1], DType.FP32) if by_token else None
    return found | {"scale": Spec((groups, n), DType.FP32), "token_scale": token_scale}


def _routed_product(request: Request, y: Spec) -> tuple[Spec, Spec, list[Spec], dict[str, Any]]:
    """With only the rows that have a group."""
    w, later = _weights(request)
    x, w, keywords = oriented(request, unpacked(as_rows(request.input(0, 2))), w, y)
    need(x.dtype in CUBE_DTYPES, f"the cube has no {x.dtype}")
    rows, depth = x.shape[:: -1 if keywords["a_trans"] else 1]
    sizes = _group_sizes(request, rows, w.shape[0])
    keywords |= {"a_trans": False, "group_sizes": sizes}
    return read_as(x, (sum(sizes), depth)), w, later, keywords


def _weight_gradient(request: Request) -> Workload:
    """x and dy are [rows, K] and [rows, N], and each group's rows are summed to its [K, N]."""
    x, dy, dw = request.input(0, 2), request.input(1, 2), request.output
    need(len(dw.shape) > 1, f"its result {dw} is no matrix")
    x, dy = as_rows(x), as_rows(dy)
    n = dw.shape[-1]
    rows = dy.elements // n
    need(n in dy.shape and rows in x.shape, f"{x.shape} and {dy.shape} do not give {dw.shape}")
    k = x.elements // rows
    need(dw.elements % (k * n) == 0, f"{x.shape} and {dy.shape} do not give {dw.shape}")
    sizes = _group_sizes(request, rows, dw.elements // (k * n))
    each = ceil_div(sum(sizes), len(sizes))
    if len(set(sizes) - {each, each - 1}):
        request.note("each group is timed at their mean size")
    a, b = read_as(x, (len(sizes), each, k)), read_as(dy, (len(sizes), each, n))
    return request.call("matmul", a, b, a_trans=True, out_dtype=dw.dtype)


def _grouped(request: Request) -> Workload:
    need(len(request.outputs) <= 1, "a list of inputs, with a result for each, is not modelled")
    if len(request.input(0).shape) == len(request.input(1).shape) == 2 < len(request.output.shape):
        return _weight_gradient(request)
    x, w, later, keywords = _routed_product(request, as_rows(request.output))
    sizes = keywords.pop("group_sizes")
    if (x.dtype, w.dtype) == (DType.INT8, DType.INT4):
        request.note("each row of int8 is multiplied as two of int4")
        x, sizes = Spec((2 * x.shape[0], x.shape[1]), DType.INT4), tuple(2 * n for n in sizes)
    extras = _extras(request, x, w, later, columns_of(w, keywords))
    return request.call("grouped_matmul", x, w, **keywords, **extras, group_sizes=sizes)


def _grouped_swiglu_quant(request: Request) -> Workload:
    rows, half = as_rows(request.output).shape
    x, w, _, keywords = _routed_product(request, Spec((rows, 2 * half), DType.INT32))
    scale, token_scale = (Spec(n, DType.FP32) for n in ((w.shape[0], 2 * half), x.shape[:1]))
    return request.call(
        "grouped_swiglu_quant", x, w, scale, token_scale,
        group_sizes=keywords["group_sizes"], b_trans=keywords["b_trans"],
    )  # fmt: skip


RULES: Rules = {
    "GroupedMatmul": _grouped,
    "GroupedMatmulAdd GmmAddKernel": _weight_gradient,
    "GroupedMatmulSwigluQuant": _grouped_swiglu_quant,
}
