"""Fits Triton's three launch figures to the sweeps of data/tile_sweeps.csv, and scores them.

    uv run python benchmarks/triton_times.py

Every other figure stays as it is shipped. Each sweep is predicted from a fit to the others.
"""

import csv
from itertools import permutations
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from ascendsim.configs.loader import load_device, published_device, with_figures
from ascendsim.simulator.measured.parameters import PARAMETERS
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.schedule.launches import cycles_alone

TABLE = Path(__file__).resolve().parent.parent / "data" / "tile_sweeps.csv"
FITTED = [x for x in PARAMETERS if x.key.startswith("triton.")]
with TABLE.open() as file:
    pairs = zip(csv.DictReader(file), read_measurements(TABLE), strict=True)
    SWEEPS, ROWS = zip(
        *((x["sweep"], row) for x, row in pairs if x["source"] == "akg-triton"), strict=True
    )
MEASURED_US = np.array([row.measured_us for row in ROWS])
CHIP = load_device(ROWS[0].device)
START = np.log([published_device(CHIP.name).figures()[x.key] for x in FITTED])
BOUNDS = np.log([[x.low for x in FITTED], [x.high for x in FITTED]])


def predicted_us(point):
    device = with_figures(
        CHIP, {x.key: float(np.exp(n)) for x, n in zip(FITTED, point, strict=True)}, "a fit"
    )
    return (
        np.array([cycles_alone(row.workload.kernel(device), device) for row in ROWS])
        / CHIP.clock_mhz
    )


def fitted(rows):
    def errors(point):
        return np.append(np.log(predicted_us(point) / MEASURED_US)[rows], 0.05 * (point - START))

    return least_squares(
        errors, START, bounds=BOUNDS, loss="soft_l1", f_scale=0.1, diff_step=0.01
    ).x


def score(title, times_us):
    errors = np.abs(times_us / MEASURED_US - 1)
    right = [
        times_us[a] > times_us[b]
        for a, b in permutations(range(len(ROWS)), 2)
        if SWEEPS[a] == SWEEPS[b] and MEASURED_US[a] > 1.1 * MEASURED_US[b]
    ]
    pairs = f"{sum(right)} of {len(right)} pairs in order"
    print(f"{title}: median {np.median(errors):.1%}, worst {errors.max():.1%}, {pairs}")


held_out, whole = np.zeros(len(ROWS)), fitted(slice(None))
for sweep in dict.fromkeys(SWEEPS):
    own = np.array(SWEEPS) == sweep
    held_out[own] = predicted_us(fitted(~own))[own]
for sweep, row, time_us in zip(SWEEPS, ROWS, held_out, strict=True):
    setting = f"tile {row.workload.tile} grid {row.workload.options.grid}"
    print(f"{sweep} {setting}: {time_us:.2f} us for {row.measured_us}")
score("Each sweep left out", held_out)
score("Unfitted", predicted_us(START))
score("Fitted to all", predicted_us(whole))
for parameter, value in zip(FITTED, whole, strict=True):
    print(f"{parameter.key} = {np.exp(value):.4g}")
