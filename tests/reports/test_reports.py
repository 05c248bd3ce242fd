"""Each kind of report in each view."""

import csv
import json
import shutil
from itertools import pairwise

import pytest
from support import DATA, ROOT, command

import ascendsim as sim

X = "512x1024:fp16"
COMMANDS = {
    "run": ("run", "matmul", X, "1024x256:fp16"),
    "check": ("check", "add", X, X, "--tile", "512,512"),
    "compare": ("compare", "bitwise_xor", "512x512:int32", "1"),
    "sweep": ("compare", "exp", "Nx512:fp32", "--sweep", "N=8,512", "-d", "a2,950dt"),
    "tune": ("tune", "add", X, X, "--tile", "8,16", "--top", "2"),
    "kernel": ("kernel", ROOT / "examples" / "softmax_kernel.py"),
    "replay": ("replay", DATA / "kernel_details.csv"),
    "calibrate": ("calibrate", DATA / "kernel_details.csv", "-d", "910B3"),
}
STORED = sorted((DATA / "reports").rglob("*.json"))
HOSTILE = "=1+1</script><img src=x onerror=alert(1)><a href='x'>\x1b[2J"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By kind: what the command printed, and the report loaded from the JSON that it saved."""
    folder, found = tmp_path_factory.mktemp("reports"), {}
    for kind, (name, *words) in COMMANDS.items():
        printed = command(name, "--report", folder / f"{kind}.json", *words).stdout
        found[kind] = printed, folder / f"{kind}.json"
    return found


@pytest.mark.parametrize("kind", COMMANDS)
def test_json_loads_back_into_the_same_views(saved, kind, tmp_path):
    printed, path = saved[kind]
    report = sim.load_report(path)
    assert f"{report}\n" == printed
    assert report.to_dict() == json.loads(path.read_text())
    report.save(tmp_path / "r.csv")
    assert list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert report._repr_html_().startswith("<pre>")


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_reports_of_earlier_releases_open_whole(path):
    stored = json.loads(path.read_text())
    assert_holds(sim.load_report(stored).to_dict(), stored)


def assert_holds(loaded, stored):
    """Every stored value is there, unchanged. Fields that came later may stand beside them."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert_holds(loaded[name], value)
    elif isinstance(stored, list):
        for now, before in zip(loaded, stored, strict=True):
            assert_holds(now, before)
    elif isinstance(stored, float):  # Totals are added anew, and Python 3.12 rounds sums otherwise.
        assert loaded == pytest.approx(stored, rel=1e-14, abs=0)
    else:
        assert loaded == stored


def test_a_run_of_the_first_release_gets_its_time_on_the_cores():
    stored = json.loads((DATA / "reports" / "run.json").read_text())
    assert "aicore_us" not in stored
    on_cores_us = stored["time_us"] - stored["breakdown"]["launch_us"]
    assert sim.load_report(stored).aicore_us == on_cores_us


def test_a_later_version_and_a_broken_report_are_refused(saved):
    fields = json.loads(saved["run"][1].read_text())
    for change, said in (
        ({"schema_version": 2}, "Upgrade"),
        ({"time_us": "soon"}, "time_us"),
        ({"kind": 1}, "not a report"),
    ):
        with pytest.raises(sim.InputError, match=said):
            sim.load_report(fields | change)


def test_csv_has_msprofs_columns(tmp_path):
    result = sim.simulate("exp", sim.spec((4096, 4096), "fp32"))
    result.save(tmp_path / "r.csv")
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert (row["OP Type"], row["Task Type"], row["Block Dim"]) == ("exp", "AI_VECTOR_CORE", "48")
    assert float(row["Task Duration(us)"]) == pytest.approx(result.time_us)
    assert float(row["aiv_mte2_time(us)"]) == pytest.approx(result._run.pipes["MTE2"].busy_us)


def trace_of(result, path):
    left_out = result.save_trace(path)
    events = json.loads(path.read_text())["traceEvents"]
    return (
        [e for e in events if e["ph"] == "X"],
        {e["args"].get("name") for e in events if e["ph"] == "M"},
        left_out,
    )


def test_a_trace_has_every_instruction_on_its_core_and_pipe(tmp_path):
    x = sim.spec((1000, 1024), "int16")
    result = sim.simulate("bitwise_xor", x, x, tile=(64, 128))
    slices, names, left_out = trace_of(result, tmp_path / "t.json")
    assert (len(slices), left_out) == (16 * 8 * 7, [])  # Two loads, four instructions and a store.
    assert {"core0.veccore0", "core23.veccore1", "MTE2", "VECTOR", "MTE3"} <= names
    assert {e["args"]["tile"] for e in slices} == {"64x128", "40x128"}
    assert max(e["ts"] + e["dur"] for e in slices) == pytest.approx(round(result.time_us, 3))
    for first, second in pairwise(sorted(slices, key=lambda e: (e["pid"], e["tid"], e["ts"]))):
        if (first["pid"], first["tid"]) == (second["pid"], second["tid"]):
            assert first["ts"] + first["dur"] <= second["ts"] + 1e-6


def test_a_huge_trace_is_bounded_and_says_so(tmp_path):
    x = sim.spec((32768, 65535), "int8")
    slices, _, left_out = trace_of(
        sim.simulate("bitwise_xor", x, x, tile=(4, 32)), tmp_path / "t.json"
    )
    assert 0 < len(slices) <= 100_000
    assert "left out" in left_out[0]


def test_the_next_step_gains_what_it_says():
    x = sim.spec((4096, 4096), "fp16")
    step = sim.simulate("add", x, x, tile=(4, 16)).to_dict()["next_step"]
    tile = tuple(map(int, step["advice"].removeprefix("the tile ").split(",")))
    assert sim.simulate("add", x, x, tile=tile).time_us == step["time_us"]


@pytest.fixture
def hostile(tmp_path):
    """A replay of a file whose names are markup, a formula and a terminal command."""
    with (tmp_path / "in.csv").open("w") as file:
        csv.writer(file).writerows(
            [
                ["id", "op", "inputs", "dtypes", "median_us"],
                [HOSTILE, "exp", "64", "fp32", 2],
                ["b", HOSTILE, "64", "fp32", 2],
            ]
        )
    done = command("replay", "in.csv", "--report", "r.json", cwd=tmp_path)
    return done.stdout, sim.load_report(tmp_path / "r.json")


def test_users_names_stay_text(hostile, tmp_path):
    printed, report = hostile
    report.save(tmp_path / "r.csv")
    report.save(tmp_path / "r.html")
    assert "=1+1" in printed
    assert "\x1b" not in printed
    assert (tmp_path / "r.csv").read_text().splitlines()[1].startswith("'=1+1")
    assert "<img src=x" not in (tmp_path / "r.html").read_text() + report._repr_html_()


@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_pages_draw_offline_on_a_phone_with_no_console_error(saved, hostile, tmp_path):
    from playwright.sync_api import sync_playwright

    reports = [sim.load_report(path) for _, path in saved.values()] + [hostile[1]]
    with sync_playwright() as playwright:
        page, faults = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
        )
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.set_viewport_size({"width": 420, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        page.on(
            "request",
            lambda request: (
                request.url.endswith("page.html")
                or request.url.startswith("data:")
                or faults.append(request.url)
            ),
        )
        for report in reports:
            report.save(tmp_path / "page.html")
            page.goto((tmp_path / "page.html").as_uri())
            charts = page.locator(".chart").all()
            assert charts
            for chart in charts:
                chart.locator(".point, .hm image").first.wait_for(state="attached", timeout=10_000)
            assert (report.kind, faults) == (report.kind, [])
            assert page.evaluate("document.documentElement.scrollWidth") == 420, report.kind


def test_a_script_shows_each_device_though_autotune_chose_otherwise():
    fields = json.loads((DATA / "reports" / "kernel.json").read_text())
    launches = [
        fields["launches"][0] | {"asked_device": name, "call": f"double(BLOCK={block})"}
        for name, block in (("a2", 32), ("950pr", 64))
    ]
    report = sim.load_report(fields | {"launches": launches, "totals_us": {"a2": 1, "950pr": 1}})
    assert "double(BLOCK=64) on " in str(report)
