"""What Paddle's ops mean, on arrays. Shapes and dtypes are settled before anything is launched."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import dropwhile, groupby
from math import nan, prod
from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.catalogue.fused.composites import ADD_N_TERMS
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import MAX_RANK, Scalar, broadcast, integers
from ascendsim.paddle.launch import full, launch
from ascendsim.paddle.promotion import common_dtype, dtype_of, held, new_array

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_KEEP_INTEGERS = ("abs", "ceil", "floor", "round", "square", "relu", "neg")
# On bools, Paddle's arithmetic is logic.
_LOGIC = {
    "add": "maximum", "mul": "minimum", "maximum": "maximum", "minimum": "minimum",
    "eq": "eq", "ne": "ne", "mean": "amax", "prod": "amin", "amax": "amax", "amin": "amin",
}  # fmt: skip


def cast(x: Array, dtype: DType) -> Array:
    return x if dtype_of(x) is dtype else launch("cast", x.shape, dtype, x, out_dtype=dtype)


def unary(op: str, x: Array) -> Array:
    dtype = dtype_of(x)
    if dtype.kind != "f" and op not in _KEEP_INTEGERS:
        dtype = DType.FP32
    return launch("clone" if dtype is DType.BOOL else op, x.shape, dtype, cast(x, dtype))


def binary(op: str, x: Array | Scalar, y: Array | Scalar) -> Array:
    if not isinstance(x, np.ndarray) and not isinstance(y, np.ndarray):
        x = new_array(x)
    dtype = common_dtype(op, x, y)
    if op == "div" and dtype.kind != "f" and not _tensors_of(dtype, x, y):
        dtype = DType.FP32
    if dtype is DType.BOOL:
        op, dtype = (_LOGIC[op], dtype) if op in _LOGIC else (op, DType.INT64)
    result = DType.FP32 if op == "div" and dtype.kind != "f" else dtype
    result = DType.BOOL if op in _COMPARISONS else result
    shapes = [side.shape if isinstance(side, np.ndarray) else () for side in (x, y)]
    if (shape := broadcast(shapes)) is None:
        raise InputError(
            f"the shapes {list(shapes[0])} and {list(shapes[1])} do not broadcast. "
            "Extents that line up must be equal, or 1."
        )
    if 0 in shape:
        return np.empty(shape, result.numpy)
    if op == "pow" and dtype.kind != "f" and isinstance(y, int) and held(y, dtype) != y:
        _refuse_wide_scalars(dtype, y)  # An exponent must not wrap: 200 would be -56 in int8.
        return cast(binary(op, cast(np.asarray(x), DType.INT64), y), dtype)
    if dtype.kind != "f" and op in (*_COMPARISONS, "python_floor_div"):
        _refuse_wide_scalars(dtype, x, y)
    x, y = (cast(v, dtype) if isinstance(v, np.ndarray) else held(v, dtype) for v in (x, y))
    if op == "python_floor_div" and dtype.kind != "f" and not np.all(y):
        raise InputError(
            f"an integer is floor-divided by a zero of {dtype.numpy_name}. Change the divisor."
        )
    if not isinstance(x, np.ndarray):
        x, y = (y, x) if op in ("add", "mul") else (new_array(x, dtype), y)
    return launch(op, shape, result, x, y)


def _tensors_of(dtype: DType, *sides: Array | Scalar) -> bool:
    """Integer tensors of one dtype are divided as they are, with no cast launched."""
    return dtype is not DType.BOOL and all(
        isinstance(side, np.ndarray) and dtype_of(side) is dtype for side in sides
    )


def _refuse_wide_scalars(dtype: DType, *sides: Array | Scalar) -> None:
    for side in sides:
        if isinstance(side, int) and side not in (held(side, DType.INT64), held(side, dtype)):
            raise InputError(f"{excerpt(side)} does not fit int64. Write it as a float.")


def _axes(dim: Any, x: Array) -> list[int]:
    """From 0 and in order. No dim, or an empty one, is every axis; rank 0 answers to 0 and -1."""
    given = () if dim is None else integers(dim, "dim", "-1 or [0, 2]")
    rank = max(x.ndim, 1)
    for axis in given:
        if not -rank <= axis < rank:
            raise InputError(
                f"dim {axis} is not an axis of shape {list(x.shape)}. Use {-rank} to {rank - 1}."
            )
    named = {axis % rank for axis in given}
    if len(named) < len(given):
        raise InputError(f"dim {list(given)} names an axis twice. Name each once.")
    return [axis for axis in range(x.ndim) if axis in named or not given]


def reduction(op: str, x: Array, dim: Any, keep_dim: bool) -> Array:
    axes, dtype = _axes(dim, x), dtype_of(x)
    if op == "sum" and dtype in (DType.BOOL, DType.INT32):
        dtype = DType.INT64
    extents = enumerate(x.shape)
    shape = tuple(1 if a in axes else n for a, n in extents if keep_dim or a not in axes)
    if op in ("amin", "amax") and any(x.shape[axis] == 0 for axis in axes):
        raise InputError(
            f"reduce_{op[1:]} of no elements has no value, and axis "
            f"{next(a for a in axes if not x.shape[a])} of shape {list(x.shape)} is empty."
        )
    if not x.size:
        return full(shape, _of_nothing(op, dtype), dtype)
    if dtype is DType.BOOL:
        op = _LOGIC[op]
    elif op == "mean" and dtype.kind != "f":
        op = "whole_mean"
    if x.ndim > MAX_RANK:
        x, axes = _with_fewer_axes(x, axes)
    return launch(op, shape, dtype, cast(x, dtype), dim=tuple(axes), keepdim=keep_dim)


def _of_nothing(op: str, dtype: DType) -> Scalar:
    if op != "mean":
        return int(op == "prod")
    # Paddle casts the NaN: to True, or to the lowest integer.
    return nan if dtype.kind == "f" else 1 if dtype is DType.BOOL else dtype.limits[0]


def _with_fewer_axes(x: Array, axes: list[int]) -> tuple[Array, list[int]]:
    """Merges neighbours that are both kept or both reduced."""
    runs = [(gone, list(run)) for gone, run in groupby(range(x.ndim), axes.__contains__)]
    if len(runs) == x.ndim:  # They alternate, and one swap makes neighbours.
        return _with_fewer_axes(x.swapaxes(0, 1), [1 - a if a < 2 else a for a in axes])
    merged = x.reshape([prod(x.shape[axis] for axis in run) for _, run in runs])
    return merged, [axis for axis, (gone, _) in enumerate(runs) if gone]


def add_n(terms: Sequence[Array]) -> Array:
    if all(term.size == 1 for term in terms):  # Rank 0 goes with any shape of one element.
        widest = max((term.shape for term in terms), key=len, default=())
        terms = [term if term.ndim else term.reshape(widest) for term in terms]
    elif all(term.ndim and term.dtype == terms[0].dtype for term in terms):
        # Paddle passes over empty terms at the front.
        terms = list(dropwhile(lambda term: not term.size, terms)) or terms[-1:]
    if len(kinds := dict.fromkeys(f"{t.dtype} {list(t.shape)}" for t in terms)) != 1:
        given = " and ".join(list(kinds)[:2]) or "an empty list"
        raise InputError(f"sum takes one tensor or more, all of one shape and dtype, not {given}.")
    total, shape, dtype = terms[0], terms[0].shape, dtype_of(terms[0])
    if len(terms) == 1:
        return launch("clone", shape, dtype, total)
    if dtype is DType.BOOL:
        return reduce(lambda x, y: binary("add", x, y), terms)
    for start in range(1, len(terms), ADD_N_TERMS - 1):
        total = launch("add_n", shape, dtype, total, *terms[start : start + ADD_N_TERMS - 1])
    return total


def matmul(
    x: Array, y: Array, flip_x: bool = False, flip_y: bool = False, alpha: float = 1
) -> Array:
    if not (x.ndim and y.ndim):
        raise InputError("matmul takes tensors of rank 1 or more. Multiply by a scalar with *.")
    dtype = dtype_of(x)
    if dtype is not DType.FP32:  # Paddle lets an fp32 x take a y of any dtype.
        dtype = common_dtype("matmul", x, y)
    dtype = DType.INT64 if dtype is DType.BOOL else dtype
    result = DType.INT32 if dtype is DType.INT8 else dtype
    a, b = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    flip_x, flip_y = flip_x and x.ndim > 1, flip_y and y.ndim > 1
    m, k = a.shape[:-3:-1] if flip_x else a.shape[-2:]
    other_k, n = b.shape[:-3:-1] if flip_y else b.shape[-2:]
    both = f"matmul of shapes {list(x.shape)} and {list(y.shape)}"
    if k != other_k:
        raise InputError(
            f"{both} pairs an axis of {k} with one of {other_k}. "
            "Check the shapes, transpose_x and transpose_y."
        )
    if (batch := broadcast([a.shape[:-2], b.shape[:-2]])) is None:
        raise InputError(f"{both} has batch axes that do not broadcast. Make them equal, or 1.")
    shape = (*batch, *(extent for extent, side in ((m, x), (n, y)) if side.ndim > 1))
    if not (x.size and y.size):
        return full(shape, 0, result)
    return launch(
        "matmul", shape, result, cast(a, dtype), cast(b, dtype), a_trans=flip_x, b_trans=flip_y,
        scale=None if alpha == 1 else alpha, out_dtype=result,
    )  # fmt: skip
