"""`where` with a uint8 condition, which has a bit for each element."""

import json
from contextvars import copy_context

import numpy as np
import pytest
from support import DATA, annotated

import ascendsim as sim
from ascendsim import pypto as p
from ascendsim.host.scripts import check_script

VERDICTS = [json.loads(x) for x in (DATA / "where_verdicts.jsonl").read_text().splitlines()]
_rng = np.random.default_rng(0)
MASK = _rng.integers(0, 256, (20, 13), np.uint8)
X, Y = _rng.standard_normal((2, 20, 104), np.float32)


def bits(mask):
    return np.unpackbits(mask, axis=-1, bitorder="little")


@pytest.mark.parametrize("case", VERDICTS, ids=lambda case: case["id"])
def test_the_verdict_is_the_real_compilers(case, tmp_path):
    pytest.importorskip("torch")
    (script := tmp_path / "case.py").write_text(case["script"])
    assert copy_context().run(check_script, script, (), "a2", {}).compiles == case["compiles"]


def test_a_lone_op_takes_a_bit_for_each_element_and_not_a_byte():
    data = [sim.spec((256, 384), "fp32")] * 2
    packed, unpacked = (sim.spec((256, n), "uint8") for n in (48, 384))
    verdict = sim.check("where", packed, *data, tile=(32, 128))
    assert (verdict.ok, verdict.compiles, verdict.findings) == (True, True, ())
    verdict = sim.check("where", unpacked, *data, tile=(32, 128))
    assert (verdict.ok, verdict.compiles) == (False, False)
    assert "need 48 bytes" in verdict.findings[0].message
    verdict = sim.check("where", packed, *data, tile=(32, 100))
    assert not verdict.compiles
    assert sim.check("where", packed, *data, tile=verdict.suggestion).compiles


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", ["a2", "950pr"])
@pytest.mark.parametrize("how", [
    {}, {"tile": (8, 40)}, {"tile": (8, 40), "runtime": "pypto"}, {"force": True},
    {"tile": (3, 20), "force": True},
])  # fmt: skip
@pytest.mark.parametrize(("mask", "x", "y"), [
    (MASK, X, Y), (MASK[:1], X, Y[:, :1]), (MASK, X[:1], 2.0), (MASK, 1.0, 0.0),
    (MASK, X[:, :1], Y[:, :1]), (MASK[:, :1], X[:, :8], Y[:, :8]), (MASK, np.float16(X), np.float16(Y)),
])  # fmt: skip
def test_the_lowest_bit_is_the_first_element(mask, x, y, how, device, exact):
    result = sim.simulate("where", mask, x, y, device=device, exact=exact, **how)
    np.testing.assert_array_equal(result.output, np.where(bits(mask), x, y))


def test_a_single_byte_is_repeated_along_its_row():
    result = sim.simulate("where", MASK[:, :1], X, Y)
    np.testing.assert_array_equal(result.output, np.where(np.tile(bits(MASK[:, :1]), 13), X, Y))


def test_only_the_packed_bytes_are_read():
    data = [sim.spec((256, 2048), "fp32")] * 2
    traffic = sim.simulate("where", sim.spec((256, 256), "uint8"), *data).traffic
    assert traffic.gm_read_bytes == 256 * (256 + 2 * 2048 * 4)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "mask_bytes"),
    [(20, 104, 13), (5, 104, 13), (20, 50, 13), (7, 13, 2), (20, 104, 3), (20, 104, 1), (3, 5, 13),
     (20, 1, 13), (0, 104, 13), (20, 0, 13), (20, 104, 0)],
)  # fmt: skip
@pytest.mark.parametrize("scalars", [False, True])
def test_a_kernel_selects_as_far_as_bits_and_data_are_valid(
    scalars, rows, columns, mask_bytes, exact
):
    @p.jit
    @annotated
    def select(mask, x, y, out):
        p.set_vec_tile_shapes(8, 32)
        mask = p.view(mask, [20, 13], [0, 0], valid_shape=[rows, mask_bytes])
        x, y = (p.view(z, [20, 104], [0, 0], valid_shape=[rows, columns]) for z in (x, y))
        chosen = p.where(mask, 1.0, 2.0) if scalars else p.where(mask, x * 2.0, y)
        p.assemble(chosen + 1.0, [0, 0], out)

    out, wanted = np.zeros_like(X), np.zeros_like(X)
    sim.simulate(select, MASK, X, Y, out, exact=exact)
    valid = np.s_[:rows, : 8 * mask_bytes if scalars else min(columns, 8 * mask_bytes)]
    wanted[valid] = 1 + np.where(bits(MASK), *((1, 2) if scalars else (X * 2, Y)))[valid]
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_a_loop_selects_from_a_product_by_a_mask_that_it_computes(device, exact):
    @p.jit
    @annotated
    def select(mask, x, w, out):
        p.set_vec_tile_shapes(16, 32)
        p.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
        for i in p.loop(3):
            own = p.clone(p.view(mask, [32, 8], [i * 32, 0]))
            product = p.matmul(p.view(x, [32, 32], [i * 32, 0]), w, p.DT_FP32)
            p.assemble(p.where(own, product, 0.0), [i * 32, 0], out)

    rng = np.random.default_rng(1)
    mask, out = rng.integers(0, 256, (96, 8), np.uint8), np.zeros((96, 64), np.float32)
    x, w = (np.float32(rng.integers(-4, 5, shape)) for shape in ((96, 32), (32, 64)))
    sim.simulate(select, mask, x, w, out, device=device, exact=exact)
    np.testing.assert_array_equal(out, bits(mask) * (x @ w))


def test_two_elements_give_the_result_their_dtype():
    @p.jit
    @annotated
    def select(mask, out):
        p.set_vec_tile_shapes(8, 32)
        out[:] = p.where(mask, p.Element(p.DT_INT16, 3), p.Element(p.DT_INT16, -4))

    sim.simulate(select, MASK, out := np.zeros(X.shape, np.int16))
    np.testing.assert_array_equal(out, np.where(bits(MASK), 3, -4))
