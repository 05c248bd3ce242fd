"""Elementwise values against NumPy."""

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
    problem_of,
    random_array,
    seeds,
    shapes_with_tiles,
)

import ascendsim as sim
from ascendsim.ops.catalogue.common import FLOATS
from ascendsim.ops.catalogue.elementwise.declaring import Routine, elementwise
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.program import walk

POSITIVE = (0.25, 4)
UNARY = {
    "exp": np.exp, "tanh": np.tanh, "abs": np.abs, "ceil": np.ceil, "floor": np.floor,
    "trunc": np.trunc, "sin": np.sin, "cos": np.cos, "cosh": np.cosh, "round": np.round,
    "square": np.square, "neg": np.negative, "relu": lambda x: np.maximum(x, 0),
    "bitwise_not": np.invert, "logical_not": np.logical_not, "sqrt": np.sqrt, "log": np.log,
    "reciprocal": np.reciprocal, "rsqrt": lambda x: x**-0.5,
}  # fmt: skip
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "minimum": np.minimum, "maximum": np.maximum, "eq": np.equal, "ne": np.not_equal,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "floor_div": np.floor_divide,
    "bitwise_left_shift": np.left_shift, "bitwise_right_shift": np.right_shift,
    "logical_and": np.logical_and, "logical_or": np.logical_or,
}  # fmt: skip
RANGES = dict.fromkeys(
    ["sqrt", "log", "reciprocal", "rsqrt", "pow", "bitwise_left_shift", "bitwise_right_shift"],
    POSITIVE,
)


def listed_dtypes(op, device):
    return st.sampled_from(
        [str(d) for d in find_op(op).page.dtypes[sim.device(device).architecture]]
    )


def precise(x):
    return x.astype(np.float64) if x.dtype.kind not in "iub" else x


def result_dtype(op, dtype, expected):
    return (
        "bool"
        if expected.dtype == bool
        else "fp32"
        if op == "div" and dtype not in TOLERANCE
        else dtype
    )


@pytest.mark.parametrize("op", UNARY)
@settings(max_examples=12)
@given(shapes_with_tiles(min_rank=2), devices, modes, seeds, st.data())
def test_unary(op, case, device, exact, seed, data):
    dtype = data.draw(listed_dtypes(op, device))
    x = random_array(seed, case[0], dtype, *RANGES.get(op, ()))
    expected = UNARY[op](precise(x))
    result = sim.simulate(op, x, device=device, tile=case[1], exact=exact)
    assert_close(result.output, expected, result_dtype(op, dtype, expected))


@pytest.mark.parametrize("op", BINARY)
@settings(max_examples=16)
@given(shapes_with_tiles(), devices, modes, seeds, st.sampled_from(["static", "pypto"]), st.data())
def test_binary(op, case, device, exact, seed, runtime, data):
    dtype = data.draw(listed_dtypes(op, device))
    shapes = [tuple(n if data.draw(st.integers(0, 3)) else 1 for n in case[0]) for _ in range(2)]
    x = random_array(seed, shapes[0], dtype, *RANGES.get(op, ()))
    y = random_array(seed + 1, shapes[1], dtype, *RANGES.get(op, POSITIVE if "div" in op else ()))
    other = y
    if (
        "logical" not in op
        and data.draw(st.booleans())
        and not ("mum" in op and dtype in ("int8", "uint8", "uint16", "uint32"))
    ):
        y = y.reshape(-1)[:1].reshape(())
        other = float(y) if dtype in TOLERANCE else int(y)
    expected = BINARY[op](precise(x), precise(y))
    result = sim.simulate(op, x, other, device=device, tile=case[1], exact=exact, runtime=runtime)
    assert_close(result.output, expected, result_dtype(op, dtype, expected))


@given(
    shapes_with_tiles(), devices, modes, seeds, st.sampled_from(["fp32", "bf16", "int16", "int32"])
)
def test_where(case, device, exact, seed, dtype):
    shape, tile = case
    condition = random_array(seed, (*shape[:-1], 1), "bool")
    x, y = random_array(seed + 1, shape, dtype), random_array(seed + 2, shape, dtype)
    result = sim.simulate("where", condition, x, y, device=device, tile=tile, exact=exact)
    np.testing.assert_array_equal(result.output, np.where(condition, x, y))
    both_scalars = sim.simulate("where", condition, 1.0, 0.0, device=device, exact=exact)
    assert_close(both_scalars.output, condition * 1.0, "fp32")


@pytest.mark.parametrize(
    ("values", "source", "keywords", "expected"),
    [
        ([1.9, -1.9, np.nan, 3e9], "fp32", {"out_dtype": "int32"}, [1, -1, 0, 2**31 - 1]),
        ([0.5, 1.5, -2.5], "fp32", {"out_dtype": "int32", "mode": "rint"}, [0, 2, -2]),
        ([0.5, 1.5, -2.5], "fp32", {"out_dtype": "int32", "mode": "CAST_ROUND"}, [1, 2, -3]),
        ([1.2, -1.2], "fp32", {"out_dtype": "fp32", "mode": "floor"}, [1, -2]),
        ([300], "fp16", {"out_dtype": "int8"}, [44]),
        ([300], "fp16", {"out_dtype": "int8", "satmode": "on"}, [127]),
        ([70000], "int32", {"out_dtype": "int16"}, [70000 - 65536]),
        # fp16 steps by 2 from 2048, so 2049 is a tie between 2048 and the odd-numbered 2050.
        ([2049, -2049], "fp32", {"out_dtype": "fp16"}, [2048, -2048]),
        ([2049, -2049], "fp32", {"out_dtype": "fp16", "mode": "round"}, [2050, -2050]),
        ([2049, -2049], "fp32", {"out_dtype": "fp16", "mode": "ceil"}, [2050, -2048]),
        ([2051, -2051], "fp32", {"out_dtype": "fp16", "mode": "trunc"}, [2050, -2050]),
        ([2048.5, 2051.5], "fp32", {"out_dtype": "fp16", "mode": "odd"}, [2050, 2050]),
        ([257, 259], "fp32", {"out_dtype": "bf16"}, [256, 260]),
        ([257, 259], "fp32", {"out_dtype": "bf16", "mode": "floor"}, [256, 258]),
    ],
)
def test_cast(values, source, keywords, expected):
    output = sim.simulate("cast", np.array(values, numpy_dtype(source)), **keywords).output
    assert output.dtype == numpy_dtype(keywords["out_dtype"])
    assert output.tolist() == expected


def test_an_illegal_cast_names_a_route_that_works():
    (finding,) = sim.check(
        "cast", sim.spec((8, 64), "int8"), out_dtype="fp32", tile=(8, 64)
    ).findings
    assert "int8 -> fp16 -> fp32" in finding.message


@pytest.mark.parametrize(
    ("dtype", "device", "runtime", "casts"),
    [("fp16", "a2", "static", 0), ("bf16", "a2", "static", 3), ("bf16", "950pr", "static", 0),
     ("fp16", "a2", "pypto", 3), ("fp16", "950pr", "pypto", 3), ("fp32", "a2", "pypto", 0)],
)  # fmt: skip
def test_which_casts_are_inserted(dtype, device, runtime, casts):
    x = sim.spec((8, 64), dtype)
    (stage,) = problem_of("add", x, x, device=device, runtime=runtime).program((8, 64)).stages
    assert sum(i.name.startswith("to ") for i, _ in walk(stage.classes[0].body)) == casts


def test_edge_values():
    def run(op, *operands, **keywords):
        return sim.simulate(op, *operands, **keywords).output.tolist()

    assert run("floor_div", np.float32([1]), 0.1) == [10]  # PyPTO floors the rounded quotient.
    assert run("round", np.float32([[0.5, 1.5, 2.5, 1.26]])) == [[0, 2, 2, 1]]
    assert run("round", np.int32([[149, 151]]), decimals=-2) == [[100, 200]]
    assert run("pow", np.int32([2, 1, -1, -1]), np.int32([-1, -5, -3, -2])) == [0, 1, -1, 1]
    assert run("bitwise_right_shift", np.int16([-8, 8]), np.int16([-1, 99])) == [-1, 0]
    assert run("bitwise_left_shift", 1, np.int16([3])) == [8]
    assert run("add", np.int64([2**62 + 1]), 1, force=True) == [2**62 + 2]
    assert np.isnan(run("maximum", np.float32([np.nan]), 1.0)[0])


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x[::2, ::3],
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: np.broadcast_to(x[:1], x.shape),
    ],
)
def test_any_memory_layout_is_read_and_left_alone(prepare):
    x = prepare(random_array(0, (30, 70), "fp32"))
    before = x.copy()
    x.flags.writeable = False
    np.testing.assert_array_equal(sim.simulate("add", x, x, inplace=True).output, before + before)
    np.testing.assert_array_equal(x, before)


def test_an_instruction_that_no_chip_has_is_refused_when_it_is_declared():
    with pytest.raises(sim.InputError, match="instruction 'exq'"):
        elementwise("misspelt", UNARY, FLOATS, Routine(np.exp, "exq"), kinds="f")
