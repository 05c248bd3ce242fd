"""Times Triton's interpreter on the example kernels. Prints JSON: the seconds of each.

It runs in an environment with triton-ascend 3.2.0, torch, and NumPy below 2.3.
"""

import json
import os
import runpy
import sys
import time

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton

triton.autotune = lambda **ignored: lambda kernel: kernel  # The real one needs a chip.

seconds = {}
for name, file, shapes, dtype, grid, numbers, constants in json.loads(sys.argv[1]):
    kernel = runpy.run_path(file)[name]
    tensors = [torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes]
    start = time.perf_counter()
    kernel[tuple(grid)](*tensors, *numbers, **constants)
    seconds[name] = time.perf_counter() - start
print(json.dumps(seconds))
