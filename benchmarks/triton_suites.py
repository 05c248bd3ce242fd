"""Runs a Triton project's own tests, unmodified, on a simulated device, and tallies its functions.

    python benchmarks/triton_suites.py CHECKOUT FOLDER [--cases N] [--keep KERNELS]

It needs torch, einops and pytest. FOLDER lies in the checkout. With --scripts, each file is run as
a script, and counts as one function. A function passes if each of its cases does. One that passes
counts only if it reached a kernel, while one that fails always counts. For vllm-ascend, set
VLLM_CHECKOUT to the source of vLLM 0.26.0. --keep saves the kernels for triton_verdicts.py.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections import defaultdict
from multiprocessing import Pool, set_start_method
from pathlib import Path

import pytest
import torch
import triton_plugin

from ascendsim.api.profiles import profile
from ascendsim.host.scripts import run_script
from ascendsim.triton.launcher import Launcher


def out_of_time(*ignored):
    pytest.fail("out of time")


class Recorder:
    """A pytest plugin. It keeps `cases` of each function, evenly spread, and their outcomes."""

    def __init__(self, cases, seconds):
        self.cases, self.seconds, self.launches, self.rows = cases, seconds, 0, []

    def pytest_collection_modifyitems(self, items):
        by_function = defaultdict(list)
        for item in items:
            by_function[item.nodeid.partition("[")[0]].append(item)
        items[:] = [x for own in by_function.values() for x in own[:: -(-len(own) // self.cases)]]

    def pytest_runtest_setup(self):
        self.launches = 0
        signal.setitimer(signal.ITIMER_PROF, self.seconds)

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.when == "call" and report.passed and self.launches):
            self.add(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self.add(report)

    def add(self, report):
        said = [line[1:].strip() for line in report.longreprtext.splitlines() if line[:2] == "E "]
        cause = (" ".join(said) or report.longreprtext) if report.failed else ""
        self.rows.append((report.nodeid.partition("[")[0], cause))


def run_file(job):
    """In a process of its own, since tests set torch's default device and leave it so."""
    file, given = job
    device, recorder, bound = given.device, Recorder(given.cases, given.seconds), Launcher._bound

    def counted(*arguments):
        recorder.launches += 1
        return bound(*arguments)

    Launcher._bound = counted
    signal.signal(signal.SIGPROF, out_of_time)
    with tempfile.TemporaryFile("w+") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
        if not given.scripts:
            options = ["--noconftest", "-p", "no:cacheprovider", "--import-mode=importlib"]
            sys.path.insert(0, str(file.parent))
            pytest.main([str(file), "--ascendsim", device, *options], [triton_plugin, recorder])
            signal.setitimer(signal.ITIMER_PROF, 0)
            return recorder.rows
        signal.setitimer(signal.ITIMER_PROF, given.seconds)
        try:
            with profile(device):
                failed = run_script(file, [])
        except pytest.fail.Exception as error:
            return [(file.name, str(error))]
        sys.stderr.flush()
        log.seek(0)
        return [(file.name, log.read()[-300:] if failed else "")] * bool(
            failed or recorder.launches
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("folder")
    parser.add_argument("--files", default="*.py")
    parser.add_argument("--device", default="a2")
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="Of each function, at most.")
    parser.add_argument("--seconds", type=int, default=60, help="Of CPU time, for each case.")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--scripts", action="store_true")
    parser.add_argument("--keep", type=Path)
    given = parser.parse_args()
    if given.keep:
        os.environ["KEEP_KERNELS"] = str(given.keep.resolve())
    os.chdir(given.checkout)
    torch.set_num_threads(1)
    set_start_method("fork")
    files = sorted(x for x in Path(given.folder).rglob(given.files) if x.stem != "conftest")
    causes = {}
    with Pool(given.jobs, maxtasksperchild=1) as pool:
        for rows in pool.imap(run_file, [(x, given) for x in files]):
            for function, cause in rows:
                if cause and not causes.get(function):
                    print(function.rpartition("/")[2], json.dumps(cause[:500]), flush=True)
                causes[function] = causes.get(function) or cause
    print(f"{sum(not x for x in causes.values())} of {len(causes)} functions pass.")


if __name__ == "__main__":
    main()
