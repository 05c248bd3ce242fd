"""Checks the published accuracy in two independent ways.

Usage: uv run python benchmarks/accuracy.py CALIBRATION.json [--refit]
CALIBRATION.json is the report of the command in docs/accuracy.md. It is held against a fitted
launch-plus-roofline formula. --refit also repeats the cross-validation with a whole fit for each
fold, so that not even the slopes are shared.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from ascendsim.configs.loader import published_device
from ascendsim.simulator.measured.calibration import FOLDS, folds_of
from ascendsim.simulator.measured.fitting import Case, Model, fit
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.scores import scores

ROWS = read_measurements(Path(__file__).resolve().parent.parent / "data" / "kernels.csv")
DEVICES = [published_device(row.device) for row in ROWS]
MEASURED_US = np.array([row.measured_us for row in ROWS])
FOLD = np.array(folds_of([row.workload for row in ROWS]))


def ideal_us(row, device):
    """The tensors' bytes at HBM's peak, and a matmul's arithmetic at the cube's."""
    problem, _ = row.workload.problem(device)
    tensors = [*problem.call.tensors, *problem.geometry.outputs]
    memory_us = sum(x.size_bytes for x in tensors) / device.bandwidth.hbm_peak_gb_s / 1e3
    if not problem.on_cube:
        return memory_us, 0
    macs_per_us = device.cube.rate(problem.product.rate) * device.cube_cores * device.clock_mhz
    return memory_us, np.prod(problem.product.space, dtype=float) / macs_per_us


def roofline_held_out():
    """launch + max(bytes / bandwidth, MACs / peak), with three figures for each memory system."""
    ideal = np.array(list(map(ideal_us, ROWS, DEVICES)))
    systems, predicted = np.array([device.memory_system for device in DEVICES]), np.zeros(len(ROWS))

    def formula(figures, rows):
        return np.exp(figures[0]) + (ideal[rows] * np.exp(figures[1:])).max(1)

    for system in set(systems):
        for fold in range(FOLDS):
            train, test = ((systems == system) & side for side in (fold != FOLD, fold == FOLD))
            errors = lambda x, rows=train: np.log(formula(x, rows) / MEASURED_US[rows])  # noqa: E731
            predicted[test] = formula(
                least_squares(errors, [1, 0, 0], loss="soft_l1", f_scale=0.1).x, test
            )
    return predicted


def refitted(architecture, fold):
    own = np.array([device.architecture == architecture for device in DEVICES])
    train, test = (np.flatnonzero(own & side) for side in (fold != FOLD, fold == FOLD))
    model = Model([Case(ROWS[n].workload, DEVICES[n]) for n in train])
    point = fit(model, MEASURED_US[train], lambda: None)
    model.cases = [Case(ROWS[n].workload, DEVICES[n]) for n in test]
    model.devices = {case.device.name: case.device for case in model.cases}
    return test, model.predicted_us(point, range(len(test)))


def print_table(report, columns):
    print("| | Rows | " + " | ".join(columns) + " |\n|---|--:|" + "--:|" * len(columns))
    for by in ("all", "family", "device"):
        groups = [row.get(by, "all") for row in report]
        found = [scores(zip(groups, times, MEASURED_US, strict=True)) for times in columns.values()]
        for name, first in found[0].items():
            cells = " | ".join(f"{each[name].median:.1%} / {each[name].p90:.0%}" for each in found)
            print(f"| {name} | {first.rows} | {cells} |")


if __name__ == "__main__":
    report = json.loads(Path(sys.argv[1]).read_text())["rows"]
    assert [row["id"] for row in report] == [row.id for row in ROWS]
    columns = {
        "ascendsim": [row["held_out_us"] for row in report],
        "Source left out": [row["other_sources_us"] for row in report],
        "Unfitted": [row["before_us"] for row in report],
        "Roofline formula": roofline_held_out(),
    }
    if "--refit" in sys.argv:
        columns["Whole refit"] = np.zeros(len(ROWS))
        jobs = [
            (a, fold) for a in sorted({d.architecture for d in DEVICES}) for fold in range(FOLDS)
        ]
        with ProcessPoolExecutor() as executor:
            for rows, predicted in executor.map(refitted, *zip(*jobs, strict=True)):
                columns["Whole refit"][rows] = predicted
    print_table(report, columns)
