"""A gated feed-forward layer in PyPTO. Run it with: ascendsim kernel examples/ffn_kernel.py"""

import numpy as np
import pypto


def matrix_type():
    return pypto.Tensor([pypto.STATIC, pypto.STATIC], pypto.DT_FP16)


@pypto.frontend.jit
def gated_ffn(
    x: matrix_type(),
    gate: matrix_type(),
    up: matrix_type(),
    down: matrix_type(),
    out: matrix_type(),
):
    pypto.set_cube_tile_shapes([128, 128], [64, 256], [128, 128])
    pypto.set_vec_tile_shapes(8, 1024)
    pypto.set_semantic_label("project")
    opening = pypto.matmul(x, gate, pypto.DT_FP32)
    content = pypto.matmul(x, up, pypto.DT_FP32)
    pypto.set_semantic_label("activate")
    hidden = pypto.cast(opening * pypto.sigmoid(opening) * content, pypto.DT_FP16)
    pypto.set_semantic_label("project back")
    out[:] = hidden @ down


rng = np.random.default_rng(0)
shapes = (512, 768), (768, 2048), (768, 2048), (2048, 768)
x, gate, up, down = (rng.normal(0, 0.1, shape).astype(np.float16) for shape in shapes)
out = np.empty_like(x)
gated_ffn(x, gate, up, down, out)

opening, content = np.float32(x) @ np.float32(gate), np.float32(x) @ np.float32(up)
expected = (opening / (1 + np.exp(-opening)) * content) @ np.float32(down)
np.testing.assert_allclose(out, expected, atol=2e-3)
