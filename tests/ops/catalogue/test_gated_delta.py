"""The kernels of a gated-delta layer, against plain NumPy."""

import numpy as np
import pytest
from support import PRODUCTS, assert_close, problem_of, random_array

import ascendsim as sim
from ascendsim.ops.ir.cube import capacities

ON_BOTH = pytest.mark.parametrize("device", ["a2", "950dt"])
IN_BOTH_MODES = pytest.mark.parametrize("exact", [False, True])
IN_A_MODEL = {"force": True, "cache": "in-model"}


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def silu(x):
    return x / (1 + np.exp(-x))


def operands(batch, tokens, key_heads, heads, keys, values, dtype, state_dtype="fp32", fade=0.2):
    q, k = (random_array(n, (batch, tokens, key_heads, keys), "fp32") for n in (0, 1))
    v = random_array(2, (batch, tokens, heads, values), dtype, -1, 1)
    q, k = ((x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(v.dtype) for x in (q, k + 1))
    g = random_array(3, (batch, tokens, heads), "fp32", -fade, 0)
    beta = random_array(4, (batch, tokens, heads), dtype, 0, 1)
    return q, k, v, g, beta, random_array(5, (batch, heads, values, keys), state_dtype, -1, 1)


def specs(batch, tokens, key_heads=16, heads=32, size=128, state_dtype="fp32"):
    q, v = (sim.spec((batch, tokens, n, size), "bf16") for n in (key_heads, heads))
    g, beta = (sim.spec((batch, tokens, heads), x) for x in ("fp32", "bf16"))
    return q, q, v, g, beta, sim.spec((batch, heads, size, size), state_dtype)


def by_the_rule(*given, scale=None):
    """The results, and the state after each token."""
    q, k, v, g, beta, state = wide(*given)
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
    results, states = [], []
    for n in range(v.shape[1]):
        state = state * np.exp(g[:, n, :, None, None])
        delta = beta[:, n, :, None] * (v[:, n] - np.einsum("bhvk,bhk->bhv", state, k[:, n]))
        state = state + delta[..., None] * k[:, n, :, None]
        results.append(np.einsum("bhvk,bhk->bhv", state, q[:, n]))
        states.append(state)
    return np.stack(results, 1) * (scale or q.shape[3] ** -0.5), np.stack(states, 1)


@ON_BOTH
@IN_BOTH_MODES
@pytest.mark.parametrize(
    ("sizes", "keywords"),
    [
        ((2, 1, 1, 2, 128, 128, "bf16", "bf16"), {}),
        ((2, 3, 2, 4, 24, 40, "fp32"), {"tile": (16,), "scale": 0.5}),
        ((1, 16, 1, 1, 16, 16, "fp32"), {"every_state": True}),
    ],
)
def test_the_recurrent_rule(device, exact, sizes, keywords):
    given = operands(*sizes)
    run = sim.simulate("recurrent_gated_delta_rule", *given, device=device, exact=exact, **keywords)
    results, states = by_the_rule(*given, scale=keywords.get("scale"))
    assert_close(run.outputs[0], results, sizes[6])
    assert_close(run.outputs[1], states if "every_state" in keywords else states[:, -1], sizes[-1])


@ON_BOTH
@IN_BOTH_MODES
@pytest.mark.parametrize(
    "sizes",
    [
        (2, 64 + 64 + 37, 1, 2, 24, 40, "fp32"),
        (1, 70, 1, 1, 128, 128, "bf16", "bf16"),
        (1, 70, 1, 1, 128, 128, "fp32"),
        (1, 1, 1, 1, 8, 8, "fp32"),
        (1, 50, 1, 1, 16, 16, "fp32", "fp32", 20),  # So steep that exp(-sum of g) overflows.
    ],
)
def test_the_rule_in_chunks(device, exact, sizes):
    given = operands(*sizes)
    run = sim.simulate("chunk_gated_delta_rule", *given, device=device, exact=exact)
    results, states = by_the_rule(*given)
    assert_close(run.outputs[0], results, sizes[6], np.abs(results).max())
    assert_close(run.outputs[1], states[:, -1], sizes[6])


@pytest.mark.parametrize("op", ["recurrent_gated_delta_rule", "chunk_gated_delta_rule"])
def test_a_state_is_read_and_written_once(op):
    small, large = (
        sim.simulate(op, *specs(8, 4, state_dtype=x), **IN_A_MODEL) for x in ("bf16", "fp32")
    )
    more_bytes = 8 * 32 * 128 * 128 * 2
    assert large.traffic.gm_read_bytes - small.traffic.gm_read_bytes == more_bytes
    assert large.traffic.gm_write_bytes - small.traffic.gm_write_bytes == more_bytes


@pytest.mark.parametrize("device", PRODUCTS)
def test_prefill_takes_time_in_proportion_to_its_tokens(device):
    short, long = (
        sim.simulate("chunk_gated_delta_rule", *specs(1, n, 4, 8), device=device, **IN_A_MODEL)
        for n in (64_000, 1_024_000)
    )
    assert long.time_us == pytest.approx(16 * short.time_us, rel=0.03)


@ON_BOTH
@pytest.mark.parametrize(("dtype", "state_dtype"), [("bf16", "fp32"), ("fp32", "fp32")])
def test_every_stage_of_prefill_fits_the_core(device, dtype, state_dtype):
    given = operands(1, 128, 1, 1, 128, 128, dtype, state_dtype)
    problem = problem_of("chunk_gated_delta_rule", *given, device=device)
    room = capacities(problem.device) | {"UB": problem.device.memory.ub_usable_bytes}
    for stage in problem.plan().lower().stages:
        for x in (x for x in stage.buffers if x.memory in room):
            assert max(x.addresses) + x.size_bytes <= room[x.memory], x


def test_sequences_take_turns_in_the_scan_and_heads_do_not():
    def time_us(batch, heads):
        given = specs(batch, 4096, 1, heads)
        return sim.simulate("chunk_gated_delta_rule", *given, **IN_A_MODEL).time_us

    assert time_us(4, 1) > 2 * time_us(1, 4)


@ON_BOTH
@IN_BOTH_MODES
@pytest.mark.parametrize(
    ("tokens", "taps", "tile"), [(1, 4, None), (2, 4, None), (41, 4, None), (9, 3, (1, 16))]
)
def test_causal_conv1d(device, exact, tokens, taps, tile):
    shapes = (2, tokens, 40), (taps, 40), (2, taps - 1, 40), *[(40,)] * bool(tile)
    given = [random_array(n, shape, "fp32", -1, 1) for n, shape in enumerate(shapes)]
    run = sim.simulate("causal_conv1d", *given, device=device, exact=exact, tile=tile)
    x, weight, state, *bias = wide(*given)
    rows = np.concatenate([state, x], 1)
    windows = np.lib.stride_tricks.sliding_window_view(rows, taps, 1)
    assert_close(run.outputs[0], silu((windows * weight.T).sum(-1) + sum(bias)), "fp32")
    np.testing.assert_array_equal(run.outputs[1], rows[:, 1 - taps :])


@ON_BOTH
@IN_BOTH_MODES
def test_the_gates_and_norms(device, exact):
    options = {"device": device, "exact": exact, **IN_A_MODEL}
    given = [random_array(n, (5, 12), "bf16", -30, 30) for n in (0, 1)]
    given += [random_array(n, (12,), "fp32", -2, 2) for n in (2, 3)]
    g, beta = sim.simulate("delta_gates", *given, **options).outputs
    a, b, a_log, dt_bias = wide(*given)
    assert_close(g, -np.exp(a_log) * np.logaddexp(0, a + dt_bias), "fp32")
    assert_close(beta, 1 / (1 + np.exp(-b)), "bf16")

    given = [random_array(n, x, "fp32") for n, x in enumerate([(5, 3, 24), (5, 3, 24), (24,)])]
    x, gate, gamma = wide(*given)
    squares = np.square(x).sum(-1, keepdims=True)
    normed = sim.simulate("l2_norm", given[0], epsilon=3, **options).output
    assert_close(normed, x / np.sqrt(squares + 3), "fp32")
    gated = sim.simulate("gated_rms_norm", *given, epsilon=3, **options).output
    assert_close(gated, x / np.sqrt(squares / 24 + 3) * gamma * silu(gate), "fp32")


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        ("recurrent_gated_delta_rule", specs(1, 17), "at most 16 tokens"),
        ("chunk_gated_delta_rule", specs(1, 9, 3, 4), "4 heads and k has 3"),
        ("chunk_gated_delta_rule", specs(1, 9, size=256), "heads of at most 128"),
        ("chunk_gated_delta_rule", (*specs(1, 9)[:5], specs(2, 9)[5]), "state as .* Make B 1"),
        ("recurrent_gated_delta_rule", specs(1, 1, state_dtype="int32"), "state must be fp16"),
        ("causal_conv1d", [sim.spec(x, "bf16") for x in [(1, 2, 8), (4, 8), (1, 4, 8)]], "1 3"),
        ("delta_gates", [sim.spec((4, 8), "bf16")] * 4, r"a_log as \[Hv\]"),
        ("gated_rms_norm", [sim.spec(x, "bf16") for x in [(4, 8), (4, 4), (8,)]], "x's shape"),
    ],
)
def test_bad_operands_are_named(op, given, message):
    with pytest.raises(sim.SimError, match=message):
        sim.simulate(op, *given, force=True)
