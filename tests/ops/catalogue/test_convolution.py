"""conv against a sum over its taps in float64."""

import numpy as np
import pytest

import ascendsim as sim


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
