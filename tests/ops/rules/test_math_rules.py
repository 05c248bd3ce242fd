"""Rules and costs of the special functions, remainders, creation ops and statistics."""

import json
import math

import pytest
from support import DATA, codes

import ascendsim as sim
from ascendsim.configs.errors import InputError
from ascendsim.ops.ir.op import find_op


def t(dtype="fp32", *shape):
    return sim.spec(shape or (8, 64), dtype)


F32, F16, I32, ROW = t(), t("fp16"), t("int32"), t("fp32", 8)
STATE = [t("fp32", 1, 64), t("fp32", 1, 64), F32]


@pytest.mark.parametrize(
    ("op", "legal", "refused", "code"),
    [
        ("exp2", [t("uint8")], [t("uint16")], "dtype"),
        ("expm1", [t("int16")], [t("int8")], "dtype"),
        ("isnan", [F16], [I32], "dtype"),
        ("isfinite", [t("uint64")], [t("bool")], "dtype"),
        ("lrelu", [F32, 0], [F32, -0.1], "attr"),
        ("lrelu", [F32, 9.0], [F32, math.nan], "attr"),
        ("fmod", [F32, 2.0], [F32, math.inf], "attr"),
        ("remainder", [0, I32], [I32, 0], "attr"),
        ("remainder", [I32, 2], [I32, 2.0], "dtype"),
        ("ceil_div", [I32, -1], [I32, 0], "attr"),
        ("gcd", [t("int8"), 127], [t("int8"), 128], "dtype"),
        ("axpy_", [F32, F16], [F16, F32], "dtype"),
        ("axpy_", [F16, F16, 65504], [F16, F16, 65505], "dtype"),
        ("axpy_", [F32, t("fp32", 1, 64)], [F32, t("fp32", 64)], "rank"),
        ("axpy_", [F32, t("fp32", 8, 1)], [t("fp32", 8, 1), F32], "broadcast"),
        ("prelu", [F32, t("fp32", 64)], [F32, ROW], "broadcast"),
        ("prelu", [F16, t("fp16", 64)], [F16, t("fp32", 64)], "dtype"),
        ("clip", [F32, F32, F32], [F32, F32, 1.0], "attr"),
        ("clip", [F32, t("fp32", 8, 1)], [t("fp32", 8, 1), F32], "broadcast"),
        ("tril", [F32], [ROW], "rank"),
        ("triu", [t("fp32", *[2] * 5)], [t("fp32", *[2] * 6)], "rank"),
        ("full", [8, 0, "uint8"], [8, -1, "uint8"], "dtype"),
        ("full", [8, math.nan, "fp16"], [8, math.nan, "int32"], "dtype"),
        ("full", [8, 1, "uint32"], [8, 1, "int64"], "dtype"),
        ("full", [(2,), 1, "fp32"], [(), 1, "fp32"], "rank"),
        ("zeros", [(2,) * 4], [(2,) * 5], "rank"),
        ("ones", [(1, 8)], [(0, 8)], "size"),
        ("arange", [1], [0], "attr"),
        ("arange", [5, 1, -1], [5, 1, 1], "attr"),
        ("arange", [0, 1e-6, 2e-8], [0, 1e-6, 1e-8], "attr"),
        ("arange", [9.0], [math.inf], "attr"),
        ("arange", [2**31 - 9, 2**31 - 1], [2**31 - 9, 2**31], "dtype"),
        ("arange", [2.0**31 - 1], [2.0**31], "size"),
        ("one_hot", [t("int8", 2, 2, 2), 8], [t("int8", 2, 2, 2, 2), 8], "rank"),
        ("argmax", [F32, -2], [F32, 2], "attr"),
        ("argmin", [F16], [I32], "dtype"),
        ("var", [F32, (0, 1)], [F32, (1, -1)], "attr"),
        ("quantize", [F32, ROW, "int8", -1], [F32, ROW, "int8", -2], "broadcast"),
        ("quantize", [F32, ROW, "uint8", 1, ROW], [F32, ROW, "uint8", 1], "dtype"),
        ("quantize", [t("fp32", 8, 8, 64), F32, "int8", 1], [t("fp32", 8, 8, 64), F32, "int8", 0], "attr"),
        ("dequantize", [t("int8"), ROW, "fp32", -1], [t("int8"), ROW, "fp16", -1], "dtype"),
        ("dequantize", [t("int8"), ROW, "fp32", -1], [t("int8"), t("fp16", 8), "fp32", -1], "dtype"),
        ("experimental.online_softmax", [F32, 1.0], [ROW, 1.0], "rank"),
        ("experimental.online_softmax_update", STATE * 2, [*STATE, F32, *STATE[1:]], "broadcast"),
    ],
)  # fmt: skip
def test_both_sides_of_a_rule(op, legal, refused, code):
    tile = sim.check(op, *legal, device="950pr").suggestion
    assert sim.check(op, *legal, device="950pr", tile=tile).ok
    verdict = sim.check(op, *refused, device="950pr")
    assert codes(verdict) - {"tile"} == {code}
    assert verdict.suggestion is None


@pytest.mark.parametrize(
    ("op", "operands"), [("tril", [t("uint16")]), ("experimental.online_softmax", [F32, 1.0])]
)
def test_what_only_the_950_has(op, operands):
    assert sim.check(op, *operands, device="950dt", tile=(8, 64)).ok
    assert codes(sim.check(op, *operands, device="a3", tile=(8, 64))) == {"dtype"}


@pytest.mark.parametrize(
    ("op", "dtype", "columns", "most_rows"),
    [  # The most rows that the page's formula allows in 196,608 B.
        ("acos", "fp32", 8, 128),  # 6 * 64 * 4 B a row; exactly full is allowed.
        ("log1p", "fp16", 64, 128),  # The same.
        ("acosh", "fp32", 64, 153),  # 5 * 64 * 4
        ("erfc", "bf16", 64, 153),
        ("atan", "fp32", 64, 153),
        ("cbrt", "fp16", 64, 384),  # 4 * 64 * 2
        ("sinh", "fp32", 8, 1022),  # (6 * rows + 7) * 32
        ("asinh", "fp32", 64, 128),
        ("sign", "fp32", 64, 191),  # 4 * 256 * rows + 32
        ("sign", "int8", 64, 767),  # 256 * rows; exactly full is not allowed.
        ("signbit", "fp32", 64, 438),  # 7 * 64
        ("isnan", "fp16", 64, 219),  # 14 * 64 * rows + 32
    ],
)
def test_a_page_formula(op, dtype, columns, most_rows):
    def broken(rows):
        findings = sim.check(op, t(dtype, 4096, 64), tile=(rows, columns)).findings
        return any(finding.rule == "documented_ub_formula" for finding in findings)

    assert not broken(most_rows)
    assert broken(most_rows + 1)


def test_tan_holds_nine_planes_beside_its_tiles():
    x = t("fp32", 4096, 64)  # 11 * 256 B a row.
    assert sim.check("tan", x, tile=(69, 64)).ok
    assert codes(sim.check("tan", x, tile=(70, 64))) == {"ub_overflow"}


@pytest.mark.parametrize("op", ["isnan", "isfinite"])
def test_a_test_of_floats_wants_rows_of_32_elements(op):
    verdict = sim.check(op, F32, tile=(8, 16))
    assert "alignment" in codes(verdict, "warning")
    assert verdict.suggestion == (8, 32)
    assert "alignment" not in codes(sim.check(op, F32, tile=(8, 32)), "warning")


def test_argmax_has_a_reductions_tile_rules():
    x = t("fp32", 4096, 64)
    assert codes(sim.check("argmax", x, tile=(8, 12)), "warning") == {"alignment", "short_burst"}
    assert "ub_overflow" not in codes(sim.check("argmax", x, tile=(256, 64)), "warning")
    assert "ub_overflow" in codes(sim.check("argmax", x, tile=(257, 64)), "warning")


@pytest.mark.parametrize(
    ("op", "operands", "named"),
    [
        ("zeros", [2, 3], "one tuple"),
        ("zeros", [(2, -3)], "negative"),
        ("full", [8, "one", "fp32"], "fill_value must be a number"),
        ("full", [8, 10**400, "fp32"], "64 bits"),
        ("full", [8, 1], "needs dtype"),
        ("arange", [(1, 2)], "start must be a number"),
        ("one_hot", [I32, 0], "num_classes"),
        ("one_hot", [I32, 2**70], "num_classes"),
        ("tril", [F32, 0.5], "diagonal"),
        ("argmax", [F32, (0, 1)], "dim"),
        ("var", [F32, 0, math.nan], "correction"),
        ("hypot", [F32, 2.0], "must be a tensor"),
    ],
)
def test_unusable_input_is_named(op, operands, named):
    with pytest.raises(InputError, match=named):
        sim.check(op, *operands)


def vector_us(op, *operands, **keywords):
    result = sim.simulate(op, *operands, tile=(16, 256), **keywords)
    return result.to_dict()["pipes"]["VECTOR"]["busy_us"]


def test_costs_follow_the_routines():
    x, n = t("fp32", 1024, 256), t("int32", 1024, 256)
    assert vector_us("exp", x) < vector_us("expm1", x) < vector_us("sinh", x) < vector_us("erfc", x)
    assert vector_us("exp2", x) > vector_us("pow", x, x)
    assert vector_us("gcd", n, n) > 20 * vector_us("ceil_div", n, n)
    for device, slower in (("a2", False), ("950pr", True)):
        fast = vector_us("fmod", x, x, "INTRINSIC", device=device)
        assert (vector_us("fmod", x, x, device=device) > fast) == slower


@pytest.mark.parametrize(
    ("op", "taken"), json.loads((DATA / "pypto_dtypes.json").read_text()).items()
)
def test_compiles_is_what_the_compiler_says_of_each_dtype(op, taken):
    def compiles(dtype):
        x, row = t(dtype, 32, 64), t(dtype, 64)
        places, rows = t("int32", 32, 64), t("int32", 32)
        operands = {
            "where": (t("bool", 32, 64), x, x), "prelu": (x, row), "transpose": (x, 0, 1),
            "concat": ([x, x], 0), "expand_clone": (t(dtype, 1, 64), (32, 64)), "topk": (x, 8),
            "gather": (x, 1, places), "index_select": (x, 0, rows), "scatter": (x, 1, places, x),
            "index_add": (x, 0, rows, x), "pad": (x, (0, 32, 0, 0)), "full": ((32, 64), 1, dtype),
            "gathermask": (x, 1), "one_hot": (row, 64), "expand_exp_dif": (x, t(dtype, 32, 1)),
            "scatter_update": (x, -2, t("int32", 1, 8), t(dtype, 8, 64)), "cumsum": (x, 1),
            "clip": (x, x, x), "rms_norm": (x,), "var": (x, 1),
        }.get(op, (x,) * len(find_op(op).operands))  # fmt: skip
        return sim.check(op, *operands, tile=(32, 64)).compiles

    dtypes = "fp32 fp16 bf16 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool".split()
    assert list(filter(compiles, dtypes)) == taken.split()


def test_an_op_that_came_with_a_later_release_is_legal_but_does_not_compile():
    verdict = sim.check("tanh", t("fp32", 8, 64), tile=(8, 64))
    assert (verdict.ok, verdict.compiles) == (True, False)
