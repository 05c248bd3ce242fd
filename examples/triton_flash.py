"""Causal flash attention in Triton. Run it with: ascendsim kernel examples/triton_flash.py"""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def rows_of(x, first, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to so many rows, counted through all heads."""
    return x + (first + tl.arange(0, COUNT))[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def flash(q, k, v, out, tokens, scale, BM: tl.constexpr, BN: tl.constexpr, WIDTH: tl.constexpr):
    """Each tensor is heads x tokens x WIDTH. BM and BN divide the tokens.

    The mean of the values stays normalised, beside the logarithm of its total weight.
    """
    own, head = tl.program_id(0) * BM, tl.program_id(1) * tokens
    queries = tl.load(rows_of(q, head + own, BM, WIDTH))
    places = (own + tl.arange(0, BM)).to(tl.float32)
    mean, log_weight = tl.zeros([BM, WIDTH], tl.float32), tl.full([BM], -1.0e30, tl.float32)
    for seen in range(0, own + BM, BN):
        logits = scale * tl.dot(queries, tl.trans(tl.load(rows_of(k, head + seen, BN, WIDTH))))
        ahead = (seen + tl.arange(0, BN)).to(tl.float32)[None, :] - places[:, None]
        logits -= 1.0e4 * tl.maximum(ahead, 0.0)  # A key that lies ahead gets no weight.
        level = tl.maximum(log_weight, tl.max(logits, 1))
        old, new = tl.exp(log_weight - level), tl.exp(logits - level[:, None])
        both = old + tl.sum(new, 1)
        added = tl.dot(new.to(tl.float16), tl.load(rows_of(v, head + seen, BN, WIDTH)))
        mean = (mean * old[:, None] + added) / both[:, None]
        log_weight = level + tl.log(both)
    tl.store(rows_of(out, head + own, BM, WIDTH), mean.to(tl.float16))


if __name__ == "__main__":
    heads, tokens, width = 8, 1024, 128
    q, k, v = np.random.default_rng(0).normal(size=(3, heads, tokens, width)).astype(np.float16)
    out = np.empty_like(q)
    flash[(tokens // 64, heads)](q, k, v, out, tokens, width**-0.5, BM=64, BN=128, WIDTH=width)

    score = q.astype(np.float32) @ k.astype(np.float32).transpose(0, 2, 1) * width**-0.5
    p = np.exp(score) * np.tri(tokens, dtype=np.float32)
    np.testing.assert_allclose(out, p / p.sum(-1, keepdims=True) @ v.astype(np.float32), atol=3e-3)
