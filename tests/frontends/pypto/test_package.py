"""PyPTO as a package: its modules, its builder API, its experimental ops and the pytest plugin."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
from support import annotated, random_array

import ascendsim as sim
from ascendsim import pypto as p
from ascendsim.host.standins import stand_ins

FP32 = p.DT_FP32
X = random_array(0, (20, 64), "fp32")


def test_its_modules_can_be_imported_by_name():
    with stand_ins():
        assert importlib.import_module("pypto.tensor").Tensor is p.tensor
        assert importlib.import_module("pypto.op.math").exp is p.exp
        assert importlib.import_module("pypto.enum").DT_FP32 is FP32
        assert importlib.import_module("pypto.symbolic_scalar").SymbolicScalar is p.SymbolicScalar
        exec("from pypto.operation import *", names := {})
    assert names["softmax"] is p.softmax
    assert "pypto" not in sys.modules


@pytest.mark.parametrize(
    "path", ["get_last_function", "experimental.nop", "pypto_impl.LogTopFolder"]
)
def test_what_is_not_modelled_says_so_by_name(path):
    with pytest.raises(sim.InputError, match=f"{path.split('.')[-1]} is not modelled"):
        eval(f"p.{path}")


def test_options_read_back_within_their_scope():
    with p.options(pass_options={"vec_nbuffer_setting": {-1: 4}}):
        assert p.get_pass_options()["vec_nbuffer_setting"] == {-1: 4}
    assert p.get_pass_options()["vec_nbuffer_setting"] == {}


def run_built(*arrays):
    with sim.profile() as profile:
        p.runtime._device_run_once_data_from_host(*map(p.from_torch, arrays))
    return profile.results


def test_a_built_function_runs_on_each_set_of_data():
    x, out = p.tensor([20, 64], FP32, "x"), p.tensor([20, 64], FP32, "out")
    scratch = p.tensor([20, 64], FP32)
    with p.function("main", x, out):
        p.set_vec_tile_shapes(8, 64)
        for i in p.loop(3):
            scratch[8 * i :] = x[8 * i : 8 * i + 8] * 2.0
        for _ in p.loop(1):
            out.move(scratch + 1.0)
    for data in (X, -X):
        flat = np.zeros(X.size, np.float32)
        assert len(run_built(data, flat)) == 1
        assert (flat == (2 * data + 1).ravel()).all()
    with pytest.raises(sim.InputError, match="takes 2 tensors"):
        run_built(X)
    with pytest.raises(sim.InputError, match="5,120 contiguous bytes"):
        run_built(X, X[:3])


@pytest.mark.parametrize("rows", [20, -1])
def test_a_built_function_may_be_steered_by_its_data(rows):
    x, n, out = p.tensor([rows, 64], FP32), p.tensor([1], p.DT_INT32), p.tensor([20, 64], FP32)
    factor = 3.0
    with p.function("main", x, n, out):
        p.set_vec_tile_shapes(8, 64)
        for i in p.loop(p.min(n[0], x.shape[0])):
            out[i:] = x[i : i + 1] * factor
    factor = 0.0
    found = np.zeros_like(X)
    run_built(X, np.int32([7]), found)
    assert (found[:7] == 3 * X[:7]).all()
    assert not found[7:].any()


def test_the_experimental_gathers_and_matmul_have_numpys_values():
    @p.frontend.jit
    @annotated
    def kernel(cache, at, table, a, b, rows, scores, product):
        p.set_cube_tile_shapes([16, 16], [32, 32], [16, 16])
        keys = p.experimental.gather_in_l1(cache, at, table, 4, 32, True, True)
        scores[:] = p.matmul(cache[0:3, 0:32], keys, FP32, b_trans=True)
        product[:] = p.experimental.transposed_batchmatmul(a, b, FP32)
        p.set_vec_tile_shapes(2, 64)
        rows[:] = p.experimental.gather_in_ub(cache, at, table, 4, -2)

    a, b = random_array(1, (5, 3, 32), "fp32"), random_array(2, (3, 32, 16), "fp32")
    rows, scores, product = (np.zeros(shape, np.float32) for shape in ((3, 64), (3, 3), (5, 3, 16)))
    kernel(X, np.int32([[0, 9, 7]]), np.int32([[4, 0, 2]]), a, b, rows, scores, product)
    picked = X[[4 * 4 + 0, 2 * 4 + 1, 0 * 4 + 3]]
    assert (rows == picked).all()
    np.testing.assert_allclose(scores, X[:3, :32] @ picked[:, :32].T, atol=1e-4)
    np.testing.assert_allclose(product, np.einsum("mbk,bkn->mbn", a, b), atol=1e-4)


TESTS = """
import numpy as np
import pypto

@pypto.frontend.jit
def double(x: pypto.Tensor(), out):
    pypto.set_vec_tile_shapes(64)
    out[:] = x * 2.0

def test_double():
    for _ in range(3):
        double(np.ones(64, "f"), out := np.zeros(64, "f"))
    assert (out == 2).all() and pypto.platform.npuarch == "DAV_3510"
"""
TESTS += """
@__import__("pytest").mark.parametrize("name", ["a/b"])
def test_param(name):
    test_double()
"""


def run_pytest(folder, *options):
    line = [sys.executable, "-m", "pytest", *options]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("options", [(), ("-n", "1")])
def test_the_plugin_runs_tests_unmodified_and_lists_their_launches(tmp_path, options):
    (tmp_path / "conftest.py").write_text("import pypto, torch_npu\n")
    (tmp_path / "test_k.py").write_text(TESTS)
    done = run_pytest(tmp_path, "--ascendsim", "950dt", *options)
    assert done.returncode == 0, done.stdout
    row = next(line for line in done.stdout.splitlines() if "::test_double " in line)
    assert row.split()[1:3] == ["double", "3"]
    assert any(line.startswith("test_k.py::test_param[a/b] ") for line in done.stdout.splitlines())
    assert "PyPTO would refuse this: test_k.py:6" in done.stdout


def test_the_plugin_does_nothing_unless_asked(tmp_path):
    text = "import sys\ndef test_a():\n    assert not {'pypto', 'simpy', 'pydantic'} & set(sys.modules)\n"
    (tmp_path / "test_k.py").write_text(text)
    done = run_pytest(tmp_path)
    assert (done.returncode, "launch" in done.stdout) == (0, False)
    assert "unknown device" in run_pytest(tmp_path, "--ascendsim", "a22").stderr
