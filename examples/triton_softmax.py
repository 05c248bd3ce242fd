"""A softmax in Triton. Run it with: ascendsim kernel examples/triton_softmax.py"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def softmax(x, out, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    r = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    c = tl.arange(0, BLOCK)[None, :]
    inside = (r < rows) & (c < columns)
    block = tl.load(x + r * columns + c, mask=inside, other=-float("inf"))
    powers = tl.exp(block - tl.max(block, 1)[:, None])
    tl.store(out + r * columns + c, powers / tl.sum(powers, 1)[:, None], mask=inside)


if __name__ == "__main__":
    rows, columns = 4096, 1000
    x = np.random.default_rng(0).normal(size=(rows, columns)).astype(np.float32)
    out = np.empty_like(x)
    softmax[(triton.cdiv(rows, 1),)](x, out, rows, columns, ROWS=1, BLOCK=1024)
    np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(-1, keepdims=True), rtol=1e-5)
