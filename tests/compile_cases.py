"""The stored measurements of the real compilers, and the kernels that they were taken on."""

import csv
import json
import runpy
import sys
from functools import cache
from pathlib import Path

import pytest

import ascendsim as sim
from ascendsim import pypto, triton
from ascendsim.ops.ir.subject import Need

A2 = sim.device("a2")


def table_of(stack):
    return Path(__file__).parent.parent / "data" / f"{stack}_compiles.csv"


def rows_of(stack):
    with open(table_of(stack), newline="") as file:
        return list(csv.DictReader(file))


@cache
def kernels_of(stack):
    # stand_ins() would do, but it imports torch.
    with pytest.MonkeyPatch.context() as patch:
        for name, module in ({"pypto": pypto} | triton.MODULES).items():
            patch.setitem(sys.modules, name, module)
        return runpy.run_path(str(Path(__file__).with_name(f"compile_{stack}_kernels.py")))


def call_of(stack, row):
    """The kernel, its operands and its keywords."""
    kernel = kernels_of(stack)[row["kernel"]]
    pairs = (text.split(":") for text in row["operands"].split())
    specs = [sim.spec([int(n) for n in shape.split("x")], dtype) for shape, dtype in pairs]
    return kernel[(4,)] if stack == "triton" else kernel, specs, json.loads(row["settings"])


def traced(stack, row, need=Need.TRIAL):
    kernel, specs, keywords = call_of(stack, row)
    return kernel.bind(specs, keywords).trace(A2, None, need).alone
