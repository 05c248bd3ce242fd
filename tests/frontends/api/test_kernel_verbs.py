"""simulate, check and compare on a kernel, from Python and from the command line."""

import json
import textwrap
from concurrent.futures import ProcessPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
from typer.testing import CliRunner

import ascendsim as sim
from ascendsim import pypto
from ascendsim.cli.main import app

X = sim.spec((512, 256), "fp32")


@pypto.frontend.jit
def scale(x: pypto.Tensor(), out: pypto.Tensor(), factor=2.0, rows=8):
    pypto.set_vec_tile_shapes(rows, 256)
    for i in pypto.loop(0, x.shape[0], 128):
        out[i:] = x[i : i + 128] * factor


def test_arrays_are_written_in_place_and_with_any_spec_nothing_is():
    x, out = np.ones(X.shape, np.float32), np.zeros(X.shape, np.float32)
    timed = sim.simulate(scale, X, out)
    assert sim.check(scale, x, out).ok
    assert timed.output is None
    assert not out.any()
    result = sim.simulate(scale, x, out, factor=3.0)
    assert result.output is out
    assert (out == 3).all()
    assert 0 < result.aicore_us < result.time_us == timed.time_us
    assert result.traffic.gm_read_bytes == x.nbytes
    assert result.pipes["VECTOR"].busy_us > 0
    assert result.memory["UB"].peak_bytes >= 2 * 8 * 256 * 4


def test_check_gives_every_refused_line_and_simulate_raises():
    @pypto.frontend.jit
    def wide(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(512, 256)
        y = x.exp()
        out[:] = y + x

    verdict = sim.check(wide, X, X)
    first = wide.__wrapped__.__code__.co_firstlineno
    errors = [(f.code, f.file, f.line) for f in verdict.findings if f.level == "error"]
    assert errors == [("ub_overflow", __file__, first + 3), ("ub_overflow", __file__, first + 4)]
    assert not verdict.ok
    assert not verdict.compiles
    assert "This fits: pypto.set_vec_tile_shapes(" in verdict.findings[0].message
    with pytest.raises(sim.RuleError) as raised:
        sim.simulate(wide, X, X)
    assert raised.value.verdict.findings == verdict.findings


def test_an_op_with_no_meaning_is_a_finding():
    @pypto.frontend.jit
    def unequal(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 64)
        out[:] = x[:, :64] + x[:, :32]

    assert [f.level for f in sim.check(unequal, X, X).findings][:1] == ["error"]


def test_one_trace_and_one_computation_serve_all_devices(capsys):
    @pypto.frontend.jit
    def increment(x: pypto.Tensor()):
        print("traced")
        pypto.set_vec_tile_shapes(224, 256)  # Only a 950's UB holds it.
        x[:] = x + 1.0

    x = np.zeros(X.shape, np.float32)
    compared = sim.compare(increment, x)
    assert capsys.readouterr().out == "traced\n"
    assert (list(compared.refused), list(compared.results)) == (["a2", "a3"], ["950pr", "950dt"])
    assert all((result.output == 1).all() for result in compared.results.values())


def test_a_kernel_that_asks_for_its_architecture_is_traced_for_each():
    @pypto.frontend.jit
    def own(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 256)
        out[0:] = x[: 8 if pypto.platform.npuarch == "DAV_2201" else 16] * 2.0

    with ProcessPoolExecutor(1) as pool:
        results = sim.compare(own, X, X, devices=["a2", "950dt"], executor=pool).results
    assert [r.traffic.gm_read_bytes for r in results.values()] == [8 * 1024, 16 * 1024]
    assert results["950dt"].to_dict()["timeline"]["tracks"]


@pytest.mark.parametrize(
    ("call", "keywords", "message"),
    [
        ((scale, X), {}, "scale takes x, out, factor, rows: missing"),
        ((scale, X, X), {"factr": 2}, "Did you mean 'factor'"),
        ((scale.__wrapped__, X, X), {}, "Decorate .* with @pypto.frontend.jit"),
    ],
)
def test_a_wrong_call_gets_one_message(call, keywords, message):
    # With torch loaded the bare function is run, and a tile that is set outside a kernel stays set.
    with pytest.raises(sim.InputError, match=message):
        copy_context().run(sim.simulate, *call, **keywords)


SCRIPT = """
    import numpy as np
    import pypto

    @pypto.frontend.jit
    def head(x: pypto.Tensor(), n: pypto.Tensor(), out: pypto.Tensor(), factor=2.0):
        pypto.set_vec_tile_shapes(8, 64)
        for i in pypto.loop(0, n[0], 8):
            out[i:] = x[i : i + 8] * factor

    if __name__ == "__main__":
        print("ran")
        x, out = np.ones((32, 64), np.float32), np.zeros((32, 64), np.float32)
        for _ in range(2):
            head(x, np.int32([32]), out)
            assert (out == 2).all()
            np.testing.assert_allclose(out, 2)
        print("sum", out.sum())
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(textwrap.dedent(SCRIPT))
    np.save("n.npy", np.int32([16]))
    np.save("x.npy", np.ones((32, 64), np.float32))
    return lambda line: CliRunner().invoke(app, line.split())


def test_the_commands_take_a_kernel_of_a_file(command):
    operands = "k.py::head 32x64:fp32 n.npy 32x64:fp32 --json"
    assert json.loads(command(f"run {operands}").stdout)["traffic"]["gm_read_bytes"] == 16 * 256
    assert json.loads(command(f"check {operands}").stdout)["ok"]
    assert len(json.loads(command(f"compare {operands}").stdout)["results"]) == 4


def test_values_go_to_the_saved_file_and_never_into_an_operands(command):
    np.save("out.npy", np.zeros((32, 64), np.float32))
    assert command("run k.py::head x.npy n.npy out.npy factor=5.0 --save y.npy").exit_code == 0
    assert np.load("y.npy").sum() == 5 * 16 * 64
    assert not np.load("out.npy").any()


def test_an_unknown_kernel_is_told_from_those_of_the_file(command):
    assert "Did you mean 'head'" in str(command("run k.py::haed 8:fp32").exception)


def test_a_script_runs_once_for_all_devices(command):
    outcome = command("kernel -d a2,950dt --json k.py")
    assert outcome.stderr.count("ran") == 1
    assert len(json.loads(outcome.stdout)["launches"]) == 4


def test_without_values_a_script_still_sees_true_ones_in_host_arrays(command):
    timed, computed = (command(f"kernel {flag} --json k.py") for flag in ("--no-values", ""))
    assert timed.exit_code == 0
    assert "sum 4096.0" in timed.stderr
    assert "sum 4096.0" in computed.stderr
    assert json.loads(timed.stdout)["totals_us"] == json.loads(computed.stdout)["totals_us"]
