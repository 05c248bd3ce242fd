"""Grouped, weight-only and low-precision products against float64 NumPy."""

import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim
from ascendsim import pypto

RANDOM = np.random.default_rng
every_way = pytest.mark.parametrize(
    "how", [{"device": x, "exact": y} for x in ("a2", "950dt") for y in (False, True)], ids=str
)
SMALL = ((32, 32), (32, 64), (32, 32))
tiles = pytest.mark.parametrize("tile", [None, SMALL])


def normal(*shape, dtype=np.float16):
    return RANDOM(shape).standard_normal(shape).astype(dtype)


def whole(*shape, most=127, dtype=np.int8):
    return RANDOM(shape).integers(-most - 1, most + 1, shape).astype(dtype)


def wide(x):
    return x.astype(np.float64)


def assert_near(result, expected, rtol=2e-3):
    np.testing.assert_allclose(wide(result.output), expected, atol=rtol * np.abs(expected).max())


SIZES = [70, 0, 1, 33, 0, 16]
GROUP = np.repeat(range(len(SIZES)), SIZES)


@every_way
@tiles
@pytest.mark.parametrize("b_trans", [False, True])
def test_each_row_meets_its_own_groups_weights(b_trans, tile, how):
    x, w, bias = normal(120, 150), normal(6, 150, 50), normal(6, 50, dtype=np.float32)
    stored = w.transpose(0, 2, 1).copy() if b_trans else w
    result = sim.simulate(
        "grouped_matmul",
        x,
        stored,
        bias=bias,
        group_sizes=SIZES,
        b_trans=b_trans,
        relu=True,
        cube_tile=tile,
        **how,
    )
    assert_near(
        result, np.maximum(np.einsum("mk,mkn->mn", wide(x), wide(w)[GROUP]) + bias[GROUP], 0)
    )


@every_way
@tiles
@pytest.mark.parametrize("by_token", [False, True])
def test_grouped_int8_is_scaled_by_column_and_by_token(by_token, tile, how):
    x, w, scale = whole(120, 150), whole(6, 150, 50), normal(6, 50, dtype=np.float32) / 1000
    tokens = {"token_scale": normal(120, dtype=np.float32)} if by_token else {}
    result = sim.simulate(
        "grouped_matmul", x, w, scale=scale, group_sizes=SIZES, cube_tile=tile, **tokens, **how
    )
    expected = np.einsum("mk,mkn->mn", wide(x), wide(w)[GROUP]) * scale[GROUP]
    assert_near(result, expected * tokens.get("token_scale", np.ones(1))[:, None])


@every_way
@tiles
@pytest.mark.parametrize(("dtype", "most"), [(np.int8, 127), (ml_dtypes.int4, 7)])
@pytest.mark.parametrize("scale_shape", [(), (50,), (5, 50)])
def test_narrow_weights_under_16_bit_activations(scale_shape, dtype, most, tile, how):
    x, w = normal(2, 21, 160), whole(160, 50, most=most, dtype=dtype)
    scale = normal(*scale_shape) / 8 if scale_shape else 0.125
    steps = np.atleast_2d(scale)
    result = sim.simulate("matmul", x, w, scale=scale, cube_tile=tile, **how)
    assert_near(result, wide(x) @ (wide(w) * steps.repeat(160 // len(steps), 0)))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("tile", [None, ((16, 16), (64, 192), (64, 64))])
@pytest.mark.parametrize(
    ("dtype", "most", "rows", "group", "step"),
    [(np.int8, 127, 1, 4480, 127 * 254), (np.int8, 127, 37, 4480, 127 * 254),
     (ml_dtypes.int4, 7, 1, 128, 7 * 14 * 14), (ml_dtypes.int4, 7, 7, 64, 7 * 14 * 14)],
)  # fmt: skip
def test_a_few_rows_are_narrowed_to_the_weights_type(dtype, most, rows, group, step, tile, exact):
    """Each element of a row is rounded to a `step`-th of the row's peak."""
    x, w = normal(rows, 4480), whole(4480, 192, most=most, dtype=dtype)
    x[-1] *= rows == 1  # A row of zeros has no peak.
    scale, bias = normal(4480 // group, 192) / 64, normal(192)
    result = sim.simulate("matmul", x, w, bias, scale, cube_tile=tile, exact=exact)
    weights = wide(w) * wide(scale).repeat(group, 0)
    wanted = wide(x) @ weights + wide(bias)
    # Roundings of up to half a step add up as a random walk, here within five deviations.
    walk = np.abs(wide(x)).max(1, keepdims=True) / step * np.linalg.norm(weights, axis=0) / 12**0.5
    assert (np.abs(wide(result.output) - wanted) <= 5 * walk + 2**-10 * np.abs(wanted)).all()


@pytest.mark.parametrize(
    ("m", "k", "n", "measured_us"),
    [(1, 8192, 8192, 73.0), (2, 4096, 12288, 56.4), (32, 28672, 8192, 281.6)],
)
def test_int8_weights_under_a_few_rows_take_what_cann_bench_measured(m, k, n, measured_us):
    operands = sim.spec((m, k), "bf16"), sim.spec((k, n), "int8"), None, sim.spec(n, "bf16")
    result = sim.simulate("matmul", *operands, device="910B2", force=True)
    assert result.time_us == pytest.approx(measured_us, rel=0.3)


@every_way
@pytest.mark.parametrize("split_k", [False, 3])
def test_int8_takes_a_float_bias_after_its_scale(split_k, how):
    x, w = whole(20, 700), whole(700, 50)
    scale, bias = normal(50, dtype=np.float32) / 1e4, normal(1, 50, dtype=np.float32) * 20
    result = sim.simulate("matmul", x, w, bias=bias, scale=scale, split_k=split_k, **how)
    assert_near(result, wide(x) @ wide(w) * scale + bias)


LOW = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", LOW)
def test_low_precision_products_are_summed_in_fp32(dtype, exact):
    x, w = normal(40, 320, dtype=dtype), normal(320, 70, dtype=dtype)
    result = sim.simulate("matmul", x, w, out_dtype="fp32", device="950pr", exact=exact)
    assert_near(result, wide(x) @ wide(w), 1e-6)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("tile", [None, ((32, 32), (64, 128), (64, 64))])
@pytest.mark.parametrize("dtype", LOW)
def test_a_block_of_32_along_k_shares_its_scale(dtype, tile, exact):
    x, w = normal(40, 320, dtype=dtype), normal(320, 70, dtype=dtype)
    left, right = 2.0 ** whole(40, 5, 2, most=2), 2.0 ** whole(5, 70, 2, most=2)
    scales = (y.astype(ml_dtypes.float8_e8m0fnu) for y in (left, right))
    result = sim.simulate(
        "scaled_mm", x, w, "fp32", *scales, device="950pr", cube_tile=tile, exact=exact
    )
    a = wide(x) * left.reshape(40, 10).repeat(32, 1)
    assert_near(
        result, a @ (wide(w) * right.transpose(0, 2, 1).reshape(10, 70).repeat(32, 0)), 1e-6
    )


def test_int4_on_the_cube_of_a2_is_exact():
    x, w = (whole(*shape, most=7, dtype=ml_dtypes.int4) for shape in ((40, 320), (320, 70)))
    np.testing.assert_array_equal(
        sim.simulate("matmul", x, w, exact=True).output, wide(x) @ wide(w)
    )


@pytest.mark.parametrize("sizes", [[60, 61], [121, -1], [120]])
def test_group_sizes_must_add_up(sizes):
    with pytest.raises(sim.RuleError, match="group_sizes must be 2 numbers"):
        sim.simulate("grouped_matmul", normal(120, 8), normal(2, 8, 8), group_sizes=sizes)


def test_the_weights_of_an_empty_group_are_not_read():
    x, w = sim.spec((8, 2048), "bf16"), sim.spec((64, 2048, 1024), "bf16")
    traffic = sim.simulate("grouped_matmul", x, w, group_sizes=[2] * 4 + [0] * 60).traffic
    assert traffic.hbm_bytes == pytest.approx(4 * 2048 * 1024 * 2, rel=0.02)


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("int4", 4)])
def test_narrow_weights_cross_hbm_at_their_own_size(dtype, bits):
    result = sim.simulate(
        "matmul", sim.spec((1, 4096), "bf16"), sim.spec((4096, 8192), dtype), scale=0.1
    )
    assert result.traffic.hbm_bytes == pytest.approx(4096 * 8192 * bits / 8, rel=0.02)


def test_the_librarys_large_fp4_product_comes_near_the_950prs_peak():
    x = sim.spec((8192, 8192), "fp4_e2m1")
    scales = (sim.spec(shape, "fp8e8m0") for shape in ((8192, 128, 2), (128, 8192, 2)))
    for result in (
        sim.simulate("matmul", x, x, device="950pr", force=True),
        sim.simulate("scaled_mm", x, x, *scales, device="950pr", force=True),
    ):
        peak_us = 8192**3 / (32 * 16384 * 1650)  # Cores, MACs a cycle, and MHz.
        assert 0.92 < peak_us / result.time_us < 1


@pytest.mark.parametrize(("dtype", "bias", "split", "words"), [
    ("fp16", None, False, "share a dtype"), ("int8", None, True, "takes no scale"), ("int8", "fp32", False, "as int32"),
])  # fmt: skip
def test_a_kernel_cannot_use_what_only_the_library_has(dtype, bias, split, words):
    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), w: pypto.Tensor(), row: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_cube_tile_shapes([64, 64], [64, 64], [64, 64], split)
        extras = {"scale": 0.5} | ({"bias_tensor": row} if bias else {})
        out.move(pypto.matmul(x, w, pypto.DT_FP16, extend_params=extras))

    operands = ((64, 64), dtype), ((64, 64), "int8"), ((1, 64), "fp32"), ((64, 64), "fp16")
    verdict = sim.check(kernel, *(sim.spec(*x) for x in operands))
    assert not verdict.compiles
    assert words in verdict.findings[0].message


def test_scaled_mm_in_a_kernel_on_a_ragged_edge():
    @pypto.frontend.jit
    def kernel(
        x: pypto.Tensor(),
        w: pypto.Tensor(),
        left: pypto.Tensor(),
        right: pypto.Tensor(),
        out: pypto.Tensor(),
    ):
        pypto.set_vec_tile_shapes(32, 32, 32)
        pypto.set_cube_tile_shapes([32, 32], [64, 64], [64, 64])
        for at in pypto.loop(0, 40, 32):
            rows = pypto.view(x, [32, 128], [at, 0]), pypto.view(left, [32, 2, 2], [at, 0, 0])
            pypto.assemble(pypto.scaled_mm(rows[0], w, pypto.DT_FP32, rows[1], right), [at, 0], out)

    x, w, out = (
        normal(40, 128, dtype=LOW[0]),
        normal(128, 64, dtype=LOW[0]),
        np.zeros((40, 64), np.float32),
    )
    left, right = (
        np.full(shape, 2.0).astype(ml_dtypes.float8_e8m0fnu) for shape in ((40, 2, 2), (2, 64, 2))
    )
    sim.simulate(kernel, x, w, left, right, out, device="950pr")
    np.testing.assert_allclose(out, 4 * wide(x) @ wide(w), atol=1e-3)
