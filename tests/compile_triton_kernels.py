"""The kernels of data/triton_compiles.csv. To change one is to outdate its measurements."""

import triton
import triton.language as tl


@triton.jit
def scale(x, out, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    for step in tl.static_range(STEPS):
        at = (tl.program_id(0) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.exp(tl.load(x + at)) * 2.0)


@triton.jit
def softmax(x, out, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    for step in tl.static_range(STEPS):
        at = (tl.program_id(0) * STEPS + step) * BLOCK + tl.arange(0, BLOCK)
        row = tl.load(x + at)
        powers = tl.exp(row - tl.max(row, 0))
        tl.store(out + at, powers / tl.sum(powers, 0))


@triton.jit
def taps(x, out, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for step in tl.static_range(STEPS):
        total = total * 0.5 + tl.load(x + at + step * BLOCK)
    tl.store(out + at, total)


@triton.jit
def matmul(x, out, BLOCK: tl.constexpr, STEPS: tl.constexpr):
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for step in tl.static_range(STEPS):
        left = x + 2 * step * BLOCK * BLOCK + at
        total = tl.dot(tl.load(left), tl.load(left + BLOCK * BLOCK), total)
    tl.store(out + at, total)
