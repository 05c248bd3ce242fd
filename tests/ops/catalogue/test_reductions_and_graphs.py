"""Reductions and fused graphs against float64 NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, devices, modes, random_array, seeds, shapes_with_tiles

import ascendsim as sim

REDUCTIONS = {"sum": np.sum, "amax": np.max, "amin": np.min, "prod": np.prod, "mean": np.mean}
floats = st.sampled_from(["fp32", "fp16", "bf16"])
erf = np.vectorize(math.erf)


@pytest.mark.parametrize("op", REDUCTIONS)
@settings(max_examples=40)
@given(shapes_with_tiles(last_unit=16), devices, modes, seeds, st.booleans(), st.data())
def test_reductions(op, case, device, exact, seed, keepdim, data):
    shape, tile = case
    dtype = data.draw(
        st.sampled_from(
            ["fp32", "fp32" if op == "prod" else "bf16", "fp32" if op == "mean" else "int32"]
        )
    )
    dims = data.draw(st.none() | st.sets(st.integers(-len(shape), -1), min_size=1).map(tuple))
    x = random_array(
        seed, shape, dtype, *((0.99, 1.01) if op == "prod" and dtype == "fp32" else (-3, 3))
    )
    expected = REDUCTIONS[op](
        x if dtype == "int32" else x.astype(np.float64), dims, keepdims=keepdim
    )
    tile = data.draw(st.sampled_from([tile, tile, None]))
    result = sim.simulate(op, x, dim=dims, keepdim=keepdim, device=device, tile=tile, exact=exact)
    assert_close(
        result.output, expected.astype(np.int32) if dtype == "int32" else expected, dtype, scale=8
    )


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def rms_norm(x, epsilon=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def silu(x):
    return x / (1 + np.exp(-x))


# By name: the op, its operands among x, y (like x) and g, b (a row), its keywords and its value.
GRAPHS = {
    "softmax": ("softmax", "x", {}, lambda x: softmax(x, -1)),
    "softmax down": ("softmax", "x", {"dim": 0}, lambda x: softmax(x, 0)),
    "rms_norm": ("rms_norm", "xg", {}, lambda x, g: rms_norm(x) * g),
    "bare rms_norm": ("rms_norm", "x", {"epsilon": 0.5}, lambda x: rms_norm(x, 0.5)),
    "add_rms_norm": ("add_rms_norm", "xyg", {}, lambda x, y, g: rms_norm(x + y) * g),
    "layer_norm": ("layer_norm", "xgb", {}, lambda x, g, b: rms_norm(x - x.mean(-1, keepdims=True), 1e-5) * g + b),
    "sigmoid": ("sigmoid", "x", {}, lambda x: 1 / (1 + np.exp(-x))),
    "silu": ("silu", "x", {}, silu),
    "gelu": ("gelu", "x", {}, lambda x: x / 2 * (1 + erf(x / 2**0.5))),
    "tanh gelu": ("gelu", "x", {"approximate": "tanh"}, lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
}  # fmt: skip


def run_graph(name, shape, dtype, seed, **options):
    op, operands, keywords, reference = GRAPHS[name]
    arrays = [
        random_array(seed + n, shape if x in "xy" else shape[-1:], dtype)
        for n, x in enumerate(operands)
    ]
    result = sim.simulate(op, *arrays, **keywords, **options)
    assert_close(result.output, reference(*(x.astype(np.float64) for x in arrays)), dtype, scale=4)
    return result


@pytest.mark.parametrize("name", GRAPHS)
@settings(max_examples=15)
@given(shapes_with_tiles(last_unit=16), floats, devices, modes, seeds)
def test_graphs(name, case, dtype, device, exact, seed):
    run_graph(name, case[0], dtype, seed, device=device, tile=case[1], exact=exact)


@pytest.mark.parametrize("name", ["softmax", "add_rms_norm", "layer_norm"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("tile", [None, (1, 12000)])
def test_rows_longer_than_ub(name, exact, tile):
    result = run_graph(name, (3, 150_001), "fp32", 0, exact=exact, tile=tile)
    assert "spill" in " ".join(result.to_dict()["notes"])


@given(shapes_with_tiles(), floats, devices, modes, seeds, st.data())
def test_swiglu(case, dtype, device, exact, seed, data):
    axis = data.draw(st.integers(0, len(case[0]) - 1))
    gate, up = random_array(seed, case[0], dtype), random_array(seed + 1, case[0], dtype)
    result = sim.simulate(
        "swiglu",
        np.concatenate([gate, up], axis),
        dim=axis,
        device=device,
        tile=case[1],
        exact=exact,
    )
    assert_close(result.output, silu(gate.astype(np.float64)) * up.astype(np.float64), dtype)


def test_add_rms_norm_also_gives_the_sum():
    x, y = random_array(0, (5, 40), "fp32"), random_array(1, (5, 40), "fp32")
    np.testing.assert_array_equal(sim.simulate("add_rms_norm", x, y).outputs[1], x + y)


def moved_bytes(op, *operands, **keywords):
    traffic = sim.simulate(op, *operands, tile=(4, 1024), **keywords).to_dict()["traffic"]
    return traffic["gm_read_bytes"] + traffic["gm_write_bytes"]


def test_a_fused_chain_moves_its_input_and_output_only():
    x, row = sim.spec((256, 1024), "fp32"), sim.spec((256, 1), "fp32")
    apart = moved_bytes("amax", x, dim=-1) + moved_bytes("sub", x, row) + moved_bytes("exp", x)
    apart += moved_bytes("sum", x, dim=-1) + moved_bytes("div", x, row)
    assert moved_bytes("softmax", x) == 2 * 256 * 1024 * 4 < apart


@pytest.mark.parametrize("exact", [False, True])
def test_what_does_not_fit_spills_and_the_report_says_so(exact):
    # Each op holds two 96 KiB tiles, which the compiler accepts, but silu keeps x alive as well.
    result = run_graph("tanh gelu", (48, 1024), "bf16", 0, tile=(24, 1024), exact=exact).to_dict()
    assert "spill" in result["notes"][0]
    assert result["traffic"]["gm_write_bytes"] > 48 * 1024 * 2
    assert result["memory"]["UB"]["peak_bytes"] <= 196608


def test_a_long_reduction_uses_the_idle_cores():
    x = sim.spec((2, 1 << 22), "fp32")
    spread, alone = (sim.simulate("sum", x, dim=-1, tile=(1, 8192), cores=n) for n in (None, 2))
    assert spread.to_dict()["cores"]["used"] == 48
    assert spread.time_us < alone.time_us / 3


def softmax_of(x):
    weights = np.exp(x - x.max(0))
    return weights / weights.sum(0)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", ["a2", "950pr"])
@pytest.mark.parametrize(
    ("op", "reference", "dtype"),
    [("argmax", lambda x: x.argmax(0), "int32"), ("softmax", softmax_of, "fp32"), ("var", lambda x: x.var(0, ddof=1), "fp32")],
)  # fmt: skip
def test_rows_that_are_read_twice_are_split_over_idle_cores(op, reference, dtype, device, exact):
    x = random_array(0, (2500, 137), "fp32").round(1)  # With ties, of which the first counts.
    result = sim.simulate(op, x, dim=0, tile=(48, 128), device=device, exact=exact)
    assert_close(result.output, reference(x.astype(np.float64)), dtype)
    assert result.to_dict()["cores"]["used"] > 30


def test_one_more_column_does_not_triple_an_argmax():
    even, odd = (sim.simulate("argmax", sim.spec((2048, n), "fp32"), dim=0) for n in (1024, 1025))
    assert odd.time_us < 1.5 * even.time_us
