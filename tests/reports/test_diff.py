"""Two reports side by side. Most are stored reports, with figures changed by hand."""

import csv
import json

import pytest
from support import DATA
from typer.testing import CliRunner

import ascendsim as sim
from ascendsim.cli.main import app

REPORTS = DATA / "reports"
TIMED = [
    "run", "kernel", "compare", "sweep", "tune",
    *(f"56503dc/{x}" for x in ("run_module", "kernel", "model", "tune_kernel", "tune_model")),
]  # fmt: skip


def stored(name):
    return json.loads((REPORTS / f"{name}.json").read_text())


def run(time_us=100, lines=(), **more):
    """`lines` are (source, text, microseconds)."""
    sources = [
        {"source": source, "text": text, "label": "", "busy_us": us, "share": us / time_us}
        for source, text, us in lines
    ]
    return stored("run") | {"time_us": time_us, "aicore_us": time_us, "sources": sources} | more


def compared(refused=(), **times_us):
    results = {name: run(us, device=name) for name, us in times_us.items()}
    refusals = {name: stored("check") | {"device": name} for name in refused}
    return stored("compare") | {"results": results, "refused": refusals}


def rows(changes):
    return {x.name: (x.before_us, x.after_us) for x in changes}


@pytest.mark.parametrize("name", TIMED)
def test_a_report_of_an_earlier_release_equals_itself(name):
    found = sim.diff(REPORTS / f"{name}.json", stored(name), fail_over=0)
    assert (found.ok, found.slowdown) == (True, 0)
    assert str(found).startswith("No change")
    assert "differ" not in str(found)
    assert "<svg" in found._repr_html_()
    assert str(sim.load_report(json.loads(found.to_json()))) == str(found)


@pytest.mark.parametrize("name", ["56503dc/check", "replay", "calibrate"])
def test_a_report_with_no_run_is_refused(name):
    with pytest.raises(sim.InputError, match=f"{name}.json is a {stored(name)['kind']} report"):
        sim.diff(run(), REPORTS / f"{name}.json")


@pytest.mark.parametrize("after", [stored("check"), compared(refused="ab")], ids=["run", "compare"])
def test_a_report_in_which_all_is_now_refused_fails_the_gate(after):
    before = run() if after["kind"] == "check" else compared(a=100, b=100)
    found = sim.diff(before, after, fail_over="5%")
    assert (found.ok, sim.diff(before, after).ok) == (False, True)
    assert str(found).startswith("FAILED. What ran before is now refused")
    assert "no longer" in found._repr_html_()
    assert str(sim.load_report(json.loads(found.to_json()))) == str(found)
    with pytest.raises(sim.InputError, match="`before` has no time in it"):
        sim.diff(after, before)


def test_twice_the_rows_move_twice_the_bytes():
    shapes = (sim.spec((n, 1024), "fp32") for n in (256, 512))
    found = sim.diff(*(sim.simulate("exp", x, tile=(4, 1024)) for x in shapes))
    traffic = {x.name: (x.before_bytes, x.after_bytes) for x in found.pairs[0].traffic}
    assert traffic["L2 to UB"] == traffic["written"] == (1 << 20, 2 << 20)
    assert "operands differ. Before: exp(256x1024:fp32). After: exp(512x1024:fp32)." in str(found)
    assert "Memory traffic after" in found._repr_html_()


def test_lines_are_matched_by_file_and_text():
    before = [("k.py:9", "a", 10), ("k.py:10", "a", 20), ("k.py:11", "b", 30), ("k.py:12", "c", 8)]
    after = [("k.py:11", "a", 10), ("k.py:12", "a", 24), ("k.py:13", "B", 50), ("u.py:1", "c", 1)]
    (pair,) = sim.diff(run(128, before), run(128, after)).pairs
    assert [(x.before_source, x.after_source, x.before_us, x.after_us) for x in pair.lines] == [
        ("", "k.py:13", None, 50),
        ("k.py:11", "", 30, None),
        ("k.py:12", "", 8, None),
        ("k.py:10", "k.py:12", 20, 24),
        ("", "u.py:1", None, 1),
        ("k.py:9", "k.py:11", 10, 10),
    ]


def test_a_copy_of_a_file_with_a_line_doubled_is_matched():
    after = [("new.py:4", "a", 16), ("new.py:5", "a", 8)]
    (pair,) = sim.diff(run(64, [("old.py:3", "a", 32)]), run(64, after)).pairs
    assert rows(pair.lines) == {"a": (32, 24)}


def test_launches_are_added_up_with_their_counts():
    tuned = stored("56503dc/tune_kernel") | {"counts": [3]}
    tuned["best"]["launches"] = [run(64, [("k.py:1", "a", 32)])]
    launches = [run(us, op=op) | {"asked_device": "a2"} for op, us in [("f", 40), ("g", 8)] * 2]
    (pair,) = sim.diff(tuned, stored("kernel") | {"launches": launches}).pairs
    assert (pair.before_us, pair.after_us, pair.slowdown) == (192, 96, -0.5)
    assert rows(pair.lines) == {"a": (96, None)}
    assert rows(pair.by_kernel) == {"matmul": (192, None), "f": (None, 80), "g": (None, 16)}


def test_a_model_is_held_to_its_step():
    before, after = stored("56503dc/model"), stored("56503dc/model")
    name = next(iter(before["products"]))
    before["products"][name]["step_us"], after["products"][name]["step_us"] = 1000, 1500
    op = after["results"][name]["by_op"][-1]
    op["time_us"] += 400
    found = sim.diff(before, after)
    assert (found.slowdown, found.pairs[0].by_op[0].name) == (0.5, op["name"])
    assert "kernels' times are compared" in str(sim.diff(stored("56503dc/model"), after))


def test_the_worst_device_decides_and_so_does_a_refusal():
    before = compared(a=100, b=100, c=100)
    found = sim.diff(before, compared(b=110, a=20, d=1), fail_over="5%")
    assert str(found).startswith("FAILED. 100.0 us becomes 110.0 us: 10.0% slower on b")
    assert "only before, and so left out: c." in str(found)
    assert sim.diff(before, compared(a=20), fail_over="5%").ok
    assert not sim.diff(before, compared(a=20, refused="b"), fail_over="5%").ok
    with pytest.raises(sim.InputError, match="nothing in common"):
        sim.diff(before, compared(d=1))


def test_lone_runs_on_two_devices_are_compared_with_a_note():
    assert "The devices differ" in str(sim.diff(run(), run(device="other")))


@pytest.mark.parametrize("share", ["5", 1, "-5%", "nan", "inf%", "", "5%%", "0,05", True])
def test_an_unclear_share_is_refused(share):
    with pytest.raises(sim.InputError, match="slowdown"):
        sim.diff(run(), run(), fail_over=share)


@pytest.mark.parametrize(
    ("after_us", "share", "status"),
    [(105, "5%", 0), (105.1, "5%", 1), (105.1, "0.05", 1), (104, "0.05", 0), (101, "0.5%", 1), (900, "", 0)],
)  # fmt: skip
def test_the_command_fails_past_the_share(tmp_path, after_us, share, status):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file, us in zip(files, (100, after_us), strict=True):
        file.write_text(json.dumps(run(us)))
    words = ["diff", *map(str, files), "--json", *["--fail-over", share] * bool(share)]
    done = CliRunner().invoke(app, words)
    assert (done.exit_code, json.loads(done.stdout)["ok"]) == (status, not status)


def test_a_lines_text_stays_text(tmp_path):
    text = "=1+1<img src=x>\x1b[2J"
    found = sim.diff(run(64, [("k.py:1", text, 16)]), run(64, [("k.py:2", text, 48)], call=text))
    found.save(tmp_path / "d.csv")
    found.save(tmp_path / "d.html")
    table = csv.DictReader((tmp_path / "d.csv").read_text().splitlines())
    (line,) = (row for row in table if row["by"] == "line")
    assert (line["name"], float(line["change_us"])) == (f"'{text}", 32)
    assert "\x1b" not in str(found)
    assert "<img src=x" not in (tmp_path / "d.html").read_text() + found._repr_html_()
