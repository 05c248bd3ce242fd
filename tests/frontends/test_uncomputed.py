"""Results that were not computed neither steer a later launch nor reach a file."""

import json

import numpy as np
import pytest
from support import annotated, command

import ascendsim as sim
from ascendsim import pypto

SCRIPT = """\
import sys
import numpy as np
import pypto

@pypto.jit
def count(mask: pypto.Tensor(), n: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 2048)
    n[:] = pypto.cast(pypto.sum(mask, -1, keepdim=True), pypto.DT_INT32)

@pypto.jit
def double(x: pypto.Tensor(), n: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(16, 64)
    for i in pypto.loop(0, n[0, 0], 128):
        out[i:] = x[i : i + 128] * 2.0

n, x = np.zeros((640, 1), np.int32), np.ones((2048, 64), np.float32)
count(np.ones((640, 2048), np.float32), n)  # Over 4 MB.
if "save" in sys.argv:
    try:
        np.save("n.npy", n)
    except Exception:
        pass
else:
    double(x, n + 0 if "host" in sys.argv else n, x.copy())
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "s.py").write_text(SCRIPT)
    return lambda line: command(*line.split(), cwd=tmp_path)


def test_a_file_gets_right_values_or_stays_as_it_was(run, tmp_path):
    np.save(tmp_path / "n.npy", [7])
    assert "n.npy gets no uncomputed values" in run("kernel --no-values s.py save").stderr
    assert np.load(tmp_path / "n.npy").tolist() == [7]
    assert run("check s.py save").returncode == 0
    assert (np.load(tmp_path / "n.npy") == 2048).all()


def test_tune_times_a_launch_that_an_earlier_one_steers(run):
    real_us = json.loads(run("kernel --json s.py").stdout)["totals_us"]["a2"]
    tuned = json.loads(run("tune s.py --json --budget 0.01").stdout)
    assert tuned["own"]["time_us"] == pytest.approx(real_us)


def test_check_says_that_it_cannot_see_through_the_host(run):
    notes = json.loads(run("check --json s.py host").stdout)["notes"]
    assert any("computed no values" in note for note in notes)


def test_a_steering_result_is_named_until_the_script_fills_it():
    @pypto.jit
    @annotated
    def advance(lengths, out):
        pypto.set_vec_tile_shapes(8)
        out[:] = lengths + 1

    @pypto.jit
    @annotated
    def fill(lengths, out):
        pypto.set_vec_tile_shapes(8)
        for i in pypto.loop(lengths[0]):
            out[8 * i :] = pypto.full([8], 1.0, pypto.DT_FP32)

    first, second, third = np.ones((3, 8), np.int32)
    out = np.zeros(16, np.float32)
    with sim.profile(values=False) as profile:
        advance(first, second)
        advance(second, third)
        with pytest.raises(sim.InputError, match="lengths, which an earlier launch has not"):
            fill(third[:4], out)
        third[:] = 2
        fill(third, out)
    assert profile.results[-1].to_dict()["traffic"]["gm_write_bytes"] == 2 * 8 * 4
