"""Matrix products: plain, quantised and grouped."""

from __future__ import annotations

from itertools import product
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.library.experts import routed_rows
from ascendsim.simulator.measured.library.request import Request, Rules, as_rows, need
from ascendsim.simulator.measured.workload import Workload

_FRACTAL_SLACK = 64  # NZ storage is padded to whole fractals, the widest of which is so wide.


def _agreed(first: int, second: int, *holders: Spec) -> int:
    """The extent that both stand for, or 0."""
    padded = [n for n, x in zip((first, second), holders, strict=True) if x.format == "NZ"]
    gap = abs(first - second)
    return min(first, second) * (not gap or (max(first, second) in padded and gap < _FRACTAL_SLACK))


def _product(request: Request, a: Spec, b: Spec, c: Spec) -> tuple[Spec, Spec, dict[str, Any]]:
    """The operands without their padding, and how they lie."""
    need(min(len(x.shape) for x in (a, b, c)) > 1, "a matmul's operands are missing or 1-D")
    # Weights are usually stored transposed, so that reading wins for a square one. NZ ones are not.
    usual = b.format == "ND" and len(b.shape) == 2
    known = request.attributes
    for a_trans, b_trans in product(
        [known["a_trans"]] if "a_trans" in known else (False, True),
        [known["b_trans"]] if "b_trans" in known else (usual, not usual),
    ):
        rows, k = a.shape[:-3:-1] if a_trans else a.shape[-2:]
        depth, columns = b.shape[:-3:-1] if b_trans else b.shape[-2:]
        m, k = _agreed(rows, c.shape[-2], a, c), _agreed(k, depth, a, b)
        if m and k and (n := _agreed(columns, c.shape[-1], b, c)):
            break
    else:
        raise InputError(f"the shapes {a.shape} and {b.shape} do not multiply to {c.shape}")
    if k == n:
        request.assume(
            "b_trans", b_trans, f"a square weight is {'' if b_trans else 'not '}transposed"
        )
    a = Spec((*a.shape[:-2], *((k, m) if a_trans else (m, k))), a.dtype, a.format)
    b = Spec((*b.shape[:-2], *((n, k) if b_trans else (k, n))), b.dtype, b.format)
    return a, b, {"a_trans": a_trans, "b_trans": b_trans, "out_dtype": c.dtype}


def _columns(b: Spec, keywords: dict[str, Any]) -> int:
    return b.shape[-2 if keywords["b_trans"] else -1]


def _bias(given: Spec | None, columns: int) -> Spec | None:
    is_matrix = given and len(given.shape) > 1 and given.elements > given.shape[-1] == columns
    return given if is_matrix or not given else Spec((columns,), given.dtype)


def _scale(given: Spec | None, *shape: int) -> Spec:
    """The library also takes scales packed into whole numbers."""
    is_float = given and given.dtype.kind == "f" and not given.dtype.is_low_precision
    return Spec(shape, given.dtype if given and is_float else DType.FP32)


def _unpacked(x: Spec) -> Spec:
    """int4 weights come eight to an int32."""
    if x.dtype is not DType.INT32 or not x.shape:
        return x
    return Spec((*x.shape[:-1], 8 * x.shape[-1]), DType.INT4, x.format)


def _matmul(request: Request) -> Workload:
    a, b, keywords = _product(request, request.input(0), request.input(1), request.output)
    hf32 = a.dtype is DType.FP32 and bool(request.attributes.get("hf32"))
    bias = _bias(request.optional(2), _columns(b, keywords))
    return request.call("matmul", a, b, **keywords, hf32=hf32, bias=bias)


def _quantised(request: Request) -> Workload:
    """After the matrices come scale, offset, bias and token scale."""
    a, b, keywords = _product(request, request.input(0), request.input(1), request.output)
    m, n = a.shape[-1 if keywords["a_trans"] else -2], _columns(b, keywords)
    by_token = request.optional(5)
    rows = (*a.shape[:-2], m) if by_token and by_token.elements > m else (m,)
    return request.call(
        "matmul", a, b, **keywords, hf32=False, scale=_scale(request.optional(2), n),
        token_scale=by_token and _scale(by_token, *rows), bias=_bias(request.optional(4), n),
    )  # fmt: skip


def _narrow_weights(request: Request) -> Workload:
    """After the matrices come the weights' scale and offset, the result's, and the bias."""
    a, b, keywords = _product(
        request, request.input(0), _unpacked(request.input(1)), request.output
    )
    n, scale = _columns(b, keywords), request.optional(2)
    steps = scale.elements // n if scale else 1
    scale = _scale(scale, *((steps, n) if steps > 1 else (n,)))
    return request.call("matmul", a, b, **keywords, scale=scale, bias=_bias(request.optional(6), n))


def _group_sizes(request: Request, rows: int, groups: int) -> tuple[int, ...]:
    routed = rows if "group_sizes" in request.attributes else routed_rows(request, rows, groups)
    even = [routed // groups + (number < routed % groups) for number in range(groups)]
    sizes = request.assume("group_sizes", even, "its groups are equal")
    sizes = (sizes,) * groups if isinstance(sizes, int) else tuple(sizes)
    need(
        len(sizes) == groups and 0 < sum(sizes) <= rows,
        f"group_sizes must be {groups} numbers that add up to between 1 and {rows:,}",
    )
    return sizes


def _grouped(request: Request) -> Workload:
    x, w = as_rows(request.input(0, 2)), _unpacked(request.input(1))
    need(len(w.shape) == 3, f"only weights of [groups, K, N] are modelled, not {w.shape}")
    x, w, keywords = _product(request, x, w, as_rows(request.output))
    sizes, n = _group_sizes(request, x.shape[0], w.shape[0]), _columns(w, keywords)
    if request.attributes.get("scaled", w.dtype.bits <= 8):
        keywords["scale"] = Spec((w.shape[0], n), DType.FP32)
        keywords["token_scale"] = Spec((sum(sizes),), DType.FP32) if x.dtype.bits <= 8 else None
    x = Spec((sum(sizes), x.shape[1]), x.dtype)
    return request.call("grouped_matmul", x, w, **keywords, group_sizes=sizes)


RULES: Rules = {
    "MatMul BatchMatMul MatMulCommon": _matmul,
    "QuantBatchMatmul QuantMatmul": _quantised,
    "WeightQuantBatchMatmul": _narrow_weights,
    "GroupedMatmul": _grouped,
}
