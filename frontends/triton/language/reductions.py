"""Reductions, scans, sorting and dot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import need
from ascendsim.ops.ir.tensors import with_extent
from ascendsim.ops.stacks.triton.code.statements import Fold, Scope, Value
from ascendsim.triton.language import math, shapes
from ascendsim.triton.language.tensors import (
    as_value,
    axis_of,
    binary,
    builder,
    compilation,
    tensor,
    to_tensor,
    warn_of_release,
)
from ascendsim.triton.language.types import DTYPES, dtype

__all__ = """
    argmax argmin associative_scan cumprod cumsum dot dot_scaled histogram max min reduce softmax
    sort sum topk xor_sum
""".split()

_HAVE_INSTRUCTIONS = ("add", "mul", "maximum", "minimum", "fmax", "fmin", "and", "or", "xor")
_MX_BLOCK = 32


def _along(x: tensor, axis: Any, keep_dims: bool) -> tuple[tensor, int, tuple[int, ...]]:
    """The block, flat if no axis is named; the axis; and the shape of the result."""
    if axis is None:
        return shapes.ravel(x), 0, (1,) * len(x.shape) * keep_dims
    axis = axis_of(axis, len(x.shape))
    return x, axis, (*x.shape[:axis], *[1] * keep_dims, *x.shape[axis + 1 :])


def _reduced(
    op: str, x: tensor, axis: Any, keep_dims: bool, function: str, reverse: bool = False
) -> tensor:
    x, axis, shape = _along(x, axis, keep_dims)
    held = x.handle.dtype if op == "reduce" else DType.INT32
    without = (*x.shape[:axis], *x.shape[axis + 1 :])
    found = builder().pure(op, [x.handle], held, without, Fold(axis, function, reverse))
    return shapes.reshape(tensor(found), shape)


def _summable(x: Any, dtype: dtype | None) -> tensor:
    x = math.wide(x) if dtype is None else to_tensor(x).to(dtype)
    return tensor(as_value(x, DType.INT32)) if x.handle.dtype is DType.BOOL else x


def sum(
    input: Any, axis: Any = None, keep_dims: bool = False, dtype: dtype | None = None
) -> tensor:
    return _reduced("reduce", _summable(input, dtype), axis, keep_dims, "add")


def xor_sum(x: tensor, axis: Any = None, keep_dims: bool = False) -> tensor:
    need(x.dtype.is_int(), f"xor_sum takes integers, and not {x.dtype}.")
    return _reduced("reduce", x, axis, keep_dims, "xor")


def _extreme(op: str) -> Any:
    def function(
        input: Any,
        axis: Any = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
        propagate_nan: Any = False,
    ) -> Any:
        x = math.wide(input)
        if return_indices:
            last = not return_indices_tie_break_left
            at = _reduced("arg_reduce", x, axis, keep_dims, op, last)
            return _reduced("reduce", x, axis, keep_dims, op), at
        if x.dtype.is_floating():
            x = tensor(as_value(x, DType.FP32))
        return _reduced("reduce", x, axis, keep_dims, op)

    return function


max, min = _extreme("maximum"), _extreme("minimum")


def argmax(input: Any, axis: Any, tie_break_left: bool = True, keep_dims: bool = False) -> Any:
    return max(input, axis, True, tie_break_left, keep_dims)[1]


def argmin(input: Any, axis: Any, tie_break_left: bool = True, keep_dims: bool = False) -> Any:
    return min(input, axis, True, tie_break_left, keep_dims)[1]


def softmax(x: tensor, dim: Any = 0, keep_dims: bool = False, ieee_rounding: bool = False) -> Any:
    axis = 0 if isinstance(dim, bool) or dim is None else dim  # 3.2.0's second is ieee_rounding.
    wide = tensor(as_value(x, DType.FP32))
    powers = math.IN_TL["exp"](wide - max(wide, axis, keep_dims=True))
    return (powers / sum(powers, axis, keep_dims=True)).to(x.dtype)


def _scanned(x: tensor, fold: Fold) -> tensor:
    return tensor(builder().pure("scan", [x.handle], x.handle.dtype, x.shape, fold))


def cumsum(
    input: tensor, axis: int = 0, reverse: bool = False, dtype: dtype | None = None
) -> tensor:
    return _scanned(_summable(input, dtype), Fold(axis_of(axis, len(input.shape)), "add", reverse))


def cumprod(input: tensor, axis: int = 0, reverse: bool = False) -> tensor:
    return _scanned(math.wide(input), Fold(axis_of(axis, len(input.shape)), "mul", reverse))


def _combining(blocks: Sequence[tensor], function: Any) -> tuple[Scope, str]:
    """The function's code, and the name of its instruction if it is just one."""
    parameters = [Value(x.handle.dtype) for x in (*blocks, *blocks)]
    with builder().scope(parameters) as opened:
        found = compilation().call(function, *map(tensor, parameters))
        results = found if isinstance(found, tuple | list) else (found,)
        need(len(results) == len(blocks), "the function must give one value for each block.")
        pairs = zip(results, blocks, strict=True)
        scope = opened.closed([as_value(x, like.handle.dtype) for x, like in pairs])
    maker = builder().makers.get(scope.results[0])
    is_plain = maker and maker.op in _HAVE_INSTRUCTIONS and set(maker.operands) == set(parameters)
    return scope, maker.op if maker and is_plain else ""


def _folded(op: str, blocks: Sequence[tensor], fold: Fold, scope: Scope) -> list[tensor]:
    shape = blocks[0].shape
    need(all(x.shape == shape for x in blocks), "the blocks must have one shape.")
    shape = shape if op == "scan" else (*shape[: fold.axis], *shape[fold.axis + 1 :])
    results = [Value(x.handle.dtype, shape) for x in blocks]
    builder().emit(op, [x.handle for x in blocks], results, fold, [scope])
    return list(map(tensor, results))


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
    blocks = [input] if isinstance(input, tensor) else list(input)
    scope, plain = _combining(blocks, combine_fn)
    if plain:
        found = [_reduced("reduce", blocks[0], axis, keep_dims, plain)]
    else:
        if len(blocks) > 2:
            warn_of_release("a reduce of more than two blocks. Reduce them one by one.")
        _, along, shape = _along(blocks[0], axis, keep_dims)
        flat = [_along(x, axis, keep_dims)[0] for x in blocks]
        found = [shapes.reshape(x, shape) for x in _folded("reduce", flat, Fold(along), scope)]
    return found[0] if isinstance(input, tensor) else tuple(found)


def associative_scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    blocks = [input] if isinstance(input, tensor) else list(input)
    scope, plain = _combining(blocks, combine_fn)
    fold = Fold(axis_of(axis, len(blocks[0].shape)), plain, reverse)
    found = [_scanned(blocks[0], fold)] if plain else _folded("scan", blocks, fold, scope)
    return found[0] if isinstance(input, tensor) else tuple(found)


def sort(ptr: tensor, dim: Any = -1, descending: bool = False) -> tensor:
    detail = axis_of(-1 if dim is None else dim, len(ptr.shape)), bool(descending)
    return ptr.holding(builder().pure("sort", [ptr.handle], ptr.handle.dtype, ptr.shape, detail))


def topk(x: tensor, k: int, dim: Any = None) -> tensor:
    rank = len(x.shape)
    sizes = with_extent(x.shape, axis_of(-1 if dim is None else dim, rank), k)
    return shapes.extract_slice(sort(x, dim, descending=True), (0,) * rank, sizes, (1,) * rank)


def histogram(input: tensor, num_bins: int, mask: Any = None) -> tensor:
    need(input.dtype.is_int(), f"histogram takes integers, and not {input.dtype}.")
    counted = input if mask is None else math.where(mask, input, num_bins)
    return tensor(builder().pure("histogram", [counted.handle], DType.INT32, (num_bins,)))


def dot(
    input: tensor,
    other: tensor,
    acc: tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: dtype = DTYPES[DType.FP32],
) -> tensor:
    a, b = input.handle, other.handle
    need(
        len(a.shape) == len(b.shape) in (2, 3) and a.shape[:-2] + a.shape[-1:] == b.shape[:-1],
        f"dot cannot multiply {input} by {other}.",
    )
    is_fp8 = a.dtype.is_low_precision and b.dtype.is_low_precision
    need(a.dtype is b.dtype or is_fp8, f"dot takes one dtype, not {input.dtype} and {other.dtype}.")
    need(
        a.dtype.kind == "f" or a.dtype is DType.INT8,
        f"dot takes floats or int8, not {input.dtype}.",
    )
    held = DType.FP32 if a.dtype.kind == "f" else DType.INT32
    shape, write = (*a.shape[:-1], b.shape[-1]), builder()
    precision = "hf32" if input_precision == "hf32" and a.dtype is DType.FP32 else ""
    product = tensor(write.pure("dot", [a, b], held, shape, precision))
    if a.dtype is DType.FP16 and out_dtype.is_fp16():
        product = product.to(out_dtype)
    if acc is None:
        return product
    need(acc.shape == shape and acc.dtype == product.dtype, f"acc must be {product}, not {acc}.")
    return binary("add", acc, product)


def dot_scaled(
    lhs: tensor,
    lhs_scale: tensor | None,
    lhs_format: str,
    rhs: tensor,
    rhs_scale: tensor | None,
    rhs_format: str,
    acc: tensor | None = None,
    out_dtype: dtype = DTYPES[DType.FP32],
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
) -> tensor:
    """Each scale is an exponent of two, for 32 elements along k."""
    need({lhs_format, rhs_format} <= {"fp16", "bf16"}, "dot_scaled takes only fp16 and bf16.")

    def scaled(x: tensor, scale: tensor | None) -> tensor:
        if scale is None:
            return x
        factors = math.IN_TL["exp2"](tensor(as_value(scale, DType.FP32)))
        repeated = shapes.broadcast_to(factors[:, :, None], *scale.shape, _MX_BLOCK)
        return tensor(as_value(x * shapes.reshape(repeated, x.shape), x.handle.dtype))

    return dot(scaled(lhs, lhs_scale), scaled(rhs.T, rhs_scale).T, acc, out_dtype=out_dtype)
