"""A kernel's time by line, its critical path and its views; and advice that was tried."""

import csv
import json
import re
from dataclasses import fields
from xml.etree import ElementTree

import pytest
from support import annotated

import ascendsim as sim
from ascendsim import pypto
from ascendsim.reports.summary.records import Share
from ascendsim.reports.views.line_tables import shares_by_device

X = sim.spec((2048, 1024), "fp32")


@pypto.frontend.jit
@annotated
def kernel(x, w, out):
    pypto.set_cube_tile_shapes([128, 128], [32, 128], [128, 128])
    pypto.set_vec_tile_shapes(16, 1024)
    product = x @ w
    out[:] = product.exp()  # <b>bold</b>


FIRST = kernel._code.co_firstlineno
MATMUL, EXP = (f"test_lines.py:{FIRST + n}" for n in (5, 6))
OPERANDS = X, sim.spec((1024, 1024), "fp32"), X


@pytest.fixture(scope="module")
def result():
    return sim.simulate(kernel, *OPERANDS)


def test_lines_share_the_elapsed_time_the_tasks_and_the_bytes(result):
    report = result.to_dict()
    lines = {line["source"]: line for line in report["sources"]}
    assert sum(x["elapsed_us"] for x in lines.values()) == pytest.approx(result.aicore_us)
    assert lines[MATMUL]["share"] > 0.7
    assert (lines[EXP]["gm_bytes"], lines[EXP]["tasks"]) == (2 * X.size_bytes, report["cores"]["tasks"]["vector"])  # fmt: skip
    assert lines[MATMUL]["pipe"] == "CUBE"


def test_the_critical_path_spans_the_time_and_names_each_wait(result):
    path = result.to_dict()["critical_path"]
    assert sum(x["working_us"] + x["waiting_us"] for x in path) == pytest.approx(result.aicore_us, rel=0.05)  # fmt: skip
    assert (path[0]["source"], path[0]["waited_for"]) == (MATMUL, "its batch to begin")
    assert (EXP, f"the results of {MATMUL}") in [(x["source"], x["waited_for"]) for x in path]


def test_a_spill_names_its_line():
    @pypto.frontend.jit
    @annotated
    def crowded(x, out):
        pypto.set_vec_tile_shapes(16, 1024)
        out[:] = (x.exp() + x.sqrt()) * (x.sin() + x.relu()) * x

    notes = sim.simulate(crowded, X, X).to_dict()["notes"]
    assert any(re.match(rf"test_lines.py:{crowded._code.co_firstlineno + 4}: .*spill", x) for x in notes)  # fmt: skip


def test_the_trace_has_every_task_and_the_table_every_line(result, tmp_path):
    result.save_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    (pid,) = [x["pid"] for x in events if x["args"].get("name") == "tasks"]
    tasks = [x for x in events if x["pid"] == pid and x["ph"] == "X"]
    assert len(tasks) == sum(result.to_dict()["cores"]["tasks"].values())
    result.save(tmp_path / "r.csv")
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert [row["line"] for row in rows] == ["", MATMUL, EXP]


def test_a_page_has_the_source_and_each_device_with_no_chart_twice(tmp_path):
    compared = sim.compare(kernel, *OPERANDS, devices=["a2", "a3", "950dt"])
    figures = [json.dumps(x.figure) for x in compared._sections() if x.figure]
    assert len(figures) == len(set(figures)) == 4  # The parts, two swimlanes and the roofline.
    compared.save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "pypto.set_vec_tile_shapes(16, 1024)" in page
    assert "<b>bold" not in page
    assert re.search(rf"{MATMUL}.*CUBE.*CUBE", str(compared))


def test_a_notebook_gets_small_charts(result):
    shown = result._repr_html_()
    charts = re.findall(r"<svg.*?</svg>", shown)
    assert len(charts) >= 3
    assert all(ElementTree.fromstring(chart).findall("rect") for chart in charts)
    assert len(shown) < 600_000


def test_advice_is_given_only_with_a_tile_that_was_found_faster():
    x, gamma = sim.spec((4096, 7168), "bf16"), sim.spec(7168, "bf16")
    report = sim.simulate("add_rms_norm", x, x, gamma).to_dict()
    assert "single_buffer" not in [finding["code"] for finding in report["findings"]]
    slow = sim.simulate("exp", X, tile=(64, 8)).to_dict()
    assert "short_burst" in [finding["code"] for finding in slow["findings"]]
    tile = tuple(map(int, slow["next_step"]["advice"].split()[-1].split(",")))
    assert (
        sim.simulate("exp", X, tile=tile).time_us == slow["next_step"]["time_us"] < slow["time_us"]
    )


@pytest.mark.parametrize(("runtime", "rows"), [("static", 8192), ("pypto", 16384)])
def test_a_tile_of_our_choice_does_not_draw_our_warning_on_its_count(runtime, rows):
    x = sim.spec((rows, 8192), "fp16")
    for result in (sim.simulate("add", x, x, runtime=runtime), sim.tune("add", x, x, runtime=runtime).best):  # fmt: skip
        found = sim.check("add", x, x, tile=result.tile).findings
        assert "tile_count" not in [finding.code for finding in found]
    huge = sim.spec((65536, 8192), "fp16")  # No tile is large enough.
    assert "may hang" not in str(sim.simulate("add", huge, huge, runtime=runtime))


def test_tuning_an_op_says_what_is_best_under_pyptos_runtime():
    a, b = sim.spec((32, 7168), "bf16"), sim.spec((7168, 4096), "bf16")
    assert "ranked under runtime=static" in sim.tune("matmul", a, b).to_dict()["under_pypto"]
    assert "under_pypto" not in sim.tune("matmul", a, b, runtime="pypto").to_dict()


def test_a_table_of_shares_adds_up_what_it_leaves_out():
    blank = dict.fromkeys((x.name for x in fields(Share)), "")
    shares = [
        Share(
            **blank | {"name": name, "launches": 1, "time_us": us, "share": us / 100, "gm_bytes": 0}
        )
        for name, us in (("mm", 60), ("add", 30), ("exp", 6), ("neg", 4))
    ]
    _, rows, _ = shares_by_device("Op", {"a2": shares}, most=2)
    assert [row[0] for row in rows] == ["mm", "add", "(others)"]
    assert rows[-1][1] == "10.00 us (10%)"
