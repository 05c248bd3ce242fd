"""The docs' commands and snippets, and the examples, run as they are printed."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT, command, without_progress

import ascendsim as sim
from ascendsim.configs.system_loader import load_system
from ascendsim.simulator.measured.reading import read_measurements

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def programs(text):
    """Blocks marked `bash` install things or take minutes, so only those marked `sh` are run."""
    lines = (x.removeprefix("uv run ") for x in "".join(blocks(text, "sh")).splitlines())
    commands = [tuple(shlex.split(line, comments=True)) for line in lines]
    return [words for words in commands if words[0] == "ascendsim"] + blocks(text, "python")


def run(program, folder):
    if isinstance(program, str):
        arguments = [sys.executable, "-c", program]
        done = subprocess.run(arguments, capture_output=True, text=True, cwd=folder)
    else:
        done = command(*program[1:], cwd=folder)
    assert done.returncode == 0, (program, done.stdout, done.stderr)
    return done.stdout


def identity(program, folder):
    """Equal for programs that do the same. None for one that writes a file, which a later one may read."""
    text = program if isinstance(program, str) else " ".join(map(str, program))
    if re.search(r"--(out|report|save|patch|trace)|\.save\(", text):
        return None
    files = (folder / x for x in re.findall(r"(?:examples|tests)/[\w./-]+", text))
    return text, *(x.read_bytes() for x in files if x.is_file())


@pytest.mark.docs
def test_the_programs_in_the_docs_of_the_releases_still_run(tmp_path):
    tested = {identity(x, ROOT) for path in PAGES for x in programs(path.read_text("utf-8"))}
    for release in ("56503dc", "e315822"):
        archive = subprocess.run(["git", "archive", release], capture_output=True, cwd=ROOT)
        if archive.returncode:
            pytest.skip("this clone lacks the release")
        (folder := tmp_path / release).mkdir()
        wanted = ("README.md", "docs", "examples", "tests")
        subprocess.run(["tar", "x", *wanted], input=archive.stdout, cwd=folder, check=True)
        found = []
        for path in [folder / "README.md", *(folder / "docs").glob("*.md")]:
            found += programs(page := path.read_text("utf-8"))
            for text in blocks(page, "toml"):
                (folder / "chip.toml").write_text(text)
                assert sim.device(folder / "chip.toml").name == "chip"
        for script in (folder / "examples").glob("*.py"):
            is_kernel = script.stem.endswith("_kernel") or script.stem.startswith("triton_")
            command_words = "ascendsim", "kernel", f"examples/{script.name}"
            found.append(command_words if is_kernel else script.read_text())
        for program in found:
            if (key := identity(program, folder)) is None or key not in tested:
                run(program, folder)
                tested.add(key)


@pytest.fixture
def clone(tmp_path):
    """The files that the docs' commands read, in a folder where they may write."""
    for folder in ("examples", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


@pytest.mark.parametrize("path", PAGES, ids=lambda page: page.name)
@pytest.mark.docs
def test_a_page(path, clone):
    page = path.read_text("utf-8")
    for program in programs(page):
        run(program, clone)
    load = load_system if path.name == "systems.md" else sim.device
    for text in blocks(page, "toml"):
        (clone / "chip.toml").write_text(text)
        assert load(clone / "chip.toml").name == "chip"
    for text in blocks(page, "csv"):
        (clone / "rows.csv").write_text(text)
        assert all(row.workload for row in read_measurements(clone / "rows.csv"))
    for link in re.findall(r"\]\(([^)#:]+)[)#]", page):
        assert (path.parent / link).exists(), link


RUNS = [x for path in PAGES for x in blocks(path.read_text("utf-8"), "console")]


@pytest.mark.parametrize("shown", RUNS, ids=lambda x: "_".join(x.split()[2:4]))
@pytest.mark.docs
def test_what_a_page_shows_is_what_is_printed(shown, clone):
    typed, *lines = shown.splitlines()
    words = shlex.split(typed.removeprefix("$ ascendsim "))
    if words[0] in ("model", "plan"):
        pytest.importorskip("transformers")
    printed = command(*words, cwd=clone).stdout.splitlines()
    assert [x for x in lines if x not in (*printed, "...")] == []


@pytest.mark.parametrize(
    "script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name
)
@pytest.mark.docs
def test_an_example(script):
    if script.stem.endswith("_kernel") or script.stem.startswith("triton_"):
        done = command("kernel", script)
    else:
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, without_progress(done.stderr)) == (0, "")
    assert " us" in done.stdout


def test_generated_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]():
        assert path.read_text("utf-8") == text, "run docs/generate.py"
