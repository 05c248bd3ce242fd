"""The bytes on each path between memories, against arithmetic, and their chart."""

import re
from xml.etree import ElementTree

import pytest
from support import DATA

import ascendsim as sim

MIB = 1 << 20
ROUND_CHIP = DATA / "round_chip.toml"  # 1 GHz, 24 cube cores and 48 vector cores.


def moved(result):
    return {(x.source, x.target): x.size_bytes for x in result.traffic.paths}


@pytest.fixture(scope="module")
def matmul():
    """A is 4 MiB, B 1 MiB and C 2 MiB. C has 16 x 2 blocks."""
    a, b = sim.spec((2048, 1024), "fp16"), sim.spec((1024, 512), "fp16")
    tile = (128, 128), (64, 256), (256, 256)
    return sim.simulate("matmul", a, b, cube_tile=tile, device=ROUND_CHIP)


def test_a_matmul_reads_each_operand_once_for_each_block_across_it(matmul):
    assert moved(matmul) == {
        ("HBM", "L2"): (4 + 1) * MIB,
        ("L2", "L1"): (2 * 4 + 16 * 1) * MIB,
        ("L1", "L0A"): 2 * 4 * MIB,
        ("L1", "L0B"): 16 * 1 * MIB,
        ("L0C", "L2"): 2 * MIB,
    }
    assert matmul.traffic.l2_hit_share == pytest.approx(1 - 5 / 24)
    assert {x.target: x.peak_gb_s for x in matmul.traffic.paths if x.source != "L0C"} == {
        "L2": 256, "L1": 24 * 128, "L0A": 24 * 256, "L0B": 24 * 128,
    }  # fmt: skip


@pytest.mark.parametrize(("cache", "hits"), [("cold", 0), ("warm", 1)])
def test_a_vector_op_passes_through_ub(cache, hits):
    x = sim.spec((1000, 1000), "fp32")
    result = sim.simulate("add", x, x, tile=(16, 256), cache=cache, device=ROUND_CHIP)
    missed = {} if hits else {("HBM", "L2"): 8e6}
    assert moved(result) == {("L2", "UB"): 8e6, ("UB", "L2"): 4e6} | missed
    assert result.traffic.l2_hit_share == hits
    store = result.traffic.paths[-1]
    assert (store.gb_s, store.peak_gb_s) == (pytest.approx(4e3 / result.time_us), 48 * 64)


def test_every_round_of_tasks_is_counted():
    x = sim.spec((4096, 1024), "fp32")  # 512 tasks, for 48 cores.
    paths = moved(sim.simulate("exp", x, tile=(8, 1024), runtime="pypto"))
    assert paths["L2", "UB"] == paths["UB", "L2"] == 16 * MIB


def test_what_l2_cannot_hold_is_written_to_hbm():
    x = sim.spec((16384, 32768), "fp32")
    paths = moved(sim.simulate("exp", x, tile=(1, 8192)))
    assert paths["HBM", "L2"] == 2048 * MIB
    assert (2048 - 192) * MIB <= paths["L2", "HBM"] <= 2048 * MIB


def test_attentions_weights_reach_the_cube_directly_only_on_the_950():
    x, weight_bytes = sim.spec((1, 512, 1, 128), "fp16"), 512 * 512 * 2
    direct, around = (moved(sim.simulate("attention", x, x, x, device=d)) for d in ("950pr", "a2"))
    assert (direct["UB", "L1"], direct["UB", "L2"]) == (weight_bytes, x.size_bytes)
    assert around["UB", "L2"] == weight_bytes + x.size_bytes
    assert ("UB", "L1") not in around


def chart_of(report):
    (drawing,) = re.findall(r"Memory traffic</h4>(<svg.*?</svg>)", report._repr_html_())
    return ElementTree.fromstring(drawing)


def test_the_chart_labels_and_colours_each_arrow(matmul):
    fields = matmul._brief()
    for path, share in zip(fields["traffic"]["paths"], (0.9, 0.5, 0.1, 0.1, 0.1), strict=True):
        path["gb_s"] = share * path["peak_gb_s"]
    fields["traffic"]["paths"].append(path | {"target": "<script>"})
    chart = chart_of(sim.load_report(fields))
    words = "|".join("".join(x.itertext()) for x in chart.iter("text"))
    assert "5 MiB|230 GB/s|90%|24 MiB|1,536 GB/s|50%" in words
    assert "L2, 79% of the bytes read are hits" in words
    assert "script" not in words
    scale = [x.get("fill") for x in chart.iter("rect")][-5:]
    arrows = [x.get("fill") for x in chart.iter("polygon") if x.get("fill") in scale]
    assert [scale.index(colour) for colour in arrows] == [4, 2, 0, 0, 0]


def test_a_report_without_paths_has_no_empty_chart():
    assert "Memory traffic" not in sim.load_report(DATA / "reports" / "run.json")._repr_html_()
