"""The routing, quantising and cache-writing kernels of a server, against plain NumPy."""

import numpy as np
import pytest
from support import assert_close, numpy_dtype, random_array

import ascendsim as sim

X, OTHER = (random_array(n, (6, 32), "bf16") for n in (0, 1))
GAMMA, OFFSET = (random_array(n, (32,), "bf16") for n in (2, 3))
SLOTS = np.int32([9, 0, 4, 7, 2, 3])


@pytest.fixture(params=[("a2", True), ("950dt", False)], ids=str)
def ours(request):
    options = dict(zip(("device", "exact"), request.param, strict=True))
    return lambda *given, **keywords: sim.simulate(*given, **keywords, **options).outputs


def rms_norm(x, gamma, epsilon):
    return x / np.sqrt(np.mean(x**2, 1, keepdims=True) + epsilon) * gamma.astype(float)


def swiglu(x):
    gate, up = np.split(x, 2, 1)
    return gate / (1 + np.exp(-gate)) * up


def assert_quantised(codes, scales, wanted):
    assert_close(scales, np.abs(wanted).max(1) / 127, "fp32")
    assert codes.dtype == np.int8
    assert np.abs(codes - wanted / scales[:, None]).max() < 0.501


@pytest.mark.parametrize(("score", "renormalise"), [("sigmoid", True), ("softmax", False)])
def test_moe_gating(ours, score, renormalise):
    logits, bias = random_array(0, (70, 40), "fp32"), random_array(1, (40,), "fp32", -0.2, 0.2)
    weights, chosen = ours("moe_gating", logits, bias, k=4, score=score, renormalise=renormalise)
    powers = np.exp(logits.astype(float))
    scores = powers / (1 + powers if score == "sigmoid" else powers.sum(1, keepdims=True))
    assert_close(chosen, np.argsort(-scores - bias, 1)[:, :4], "int32")
    wanted = np.take_along_axis(scores, chosen, 1)
    assert_close(weights, wanted / wanted.sum(1, keepdims=True) if renormalise else wanted, "fp32")


def test_experts_are_chosen_from_the_best_groups(ours):
    # The first group has the best expert, but the last two have the best pairs.
    logits = np.float32([[5, -9, -9, 0, 0, 0, 1, 2, -9, -9, 1.5, 3]])
    weights, chosen = ours(
        "moe_gating", logits, k=3, score="sigmoid", groups=4, top_groups=2, scale=2.5
    )
    assert chosen.tolist() == [[11, 7, 10]]
    scores = 1 / (1 + np.exp(-logits[:, [11, 7, 10]]))
    assert_close(weights, 2.5 * scores / scores.sum(), "fp32")


def test_gating_shares_a_few_tokens_among_the_cores():
    def time_us(tokens):
        given = sim.spec((tokens, 256), "bf16"), sim.spec(256, "bf16")
        return sim.simulate("moe_gating", *given, k=8, score="sigmoid", force=True).aicore_us

    assert time_us(48) < 2 * time_us(1)


def test_routing_waits_for_the_scalar_unit():
    device, tokens = sim.device("a2"), 4800
    a_wait_each_us = tokens / device.vector_cores * device.vector.scalar_read_ns / 1e3
    by_token, together = (
        sim.simulate("moe_gating", sim.spec((tokens, 8), "bf16"), k=1, renormalise=x, tile=(1,))
        for x in (True, False)
    )
    assert by_token.time_us > together.time_us + 3 * a_wait_each_us
    rows, places = sim.spec((tokens, 64), "bf16"), sim.spec((tokens, 1), "int32")
    given = rows, places, sim.spec(places.shape, "bf16")
    biased = sim.simulate("moe_unpermute", *given, bias=rows, chosen=places, force=True)
    assert biased.time_us > a_wait_each_us


def test_tokens_go_to_their_experts_and_come_back(ours):
    chosen = np.int32([[2, 0], [0, 1], [3, 2], [0, 3], [2, 1], [0, 2]])
    order = np.argsort(chosen, None, kind="stable")
    codes, scales, found = ours("moe_permute_quant", X, chosen, routed=7)
    assert_quantised(codes, scales, X[order[:7] // 2].astype(float))
    assert_close(found, order, "int32")

    rows, places = ours("moe_permute", X, chosen, gives="places")
    rows = rows.astype(np.float32) * (1 + chosen.flat[order][:, None]).astype(np.float32)
    weights = random_array(0, (6, 2), "fp32", 0, 1)
    wanted = X.astype(float) * (weights * (1 + chosen)).sum(1, keepdims=True)
    assert_close(*ours("moe_unpermute", rows, places, weights), wanted, "fp32")
    (found,) = ours("moe_unpermute", rows, places, weights, X, OTHER, OTHER[:4], chosen)
    biases = np.einsum("tk,tkh->th", weights, OTHER[chosen].astype(float))
    assert_close(found, wanted + biases + X.astype(float) + OTHER.astype(float), "fp32")


def test_tokens_of_one_element_get_a_tile(ours):
    rows, _ = ours("moe_permute", X[:4, :1], np.zeros((4, 14), np.int32))
    np.testing.assert_array_equal(rows, np.repeat(X[:4, :1], 14, 0))


def test_static_quant_clamps(ours):
    wanted = np.rint(X.astype(float) * 64 + OFFSET.astype(float)).clip(-128, 127)
    assert_close(*ours("static_quant", X, np.float32([64]), OFFSET), wanted, "int8")


def test_rms_norm_quant(ours):
    total = X.astype(float) + OTHER.astype(float)
    normed = rms_norm(total, GAMMA, 2)
    codes, scales, residual, plain = ours(
        "rms_norm_quant", X, GAMMA, OTHER, epsilon=2, unquantised="fp32"
    )
    assert_quantised(codes, scales, normed)
    assert_close(residual, total, "bf16")
    assert_close(plain, normed, "fp32")
    codes, _ = ours("rms_norm_quant", X, GAMMA, OTHER, np.float32([9]), OFFSET, epsilon=2)
    assert np.abs(codes - (9 * normed + OFFSET.astype(float))).max() < 0.501


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_swiglu_quant_alone_and_after_the_experts(ours, dtype):
    x = random_array(0, (6, 64), "int8")
    w = random_array(1, (3, 64, 32), "int8", -7, 7)
    scale, by_token = random_array(2, (32,), "fp32", 0, 0.01), random_array(3, (6,), "fp32", 0.1, 1)
    sums = np.einsum("mk,mkn->mn", x.astype(np.int32), w[[0, 0, 2, 2, 2, 2]])
    wanted = swiglu(sums * scale * by_token[:, None])
    found = ours(
        "grouped_swiglu_quant",
        x,
        w.astype(numpy_dtype(dtype)),
        scale,
        by_token,
        group_sizes=[2, 0, 4],
    )
    assert_quantised(*found, wanted)
    found = ours("swiglu_quant", sums, scale, by_token, GAMMA[:16])
    assert_quantised(*found, wanted * GAMMA[:16].astype(float))


def test_geglu(ours):
    gate, up = np.split(X.astype(float), 2, 1)
    opened = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    assert_close(*ours("geglu", X), opened * up, "bf16")


def test_cache_tokens_leaves_the_other_slots_alone(ours):
    new = X.reshape(6, 2, 16), OTHER
    caches = [random_array(n, (10, *x.shape[1:]), "bf16") for n, x in enumerate(new)]
    for found, cache, rows in zip(
        ours("cache_tokens", SLOTS, *new, *caches), caches, new, strict=True
    ):
        cache[SLOTS] = rows
        np.testing.assert_array_equal(found, cache)


def test_a_cache_in_nz(ours):
    cache = random_array(4, (3, 2, 4, 16), "bf16")
    (found,) = ours("cache_tokens", SLOTS, X, key_cache=cache, nz_page_size=4)
    cache[SLOTS // 4, :, SLOTS % 4] = X.reshape(6, 2, 16)
    np.testing.assert_array_equal(found, cache)


@pytest.mark.parametrize("rows", [0, 10])
def test_norm_rope_cache(ours, rows):
    kv, cos, sin = X.astype(np.float32), *(random_array(n, (6, 8), "fp32") for n in (4, 5))
    caches = [random_array(n, (rows or 6, 16), "fp32") for n in (6, 7)]
    slots, given = (SLOTS, caches) if rows else (np.argsort(SLOTS), ())
    found = ours("norm_rope_cache", kv, GAMMA[:16], cos, sin, slots, *given, epsilon=2)
    caches[0][slots] = rms_norm(kv[:, :16], GAMMA[:16], 2)
    caches[1][slots] = ((kv[:, 16::2] + 1j * kv[:, 17::2]) * (cos + 1j * sin)).view(np.float32)
    for cache, wanted in zip(found, caches, strict=True):
        assert_close(cache, wanted, "fp32")


@pytest.mark.parametrize(("op", "given", "keywords", "message"), [
    ("moe_gating", [X], {"k": 33}, "only 32 experts"),
    ("moe_gating", [X, GAMMA[:8]], {"k": 2}, "bias as (32,)"),
    ("moe_permute", [X, OTHER], {}, "chosen must be int32 or int64"),
    ("moe_permute", [X, SLOTS[:, None]], {"routed": 7}, "only 6 copies"),
    ("moe_unpermute", [X, SLOTS[:, None], OTHER], {}, "Make k 1"),
    ("static_quant", [SLOTS[None], GAMMA, OFFSET], {}, "x must be fp16"),
    ("rms_norm_quant", [X, GAMMA], {"offset": OFFSET}, "offset needs a scale"),
    ("swiglu_quant", [X[:, :31]], {}, "31 columns, which is odd"),
    ("grouped_swiglu_quant", [X, X[None], GAMMA, GAMMA], {"group_sizes": [6]}, "must be int8"),
    ("geglu", [X[:, :31]], {}, "Make it even"),
    ("cache_tokens", [SLOTS[:5], X], {}, "must be [5, ...]"),
    ("cache_tokens", [SLOTS, X], {"key_cache": X[:, :8]}, "must be bf16 [slots, 32]"),
    ("norm_rope_cache", [X, GAMMA, X, X, SLOTS], {}, "Leave an even number"),
])  # fmt: skip
def test_bad_operands_are_named(op, given, keywords, message):
    assert op in sim.op_names()
    (finding,) = sim.check(op, *given, **keywords, force=True).findings
    assert message in finding.message
