"""Every op type of the table, on rows as a profile records them."""

import re
from functools import cache

import pytest
from library_rows import EXAMPLES, Example, written

import ascendsim as sim
from ascendsim.simulator.measured.library.table import rules, type_key
from ascendsim.simulator.measured.profiler import profiled_workload
from ascendsim.simulator.measured.replay import predict


@cache
def predicted(workload, device):
    return predict(workload, sim.device(device), True)


def test_every_type_has_an_example():
    assert {type_key(example.type) for example in EXAMPLES} == rules().keys()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.type)
def test_a_row_becomes_its_call_and_is_timed(example):
    workload = profiled_workload(example.cells)
    assert written(workload, re.findall(r"(\w+)=", example.call)) == example.call
    for device in ("a2", "950pr"):
        prediction = predicted(workload, device)
        assert prediction.time_us, prediction.skipped


@pytest.mark.parametrize(("example", "device"), [
    (Example("GroupedMatmul", "64x256:int8 4x256x64:int32 4x512:uint64 4:int64 64:fp32", "64x512", "grouped_matmul 128x256 4x256x512 token_scale=128:fp32"), "a2"),
    (Example("QuantBatchMatmulV3", "8x32:int32 256x64:int32 512:fp32", "8x512", "matmul 8x256 256x512"), "a2"),
    (Example("QuantBatchMatmulV3", "8x256:fp8e4m3 256x512:fp8e4m3 512:fp32", "8x512", "matmul 8x256 256x512"), "950pr"),
])  # fmt: skip
def test_a_dtype_that_only_one_product_has(example, device):
    workload = profiled_workload(example.cells)
    assert written(workload, re.findall(r"(\w+)=", example.call)) == example.call
    assert [x for x in ("a2", "950pr") if predicted(workload, x).time_us] == [device]


ELEMENTS, SCALES = 64 * 256, 64 * 4


@pytest.mark.parametrize(("example", "written_bytes"), [
    (Example("AddRmsNormDynamicQuant", "64x256 64x256 256 - -", "64x256:int8 1:int8 64x256 64:fp32 1:fp32"), ELEMENTS * (1 + 2) + SCALES),
    (Example("AddRmsNormDynamicQuant", "64x256 64x256 256 256 256 256", "64x256:int8 64x256:int8 64x256 64:fp32 64:fp32"), ELEMENTS * (1 + 1 + 2) + 2 * SCALES),
    (Example("AddRmsNormDynamicQuantV2", "64x256 64x256 256 - -", "64x256:int8 1:int8 64x256:fp32 64x256 64x256 64:fp32 1:fp32"), ELEMENTS * (1 + 4 + 2 + 2) + SCALES),
    (Example("AddRmsNormDynamicQuantV2", "64x256 64x256 256 256 256", "64x256:int8 64x256:int8 64x256:fp32 64x256 64x256 64:fp32 64:fp32"), ELEMENTS * (1 + 1 + 4 + 2 + 2) + 2 * SCALES),
    (Example("AddRmsNormQuant", "64x256 64x256 256 256 - 256 -", "64x256:int8 64x256:int8 64x256"), ELEMENTS * (1 + 2)),
    (Example("AddRmsNormQuant", "64x256 64x256 256 256 256 256 256", "64x256:int8 64x256:int8 64x256"), ELEMENTS * (1 + 1 + 2)),
    (Example("AddRmsNormQuantV2", "64x256 64x256 256 256 - 256 - 256", "64x256:int8 1:int8 64x256 64x256"), ELEMENTS * (1 + 2 + 2)),
    (Example("GeGluV2", "64x512", "64x256 64x256"), ELEMENTS * (2 + 2)),
    (Example("GeluMul", "64x512", "64x256"), ELEMENTS * 2),
])  # fmt: skip
def test_a_fused_kernel_writes_each_of_its_results(example, written_bytes):
    workload = profiled_workload(example.cells)
    result = sim.simulate(workload.op, *workload.operands, **dict(workload.keywords), force=True)
    assert result.traffic.gm_write_bytes == written_bytes


@pytest.mark.parametrize("example", [
    Example("Select", "64x256:uint8 64x256 64x256", "64x256"),
    Example("MaskedFill", "64x256 64x256:uint8 ()", "64x256"),
    Example("ScaledMaskedSoftmax", "2x4x64x64 2x1x64x64:uint8", "2x4x64x64"),
])  # fmt: skip
def test_the_librarys_uint8_masks_are_bytes_and_not_bits(example):
    times = [
        predicted(profiled_workload(example._replace(inputs=inputs).cells), "a2").time_us
        for inputs in (example.inputs, example.inputs.replace("uint8", "bool"))
    ]
    assert times[0] == times[1] > 0
