"""A patch applies with patch and with git, and gives valid Python, or it is not written."""

import subprocess

import pytest
from support import command

from ascendsim.ops.ir.sites import Line, Site
from ascendsim.pypto.patches import patch_of

SCRIPT = """\
# coding: {coding}
import numpy as np
import pypto

def same(function):
    return function

@pypto.frontend.jit
def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
    @same
    def twice(t):
        return t * 2.0
    label = "{label}"; pypto.set_vec_tile_shapes(1, 64)
    out[:] = twice(x)

x = np.ones((512, 256), np.float32)
kernel(x, out := 0 * x)
assert (out == 2).all()
"""


def write(path, coding="utf-8", label="row"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(SCRIPT.format(coding=coding, label=label).encode(coding))


def tune(script, folder):
    return command("tune", script, "--patch", "k.diff", "--budget", "1", cwd=folder)


@pytest.mark.parametrize(
    ("name", "coding", "label"),
    [("my kernel.py", "utf-8", "row"), ('a"b\tc.py', "utf-8", "行"), ("k.py", "gbk", "每一行"), ("link.py", "utf-8", "row")],
)  # fmt: skip
def test_a_patch_applies_and_the_script_still_runs(tmp_path, name, coding, label):
    real = tmp_path / ("src/k.py" if name == "link.py" else name)
    write(real, coding, label)
    if name == "link.py":
        (tmp_path / name).symlink_to(real)
    before = real.read_bytes()
    assert tune(name, tmp_path).returncode == 0
    for tool in (["git", "apply", "k.diff"], ["patch", "-s", "-p1", "-i", "k.diff"]):
        real.write_bytes(before)
        subprocess.run(tool, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
        text = real.read_text(coding)
        assert f'label = "{label}"; pypto.set_vec_tile_shapes(' in text
        assert "set_vec_tile_shapes(1, 64)" not in text
    assert command("kernel", name, cwd=tmp_path).returncode == 0


def test_a_new_line_goes_above_the_decorator_of_the_first_statement(tmp_path):
    write(script := tmp_path / "k.py")
    site = Site("vec_nbuffer_setting", Line(str(script), 8), is_new=True)
    diff = patch_of({site: 4}, {site: {None}})[str(script)]
    assert "+    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: 4})\n     @same\n" in diff


@pytest.mark.parametrize("imported", [False, True])
def test_a_patch_of_a_file_outside_the_folder_is_not_written(tmp_path, imported):
    write(tmp_path / "other" / "k.py")
    (folder := tmp_path / "here").mkdir()
    (folder / "s.py").write_text("import sys; sys.path.append('../other'); import k")
    done = tune("s.py" if imported else "../other/k.py", folder)
    assert (done.returncode, "outside the working folder" in done.stderr) == (2, True)
    assert not (folder / "k.diff").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "(runtime_options={ENTRY})"),
        ("()", "(runtime_options={ENTRY})"),
        ("(pass_options={},)", "(pass_options={},runtime_options={ENTRY})"),
        ("(runtime_options={'run_mode': 0})", "(runtime_options={ENTRY, 'run_mode': 0})"),
        ("(runtime_options=OPTIONS)", None),
        ("(**OPTIONS)", None),
    ],
)
def test_a_runtime_option_goes_to_the_decorator(tmp_path, before, after):
    text = SCRIPT.format(coding="utf-8", label="").replace(".jit", f".jit{before}")
    (script := tmp_path / "k.py").write_text(text)
    site = Site("stitch_function_max_num", Line(str(script), 8), is_new=True)
    diff = patch_of({site: 256}, {site: {None}}).get(str(script), "")
    added = [x.replace('"stitch_function_max_num": 256', "ENTRY") for x in diff.split("\n+")[2:]]
    assert [x.split("\n")[0] for x in added] == [f"@pypto.frontend.jit{after}"] * bool(after)
