"""Matrix products, plain and quantised."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, need
from ascendsim.ops.ir.tensors import Spec, broadcast
from ascendsim.simulator.measured.library.request import (
    Request,
    Rules,
    as_rows,
    read_as,
    shaped,
)
from ascendsim.simulator.measured.workload import Workload

_FRACTAL_SLACK = 64  # NZ storage is padded to whole fractals, the widest of which is so wide.


def _agreed(first: int, second: int, *holders: Spec) -> int:
    """The extent that both stand for, or 0."""
    padded = [n for n, x in zip((first, second), holders, strict=True) if x.format == "NZ"]
    gap = abs(first - second)
    return min(first, second) * (not gap or (max(first, second) in padded and gap < _FRACTAL_SLACK))


def oriented(request: Request, a: Spec, b: Spec, c: Spec) -> tuple[Spec, Spec, dict[str, Any]]:
    """The operands without their padding, and how they lie."""
    need(min(len(x.shape) for x in (a, b, c)) > 1, "a matmul's operands are missing or 1-D")
    # Weights are usually stored transposed, so that reading wins for a square one. NZ ones are not.
    usual = b.format == "ND" and len(b.shape) == 2
    # An attribute decides only what the shapes leave open.
    a_first = request.attributes.get("a_trans", False)
    b_first = request.attributes.get("b_trans", usual)
    for a_trans, b_trans in product((a_first, not a_first), (b_first, not b_first)):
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
    a = replace(a, shape=(*a.shape[:-2], *((k, m) if a_trans else (m, k))))
    b = replace(b, shape=(*b.shape[:-2], *((n, k) if b_trans else (k, n))))
    return a, b, {"a_trans": a_trans, "b_trans": b_trans, "out_dtype": c.dtype}


def columns_of(b: Spec, keywords: dict[str, Any]) -> int:
    return b.shape[-2 if keywords["b_trans"] else -1]


def _bias(given: Spec | None, columns: int) -> Spec | None:
    is_matrix = given and len(given.shape) > 1 and given.elements > given.shape[-1] == columns
    return given if is_matrix or not given else read_as(given, (columns,))


def _scale(given: Spec | None, *shape: int) -> Spec:
    """The library also takes scales packed into whole numbers."""
    is_float = given and given.dtype.kind == "f" and not given.dtype.is_low_precision
    return (
        read_as(given, shape, None if is_float else DType.FP32)
        if given
        else Spec(shape, DType.FP32)
    )


def unpacked(x: Spec) -> Spec:
    """int4 weights come eight to an int32."""
    if x.dtype is not DType.INT32 or not x.shape:
        return x
    return replace(x, shape=(*x.shape[:-1], 8 * x.shape[-1]), dtype=DType.INT4)


def _product(request: Request, a: Spec, b: Spec) -> tuple[Spec, Spec, dict[str, Any]]:
    c = request.output
    if len(b.shape) == 2 and min(len(a.shape), len(c.shape)) == 2 < len(a.shape + c.shape) - 2:
        a, c = as_rows(a), as_rows(c)  # Only one of them has its tokens merged.
    a, b, keywords = oriented(request, a, b, c)
    batch = broadcast([a.shape[:-2], b.shape[:-2]])
    need(
        batch is not None and prod(batch) == prod(c.shape[:-2]),
        f"the batches of {a.shape} and {b.shape} do not give {c.shape}",
    )
    return a, b, keywords


def _matmul(request: Request) -> Workload:
    a, b, keywords = _product(request, request.input(0), request.input(1))
    hf32 = a.dtype is DType.FP32 and bool(request.attributes.get("hf32"))
    bias = _bias(request.optional(2), columns_of(b, keywords))
    return request.call("matmul", a, b, **keywords, hf32=hf32, bias=bias)


def _accumulating(request: Request) -> Workload:
    request.note("adding to its result costs what storing it does")
    return _matmul(replace(request, inputs=request.inputs[:2]))


def _by_head(request: Request) -> Workload:
    """The batch is the middle axis of its result, and perhaps of its first operand."""
    a, b, c = request.input(0, 3), request.input(1, 3), request.output
    batch = b.shape[0]
    a = shaped(a, batch, -1, a.shape[-1])
    c = shaped(c, batch, a.shape[1], -1)
    request.note("its batches are timed as if each lay in one piece")
    return _matmul(replace(request, inputs=[a, b], outputs=[c]))


def _scaled(
    request: Request, scale: Spec | None, by_token: Spec | None, bias: Spec | None
) -> Workload:
    a, b, keywords = _product(request, unpacked(request.input(0)), unpacked(request.input(1)))
    m, n = a.shape[-1 if keywords["a_trans"] else -2], columns_of(b, keywords)
    if keywords["out_dtype"] is DType.INT32:  # The sums are left as they are.
        return request.call("matmul", a, b, **keywords, bias=_bias(bias, n))
    if scale and scale.elements > n:
        request.note("its scales by blocks cost what one for each column does")
    rows = (*a.shape[:-2], m) if by_token and by_token.elements > m else (m,)
    return request.call(
        "matmul", a, b, **keywords, hf32=False, scale=_scale(scale, n),
        token_scale=by_token and _scale(by_token, *rows), bias=_bias(bias, n),
    )  # fmt: skip


def _quantised(request: Request) -> Workload:
    """After the matrices come scale, offset, bias and token scale."""
    bias, by_token = request.optional(4), request.optional(5)
    if len(request.inputs) < 6:  # The absent ones are left out.
        later, rows = request.tensors[3:], prod(request.output.shape[:-1])
        is_by_token = later and later[-1].dtype is DType.FP32 and later[-1].elements == rows
        by_token = later.pop() if is_by_token else None
        bias = later[-1] if later else None
    return _scaled(request, request.optional(2), by_token, bias)


def _quantised_v4(request: Request) -> Workload:
    """After the matrices come the bias and a scale for each of them."""
    return _scaled(request, request.optional(4), request.optional(3), request.optional(2))


def _quantised_atb(request: Request) -> Workload:
    """After the matrices come the bias, the scale and the token scale."""
    return _scaled(request, request.optional(3), request.optional(4), request.optional(2))


def _narrow_weights(request: Request) -> Workload:
    """After the matrices come the weights' scale and offset, the result's, and the bias."""
    a, b, keywords = _product(request, request.input(0), unpacked(request.input(1)))
    n, scale = columns_of(b, keywords), request.optional(2)
    steps = scale.elements // n if scale else 1
    scale = _scale(scale, *((steps, n) if steps > 1 else (n,)))
    return request.call("matmul", a, b, **keywords, scale=scale, bias=_bias(request.optional(6), n))


RULES: Rules = {
    "MatMul BatchMatMul MatMulCommon PpMatMulF16Kernel PpMatMulBf16Kernel": _matmul,
    "Gemm PpMatmulAccumAtomicKernel": _accumulating,
    "TransposeBatchMatMul PpMatmulEinSumKernel": _by_head,
    "QuantBatchMatmul QuantMatmul": _quantised,
    "QuantBatchMatmulV4": _quantised_v4,
    "PpMatMulI8Kernel PpMatMulI8Bf16Kernel PpMatMulI8WeightNzKernel": _quantised_atb,
    "WeightQuantBatchMatmul": _narrow_weights,
}
