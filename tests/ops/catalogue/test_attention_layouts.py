"""Attention on operands in each of the library's layouts."""

import re

import numpy as np
import pytest
from test_attention import assert_near, normal, softmax_attention, specs, timed

import ascendsim as sim

LAYOUTS = ["BSND", "BNSD", "BSH", "SBH"]


def laid(x, layout):
    """From [B, S, N, D]."""
    x = x.swapaxes(1, 2) if layout == "BNSD" else x.swapaxes(0, 1) if layout == "SBH" else x
    return np.ascontiguousarray(x.reshape(*x.shape[:2], -1) if "H" in layout else x)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("layout", [*LAYOUTS, "BNSD_BSND"])
@pytest.mark.parametrize(("queries", "keys", "kv_heads"), [(33, 70, 2), (1, 3000, 1)])
def test_values_are_the_same_in_every_layout(queries, keys, kv_heads, layout, exact):
    q = normal(2, queries, 4, 32)
    k, v = normal(2, keys, kv_heads, 32, seed=1), normal(2, keys, kv_heads, 16, seed=2)
    how = {"causal": True, "kv_lengths": [keys - 9, keys]}
    given = (laid(x, layout[:4]) for x in (q, k, v))
    result = sim.simulate("attention", *given, layout=layout, num_heads=4, exact=exact, **how)
    assert_near(result.output, laid(softmax_attention(q, k, v, **how), layout[-4:]))


@pytest.mark.parametrize("layout", ["BNSD", "BSH"])
def test_a_paged_cache_has_the_layout_too(layout):
    q, k, v = normal(2, 1, 4, 32), normal(6, 16, 2, 32, seed=1), normal(6, 16, 2, 32, seed=2)
    table = [[4, 0, 2], [5, 1, 3]]
    given = (laid(x, layout) for x in (q, k, v))
    how = {"layout": layout, "num_heads": 4, "page_size": 16, "block_table": table}
    keys, values = (x[table].reshape(2, 48, 2, 32) for x in (k, v))
    wanted = laid(softmax_attention(q, keys, values), layout)
    assert_near(sim.simulate("attention", *given, **how).output, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_is_the_textbooks_in_every_layout(layout):
    q, k, v, dy = np.random.default_rng(0).normal(size=(4, 2, 3, 40, 16))  # Each is [B, N, S, D].
    scores = q @ k.swapaxes(2, 3) / 4
    log = np.log(np.exp(scores).sum(-1, keepdims=True))
    weights = np.exp(scores - log)
    y = weights @ v
    ds = weights * (dy @ v.swapaxes(2, 3) - (dy * y).sum(-1, keepdims=True)) / 4
    given = (laid(np.float32(x).swapaxes(1, 2), layout) for x in (q, k, v, dy, y, log))
    result = sim.simulate("attention_grad", *given, layout=layout, num_heads=3, force=True)
    gradients = ds @ k, ds.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
    for found, wanted in zip(result.outputs, gradients, strict=True):
        assert_near(found, laid(wanted.swapaxes(1, 2), layout), 1e-3)
    assert (
        f"layout={layout}: batch 2, heads 3, tokens 40, head size 16"
        in result.to_dict()["notes"][0]
    )


def test_heads_first_does_the_same_work_as_tokens_first():
    by_token = timed(*[(1, 4096, 32, 128)] * 2)
    by_head = timed(*[(1, 32, 4096, 128)] * 2, layout="BNSD")
    assert by_head.pipes["CUBE"].busy_us == pytest.approx(by_token.pipes["CUBE"].busy_us)
    # With tokens first, each head of 256 B is a burst of its own, and a burst costs 41 B more.
    assert 1 <= by_token.time_us / by_head.time_us <= 1 + 41 / 256


def test_a_heads_keys_are_one_long_burst_only_with_heads_first():
    by_token = timed((8, 1, 32, 32), (8, 4096, 32, 32))
    by_head = timed((8, 32, 1, 32), (8, 32, 4096, 32), layout="BNSD")
    assert by_head.time_us < 0.9 * by_token.time_us


def test_every_report_says_how_the_axes_were_read():
    operands = specs((2, 32, 128, 64), (2, 16, 64, 64))
    said = "layout=BSND: batch 2, heads 128, tokens 32, head size 64. The keys have heads 64, tokens 16."
    refused = sim.check("attention", *operands, kv_lengths=[99])
    assert not refused.ok
    for report in (
        sim.simulate("attention", *operands),
        sim.check("attention", *operands),
        sim.compare("attention", *operands),
        refused,
    ):
        assert said in " ".join(str(report).split())
        assert said in str(report.to_dict()["notes"])


def test_the_library_takes_256_heads_and_no_more():
    assert timed(*[(1, 16, 256, 16)] * 2).time_us
    with pytest.raises(sim.RuleError, match="257 heads"):
        timed(*[(1, 16, 257, 16)] * 2)
    x, log = sim.spec((1, 32, 4096, 128), "bf16"), sim.spec((1, 32, 4096, 1), "fp32")
    (finding,) = sim.check("attention_grad", x, x, x, x, x, log).findings[:1]
    assert "give layout=BNSD" in finding.message


@pytest.mark.parametrize(("q_shape", "kv_shape", "keywords", "words"), [
    ((1, 32, 4096, 128), (1, 32, 4096, 128), {}, "at most 256.* give layout=BNSD"),
    ((1, 32, 1, 128), (1, 8, 200, 128), {}, "multiple of k's 200.* give layout=BNSD"),
    ((1, 4096, 32, 128), (1, 4096, 32, 128), {"layout": "BNSD"}, "give layout=BSND"),
    ((1, 8, 64, 32), (1, 8, 64, 32), {"num_heads": 8}, "num_heads is 8, and q has 64"),
    ((1, 64, 256), (1, 64, 256), {}, "BSH and SBH have 3"),
    ((1, 64, 256), (1, 64, 256), {"layout": "BSH"}, "Give num_heads"),
    ((1, 64, 256), (1, 64, 256), {"layout": "BSH", "num_heads": 3}, "3 equal heads"),
    ((1, 64, 256), (1, 64, 96), {"layout": "BSH", "num_heads": 4}, "whole heads of q's size, 64"),
    ((1, 1, 64), (16, 4, 64), {"layout": "SBH", "num_heads": 1, "page_size": 16, "block_table": [[0]]}, "has no pages"),
])  # fmt: skip
def test_a_refusal_names_the_likely_mend(q_shape, kv_shape, keywords, words):
    with pytest.raises(sim.RuleError) as refusal:
        timed(q_shape, kv_shape, **keywords)
    assert re.search(words, " ".join(x.message for x in refusal.value.verdict.findings))
