"""Draws data/profiles.csv from whole-model profiles: a row for each kernel, at its median.

Usage: uv run python benchmarks/profile_rows.py NAME_CHIP.csv... > data/profiles.csv
"""

import csv
import json
import sys
from pathlib import Path
from statistics import median

from ascendsim.configs.loader import load_device
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.tensors import Spec
from ascendsim.simulator.measured.attributes import guesses_work
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.timers import telling
from ascendsim.simulator.schedule.counters import COUNTERS

COLUMNS = (
    "id",
    "device",
    "op",
    "inputs",
    "dtypes",
    "attrs",
    "cores",
    "cache",
    "samples",
    "median_us",
    "source",
    *(f"{name}_time(us)" for name in COUNTERS),
)
FAMILIES = ("elementwise", "reduction", "normalisation", "matmul")
SOURCES = {"deepseek_v3_prefill": "msopmodeling"}  # Rows of kernels.csv come from the same runs.


def cells_of(workload):
    """None if our own format cannot say what it is."""
    op = find_op(workload.op)
    if not op.listed or op.family not in FAMILIES or guesses_work(workload):
        return None
    operands, attrs = list(workload.operands), {k: x for k, x in workload.keywords if x}
    while operands and operands[-1] is None:
        operands.pop()
    if len(operands) > 1 and operands[-1] == 1:
        operands[-1], attrs["scalar"] = Spec((1,), operands[0].dtype), True
    if not operands or not all(isinstance(x, Spec) for x in operands):
        return None
    if workload.op == "matmul":
        scales = {
            "per_channel": attrs.pop("scale", None),
            "per_token": attrs.pop("token_scale", None),
        }
        attrs |= {
            "dequant": "+".join(k for k, x in scales.items() if x),
            "b_format": operands[1].format,
        }
        operands += filter(None, [attrs.pop("bias", None)])
    attrs["compiled"] = workload.options.form is not None
    inputs = ";".join("x".join(map(str, x.shape or (1,))) for x in operands)
    text = json.dumps({k: x for k, x in attrs.items() if x}, separators=(",", ":"))
    dtypes, options = ";".join(x.dtype for x in operands), workload.options
    return workload.op, inputs, dtypes, text * (text != "{}"), options.cores, options.cache


if __name__ == "__main__":
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(COLUMNS)
    for path in map(Path, sys.argv[1:]):
        (model, _, chip), times = path.stem.rpartition("_"), {}
        device = load_device(chip)
        for row in read_measurements(path):
            if row.workload and row.measured_us and (cells := cells_of(row.workload_on(device))):
                times.setdefault(cells, []).append(row)
        for number, (cells, found) in enumerate(times.items(), 1):
            time_us = median(x.measured_us for x in found)
            counted = [x.counters_us for x in found if x.counters_us]
            busy_us = telling(
                counted and {k: median(x[k] for x in counted) for k in COUNTERS}, time_us
            )
            figures = len(found), round(time_us, 2), SOURCES.get(model, model)
            pipes = (round(busy_us[name], 2) if name in busy_us else "" for name in COUNTERS)
            writer.writerow((f"{model}-{number}", chip, *cells, *figures, *pipes))
