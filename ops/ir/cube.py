"""What the cube's buffers hold, for the rules and the lowering alike."""

from __future__ import annotations

import numpy as np

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device
from ascendsim.ops.ir.conversions import convert
from ascendsim.ops.ir.program import Array

ACCUMULATOR_BYTES = 4
MX_BLOCK = 32  # So many elements along K share a scale.
SCALE_BYTES = 8  # The fixpipe keeps each scale in a 64-bit word.


def fractal(dtype: DType, device: Device) -> int:
    """What every extent is rounded up to in L1 and L0."""
    return max(device.cube.fractal_rows, 8 * device.memory.block_bytes // dtype.bits)


def sums_dtype(factors: DType) -> DType:
    return DType.FP32 if factors.kind == "f" else DType.INT32


def capacities(device: Device) -> dict[str, int]:
    memory = device.memory
    return {
        "L1": memory.l1_bytes,
        "L0A": memory.l0a_bytes,
        "L0B": memory.l0b_bytes,
        "L0C": memory.l0c_bytes,
        "BT": memory.bias_table_bytes,
        "FB": memory.scale_table_bytes,
    }


def fixpipe(dtype: DType, relu: bool, sums: Array, scale: Array | None = None) -> Array:
    if scale is not None:
        sums = sums.astype(np.float32) * scale.astype(np.float32)
    if relu:
        sums = np.maximum(sums, 0)
    return sums if sums.dtype == dtype.numpy else convert(sums, dtype, "RINT", saturate=True)


def rounded(values: Array, mantissa_bits: int) -> Array:
    """As the cube takes fp32 in its hf32 mode."""
    fraction, exponent = np.frexp(values)
    whole = np.rint(fraction * 2 ** (mantissa_bits + 1))
    return np.asarray(np.ldexp(whole, exponent - mantissa_bits - 1))
