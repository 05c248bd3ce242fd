"""matmul against float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, codes, devices, modes, random_array, seeds

import ascendsim as sim

sizes = st.tuples(st.integers(1, 100), st.integers(1, 200), st.integers(1, 100))
levels = st.tuples(st.sampled_from([32, 64]), st.integers(1, 3)).map(lambda x: (x[0], x[0] * x[1]))
cube_tiles = st.none() | st.tuples(levels, levels, levels)
batches = st.sampled_from([((), ()), ((), ()), ((3,), (3,)), ((2,), (1,)), ((2, 1), (1, 2))])


@settings(max_examples=100)
@given(
    sizes,
    batches,
    cube_tiles,
    st.sampled_from(["fp16", "bf16", "fp32", "int8"]),
    st.tuples(*[st.booleans()] * 2),
    st.sampled_from(["", "bias", "split_k"]),
    devices,
    modes,
    seeds,
)
def test_values(mkn, batch, tile, dtype, transposed, extra, device, exact, seed):
    m, k, n = mkn
    a, b = (
        random_array(seed, (*batch[0], m, k), dtype),
        random_array(seed + 1, (*batch[1], k, n), dtype),
    )
    wide = "int32" if dtype == "int8" else "fp32"
    expected, keywords = a.astype(np.float64) @ b.astype(np.float64), {}
    if extra == "bias":
        keywords = {"bias": random_array(seed, (n,), wide, -50, 50)}
        expected = expected + keywords["bias"]
    elif extra:
        keywords = {"split_k": True, "out_dtype": wide}
    a, b = (x.swapaxes(-1, -2) if flag else x for x, flag in zip((a, b), transposed, strict=True))
    result = sim.simulate(
        "matmul", a, b, a_trans=transposed[0], b_trans=transposed[1], cube_tile=tile,
        device=device, exact=exact, **keywords,
    )  # fmt: skip
    assert_close(
        result.output, expected, wide if extra == "split_k" or dtype == "int8" else dtype, scale=30
    )


@given(sizes, cube_tiles, st.booleans(), st.sampled_from(["fp16", "bf16"]), devices, modes, seeds)
def test_dequantising(mkn, tile, per_token, out_dtype, device, exact, seed):
    m, k, n = mkn
    a, b = random_array(seed, (m, k), "int8"), random_array(seed + 1, (k, n), "int8")
    bias, scale = (
        random_array(seed, (n,), "int32", -99, 99),
        random_array(seed, (n,), "fp32", 0, 0.01),
    )
    token_scale = random_array(seed + 2, (m,), "fp32", 0, 1) if per_token else None
    expected = (
        (a.astype(np.float64) @ b + bias) * scale * (token_scale[:, None] if per_token else 1)
    )
    result = sim.simulate(
        "matmul", a, b, bias=bias, scale=scale, token_scale=token_scale, out_dtype=out_dtype,
        cube_tile=tile, device=device, exact=exact,
    )  # fmt: skip
    assert_close(result.output, expected, out_dtype)


def test_fp16_accumulates_in_fp32():
    # In fp16 the sum would stall at 2048, where adding 1 changes nothing.
    ones = np.ones((1, 4096), np.float16)
    assert sim.simulate("matmul", ones, ones, b_trans=True).output.item() == 4096


def test_hf32_rounds_the_inputs_to_ten_bits_and_runs_faster():
    a, b = np.float32([[1 + 2**-12]]), np.float32([[1]])
    assert [sim.simulate("matmul", a, b, hf32=x).output.item() for x in (False, True)] == [
        1 + 2**-12,
        1,
    ]
    x = sim.spec((2048, 2048), "fp32")
    plain, fast = (
        sim.simulate("matmul", x, x, hf32=flag, device="950pr").time_us for flag in (False, True)
    )
    assert plain > 5 * fast  # 256 against 2048 MACs a cycle.


def test_vector_cores_finish_blocks_while_the_cube_goes_on():
    a, scale = sim.spec((4096, 4096), "int8"), sim.spec((4096,), "fp32")
    tile = ((128, 128), (128, 512), (256, 256))
    mixed = sim.simulate("matmul", a, a, scale=scale, token_scale=scale, cube_tile=tile)
    plain = sim.simulate("matmul", a, a, cube_tile=tile)
    vector_us = mixed.to_dict()["pipes"]["VECTOR"]["busy_us"]
    assert vector_us > 0
    assert mixed.time_us - plain.time_us < vector_us / 2


def test_each_block_reloads_its_panels():
    a, b = sim.spec((512, 1024), "fp16"), sim.spec((1024, 768), "fp16")

    def read_bytes(m):
        tile = (m, (64, 256), (256, 256))
        return sim.simulate("matmul", a, b, cube_tile=tile).to_dict()["traffic"]["gm_read_bytes"]

    assert read_bytes((64, 64)) == 3 * a.size_bytes + 8 * b.size_bytes
    assert read_bytes((64, 128)) == 3 * a.size_bytes + 4 * b.size_bytes


def test_nz_weights_and_split_k_help_skinny_shapes():
    a, tile = sim.spec((8, 7168), "fp16"), ((16, 16), (128, 256), (32, 32))

    def time_us(layout, **keywords):
        b = sim.spec((7168, 128), "fp16", layout)
        return sim.simulate("matmul", a, b, cube_tile=tile, out_dtype="fp32", **keywords).time_us

    assert time_us("NZ") < 0.9 * time_us("ND")
    assert time_us("ND", split_k=True) < 0.7 * time_us("ND")


@pytest.mark.parametrize(
    ("b", "keywords", "code"),
    [
        (sim.spec((32, 64), "fp16"), {}, "shape"),
        (sim.spec((64, 64), "bf16"), {}, "dtype"),
        (sim.spec((1, 64, 64), "fp16"), {}, "rank"),
        (sim.spec((64, 40), "fp16", "NZ"), {}, "format"),
        (sim.spec((64, 65536), "fp16"), {}, "size"),
        (sim.spec((64, 64), "fp16"), {"split_k": True}, "attr"),
        (sim.spec((64, 64), "fp16"), {"bias": sim.spec((63,), "fp32")}, "broadcast"),
    ],
)
def test_refusals(b, keywords, code):
    verdict = sim.check(
        "matmul", sim.spec((64, 64), "fp16"), b, cube_tile=((64, 64),) * 3, **keywords
    )
    assert (codes(verdict), verdict.suggestion) == ({code}, None)
