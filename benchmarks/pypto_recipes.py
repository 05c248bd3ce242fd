"""Runs the vendor's production kernels, unmodified, and counts those that pass their own checks.

    python benchmarks/pypto_recipes.py CHECKOUT [--device a2] [--control] [WORD...]

CHECKOUT is of cann-recipes-infer, and WORDs pick scripts by name. It needs torch. A script counts
only if it launched a kernel. With --control it is also run with kernels that do nothing, and counts
only if an assertion of its own then fails: that shows that its check looks at their results.
"""

import argparse
import json
import runpy
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

EXAMPLES = "ops/pypto_python/example"
SCRIPT_SECONDS = 900
COMMAND_LINE = "from ascendsim.cli import start; start()"
NOTICED = 3  # The status of a control whose script saw the wrong results.


def control_here(script):
    from ascendsim.host.standins import stand_ins
    from ascendsim.pypto.kernel import JitFunction

    sys.argv[:], sys.path[0] = [script], str(Path(script).parent)
    with stand_ins(), patch.object(JitFunction, "__call__", lambda *given, **named: None):
        try:
            runpy.run_path(script, run_name="__main__")
        except AssertionError:
            sys.exit(NOTICED)


def run_apart(script, *arguments):
    return subprocess.run(
        [sys.executable, *arguments, script],
        cwd=script.parent, capture_output=True, text=True, timeout=SCRIPT_SECONDS,
    )  # fmt: skip


def outcome_of(script, device, with_control):
    """Whether it passed, and what to say of it."""
    started = time.perf_counter()
    run = run_apart(script, "-c", COMMAND_LINE, "kernel", "--json", "--device", device)
    seconds = time.perf_counter() - started
    if run.returncode:
        return False, " ".join(run.stderr.splitlines()[-2:])[:300]
    report = json.loads(run.stdout or "{}")
    if not report.get("launches"):
        return False, "it launched nothing"
    if with_control and run_apart(script, __file__, "--control-here").returncode != NOTICED:
        return False, "no assertion fails when its kernels do nothing"
    (time_us,) = report["totals_us"].values()
    return True, f"{time_us:.1f} us, launches: {len(report['launches'])}, run in {seconds:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--device", default="a2")
    parser.add_argument("--control", action="store_true")
    asked = parser.parse_intermixed_args()
    found = sorted((asked.checkout / EXAMPLES).resolve().glob("test_*.py"))
    scripts = [x for x in found if any(word in x.name for word in asked.words)]
    if not scripts:
        parser.error(f"no such script is in {asked.checkout / EXAMPLES}.")
    passes = 0
    for script in scripts:
        try:
            passed, said = outcome_of(script, asked.device, asked.control)
        except subprocess.TimeoutExpired:
            passed, said = False, f"it took over {SCRIPT_SECONDS} s"
        passes += passed
        print(f"{'passed' if passed else 'failed'}: {script.name}: {said}", flush=True)
    print(f"{passes} of {len(scripts)} pass their own checks")


if __name__ == "__main__":
    control_here(sys.argv[2]) if sys.argv[1:2] == ["--control-here"] else main()
