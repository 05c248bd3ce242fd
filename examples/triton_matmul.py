"""An autotuned matmul in Triton. Run it with: ascendsim kernel examples/triton_matmul.py"""

import numpy as np
import triton
import triton.language as tl

SIZES = (64, 64, 64), (128, 128, 128), (128, 256, 128), (256, 256, 128)


@triton.jit
def window(matrix, height, width, top, left, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Of a matrix whose rows follow one another."""
    return tl.make_block_ptr(
        matrix, (height, width), (width, 1), (top, left), (HEIGHT, WIDTH), order=(1, 0)
    )


@triton.autotune(
    configs=[triton.Config({"BM": bm, "BN": bn, "BK": bk}) for bm, bn, bk in SIZES],
    key=["m", "n", "k"],
)
@triton.jit
def matmul(a, b, out, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    top, left = tl.program_id(0) * BM, tl.program_id(1) * BN
    product = tl.zeros([BM, BN], tl.float32)
    for depth in range(0, k, BK):
        rows = window(a, m, k, top, depth, BM, BK)
        columns = window(b, k, n, depth, left, BK, BN)
        product = tl.dot(
            tl.load(rows, boundary_check=(0, 1), padding_option="zero"),
            tl.load(columns, boundary_check=(0, 1), padding_option="zero"),
            product,
        )
    tl.store(window(out, m, n, top, left, BM, BN), product.to(tl.float16), boundary_check=(0, 1))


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
