"""One small kernel for each rule of the compiler's model, on both sides of its limit.

Every verdict here is that of ascendnpu-ir 1.2.0 for the 910B3.
"""

import pytest

import ascendsim as sim
from ascendsim import triton

tl = triton.language


@triton.jit
def compared_in_a_loop(x, y, n, size: tl.constexpr):
    """The block of zeros is filled once, and outlives the loop."""
    at, count = tl.arange(0, size), 0
    for i in range(n):
        count += tl.sum((tl.load(x + i * size + at) != 0).to(tl.int64)).to(tl.int32)
    tl.store(y, count)


@triton.jit
def carried(x, y, n, size: tl.constexpr):
    """No result takes the place of a carried block."""
    at = tl.arange(0, size)
    total = tl.load(x + at)
    for i in range(n):
        total = total * 0.5 + tl.load(x + i * size + at)
    tl.store(y + at, total)


@triton.jit
def carried_scalar(x, y, n, size: tl.constexpr):
    """A loop whose only product is a scalar still needs its blocks."""
    at, most = tl.arange(0, size), 0.0
    for i in range(n):
        most = tl.max(tl.load(x + i * size + at) * most)
    tl.store(y, most)


@triton.jit
def read_in_a_branch(x, y, n, size: tl.constexpr):
    """A block is freed only in the scope that made it."""
    at = tl.arange(0, size)
    values = tl.load(x + at)
    if n > 3:
        tl.store(y + at, values * 2)


@triton.jit
def made_in_two_arms(x, y, n, size: tl.constexpr):
    """Both arms' blocks live as long as the result."""
    at = tl.arange(0, size)
    if n > 3:  # noqa: SIM108
        values = tl.load(x + at)
    else:
        values = tl.load(y + at)
    tl.store(y + at, values * 2)


@triton.jit
def summed_whole(x, y, n, size: tl.constexpr):
    """A sum over two axes takes two more blocks."""
    rows, columns = tl.arange(0, size // 128), tl.arange(0, 128)
    tl.store(y, tl.sum(tl.load(x + rows[:, None] * n + columns[None, :])))


@triton.jit
def index_and_data(x, y, n, size: tl.constexpr):
    """Indices that are data too are loaded twice."""
    at = tl.arange(0, size)
    index = tl.load(x + at)
    tl.store(y + at, tl.load(y + index) + index)


@triton.jit
def strided_row(x, y, n, size: tl.constexpr):
    """A strided row spreads the block that it multiplies."""
    columns = tl.arange(0, 128)[None, :]
    at = tl.arange(0, size // 128)[:, None] * 128 + columns
    tl.store(y + at, tl.load(x + at) * tl.load(y + columns * n))


@triton.jit
def larger(x, y, n, size: tl.constexpr):
    """A select between int64 blocks widens the mask of a comparison."""
    at = tl.arange(0, size)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(y + at, tl.where(a > b, a, b))


@triton.jit
def sine_and_cosine(x, y, n, size: tl.constexpr):
    """The terms that the two share are kept."""
    at = tl.arange(0, size)
    angles = tl.load(x + at)
    tl.store(y + at, tl.sin(angles) * tl.cos(angles))


@triton.jit
def logarithm(x, y, n, size: tl.constexpr):
    """fp16 goes through fp32."""
    at = tl.arange(0, size)
    tl.store(y + at, tl.log(tl.load(x + at)))


@triton.jit
def joined(x, y, n, size: tl.constexpr):
    """The halves are loaded straight into the whole."""
    at = tl.arange(0, size)
    whole = tl.cat(tl.load(x + at), tl.load(y + at), can_reorder=True)
    tl.store(y + tl.arange(0, 2 * size), whole)


@triton.jit
def scaled_product(x, y, n, size: tl.constexpr):
    """A masked load that is made a column and then cast leaves all the work to one vector core."""
    rows, depth, columns = tl.arange(0, size // 128), tl.arange(0, 16), tl.arange(0, 128)
    a = tl.load(x + rows[:, None] * n + depth[None, :])
    b = tl.load(x + depth[:, None] * n + columns[None, :])
    product = tl.dot(a, b) * tl.load(x + rows, rows < n)[:, None]
    at = rows[:, None] * n + columns[None, :]
    tl.store(y + at, product * tl.load(x + at))


# The largest power of two that fits.
LIMITS = [
    (compared_in_a_loop, "fp32", 8192),
    (carried, "fp32", 16384),
    (carried_scalar, "fp32", 32768),
    (read_in_a_branch, "fp32", 16384),
    (made_in_two_arms, "fp32", 16384),
    (summed_whole, "fp32", 16384),
    (index_and_data, "int32", 16384),
    (strided_row, "fp32", 4096),
    (larger, "int64", 4096),
    (sine_and_cosine, "fp32", 4096),
    (logarithm, "fp16", 32768),
    (joined, "fp32", 16384),
    (scaled_product, "fp16", 16384),
]


@pytest.mark.parametrize(("kernel", "dtype", "limit"), LIMITS, ids=[x[0].__name__ for x in LIMITS])
def test_the_limit_is_the_compilers(kernel, dtype, limit):
    def overflows(size):
        x = sim.spec(1 << 24, dtype)
        found = sim.check(kernel[(1,)], x, x, 128, size=size, device="910B3").findings
        return any(x.code == "ub_overflow" for x in found)

    assert (overflows(limit), overflows(2 * limit)) == (False, True)
