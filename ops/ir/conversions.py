"""Casts: which ones the vector unit has, routes between the others, and their values."""

from __future__ import annotations

from typing import Any

import numpy as np

from ascendsim.configs.dtypes import DType, dtypes
from ascendsim.configs.model import Device
from ascendsim.ops.ir.program import Array, Compute
from ascendsim.ops.ir.small_floats import from_hf8, to_small_float

CAST_MODES = ("NONE", "RINT", "ROUND", "FLOOR", "CEIL", "TRUNC", "ODD")


def cast_route(device: Device, source: DType, target: DType) -> tuple[DType, ...]:
    """The fewest casts from `source` to `target`, both included; empty if there is no way."""
    routes = [(source,)] if source is not target else []
    for route in routes:
        for step in dtypes(device.vector.casts.get(route[-1], "")):
            if step is target:
                return (*route, step)
            # A float must not pass through an integer on its way to another float.
            lossy = step.kind != "f" and source.kind == target.kind == "f"
            if step not in route and not lossy and step.size_bytes > 1:
                routes.append((*route, step))  # type: ignore[arg-type]
    return (source,) if source is target else ()


def convert(values: Array, target: DType, mode: str = "NONE", saturate: bool = False) -> Array:
    """`values` as the hardware casts them."""
    if values.dtype.itemsize == 1 and values.dtype.kind not in "iub":  # Of low precision.
        if values.dtype == target.numpy:
            return values
        values = values.astype(np.int8) if values.dtype == DType.INT4.numpy else widened(values)
    if target.is_low_precision and target.kind == "f":
        return to_small_float(widened(values), target, mode, saturate)
    from_float = values.dtype.kind not in "iub"
    if target is DType.BOOL:
        return np.not_equal(values, 0)
    if target.kind != "f":
        if from_float:
            return _to_integer(_whole(values.astype(np.float64), mode), target, saturate)
        if saturate and values.dtype.kind != "b":
            own = np.iinfo(values.dtype)
            values = values.clip(max(target.limits[0], own.min), min(target.limits[1], own.max))
        return values.astype(target.numpy)
    if values.dtype == target.numpy:
        # PyPTO drops such a cast if it asks for RINT, but not if ODD falls back to RINT.
        if mode in ("NONE", "RINT"):
            return values
        return _whole(values, "RINT" if mode == "ODD" else mode)
    nearest = values.astype(target.numpy)
    return _directed(values, nearest, mode) if _directs(values, target, mode) else nearest


def _directs(values: Array, target: DType, mode: str) -> bool:
    """Whether a cast to a float has `mode`. One that has not rounds to the nearest, in silence."""
    if mode == "ODD":
        return values.dtype == np.float32 and target is DType.FP16
    has_no_modes = values.dtype == np.int32 and target is DType.FP16
    return mode not in ("NONE", "RINT") and not has_no_modes


def without_subnormals(compute: Compute, *operands: Array) -> Array:
    """`compute`, with subnormal operands and results taken as zeros of their sign."""

    def flushed(values: Array) -> Array:
        subnormal = np.abs(values) < 2.0 ** (-14 if values.dtype == np.float16 else -126)
        return np.where(subnormal, np.copysign(np.zeros_like(values), values), values)

    return flushed(compute(*map(flushed, operands)))


def _whole(values: Array, mode: str) -> Array:
    if mode == "ROUND":
        whole = np.trunc(values)
        return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)
    rounding: Any = {"RINT": np.rint, "FLOOR": np.floor, "CEIL": np.ceil}.get(mode, np.trunc)
    return np.asarray(rounding(values))


def _to_integer(whole: Array, target: DType, saturate: bool) -> Array:
    """NaN gives 0. Only targets under 32 bits can wrap: the hardware goes through int32."""
    wraps = not saturate and target.size_bytes < 4
    holder = DType.INT32 if wraps else target
    lowest, highest = holder.limits
    held_as = DType.INT8 if holder is DType.INT4 else holder
    clamped = np.where(np.isnan(whole), 0, whole).clip(lowest, highest).astype(held_as.numpy)
    if holder.size_bytes == 8:  # float64 rounds the highest 64-bit integer up, out of range.
        clamped[whole >= float(highest)] = highest
    return clamped.astype(target.numpy, copy=False)


def _directed(values: Array, nearest: Array, mode: str) -> Array:
    """Rounds to one of the two floats around each value, given the nearer of them."""
    if values.dtype.itemsize == 8:  # float64 drops 11 bits: keep one that says if any was set.
        marked = (values | (values & 0x7FF) + 0x7FF) >> 11 << 11
        values = np.where(np.abs(values.astype(np.float64)) < 2**53, values, marked)
    exact, near = values.astype(np.float64), nearest.astype(np.float64)
    infinity = np.array(np.inf, nearest.dtype)
    below = np.where(near > exact, np.nextafter(nearest, -infinity), nearest)
    above = np.where(near < exact, np.nextafter(nearest, infinity), nearest)
    if mode == "ROUND":
        tie = exact - below.astype(np.float64) == above.astype(np.float64) - exact
        return np.where(tie, np.where(exact > 0, above, below), nearest)
    upward = {
        "FLOOR": False,
        "CEIL": True,
        "TRUNC": exact < 0,
        "ODD": above.view(f"u{above.itemsize}") & 1 == 1,
    }[mode]
    return np.where(upward, above, below)


def widened(values: Array) -> Array:
    """Floats of any kind as fp32, which holds each exactly."""
    if values.dtype.names:
        return from_hf8(values)
    return values.astype(np.float32, copy=False)
