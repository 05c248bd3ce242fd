"""A script runs once, whole, and sees only true values, whichever command runs it."""

import json

import numpy as np
import pytest
from support import annotated, command

import ascendsim as sim
from ascendsim import pypto

HEAD = """\
import os, sys
import numpy as np
import pypto

def doubler(*tile):
    @pypto.frontend.jit
    def double(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(*tile)
        out[:] = x * 2.0
    return lambda x: (double(x, out := np.zeros_like(x)), out)[1]

fits, overflows = doubler(16, 1024), doubler(512, 1024)
x = np.ones((1040, 1024), np.float32)
open("runs", "a").write("ran ")
"""
COMMANDS = ["check s.py", "tune s.py --budget 0.01", "kernel --no-values s.py"]


@pytest.fixture
def run(tmp_path):
    def running(line, body):
        (tmp_path / "s.py").write_text(HEAD + body)
        return command(*line.split(), cwd=tmp_path)

    return running


@pytest.mark.parametrize("line", COMMANDS)
def test_a_script_runs_once_and_saves_true_values(run, tmp_path, line):
    np.save(tmp_path / "y.npy", [7])
    assert run(line, "y = fits(x); os.remove('y.npy'); np.save('y.npy', y)").returncode == 0
    assert (np.load(tmp_path / "y.npy") == 2).all()
    assert (tmp_path / "runs").read_text() == "ran "


@pytest.mark.parametrize("line", COMMANDS)
def test_a_scripts_own_assertion_protects_its_file(run, tmp_path, line):
    np.save(tmp_path / "y.npy", [7])
    assert run(line, "assert not os.path.exists('y.npy'); np.save('y.npy', fits(x))").returncode
    assert np.load(tmp_path / "y.npy").tolist() == [7]


@pytest.mark.parametrize(
    "body", ["assert np.allclose(overflows(x), 2 * x)", "if fits(x).max() > 0: overflows(x)"]
)
def test_a_launch_in_an_assertion_or_under_a_branch_is_checked(run, body):
    done = run("check --json s.py", body)
    assert done.returncode == 1
    assert [x["code"] for x in json.loads(done.stdout)["findings"]] == ["ub_overflow"]


def test_a_script_goes_on_past_a_refused_tile_with_true_values(run, tmp_path):
    assert run("check s.py", "np.save('y.npy', overflows(x))").returncode == 1
    assert (np.load(tmp_path / "y.npy") == 2).all()


def test_a_script_stops_where_a_kernel_has_no_true_values(run, tmp_path):
    done = run("check s.py", "np.save('y.npy', fits(x.astype(np.bool_)))")
    assert (done.returncode, "ended early" in done.stdout) == (1, True)
    assert not (tmp_path / "y.npy").exists()


def test_a_launch_that_the_script_hushes_up_is_not_passed(run):
    body = """
@pypto.frontend.jit
def unmodelled(x: pypto.Tensor()):
    pypto.nop(x)
fits(x)
try:
    unmodelled(x)
except Exception:
    pass
"""
    for line in ("check s.py", "kernel --strict s.py"):
        done = run(line, body)
        assert (done.returncode, "went on past a launch" in done.stderr) == (2, True)


@pypto.frontend.jit
@annotated
def advance(lengths, out):
    pypto.set_vec_tile_shapes(8)
    out[:] = lengths + 1


@pypto.frontend.jit
@annotated
def fill(lengths, out):
    pypto.set_vec_tile_shapes(8)
    for i in pypto.loop(lengths[0]):
        out[8 * i :] = pypto.full([8], 1.0, pypto.DT_FP32)


def test_without_values_a_copy_of_a_result_steers_as_the_result_does():
    first, second = np.ones(8, np.int32), np.zeros(8, np.int32)
    with sim.profile(values=False) as profile:
        advance(first, second)
        fill(second.copy(), np.zeros(16, np.float32))
    assert profile.results[-1].traffic.gm_write_bytes == 2 * 8 * 4


def test_an_array_that_a_spec_would_leave_unwritten_is_refused():
    with pytest.raises(sim.InputError, match="writes out, which cannot be computed"):
        advance(sim.spec((8,), "int32"), np.zeros(8, np.int32))
