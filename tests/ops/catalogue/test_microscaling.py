"""quant_mx, against the MX formats' definition worked out group by group."""

from math import ceil, floor, log2

import ml_dtypes
import numpy as np
import pytest
from support import annotated

import ascendsim as sim
from ascendsim import pypto as p

TYPES = {"fp8e4m3": (ml_dtypes.float8_e4m3fn, 448), "fp4_e2m1": (ml_dtypes.float4_e2m1fn, 6)}


def reference(x, name="fp8e4m3", mode="ROUND_DOWN", axis=-1):
    dtype, highest = TYPES[name]
    rows = np.moveaxis(x, axis, -1).astype(np.float64)
    y, scales = (
        np.zeros(rows.shape, dtype),
        np.zeros((*rows.shape[:-1], ceil(rows.shape[-1] / 64), 2), "u1"),
    )
    for row in np.ndindex(rows.shape[:-1]):
        for number, start in enumerate(range(0, rows.shape[-1], 32)):
            group = rows[row][start : start + 32]
            power = floor(log2(abs(group).max())) - floor(log2(highest))
            power = ceil(log2(abs(group).max() / highest)) if mode == "ROUND_UP" else power
            y[row][start : start + 32] = (group / 2.0**power).clip(-highest, highest).astype(dtype)
            scales[row][divmod(number, 2)] = power + 127
    return np.moveaxis(y, -1, axis).view("u1"), np.moveaxis(scales, -2, axis - 1)


def sample(shape, dtype):
    rng = np.random.default_rng(1)
    return (rng.normal(size=shape) * 2.0 ** rng.integers(-6, 7, shape)).astype(dtype)


def assert_same(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got.view("u1"), wanted, strict=True)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("mode", ["ROUND_DOWN", "ROUND_UP"])
@pytest.mark.parametrize(
    ("shape", "dtype", "name", "axis", "more"),
    [
        ((7, 256), "f4", "fp8e4m3", -1, {"tile": (2, 256)}),
        ((128,), "f2", "fp4_e2m1", -1, {}),
        ((2, 3, 192), ml_dtypes.bfloat16, "fp4_e2m1", -1, {"performance_mode": False}),
        ((5, 512), "f2", "fp8e4m3", -1, {"performance_mode": False, "tile": (2, 128)}),
        ((2, 2 * 8192 + 128), "f2", "fp4_e2m1", -1, {}),
        ((3, 70), "f4", "fp8e4m3", -1, {"force": True}),
        ((2, 128, 37), "f2", "fp8e4m3", -2, {"tile": (1, 64, 16)}),
        ((64, 64), "f2", "fp4_e2m1", -2, {}),
        ((100, 1), "f4", "fp8e4m3", -2, {"force": True}),
        ((192, 40), "f4", "fp8e4m3", -2, {"runtime": "pypto"}),
    ],
)
def test_values(shape, dtype, name, axis, more, mode, exact):
    x = sample(shape, dtype)
    result = sim.simulate("quant_mx", x, name, mode, axis, device="950pr", exact=exact, **more)
    assert [y.dtype for y in result.outputs] == [TYPES[name][0], ml_dtypes.float8_e8m0fnu]
    assert_same(result.outputs, reference(x, name, mode, axis))


def test_groups_of_zero_nan_and_infinity():
    x = np.repeat(np.float32([0, np.nan, np.inf, 448]), 32)
    y, scales = sim.simulate("quant_mx", x, device="950pr").outputs
    assert scales.view("u1").tolist() == [[0, 255], [255 - 8, 127]]
    np.testing.assert_array_equal(y.astype("f4")[::32], [0, np.nan, 448, 448])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("tile", [(2, 256), (4, 64)])
def test_in_a_kernel_after_a_reduction_on_a_partly_valid_view(tile, exact):
    def kernel(x, y, scales):
        p.set_vec_tile_shapes(*tile)
        part = p.view(x, [8, 256], [0, 0])
        made = p.quant_mx(part * p.amax(part, -1, True), performance_mode=tile[1] == 256)
        p.assemble(made[0], [0, 0], y)
        p.assemble(made[1], [0, 0, 0], scales)

    x = sample((5, 150), "f4")
    y, scales = (
        np.zeros(x.shape, TYPES["fp8e4m3"][0]),
        np.zeros((5, 3, 2), ml_dtypes.float8_e8m0fnu),
    )
    sim.simulate(p.frontend.jit(annotated(kernel)), x, y, scales, device="950pr", exact=exact)
    assert_same((y, scales), reference(x * x.max(-1, keepdims=True)))


@pytest.mark.parametrize(
    ("shape", "dtype", "keywords", "said"),
    [
        ((8, 128), "fp16", {"device": "a2"}, "has no quant_mx"),
        ((8, 128), "fp32", {"quant_dtype": "fp4_e2m1"}, "from fp16 or bf16"),
        ((8, 128), "fp16", {"quant_dtype": "int8"}, "Change quant_dtype"),
        ((8, 100), "fp16", {"performance_mode": False}, "Pad it to 128"),
        ((8, 64), "fp16", {}, "performance_mode=False"),
        ((64, 8, 128), "fp16", {"axis": 0}, "-1 or -2"),
        ((8, 256), "fp16", {"tile": (8, 128)}, "the whole axis"),
        ((128, 64), "fp16", {"tile": (32, 64), "axis": -2}, "Use 64, not 32"),
    ],
)
def test_one_message(shape, dtype, keywords, said):
    how = {"device": "950pr", "tile": (*shape[:-1], 128)} | keywords
    findings = sim.check("quant_mx", sim.spec(shape, dtype), **how).findings
    (finding,) = (x for x in findings if x.basis != "advice")
    assert said in finding.message


@pytest.mark.parametrize(("columns", "axis"), [(4096, -1), (4096, -2), (28672, -1)])
def test_a_tuned_call_passes_and_takes_about_the_time_of_its_bytes(columns, axis):
    x, how = sim.spec((8192, columns), "bf16"), {"device": "950pr", "axis": axis}
    best = sim.tune("quant_mx", x, top=1, **how).best
    assert sim.check("quant_mx", x, tile=best.tile, **how).ok
    at_1600_gb_s_us = 8192 * columns * (2 + 1 + 1 / 32) / 1600e3
    assert 0.6 < best.time_us / at_1600_gb_s_us < 1.5  # L2 keeps some of what is written.
