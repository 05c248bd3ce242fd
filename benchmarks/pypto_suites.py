"""Runs PyPTO's own chip tests, unmodified, on a simulated device, and tallies them.

    python benchmarks/pypto_suites.py CHECKOUT [--device a2] [--jobs 2] [PATH...]

It needs torch, pandas and pytest-xdist. PATHs lie in the checkout; the default is models and
python/tests/st. A test that passes counts only if it launched a kernel. One that fails always
counts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SUITES = ("models", "python/tests/st")
TEST_FILES = ("test_*.py", "glm_*.py", "deepseekv32_*.py", "qwen3_next_*.py")
# PyPTO's CI skips the first two. The others need several devices, or another front end.
LEFT_OUT = {"experimental", "deepseek_v4", "distributed", "pypto_pro"}
# These look at the compiler's and the runtime's own files, clocks and internals.
TOOLING = set("""
    bundle ir test_dump_perf.py test_mix_swimlane_guard.py test_onboard_dump.py test_perf.py
    test_pmu_trace.py test_profiling.py test_swim_line.py test_control_cores.py
    test_debug_mode_new_front.py test_kernel_reuse.py
""".split())  # fmt: skip
FILE_SECONDS = 300


class Recorder:
    """A pytest plugin, which writes a line for each test as it ends."""

    def __init__(self, log):
        self.log = log

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            launches, findings = getattr(report, "ascendsim_launches", ((), ()))
            self.write(report, len(launches), findings)

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(report, 0, ())

    def write(self, report, launches, findings):
        causes = [line[1:].strip() for line in report.longreprtext.splitlines() if line[:2] == "E "]
        row = report.nodeid, report.outcome, launches, " ".join(causes)[:300], findings
        print(json.dumps(row), file=self.log, flush=True)


def run_here(file, device, log):
    import pytest

    with open(log, "w") as opened:
        arguments = [file, "--ascendsim", device, "-q", "-p", "no:cacheprovider"]
        status = pytest.main(arguments, plugins=[Recorder(opened)])
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
        sys.exit(status)  # No test has reported it.


def run_apart(checkout, file, device):
    """Each file has a process of its own, since several import modules of one name."""
    with tempfile.NamedTemporaryFile("r") as log:
        command = [sys.executable, __file__, "--here", str(file), device, log.name]
        try:
            run = subprocess.run(command, cwd=checkout, capture_output=True, timeout=FILE_SECONDS)
            ending = f"ended with status {run.returncode}" * bool(run.returncode)
        except subprocess.TimeoutExpired:
            ending = f"took over {FILE_SECONDS} s"
        return [*map(json.loads, log), *[(str(file), "failed", 0, ending, ())] * bool(ending)]


def files_of(checkout, paths):
    for path in (checkout / path for path in paths):
        found = [path] if path.is_file() else (x for n in TEST_FILES for x in path.rglob(n))
        for file in sorted(x.relative_to(checkout) for x in found):
            if not (LEFT_OUT | TOOLING) & set(file.parts):
                yield file


def kind_of(outcome, launches, cause):
    if outcome == "passed":
        return "passed" if launches else "passed, with no launch"
    return "not modelled" if outcome == "failed" and "is not modelled" in cause else outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("paths", nargs="*", default=SUITES)
    parser.add_argument("--device", default="a2")
    parser.add_argument("--jobs", type=int, default=2)
    asked = parser.parse_intermixed_args()
    files, tallies, said = list(files_of(asked.checkout, asked.paths)), {}, {}
    with ThreadPoolExecutor(asked.jobs) as pool:
        runs = pool.map(lambda file: run_apart(asked.checkout, file, asked.device), files)
        for file, rows in zip(files, runs, strict=True):
            for test, outcome, launches, cause, findings in rows:
                kind = kind_of(outcome, launches, cause)
                tallies.setdefault(file.parts[0], Counter())[kind] += 1
                said.setdefault(file.parts[0], set()).update(findings)
                if outcome == "failed":
                    print(f"{kind}: {test}: {cause}", flush=True)
    for suite, tally in tallies.items():
        print(f"{suite}: {', '.join(f'{count} {kind}' for kind, count in tally.most_common())}")
        print(f"{len(said[suite])} findings are shown by default", *sorted(said[suite]), sep="\n  ")


if __name__ == "__main__":
    run_here(*sys.argv[2:]) if sys.argv[1:2] == ["--here"] else main()
