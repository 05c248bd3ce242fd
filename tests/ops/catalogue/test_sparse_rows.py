"""Profile rows of DeepSeek's attention kernels, as replay reads them."""

import pytest

import ascendsim as sim
from ascendsim.configs.loader import load_device
from ascendsim.simulator.measured.library.table import workload_of

WEIGHTS = "256x64:int8 64x384:int8 2x128x512 256x576:int8"
ROWS = {
    "SparseFlashAttention": (
        "8x16x512 90x128x1x512 90x128x1x512 8x1x256:int32 4x8:int32 4:int32 8x16x64 90x128x1x64",
        "4x2x16x576:bf16, k=4x1024x1x576:bf16, indices=4x2x256:int32, value_size=512, causal=True",
    ),
    "SparseAttnSharedkv": (
        "1x64x512 90x128x1x512 20x128x1x512 1x1x512:int32 1x64:int32 1x64:int32 64:fp32",
        "1x1x64x512:bf16, k=1x2048x1x512:bf16, indices=1x1x512:int32, recent=1x128x1x512:bf16, "
        "sinks=64:fp32, window=128, ratio=4",
    ),
    "SparseAttnSharedkvV2": (
        "2x64x512 90x128x1x512 2x64:int32",
        "2x1x64x512:bf16, recent=2x128x1x512:bf16, window=128",
    ),
    "LightningIndexer": (
        "6x64x128 90x128x1x128 6x64 2:int32 2:int32 2x16:int32",
        "2x3x64x128:bf16, 2x2048x128:bf16, 2x3x64:bf16, top=512",
    ),
    "MlaPrologV3": (
        f"2x3x256:int8 {WEIGHTS} 64 512 2x3x64 2x3x64 9x128x1x512 9x128x1x64",
        "6x256:int8, 256x64:int8, 64x384:int8, 2x128x512:bf16, 256x576:int8, 64:bf16, 512:bf16, "
        "6x64:bf16, 6x64:bf16, x_scale=6:fp32, dq_scale=64:fp32, uq_qr_scale=384:fp32, "
        "dkv_kr_scale=576:fp32",
    ),
}


def spec(text):
    shape, _, dtype = text.partition(":")
    return sim.spec([int(n) for n in shape.split("x")], dtype or "bf16")


@pytest.mark.parametrize("kernel_type", ROWS)
def test_a_row_becomes_its_call(kernel_type):
    inputs, call = ROWS[kernel_type]
    workload = workload_of(kernel_type, list(map(spec, inputs.split())), [spec("6x1x512:int32")])
    assert str(workload.kernel(load_device("a2")).problem.call) == f"{workload.op}({call})"
