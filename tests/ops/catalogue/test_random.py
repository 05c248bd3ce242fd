"""uniform and normal, against Philox's published vector and the examples of PyPTO's pages."""

import numpy as np
import pytest
from support import annotated

import ascendsim as sim
from ascendsim import pypto as p

SEEDED = {"key": [1234], "counter": [0, 1], "device": "950pr"}


@pytest.mark.parametrize(("dtype", "bits"), [("fp32", 23), ("fp16", 10), ("bf16", 7)])
def test_uniform_holds_the_low_bits_of_philox(dtype, bits):
    words = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])  # Random123, for zeros.
    got = sim.simulate("uniform", (4,), dtype=dtype, device="950dt").output
    assert got.astype("f8").tolist() == (words % 2**bits / 2**bits).tolist()


def test_the_examples_of_pypto():
    uniform, normal = (sim.simulate(op, (4, 4), **SEEDED).output for op in ("uniform", "normal"))
    assert (uniform[3] == np.float32([0.6877538, 0.24809706, 0.95886254, 0.24039495])).all()
    np.testing.assert_allclose(normal[0], [-0.32364845, 1.8577391, 0.39556974, 0.2311697], 1e-5)


@pytest.mark.parametrize("op", ["uniform", "normal"])
@pytest.mark.parametrize("more", [{"exact": True}, {}, {"force": True}, {"runtime": "pypto"}])
def test_neither_shape_nor_tile_changes_the_sequence(op, more):
    flat = sim.simulate(op, (3 * 5 * 71,), **SEEDED).output
    tiled = sim.simulate(op, (3, 5, 71), tile=(2, 2, 8), **SEEDED, **more).output
    np.testing.assert_array_equal(tiled.ravel(), flat)


def test_normal_is_standard_and_follows_the_high_bits_of_its_key():
    x, y = (
        sim.simulate("normal", (1 << 16,), [key], device="950pr").output for key in (0, 1 << 63)
    )
    assert abs(x.mean()) < 0.02
    assert abs(x.std() - 1) < 0.02
    assert abs(np.mean(x * y)) < 0.02


def test_in_a_kernel():
    def kernel(out):
        p.set_vec_tile_shapes(4, 8)
        out.move(p.uniform([6, 10], [1234], [0, 1], [1], p.DT_FP32) * 2.0)

    out = np.zeros((6, 10), np.float32)
    sim.simulate(p.frontend.jit(annotated(kernel)), out, device="950pr", exact=True)
    np.testing.assert_array_equal(out, 2 * sim.simulate("uniform", (6, 10), **SEEDED).output)


def test_tune_and_compare():
    best = [sim.tune(op, (256, 1024), top=1, **SEEDED).best for op in ("uniform", "normal")]
    assert best[0].time_us < best[1].time_us
    assert "has no normal" in str(sim.compare("normal", (256, 1024)))


def test_bad_keywords():
    with pytest.raises(sim.InputError, match=r"counter must be a list like \[0, 0\]"):
        sim.simulate("uniform", (8,), counter=[1], device="950pr")
    with pytest.raises(sim.RuleError, match="only Philox"):
        sim.simulate("uniform", (8,), alg=[2], device="950pr")
