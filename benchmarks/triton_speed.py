"""Speed on the three Triton examples, as ratios within one run.

    ASCENDSIM_TRITON_PYTHON=PYTHON uv run python benchmarks/triton_speed.py

PYTHON has triton-ascend 3.2.0, ascendnpu-ir 1.2.0, torch, and NumPy below 2.3. No timed run reuses
another's compilation. The start of a process is left out on both sides.
"""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ascendsim as sim
from ascendsim import triton
from ascendsim.triton import real_compiler
from ascendsim.triton.standalone import standalone

HERE = Path(__file__).resolve().parent
PYTHON = os.environ[real_compiler.PYTHON_VARIABLE]
# Imports are done before the clock starts.
COMPILE = """
import time, triton.backends.ascend.compiler, compile_job, launch
start = time.perf_counter()
assert compile_job._answer("Ascend910B1", {})["compiles"]
print(time.perf_counter() - start)
"""


def launches(times=1):
    """Shapes, dtype, grid, numbers and constexprs. The grids are `times` as large."""
    rows, m, heads = 512 * times, 1024 * times, 4 * times
    return {
        "softmax": (
            [(rows, 1000)] * 2, "float32", (rows,), (rows, 1000), {"ROWS": 1, "BLOCK": 1024},
        ),
        "matmul": (
            [(m, 512), (512, 1024), (m, 1024)], "float16", (m // 64, 16), (m, 1024, 512),
            {"BM": 64, "BN": 64, "BK": 64},
        ),
        "flash": (
            [(heads, 1024, 128)] * 4, "float16", (16, heads), (1024, 0.088),
            {"BM": 64, "BN": 64, "WIDTH": 128},
        ),
    }  # fmt: skip


def file_of(name):
    return str(HERE.parent / "examples" / f"triton_{name}.py")


def least_seconds(name, launch, verb, with_values=False):
    shapes, dtype, grid, numbers, constants = launch
    normal, found = np.random.default_rng(0).normal, []
    tensors = [normal(size=x).astype(dtype) if with_values else sim.spec(x, dtype) for x in shapes]
    for _ in range(5):
        kernel = runpy.run_path(file_of(name))[name].jit
        start = time.perf_counter()
        verb(kernel[grid], *tensors, *numbers, **constants)
        found.append(time.perf_counter() - start)
    return min(found)


def compiler_seconds(name, launch):
    shapes, dtype, grid, numbers, constants = launch
    operands = [*(sim.spec(x, dtype) for x in shapes), *numbers]
    bound = runpy.run_path(file_of(name))[name].jit[grid].bind(operands, constants)
    files = standalone(bound.settled(sim.device("a2")))
    files["compile_job.py"] = Path(real_compiler.__file__).with_name("compile_job.py").read_text()
    with TemporaryDirectory() as folder:
        for file, text in files.items():
            Path(folder, file).write_text(text)
        command = [PYTHON, "-c", COMPILE]
        return min(float(subprocess.check_output(command, cwd=folder)) for _ in range(3))


sys.modules.update(triton.MODULES)
for name, launch in launches().items():
    ours, theirs = least_seconds(name, launch, sim.check), compiler_seconds(name, launch)
    print(f"Verdict on {name}: {1e3 * ours:.0f} ms, {theirs / ours:.1f}x the compiler (5 wanted)")
jobs = json.dumps([(name, file_of(name), *x) for name, x in launches().items()])
peer = json.loads(subprocess.check_output([PYTHON, HERE / "peers" / "time_triton.py", jobs]))
for name, launch in launches().items():
    ours = least_seconds(name, launch, sim.simulate, with_values=True)
    print(f"Values of {name}: {ours:.2f} s, {peer[name] / ours:.1f}x the interpreter (10 wanted)")
for name in launches():
    small, large = (least_seconds(name, launches(n)[name], sim.simulate) for n in (1, 100))
    print(f"Time of {name}: {1e3 * small:.0f} ms, {large / small:.2f}x at 100x the grid (2 wanted)")
