"""Floats of 8 and 4 bits: what their codes mean, and how a cast rounds to them.

The rules for overflow and NaN are the 950's, from PyPTO's page for the vector unit's astype.
"""

from __future__ import annotations

from functools import cache
from math import inf, nan

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.program import Array

_HF8_NAN, _HF8_INFINITY = 0x80, 0x6F
# After the sign, a prefix says how many bits the exponent has. The mantissa gets the rest.
_HF8_EXPONENT_BITS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_DIRECTED = ("ROUND", "FLOOR", "CEIL", "TRUNC")


def _hf8_magnitude(code: int) -> float:
    """From "Ascend HiFloat8 Format for Deep Learning" (Luo et al., 2024)."""
    bits = f"{code:07b}"
    prefix = next((x for x in _HF8_EXPONENT_BITS if bits.startswith(x)), None)
    if prefix is None:  # Subnormals are bare powers of two.
        return 2.0 ** (code - 23) if code else 0.0
    end = len(prefix) + _HF8_EXPONENT_BITS[prefix]
    field, mantissa = bits[len(prefix) : end], bits[end:]
    # The exponent is a sign and a magnitude, whose leading 1 is not stored.
    exponent = (-1) ** int(field[0]) * int(f"1{field[1:]}", 2) if field else 0
    return float(int(f"1{mantissa}", 2) * 2.0 ** (exponent - len(mantissa)))


@cache
def _hf8_values() -> Array:
    magnitudes = [inf if code == _HF8_INFINITY else _hf8_magnitude(code) for code in range(128)]
    return np.array([*magnitudes, nan, *(-x for x in magnitudes[1:])], np.float32)


@cache
def _hf8_steps() -> tuple[Array, Array]:
    """Codes by rising magnitude, and the points halfway between. Infinity is the last step."""
    magnitudes = np.array([_hf8_magnitude(code) for code in range(128)], np.float32)
    codes = np.argsort(magnitudes).astype(np.uint8)
    return codes, (magnitudes[codes[:-1]] + magnitudes[codes[1:]]) / 2


def from_hf8(values: Array) -> Array:
    return np.asarray(_hf8_values()[values.view(np.uint8)])


def _to_hf8(values: Array) -> Array:
    """Ties go away from zero. There is one zero, and NaN has the other's code."""
    by_size, halfway = _hf8_steps()
    codes = by_size[np.searchsorted(halfway, np.abs(values), side="right")]
    codes = np.where((values < 0) & (codes != 0), codes | 0x80, codes)
    return np.where(np.isnan(values), _HF8_NAN, codes).astype(np.uint8).view(DType.HF8.numpy)


def _directed(values: Array, target: DType, mode: str) -> Array:
    """Rounds to one of the two neighbours in `target`, given as fp32."""
    size, highest = np.abs(values), target.limits[1]
    every = np.arange(128, dtype=np.uint8).view(target.numpy).astype(np.float32)
    finite = every[np.isfinite(every)]
    # One step more stands for overflow.
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    place = np.searchsorted(steps, size, side="right").clip(1, len(finite))
    below, above = steps[place - 1], steps[place]
    away = {
        "ROUND": size - below >= above - size,
        "FLOOR": values < 0,
        "CEIL": values > 0,
        "TRUNC": False,
    }[mode]
    rounded = np.where(away & (size > below), above, below)
    rounded = np.where(rounded > highest, inf, rounded)
    return np.where(np.isfinite(values), np.copysign(rounded, values), values)


def to_small_float(values: Array, target: DType, mode: str, saturate: bool) -> Array:
    """`values` are fp32. fp4 has neither infinity nor NaN, so it always saturates."""
    if mode in _DIRECTED and target in (DType.FP8E4M3, DType.FP8E5M2):
        values = _directed(values, target, mode)
    if saturate or target is DType.FP4_E2M1:
        values = np.where(np.isnan(values), np.float32(0), values).clip(*target.limits)
    return _to_hf8(values) if target is DType.HF8 else values.astype(target.numpy)
