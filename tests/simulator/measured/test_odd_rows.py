"""A row that makes no sense is skipped with its reason, and never stops a replay."""

import random

import pytest
from library_rows import Example, write_profile
from odd_rows import odd_row

import ascendsim as sim
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.replay import replay


def replayed(rows, folder):
    measurements = read_measurements(write_profile(folder / "profile.csv", rows))
    return replay("", measurements, {}, sim.device("a2"), None, lambda *_: None)


def test_a_damaged_row_is_predicted_or_keeps_its_time(tmp_path):
    rng = random.Random(0)
    result = replayed([odd_row(rng) for _ in range(300)], tmp_path)
    skipped = [row for row in result.rows if row.predicted_us is None]
    assert len(result.rows) / 4 < len(skipped) < len(result.rows) * 7 / 8
    assert all(row.skipped for row in skipped)
    assert result.whole[0].kept_us == {"not modelled": 10 * len(skipped)}


@pytest.mark.parametrize(("kind", "inputs", "outputs", "said"), [
    ("Add", "-1x256 256", "-1x256", "not a list of sizes"),
    ("Add", "0x256 256", "0x256", "is empty"),
    ("Add", "64:COMPLEX64 64:COMPLEX64", "64:COMPLEX64", "dtype 'COMPLEX64'"),
    ("Relu", "1000000x1000000", "1000000x1000000", "larger than any chip's memory"),
    ("Conv2D", "2x1x8x8x4:fp16:NC1HWC0_C04 3x1x16x16:fp16:FRACTAL_Z_C04", "2x16x8x8", "the format"),
    ("Conv2D", "2x16x8x8 32x16x3x3", "2x64x8x8", "do not take"),
    ("BatchMatMulV2", "4x64x128 4x128x32", "8x64x32", "the batches"),
    ("GroupedMatmul", "64x256 32x256 256x512 256x512", "64x512 32x512", "a list of inputs"),
    ("GroupedMatmul", "64x256:int64 2x256x512:int64", "64x512:int64", "the cube has no int64"),
    ("InterleaveRope", "8x64:int8 8x64:int8 8x64:int8", "8x64:int8", "does not take int8"),
    ("ReduceSum", "64x256", "32x1", "no reduction"),
    ("SwiGlu", "64x512", "64x128", "not half"),
    ("IncreFlashAttention", "2x1x512 1x64x512 1x64x512 1x64x512 1x64x512", "2x1x512", "list of keys"),
    ("IncreFlashAttention", "2x6x1x128 2x4x64x128 2x4x64x128", "2x6x1x128", "fit no layout"),
    ("PagedAttention", "4x32x128 64x128x8x128 64x128x8x128", "4x32x128", "no table"),
    ("MemSet", "-", "-", "does not record"),
])  # fmt: skip
def test_a_row_that_could_be_misread_is_skipped(kind, inputs, outputs, said, tmp_path):
    (row,) = replayed([Example(kind, inputs, outputs)], tmp_path).rows
    assert said in row.skipped
