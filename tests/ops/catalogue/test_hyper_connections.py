"""DeepSeek-V4's hc_pre and hc_post, against plain NumPy."""

import numpy as np
import pytest
from support import assert_close, random_array

import ascendsim as sim

pytestmark = pytest.mark.parametrize("device", ["a2", "950dt"])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def specs(tokens, weight_dtype="fp32", mixes=24):
    weights = (sim.spec(x, weight_dtype) for x in ((mixes, 16384), 3, 24))
    return sim.spec((tokens, 4, 4096), "bf16"), *weights


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("tokens", "streams", "hidden", "iterations"), [(3, 4, 200, 20), (70, 3, 24, 2), (1, 1, 8, 1)]
)
def test_hc_pre(device, exact, tokens, streams, hidden, iterations):
    mixes, floor = (2 + streams) * streams, 0.01
    x = random_array(0, (tokens, streams, hidden), "bf16")
    # The cube multiplies in hf32, which holds these exactly.
    weight = random_array(1, (mixes, streams * hidden), "bf16", -0.1, 0.1).astype(np.float32)
    scale, base = np.float32([0.5, -1, 2]), random_array(2, (mixes,), "fp32", -1, 1)
    mixed, post, comb = sim.simulate(
        "hc_pre", x, weight, scale, base, iterations=iterations, epsilon=0.5, hc_epsilon=floor,
        device=device, exact=exact,
    ).outputs  # fmt: skip

    flat = x.astype(float).reshape(tokens, -1)
    projected = flat / np.sqrt(np.mean(flat**2, 1, keepdims=True) + 0.5) @ weight.T
    sets = zip(
        *(np.split(y, [streams, 2 * streams], -1) for y in (projected, base)), scale, strict=True
    )
    of_pre, of_post, of_comb = (y * factor + shift for y, shift, factor in sets)
    wanted = np.exp(of_comb).reshape(tokens, streams, streams)
    wanted = wanted / wanted.sum(2, keepdims=True) + floor
    wanted /= wanted.sum(1, keepdims=True) + floor
    for _ in range(iterations - 1):
        wanted /= wanted.sum(2, keepdims=True) + floor
        wanted /= wanted.sum(1, keepdims=True) + floor
    assert_close(mixed, np.einsum("tm,tmh->th", sigmoid(of_pre) + floor, x.astype(float)), "bf16")
    assert_close(post, 2 * sigmoid(of_post), "fp32")
    assert_close(comb, wanted, "fp32")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("tile", [None, (2, 16)])
def test_hc_post(device, exact, tile):
    shapes = (5, 40), (5, 4, 40), (5, 4), (5, 4, 4)
    y, x, post, comb = (random_array(n, shape, "fp32", -1, 1) for n, shape in enumerate(shapes))
    found = sim.simulate("hc_post", y, x, post, comb, device=device, exact=exact, tile=tile).output
    assert_close(found, post[..., None] * y[:, None] + comb.swapaxes(1, 2) @ x, "fp32")


def test_one_token_spreads_the_weights_over_the_cores(device):
    shared, alone = (sim.simulate("hc_pre", *specs(1), device=device, cores=n) for n in (16, 1))
    assert shared.time_us < alone.time_us / 1.5


@pytest.mark.parametrize(
    ("given", "message"),
    [(specs(4, "bf16"), "weight must be fp32"), (specs(4, mixes=20), "Make (2+M)*M 24")],
)
def test_bad_operands_are_named(device, given, message):
    assert message in " ".join(str(sim.check("hc_pre", *given, device=device)).split())
