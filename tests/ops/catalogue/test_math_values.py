"""Values of the special functions, remainders, creation ops and statistics, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    TOLERANCE,
    assert_close,
    devices,
    modes,
    numpy_dtype,
    random_array,
    seeds,
    shapes_with_tiles,
)

import ascendsim as sim
from ascendsim.ops.ir.op import find_op

WITHIN_ONE, POSITIVE = (-0.95, 0.95), (0.25, 9)
UNARY = {
    "acos": (np.arccos, WITHIN_ONE), "acosh": (np.arccosh, (1, 9)), "asin": (np.arcsin, WITHIN_ONE),
    "asinh": (np.arcsinh, ()), "atan": (np.arctan, ()), "atanh": (np.arctanh, WITHIN_ONE),
    "cbrt": (np.cbrt, ()), "erfc": (np.vectorize(math.erfc), ()), "exp2": (np.exp2, (-9, 9)),
    "expm1": (np.expm1, (-9, 9)), "log10": (np.log10, POSITIVE), "log1p": (np.log1p, (-0.9, 9)),
    "log2": (np.log2, POSITIVE), "lrelu": (lambda x: np.maximum(x, 0.01 * x), ()),
    "sign": (np.sign, ()), "sinh": (np.sinh, ()), "tan": (np.tan, (-1.5, 1.5)),
}  # fmt: skip
BINARY = {
    "atan2": np.arctan2, "ceil_div": lambda x, y: np.ceil(x / y), "fmod": np.fmod,
    "expand_exp_dif": lambda x, y: np.exp(x - y), "hypot": np.hypot, "remainder": np.remainder,
    "copysign": np.copysign, "gcd": np.vectorize(lambda x, y: math.gcd(int(x), int(y))),
}  # fmt: skip
FLOATS = st.sampled_from(list(TOLERANCE))


@st.composite
def runs(draw, min_rank=1, max_rank=4, last_unit=1, devices=devices):
    """A shape, and the keywords of one way to run on it."""
    shape, tile = draw(shapes_with_tiles(min_rank, max_rank, last_unit))
    return shape, {
        "device": draw(devices), "exact": draw(modes), "force": draw(modes),
        "runtime": draw(st.sampled_from(["static", "pypto"])),
        "tile": tile if draw(st.integers(0, 3)) else None,
    }  # fmt: skip


def listed_dtype(data, op, how):
    listed = find_op(op).page.dtypes[sim.device(how["device"]).architecture]
    return data.draw(st.sampled_from([str(dtype) for dtype in listed]))


def stretchable(data, shape):
    return tuple(extent if data.draw(st.integers(0, 2)) else 1 for extent in shape)


def wide(x):
    return np.asarray(x).astype(np.float64)


def values(op, *operands, **keywords):
    return sim.simulate(op, *operands, **keywords).output.tolist()


@pytest.mark.parametrize("op", UNARY)
@settings(max_examples=8)
@given(runs(), seeds, st.data())
def test_unary(op, run, seed, data):
    (shape, how), (reference, domain) = run, UNARY[op]
    dtype = listed_dtype(data, op, how)
    x = random_array(seed, shape, dtype, *domain)
    result = dtype if dtype in TOLERANCE or op == "sign" else "fp32"
    assert_close(sim.simulate(op, x, **how).output, reference(wide(x)), result)


@pytest.mark.parametrize(
    ("op", "reference"),
    [("isfinite", np.isfinite), ("isnan", np.isnan), ("signbit", lambda x: x < 0)],
)
@settings(max_examples=20)
@given(runs(), seeds, st.data())
def test_classes_of_numbers(op, reference, run, seed, data):
    shape, how = run
    dtype = listed_dtype(data, op, how)
    x = random_array(seed, shape, dtype)
    for start, special in enumerate([np.nan, np.inf, -np.inf] if dtype in TOLERANCE else []):
        x.reshape(-1)[start::7] = special
    assert_close(sim.simulate(op, x, **how).output, reference(wide(x)), "bool")


@pytest.mark.parametrize("op", BINARY)
@settings(max_examples=14)
@given(runs(), seeds, st.data())
def test_binary(op, run, seed, data):
    shape, how = run
    dtype = listed_dtype(data, op, how)
    limit = {"int32": 10**6, "int16": 10**4}.get(dtype, 3 if dtype in TOLERANCE else 100)
    x, y = (random_array(seed + n, stretchable(data, shape), dtype, -limit, limit) for n in (0, 1))
    y[y == 0] = 1
    operands = {"input": x, "other": y}
    for name in data.draw(st.sampled_from([(), *((s,) for s in find_op(op).scalars)])):
        operands[name] = operands[name].reshape(-1)[0].item()
    x, y = operands.values()
    how["tile"] = how["tile"] and how["tile"][: max(np.ndim(x), np.ndim(y))]
    given = "fp32" if op == "copysign" and "int" in dtype else dtype
    assert_close(sim.simulate(op, x, y, **how).output, BINARY[op](wide(x), wide(y)), given)


@settings(max_examples=25)
@given(
    runs(),
    seeds,
    st.sampled_from([("fp32", "fp32"), ("fp16", "fp16"), ("fp32", "fp16")]),
    st.data(),
)
def test_axpy_updates_a_copy_of_y(run, seed, dtypes, data):
    shape, how = run
    y = random_array(seed, shape, dtypes[0])
    x, before = random_array(seed + 1, stretchable(data, shape), dtypes[1]), wide(y)
    assert_close(sim.simulate("axpy_", y, x, -1.5, **how).output, before - 1.5 * wide(x), dtypes[0])
    np.testing.assert_array_equal(y, before)


@settings(max_examples=25)
@given(runs(), seeds, FLOATS)
def test_prelu(run, seed, dtype):
    shape, how = run
    x, weight = random_array(seed, shape, dtype), random_array(seed + 1, shape[1:2] or (1,), dtype)
    slopes = wide(weight).reshape(-1, *[1] * (len(shape) - 2))
    expected = np.maximum(wide(x), 0) + slopes * np.minimum(wide(x), 0)
    assert_close(sim.simulate("prelu", x, weight, **how).output, expected, dtype)


@settings(max_examples=30)
@given(runs(), seeds, modes, st.sets(st.sampled_from(["min", "max"])), st.data())
def test_clip(run, seed, scalars, names, data):
    shape, how = run
    dtype = listed_dtype(data, "clip", how)
    x = random_array(seed, shape, dtype, -4, 4)
    bounds = {
        name: {"min": -1, "max": 2}[name] if scalars
        else random_array(seed + 1 + n, stretchable(data, shape), dtype, -4, 4)
        for n, name in enumerate(sorted(names))
    }  # fmt: skip
    expected = np.clip(wide(x), wide(bounds.get("min", -9)), wide(bounds.get("max", 9)))
    assert_close(sim.simulate("clip", x, **bounds, **how).output, expected, dtype)


@pytest.mark.parametrize("op", ["tril", "triu"])
@settings(max_examples=20)
@given(runs(min_rank=2), seeds, st.integers(-8, 40), st.data())
def test_triangles(op, run, seed, diagonal, data):
    shape, how = run
    x = random_array(seed, shape, listed_dtype(data, op, how))
    output = sim.simulate(op, x, diagonal, **how).output
    assert output.dtype == x.dtype
    np.testing.assert_array_equal(wide(output), getattr(np, op)(wide(x), diagonal))


@pytest.mark.parametrize(("op", "arguments"), [("full", [1]), ("zeros", []), ("ones", [])])
@settings(max_examples=12)
@given(runs(), st.data())
def test_fills(op, arguments, run, data):
    shape, how = run
    dtype = listed_dtype(data, op, how)
    output = sim.simulate(op, shape, *arguments, dtype, **how).output
    assert_close(output, getattr(np, op)(shape, *arguments), dtype)


@settings(max_examples=25)
@given(runs(max_rank=1), st.integers(-99, 99), st.sampled_from([1, 7, -3, 0.25, -1.5]))
def test_arange(run, start, step):
    (length,), how = run
    end = start + step * 3 * length + (1 if step > 0 else -1)
    dtype = "fp32" if isinstance(step, float) else "int32"
    assert_close(
        sim.simulate("arange", start, end, step, **how).output, np.arange(start, end, step), dtype
    )


@settings(max_examples=25)
@given(runs(min_rank=2), seeds, st.data())
def test_one_hot(run, seed, data):
    (*shape, classes), how = run
    labels = random_array(seed, shape, listed_dtype(data, "one_hot", how), 0, classes - 1)
    output = sim.simulate("one_hot", labels, classes, **how).output
    assert_close(output, np.eye(classes)[labels], "int64")


@pytest.mark.parametrize("op", ["argmax", "argmin"])
@settings(max_examples=30)
@given(runs(last_unit=16), seeds, FLOATS, modes, st.data())
def test_the_first_extreme_is_found(op, run, seed, dtype, keepdim, data):
    shape, how = run
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = random_array(seed, shape, "int32", -9, 9).astype(numpy_dtype(dtype))  # Many ties.
    expected = getattr(np, op)(wide(x), dim, keepdims=keepdim)
    assert_close(sim.simulate(op, x, dim, keepdim, **how).output, expected, "int32")


@pytest.mark.parametrize("exact", [False, True])
def test_an_extreme_far_along_a_row(exact):
    x = np.zeros((3, 5003), np.float16)
    x[0, [4099, 5000]], x[1, 5002], x[2, [3001, 4000]] = 1, 1, np.nan
    assert values("argmax", x, tile=(2, 256), exact=exact) == [4099, 5002, 3001]
    assert values("argmin", -x.T, 0, tile=(100, 16), exact=exact) == [4099, 5002, 3001]


@settings(max_examples=30)
@given(runs(last_unit=8), seeds, FLOATS, modes, st.sampled_from([0, 0.5]), st.data())
def test_var(run, seed, dtype, keepdim, correction, data):
    shape, how = run
    dim = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1)))) or None
    x = random_array(seed, shape, dtype, 100, 108)  # A mean that would swamp E[x^2] - E[x]^2.
    output = sim.simulate("var", x, dim, correction, keepdim, **how).output
    assert_close(output, np.var(wide(x), dim, ddof=correction, keepdims=keepdim), dtype)


@settings(max_examples=30)
@given(runs(), seeds, modes, st.data())
def test_quantize_and_dequantize(run, seed, asymmetric, data):
    shape, how = run
    axis = data.draw(st.integers(-min(2, len(shape)), -1))
    kept = np.empty(shape).sum(axis, keepdims=True, where=False).shape
    # Halves and quarters keep every product exact, and give ties and saturation.
    x = random_array(seed, shape, "int16", -200, 200)
    scale = random_array(seed + 1, kept, "int8", 1, 8).astype(np.float32) / 4
    zero = random_array(seed + 2, kept, "int8").astype(np.float32) * asymmetric
    given_scale, given_zero = (np.atleast_1d(factor.squeeze(axis)) for factor in (scale, zero))
    rest = [axis, given_zero] if asymmetric else [axis]
    otype, limits = ("uint8", (0, 255)) if asymmetric else ("int8", (-128, 127))
    output = sim.simulate("quantize", x.astype(np.float32), given_scale, otype, *rest, **how).output
    assert_close(output, np.rint(wide(x) * scale + zero).clip(*limits), otype)
    x = x.astype(numpy_dtype(listed_dtype(data, "dequantize", how)))
    output = sim.simulate("dequantize", x, given_scale, "fp32", *rest, **how).output
    assert_close(output, (wide(x) - zero) * scale, "fp32")


@settings(max_examples=15)
@given(runs(2, 2, devices=st.sampled_from(["950pr", "950dt"])), seeds)
def test_two_blocks_of_an_online_softmax_make_the_whole(run, seed):
    shape, how = run
    blocks, state = random_array(seed, (2, *shape), "fp32"), []
    for scores in blocks:
        powers, *statistics = sim.simulate(
            "experimental.online_softmax", scores, 0.5, **how
        ).outputs
        assert_close(powers, np.exp(0.5 * (wide(scores) - scores.max(0))), "bf16")
        state += [*statistics, powers.astype(np.float32)]
    highest, total, output = sim.simulate(
        "experimental.online_softmax_update", *state, **how
    ).outputs
    peak = 0.5 * wide(blocks).max((0, 1))[None]
    powers = np.exp(0.5 * wide(blocks) - peak)
    assert_close(highest, peak, "fp32")
    assert_close(total, powers.sum((0, 1))[None], "fp32")
    np.testing.assert_allclose(output, powers.sum(0), 1e-2)


def test_edge_values():
    specials = np.float32([-0.0, 0.0, -np.inf, -np.nan])
    assert values("signbit", specials) == [True, False, True, True]
    assert values("sign", specials) == [0, 0, -1, 0]
    assert values("expm1", np.float32([1e-10])) == [pytest.approx(1e-10, rel=1e-6, abs=0)]
    assert values("hypot", np.float32([3e30]), np.float32([4e30])) == [pytest.approx(5e30)]
    assert values("ceil_div", np.int32([-(2**31), 7, -7]), 2) == [-(2**30), 4, -3]
    assert values("clip", np.int32([0, 9]), 5, 3) == [3, 3]  # max wins.
    assert np.isnan(values("clip", np.float32([0]), max=math.nan)).all()
    assert values("lrelu", np.float32([-2, 2]), 3) == [-6, 2]
    assert values("var", np.float32([1, 3])) == 2
    assert values("var", np.float32([1, 3]), correction=5) == math.inf
    assert values("arange", 3) == [0, 1, 2]
    assert values("arange", 2**31 - 3, 2**31 - 1) == [2**31 - 3, 2**31 - 2]
    assert values("full", 2, -math.inf, "fp16") == [-math.inf] * 2
    assert values("full", 1, 2**63 - 1, "int64", force=True) == [2**63 - 1]
    assert np.sum(values("tril", np.ones((1, 1, 2, 3, 3), np.int8), 10**30)) == 18
