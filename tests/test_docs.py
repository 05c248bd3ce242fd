"""The docs' commands and snippets, and the examples, run as they are printed."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT, command

import ascendsim as sim
from ascendsim.simulator.measured.reading import read_measurements

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path):
    for folder in ("examples", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    # Blocks marked `bash` install things or take minutes, so only those marked `sh` are run.
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line.removeprefix("uv run "), comments=True)
        if words[0] == "ascendsim":
            done = command(*words[1:], cwd=tmp_path)
            assert done.returncode == 0, (line, done.stdout, done.stderr)
    for snippet in blocks(page, "python"):
        done = subprocess.run(
            [sys.executable, "-c", snippet], capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
    for text in blocks(page, "toml"):
        (tmp_path / "chip.toml").write_text(text)
        assert sim.device(tmp_path / "chip.toml").name == "chip"
    for text in blocks(page, "csv"):
        (tmp_path / "rows.csv").write_text(text)
        assert all(row.workload for row in read_measurements(tmp_path / "rows.csv"))
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
def test_an_example(script):
    if script.stem.endswith("_kernel"):
        done = command("kernel", script)
    else:
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert " us" in done.stdout


def test_generated_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]():
        assert path.read_text("utf-8") == text, "run docs/generate.py"
