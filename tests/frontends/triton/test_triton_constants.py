"""The constexprs that a Triton kernel takes from its module or sets itself."""

import subprocess

import pytest

import ascendsim as sim
from ascendsim.host.scripts import run_script, tune_script

DOUBLING = """
import numpy as np
import triton
import triton.language as tl

{head}

@triton.jit
def places(start):
    {first}
    return start * CHUNK + tl.arange(0, CHUNK)

@triton.jit
def double(x, out, n):
    at = places(tl.program_id(0))
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

{more}

def main(n):
    x = np.arange(n, dtype=np.float32)
    out = np.zeros_like(x)
    double[{grid}](x, out, n)
    np.testing.assert_array_equal(out, 2 * x)

if __name__ == "__main__":
    {calls}
"""
FORM = {
    "head": "CHUNK = tl.constexpr(16)", "first": "pass", "more": "", "calls": "main(9600)",
    "grid": "(triton.cdiv(n, CHUNK),)",
}  # fmt: skip


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**form):
        (path := tmp_path / "s.py").write_text(DOUBLING.format(**FORM | form))
        return path

    return write


def tuned(path, **params):
    return tune_script(path, (), "a2", {}, params, 60, None)


def launches_of(path):
    with sim.profile() as profile:
        assert run_script(path, ()) == 0  # Its own assertion holds.
    return profile.results


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"head": "CHUNK: tl.constexpr = 16"},
        {"head": "CHUNK = OTHER = tl.constexpr(16)"},
        {"head": "", "first": "CHUNK: tl.constexpr = 16", "grid": "(n // 16,)"},
        {"grid": "(600,)"},
        {"grid": "lambda meta: (triton.cdiv(n, CHUNK),)"},
        {"calls": "main(9600), main(4000)"},
    ],
    ids=repr,
)
def test_the_patch_of_a_constant_takes_the_time_that_was_found(script, form):
    found = tuned(path := script(**form), CHUNK=(1024,))
    assert found.best.aicore_us < found.own.aicore_us / 3
    assert "outside the kernel" not in str(found)
    subprocess.run(["git", "apply"], input=found.patch.encode(), check=True)
    assert launches_of(path)[0].time_us == found.best.time_us


def test_what_is_computed_from_a_constant_follows_it(script):
    found = tuned(path := script(head="HALF = 8\nCHUNK = tl.constexpr(2 * HALF)"))
    assert "-HALF = 8" in found.patch
    subprocess.run(["git", "apply"], input=found.patch.encode(), check=True)
    assert launches_of(path)[0].time_us == found.best.time_us < found.own.time_us / 3


def test_a_report_names_the_constant(script):
    step = launches_of(script())[0].to_dict()["next_step"]
    assert (step["source"], "set constexpr CHUNK to" in step["advice"]) == ("s.py:6", True)


def test_a_grid_that_rounds_down_keeps_to_the_values_that_divide(script):
    found = tuned(script(grid="(n // CHUNK,)"), CHUNK=(128, 1024))
    assert "+CHUNK = tl.constexpr(128)" in found.patch
    assert "CHUNK cannot be 1024: the grid then rounds down" in " ".join(str(found).split())


def test_a_constant_that_another_kernel_reads_stays(script):
    path = script(more="@triton.jit\ndef fill(out):\n    tl.store(out + places(0), 1)")
    assert "CHUNK" not in tuned(path).patch
    with pytest.raises(sim.InputError, match="the kernel fill reads CHUNK too"):
        tuned(path, CHUNK=(64,))


def test_a_slip_in_the_name_is_told_as_one(script):
    with pytest.raises(sim.InputError, match=r"Did you mean 'CHUNK'\? Choose from: CHUNK.$"):
        tuned(script(), CHUNKS=None)
