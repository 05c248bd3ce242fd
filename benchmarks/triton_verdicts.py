"""Holds the verdicts on Triton kernels against the real compiler's.

    python benchmarks/triton_verdicts.py KERNELS ORACLE_PYTHON ORACLE.py

KERNELS is a folder that triton_suites.py --keep has filled. ORACLE.py asks the real compiler, and
ORACLE_PYTHON has triton-ascend 3.2.0 and ascendnpu-ir 1.2.0. Each kernel is judged as it was
launched, and on both sides of its limit: at the largest power of two of its main block size that
the real compiler takes, and at the next. Its answers are kept beside each kernel.
"""

import importlib
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

OVERFLOWS = ("ub_overflow", "l1_overflow", "l0c_overflow")
DTYPES = {"i1": "bool", "fp8e4nv": "fp8e4m3", "fp8e5": "fp8e5m2"}
MOST_QUESTIONS = 6


def load(folder):
    for name in [name for name in sys.modules if name.startswith("kernel_") or name == "launch"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("launch")
    finally:
        sys.path.pop(0)


def serve(oracle_file):
    """Runs under ORACLE_PYTHON, and answers a question on each line."""
    sys.path.insert(0, str(Path(oracle_file).parent))
    oracle, answers, sys.stdout = (
        importlib.import_module(Path(oracle_file).stem),
        sys.stdout,
        sys.stderr,
    )
    for folder, sizes, options in map(json.loads, sys.stdin):
        try:
            launch = load(folder)
            answer = oracle.ask(
                "", launch.kernel, launch.signature, launch.constants | sizes, options, timeout=20
            )
        except Exception as error:
            answer = {"compiles": False, "error": "frontend", "message": repr(error)}
        print(json.dumps(answer), file=answers, flush=True)


def ours(launch, sizes, options):
    """Our compilation of it for the 910B3, or None if its source is refused."""
    import ascendsim as sim
    from ascendsim.ops.ir.options import Options
    from ascendsim.ops.stacks.triton.compiler.compiled import compiled
    from ascendsim.triton.tracing import Settled

    def argument(text):
        if text[0] == "*":
            name = (
                text[1:].replace("i", "int", 1).replace("u", "uint", 1)
                if text[1] in "iu"
                else text[1:]
            )
            return sim.spec(1, DTYPES.get(text[1:], name))
        return {"i1": True, "i64": 1 << 40, "u64": 1 << 63}.get(text, 7 if text[0] in "iu" else 0.5)

    named = {name: argument(x) for name, x in launch.signature.items()} | launch.constants
    settled = Settled(launch.kernel, named | sizes | options, (2, 1, 1), Options(runtime="triton"))
    try:
        return compiled(settled.compiled[0], settled.switches, sim.device("910B3"))
    except sim.SimError:
        return None


def need(built):
    return max([0, *(x.required_bytes / x.capacity_bytes for x in built.plan.usage.values())])


def questions(launch, options, ask):
    """Our model only says where to start. The real compiler's answers decide which rows count."""
    yield {}
    own, growth = ours(launch, {}, options), {}
    for name, size in launch.constants.items():
        if (
            own
            and type(size) is int
            and size > 0
            and (larger := ours(launch, {name: 4 * size}, options))
        ):
            growth[name] = need(larger) / max(need(own), 1e-9), "BLOCK" in name.upper(), size
    if (
        not growth
        or growth[name := max(growth, key=lambda x: (round(growth[x][0]), *growth[x][1:]))][0] < 1.5
    ):
        return
    size = 1 << launch.constants[name].bit_length() - 1
    while (
        (built := ours(launch, {name: 2 * size}, options)) and need(built) < 1.5 and size < 1 << 20
    ):
        size *= 2
    for _ in range(MOST_QUESTIONS):
        low, high = (ask({name: n}) for n in (size, 2 * size))
        if low["compiles"] and high["error"] in OVERFLOWS:
            yield from ({name: n} for n in (size, 2 * size) if n != launch.constants[name])
            return
        size = 2 * size if high["compiles"] else size // 2 * (low["error"] in OVERFLOWS)
        if not size:
            return


def main(kernels, python, oracle_file):
    from ascendsim import triton

    sys.modules.update(triton.MODULES)
    command, tally = [python, __file__, oracle_file], Counter()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        for folder in sorted(Path(kernels).resolve().iterdir()):
            options, kept = (
                json.loads((folder / "options.json").read_text()),
                folder / "answers.json",
            )
            launch, answers = load(folder), json.loads(kept.read_text()) if kept.exists() else {}

            def ask(sizes, folder=folder, options=options, answers=answers):
                if (key := json.dumps(sizes)) not in answers:
                    print(json.dumps([str(folder), sizes, options]), file=server.stdin, flush=True)
                    answers[key] = json.loads(server.stdout.readline())
                return answers[key]

            answers.setdefault("rows", answers.get("rows") or list(questions(launch, options, ask)))
            for sizes in answers["rows"]:
                real, built = ask(sizes), ours(launch, sizes, options)
                kind = (
                    "fits"
                    if real["compiles"]
                    else "overflows"
                    if real["error"] in OVERFLOWS
                    else "other"
                )
                agrees = bool(built and built.plan.fits) == bool(real["compiles"])
                tally[kind, agrees] += 1
                if not agrees and kind != "other":
                    bytes_ = (
                        real["required_bits"] // 8
                        if real["required_bits"]
                        else real["planned_bytes"]
                    )
                    own = f"ours {need(built):.2f}" if built else "Refused by us"
                    print(f"{folder.name} {sizes}: {kind} with {bytes_}; {own}")
            kept.write_text(json.dumps(answers))
    caught, missed = tally["overflows", True], tally["overflows", False]
    alarms, fitting = tally["fits", False], tally["fits", False] + tally["fits", True]
    print(f"Overflows caught: {caught} of {caught + missed}. False alarms: {alarms} of {fitting}.")
    too = tally["other", True]
    print(f"Refused for other causes: {too + tally['other', False]}, by us too: {too}.")


if __name__ == "__main__":
    (serve if len(sys.argv) == 2 else main)(*sys.argv[1:])
