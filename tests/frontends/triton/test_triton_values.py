"""Triton kernels give NumPy's values, with Triton's own promotion and rounding."""

import numpy as np
import pytest
from support import assert_close, numpy_dtype, random_array
from triton_kernels import example, stored

import ascendsim as sim
from ascendsim import triton
from ascendsim.triton import language as tl
from ascendsim.triton.language.extra.ascend import libdevice
from ascendsim.triton.language.extra.cann import extension


def mapped(function, *arrays, dtype=None):
    """Applies a jit function to whole vectors."""

    @triton.jit
    def kernel(x, y, out, N: tl.constexpr):
        at = tl.arange(0, N)
        tl.store(out + at, function(tl.load(x + at), tl.load(y + at)))

    out = np.zeros(len(arrays[0]), dtype or arrays[0].dtype)
    kernel[(1,)](arrays[0], arrays[-1], out, len(out))
    return out


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "int8", "int64"])
def test_a_masked_add_is_exact_and_leaves_the_rest_alone(dtype, exact):
    x, y, out = (random_array(seed, 1100, dtype) for seed in range(3))
    expected = np.concatenate([(x + y)[:1000], out[1000:]])
    sim.simulate(stored.add[(11,)], x, y, out, 1000, BLOCK=96, exact=exact)
    np.testing.assert_array_equal(out, expected)


def test_integers_divide_towards_zero_as_in_c():
    @triton.jit
    def both(a, b):
        return a // b * 100 + a % b

    a, b = np.array([7, -7, 7, -7], np.int32), np.array([2, 2, -2, -2], np.int32)
    assert mapped(both, a, b).tolist() == [301, -301, -299, 299]


def test_a_python_number_takes_the_type_of_its_block():
    @triton.jit
    def grown(a, b):
        return a + 100

    assert mapped(grown, np.array([100, 1], np.int8), dtype=np.int32).tolist() == [200 - 256, 101]
    # fp16 has steps of 2 here, and a tie goes to the even one.
    assert mapped(grown, np.array([1949, 1951], np.float16), dtype=np.float32).tolist() == [
        2048,
        2052,
    ]


def test_bf16_is_rounded_to_the_nearest_even():
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-16], np.float32)
    out = np.zeros(3, numpy_dtype("bf16"))
    stored.cast[(1,)](x, out, 3, BLOCK=8)
    assert out.astype(np.float32).tolist() == [1, 1 + 2**-6, 1 + 2**-7]


def test_libdevice_scans_and_sort():
    @triton.jit
    def mixed(a, b):
        return libdevice.tanh(a) + libdevice.log1p(tl.abs(b)) + tl.cumsum(a, 0) + tl.sort(b)

    a, b = random_array(0, 32, "fp32"), random_array(1, 32, "fp32")
    expected = np.tanh(a) + np.log1p(abs(b)) + a.cumsum() + np.sort(b)
    assert_close(mapped(mixed, a, b), expected, "fp32", 10)


def test_a_reduction_and_a_scan_with_their_own_function():
    @triton.jit
    def larger(a, b):
        return tl.where(a > b, a, b)

    @triton.jit
    def below_the_peak(a, b):
        return tl.reduce(a, 0, larger) - tl.associative_scan(a, 0, larger)

    a = random_array(0, 24, "int32", -99, 99)
    np.testing.assert_array_equal(mapped(below_the_peak, a), a.max() - np.maximum.accumulate(a))


@pytest.mark.parametrize("home", [tl, extension])
def test_slices_in_both_spellings(home):
    @triton.jit
    def spliced(a, b):
        return home.insert_slice(a, home.extract_slice(b, (1,), (4,), (1,)), (8,), (4,), (1,))

    a, b = np.arange(16, dtype=np.float32), -np.arange(16, dtype=np.float32)
    assert mapped(spliced, a, b).tolist() == [*a[:8], *b[1:5], *a[12:]]


def test_randint_is_philox():
    @triton.jit
    def drawn(a, b):
        return tl.randint(0, a)

    # Random123's known answer for Philox4x32-10, with a counter and a key of zeros.
    assert mapped(drawn, np.zeros(2, np.int32), dtype=np.uint32)[0] == 0x6627E8D5


def test_programs_take_their_own_ways_through_while_and_if():
    @triton.jit
    def collatz(starts, out):
        n, steps = tl.load(starts + tl.program_id(0)), 0
        if n == 0:
            return
        while n != 1:
            if n % 2 == 0:  # noqa: SIM108
                n = n // 2
            else:
                n = 3 * n + 1
            steps += 1
        tl.store(out + tl.program_id(0), steps)

    out = np.full(5, -1, np.int32)
    collatz[(5,)](np.array([1, 6, 0, 7, 27], np.int32), out)
    assert out.tolist() == [0, 8, -1, 16, 111]


def test_ragged_rows_are_summed_by_loops_of_their_own_length():
    @triton.jit
    def ragged(x, ends, out):
        first, last = tl.load(ends + tl.program_id(0)), tl.load(ends + tl.program_id(0) + 1)
        total = tl.zeros([16], tl.int32)
        for start in range(first, last, 16):
            at = start + tl.arange(0, 16)
            total += tl.load(x + at, mask=at < last, other=0)
        tl.store(out + tl.program_id(0), tl.sum(total))

    ends, x = np.array([0, 5, 5, 100, 133], np.int32), random_array(0, 133, "int32", -9, 9)
    ragged[(4,)](x, ends, out := np.zeros(4, np.int32))
    assert out.tolist() == [part.sum() for part in np.split(x, ends[1:-1])]


def test_atomics_from_many_programs_all_count():
    @triton.jit
    def count(keys, bins):
        tl.atomic_add(bins + tl.load(keys + tl.program_id(0) * 50 + tl.arange(0, 50)), 1)

    keys, bins = random_array(0, 500, "int32", 0, 6), np.zeros(7, np.int32)
    count[(10,)](keys, bins)
    np.testing.assert_array_equal(bins, np.bincount(keys))


def test_block_pointers_stop_at_the_edge():
    x = random_array(0, (20, 50), "fp32")
    stored.block_pointer_relu[(3,)](x, out := np.full_like(x, 9), 20, 50, ROWS=8, COLS=16)
    np.testing.assert_array_equal(out, np.maximum(x, 0))


def test_rows_are_gathered():
    table, index = random_array(0, (30, 24), "fp16"), random_array(1, 12, "int32", 0, 29)
    stored.gather_rows[(3,)](table, index, out := np.zeros((12, 24), np.float16), ROWS=4, COLS=24)
    np.testing.assert_array_equal(out, table[index])


@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_a_matmul_of_odd_sizes(device):
    a, b = random_array(0, (50, 70), "bf16"), random_array(1, (70, 90), "bf16")
    out = np.zeros((50, 90), np.float32)
    sim.simulate(stored.matmul[(2, 2)], a, b, out, 50, 90, 70, 32, 48, 32, device=device)
    assert_close(out, a.astype(float) @ b.astype(float), "fp32", 10)


def test_heuristics_fill_a_constexpr_in():
    kernel = triton.heuristics({"BLOCK": lambda x: triton.next_power_of_2(x["columns"])})
    x = random_array(0, (6, 100), "fp32")
    kernel(example("softmax"))[(2,)](x, out := np.zeros_like(x), 6, 100, ROWS=4)
    assert_close(out, np.exp(x) / np.exp(x).sum(1, keepdims=True), "fp32")


def test_one_becomes_a_constant_unless_that_is_forbidden():
    def body(out, n):
        tl.store(out, n.to(tl.int64))

    out = np.zeros(1, np.int64)
    assert not sim.check(triton.jit(body)[(1,)], out, 1).compiles
    triton.jit(body, do_not_specialize=["n"])[(1,)](out, 1)
    assert out[0] == 1
