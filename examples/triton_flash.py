"""Causal flash attention in Triton. Run it with: ascendsim kernel examples/triton_flash.py

The kernel is adapted from the one in tests/data/triton/kernels.py.
"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def flash(q, k, v, out, tokens, scale, BM: tl.constexpr, BN: tl.constexpr, WIDTH: tl.constexpr):
    """Each tensor is heads x tokens x WIDTH. BM and BN divide the tokens."""
    first, head = tl.program_id(0) * BM, tl.program_id(1) * tokens * WIDTH
    r, d = first + tl.arange(0, BM), tl.arange(0, WIDTH)[None, :]
    query = tl.load(q + head + r[:, None] * WIDTH + d)
    peak = tl.full([BM], -float("inf"), tl.float32)
    weight = tl.zeros([BM], tl.float32)
    total = tl.zeros([BM, WIDTH], tl.float32)
    for start in range(0, first + BM, BN):
        c = start + tl.arange(0, BN)
        key = tl.load(k + head + c[:, None] * WIDTH + d)
        score = tl.dot(query, tl.trans(key)) * scale
        is_seen = r.to(tl.float32)[:, None] >= c.to(tl.float32)[None, :]
        score = tl.where(is_seen, score, -1.0e6)
        higher = tl.maximum(peak, tl.max(score, 1))
        p = tl.exp(score - higher[:, None])
        shrink = tl.exp(peak - higher)
        weight = weight * shrink + tl.sum(p, 1)
        value = tl.load(v + head + c[:, None] * WIDTH + d)
        total = total * shrink[:, None] + tl.dot(p.to(tl.float16), value)
        peak = higher
    tl.store(out + head + r[:, None] * WIDTH + d, (total / weight[:, None]).to(tl.float16))


if __name__ == "__main__":
    heads, tokens, width = 8, 1024, 128
    q, k, v = np.random.default_rng(0).normal(size=(3, heads, tokens, width)).astype(np.float16)
    out = np.empty_like(q)
    flash[(tokens // 64, heads)](q, k, v, out, tokens, width**-0.5, BM=64, BN=64, WIDTH=width)

    score = q.astype(np.float32) @ k.astype(np.float32).transpose(0, 2, 1) * width**-0.5
    p = np.exp(score) * np.tri(tokens, dtype=np.float32)
    np.testing.assert_allclose(out, p / p.sum(-1, keepdims=True) @ v.astype(np.float32), atol=3e-3)
