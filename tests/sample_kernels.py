"""Kernels for the tests and benchmarks: production shapes, and seeded random ones."""

import random

import numpy as np

import ascendsim as sim
from ascendsim import pypto

FP32, FP16 = pypto.DT_FP32, pypto.DT_FP16


def attend(q, k, v, first, peak, total, mixed):
    """One block of an online softmax, into the three carried tensors."""
    scores = pypto.matmul(q, k, FP32, b_trans=True) * q.shape[-1] ** -0.5
    top = scores.amax(-1, keepdim=True)
    if pypto.cond(first):
        weights = (scores - top).exp()
        total[:] = weights.sum(-1, keepdim=True)
        mixed[:] = pypto.matmul(pypto.cast(weights, FP16), v, FP32)
    else:
        top = pypto.maximum(top, peak)
        weights, fade = (scores - top).exp(), (peak - top).exp()
        total[:] = total * fade + weights.sum(-1, keepdim=True)
        mixed[:] = mixed * fade + pypto.matmul(pypto.cast(weights, FP16), v, FP32)
    peak[:] = top


@pypto.frontend.jit
def flash(q: pypto.Tensor(), k: pypto.Tensor(), v: pypto.Tensor(), out: pypto.Tensor(), block=128):
    """Attention on [heads, tokens, depth], causal by blocks."""
    heads, tokens, depth = q.shape
    pypto.set_cube_tile_shapes([128, 128], [64, 128], [128, 128])
    pypto.set_vec_tile_shapes(64, 128)
    for h in pypto.loop(heads):
        for i in pypto.loop(0, tokens, block):
            peak, total, mixed = (pypto.tensor([block, n], FP32) for n in (1, 1, depth))
            for j in pypto.loop(0, i + 1, block):
                blocks = q[h, i : i + block], k[h, j : j + block], v[h, j : j + block]
                attend(*blocks, pypto.is_loop_begin(j), peak, total, mixed)
            out[h, i:, :] = pypto.cast(mixed / total, FP16)


@pypto.frontend.jit
def paged(
    q: pypto.Tensor(),
    k: pypto.Tensor(),
    v: pypto.Tensor(),
    table: pypto.Tensor(),
    lengths: pypto.Tensor(),
    out: pypto.Tensor(),
):
    """Decoding: q is [batch, KV heads, group, depth], and k and v [pages, page, KV heads, depth]."""
    batch, heads, group, depth = q.shape
    page = k.shape[1]
    pypto.set_cube_tile_shapes([16, 16], [64, 128], [128, 128])
    pypto.set_vec_tile_shapes(16, 128)
    for b in pypto.loop(batch):
        length = lengths[b]
        for h in pypto.loop(heads):
            peak, total, mixed = (pypto.tensor([group, n], FP32) for n in (1, 1, depth))
            for j in pypto.loop(pypto.ceildiv(length, page)):
                at, valid = table[b, j], [(length - j * page).min(page), depth]
                keys = pypto.view(k[at, :, h], [page, depth], [0, 0], valid_shape=valid)
                values = pypto.view(v[at, :, h], [page, depth], [0, 0], valid_shape=valid)
                attend(q[b, h], keys, values, pypto.is_loop_begin(j), peak, total, mixed)
            out[b, h] = pypto.cast(mixed / total, FP16)


@pypto.frontend.jit
def ffn(
    x: pypto.Tensor(),
    gate: pypto.Tensor(),
    up: pypto.Tensor(),
    down: pypto.Tensor(),
    out: pypto.Tensor(),
):
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
    opening, content = pypto.matmul(x, gate, FP32), pypto.matmul(x, up, FP32)
    pypto.set_vec_tile_shapes(16, 256)
    hidden = pypto.cast(opening * pypto.sigmoid(opening) * content, x.dtype)
    pypto.set_cube_tile_shapes([128, 128], [128, 128], [128, 128])
    out[:] = hidden @ down


@pypto.frontend.jit
def fused_norm(
    x: pypto.Tensor(), residual: pypto.Tensor(), gamma: pypto.Tensor(), out: pypto.Tensor()
):
    width = x.shape[1]
    pypto.set_vec_tile_shapes(8, 512)
    for i in pypto.loop(0, x.shape[0], 64):
        total = pypto.cast(x[i : i + 64], FP32) + pypto.cast(residual[i : i + 64], FP32)
        scale = ((total * total).sum(-1, True) * (1 / width) + 1e-6).rsqrt()
        out[i:] = pypto.cast(total * scale * pypto.cast(gamma, FP32), x.dtype)


def pages_of(batch, most_keys, page=128, seed=0):
    """A shuffled block table, and unequal lengths."""
    rng, each = np.random.default_rng(seed), most_keys // page
    table = rng.permutation(batch * each).reshape(batch, each).astype(np.int32)
    return table, rng.integers(1, most_keys, batch, np.int32, endpoint=True)


@pypto.frontend.jit(create_new_logical_tensor=True)
def delta_rule(
    q: pypto.Tensor(),
    k: pypto.Tensor(),
    v: pypto.Tensor(),
    gate: pypto.Tensor(),
    state: pypto.Tensor(),
    out: pypto.Tensor(),
    tuned=True,
):
    """One decoding step of gated delta attention: state is [heads, depth, depth], and the others
    [heads, depth]. Untuned, it multiplies on the cube and sets no scope."""
    depth = q.shape[1]
    pypto.set_cube_tile_shapes([16, 16], [128, 128], [128, 128])

    def times_state(row, now):
        if tuned:
            return (now * row).sum(-1, keepdim=True).reshape([1, depth])
        return pypto.matmul(row, now, FP32, b_trans=True)

    for h in pypto.loop(q.shape[0]):
        pypto.set_pass_options(sg_set_scope=1 if tuned else -1)
        pypto.set_vec_tile_shapes(1, depth)
        query, key = (x * (x * x).sum(-1, True).rsqrt() for x in (q[h : h + 1], k[h : h + 1]))
        pypto.set_vec_tile_shapes(depth, depth)
        now = state[h] * gate[h : h + 1].exp()
        now = now + (v[h : h + 1] - times_state(key, now)).reshape([depth, 1]) * key
        out[h:, :], state[h] = times_state(query, now), now


def delta_rule_operands(heads=128, depth=128):
    rows = sim.spec((heads, depth), "fp32")
    return rows, rows, rows, rows, sim.spec((heads, depth, depth), "fp32"), rows


def random_kernel(seed, most_rows=40):
    """A kernel with tails, branches, nested or triangular loops and carried values. Gives it, its
    operands, the last of which is its output, and a function for that output in plain NumPy."""
    rng = random.Random(seed)
    block, width = rng.choice([4, 8, 16]), rng.choice([32, 64])
    rows, repeats = rng.randint(block + 1, most_rows * block // 2), rng.randint(1, 3)
    reach = rng.choice(["all", "triangle", "band", "lengths"])
    carry = rng.choice(["move", "rebind", "memory", "first"])
    period, on_cube, by_index = rng.choice([1, 2, 3]), rng.random() < 0.5, rng.random() < 0.3
    tile = rng.choice([2, block]), rng.choice([32, 64])
    data, count = np.random.default_rng(seed), -(-rows // block)
    x = data.uniform(-1, 1, (repeats, rows, width)).astype(np.float32)
    w = data.uniform(-0.2, 0.2, (width, width)).astype(np.float32)
    lengths, order = data.integers(1, count + 1, count, np.int32), np.int32(data.permutation(count))

    def bounds(i, lengths, larger):
        if reach == "band":
            return larger(i - 2, 0), i + 1
        return 0, count if reach == "all" else i + 1 if reach == "triangle" else lengths[i]

    @pypto.frontend.jit
    def kernel(
        x: pypto.Tensor(),
        w: pypto.Tensor(),
        lengths: pypto.Tensor(),
        order: pypto.Tensor(),
        out: pypto.Tensor(),
    ):
        pypto.set_vec_tile_shapes(*tile)
        pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
        for r in pypto.loop(repeats):
            for i in pypto.loop(count):
                total = pypto.zeros([block, width], dtype=FP32)
                start, stop = bounds(i, lengths, pypto.max)
                for j in pypto.loop(start, stop):
                    at = order[j] * block
                    term = pypto.fillpad(x[r, at : at + block])
                    if j % period == 0:
                        term = term @ w if on_cube else term.exp()
                    if by_index:
                        term = term * j
                    if carry == "move":
                        total[:] = total * 0.5 + term
                    elif carry == "rebind":
                        total = total * 0.5 + term
                    elif pypto.is_loop_begin(j):
                        total[:] = term + 0.0
                    elif carry == "first":
                        total[:] = total * 0.5 + term
                    else:
                        total[0:, 0:] = total * 0.5 + term
                valid = [(rows - i * block).min(block), width]
                out[r, i * block :, :] = pypto.view(total, valid_shape=valid)

    def expected():
        padded = np.pad(x, ((0, 0), (0, count * block - rows), (0, 0))).astype(np.float64)
        blocks = padded.reshape(repeats, count, block, width)
        out = np.zeros_like(blocks)
        for i in range(count):
            for j in range(*bounds(i, lengths, max)):
                term = blocks[:, order[j]]
                if j % period == 0:
                    term = term @ w if on_cube else np.exp(term)
                out[:, i] = out[:, i] * 0.5 + term * (j if by_index else 1)
        return out.reshape(padded.shape)[:, :rows]

    return kernel, [x, w, lengths, order, np.zeros_like(x)], expected
