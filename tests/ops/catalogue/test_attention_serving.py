"""Attention's mask, window and quantised cache."""

import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim
from ascendsim.simulator.measured.library.table import workload_of

EVERY_WAY = pytest.mark.parametrize(
    ("device", "exact"), [("a2", False), ("a2", True), ("950dt", False), ("950dt", True)]
)
SMALL_TILE = ((32, 32), (16, 16), (32, 32))


def normal(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def expected(q, k, v, hidden):
    """`hidden` broadcasts to [B, H, Sq, Skv]."""
    k, v = (x.astype(np.float64).repeat(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q.astype(np.float64), k) / q.shape[3] ** 0.5
    weights = np.exp(scores) * ~np.asarray(hidden, bool)
    weights /= weights.sum(-1, keepdims=True).clip(1e-300)
    return np.einsum("bhqk,bkhd->bqhd", weights, v)


def outside_window(queries, keys, window, lengths):
    last = np.reshape(lengths, (-1, 1, 1, 1)) - queries + np.arange(queries)[:, None]
    return (np.arange(keys) > last) | (np.arange(keys) <= last - window)


def assert_near(result, wanted, atol=4e-3):
    np.testing.assert_allclose(result.output.astype(np.float64), wanted, atol=atol)


def timed(q, k, dtype="bf16", device="a2", **keywords):
    q, k = sim.spec(q, "bf16"), sim.spec(k, dtype)
    return sim.simulate("attention", q, k, k, device=device, force=True, **keywords)


@EVERY_WAY
@pytest.mark.parametrize("shape", [(2, 4, 21, 70), (21, 70), (2, 1, 1, 70), (4, 21, 1)])
def test_a_mask_hides_keys(shape, device, exact):
    q, k, v = normal(2, 21, 4, 16), normal(2, 70, 2, 16, seed=1), normal(2, 70, 2, 16, seed=2)
    mask, lengths = normal(*shape) > 0, [50, 70]
    result = sim.simulate(
        "attention", q, k, v, mask, kv_lengths=lengths, causal=True, cube_tile=SMALL_TILE,
        device=device, exact=exact,
    )  # fmt: skip
    assert_near(result, expected(q, k, v, mask | outside_window(21, 70, 70, lengths)))


@EVERY_WAY
@pytest.mark.parametrize(("queries", "window", "heads"), [(60, 17, 3), (1, 130, 4), (40, 1, 2)])
def test_a_window_holds_the_last_keys(queries, window, heads, device, exact):
    q, k, v = normal(2, queries, heads, 16), normal(2, 150, 1, 16), normal(2, 150, 1, 16, seed=2)
    mask, lengths = (normal(queries, 150) > 1).astype(np.uint8), [55, 150]
    result = sim.simulate(
        "attention", q, k, v, mask=mask, window=window, causal=True, kv_lengths=lengths,
        cube_tile=SMALL_TILE, device=device, exact=exact,
    )  # fmt: skip
    assert_near(result, expected(q, k, v, mask | outside_window(queries, 150, window, lengths)))


@EVERY_WAY
@pytest.mark.parametrize(("queries", "latent"), [(1, False), (5, False), (20, False), (2, True)])
def test_a_quantised_cache_is_scaled_by_channel(queries, latent, device, exact):
    codes = ml_dtypes.float8_e4m3fn if device == "950dt" and queries > 2 else np.int8
    q = normal(2, queries, 8, 48)
    k, v = ((30 * normal(2, 200, 2, 48, seed=n)).clip(-127, 127).astype(codes) for n in (1, 2))
    k_scale, v_scale = (0.02 + np.abs(normal(2, 48, dtype=np.float32, seed=n)) / 60 for n in (3, 4))
    given = {"value_size": 32} if latent else {"v": v, "v_scale": v_scale}
    result = sim.simulate(
        "attention", q, k, k_scale=k_scale, causal=True, device=device, exact=exact,
        cube_tile=((32, 32), (32, 32), (48, 48)), **given,
    )  # fmt: skip
    keys = k.astype(np.float32) * k_scale
    values = keys[..., :32] if latent else v.astype(np.float32) * v_scale
    assert_near(result, expected(q, keys, values, outside_window(queries, 200, 200, [200])))


@EVERY_WAY
def test_rounded_queries_are_quicker_and_less_exact(device, exact):
    codes, bound = (ml_dtypes.float8_e4m3fn, 0.05) if device == "950dt" else (np.int8, 0.02)
    q, k = normal(2, 2, 8, 48), (30 * normal(2, 200, 1, 48, seed=1)).clip(-127, 127).astype(codes)
    k_scale, keys = np.full((1, 48), 1 / 30, np.float32), k.astype(np.float32) / 30
    result = sim.simulate(
        "attention",
        q,
        k,
        k_scale=k_scale,
        value_size=32,
        round_queries=True,
        device=device,
        exact=exact,
    )
    wanted = expected(q, keys, keys[..., :32], False)
    assert np.linalg.norm(result.output.astype(np.float32) - wanted) < bound * np.linalg.norm(
        wanted
    )
    q, k = sim.spec((64, 2, 128, 576), "bf16"), sim.spec((64, 4096, 1, 576), codes)
    rounded, wide = (
        sim.simulate("attention", q, k, value_size=512, round_queries=x, device=device)
        for x in (True, False)
    )
    assert rounded.time_us < wide.time_us


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("latent", [False, True])
def test_rounded_queries_take_long_steps_through_the_workspace(latent, exact):
    q = normal(2, 3, 30, 576)  # Rows of several sizes, which the vector cores take in slices.
    q *= np.geomspace(0.1, 1, 30).astype(q.dtype)[:, None]
    k, v = ((30 * normal(2, 700, 1, n, seed=n)).clip(-127, 127).astype(np.int8) for n in (576, 512))
    k_scale, v_scale = (0.02 + np.abs(normal(1, n, dtype=np.float32)) / 60 for n in (576, 512))
    given = {"value_size": 512} if latent else {"v": v, "v_scale": v_scale}
    result = sim.simulate(
        "attention", q, k, k_scale=k_scale, causal=True, round_queries=True, exact=exact, cores=2,
        cube_tile=((64, 64), (192, 192), (128, 512)), **given,
    )  # fmt: skip
    keys = k.astype(np.float32) * k_scale
    values = keys[..., :512] if latent else v.astype(np.float32) * v_scale
    wanted = expected(q, keys, values, outside_window(3, 700, 700, [700]))
    # The weights are rounded to 127ths of a step's peak, so the small ones are a few percent off.
    misses = np.linalg.norm(result.output.astype(np.float32) - wanted, axis=-1)
    assert (misses < 0.06 * np.linalg.norm(wanted, axis=-1)).all()


@pytest.mark.parametrize("heads", [16, 32, 128])
def test_a_latent_cache_of_int8_is_read_sooner_than_a_wide_one(heads):
    def time_us(dtype):
        q, k = sim.spec((48, 2, heads, 576), "bf16"), sim.spec((48, 4096, 1, 576), dtype)
        how = {"value_size": 512, "round_queries": dtype == "int8", "cache": "in-model"}
        return sim.simulate("attention", q, k, causal=True, device="a3", **how).time_us

    assert time_us("int8") < 0.8 * time_us("bf16")


@pytest.mark.parametrize("device", ["a2", "950dt"])
def test_a_core_keeps_the_state_of_one_tile_while_it_begins_the_next(device):
    q, k, v = (normal(2, 64, 2, 16, seed=n) for n in range(3))
    result = sim.simulate(
        "attention", q, k, v, cube_tile=SMALL_TILE, cores=1, device=device, exact=True
    )
    assert_near(result, expected(q, k, v, False))


def test_time_follows_the_pairs_in_the_window():
    def windowed_us(queries, keys):
        return timed((8, queries, 8, 128), (8, keys, 2, 128), causal=True, window=1024).time_us

    assert windowed_us(16384, 16384) == pytest.approx(2 * windowed_us(8192, 8192), rel=0.1)
    assert windowed_us(1, 100_000) == pytest.approx(windowed_us(1, 1024), rel=0.05)


def test_a_mask_is_read():
    shapes, mask = ((1, 512, 4, 64),) * 2, sim.spec((4, 512, 512), "bool")
    plain, masked = (
        timed(*shapes, cube_tile=SMALL_TILE),
        timed(*shapes, cube_tile=SMALL_TILE, mask=mask),
    )
    assert masked.traffic.gm_read_bytes - plain.traffic.gm_read_bytes == 4 * 512 * 512
    assert masked.time_us > plain.time_us


@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_decoding_over_an_int8_cache_is_faster(device):
    wide, narrow = (
        timed((64, 1, 32, 128), (64, 8192, 8, 128), x, device) for x in ("bf16", "int8")
    )
    assert 0.48 < narrow.time_us / wide.time_us < 0.8


@pytest.mark.parametrize(
    ("dtype", "keywords", "message"),
    [
        ("bf16", {"window": 4}, "Give causal=True"),
        ("bf16", {"mask": sim.spec((8, 9), "bool")}, "must broadcast to"),
        ("bf16", {"mask": sim.spec((8, 8), "fp16")}, "bool or uint8"),
        ("bf16", {"k_scale": sim.spec((1, 16), "fp32")}, "Leave it out"),
        ("int8", {"v_scale": sim.spec(16, "fp32")}, "each head and channel"),
        ("fp8e4m3", {}, "Choose a 950"),
        ("uint8", {}, "share a dtype"),
    ],
)
def test_bad_input_is_explained(dtype, keywords, message):
    with pytest.raises(sim.SimError, match=message):
        timed((1, 8, 2, 16), (1, 8, 1, 16), dtype, **keywords)


def read_as_row(kernel_type, *inputs):
    specs = [sim.spec(*x) for x in inputs]
    workload = workload_of(kernel_type, specs, specs[:1])
    return workload.operands, dict(workload.keywords)


def test_a_profiles_int8_cache_stays_at_8_bits():
    cache = (4, 2, 512, 128), "int8"
    operands, _ = read_as_row("IncreFlashAttention", ((4, 8, 1, 128), "bf16"), cache, cache)
    assert [x.dtype for x in operands] == ["bf16", "int8", "int8"]


def test_a_mask_over_fewer_keys_than_queries_is_not_causal():
    q, k, mask = ((2, 8, 4096, 64), "fp16"), ((2, 8, 77, 64), "fp16"), ((4096, 77), "bool")
    _, keywords = read_as_row("PromptFlashAttention", q, k, k, mask)
    assert keywords == {"causal": False, "mask": sim.spec(*mask)}


def test_the_plain_rule_takes_a_mask():
    q, mask = ((2, 64, 8, 64), "fp16"), ((2, 1, 64, 64), "bool")
    assert read_as_row("Attention", q, q, q, mask)[1]["mask"] == sim.spec(*mask)
