"""Fits the systems' figures to data/collectives.csv, and gives the error with each source left out.

The figures that it prints are those of grade `fitted` in configs/systems.
"""

import csv
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import ascendsim as sim
from ascendsim.configs.system_loader import load_system, with_link_figures

# Where each fit starts, and is drawn back to. None is taken from the rows: these are the links'
# nominal rates, the host's cost of a launch for a start, and no further costs to speak of.
STARTS = {
    "a2": {
        "levels.server.bandwidth_gb_s": 28, "hccl.start_us": 36, "hccl.peer_us": 1.1,
        "hccl.exchange_peer_us": 1.1, "hccl.staging_gb_s": 750, "hccl.unaligned_sum_cost": 1,
    },
    "a3": {
        "hccl.start_us": 36, "hccl.aiv_start_us": 5, "hccl.aiv_peer_us": 0.1,
        "hccl.wait_peer_us": 0.1, "hccl.staging_gb_s": 750,
    },
}  # fmt: skip
PULL = 0.05  # Of a figure towards its start, against a row's error. Both are logarithms.


def predicted_us(row, system):
    dtype, dies = sim.spec(1, row["dtype"]).dtype, int(row["dies"])
    each = int(row["bytes"]) // dtype.size_bytes // dies
    x = sim.spec(each if row["op"] == "all_gather" else each * dies, dtype)
    how, device = row["how_timed"], sim.device(row["device"])
    time_us = sim.simulate(
        row["op"], x, dies=dies, aiv="AIV" in how, device=device, system=system,
        cache="in-model" if "vLLM" in how else "cold",
    ).time_us  # fmt: skip
    # Round an eager call, the timer also sees the host.
    return (
        max(time_us, device.host.collective_call_us + device.host.launch_us)
        if "eager" in how
        else time_us
    )


def ratios(rows, system):
    return np.array([predicted_us(row, system) / float(row["median_us"]) for row in rows])


def fitted(name, rows):
    starts = np.array(list(STARTS[name].values()), float)

    def system(logs):
        figures = dict(zip(STARTS[name], (starts * np.exp(logs)).tolist(), strict=True))
        return with_link_figures(load_system(name), figures, "the fit")

    def misses(logs):
        return np.concatenate([np.log(ratios(rows, system(logs))), PULL * logs])

    found = least_squares(
        misses, 0 * starts, loss="soft_l1", f_scale=0.1, diff_step=1e-3, xtol=1e-3
    )
    return system(found.x)


def show(title, found):
    errors = abs(found - 1)
    low, high = np.quantile(1 / found, [0.1, 0.9])
    print(
        f"{title:<44}{len(found):>4} rows  median {np.median(errors):5.1%}  90th percentile "
        f"{np.quantile(errors, 0.9):5.1%}  measured / predicted {low:.2f} to {high:.2f}"
    )


def main():
    with (Path(__file__).parent.parent / "data/collectives.csv").open() as file:
        every = list(csv.DictReader(file))
    found = {"shipped figures": [], "a fifth of the sizes left out": [], "source left out": []}
    for name, keys in STARTS.items():
        rows = [row for row in every if sim.device(row["device"]).system.name == name]
        figures = fitted(name, rows).figures()
        print(name, *(f"{key} = {figures[key]:.3g}" for key in keys), sep="\n  ")
        found["shipped figures"].append(ratios(rows, load_system(name)))
        sizes = sorted({int(row["bytes"]) for row in rows})
        groups = {
            "a fifth of the sizes left out": lambda row, sizes=sizes: (
                sizes.index(int(row["bytes"])) % 5
            ),
            "source left out": lambda row: row["source"],
        }
        for title, group_of in groups.items():
            own = []
            for group in dict.fromkeys(map(group_of, rows)):
                system = fitted(name, [row for row in rows if group_of(row) != group])
                own.append(ratios([row for row in rows if group_of(row) == group], system))
                if isinstance(group, str):
                    show(f"  without {group}", own[-1])
            show(f"{name}, {title}", np.concatenate(own))
            found[title] += own
    for title, parts in found.items():
        show(f"All, {title}", np.concatenate(parts))


if __name__ == "__main__":
    main()
