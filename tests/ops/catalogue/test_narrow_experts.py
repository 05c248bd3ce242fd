"""grouped_matmul and matmul with operands of 8 and 4 bits."""

import numpy as np
import pytest
from support import assert_close, numpy_dtype, problem_of

import ascendsim as sim

SIZES = [40, 0, 3, 17]
IN_BOTH_MODES = pytest.mark.parametrize("exact", [False, True])
SMALL_TILE = ((32, 32), (64, 128), (32, 32))


def whole_numbers(seed, shape, dtype, most=3):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(numpy_dtype(dtype))


def by_group(x, w):
    return np.einsum("mk,mkn->mn", x.astype(float), np.repeat(w.astype(float), SIZES, 0))


@IN_BOTH_MODES
@pytest.mark.parametrize(
    ("inputs", "weights", "turned"),
    [("fp8e4m3", "fp8e4m3", False), ("fp8e4m3", "fp4_e2m1", True), ("fp4_e2m1", "fp4_e2m1", False)],
)
def test_block_scales(exact, inputs, weights, turned):
    m, k, n, rng = sum(SIZES), 5 * 64, 48, np.random.default_rng(2)
    x, w = whole_numbers(0, (m, k), inputs), whole_numbers(1, (4, k, n), weights)
    of_x, of_w = (2.0 ** rng.integers(-2, 3, shape) for shape in ((m, 5, 2), (4, 5, n, 2)))
    scale_a, scale_b = (y.astype(numpy_dtype("fp8e8m0")) for y in (of_x, of_w))
    run = sim.simulate(
        "grouped_matmul", x, w.swapaxes(1, 2) if turned else w, scale_a=scale_a,
        scale_b=scale_b.swapaxes(1, 2) if turned else scale_b, b_trans=turned, scale_b_trans=turned,
        group_sizes=SIZES, out_dtype="fp32", device="950dt", exact=exact, cube_tile=SMALL_TILE,
    )  # fmt: skip
    scaled_x = x.astype(float) * np.repeat(of_x.reshape(m, -1), 32, 1)
    scaled_w = w.astype(float) * np.repeat(of_w.swapaxes(2, 3).reshape(4, -1, n), 32, 1)
    assert_close(run.output, by_group(scaled_x, scaled_w), "fp32")


@IN_BOTH_MODES
@pytest.mark.parametrize("device", ["a2", "950dt"])
def test_int4_weights(exact, device):
    m, k, n, rng = sum(SIZES), 256, 48, np.random.default_rng(2)
    w, options = whole_numbers(1, (4, k, n), "int4", 7), {"device": device, "exact": exact}
    x, scale = whole_numbers(0, (m, k), "bf16"), 2.0 ** rng.integers(-2, 3, (4, k // 32, n))
    wide, scale = w.astype(float) * np.repeat(scale, 32, 1), scale.astype(x.dtype)
    run = sim.simulate("grouped_matmul", x, w, scale=scale, group_sizes=SIZES, **options)
    assert_close(run.output, by_group(x, wide), "bf16")
    run = sim.simulate("matmul", x, w[0], scale=scale[0], **options)
    assert_close(run.output, x.astype(float) @ wide[0], "bf16")

    x, scale = whole_numbers(0, (m, k), "int8", 127), rng.random((4, n), np.float32)
    run = sim.simulate(
        "grouped_matmul", x, w, scale=scale, group_sizes=SIZES, out_dtype="fp32", **options
    )
    assert_close(run.output, by_group(x, w) * np.repeat(scale, SIZES, 0), "fp32")


def experts(inputs, weights, sizes):
    (m, k, n), groups = (sum(sizes), 1024, 512), len(sizes)
    scales = {"scale": sim.spec((groups, k // 128, n), inputs)}
    if inputs != "bf16":
        shapes = {"scale_a": (m, k // 64, 2), "scale_b": (groups, k // 64, n, 2)}
        scales = {name: sim.spec(shape, "fp8e8m0") for name, shape in shapes.items()}
    given = sim.spec((m, k), inputs), sim.spec((groups, k, n), weights)
    return sim.simulate("grouped_matmul", *given, **scales, group_sizes=sizes, device="950dt")


@pytest.mark.parametrize(
    ("inputs", "weights"), [("fp8e4m3", "fp8e4m3"), ("fp8e4m3", "fp4_e2m1"), ("bf16", "int4")]
)
def test_groups_with_no_rows_read_no_weights(inputs, weights):
    few, many = (experts(inputs, weights, [1, *[0] * n] * 8) for n in (0, 47))
    assert (many.time_us, many.traffic.hbm_bytes) == (few.time_us, few.traffic.hbm_bytes)
    weight_bytes = sim.spec((8, 1024, 512), weights).size_bytes
    assert weight_bytes * 1.03 < many.traffic.hbm_bytes < weight_bytes * 1.1


def test_nearly_equal_groups_are_one_class_of_tiles():
    given = sim.spec((384 * 85 + 128, 256), "bf16"), sim.spec((384, 256, 256), "bf16")
    keywords = {"group_sizes": [86] * 128 + [85] * 256}
    (stage,) = problem_of("grouped_matmul", *given, keywords=keywords).plan().lower().stages
    assert len(stage.classes) == 1


@pytest.mark.parametrize(
    ("dtype", "names", "message"),
    [("fp8e4m3", "a", "scale_b must be 2x1x32x2:fp8e8m0"), ("bf16", "ab", "for fp8 and fp4")],
)
def test_bad_block_scales_are_named(dtype, names, message):
    scales = {f"scale_{name}": sim.spec((8, 1, 2), "fp8e8m0") for name in names}
    given = sim.spec((8, 64), dtype), sim.spec((2, 64, 32), dtype)
    with pytest.raises(sim.SimError, match=message):
        sim.simulate("grouped_matmul", *given, **scales, group_sizes=[4, 4], device="950dt")
