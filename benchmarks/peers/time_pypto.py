"""Times PyPTO's cost model on an fp16 add. Runs in PyPTO's own environment."""

import json
from time import perf_counter

import pypto
import torch

SHAPE = [4096, 4096]


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
def add(
    x: pypto.Tensor(SHAPE, pypto.DT_FP16),
    y: pypto.Tensor(SHAPE, pypto.DT_FP16),
    out: pypto.Tensor(SHAPE, pypto.DT_FP16),
):
    pypto.set_vec_tile_shapes(64, 256)
    out[:] = x + y


tensors = [torch.zeros(SHAPE, dtype=torch.float16) for _ in range(3)]
start = perf_counter()
add(*tensors)
print(json.dumps([perf_counter() - start]))
