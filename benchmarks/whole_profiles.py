"""Replays whole-model profiles, each with figures from a fit that saw nothing of its source.

Usage: uv run python benchmarks/whole_profiles.py NAME_CHIP.csv...
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np
from profile_rows import SOURCES

from ascendsim.configs.loader import load_device, published_device, with_figures
from ascendsim.reports.results.counters import Counters
from ascendsim.simulator.measured.attributes import guesses_work
from ascendsim.simulator.measured.fitting import Case, Model, fit, refit
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.replay import predict, replay
from ascendsim.simulator.measured.timers import telling

TABLES = "kernels tile_sweeps operators pypto_kernels profiles a3_kernels serving_kernels".split()
DATA = Path(__file__).parent.parent / "data"
unfitted = cache(published_device)


def fitted_cases(architecture):
    """Each with its measured time and its source."""
    for table in TABLES:
        for row in read_measurements(DATA / f"{table}.csv"):
            if not (row.workload and row.measured_us) or guesses_work(row.workload):
                continue
            device = unfitted(row.device)
            if device.architecture == architecture and predict(row.workload, device, True).time_us:
                yield Case(row.workload, device, timer=row.timer), row.measured_us, row.source
                for counter, busy_us in telling(row.counters_us, row.measured_us).items():
                    yield Case(row.workload, device, counter), busy_us, row.source


def cells(path, device):
    found = replay(path.name, read_measurements(path), {}, device, None, lambda *_: None)
    pairs = [(x.predicted_us, x.measured_us) for x in found.rows if x.predicted_us]
    ours, real = np.array([pair for pair in pairs if pair[1]]).T
    median, core_time = np.median(abs(ours / real - 1)), found.core_time
    errors = f"{median:.1%} / {core_time.weighted_error:.1%}"
    if pipes := Counters(found.rows).scores().get("all"):
        errors += f"; {pipes.rows} pipes, {pipes.median:.0%}"
    return f"{core_time.covered_share:.1%}", errors, f"{ours.sum() / real.sum():.2f}"


if __name__ == "__main__":
    profiles = [(path, *path.stem.rsplit("_", 1)) for path in map(Path, sys.argv[1:])]
    cases, times_us, sources = zip(
        *fitted_cases(unfitted(profiles[0][2]).architecture), strict=True
    )
    model, measured_us = Model(cases), np.array(times_us)
    fit(model, measured_us, lambda: None)
    print("| Profile | Core time predicted | Left out | Its total | Shipped figures |")
    for path, name, chip in profiles:
        others = [n for n, source in enumerate(sources) if source != SOURCES.get(name, name)]
        figures = model.figures(refit(model, others, measured_us), unfitted(chip))
        left_out = cells(path, with_figures(unfitted(chip), figures, "a fit"))
        print(f"| {name} | {' | '.join(left_out)} | {cells(path, load_device(chip))[1]} |")
