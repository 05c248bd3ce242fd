"""A softmax in PyPTO. Run it with: ascendsim kernel examples/softmax_kernel.py"""

import numpy as np
import pypto


def rows_type():
    return pypto.Tensor([pypto.DYNAMIC, 1024], pypto.DT_FP32)


BLOCK = 128


@pypto.frontend.jit
def softmax(x: rows_type(), out: rows_type()):
    pypto.set_vec_tile_shapes(8, 1024)
    for start in pypto.loop(0, x.shape[0], BLOCK, name="rows"):
        rows = pypto.view(x, [BLOCK, 1024], [start, 0])
        powers = pypto.exp(rows - pypto.amax(rows, -1, keepdim=True))
        out[start:, :] = powers / pypto.sum(powers, -1, keepdim=True)


x = np.random.default_rng(0).normal(size=(1000, 1024)).astype(np.float32)
out = np.empty_like(x)
softmax(x, out)
np.testing.assert_allclose(out, np.exp(x) / np.exp(x).sum(-1, keepdims=True), rtol=1e-5)
