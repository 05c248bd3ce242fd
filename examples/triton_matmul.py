"""An autotuned matmul in Triton. Run it with: ascendsim kernel examples/triton_matmul.py

The kernel is adapted from the one in tests/data/triton/kernels.py.
"""

import numpy as np
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BM": 64, "BN": 64, "BK": 64}),
        triton.Config({"BM": 128, "BN": 128, "BK": 128}),
        triton.Config({"BM": 128, "BN": 256, "BK": 128}),
        triton.Config({"BM": 256, "BN": 256, "BK": 128}),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def matmul(a, b, out, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    r = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    c = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, k, BK):
        d = start + tl.arange(0, BK)
        left = tl.load(a + r * k + d[None, :], mask=(r < m) & (d[None, :] < k), other=0.0)
        right = tl.load(b + d[:, None] * n + c, mask=(d[:, None] < k) & (c < n), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(out + r * n + c, total.to(tl.float16), mask=(r < m) & (c < n))


if __name__ == "__main__":
    m, n, k = 1000, 1536, 1024
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(np.float16) for shape in ((m, k), (k, n)))
    out = np.empty((m, n), np.float16)

    def grid(meta):
        return triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"])

    matmul[grid](a, b, out, m, n, k)
    np.testing.assert_allclose(out, a.astype(np.float32) @ b.astype(np.float32), 2e-3, 1e-3)
    print("autotune chose", matmul.best_config)
