"""What the cube's buffers hold, for the rules and the lowering alike."""

from __future__ import annotations

from ascendsim.configs.dtypes import DType
from ascendsim.configs.model import Device

ACCUMULATOR_BYTES = 4
MX_BLOCK = 32  # So many elements along K share a scale.
SCALE_BYTES = 8  # The fixpipe keeps each scale in a 64-bit word.


def fractal(dtype: DType, device: Device) -> int:
    """What every extent is rounded up to in L1 and L0."""
    return max(device.cube.fractal_rows, 8 * device.memory.block_bytes // dtype.bits)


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
