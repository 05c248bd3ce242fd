"""The kernels of data/pypto_compiles.csv. The real PyPTO runs this file too.

Some are those of examples/ and sample_kernels.py, with their tiles and loops as parameters. To
change one is to outdate its measurements.
"""

import pypto

FP16, FP32 = pypto.DT_FP16, pypto.DT_FP32


def fixed():
    return pypto.Tensor()


def rows_of(width, dtype=FP32):
    return pypto.Tensor([pypto.DYNAMIC, width], dtype)


def heads():
    return pypto.Tensor([pypto.DYNAMIC, pypto.DYNAMIC, 128], FP16)


def set_up(vec, cube=(128, 128, 128, 128), merge=0):
    """`cube` is m, k for L0, k for L1, and n."""
    m, k, k_l1, n = cube
    pypto.set_vec_tile_shapes(*vec)
    pypto.set_cube_tile_shapes([m, m], [k, k_l1], [n, n])
    if merge:
        names = "vec_nbuffer_setting", "cube_l1_reuse_setting", "cube_nbuffer_setting"
        pypto.set_pass_options(**{name: {-1: merge} for name in names})


def block_of(x, head, start, rows):
    return pypto.view(x, [1, rows, 128], [head, start, 0]).reshape([rows, 128])


@pypto.frontend.jit
def add(x: fixed(), y: fixed(), out: fixed(), tiles):
    set_up(**tiles)
    out[:] = x + y


@pypto.frontend.jit
def chain(x: fixed(), out: fixed(), tiles, steps):
    set_up(**tiles)
    y = x * 0.5
    for _ in range(steps):
        y = pypto.exp(y * 0.5) - x
    out[:] = y


@pypto.frontend.jit
def matmul(a: fixed(), b: fixed(), out: fixed(), tiles):
    set_up(**tiles)
    out[:] = pypto.matmul(a, b, FP16)


@pypto.frontend.jit
def ffn(x: fixed(), gate: fixed(), up: fixed(), down: fixed(), out: fixed(), tiles):
    set_up(**tiles)
    opening, content = pypto.matmul(x, gate, FP32), pypto.matmul(x, up, FP32)
    hidden = pypto.cast(opening * pypto.sigmoid(opening) * content, FP16)
    out[:] = pypto.matmul(hidden, down, FP16)


@pypto.frontend.jit
def softmax(x: rows_of(1024), out: rows_of(1024), tiles, block, unroll):
    set_up(**tiles)
    for start in pypto.loop(0, x.shape[0], block, unroll_list=unroll):
        rows = pypto.view(x, [block, 1024], [start, 0])
        powers = pypto.exp(rows - pypto.amax(rows, -1, keepdim=True))
        out[start:, :] = powers / pypto.sum(powers, -1, keepdim=True)


@pypto.frontend.jit
def norm(x: fixed(), residual: fixed(), gamma: fixed(), out: fixed(), tiles, block, unroll):
    set_up(**tiles)
    for i in pypto.loop(0, x.shape[0], block, unroll_list=unroll):
        own, other = x[i : i + block, :], residual[i : i + block, :]
        total = pypto.cast(own, FP32) + pypto.cast(other, FP32)
        scale = pypto.rsqrt(pypto.sum(total * total, -1, True) * (1 / x.shape[1]) + 1e-6)
        out[i:, :] = pypto.cast(total * scale * pypto.cast(gamma, FP32), FP16)


@pypto.frontend.jit
def linear(x: rows_of(1024, FP16), w: fixed(), out: rows_of(1024, FP16), tiles, block, unroll):
    set_up(**tiles)
    for i in pypto.loop(0, x.shape[0], block, unroll_list=unroll):
        product = pypto.matmul(pypto.view(x, [block, 1024], [i, 0]), w, FP32)
        out[i:, :] = pypto.cast(pypto.maximum(product, 0.0), FP16)


@pypto.frontend.jit
def rotate(x: rows_of(512), cos: rows_of(512), out: rows_of(512), tiles, unroll):
    set_up(**tiles)
    for i, n in pypto.loop_unroll(0, x.shape[0], 1, unroll_list=unroll):
        low, high = pypto.view(x, [n, 256], [i, 0]), pypto.view(x, [n, 256], [i, 256])
        turned = pypto.concat([high * -1.0, low], -1)
        out[i:, :] = pypto.view(x, [n, 512], [i, 0]) * pypto.view(cos, [n, 512], [i, 0]) + turned


@pypto.frontend.jit
def branches(x: rows_of(1024), out: rows_of(1024), tiles, unroll, tests):
    set_up(**tiles)
    for j in pypto.loop(2):
        for i in pypto.loop(0, x.shape[0], 64, unroll_list=unroll):
            y = pypto.view(x, [64, 1024], [i, 0]) * 2.0
            if "begin" in tests:  # noqa: SIM102  PyPTO takes no `and` of run-time scalars.
                if pypto.is_loop_begin(i):
                    y = pypto.exp(y)
            if "end" in tests:  # noqa: SIM102
                if pypto.is_loop_end(i):
                    y = pypto.sqrt(y)
            if "index" in tests:  # noqa: SIM102
                if i < 128:
                    y = pypto.abs(y)
            if "outer" in tests:  # noqa: SIM102
                if j < 1:
                    y = y * y
            out[i:, :] = y + 1.0


@pypto.frontend.jit
def flash(q: heads(), k: heads(), v: heads(), out: heads(), tiles, block, unroll):
    set_up(**tiles)
    for h in pypto.loop(q.shape[0]):
        for i in pypto.loop(0, q.shape[1], block):
            pypto.set_vec_tile_shapes(*tiles["vec"])
            peak, total = pypto.full([block, 1], -1e30, FP32), pypto.zeros(block, 1)
            mixed = pypto.zeros(block, 128)
            for j in pypto.loop(0, i + 1, block, unroll_list=unroll):
                pypto.set_vec_tile_shapes(1, 64, 128)
                query, keys = block_of(q, h, i, block), block_of(k, h, j, block)
                values = block_of(v, h, j, block)
                pypto.set_vec_tile_shapes(*tiles["vec"])
                scaled = pypto.matmul(query, keys, FP32, b_trans=True) * 128**-0.5
                if pypto.is_loop_end(j):
                    scaled = scaled + pypto.full([block, block], -1e30, FP32).triu(1)
                top = pypto.maximum(peak, scaled.amax(-1, keepdim=True))
                weights, fade = (scaled - top).exp(), (peak - top).exp()
                total[:] = total * fade + weights.sum(-1, keepdim=True)
                peak[:] = top
                mixed[:] = mixed * fade + pypto.matmul(pypto.cast(weights, FP16), values, FP32)
            result = pypto.cast(mixed / total, FP16).reshape([1, block, 128])
            pypto.set_vec_tile_shapes(1, 64, 128)
            pypto.assemble(result, [h, i, 0], out)


@pypto.frontend.jit
def attention(q: fixed(), k: fixed(), v: fixed(), out: fixed(), tiles, block, unroll):
    set_up(**tiles)
    for i in pypto.loop(0, q.shape[0], 64):
        peak, total = pypto.tensor([64, 1], FP32), pypto.tensor([64, 1], FP32)
        mixed = pypto.tensor([64, 128], FP32)
        for j in pypto.loop(0, k.shape[0], block, unroll_list=unroll):
            scores = pypto.matmul(q[i : i + 64, :], k[j : j + block, :], FP32, b_trans=True)
            top, values = scores.amax(-1, keepdim=True), v[j : j + block, :]
            if pypto.is_loop_begin(j):
                weights = (scores - top).exp()
                total[:] = weights.sum(-1, keepdim=True)
                mixed[:] = pypto.matmul(pypto.cast(weights, FP16), values, FP32)
            else:
                top = pypto.maximum(top, peak)
                weights, fade = (scores - top).exp(), (peak - top).exp()
                total[:] = total * fade + weights.sum(-1, keepdim=True)
                mixed[:] = mixed * fade + pypto.matmul(pypto.cast(weights, FP16), values, FP32)
            peak[:] = top
            if pypto.is_loop_end(j):
                out[i:, :] = pypto.cast(mixed / total, FP16)
