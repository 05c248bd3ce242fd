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
