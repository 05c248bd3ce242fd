"""Prints the figures of docs/accuracy.md.

Usage: uv run python benchmarks/accuracy.py CALIBRATION.json
CALIBRATION.json is the report of the command in that page. It is held against a fitted
launch-plus-roofline formula. PyPTO's rows are fitted again with each op left out.
"""

import json
import sys
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from scipy.optimize import least_squares

from ascendsim.configs.loader import load_device, published_device, with_figures
from ascendsim.ops.ir.program import CubeWork
from ascendsim.simulator.measured.calibration import FOLDS, FittedRow, fit_architecture, folds_of
from ascendsim.simulator.measured.fitting import Case
from ascendsim.simulator.measured.ranges import error_ranges, key_of
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.scores import scores

DATA = Path(__file__).resolve().parent.parent / "data"
TABLES = "kernels tile_sweeps operators pypto_kernels profiles a3_kernels serving_kernels".split()
READ = {
    row.id: (table, row) for table in TABLES for row in read_measurements(DATA / f"{table}.csv")
}
REPORT = json.loads(Path(sys.argv[1]).read_text())
ROWS, PIPES = (TypeAdapter(list[FittedRow]).validate_python(REPORT[x]) for x in ("rows", "pipes"))
CASES = [Case(READ[row.id][1].workload, published_device(row.device)) for row in ROWS]
MEASURED_US = np.array([row.measured_us for row in ROWS])


def ideal_us(case):
    """The tensors' bytes at HBM's peak, and a matmul's arithmetic at the cube's."""
    device, kernel = case.device, case.workload.kernel(case.device)
    problem, tile = kernel.problem, kernel.tile
    tensors = [*problem.call.tensors, *problem.rules.geometry.outputs]
    memory_us = sum(x.size_bytes for x in tensors) / device.bandwidth.hbm_peak_gb_s / 1e3
    if not problem.rules.on_cube:
        return memory_us, 0
    multiplies = (
        times * work.m * work.k * work.n / device.cube.rate(work.rate)
        for stage in problem.program(tile).stages
        for instruction, times in stage.instructions()
        for work in instruction.work
        if isinstance(work, CubeWork)
    )
    return memory_us, sum(multiplies) / device.cube_cores / device.clock_mhz


def roofline_held_out():
    """launch + max(bytes / bandwidth, MACs / peak), fitted for each memory system and runtime."""
    ideal, predicted = np.array(list(map(ideal_us, CASES))), np.zeros(len(ROWS))
    systems = np.array([x.device.memory_system + x.workload.options.runtime for x in CASES])
    folds = np.array(folds_of([case.workload for case in CASES]))

    def formula(figures, rows):
        return np.exp(figures[0]) + (ideal[rows] * np.exp(figures[1:])).max(1)

    for system in set(systems):
        for fold in range(FOLDS):
            train, test = ((systems == system) & side for side in (fold != folds, fold == folds))
            errors = lambda x, rows=train: np.log(formula(x, rows) / MEASURED_US[rows])  # noqa: E731
            figures = least_squares(errors, [1, 0, 0], loss="soft_l1", f_scale=0.1).x
            predicted[test] = formula(figures, test)
    return predicted


def inside_range():
    """For each row, by a range that saw nothing of its source. None where there is none."""
    inside = [None] * len(ROWS)
    groups = [(case.device.architecture, row.source) for case, row in zip(CASES, ROWS, strict=True)]
    for architecture, source in set(groups):
        others = [
            r for r, (a, s) in zip(ROWS, groups, strict=True) if a == architecture and s != source
        ]
        ranges = error_ranges(others, by_source=True)
        for number, row in enumerate(ROWS):
            if groups[number] == (architecture, source) and (found := ranges.get(key_of(row))):
                inside[number] = found.low <= row.measured_us / row.other_sources_us <= found.high
    return inside


def print_table(columns):
    inside = inside_range()
    print(
        "| | Rows | " + " | ".join(columns) + " | In range |\n|---|--:|--:|" + "--:|" * len(columns)
    )
    groupings = (
        ["**All**"] * len(ROWS),
        ["Without `serving_kernels.csv`" * (READ[x.id][0] != "serving_kernels") for x in ROWS],
        [f"`{READ[row.id][0]}.csv`" for row in ROWS],
        [row.family for row in ROWS],
        [case.device.product for case in CASES],
    )
    for groups in groupings:
        found = [scores(zip(groups, times, MEASURED_US, strict=True)) for times in columns.values()]
        for name, first in ((name, x) for name, x in found[0].items() if name):
            cells = [f"{each[name].median:.1%} / {each[name].p90:.0%}" for each in found]
            own = [
                x
                for x, group in zip(inside, groups, strict=True)
                if group == name and x is not None
            ]
            share = f"{np.mean(own):.0%} of {len(own)}" if own else ""
            print(f"| {name} | {first.rows} | {' | '.join(cells)} | {share} |")


def pypto_with_each_op_left_out():
    """The other figures stay as shipped, since the library's rows decide them."""
    own = [n for n, row in enumerate(ROWS) if key_of(row) == "pypto"]
    start = {"runtime": CASES[own[0]].device.runtime.model_dump()}
    device = with_figures(load_device(ROWS[own[0]].device), start, "published", "assumed")
    cases, ops = [Case(CASES[n].workload, device) for n in own], [CASES[n].workload.op for n in own]
    _, (predicted,) = fit_architecture(cases, list(MEASURED_US[own]), [ops])
    return scores(zip(["all"] * len(own), predicted, MEASURED_US[own], strict=True))["all"]


if __name__ == "__main__":
    print_table(
        {
            "Cross-validated": [row.held_out_us for row in ROWS],
            "Source left out": [row.other_sources_us for row in ROWS],
            "Unfitted": [row.before_us for row in ROWS],
            "Roofline formula": roofline_held_out(),
        }
    )
    for column in ("held_out_us", "other_sources_us"):
        print("Pipes,", column, scores(("all", getattr(x, column), x.measured_us) for x in PIPES))
    print("PyPTO, with each op left out:", pypto_with_each_op_left_out())
