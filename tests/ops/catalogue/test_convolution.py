"""conv against a sum over its taps in float64."""

import numpy as np
import pytest

import ascendsim as sim
from ascendsim import pypto


def tap_by_tap(x, w, bias, strides, paddings, dilations, groups):
    x = np.pad(
        x.astype(np.float64), [(0, 0), (0, 0), *zip(paddings[::2], paddings[1::2], strict=True)]
    )
    axes = zip(x.shape[2:], w.shape[2:], dilations, strides, strict=True)
    size = [(n - (k - 1) * d - 1) // s + 1 for n, k, d, s in axes]
    result = np.zeros((len(x), groups, len(w) // groups, *size))
    for tap in np.ndindex(w.shape[2:]):
        cuts = zip(tap, dilations, strides, size, strict=True)
        seen = x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in cuts))]
        weights = w[(..., *tap)].reshape(groups, -1, w.shape[1])
        result += np.einsum("ngc...,gfc->ngf...", seen.reshape(len(x), groups, -1, *size), weights)
    return result.reshape(len(x), -1, *size) + bias.reshape(-1, *[1] * len(size))


CASES = {  # Input, weights, strides, paddings, dilations.
    "1-D": ((2, 5, 90), (7, 5, 4), [3], [2, 1], [2]),
    "2-D": ((2, 20, 13, 17), (40, 20, 3, 3), [1, 1], [1, 1, 1, 1], [1, 1]),
    "strided": ((1, 3, 31, 90), (8, 3, 7, 5), [2, 2], [3, 0, 1, 2], [1, 2]),
    "pointwise": ((3, 70, 6, 6), (20, 70, 1, 1), [2, 1], [0, 0, 0, 0], [1, 1]),
    "groups": ((1, 60, 9, 9), (18, 20, 2, 3), [1, 1], [0, 1, 1, 0], [1, 1]),
    "depthwise": ((2, 21, 9, 9), (42, 1, 3, 3), [2, 1], [1, 1, 1, 1], [1, 1]),
    "3-D": ((2, 6, 7, 6, 9), (10, 3, 3, 2, 3), [2, 1, 2], [1, 1, 0, 1, 1, 1], [2, 1, 1]),
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", ["a2", "950dt"])
@pytest.mark.parametrize("tile", [None, ((32, 32), (48, 48), (16, 16))])
@pytest.mark.parametrize("case", CASES)
def test_values(case, tile, device, exact):
    x_shape, w_shape, *window = CASES[case]
    random, groups = np.random.default_rng(0), x_shape[1] // w_shape[1]
    x, w, bias = (
        random.standard_normal(n).astype(np.float16) for n in (x_shape, w_shape, w_shape[:1])
    )
    result = sim.simulate(
        "conv", x, w, *window, bias=bias, groups=groups, cube_tile=tile, device=device, exact=exact
    )
    expected = tap_by_tap(x, w, bias, *window, groups)
    np.testing.assert_allclose(result.output, expected, rtol=1e-3, atol=1e-3)


def test_a_patch_embedding_of_32_by_32_fits():
    x, w = (
        np.random.default_rng(0).standard_normal(n).astype(np.float32)
        for n in ((1, 3, 96, 96), (8, 3, 32, 32))
    )
    expected = tap_by_tap(x, w, np.zeros(8), [32, 32], [0] * 4, [1, 1], 1)
    np.testing.assert_allclose(
        sim.simulate("conv", x, w, strides=(32, 32), exact=True).output, expected, atol=1e-3
    )


def kernel_with(l1, l0):
    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), w: pypto.Tensor(), bias: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_conv_tile_shapes(
            pypto.pypto_impl.TileL1Info(*l1), pypto.pypto_impl.TileL0Info(*l0)
        )
        extras = {"bias_tensor": bias, "relu_type": pypto.pypto_impl.ConvReLuType.RELU}
        out.move(
            pypto.conv(x, w, pypto.DT_FP16, [1, 1], [1, 1, 1, 1], [1, 1], extend_params=extras)
        )

    return kernel


def kernel_operands():
    shapes = (1, 16, 4, 16), (32, 16, 3, 3), (32,), (1, 32, 4, 16)
    return [np.random.default_rng(0).standard_normal(n).astype(np.float16) for n in shapes]


def test_in_a_kernel():
    *given, out = kernel_operands()
    sim.simulate(kernel_with((4, 2, 16, 16, 16, 16, 16, 1), (2, 16, 48, 16)), *given, out)
    expected = tap_by_tap(*given, [1, 1], [1] * 4, [1, 1], 1).clip(0)
    np.testing.assert_allclose(out, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("l0", "words"),
    [
        ((3, 16, 48, 16), "tileH is 3"),
        ((2, 8, 48, 16), "tileW is 8"),
        ((2, 16, 32, 16), "divide 144"),
    ],
)
def test_a_kernels_tile_is_held_to_pyptos_rules(l0, words):
    verdict = sim.check(kernel_with((4, 2, 16, 16, 16, 16, 16, 1), l0), *kernel_operands())
    assert [
        words in finding.message for finding in verdict.findings if finding.level == "error"
    ] == [True]


@pytest.mark.parametrize(
    ("w_shape", "keywords", "words"),
    [
        ((8, 3, 3, 3), {}, "6 channels"),
        ((7, 3, 3, 3), {"groups": 2}, "multiple of groups"),
        ((8, 6, 11, 3), {}, "larger than"),
    ],
)
def test_bad_operands_are_named(w_shape, keywords, words):
    with pytest.raises(sim.RuleError, match=words):
        sim.simulate("conv", sim.spec((1, 6, 9, 9), "fp16"), sim.spec(w_shape, "fp16"), **keywords)
