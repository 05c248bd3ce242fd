"""The table of op types, the expansions behind it, and the whole time of a profile."""

import json

import numpy as np
import pytest
from support import DATA, command

import ascendsim as sim
from ascendsim.configs.loader import with_figures
from ascendsim.simulator.measured.attributes import parse_given
from ascendsim.simulator.measured.formats import stored_tensors
from ascendsim.simulator.measured.library.table import workload_of
from ascendsim.simulator.measured.replay import predict


def bf16(*shape):
    return sim.spec(shape, "bf16")


Q, X, W, ROWS = bf16(1, 256, 2, 128), bf16(2, 16, 8, 8), bf16(16, 16, 3, 3), bf16(64, 256)
WIDE, LONG = sim.spec((64, 256), "fp32"), sim.spec(64, "int64")


@pytest.mark.parametrize(("kind", "inputs", "output"), [
    ("Add", [WIDE, ROWS], WIDE), ("arange", [], LONG), ("normal", [], ROWS), ("argmax", [ROWS], LONG),
    ("AttentionGrad", [Q] * 4, Q), ("ConvBackpropInput", [X, W], X), ("ConvBackpropFilter", [X, X], W),
    ("MaxPoolGrad", [bf16(2, 16, 4, 4), X], X), ("BatchNormGrad", [X, X], X), ("BatchNormTraining", [X], X),
    ("LayerNormGrad", [ROWS, ROWS, bf16(256)], ROWS), ("GeluGrad", [ROWS, ROWS], ROWS),
])  # fmt: skip
@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_a_type_is_timed(kind, inputs, output, device):
    prediction = predict(workload_of(kind, inputs, [output]), sim.device(device), True)
    assert prediction.time_us, prediction.skipped


def test_silus_gradient_is_its_slope():
    x = np.linspace(-4, 4, 64)
    slope = np.subtract(*((x + h) / (1 + np.exp(-x - h)) for h in (1e-5, -1e-5))) / 2e-5
    ours = sim.simulate("silu_grad", np.ones(64, np.float32), np.float32(x), force=True).output
    assert np.allclose(ours, slope, atol=2e-3)


def test_nz_with_a_stated_block_is_not_read_as_four_axes():
    cells = {
        "inputshapes": "8,4,16,32",
        "inputdatatypes": "INT8",
        "inputformats": "FRACTAL_NZ_C0_32",
    }
    assert stored_tensors(cells, "input")[0].logical == sim.spec((64, 256), "int8", "NZ")


def test_a_total_keeps_what_is_not_simulated():
    report = json.loads(command("replay", DATA / "kernel_details.csv", "--json").stdout)
    assert report["whole"][0]["kept_us"] == {"not modelled": 8 + 50 + 74, "collectives": 100}
    assert report["core_time"]["covered_share"] == pytest.approx(268 / 400)


def test_an_attribute_that_cannot_be_read_is_refused():
    with pytest.raises(sim.InputError, match="Write it like causal=false"):
        parse_given("causal=maybe")


def test_attentions_gradient_is_the_textbooks():
    q, k, v, dy = np.random.default_rng(0).normal(size=(4, 40, 16)).astype(np.float32)
    scores = np.where(np.tri(40), q @ k.T / 4, -np.inf)
    log = np.log(np.exp(scores).sum(1, keepdims=True))
    p = np.exp(scores - log)
    ds = p * (dy @ v.T - (dy * (p @ v)).sum(1, keepdims=True)) / 4
    given = (np.float32(x)[None, :, None] for x in (q, k, v, dy, p @ v, log))
    ours = sim.simulate("attention_grad", *given, causal=True, force=True).outputs
    for found, wanted in zip(ours, (ds @ k, ds.T @ q, p.T @ dy), strict=True):
        assert np.allclose(found[0, :, 0], wanted, atol=1e-3)


@pytest.mark.parametrize("op", ["conv_input_grad", "conv_weight_grad"])
def test_a_gradient_of_conv_is_its_adjoint(op):
    rng = np.random.default_rng(0)
    x, w, dy = (np.float32(rng.normal(size=s)) for s in ((2, 3, 8, 8), (5, 3, 3, 3), (2, 5, 4, 4)))
    how = {"strides": (2, 2), "paddings": (1,) * 4, "dilations": (1, 1), "groups": 1, "force": True}
    of, other = (x, w) if op == "conv_input_grad" else (w, x)
    gradient = sim.simulate(op, dy, other, shape=of.shape, **how).output
    y = sim.simulate("conv", x, w, **how).output
    assert (gradient * of).sum() == pytest.approx((y * dy).sum(), rel=1e-3)


def test_gating_waits_for_the_scalar_unit_three_times_a_token():
    tokens, a2 = 48 * 1000, sim.device("a2")
    workload = workload_of("MoeGatingTopK", [bf16(tokens, 256)], [bf16(tokens, 8)])
    unhindered = with_figures(a2, {"vector.scalar_read_ns": 0}, "a test")
    waited_us = predict(workload, a2, True).time_us - predict(workload, unhindered, True).time_us
    assert waited_us == pytest.approx(3 * a2.vector.scalar_read_ns, rel=0.1)  # 1,000 tokens a core.


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_swiglu_quant_finds_its_groups(dtype):
    inputs, codes = [bf16(64, 512), None, None, sim.spec(4, dtype)], sim.spec((64, 256), "int8")
    workload = workload_of("SwiGluQuant", inputs, [codes], {"routed_share": 0.25})
    assert workload.operands[0].shape == (16, 512)


def test_both_kinds_of_fp4_are_read():
    cells = {"inputshapes": "64,64;64,64", "inputdatatypes": "DT_FLOAT4_E1M2;DT_FLOAT4_E2M1"}
    assert [x.logical.size_bytes for x in stored_tensors(cells, "input")] == [64 * 64 // 2] * 2
