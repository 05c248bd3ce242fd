"""dynamic_quant, its fused form, group_norm and rope, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim

pytestmark = pytest.mark.parametrize("device", ["a2", "950pr"])
TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_rounded(found, wanted, dtype):
    """Within one rounding to `dtype`, and a few of fp32 on the way."""
    assert (found.dtype, found.shape) == (dtype, wanted.shape)
    half_step = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(found.astype(float), wanted, rtol=half_step, atol=4e-6)


def assert_quantised(outputs, rows):
    codes, scales = outputs
    peaks = np.abs(rows).max(-1)
    assert (codes.dtype, scales.dtype, scales.shape) == (np.int8, np.float32, peaks.shape)
    np.testing.assert_allclose(scales, peaks / 127, rtol=1e-6)
    unrounded = 127 * rows / np.where(peaks, peaks, 1)[..., None]
    assert np.abs(codes - unrounded).max() <= 0.5 + 1e-4  # fp32 may break a tie either way.


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("shape", "tile"), [((2, 5, 77), None), ((7, 300), (2, 64))])
def test_dynamic_quant(device, dtype, shape, tile):
    x = normal(shape, dtype)
    x[1] = 0
    result = sim.simulate("dynamic_quant", x, device=device, tile=tile, exact=True)
    assert_quantised(result.outputs, x.astype(float))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("shape", "tile"), [((2, 5, 77), None), ((7, 300), (2, 64)), ((9,), None)])
def test_add_rms_norm_dynamic_quant(device, dtype, shape, tile):
    x1, x2, gamma = normal(shape, dtype), normal(shape, dtype, 1), normal(shape[-1], dtype, 2)
    x2[1] = -x1[1]
    total = x1.astype(float) + x2.astype(float)
    rows = total / np.sqrt((total**2).mean(-1, keepdims=True) + 1e-6) * gamma.astype(float)
    op = "add_rms_norm_dynamic_quant"
    *quantised, residual = sim.simulate(
        op, x1, x2, gamma, device=device, tile=tile, exact=True
    ).outputs
    assert_quantised(quantised, rows)
    assert residual.dtype == dtype
    assert (residual == np.float32(total).astype(dtype)).all()


def test_each_smoothing_scale_gives_its_own_codes(device):
    x1, x2 = (normal((7, 300), np.float16, seed) for seed in range(2))
    gamma, beta, first, second = (normal(300, np.float16, seed) for seed in range(2, 6))
    total = x1.astype(float) + x2
    rows = total / np.sqrt((total**2).mean(-1, keepdims=True) + 0.5) * gamma + beta
    outputs = sim.simulate(
        "add_rms_norm_dynamic_quant", x1, x2, gamma, 0.5, smooth_scale1=first,
        smooth_scale2=second, beta=beta, device=device, exact=True,
    ).outputs  # fmt: skip
    assert_quantised(outputs[:2], rows * first)
    assert_quantised(outputs[3:], rows * second)
    with pytest.raises(sim.RuleError, match="smooth_scale2 needs smooth_scale1"):
        sim.simulate("add_rms_norm_dynamic_quant", x1, x2, gamma, smooth_scale2=second)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("shape", "groups", "tile"),
    [
        ((2, 6, 7, 9), 3, None),
        ((3, 10), 2, None),
        ((1, 6, 3, 5, 7), 2, (1, 1, 2, 32)),
        ((2, 4, 50), 4, None),
    ],
)
def test_group_norm(device, dtype, shape, groups, tile):
    x, gamma, beta = normal(shape, dtype), normal(shape[1], dtype, 1), normal(shape[1], dtype, 2)
    rows = x.astype(float).reshape(shape[0], groups, -1)
    rows = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    wanted = rows.reshape(*shape[:2], -1) * gamma.astype(float)[:, None]
    wanted += beta.astype(float)[:, None]
    result = sim.simulate(
        "group_norm", x, gamma, beta, groups=groups, device=device, tile=tile, exact=True
    )
    assert_rounded(result.output, wanted.reshape(shape), dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("table", "tile", "exact"),
    [((5, 1, 70), None, True), ((2, 5, 3, 70), (1, 2, 2, 16), True), ((70,), None, False)],
)
def test_rope(device, dtype, interleaved, table, tile, exact):
    x, cos, sin = normal((2, 5, 3, 70), dtype), normal(table, dtype, 1), normal(table, seed=2)
    wide = x.astype(float)
    if interleaved:
        turned = np.stack((-wide[..., 1::2], wide[..., ::2]), -1).reshape(x.shape)
    else:
        turned = np.concatenate((-wide[..., 35:], wide[..., :35]), -1)
    result = sim.simulate(
        "rope", x, cos, sin, interleaved=interleaved, device=device, tile=tile, exact=exact
    )
    assert_rounded(result.output, wide * cos.astype(float) + turned * sin, dtype)


def test_rope_with_one_angle_a_pair_is_a_complex_product(device):
    x, angles = normal((6, 20)), normal((6, 10), seed=1)
    result = sim.simulate(
        "rope", x, np.cos(angles), np.sin(angles), interleaved=True, device=device, exact=True
    )
    wanted = x.view(np.complex64) * np.exp(1j * angles.astype(float))
    assert_rounded(result.output, wanted.view(float), np.float32)


LARGE = [
    ("dynamic_quant", [(4096, 7168)], {}, 1),
    (
        "add_rms_norm_dynamic_quant",
        [(4096, 4096), (4096, 4096), (4096,)],
        {},
        1 + 2,
    ),  # With the sum.
    ("group_norm", [(32, 256, 32, 32), (256,), (256,)], {"groups": 32}, 2),
    ("rope", [(4096, 32, 128), (4096, 1, 128), (4096, 1, 128)], {}, 2),
    ("rope", [(4096, 32, 128), (4096, 1, 128), (4096, 1, 128)], {"interleaved": True}, 2),
]


@pytest.mark.parametrize(("op", "shapes", "keywords", "bytes_each"), LARGE)
def test_each_stores_only_its_results_with_a_tile_that_checks(
    device, op, shapes, keywords, bytes_each
):
    operands = [sim.spec(shape, "bf16") for shape in shapes]
    result = sim.simulate(op, *operands, device=device, **keywords)
    scale_bytes = 4 * shapes[0][0] * op.endswith("quant")
    assert result.traffic.gm_write_bytes == np.prod(shapes[0]) * bytes_each + scale_bytes
    assert sim.check(op, *operands, device=device, tile=result.tile, **keywords).ok


@pytest.mark.parametrize(
    ("op", "shapes", "keywords", "message"),
    [
        ("dynamic_quant", [()], {}, "takes 1 to 4 dimensions"),
        ("add_rms_norm_dynamic_quant", [(4, 8), (1, 8), (8,)], {}, r"x2 must have .* \(4, 8\)"),
        ("add_rms_norm_dynamic_quant", [(4, 8), (4, 8), (4,)], {}, r"gamma must have .* \(8,\)"),
        ("group_norm", [(2, 6, 4), (6,), (6,)], {"groups": 4}, "do not divide into 4"),
        ("group_norm", [(2, 6, 4), (6,), (4,)], {"groups": 3}, r"beta must have .* \(6,\)"),
        ("group_norm", [(6,), (6,), (6,)], {"groups": 3}, "Add an axis"),
        ("rope", [(4, 7), (7,), (7,)], {}, "is odd"),
        ("rope", [(4, 8), (8,), (3, 8)], {}, "sin is .* must broadcast"),
    ],
)
def test_bad_operands_get_one_message(device, op, shapes, keywords, message):
    operands = [sim.spec(shape, "fp32") for shape in shapes]
    with pytest.raises(sim.RuleError, match=message):
        sim.simulate(op, *operands, device=device, **keywords)
    findings = sim.check(op, *operands, device=device, tile=(1, 1, 1, 8), **keywords).findings
    assert [finding.level for finding in findings].count("error") == 1
