import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim

DEVICES = ["a2", "950dt"]


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def softmax_attention(q, k, v, causal=False, scale=None, kv_lengths=None):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    (batch, queries, heads, depth), group = q.shape, q.shape[2] // k.shape[2]
    result = np.zeros((batch, queries, heads, v.shape[3]))
    for b, row in np.ndindex(batch, queries):
        seen = (kv_lengths[b] if kv_lengths else k.shape[1]) - causal * (queries - 1 - row)
        if seen > 0:
            keys, values = (x[b, :seen].repeat(group, 1) for x in (k, v))
            scores = np.einsum("hd,khd->hk", q[b, row], keys) * (scale or depth**-0.5)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            result[b, row] = np.einsum("hk,khd->hd", weights / weights.sum(1)[:, None], values)
    return result


def assert_near(result, expected, atol=4e-3):
    np.testing.assert_allclose(result.astype(np.float64), expected, atol=atol)


CASES = {
    "ragged": ((1, 70, 2, 40), (1, 150, 2, 40), {}),
    "causal": ((1, 200, 2, 32), (1, 200, 2, 32), {"causal": True}),
    "causal chunk": ((2, 33, 4, 32), (2, 300, 2, 32), {"causal": True, "scale": 0.3}),
    "rows that see nothing": ((1, 50, 1, 16), (1, 20, 1, 16), {"causal": True}),
    "split keys": ((1, 1, 8, 64), (1, 5000, 1, 64), {}),
    "lengths": ((4, 1, 8, 32), (4, 1500, 2, 32), {"kv_lengths": [7, 1500, 0, 700]}),
    "causal lengths": (
        (3, 40, 2, 32),
        (3, 300, 1, 32),
        {"kv_lengths": [300, 45, 130], "causal": True},
    ),
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tile", [None, ((32, 32), (16, 16), (32, 32))])
@pytest.mark.parametrize("case", CASES)
def test_values_are_those_of_a_plain_softmax(case, tile, device, exact):
    q_shape, kv_shape, keywords = CASES[case]
    q, k, v = normal(*q_shape), normal(*kv_shape, seed=1), normal(*kv_shape, seed=2)
    for row, length in enumerate(keywords.get("kv_lengths", [])):
        k[row, length:] = v[row, length:] = np.nan
    result = sim.simulate(
        "attention", q, k, v, device=device, exact=exact, cube_tile=tile, **keywords
    )
    assert_near(result.output, softmax_attention(q, k, v, **keywords))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_pages_lie_where_the_block_table_says(device, exact):
    q, k, v = normal(2, 1, 4, 32), normal(6, 16, 2, 32, seed=1), normal(6, 16, 2, 32, seed=2)
    table, lengths = [[4, 0, 2], [5, 1, -1]], [41, 32]
    result = sim.simulate(
        "attention",
        q,
        k,
        v,
        page_size=16,
        block_table=table,
        kv_lengths=lengths,
        device=device,
        exact=exact,
    )
    keys, values = (x[table].reshape(2, 48, 2, 32) for x in (k, v))
    assert_near(result.output, softmax_attention(q, keys, values, kv_lengths=lengths))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_mla_takes_its_values_from_the_keys(device, exact):
    q, k = (normal(*x, dtype=ml_dtypes.bfloat16) for x in ((2, 1, 32, 576), (2, 300, 1, 576)))
    result = sim.simulate("attention", q, k, value_size=512, device=device, exact=exact)
    assert_near(result.output, softmax_attention(q, k, k[..., :512]), 2e-2)


def specs(q_shape, kv_shape):
    return [sim.spec(shape, "bf16") for shape in (q_shape, kv_shape, kv_shape)]


def timed(q_shape, kv_shape, **keywords):
    return sim.simulate("attention", *specs(q_shape, kv_shape), **keywords)


@pytest.mark.parametrize("device", DEVICES)
def test_the_scores_never_reach_hbm(device):
    operand_bytes = 4 * 4096 * 32 * 128 * 2
    traffic = timed((1, 4096, 32, 128), (1, 4096, 32, 128), device=device).traffic
    assert traffic.hbm_bytes < 1.5 * operand_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_a_causal_mask_skips_nearly_half_of_the_blocks(device):
    full, causal = (
        timed(*[(1, 16384, 8, 128)] * 2, causal=x, device=device).time_us for x in (False, True)
    )
    assert 0.5 < causal / full < 0.6


def test_the_heads_of_a_group_share_their_loads():
    cache_bytes = 2 * 48 * 4096 * 2 * 128 * 2
    assert (
        timed((48, 1, 16, 128), (48, 4096, 2, 128), device="950dt").traffic.gm_read_bytes
        < 1.05 * cache_bytes
    )


def test_one_long_decode_is_split_over_the_cores():
    one, every = (timed((1, 1, 8, 128), (1, 65536, 1, 128), cores=n).time_us for n in (1, None))
    assert every < one / 6


def test_time_follows_the_lengths_and_not_the_capacity():
    shapes = (48, 1, 32, 128), (48, 8192, 8, 128)
    ragged, even = (timed(*shapes, kv_lengths=x).time_us for x in ([8192, 2048] * 24, [5120] * 48))
    assert ragged == pytest.approx(even, rel=0.1)
    assert even < 0.7 * timed(*shapes).time_us


def test_only_the_950_keeps_the_scores_on_the_chip():
    old, new = (timed(*[(1, 1024, 8, 128)] * 2, device=x).traffic.gm_write_bytes for x in DEVICES)
    assert new == 1024 * 8 * 128 * 2
    assert old > 8 * 1024 * 1024 * (4 + 2)  # S in fp32, and P.


@pytest.mark.parametrize("device", DEVICES)
def test_folding_agrees_with_running_every_tile(device):
    shapes = (2, 1536, 6, 128), (2, 1536, 2, 128)
    tile = {"cube_tile": ((64, 64), (64, 64), (128, 128)), "causal": True, "device": device}
    assert timed(*shapes, **tile).time_us == pytest.approx(
        timed(*shapes, **tile, exact=True).time_us, rel=0.06
    )


def test_a_cache_may_pass_pyptos_limit_on_elements():
    assert timed((256, 1, 32, 128), (256, 8192, 8, 128)).traffic.hbm_bytes >= 2 * 2**32


@pytest.mark.parametrize(
    ("kv_shape", "keywords", "words"),
    [
        ((2, 64, 3, 32), {}, "8 heads must be a multiple of k's 3"),
        ((2, 64, 2, 16), {}, "one depth"),
        ((2, 64, 2, 32), {"kv_lengths": [1, 65]}, "from 0 to 64"),
        ((2, 64, 2, 32), {"kv_lengths": [1, 2, 3]}, "needs 2 numbers"),
        ((2, 64, 2, 32), {"value_size": 16}, "either v or value_size"),
        ((4, 16, 2, 32), {"block_table": [[0], [1]]}, "needs its page_size"),
        (
            (4, 16, 2, 32),
            {"block_table": [[0, 1], [2, 4]], "page_size": 16},
            r"block_table\[1, 1\] is 4",
        ),
    ],
)
def test_bad_operands_are_named(kv_shape, keywords, words):
    with pytest.raises(sim.RuleError, match=words):
        timed((2, 1, 8, 32), kv_shape, **keywords)


def test_a_tile_that_does_not_fit_is_mended_and_tuning_does_no_harm():
    operands = specs((1, 512, 8, 128), (1, 512, 8, 128))
    verdict = sim.check("attention", *operands, cube_tile=((256, 256), (128, 128), (512, 512)))
    assert not verdict.ok
    mended = sim.simulate("attention", *operands, cube_tile=verdict.suggestion)
    assert sim.tune("attention", *operands).best.time_us <= mended.time_us
