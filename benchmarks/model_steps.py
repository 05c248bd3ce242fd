"""Holds `ascendsim model` against the measured steps of data/steps.csv."""

import csv
import statistics
from collections import defaultdict
from pathlib import Path

import ascendsim as sim

ROOT = Path(__file__).parent.parent


def predicted_ms(row):
    found = sim.model(
        ROOT / "tests/data/models" / row["model"].lower(),
        batch=int(row["batch"]),
        context=int(row["context"]),
        tokens=int(row["tokens"]),
        engine="transformers" if row["engine"].startswith("transformers") else "server",
        launch=row["mode"],
        devices=row["device"],
    )
    (result,) = found.results.values()
    return (result.time_us if row["figure"] == "sum of kernels" else result.step_us) / 1e3


def main():
    with (ROOT / "data/steps.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["dies"] == "1"]
    errors = defaultdict(list)
    for row in rows:
        ours, real = predicted_ms(row), float(row["step_ms"])
        errors[row["phase"]].append(abs(ours / real - 1))
        print(
            f"{row['device']:8} {row['model']:11} {row['phase']:8} {row['batch']:>4} x "
            f"{row['context']:<5} {row['engine'][:12]:13}{row['mode']:6} {row['figure']:15}"
            f"{row['grade']} {real:8.1f} ms, ours {ours:8.1f} {ours / real - 1:+5.0%}"
        )
    for phase, own in errors.items():
        print(f"{phase}: {len(own)} rows, median {statistics.median(own):.1%}, most {max(own):.1%}")


if __name__ == "__main__":
    main()
