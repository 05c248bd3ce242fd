"""Nothing that a user has is lost, and a failing machine gets a message."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import DATA, command, without_progress

import ascendsim as sim

PROGRAM = Path(sys.executable).with_name("ascendsim")
X = sim.spec(64, "fp32")


def test_threads_save_side_by_side(tmp_path):
    results = [sim.simulate("exp", sim.spec(64 + n, "fp32")) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: results[n].save(tmp_path / f"{n}.json"), range(40)))
    calls = {path.name: json.loads(path.read_text())["call"] for path in tmp_path.iterdir()}
    assert calls == {f"{n}.json": f"exp({64 + n}:fp32)" for n in range(40)}


def test_a_replaced_file_keeps_its_mode_and_a_new_one_gets_the_usual(tmp_path):
    old, new, usual = (tmp_path / f"{name}.json" for name in ("old", "new", "usual"))
    old.touch(0o600), usual.touch()
    for path in (old, new):
        sim.simulate("exp", X).save(path)
    assert (old.stat().st_mode & 0o777, new.stat().st_mode) == (0o600, usual.stat().st_mode)


@pytest.mark.parametrize(
    "line",
    [
        "run topk y.1.npy k=3 --save y.npy --report r.json",
        "run exp 8:fp32 -d child.toml --trace base.toml",
        "run exp y.1.npy -d child.toml --save base.toml",
        "calibrate rows.csv -d child.toml --out base.toml",
        "replay names.csv --report rows.csv.json",
        "kernel --trace helper.py script.py",
        "kernel --report rows.csv script.py",
        "run exp y.1.npy --save link.npy",
    ],
)
def test_nothing_that_was_read_is_written(tmp_path, line):
    np.save(tmp_path / "y.1.npy", np.arange(64, dtype=np.float32))
    (tmp_path / "link.npy").symlink_to("y.1.npy")
    for name, text in {
        "base.toml": 'extends = "a2"',
        "rows.csv.json": 'extends = "a2"',
        "child.toml": 'extends = "base.toml"',
        "rows.csv": "op,inputs,dtypes,median_us\nexp,64,fp32,2\nabs,64,fp32,2",
        "names.csv": f"op,inputs,dtypes,device\nexp,64,fp32,{tmp_path / 'rows.csv.json'}",
        "helper.py": "open('rows.csv').close()",
        "script.py": "import helper",
    }.items():
        (tmp_path / name).write_text(text)
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", "helper.py"], cwd=tmp_path, check=True
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    done = command(*line.split(), cwd=tmp_path)
    assert (done.returncode, "also an input" in done.stderr) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ('"$0" run exp 8:fp32 --trace /dev/stdout >> log', "also standard output"),
        ('"$0" run exp 8:fp32 > /dev/full', "No space left"),
        ('"$0" ops --json > /dev/full', "No space left"),
        ('"$0" run exp 8:fp32 >&-', "standard output is closed"),
        ('mkdir gone; cd gone; rmdir ../gone; "$0" run exp 8:fp32 --report r.json', "working folder"),
    ],
)  # fmt: skip
def test_a_failing_machine_gets_a_message_and_status_2(tmp_path, script, said):
    (tmp_path / "log").write_text("kept")
    done = subprocess.run(["sh", "-c", script, PROGRAM], cwd=tmp_path, capture_output=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert said in done.stderr.decode()
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_script_s_error_with_nowhere_to_go_keeps_its_status_and_stdout(tmp_path, redirection):
    (tmp_path / "bad.py").write_text("import ascendsim\nascendsim.simulate('nope', '4:fp16')")
    line = f'"$0" kernel bad.py {redirection}'
    done = subprocess.run(["sh", "-c", line, PROGRAM], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")


def test_a_reader_that_leaves_is_no_refusal():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([PROGRAM, "ops", "--json"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def workers_of(pid):
    """From Python 3.14 on, workers are the children of a fork server."""

    def children(pid):
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    if sys.version_info < (3, 14):
        return children(pid)
    return [worker for child in children(pid) for worker in children(child)]


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_a_killed_process_leaves_nothing_running(victim):
    words = [
        "compare",
        "matmul",
        "Nx4000:fp16",
        "4000x4100:fp16",
        "--sweep",
        "N=100..50000",
        "--tune",
        "-j",
        "2",
    ]
    with subprocess.Popen([PROGRAM, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        while len(workers := workers_of(run.pid)) < 2:
            time.sleep(0.02)
        os.kill(int(workers[0]) if victim == "worker" else run.pid, signal.SIGKILL)
        errors = run.communicate(timeout=60)[1]  # The pipes stay open while any worker lives.
    if victim == "worker":
        assert (run.returncode, without_progress(errors.decode()).count("\n")) == (2, 1)
        assert b"worker process was killed" in errors
    else:
        assert run.returncode == -signal.SIGKILL


@pytest.mark.parametrize("junk", [None, 3, b"r.json", "a\0.json", "", ["r.json"]])
def test_what_is_no_path_is_an_input_error(junk):
    result = sim.simulate("exp", X)
    for use in (result.save, result.save_trace, sim.load_report, sim.device):
        with pytest.raises(sim.InputError):
            use(junk)
    with pytest.raises(sim.InputError):
        sim.sweep("exp", X, over=junk, values=[1])


@pytest.mark.parametrize("time_us", ["NaN", "1e999", '"nan"', "-3.0"])
def test_a_report_with_an_impossible_time_is_refused(tmp_path, time_us):
    fields = json.loads((DATA / "reports" / "compare.json").read_text())
    next(iter(fields["results"].values()))["pipes"]["MTE2"]["busy_us"] = "HERE"
    (tmp_path / "r.json").write_text(json.dumps(fields).replace('"HERE"', time_us))
    with pytest.raises(sim.InputError, match=r"busy_us = .* no run gives"):
        sim.load_report(tmp_path / "r.json")


def test_slices_do_not_overlap_once_rounded_to_nanoseconds(tmp_path):
    a, b = sim.spec((2048, 4096), "fp16"), sim.spec((4096, 2100), "fp16")
    sim.simulate("matmul", a, b).save_trace(tmp_path / "t.json")
    threads = {}
    for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            span = round(event["ts"] * 1000), round(event["dur"] * 1000)
            threads.setdefault((event["pid"], event["tid"]), []).append(span)
    gaps = [b - a - n for spans in threads.values() for (a, n), (b, _) in pairwise(spans)]
    assert min(gaps) == 0


def test_the_version_is_printed():
    assert command("--version").stdout.split()[0::2] == ["ascendsim"]
