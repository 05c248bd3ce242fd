"""Casts and moves of fp8, hf8, fp4 and int4, against ml_dtypes and the formats' definitions."""

import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim
from ascendsim.cli.operands import parse_operands, save_arrays
from ascendsim.configs.dtypes import parse_dtype

E4M3, E5M2, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
BF16, HF8 = ml_dtypes.bfloat16, parse_dtype("hf8").numpy
NAMES = ("fp8e4m3", "fp8e5m2", "fp8e8m0", "hf8", "fp4_e2m1", "int4")
INF, NAN = np.inf, np.nan


def cast(x, dtype, device="950pr", **keywords):
    return sim.simulate("cast", x, out_dtype=dtype, device=device, exact=True, **keywords).output


def rounded(values, dtype, **keywords):
    return cast(cast(np.float32(values), dtype, **keywords), "fp32")


def codes(name, shape):
    dtype = parse_dtype(name)
    return np.random.default_rng(0).integers(0, 2**dtype.bits, shape, np.uint8).view(dtype.numpy)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("fp8e4m3", (E4M3, "torch.float8_e4m3fn", "DT_FP8E4M3")),
        ("fp8e5m2", (np.dtype(E5M2), "torch.float8_e5m2", "DT_FP8E5M2")),
        ("fp8e8m0", (ml_dtypes.float8_e8m0fnu, "torch.float8_e8m0fnu", "DT_FP8E8M0")),
        ("hf8", ("torch_npu.hifloat8", "DT_HF8")),
        ("fp4_e2m1", (FP4, "torch.float4_e2m1fn_x2", "DT_FP4_E2M1", "DT_FP4_E2M1X2")),
        ("int4", (ml_dtypes.int4, "torch.int4", "DT_INT4")),
    ],
)
def test_spellings(name, spellings):
    assert {parse_dtype(x) for x in spellings} == {name}


@pytest.mark.parametrize(("wide", "narrow"), [("f4", E4M3), ("f4", E5M2), (BF16, FP4)])
def test_casts_agree_with_ml_dtypes(wide, narrow):
    x = np.arange(0x7F80, dtype=np.uint16).view(BF16)  # Every finite size, and so every tie.
    x = np.concatenate([x, -x]).astype(wide).reshape(255, 256)
    got = cast(x, narrow, tile=(50, 96))
    np.testing.assert_array_equal(got.view("u1"), x.astype(narrow).view("u1"))
    np.testing.assert_array_equal(cast(got, np.dtype(wide)).astype("f4"), got.astype("f4"))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [  # From 16 to 32 the step is 2, and the least step is 2^-9.
        ("RINT", [16, -16, 20, 18, 0, 448]),
        ("ROUND", [18, -18, 20, 18, 0, 448]),
        ("FLOOR", [16, -18, 18, 18, 0, 448]),
        ("CEIL", [18, -16, 20, 18, 2**-9, NAN]),
        ("TRUNC", [16, -16, 18, 18, 0, 448]),
    ],
)
def test_rounding_modes(mode, expected):
    got = rounded([17, -17, 19.5, 18, 1e-9, 450], "fp8e4m3", mode=mode)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("dtype", "highest", "overflow"),
    [("fp8e4m3", 448, NAN), ("fp8e5m2", 57344, INF), ("hf8", 32768, INF)],
)
def test_overflow(dtype, highest, overflow):
    x = [1e6, -INF, NAN]
    np.testing.assert_array_equal(rounded(x, dtype), [overflow, -overflow, NAN])
    np.testing.assert_array_equal(rounded(x, dtype, satmode="ON"), [highest, -highest, 0])


def test_fp4_always_saturates():
    assert cast(np.array([100, -INF, NAN], BF16), FP4).astype("f4").tolist() == [6, -6, 0]


def test_hf8_has_the_codes_of_en_dtypes():
    known = {
        0: 0, 1: 2**-22, 7: 2**-16, 8: 1, 15: 1.875, 17: 2.25, 24: 0.5, 47: 15, 49: 0.28125,
        79: 224, 95: 0.013671875, 97: 384, 110: 32768, 111: INF, 126: 2**-15, 128: NAN, 136: -1,
    }  # fmt: skip
    every = cast(np.arange(256, dtype="u1").view(HF8), "fp32")
    np.testing.assert_array_equal(every[list(known)], list(known.values()))
    assert cast(every, "hf8").view("u1").tolist() == list(range(256))


@pytest.mark.parametrize("mode", ["NONE", "RINT", "FLOOR"])
def test_hf8_rounds_ties_away_in_every_mode(mode):
    got = rounded([1.0625, -1.0625, 18, 40959, 40960, 2**-23, -1e-30], "hf8", mode=mode)
    assert got.tolist() == [1.125, -1.125, 20, 32768, INF, 2**-22, 0]


def test_int4_wraps_or_saturates():
    x = np.float16([2.5, -2.7, 9, -9, NAN])
    assert cast(x, "int4", "a2").astype("i1").tolist() == [2, -2, 9 - 16, 16 - 9, 0]
    saturated = cast(x, "int4", "a3", mode="RINT", satmode="ON")
    assert cast(saturated, "fp16", "a2").tolist() == [2, -3, 7, -8, 0]


@pytest.mark.parametrize(
    ("op", "dtype", "device", "keywords", "said"),
    [
        ("cast", "fp32", "a2", {"out_dtype": "fp8e4m3"}, "has no fp8e4m3. Choose a 950"),
        ("cast", "hf8", "a3", {"out_dtype": "fp32"}, "has no hf8"),
        ("clone", "fp4_e2m1", "a2", {}, "has no fp4_e2m1"),
        ("exp", "fp8e5m2", "a2", {}, "has no fp8e5m2"),
        ("exp", "fp8e5m2", "950pr", {}, "Cast first"),
        ("cast", "fp16", "950pr", {"out_dtype": "fp8e4m3"}, "fp16 -> fp32 -> fp8e4m3"),
        ("cast", "fp16", "950pr", {"out_dtype": "int4"}, "Choose A2"),
        ("cast", "fp8e8m0", "950pr", {"out_dtype": "fp32"}, "View the scales as uint8"),
        ("view", "fp4_e2m1", "950pr", {"dtype": "uint8"}, "not modelled"),
    ],
)
def test_one_message(op, dtype, device, keywords, said):
    verdict = sim.check(op, sim.spec((8, 64), dtype), device=device, tile=(8, 64), **keywords)
    (finding,) = verdict.findings
    assert finding.level == "error"
    assert said in finding.message


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_moves_keep_every_code(name, exact):
    x, rows = codes(name, (37, 70)), np.int32([5, 0, 36])
    raw, how = x.view("u1"), {"device": "a2" if name == "int4" else "950dt", "exact": exact}
    for op, operands, keywords, expected in (
        ("clone", [x], {"tile": (8, 64)}, raw),
        ("reshape", [x], {"shape": (70, 37)}, raw.reshape(70, 37)),
        ("view", [x], {"shape": (4, 32), "offsets": (3, 6)}, raw[3:7, 6:38]),
        ("transpose", [x], {"dim0": 0, "dim1": 1}, raw.T),
        ("permute", [x], {"perm": (1, 0)}, raw.T),
        ("concat", [x, x], {"dim": 1}, np.hstack([raw, raw])),
        ("index_select", [x, rows], {"dim": 0}, raw[rows]),
        ("assemble", [x[:1], x.copy()], {"offsets": (1, 0)}, raw[[0, 0, *range(2, 37)]]),
    ):
        got = sim.simulate(op, *operands, **keywords, **how).output
        assert got.dtype == x.dtype
        np.testing.assert_array_equal(got.view("u1"), expected, op)


def test_nothing_is_added_in_low_precision():
    x = sim.spec((64,), "fp8e4m3")
    assert not sim.check("atomic_add", x, (0,), x, device="950pr", tile=(64,)).ok


def test_a_move_takes_as_long_as_its_bytes():
    def time_us(op, columns, dtype, **keywords):
        return sim.simulate(
            op, sim.spec((8192, columns), dtype), device="950pr", **keywords
        ).time_us

    assert time_us("clone", 8192, "fp4_e2m1") == pytest.approx(time_us("clone", 4096, "int8"), 0.1)
    turn = {"dim0": 0, "dim1": 1, "tile": (128, 128), "cores": 1}
    assert time_us("transpose", 128, "hf8", **turn) == time_us("transpose", 128, "int8", **turn)


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_file_keeps_its_dtype(name, tmp_path):
    x = codes(name, (3, 5)).T
    save_arrays([tmp_path / "x.npy"], [x])
    ((loaded,), _) = parse_operands([str(tmp_path / "x.npy")])
    assert loaded.dtype == x.dtype
    assert loaded.tobytes() == x.tobytes()


def test_files_that_numpy_saved(tmp_path):
    path, x = tmp_path / "x.npy", np.float32([[1, -2], [3, 448]])
    np.save(path, x.astype(E5M2).T)
    assert parse_operands([str(path)])[0][0].astype("f4").tolist() == x.T.tolist()
    np.save(path, x.astype(E4M3))
    assert parse_operands([f"{path}:fp8e4m3"])[0][0].astype("f4").tolist() == x.tolist()
    for suffix, said in (("", "x.npy:fp8e4m3"), (":int4", "one element to a byte")):
        with pytest.raises(sim.InputError, match=said):
            parse_operands([f"{path}{suffix}"])
