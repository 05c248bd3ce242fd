"""tune and sweep on kernels and scripts, and the patches that they give."""

import json
import subprocess
import textwrap
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import product

import pytest
from sample_kernels import ffn
from support import annotated, command

import ascendsim as sim
from ascendsim import pypto
from ascendsim.api import trying
from ascendsim.host.scripts import named_kernel, tune_script
from ascendsim.ops.ir.sites import Choices
from ascendsim.simulator.search.descent import Descent

X = sim.spec((1024, 1024), "fp32")
LAYER = [sim.spec(x, "fp16") for x in ((16, 128), (128, 256), (128, 256), (256, 128), (16, 128))]


def two_sites(first, second=None):
    @pypto.frontend.jit
    @annotated
    def kernel(x, out):
        pypto.set_vec_tile_shapes(*first)
        y = x.exp()
        pypto.set_vec_tile_shapes(*(second or first))
        out[:] = y * 2.0

    return kernel


def test_it_is_no_worse_than_a_grid_and_its_answer_can_be_simulated():
    tuned, times = sim.tune(two_sites((1, 64)), X, X), []
    for tiles in product(product((4, 16, 64), (256, 1024)), repeat=2):
        with suppress(sim.RuleError):
            times.append(sim.simulate(two_sites(*tiles), X, X).aicore_us)
    assert tuned.best.aicore_us <= 1.02 * min(times) < tuned.own.aicore_us
    assert tuned.own.time_us == sim.simulate(two_sites((1, 64)), X, X).time_us
    stored = json.loads(tuned.to_json())["best"]["tile"]
    for tile in (tuned.best.tile, stored):
        assert sim.simulate(two_sites((1, 64)), X, X, tile=tile).time_us == tuned.best.time_us
        assert not sim.check(two_sites((1, 64)), X, X, tile=tile).findings
    assert str(sim.load_report(tuned.to_dict())) == str(tuned)


def test_every_change_gains_and_an_executor_finds_the_same():
    tuned = sim.tune(ffn, *LAYER)
    changes = tuned.to_dict()["changes"]
    assert changes
    assert all(x["without_us"] > 1.002 * tuned.best.aicore_us for x in changes)
    with ProcessPoolExecutor(1) as pool:
        assert sim.tune(ffn, *LAYER, executor=pool, budget_s=300).patch == tuned.patch


def test_a_refused_kernel_is_mended_if_tiles_can_mend_it():
    tuned = sim.tune(two_sites((1024, 1024)), X, X)
    assert not tuned.own.ok
    assert sim.check(two_sites((1024, 1024)), X, X, tile=tuned.best.tile).ok
    with pytest.raises(sim.RuleError, match="needs an annotation"):
        sim.tune(pypto.frontend.jit(lambda x: None), X)


def test_ctrl_c_and_the_budget_give_the_best_so_far(monkeypatch):
    assert "budget cut the search short" in str(sim.tune(two_sites((1, 64)), X, X, budget_s=1e-9))
    timed, calls = trying._outcome, iter(range(4))

    def interrupted(*job):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return timed(*job)

    monkeypatch.setattr(trying, "_outcome", interrupted)
    tuned = sim.tune(two_sites((1, 64)), X, X)
    assert "interrupted" in str(tuned)
    assert tuned.best.aicore_us < tuned.own.aicore_us


@pytest.mark.parametrize(
    ("tile", "said"),
    [((8, 64), "sets its own tiles"), ({"k.py:3 vec_tile": (8, 64)}, "unknown site")],
)
def test_a_tile_that_fits_no_site_is_refused(tile, said):
    with pytest.raises(sim.InputError, match=said):
        sim.simulate(two_sites((8, 64)), X, X, tile=tile)


SCRIPT = """\
    import numpy as np
    import pypto as p

    WIDTH = 256

    @p.frontend.jit(pass_options={"cube_l1_reuse_setting": {-1: 1}})
    def layer(x: p.Tensor(), w: p.Tensor(), out: p.Tensor(), rows=16):
        '''Größe: one row in, one out.'''
        p.set_cube_tile_shapes(
            [16, 16],  # m
            k=[16, 16], n=[16, 16], enable_split_k=False,
        )
        for i in p.loop(0, x.shape[0], rows,  # (a comment, with a comma)
                        ):
            p.set_vec_tile_shapes(1, WIDTH)
            out[i:] = (x[i : i + rows] @ w).relu() * scale

    for height, scale in ((64, 1.0), (256, 2.0), (256, 2.0)):
        x, w = np.ones((height, WIDTH), "f"), np.ones((WIDTH, WIDTH), "f")
        layer(x, w, out := np.zeros_like(x))
        assert (out == WIDTH * scale).all()"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_patched_script_takes_the_predicted_time_and_keeps_its_values(tmp_path, newline):
    (script := tmp_path / "s.py").write_text(textwrap.dedent(SCRIPT), "utf-8", newline=newline)
    before = script.read_bytes()
    done = command("tune", "s.py", "--json", "--patch", "s.diff", "--budget", "4", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (report["counts"], script.read_bytes()) == ([1, 2], before)
    assert report["best"]["aicore_us"] < 0.5 * report["own"]["aicore_us"]
    subprocess.run(["git", "apply", "s.diff"], cwd=tmp_path, check=True)
    again = command("kernel", "--json", "--strict", "s.py", cwd=tmp_path)
    assert again.returncode == 0, again.stderr
    assert json.loads(again.stdout)["totals_us"]["a2"] == pytest.approx(report["best"]["time_us"])
    assert b"# m" in script.read_bytes()
    assert command("tune", "s.py", "--patch", "s.py", cwd=tmp_path).returncode == 2


def test_every_kind_of_site_is_patched_to_what_was_simulated(tmp_path):
    from ascendsim.pypto.patches import patch_of

    (script := tmp_path / "s.py").write_text(textwrap.dedent(SCRIPT), "utf-8")
    operands = [sim.spec((256, 256), "fp32")] * 3
    values = {"vec_tile": (4, 256), "cube_tile": ((16, 16), (32, 64), (64, 64)), "unroll_list": (4, 1), "uncached": True}  # fmt: skip
    with named_kernel(f"{script}::layer") as kernel:
        sites = sim.simulate(kernel, *operands)._explainer.trace.alone.sites
        changes = {site: values.get(site.kind, 2) for site in sites}
        predicted = sim.simulate(kernel, *operands, tile={x.key: y for x, y in changes.items()})
    assert len(changes) == 3 + 3 + 3 + 1  # Tiles and the loop, merges, arguments, and stitching.
    subprocess.run(
        ["patch", "-s", script], input=patch_of(changes, sites)[str(script)].encode(), check=True
    )
    assert "set_vec_tile_shapes(4, WIDTH)" in script.read_text("utf-8")
    with named_kernel(f"{script}::layer") as kernel:
        assert sim.simulate(kernel, *operands).time_us == predicted.time_us


def test_a_sweep_takes_a_builder_a_parameter_a_size_or_a_figure(tmp_path):
    built = sim.sweep(
        lambda n: two_sites((n, 1024)), X, X, over="rows", values=[4, 512], devices="a2"
    )
    assert built.points[4].results["a2"].time_us == sim.simulate(two_sites((4, 1024)), X, X).time_us
    assert "a2" in built.points[512].refused
    (tmp_path / "s.py").write_text(textwrap.dedent(SCRIPT), "utf-8")
    for rows, sweep in (("256", "rows=16,64"), ("N", "N=64,512"), ("256", "hbm_peak_gb_s=1,900")):
        x = f"{rows}x256:fp32"
        line = f"compare s.py::layer {x} 256x256:fp32 {x} -d a2 --json --sweep {sweep}"
        points = json.loads(command(*line.split(), cwd=tmp_path).stdout)["points"]
        assert len({point["results"]["a2"]["time_us"] for point in points}) == 2


def test_a_tensor_that_is_passed_twice_stays_one_in_every_trial(tmp_path):
    (tmp_path / "s.py").write_text(
        "import numpy as np, pypto\n"
        "@pypto.frontend.jit\n"
        "def k(x: pypto.Tensor(), cache: pypto.Tensor(), at: pypto.Tensor(), out: pypto.Tensor()):\n"
        "    pypto.set_vec_tile_shapes(1, 64)\n"
        "    out.move(pypto.scatter_update(cache, -2, at, x))\n"
        "cache = np.zeros((4096, 64), 'f')\n"
        "k(np.ones((1, 64), 'f'), cache, np.int32([[3]]), cache)\n"
    )
    report = json.loads(command("tune", "s.py", "--json", cwd=tmp_path).stdout)
    assert report["best"]["launches"][0]["traffic"]["gm_write_bytes"] == 256


NESTED = """\
import numpy as np, pypto
scales = [2.0]
@pypto.frontend.jit
def k(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(4, 256)
    for i in pypto.loop(0, 256, 128):
        for j in pypto.loop(i, i + 128, 64):
            rows = x[j : j + 64]
            for scale in scales:
                rows = rows * scale
            out[j:] = rows
x = np.ones((256, 256), "f")
for _ in range(3):
    k(x, x.copy())
"""


def test_what_is_lost_without_a_change_counts_every_launch(tmp_path):
    (script := tmp_path / "s.py").write_text(NESTED)
    report = tune_script(script, (), "a2", {}, {}, 2, None).to_dict()
    x = sim.spec((256, 256), "fp32")
    assert report["changes"]
    with named_kernel(f"{script}::k") as kernel:
        for change in report["changes"]:
            others = dict(report["best"]["tile"])
            del others[f"{change['source']} {change['setting']}"]
            alone_us = sim.simulate(kernel, x, x, tile=others).aicore_us
            assert change["without_us"] == pytest.approx(3 * alone_us)


def test_a_launch_that_cannot_be_traced_again_is_refused(tmp_path):
    (script := tmp_path / "s.py").write_text(NESTED + "scales.clear()\n")
    with pytest.raises(sim.InputError, match="changes after its launch"):
        tune_script(script, (), "a2", {}, {}, 1, None)


def test_no_trial_is_refused_unrolls_an_outer_loop_or_uncaches_an_output(tmp_path, monkeypatch):
    times = {}

    def run(search, start):
        moves = [move for group in search.options for move in group]
        assert {key for move in moves for key in move if "unroll" in key or "cached" in key} == {
            "s.py:7 unroll_list",
            "s.py:3 uncached x",
        }
        for tile in ((8, 256), (8, 7)):  # Rows of 28 B are not aligned.
            times[tile] = search.trials.score(Choices({"s.py:5 vec_tile": tile}))

    monkeypatch.setattr(Descent, "search", run)
    (script := tmp_path / "s.py").write_text(NESTED)
    tune_script(script, (), "a2", {}, {}, 60, None)
    assert times[8, 256] < times[8, 7] == float("inf")
