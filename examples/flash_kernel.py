"""Causal flash attention over [heads, tokens, 128], where BLOCK divides the tokens.

It is written as one would for a GPU, and docs/guide.md makes it ten times as fast.

Check its values on a small case:  ascendsim kernel examples/flash_kernel.py
Time it at full size:              ascendsim run examples/flash_kernel.py::flash \
    32x4096x128:fp16 32x4096x128:fp16 32x4096x128:fp16 32x4096x128:fp16
"""

import numpy as np
import pypto

FP16, FP32 = pypto.DT_FP16, pypto.DT_FP32
BLOCK = DEPTH = 128


def heads_type():
    return pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC, DEPTH], FP16)


def block_of(x, head, start):
    return pypto.view(x, [1, BLOCK, DEPTH], [head, start, 0]).reshape([BLOCK, DEPTH])


@pypto.frontend.jit
def flash(q: heads_type(), k: heads_type(), v: heads_type(), out: heads_type()):
    pypto.set_cube_tile_shapes([128, 128], [64, 128], [128, 128])
    for h in pypto.loop(q.shape[0]):
        for i in pypto.loop(0, q.shape[1], BLOCK):
            pypto.set_vec_tile_shapes(64, 128)
            peak, total = pypto.full([BLOCK, 1], -1e30, FP32), pypto.zeros(BLOCK, 1)
            mixed = pypto.zeros(BLOCK, DEPTH)
            for j in pypto.loop(0, i + 1, BLOCK):
                scores = pypto.matmul(block_of(q, h, i), block_of(k, h, j), FP32, b_trans=True)
                scaled = scores * DEPTH**-0.5
                if pypto.is_loop_end(j):
                    scaled = scaled + pypto.full([BLOCK, BLOCK], -1e30, FP32).triu(1)
                top = pypto.maximum(peak, scaled.amax(-1, keepdim=True))
                weights, fade = (scaled - top).exp(), (peak - top).exp()
                total[:] = total * fade + weights.sum(-1, keepdim=True)
                peak[:] = top
                added = pypto.matmul(pypto.cast(weights, FP16), block_of(v, h, j), FP32)
                mixed[:] = mixed * fade + added
            result = pypto.cast(mixed / total, FP16).reshape([1, BLOCK, DEPTH])
            pypto.set_vec_tile_shapes(1, 64, 128)
            pypto.assemble(result, [h, i, 0], out)


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2048, DEPTH)).astype(np.float16)
    out = np.empty_like(q)
    flash(q, k, v, out)

    weights = np.tril(np.exp(q.astype(float) @ k.mT / DEPTH**0.5))
    np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v, atol=3e-3)
