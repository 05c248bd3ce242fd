"""Paddle's dtypes: of new tensors, of mixed operands, and of scalars."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from ascendsim.api.arrays import without_values
from ascendsim.configs.dtypes import DType, parse_dtype
from ascendsim.configs.errors import InputError, excerpt
from ascendsim.ops.ir.program import Array
from ascendsim.ops.ir.tensors import Scalar, Spec

MAX_RANK = 9  # Paddle's own limit.
_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2}


def dtype_of(x: Array) -> DType:
    return parse_dtype(x.dtype)


def new_array(data: Any, dtype: object = None, copy: bool | None = True) -> Array:
    """Python floats become fp32 and Python ints int64. A given dtype wraps or overflows."""
    wanted = None if dtype is None else parse_dtype(dtype)
    if isinstance(data, Spec):
        return without_values(Spec(data.shape, wanted or data.dtype))
    try:
        values = np.array(data, copy=copy)
        if values.dtype.kind in "OSUMm" and wanted is None:
            raise TypeError("it takes bools, floats and integers of up to 64 bits.")
        if values.dtype.kind == "c":
            raise TypeError("Ascend cores have no complex numbers.")
        if wanted is None and values.dtype == np.float64 and not isinstance(data, np.ndarray):
            wanted = DType.FP32
        with np.errstate(all="ignore"):
            values = values if wanted is None else values.astype(wanted.numpy)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"cannot make a tensor of {excerpt(data)}: {error}") from error
    if values.ndim > MAX_RANK:
        raise InputError(f"a tensor has at most {MAX_RANK} axes, not {values.ndim}. Merge some.")
    return values.astype(dtype_of(values).numpy, copy=False)


def common_dtype(op: str, x: Array | Scalar, y: Array | Scalar) -> DType:
    tensors = [side for side in (x, y) if isinstance(side, np.ndarray)]
    if len(tensors) == 2:
        return _promoted(op, *tensors)
    dtype, scalar = dtype_of(tensors[0]), y if tensors[0] is x else x
    if dtype.kind != "f" and isinstance(scalar, float):
        return DType.FP32
    return DType.INT64 if dtype is DType.BOOL and not isinstance(scalar, bool) else dtype


def _promoted(op: str, x: Array, y: Array) -> DType:
    a, b = dtype_of(x), dtype_of(y)
    if a is b:
        return a
    if x.ndim and y.ndim and not a.kind == b.kind == "f":
        raise InputError(
            f"cannot mix tensors of {a.numpy_name} and {b.numpy_name}. Cast one with astype."
        )
    if _CATEGORY[a.kind] != _CATEGORY[b.kind]:
        return max(a, b, key=lambda dtype: _CATEGORY[dtype.kind])
    # Within a category rank 0 gives way, as a scalar does, in all but three of Paddle's ops.
    if bool(x.ndim) != bool(y.ndim) and op not in ("python_floor_div", "minimum", "maximum"):
        return a if x.ndim else b
    if a.kind == "f":
        return DType.FP32
    wider = np.promote_types(a.numpy, b.numpy)
    return DType.INT64 if wider.kind == "f" else parse_dtype(wider)


def held(scalar: Scalar, dtype: DType) -> Scalar:
    """What `scalar` becomes in `dtype`: integers wrap round, and floats overflow to infinity."""
    lowest, highest = dtype.limits
    if dtype.kind != "f":
        return int((int(scalar) - lowest) % (highest - lowest + 1) + lowest)
    if not abs(scalar) > highest:
        return float(scalar)
    if abs(scalar) > 2 * highest:
        return inf if scalar > 0 else -inf
    with np.errstate(over="ignore"):  # Just past the highest value, it still rounds down.
        return float(dtype.numpy.type(float(scalar)))
