"""For the Python that has pypto 0.2.0 and torch: see compile_costs.py. It needs Linux and g++.

It reads rows as lines of JSON, compiles each in a child of its own, and prints them with what
that took. Nothing is run.
"""

import json
import os
import resource
import runpy
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pypto
import torch

KERNELS = Path(__file__).resolve().parent.parent / "tests" / "compile_pypto_kernels.py"
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
TIME_LIMIT_S = 180
TILE_GRAPH = 1  # The `graphtype`, in its dump, of a body that has been cut into tiles.


def compiling_only(function, jit=pypto.frontend.jit):
    kernel = jit(function, runtime_options={"run_mode": pypto.RunMode.SIM})
    kernel._run_with_cpu = lambda *_: None  # This would go on to PyPTO's own cost model.
    kernel._captured_locals = None  # Or the kernel would see this function's locals.
    return kernel


def tensor(text):
    shape, dtype = text.split(":")
    return torch.empty([int(n) for n in shape.split("x")], dtype=DTYPES[dtype])


def measured(row):
    kernel = runpy.run_path(str(KERNELS))[row["kernel"]]
    kernel(*map(tensor, row["operands"].split()), **json.loads(row["settings"]))
    own, tools = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    (dump,) = Path("output").glob("*/program.json")
    graphs = [x for x in json.loads(dump.read_text())["functions"] if x["graphtype"] == TILE_GRAPH]
    return {
        "cpu_s": round(sum(x.ru_utime + x.ru_stime for x in (own, tools)), 2),
        "tools_cpu_s": round(tools.ru_utime + tools.ru_stime, 2),
        "peak_bytes": 1024 * max(own.ru_maxrss, tools.ru_maxrss),
        "graphs": len(graphs),
        "graph_ops": sum(len(x["operations"]) for x in graphs),
    }


def main():
    pypto.frontend.jit = compiling_only
    for row in map(json.loads, sys.stdin.readlines()):
        # PyPTO keeps global state, writes into the working directory and may kill its process.
        with TemporaryDirectory() as folder:
            answer = Path(folder, "answer.json")
            if (child := os.fork()) == 0:
                os.chdir(folder)
                os.dup2(2, 1)
                signal.alarm(TIME_LIMIT_S)
                try:
                    answer.write_text(json.dumps(row | measured(row)))
                except Exception as error:
                    print(f"{row}: {error!s:.400}", file=sys.stderr, flush=True)
                os._exit(0)
            os.waitpid(child, 0)
            if answer.exists():
                print(answer.read_text(), flush=True)


if __name__ == "__main__":
    main()
