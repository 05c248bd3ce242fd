"""Tiled attention over a dynamic number of keys, with an online softmax.

Run it with: ascendsim kernel --device a2,950pr examples/attention_kernel.py
"""

import numpy as np
import pypto

FP32 = pypto.DT_FP32
DEPTH, QUERIES, KEYS = 64, 64, 256


def rows_type():
    return pypto.Tensor([pypto.DYNAMIC, DEPTH], FP32)


@pypto.frontend.jit
def attention(q: rows_type(), k: rows_type(), v: rows_type(), out: rows_type()):
    pypto.set_cube_tile_shapes([64, 64], [64, 64], [128, 128])
    pypto.set_vec_tile_shapes(32, 256)
    for i in pypto.loop(0, q.shape[0], QUERIES, name="attend"):
        peak = pypto.full([QUERIES, 1], -1e30, FP32)
        total, mixed = pypto.zeros(QUERIES, 1), pypto.zeros(QUERIES, DEPTH)
        for j in pypto.loop(0, k.shape[0], KEYS):
            scores = pypto.matmul(q[i : i + QUERIES], k[j : j + KEYS], FP32, b_trans=True)
            top = pypto.maximum(peak, scores.amax(-1, keepdim=True))
            weights, fade = (scores - top).exp(), (peak - top).exp()
            total[:] = total * fade + weights.sum(-1, keepdim=True)
            mixed[:] = mixed * fade + weights @ v[j : j + KEYS]
            peak[:] = top
        out[i:, :] = mixed / total


rng = np.random.default_rng(0)
q, k, v = (rng.normal(0, 0.5, (rows, DEPTH)).astype(np.float32) for rows in (1000, 900, 900))
out = np.empty_like(q)
attention(q, k, v, out)

weights = np.exp(q @ k.T)
np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
