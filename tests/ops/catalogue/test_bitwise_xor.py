"""bitwise_xor, against each sentence of its page."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    PRODUCTS,
    codes,
    devices,
    modes,
    problem_of,
    random_array,
    seeds,
    shapes_with_tiles,
)

import ascendsim as sim
from ascendsim.ops.ir.program import walk


def check(a, b, dtype="int16", tile=(4, 16), **keywords):
    other = sim.spec(b, dtype) if isinstance(b, tuple) else b
    return sim.check("bitwise_xor", sim.spec(a, dtype), other, tile=tile, **keywords)


@pytest.mark.parametrize("device", PRODUCTS)
def test_the_pages_example(device):
    a, b = np.array([2, 5], np.int16), np.array([1, 7], np.int16)
    assert sim.simulate("bitwise_xor", a, b, device=device, tile=(16,)).output.tolist() == [3, 2]


@given(
    shapes_with_tiles(),
    st.sampled_from(["int8", "uint8", "int16", "uint16"]),
    devices,
    modes,
    seeds,
    st.data(),
)
def test_values_are_bit_exact(case, dtype, device, exact, seed, data):
    shape, tile = case
    a, b = random_array(seed, shape, dtype), random_array(seed + 1, shape, dtype)
    axis = data.draw(st.integers(0, len(shape) - 1))
    a, b = data.draw(
        st.sampled_from(
            [(a, b), (a, b.take([0], axis)), (a.take([0], axis), b), (a, int(b.flat[0]))]
        )
    )
    result = sim.simulate("bitwise_xor", a, b, device=device, tile=tile, exact=exact)
    assert result.output.dtype == a.dtype
    np.testing.assert_array_equal(result.output, a ^ b)


@pytest.mark.parametrize(
    ("device", "names"), [("a2", ["OR", "AND", "NOT", "AND"]), ("950pr", ["XOR"])]
)
def test_instructions(device, names):
    x = sim.spec((4, 16), "int16")
    (stage,) = problem_of("bitwise_xor", x, x, device=device).program((4, 16)).stages
    assert [i.name for i, _ in walk(stage.classes[0].body) if i.pipe == "VECTOR"] == names


@pytest.mark.parametrize("device", PRODUCTS)
@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "fp16", "bool"]
)
def test_dtypes_by_product(device, dtype):
    allowed = dtype in ("int8", "uint8", "int16", "uint16") or (
        dtype == "int32" and "950" in device
    )
    assert codes(check((8, 64), (8, 64), dtype, device=device)) == (set() if allowed else {"dtype"})


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (lambda: check((8, 64), sim.spec((8, 64), "uint16")), {"dtype"}),
        (lambda: check((8, 64), 1.0), {"dtype"}),
        (lambda: check((8, 64), 32767), set()),
        (lambda: check((8, 64), 32768), {"dtype"}),
        (lambda: check((8, 64), -1, "uint8"), {"dtype"}),
        (lambda: check((), (), tile=(16,)), {"rank"}),
        (lambda: check((2, 2, 2, 16), 1, tile=(1, 1, 1, 16)), set()),
        (lambda: check((2, 2, 2, 2, 16), 1, tile=(1, 1, 1, 1, 16)), {"rank"}),
        (lambda: check((0, 16), (0, 16)), {"size"}),
        (lambda: check((2**31 - 1,), 1, tile=(4096,)), set()),
        (lambda: check((2**31,), 1, tile=(4096,)), {"size"}),
        (lambda: check((8, 64), (8, 1)), set()),
        (lambda: check((8, 64), (64,)), set()),
        (lambda: check((8, 64), (1, 1)), {"broadcast"}),
        (lambda: check((8, 1), (1, 64)), {"broadcast"}),
        (lambda: check((8, 64), (8, 32)), {"broadcast"}),
        (lambda: check((16, 64), sim.spec((16, 64), "int16", format="NZ")), {"format"}),
        (lambda: check((8, 64), 1, tile=(16,)), {"tile_rank"}),
        (lambda: check((8, 64), 1, tile=(1, 4, 16)), {"tile_rank"}),
        (lambda: check((8, 64), 1, tile=(0, 16)), {"tile"}),
        (lambda: check((8, 64), 1, tile=None), {"tile"}),
    ],
)
def test_each_rule_on_both_sides(verdict, expected):
    assert codes(verdict()) == expected


def test_three_buffers_must_stay_strictly_below_ub():
    # 256 x 128 x 2 B x 3 is A2's 196,608 B exactly. The compiler lets that through; the page does not.
    full, below = (check((512, 128), (512, 128), tile=(rows, 128)) for rows in (256, 255))
    assert (full.ok, full.compiles, below.ok) == (False, True, True)
    assert [(f.code, f.basis) for f in full.findings] == [("ub_overflow", "docs")]
    assert full.suggestion == (255, 128)
    # The 950 offers 253,952 B: 330 rows take 253,440 B and 331 take 254,208 B.
    assert [check((512, 128), 1, tile=(n, 128), device="950pr").ok for n in (330, 331)] == [
        True,
        False,
    ]


def test_the_largest_legal_tile_runs_in_three_buffers():
    a, b = random_array(0, (600, 128), "int16"), random_array(1, (600, 128), "int16")
    result = sim.simulate("bitwise_xor", a, b, tile=(255, 128), exact=True, cores=1)
    np.testing.assert_array_equal(result.output, a ^ b)
    assert result.to_dict()["memory"]["UB"]["peak_bytes"] == 3 * 255 * 128 * 2


def test_every_finding_comes_at_once_and_simulate_raises_them():
    x = sim.spec((2, 2, 2, 512, 512), "int32", format="NZ")
    with pytest.raises(sim.RuleError) as raised:
        sim.simulate("bitwise_xor", x, x, tile=(1, 1, 1, 512, 512))
    assert codes(raised.value.verdict) == {"dtype", "rank", "format", "ub_overflow"}
