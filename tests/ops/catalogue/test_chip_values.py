"""Values in which the chip departs from NumPy, or from PyPTO's pages."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support import numpy_dtype

import ascendsim as sim
from ascendsim import paddle
from ascendsim import pypto as p
from ascendsim.ops.ir.conversions import CAST_MODES

BOTH = ("a2", "950pr")


def floats(dtype, *numbers):
    return np.array(numbers).astype(numpy_dtype(dtype))


def values(op, *operands, **keywords):
    return sim.simulate(op, *operands, **keywords).output.astype(np.float64).tolist()


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_signbit_reads_the_bit_of_a_nan_too(dtype):
    assert values("signbit", floats(dtype, math.nan, -math.nan)) == [0, 1]


def test_round_overflows_where_the_scaled_value_does():
    assert values("round", np.float32([[3e37, -3e37, 0.125]]), 2)[0] == [
        math.inf, -math.inf, np.float32(0.12),
    ]  # fmt: skip


def rounded(number, step, mode):
    """`number` as a multiple of `step`, in exact arithmetic."""
    steps = Fraction(number) / Fraction(step)
    low, high = math.floor(steps), math.ceil(steps)
    away = math.floor(abs(steps) + Fraction(1, 2)) * (1 if steps > 0 else -1)
    return step * {
        "RINT": round(steps), "ROUND": away, "FLOOR": low, "CEIL": high, "TRUNC": int(steps),
        "ODD": low if low % 2 else high,
    }[mode]  # fmt: skip


FIVE = "RINT ROUND FLOOR CEIL TRUNC"
# Each pair that can round: a value that the target holds, the target's step there, and the modes
# that PyPTO's page lists for it.
ROUNDING_PAIRS = [
    ("fp32", "fp16", 1, 2**-10, f"{FIVE} ODD"), ("fp32", "bf16", 1, 2**-7, FIVE),
    ("int16", "fp16", 2**13, 8, FIVE), ("int32", "fp32", 2**26, 8, FIVE),
    ("int64", "fp32", 2**60, 2**37, FIVE), ("int32", "fp16", 2**13, 8, ""),
    ("bf16", "fp16", 0, 2**-24, FIVE), ("bf16", "int32", 2, 1, FIVE),
    *(("fp32", target, 2, 1, FIVE) for target in ("int64", "int32", "int16")),
    *(("fp16", target, 2, 1, FIVE) for target in ("int32", "int16", "int8", "uint8")),
]  # fmt: skip


@pytest.mark.parametrize("device", BOTH)
@pytest.mark.parametrize(("source", "target", "start", "step", "modes"), ROUNDING_PAIRS)
def test_a_cast_mode_that_a_pair_lacks_falls_back(device, source, target, start, step, modes):
    if (source, target, device) == ("bf16", "fp16", "a2"):
        return
    numbers = [start + Fraction(step) * quarters / 4 for quarters in range(9)]
    if "int" in source:
        numbers += [start + 1, start + step // 2 + 1, start + step - 1]
    if target != "uint8":
        numbers += [-number for number in numbers]
    x = floats(source, *map(int if "int" in source else float, numbers))
    fallback = "TRUNC" if "int" in target else "RINT"
    for mode in CAST_MODES:
        used = mode if mode in modes.split() else fallback
        expected = [rounded(number, step, used) for number in numbers]
        assert values("cast", x, target, mode, device=device) == expected, mode


@pytest.mark.parametrize("device", BOTH)
def test_fp32_to_fp32_is_left_alone_by_rint_but_made_whole_by_what_falls_back_to_it(device):
    x = np.float32([1.25, 2.5, 3.5])
    assert values("cast", x, "fp32", "RINT", device=device) == [1.25, 2.5, 3.5]
    assert values("cast", x, "fp32", "ODD", device=device) == [1, 2, 4]


TINY = 2.0**-130  # Subnormal in fp32 and bf16.
HALF_TINY = 2.0**-16  # Subnormal in fp16.
# The op, its dtype and operands, its true value, and what is left when subnormals count as zero.
SUBNORMAL_CASES = [
    ("exp", "fp32", [-88], math.exp(-88), 0), ("exp", "bf16", [-88], math.exp(-88), 0),
    ("exp", "fp16", [-10], math.exp(-10), 0), ("exp", "fp32", [-87], *[math.exp(-87)] * 2),
    ("sqrt", "fp32", [TINY], 2**-65, 0), ("sqrt", "fp16", [HALF_TINY], 2**-8, 0),
    ("sqrt", "fp32", [2**-126], 2**-63, 2**-63),
    ("rsqrt", "fp32", [TINY], 2**65, math.inf), ("rsqrt", "fp16", [HALF_TINY], 256, 256),
    ("log", "fp32", [TINY], math.log(TINY), -math.inf),
    ("log", "fp16", [HALF_TINY], *[math.log(HALF_TINY)] * 2),  # It is normal in fp32.
    ("log2", "fp32", [TINY], -130, -math.inf),
    ("log10", "fp32", [TINY], math.log10(TINY), -math.inf),
    ("reciprocal", "fp32", [2**127.0], 2**-127, 0), ("reciprocal", "fp16", [2**15], 2**-15, 0),
    ("div", "fp32", [2**-100, 2**30], TINY, 0), ("div", "fp32", [TINY, 2**-30], 2**-100, 0),
    ("div", "fp32", [-(2**-100), TINY], -(2**30), -math.inf),
]  # fmt: skip


@pytest.mark.parametrize(("op", "dtype", "numbers", "true", "flushed"), SUBNORMAL_CASES)
def test_the_950s_intrinsics_take_subnormals_as_zero(op, dtype, numbers, true, flushed):
    operands = [floats(dtype, float(number)) for number in numbers]
    for device, precision_type, expected in (
        ("950pr", "INTRINSIC", flushed), ("950pr", "HIGH_PRECISION", true), ("a2", "INTRINSIC", true),
    ):  # fmt: skip
        how = {"device": device, "precision_type": precision_type}
        tolerance = 1e-6 if dtype == "fp32" else 2**-7
        assert values(op, *operands, **how) == [pytest.approx(expected, rel=tolerance, abs=0)]


@pytest.mark.parametrize(
    "small",
    [
        p.exp, p.sigmoid, lambda x: p.softmax(x, -1),
        lambda x: p.expand_exp_dif(x, p.amax(x, -1, True)),
    ],
)  # fmt: skip
@pytest.mark.parametrize(("device", "expected"), [("a2", math.exp(-88) * 3.4e38), ("950dt", 0)])
def test_a_kernel_loses_the_exponential_of_minus_88_on_the_950(small, device, expected):
    @p.frontend.jit
    def kernel(x, out):
        p.set_vec_tile_shapes(1, 8)
        out[:] = small(x) * 3.4e38

    x, out = np.float32([[-88] * 7 + [0]]), np.ones((1, 8), np.float32)
    with sim.profile(device=device):
        kernel(x, out)
    assert out[0, 0] == pytest.approx(expected, rel=1e-5, abs=0)


def test_paddle_keeps_subnormals_on_the_950():
    with sim.profile(device="950pr"):
        assert paddle.exp([-88.0]).item() == pytest.approx(math.exp(-88), rel=1e-6, abs=0)
        assert paddle.sqrt([TINY]).item() == 2**-65
        assert paddle.reduce_mean([TINY, TINY]).item() == TINY


def test_a_device_file_decides_whether_subnormals_are_kept(tmp_path):
    (tmp_path / "chip.toml").write_text('extends = "950pr"\nvector.intrinsic_subnormals = "kept"')
    how = {"device": tmp_path / "chip.toml", "runtime": "pypto"}
    assert values("sqrt", np.float32([TINY]), **how) == [2**-65]
