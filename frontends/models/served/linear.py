"""Linear layers, wide or quantised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ascendsim.configs.dtypes import DType
from ascendsim.models.precision import Narrow
from ascendsim.models.served.writer import Tensor, Writer
from ascendsim.ops.catalogue.fused.microscaling import PAIR
from ascendsim.ops.ir.tensors import Spec, ceil_div

_BLOCK_BYTES = 32


class Codes(NamedTuple):
    """A matrix's input, quantised."""

    values: Tensor
    scales: Tensor


def quantised(w: Writer, x: Tensor, dtype: DType) -> Codes:
    if dtype.kind == "f":
        return Codes(*w.launch("quant_mx", x, quant_dtype=dtype))
    return Codes(*w.launch("dynamic_quant", x))


def arrived_codes(w: Writer, values: Tensor) -> Codes:
    """With the scales that a kernel sent along with them."""
    rows, width = values.shape
    if values.dtype.kind == "f":
        return Codes(values, w.fresh((rows, ceil_div(width, PAIR), 2), DType.FP8E8M0))
    return Codes(values, w.fresh((rows,), DType.FP32))


def narrow_weights(
    w: Writer, name: str, narrow: Narrow, *shape: int
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Matrices [..., K, N], their scales, and the keywords that say how the two lie.

    Floats stay as a checkpoint has them, with K last. Whole numbers are kept in the cube's own
    format, if they fill its blocks.
    """
    *experts, depth, columns = shape
    each = narrow.scales(depth, columns, w.dtype)
    if narrow.dtype.kind == "f":
        scales = w.scales(name, Spec((*experts, columns, each.shape[0], 2), each.dtype))
        weight = w.weight(name, *experts, columns, depth, dtype=narrow.dtype)
        return weight, scales, {"b_trans": True, "scale_b_trans": True}
    fills = not any(narrow.dtype.bytes_of(n) % _BLOCK_BYTES for n in (depth, columns))
    weight = w.weight(name, *shape, dtype=narrow.dtype, format="NZ" if fills else "ND")
    return weight, w.scales(name, Spec((*experts, *each.shape), each.dtype)), {}


def wide_linear(w: Writer, x: Tensor, name: str, columns: int, bias: bool = False) -> Tensor:
    weight = w.weight(name, columns, x.shape[-1], dtype=x.dtype)
    added = w.weight(f"{name} bias", columns, dtype=x.dtype) if bias else None
    return w("matmul", x, weight, added, b_trans=True)


def input_of(w: Writer, x: Tensor | Codes, name: str) -> Tensor | Codes:
    """As the matrix of this name takes it."""
    narrow = w.narrow(name)
    return (
        quantised(w, x, narrow.inputs) if narrow and narrow.inputs and isinstance(x, Tensor) else x
    )


def linear(w: Writer, x: Tensor | Codes, name: str, columns: int, bias: bool = False) -> Tensor:
    """`name` is that of a checkpoint's matrix."""
    x = input_of(w, x, name)
    rows = x.values if isinstance(x, Codes) else x
    if (narrow := w.narrow(name)) is None:
        return wide_linear(w, rows, name, columns, bias)
    depth = rows.shape[-1]
    weight, scales, layout = narrow_weights(w, name, narrow, depth, columns)
    added = w.weight(f"{name} bias", columns) if bias else None
    if not isinstance(x, Codes):
        return w("matmul", rows, weight, added, scales)
    if narrow.dtype.kind == "f":
        return w("scaled_mm", rows, weight, x.scales, scales, added, out_dtype=w.dtype, **layout)
    return w("matmul", rows, weight, added, scales, x.scales, out_dtype=w.dtype)


def joined(w: Writer, x: Tensor, columns: Mapping[str, int], bias: bool = False) -> Tensor:
    """Several matrices of one input are one matmul, if they are quantised alike."""
    alike: dict[Narrow | None, list[str]] = {}
    for name in filter(columns.get, columns):
        alike.setdefault(w.narrow(name), []).append(name)
    results = [linear(w, x, own[0], sum(columns[n] for n in own), bias) for own in alike.values()]
    if len(results) == 1:
        return results[0]
    return w("clone", w.fresh((x.shape[0], sum(columns.values()))))


def by_head(w: Writer, x: Tensor, weight: Tensor) -> Tensor:
    """Rows of [heads x K] times a matrix [K, N] for each head."""
    heads, depth, _ = weight.shape
    return w("matmul", x.view(heads, x.shape[0], depth), weight).view(x.shape[0], -1)
