"""Sparse attention, and the indexer that picks its keys."""

import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim

EVERY_WAY = pytest.mark.parametrize(
    ("device", "exact"), [("a2", False), ("a2", True), ("950dt", False), ("950dt", True)]
)
# With so few cores, each has several tiles in turn.
SMALL = {"cube_tile": ((48, 48), (32, 32), (16, 16)), "cores": 2}
FP8 = ml_dtypes.float8_e4m3fn


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def codes(*shape, dtype, seed=0):
    return (30 * normal(*shape, seed=seed)).clip(-127, 127).astype(dtype)


def attended(q, keys_of, width, sinks=-np.inf):
    """`keys_of(batch, query)` gives the keys that are attended to."""
    result = np.zeros((*q.shape[:3], width))
    for at in np.ndindex(q.shape[:2]):
        keys = keys_of(*at).astype(np.float64)
        weights = np.exp(q[at].astype(np.float64) @ keys.T / q.shape[3] ** 0.5)
        total = weights.sum(1) + np.exp(sinks)
        result[at] = weights @ keys[:, :width] / total.clip(1e-300)[:, None]
    return result


def assert_near(result, wanted):
    np.testing.assert_allclose(result.output.astype(np.float64), wanted, atol=5e-3)


@EVERY_WAY
@pytest.mark.parametrize(("heads", "quantised"), [(4, False), (72, False), (20, True)])
def test_each_query_attends_to_its_picks(heads, quantised, device, exact):
    q, k, scale = normal(2, 3, heads, 48), normal(2, 200, 1, 48), None
    if quantised:
        k = codes(2, 200, 1, 48, dtype=np.int8 if device == "a2" else FP8)
        scale = 0.02 + np.abs(normal(1, 48, dtype=np.float32)) / 60
    indices = np.random.default_rng(0).integers(-40, 200, (2, 3, 75), np.int32)
    indices[1, 1] = -1
    result = sim.simulate(
        "sparse_attention", q, k, indices, k_scale=scale, value_size=32, device=device, exact=exact,
        **SMALL,
    )  # fmt: skip
    keys = k[:, :, 0].astype(np.float32) * (scale if quantised else 1)
    assert_near(result, attended(q, lambda b, n: keys[b, indices[b, n][indices[b, n] >= 0]], 32))


@EVERY_WAY
@pytest.mark.parametrize("far", ["picked", "all", "none"])
def test_a_window_shares_the_softmax(far, device, exact):
    tokens, queries, ratio, window = 139, 14, 4, 35
    q, k, recent = (
        normal(1, queries, 20, 32),
        normal(1, tokens // ratio, 1, 32),
        normal(1, 40, 1, 32),
    )
    indices = np.random.default_rng(0).integers(-3, 34, (1, queries, 9), np.int32)
    sinks = 2 + normal(20, dtype=np.float32)
    given = {"k": k, "ratio": ratio, "context": tokens} if far != "none" else {}
    given |= {"indices": indices} if far == "picked" else {}
    result = sim.simulate(
        "sparse_attention", q, recent=recent, window=window, sinks=sinks, device=device,
        exact=exact, **given, **SMALL,
    )  # fmt: skip

    def keys_of(batch, query):
        later = queries - 1 - query
        before = range((tokens - later) // ratio * (far != "none"))
        places = [n for n in (indices[0, query] if far == "picked" else before) if n in before]
        return np.concatenate([k[0, places, 0], recent[0, : 40 - later, 0][-window:]])

    assert_near(result, attended(q, keys_of, 32, sinks))


def test_an_index_past_the_keys_is_refused():
    with pytest.raises(sim.SimError, match="index 8 is out of range"):
        sim.simulate(
            "sparse_attention", normal(1, 1, 2, 16), normal(1, 8, 1, 16), np.int32([[[8]]])
        )


def timed(op, *operands, device="a2", **keywords):
    specs = (sim.spec(*x) for x in operands)
    return sim.simulate(op, *specs, device=device, force=True, cache="in-model", **keywords)


def picking(batch, heads, keys, picks, queries=1, **keywords):
    q, k = ((batch, queries, heads, 576), "bf16"), ((batch, keys, 1, 576), "bf16")
    indices = (batch, queries, picks), "int32"
    return timed("sparse_attention", q, k, indices, value_size=512, **keywords)


def test_only_the_picks_cross_hbm_and_only_once():
    result, picked_bytes = picking(96, 128, 100_000, 2048), 96 * 2048 * 576 * 2
    assert picked_bytes <= result.traffic.hbm_bytes < 1.2 * picked_bytes


def test_a_causal_prefill_skips_the_picks_that_early_queries_lack():
    full, causal = (picking(1, 16, 2048, 2048, 2048, causal=x).time_us for x in (False, True))
    assert causal / full == pytest.approx(np.mean([1, 2, 3, 4]) / 4, abs=0.03)  # Steps of 512.


@EVERY_WAY
@pytest.mark.parametrize(
    ("queries", "keys", "top", "ratio", "narrow"),
    [
        (5, 1100, 40, 1, False),
        (1, 5000, 600, 1, False),
        (23, 5, 8, 4, False),
        (3, 700, 50, 4, True),
    ],
)
def test_the_indexer_keeps_the_best_earlier_keys(queries, keys, top, ratio, narrow, device, exact):
    q, k, weights = normal(2, queries, 6, 32), normal(2, keys, 32), normal(2, queries, 6)
    scale = None
    if narrow:
        q, k = (codes(*x.shape, dtype=np.int8 if device == "a2" else FP8) for x in (q, k))
        scale = 0.5 + np.abs(normal(2, keys))
    found = sim.simulate(
        "lightning_indexer", q, k, weights, scale, top=top, ratio=ratio, device=device, exact=exact,
        cores=8 if queries == 1 else 2,
    ).output  # fmt: skip
    products = np.einsum("bqhd,bkd->bqhk", q.astype(np.float64), k.astype(np.float64)).clip(0)
    scores = np.einsum("bqhk,bqh->bqk", products, weights) * (scale[:, None] if narrow else 1)
    assert (found.shape, found.dtype) == ((2, queries, top), np.int32)
    for at in np.ndindex(2, queries):
        seen = scores[at][: (max(queries, keys * ratio) - queries + at[1] + 1) // ratio]
        best, places = np.sort(seen)[::-1][:top], found[at]
        assert (places[len(best) :] == -1).all()
        assert len(set(places[: len(best)]) - {-1}) == len(best)
        rounding = (1e-3 if narrow else 1e-5) * np.abs(scores).max()
        np.testing.assert_allclose(seen[places[: len(best)]], best, atol=rounding)


@pytest.mark.parametrize("device", ["a2", "950dt"])
def test_the_indexers_scores_stay_out_of_hbm(device):
    q, k, weights = (1, 1024, 64, 128), (1, 32768, 128), (1, 1024, 64)
    result = timed("lightning_indexer", *((x, "bf16") for x in (q, k, weights)), device=device)
    operand_bytes = 2 * sum(map(np.prod, (q, k, weights))) + 4 * 1024 * 2048
    assert result.traffic.hbm_bytes <= operand_bytes


Q, K, PICKS = ((1, 4, 2, 16), "fp16"), ((1, 8, 1, 16), "fp16"), ((1, 4, 3), "int32")


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "message"),
    [
        ("sparse_attention", [Q], {}, "Give k, recent or both"),
        ("sparse_attention", [Q, K], {}, "or a ratio"),
        ("sparse_attention", [Q, Q, PICKS], {}, "to suit q"),
        ("sparse_attention", [Q, K, ((1, 4, 3), "int64")], {}, "must be int32"),
        ("sparse_attention", [Q, K, PICKS, ((1, 2, 1, 16), "fp16")], {}, "queries themselves"),
        ("sparse_attention", [Q, K], {"ratio": 4, "context": 36}, "from 4 to 35"),
        ("lightning_indexer", [Q, K, ((1, 4, 2), "fp16")], {}, "to suit q"),
        ("lightning_indexer", [Q, ((1, 8, 16), "fp16"), PICKS], {}, "weights must be floats"),
        ("lightning_indexer", [Q, ((1, 8, 16), "int8"), ((1, 4, 2), "fp16")], {}, "share a dtype"),
    ],
)
def test_bad_input_is_explained(op, operands, keywords, message):
    with pytest.raises(sim.SimError, match=message):
        timed(op, *operands, **keywords)


@pytest.mark.parametrize(("heads", "picks"), [(16, 1024), (64, 512)])
def test_a_sample_of_the_queries_is_timed_as_all_would_be(heads, picks):
    sampled, whole = (picking(24, heads, 4096, picks, cores=2, exact=x) for x in (False, True))
    assert sampled.time_us == pytest.approx(whole.time_us, rel=0.05)
