"""Fits the systems' figures to data/collectives.csv, and gives the error on rows left out.

It prints the figures of grade `fitted` and the `accuracy` tables that configs/systems holds.
"""

import csv
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import ascendsim as sim
from ascendsim.configs.system_loader import load_system, with_link_figures
from ascendsim.ops.ir.options import Options
from ascendsim.simulator.measured.workload import Workload
from ascendsim.simulator.pipes.links import UNALIGNED
from ascendsim.simulator.schedule.launches import link_timing

# Where each fit starts, and is drawn back to: a link's rate in one plain copy, the host's cost of
# a torch call for a start, a link's latency for a peer, and half of HBM's rate for a copy.
PRIORS = {
    "a2": {
        "levels.server.bandwidth_gb_s": 20.9, "hccl.start_us": 36, "hccl.peer_us": 1.1,
        "hccl.exchange_peer_us": 1.1, "hccl.staging_gb_s": 750, UNALIGNED: 1,
    },
    "a3": {
        "hccl.start_us": 36, "hccl.aiv_start_us": 5, "hccl.aiv_peer_us": 0.1,
        "hccl.wait_peer_us": 0.1, "hccl.staging_gb_s": 750,
    },
}  # fmt: skip
PULL = 0.05  # Of a figure towards its prior, against a row's error. Both are logarithms.
FOLDS, FEWEST_ROWS = 5, 8
HOST = sim.device("a2").host
HOST_US = HOST.collective_call_us + HOST.launch_us


def links_of(row, system):
    dtype, dies = sim.spec(1, row["dtype"]).dtype, int(row["dies"])
    share = int(row["bytes"]) // dtype.size_bytes // dies
    if "size rounded" in row["doubt"]:  # They are a model's activations, so they were aligned.
        share = round(share / 256) * 256
    x = sim.spec(share if row["op"] == "all_gather" else share * dies, dtype)
    keywords = ("dies", dies), ("aiv", "AIV" in row["how_timed"])
    options = Options(cache="in-model" if "vLLM" in row["how_timed"] else "cold")
    return link_timing(Workload(row["op"], (x,), keywords, options).on_links(system))


def column(rows, name, kind=str):
    return np.array([kind(row[name]) for row in rows])


def timed_by(rows, words):
    return np.array([words in row["how_timed"] for row in rows], bool)


def on_the_timer_us(rows, chip_us, start_us, host_us):
    """In a loop of eager calls the host runs ahead. In one call, it takes the start's place."""
    looped_us = np.where(timed_by(rows, "host clock"), np.maximum(chip_us, host_us), chip_us)
    return np.where(timed_by(rows, "one eager call"), chip_us - start_us + host_us, looped_us)


def robust_fit(rows, priors, predicted_us):
    """Each source's host is fitted too, so that it stays out of the chip's figures."""
    sources, which = np.unique(column(rows, "source"), return_inverse=True)
    starts, measured_us = np.r_[priors, [HOST_US] * len(sources)], column(rows, "median_us", float)

    def misses(logs):
        figures, hosts_us = np.split(starts * np.exp(logs), [len(priors)])
        return np.r_[np.log(predicted_us(figures, hosts_us[which]) / measured_us), PULL * logs]

    found = least_squares(misses, 0 * starts, loss="soft_l1", f_scale=0.1, ftol=1e-6)
    return (starts * np.exp(found.x))[: len(priors)]


def fitted(name, rows):
    """Inside a server each part of a time scales with its figure, so a row is simulated once."""
    shipped, priors = load_system(name).figures(), PRIORS[name]
    parts = [row["links"].by_figure_us for row in rows]
    parts_us = {key: np.array([x.get(key, 0) for x in parts]) for key in set().union(*parts)}

    def predicted_us(values, host_us):
        figures = shipped | dict(zip(priors, values, strict=True))
        scale = {k: (figures[k] / shipped[k]) ** (-1 if "gb_s" in k else 1) for k in parts_us}
        scale[UNALIGNED] = (figures[UNALIGNED] - 1) / (shipped[UNALIGNED] - 1)
        scale[UNALIGNED] *= scale.get("levels.server.bandwidth_gb_s", 1)
        chip_us = sum(us * scale[key] for key, us in parts_us.items())
        return on_the_timer_us(rows, chip_us, figures["hccl.start_us"], host_us)

    values = robust_fit(rows, list(priors.values()), predicted_us).tolist()
    return with_link_figures(load_system(name), dict(zip(priors, values, strict=True)), "the fit")


def simulated_us(rows, system):
    chip_us = np.array([x.start_us + x.wire_us for x in (links_of(row, system) for row in rows)])
    return on_the_timer_us(rows, chip_us, system.hccl.start_us, HOST_US)


def ours_us(name, seen, unseen):
    return simulated_us(unseen, fitted(name, seen))


def baseline_us(name, seen, unseen):
    """A latency plus bytes over a bandwidth, with the same timers and the same fit."""

    def predicted_us(rows, figures, host_us):
        links = column(rows, "dies", int) - 1 if name == "a2" else 1
        sent_bytes = np.array([row["links"].sent_bytes for row in rows])
        chip_us = figures[0] + sent_bytes / links / figures[1] / 1e3
        return on_the_timer_us(rows, chip_us, figures[0], host_us)

    priors = 36, {"a2": 20.9, "a3": 196}[name]
    return predicted_us(
        unseen, robust_fit(seen, priors, lambda *x: predicted_us(seen, *x)), HOST_US
    )


def left_out(predict, name, rows, groups):
    """Predicted over measured time."""
    found_us = np.zeros(len(rows))
    for group in set(groups):
        found_us[groups == group] = predict(name, rows[groups != group], rows[groups == group])
    return found_us / column(rows, "median_us", float)


def show(title, ratios):
    median, tail = np.quantile(abs(ratios - 1), [0.5, 0.9])
    print(f"{title:<48}{len(ratios):>4} rows  median {median:5.1%}  90th percentile {tail:5.1%}")


def show_ranges(rows, by_size, by_source):
    """A range is for the chip's time, so rows that the host's time is in do not count."""
    kinds = np.array([row["links"].kind for row in rows])
    for kind in sorted(set(kinds)):
        own = (kinds == kind) & ~timed_by(rows, "eager")
        sources = len(set(column(rows[own], "source")))
        low, high = np.quantile(1 / (by_source if sources > 1 else by_size)[own], [0.1, 0.9])
        if own.sum() >= FEWEST_ROWS:
            ops = " ".join(sorted(set(column(rows[own], "op"))))
            print(
                f'  accuracy.{kind}: ops = "{ops}", rows = {own.sum()}, sources = {sources}, '
                f"low = {min(1, low):.2f}, high = {max(1, high):.2f}"
            )


def scored(name, rows):
    system = fitted(name, rows)
    print(name, *(f"{key} = {system.figures()[key]:.3g}" for key in PRIORS[name]), sep="\n  ")
    sizes = np.unique(column(rows, "bytes", int), return_inverse=True)[1]
    splits = {"a fifth of the sizes": sizes % FOLDS, "source": column(rows, "source")}
    shipped_us = simulated_us(rows, load_system(name))
    found = {"shipped figures": shipped_us / column(rows, "median_us", float)}
    for lead, predict in (("", ours_us), ("baseline, ", baseline_us)):
        for title, groups in splits.items():
            found[f"{lead}{title} left out"] = left_out(predict, name, rows, groups)
    show_ranges(rows, found["a fifth of the sizes left out"], found["source left out"])
    for source in sorted(set(splits["source"])):
        show(f"  without {source}", found["source left out"][splits["source"] == source])
    return found


def main():
    with (Path(__file__).parent.parent / "data/collectives.csv").open() as file:
        every = list(csv.DictReader(file))
    by_system = {name: [] for name in PRIORS}
    for row in every:
        system = sim.device(row["device"]).system
        by_system[system.name].append(row | {"links": links_of(row, system)})
    found = [scored(name, np.array(rows)) for name, rows in by_system.items()]
    kinds = np.array([row["links"].kind for rows in by_system.values() for row in rows])
    for title in found[0]:
        show(f"All, {title}", ratios := np.concatenate([x[title] for x in found]))
        for kind in sorted(set(kinds)) if title == "source left out" else ():
            show(f"  {kind}", ratios[kinds == kind])


if __name__ == "__main__":
    main()
