"""Holds the models of compile time and memory against the real compilers, and fits their rates.

    python benchmarks/compile_costs.py                 on the stored measurements
    python benchmarks/compile_costs.py pypto PYTHON    measures again, in about 7 minutes of CPU
    python benchmarks/compile_costs.py triton PYTHON   the same, in about 20 s

PYTHON has pypto 0.2.0 and torch, or triton-ascend and ascendnpu-ir. Measuring needs Linux.
"""

import argparse
import csv
import json
import multiprocessing
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np

import ascendsim as sim
from ascendsim.ops.stacks.pypto.compiler.cost import totals_of
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.ops.stacks.triton.cost import block_statements
from ascendsim.triton.real_compiler import PYTHON_VARIABLE

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from compile_cases import A2, call_of, rows_of, table_of, traced

TERMS = {
    ("pypto", "cpu_s"): ("graphs", "ops", "gathers", "rows", "pairs"),
    ("pypto", "peak_bytes"): ("base", "ops", "gathers", "rows"),
    ("triton", "cpu_s"): ("base", "statements"),
    ("triton", "peak_bytes"): ("base",),
}


def measure_pypto(rows, python):
    job, asked = Path(__file__).with_name("pypto_compile_job.py"), "\n".join(map(json.dumps, rows))
    ran = subprocess.run([python, job], input=asked, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in ran.stdout.splitlines()]


def _triton_row(row):
    kernel, specs, keywords = call_of("triton", row)
    assert sim.check(kernel, *specs, **keywords, compiler=True).compiles
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = round(used.ru_utime + used.ru_stime, 2)
    return row | {"cpu_s": cpu_s, "peak_bytes": 1024 * used.ru_maxrss}


def measure_triton(rows, python):
    """A process knows only the sum of its children's times, so each row gets a new one."""
    os.environ[PYTHON_VARIABLE] = python
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        return pool.map(_triton_row, rows, chunksize=1)


def terms_of(stack, kernel):
    if stack == "pypto":
        return {"base": 1} | totals_of(kernel)._asdict()
    return {"base": 1, "statements": block_statements(kernel.code)}


def fitted(terms, measured):
    """Least squares on the relative error."""
    relative = terms / measured[:, None]
    scale = relative.max(0).clip(1e-30)
    return np.linalg.lstsq(relative / scale, np.ones(len(measured)), rcond=None)[0] / scale


def errors_text(predicted, measured):
    median, most, worst = np.quantile(abs(predicted / measured - 1), (0.5, 0.9, 1))
    return f"median {median:.0%}, nine in ten within {most:.0%}, worst {worst:.0%}"


def report(stack, rows):
    kernels, names = [traced(stack, row) for row in rows], np.array([x["kernel"] for x in rows])
    counted = [terms_of(stack, kernel) for kernel in kernels]
    costs = [stack_of(kernel.options).compile_cost(kernel, A2) for kernel in kernels]
    print(f"{stack}: {len(rows)} compiles of {len(set(names))} kernels")
    for column, field in (("cpu_s", "seconds"), ("peak_bytes", "memory_bytes")):
        own = TERMS[stack, column]
        terms = np.array([[x[name] for name in own] for x in counted], float)
        measured, unseen = np.array([float(row[column]) for row in rows]), np.zeros(len(rows))
        for left_out in (names == name for name in set(names)):
            unseen[left_out] = terms[left_out] @ fitted(terms[~left_out], measured[~left_out])
        rates = zip(own, fitted(terms, measured), strict=True)
        shipped = np.array([getattr(cost, field) for cost in costs])
        print(f"  {column}, from {measured.min():.3g} to {measured.max():.3g}")
        print(f"    fitted rates:         {', '.join(f'{name} {x:.3g}' for name, x in rates)}")
        print(f"    as shipped:           {errors_text(shipped, measured)}")
        print(f"    each kernel left out: {errors_text(unseen, measured)}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stack", nargs="?", choices=("pypto", "triton"))
    parser.add_argument("python", nargs="?")
    parser.add_argument("--below", type=float, metavar="S", help="only rows that took less")
    parser.add_argument("--write", action="store_true", help="store the new measurements")
    asked = parser.parse_args()
    for stack in [asked.stack] if asked.stack else ("pypto", "triton"):
        stored = rows_of(stack)
        rows = [x for x in stored if not asked.below or float(x["cpu_s"]) < asked.below]
        if asked.python:
            rows = (measure_pypto if stack == "pypto" else measure_triton)(rows, asked.python)
        if asked.write:
            if len(rows) < len(stored):
                sys.exit(f"Only {len(rows)} of {len(stored)} were measured, so none is stored.")
            with open(table_of(stack), "w", newline="") as file:
                writer = csv.DictWriter(file, list(stored[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(rows)
        report(stack, rows)


if __name__ == "__main__":
    main()
