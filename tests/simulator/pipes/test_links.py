"""The times of collectives: by arithmetic on round figures, by their laws, and as measured."""

import csv

import numpy as np
import pytest
from support import ROOT

import ascendsim as sim
from ascendsim.configs.system_loader import load_system, with_link_figures

# A link moves 10 kB a microsecond inside a server and 1 kB between them. Nothing else costs.
FREE = {f"hccl.{x}_us": 0 for x in ("start", "peer", "exchange_peer")} | {"hccl.staging_gb_s": 1e5}
ROUND = FREE | {
    "levels.server.bandwidth_gb_s": 10, "levels.server.latency_us": 1,
    "levels.network.bandwidth_gb_s": 1, "levels.network.latency_us": 100,
}  # fmt: skip
OPS = "all_reduce", "reduce_scatter", "all_gather", "all_to_all"


def run(op, whole_bytes, dies, **keywords):
    x = sim.spec(whole_bytes // (dies if op == "all_gather" else 1), "int8")
    return sim.simulate(op, x, dies=dies, **keywords)


def time_us(op, whole_bytes, dies, changes=(), **keywords):
    system = with_link_figures(load_system("a2"), ROUND | dict(changes), "the test")
    return run(op, whole_bytes, dies, system=system, **keywords).time_us


@pytest.mark.parametrize(
    ("op", "dies", "stride", "expected_us"),
    [
        ("all_gather", 2, 1, 96 + 1),  # Half of 1,920 kB on one link.
        ("all_gather", 8, 1, 24 + 1),  # An eighth on each of seven links at once.
        ("all_reduce", 8, 1, 2 * (24 + 1)),
        ("all_gather", 2, 8, 960 + 100),
        ("all_gather", 3, 8, 2 * (640 + 100)),  # A ring.
        ("all_gather", 8, 8, 240 + 480 + 960 + 3 * 100),  # Doubling.
        ("all_gather", 12, 8, 11 * 160 + 4 * 100),  # NHR.
        ("all_reduce", 16, 1, 2 * (24 + 1 + 120 + 100)),  # Only a share's half leaves the server.
        ("all_to_all", 16, 1, 8 * 120 + 100),  # Eight peers share the port, and hide the mesh.
        ("send", 2, 1, 192 + 1),
    ],
)
def test_transfers_take_their_bytes_and_rounds(op, dies, stride, expected_us):
    assert time_us(op, 1_920_000, dies, stride=stride) == pytest.approx(expected_us, abs=0.05)


@pytest.mark.parametrize(
    ("op", "size", "signals", "copied"),
    [
        ("all_reduce", 1_920_000, 2 * (7 + 2), 1_920_000),
        ("all_reduce", 256 * 1024, 7 + 2, 256 * 1024),  # HCCL's source takes it in one step.
        ("reduce_scatter", 1_920_000, 7 + 2, 1_920_000 + 60_000),
        ("all_gather", 1_920_000, 7 + 2, 60_000),
    ],
)
def test_a_start_counts_each_partner_in_each_step_and_the_copies(op, size, signals, copied):
    changes = {"hccl.start_us": 30, "hccl.peer_us": 5, "hccl.staging_gb_s": 100}
    more_us = time_us(op, size, 32, changes) - time_us(op, size, 32)
    assert more_us == pytest.approx(30 + 5 * signals + copied / 100e3, abs=0.05)


def test_the_pieces_of_a_large_tensor_use_both_levels_at_once():
    # The network carries 2 x 40 MB. Of the mesh's 2 x 8,000 us, an eighth at most shows.
    assert 80_000 < time_us("all_reduce", 640_000_000, 16) < 80_000 + 2_000 + 202


@pytest.mark.parametrize(("dies", "measured_us"), [(8, 132), (16, 139), (32, 153)])
def test_a_dispatch_takes_what_sgl_kernel_npu_measured(dies, measured_us):
    """Its figures were derived from these times, in which the rows take longer than the links."""
    x, chosen = sim.spec((128, 7168), "int8"), sim.spec((128, 8), "int32")
    found = sim.simulate("moe_dispatch", x, chosen, dies=dies, experts=256, device="a3")
    assert found.time_us == pytest.approx(measured_us, rel=0.05)


def test_the_vector_cores_run_only_small_ones():
    def saved_us(size):
        return run("all_gather", size, 8, device="a3").time_us - (
            run("all_gather", size, 8, device="a3", aiv=True).time_us
        )

    assert saved_us(8 * 465 * 1024) > 100  # Measured: 30 us, and 155 for the next.
    assert saved_us(8 * 596 * 1024) == 0


@pytest.mark.parametrize(
    ("op", "share_kib", "dies", "device", "is_taken"),
    [
        ("all_reduce", 1024, 16, "a3", True),
        ("all_reduce", 1025, 16, "a3", False),
        ("all_to_all", 513, 16, "a3", False),
        ("all_reduce", 8192, 8, "a2", True),
        ("reduce_scatter", 257, 16, "a2", False),
    ],
)
def test_the_vector_cores_take_what_hccls_source_gives_them(op, share_kib, dies, device, is_taken):
    usual, asked = (
        run(op, dies * share_kib * 1024, dies, device=device, aiv=x) for x in (False, True)
    )
    assert (asked.time_us < usual.time_us) == is_taken


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("device", ["a2", "a3", "950dt"])
def test_more_bytes_take_longer_and_none_outrun_the_ports(op, device):
    nominal_gb_s = {"a2": 7 * 28 + 25, "a3": 196 + 270 + 25, "950dt": 1008}[device]
    for dies in (2, 8, 64):
        # HCCL changes its algorithm between the two runs of sizes.
        for sizes in ((1 << 12, 1 << 16, 1 << 21), (1 << 22, 1 << 26, 1 << 30)):
            times_us = [run(op, size, dies, device=device).time_us for size in sizes]
            assert times_us == sorted(set(times_us))
        sent_bytes = sizes[-1] * (dies - 1) / dies * (2 if op == "all_reduce" else 1)
        assert run(op, sizes[-1], dies, device=device).traffic.sent_bytes == sent_bytes
        assert times_us[-1] > sent_bytes / nominal_gb_s / 1e3


@pytest.mark.parametrize("size", [1 << 16, 1 << 28])
@pytest.mark.parametrize("device", ["a2", "a3"])
def test_more_servers_take_longer(device, size):
    times_us = [run("all_reduce", size, 8 << n, device=device).time_us for n in range(6)]
    assert times_us == sorted(set(times_us))


def test_the_chips_own_times_are_met_and_8_in_10_lie_in_their_range():
    """The figures were fitted to these rows, so this guards the files and says nothing new."""
    errors, inside = [], []
    with (ROOT / "data" / "collectives.csv").open() as file:
        rows = [x for x in csv.DictReader(file) if "eager" not in x["how_timed"]]
    for row in rows:
        how, dies, measured_us = row["how_timed"], int(row["dies"]), float(row["median_us"])
        block = dies * (512 if "size rounded" in row["doubt"] else 1)
        found = run(
            row["op"], int(row["bytes"]) // block * block, dies, device=row["device"],
            aiv="AIV" in how, cache="in-model" if "vLLM" in how else "cold",
        )  # fmt: skip
        errors.append(abs(found.time_us / measured_us - 1))
        if (trust := found._run.trust).low_us:
            inside.append(trust.low_us <= measured_us <= trust.high_us)
    assert np.median(errors) < 0.12
    assert np.quantile(errors, 0.9) < 0.35
    assert len(inside) > 0.95 * len(rows)
    assert np.mean(inside) >= 0.8


@pytest.mark.parametrize(
    ("op", "size", "dies", "keywords", "figure"),
    [
        ("all_reduce", 1 << 30, 16, {}, "levels.network.bandwidth_gb_s"),
        ("all_reduce", 1 << 12, 16, {}, "levels.network.latency_us"),
        ("all_reduce", 1 << 12, 8, {"aiv": True}, "hccl.aiv_start_us"),
        ("all_gather", 1 << 30, 32, {"device": "a3"}, "levels.super_node.bandwidth_gb_s"),
        ("all_to_all", 1 << 12, 16, {"device": "a3"}, "hccl.exchange_peer_us"),
        ("all_gather", 1 << 30, 8, {"device": "950dt"}, "levels.board.bandwidth_gb_s"),
        ("all_gather", 1 << 12, 8, {"device": "950dt"}, "hccl.start_us"),
    ],
)
def test_what_was_not_measured_names_the_figure_that_moves_it_most(
    op, size, dies, keywords, figure
):
    trust = run(op, size, dies, **keywords)._run.trust
    assert (trust.low_us, trust.basis[:12]) == (None, "extrapolated")
    assert next(iter(trust.assumed_us)) == figure
