"""The kernel that splits, norms and rotates, and the tiles of an algorithm for the vector cores."""

import numpy as np
import pytest
from support import PRODUCTS, assert_close, codes, random_array

import ascendsim as sim


def specs(tokens, heads=32, kv_heads=8, size=128, pairs=64):
    shapes = (tokens, (heads + 2 * kv_heads) * size), size, size, (tokens, pairs), (tokens, pairs)
    return [sim.spec(shape, "bf16") for shape in shapes], {"heads": heads, "kv_heads": kv_heads}


@pytest.mark.parametrize("device", ["a2", "950dt"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("dtype", "pairs", "gated", "normed", "tile"),
    [
        ("bf16", 16, False, True, None),
        ("fp32", 4, True, True, (3, 2)),
        ("fp32", 16, False, False, None),
    ],
)
def test_values(device, exact, dtype, pairs, gated, normed, tile):
    tokens, heads, kv_heads, size = 7, 5, 3, 32
    qkv = random_array(0, (tokens, (heads * (1 + gated) + 2 * kv_heads) * size), dtype)
    gammas = [random_array(n, (size,), dtype, -1, 1) if normed else None for n in (1, 2)]
    cos, sin = (random_array(n, (tokens, pairs), dtype, -1, 1) for n in (3, 4))
    run = sim.simulate(
        "qk_norm_rope", qkv, *gammas, cos, sin, heads=heads, kv_heads=kv_heads, gated=gated,
        epsilon=0.5, device=device, exact=exact, tile=tile,
    )  # fmt: skip

    def turned(x, gamma):
        if normed:
            x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 0.5) * gamma.astype(float)
        angles = (cos.astype(float) + 1j * sin.astype(float))[:, None]
        points = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * angles
        return np.concatenate([points.real, points.imag, x[..., 2 * pairs :]], -1)

    every = qkv.astype(float).reshape(tokens, -1, size)
    queries, k, v = np.split(every, [-2 * kv_heads, -kv_heads], 1)
    expected = [turned(queries[:, :: 1 + gated], gammas[0]), turned(k, gammas[1]), v]
    for found, wanted in zip(run.outputs, expected + [queries[:, 1::2]] * gated, strict=True):
        assert_close(found, wanted, dtype)


@pytest.mark.parametrize("device", PRODUCTS)
@pytest.mark.parametrize("tokens", [1, 100_000])
def test_it_moves_each_element_once(device, tokens):
    given, keywords = specs(tokens, heads=128)
    run = sim.simulate("qk_norm_rope", *given, **keywords, device=device, force=True)
    assert run.traffic.gm_write_bytes == given[0].size_bytes
    assert run.traffic.gm_read_bytes == pytest.approx(sum(x.size_bytes for x in given), rel=1e-3)


def test_a_tile_that_overflows_gets_a_suggestion_that_fits():
    given, keywords = specs(4096)
    verdict = sim.check("qk_norm_rope", *given, **keywords, tile=(64, 32))
    assert codes(verdict) == {"overflow"}
    assert sim.check("qk_norm_rope", *given, **keywords, tile=verdict.suggestion).ok


def test_tuning_is_no_worse_than_the_default():
    given, keywords = specs(100)
    default = sim.simulate("qk_norm_rope", *given, **keywords)
    assert sim.tune("qk_norm_rope", *given, **keywords).best.time_us <= default.time_us


@pytest.mark.parametrize(
    ("sizes", "changed", "message"),
    [({}, {"heads": 31}, "do not divide into 47 heads"), ({"pairs": 128}, {}, "only 64 pairs")],
)
def test_bad_operands_are_named(sizes, changed, message):
    given, keywords = specs(4, **sizes)
    with pytest.raises(sim.SimError, match=message):
        sim.simulate("qk_norm_rope", *given, **keywords | changed)
