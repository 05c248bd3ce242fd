"""autotune, tune, and the commands on Triton scripts."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, command
from triton_kernels import example, stored

import ascendsim as sim
from ascendsim import triton
from ascendsim.triton import language as tl

N = 1 << 18
X = sim.spec(N, "fp32")


def by_block(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def autotuned(*blocks):
    return triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], ["n"])(stored.add)


def test_autotune_picks_the_fastest_config_that_fits():
    kernel, x = autotuned(128, 65536, 8192, 512), np.arange(N, dtype=np.float32)
    kernel[by_block](x, x, out := np.zeros_like(x), N)
    times = {
        n: sim.simulate(stored.add[by_block], x, x, out, N, BLOCK=n).time_us
        for n in (128, 512, 8192)
    }
    assert kernel.best_config.kwargs == {"BLOCK": min(times, key=times.get)}
    np.testing.assert_array_equal(out, 2 * x)


def test_autotune_with_no_config_that_fits_is_refused():
    with pytest.raises(sim.RuleError, match="UB overflows"):
        sim.simulate(autotuned(65536, 131072)[by_block], X, X, X, N)


def test_tune_ranks_the_configs():
    text = str(sim.tune(autotuned(128, 65536, 8192)[by_block], X, X, X, N))
    table = text[text.index("Configs of") :]
    assert (
        table.index("BLOCK=8192") < table.index("BLOCK=128") < table.index("refused: ub_overflow")
    )


def test_tune_searches_the_values_that_it_is_given():
    found = sim.tune(stored.add[by_block], X, X, X, N, BLOCK=64, params={"BLOCK": [128, 6000]})
    assert "BLOCK=6000" in str(found)
    again = sim.simulate(stored.add[by_block], X, X, X, N, BLOCK=64, tile=found.best.tile)
    assert again.time_us == sim.simulate(stored.add[by_block], X, X, X, N, BLOCK=6000).time_us


def test_tune_spreads_a_strided_loop_over_more_cores():
    found = sim.tune(stored.add_loop[(2,)], X, X, X, N, BLOCK=4096, params={"BLOCK": [4096]})
    assert found.best.to_dict()["cores"]["used"] >= 24


def test_tune_leaves_a_constexpr_that_changes_the_result():
    @triton.jit
    def pool(x, out, WINDOW: tl.constexpr):
        block = tl.load(x + tl.program_id(0) * WINDOW + tl.arange(0, WINDOW))
        tl.store(out + tl.program_id(0) * WINDOW + tl.arange(0, WINDOW), block - tl.max(block))

    found = sim.tune(pool[(N // 64,)], X, sim.spec(N, "fp32"), WINDOW=64, params={"WINDOW": [4096]})
    assert "WINDOW=64" in found.best.to_dict()["call"]


def test_tune_keeps_a_block_as_long_as_the_longest_row_in_the_data():
    @triton.jit
    def ragged(x, lengths, out, BLOCK: tl.constexpr):
        at, row = tl.arange(0, BLOCK), tl.program_id(0)
        tl.store(out + row, tl.sum(tl.load(x + row * 4096 + at, at < tl.load(lengths + row), 0)))

    lengths = np.where(np.arange(64) == 31, 4000, 50).astype(np.int32)
    found = sim.tune(ragged[(64,)], X, lengths, sim.spec(64, "fp32"), BLOCK=4096)
    assert "BLOCK=4096" in found.best.to_dict()["call"]


def test_tune_keeps_a_block_size_that_matters_only_on_the_callers_data():
    @triton.jit
    def clear(x, out, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        block = tl.load(x + at)
        tl.store(out + at, tl.where(tl.max(block) > 1000, 0.0, block))

    x = np.where(np.arange(N) == N // 2, 2000, 1).astype(np.float32)
    found = sim.tune(clear[(N // 128,)], x, np.zeros_like(x), BLOCK=128, params={"BLOCK": [4096]})
    assert "BLOCK=128" in found.best.to_dict()["call"]


def test_tune_mends_a_grid_that_is_too_large():
    found = sim.tune(stored.add[(N // 2,)], X, X, X, N, BLOCK=2, params={"BLOCK": [2048]})
    assert found.best.to_dict()["call"].startswith(f"add[{N // 2048}]")


def test_a_config_that_a_fixed_grid_leaves_short_does_not_win():
    result = sim.simulate(autotuned(512, 4096)[(N // 4096,)], X, X, X, N)
    assert "BLOCK=4096" in result.to_dict()["call"]
    assert [x["code"] for x in result.to_dict()["findings"]] == ["writes_less"]


def test_a_launch_that_was_not_run_is_never_patched_to_smaller_blocks():
    x = sim.spec((4096, 100), "fp32")
    call = example("softmax")[(4096,)], x, x, 4096, 100, 1, 1024
    assert "ROWS=16" in sim.tune(*call, params={"ROWS": [16]}).patch
    shrunk = sim.tune(*call, params={"ROWS": [32], "BLOCK": [128]})
    assert ("BLOCK=128" in shrunk.best.to_dict()["call"], shrunk.patch) == (True, "")


def test_the_patch_of_a_script_applies_keeps_its_values_and_gains_what_was_said(tmp_path):
    text = (ROOT / "examples" / "triton_softmax.py").read_text().replace("4096, 1000", "500, 100")
    (tmp_path / "s.py").write_text(text.replace("BLOCK=1024", "BLOCK=128"))
    tuned = command("tune", "s.py", "--param", "ROWS=3,12", "--patch", "s.diff", cwd=tmp_path)
    subprocess.run(["git", "apply", "s.diff"], cwd=tmp_path, check=True)
    assert "cdiv(rows, 12),)](x, out, rows, columns, ROWS=12" in (tmp_path / "s.py").read_text()
    ran = command("kernel", "s.py", cwd=tmp_path)
    assert ran.returncode == 0
    assert f"becomes {ran.stdout.split(', ')[1].split(' on ')[0]}" in tuned.stdout


def test_a_kernel_on_the_command_line():
    target = f"{ROOT / 'examples' / 'triton_softmax.py'}::softmax"
    words = "64x1000:fp32", "64x1000:fp32", "64", "1000", "ROWS=64", "BLOCK=1024", "--grid", "1"
    done = command("check", target, *words, "--json")
    assert done.returncode == 1
    assert "triton_softmax.py:14" in json.loads(done.stdout)["findings"][0]["message"]


def test_every_report_of_a_launch(tmp_path):
    x = sim.spec((64, 1000), "fp32")
    result = sim.simulate(example("softmax")[(8,)], x, x, 64, 1000, 8, 1024)
    for suffix, wanted in (
        ("html", "tl.exp(block"),
        ("csv", "aiv_scalar_ratio"),
        ("json", "SCALAR"),
    ):
        result.save(path := tmp_path / f"r.{suffix}")
        assert wanted in path.read_text("utf-8")
    assert sim.load_report(path).time_us == result.time_us
    result.save_trace(path)
    assert "DISPATCH" in path.read_text("utf-8")


def test_pytest_runs_a_triton_project(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import numpy as np, triton, triton.language as tl\n"
        "from triton.runtime import driver\n"
        "@triton.jit\n"
        "def fill(out):\n"
        "    tl.store(out + tl.program_id(0), tl.program_id(0))\n"
        "def test_fill():\n"
        "    cores = driver.active.utils.get_device_properties(0)['num_vectorcore']\n"
        "    fill[(cores,)](out := np.zeros(40, np.int32))\n"
        "    assert out.tolist() == list(range(40))\n"
    )
    arguments = [sys.executable, "-m", "pytest", "--ascendsim", "910B3"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "1 launch on 910B3" in done.stdout) == (0, True)
