"""The speed and memory targets, as ratios within one run.

Usage: uv run python benchmarks/speed.py [--tilesim PYTHON] [--pypto PYTHON]
Each PYTHON is the interpreter of an environment that holds that peer.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import ascendsim as sim
from ascendsim import pypto

HERE = Path(__file__).resolve().parent
PEERS = HERE / "peers"
COMMAND = str(Path(sys.executable).with_name("ascendsim"))
NEW_ROWS = [4096 + 128 * n for n in range(7)]  # No shape is asked twice, so no cache can help.
missed = []


def report(case, ours, theirs, target, met):
    missed.extend([] if met else [case])
    print(f"{case:<62}{ours:>20}{theirs:>22}  {target:<22}{'met' if met else 'MISSED'}")


def faster(case, ours_s, peer, peer_s, times):
    ratio = peer_s / ours_s
    theirs = f"{peer} {1e3 * peer_s:,.0f} ms"
    report(
        case, f"{1e3 * ours_s:,.1f} ms", theirs, f"{ratio:,.1f}x, {times}x wanted", ratio >= times
    )


def at_most(case, ours_s, base, base_s, times):
    ratio = ours_s / base_s
    theirs = f"{base} {1e3 * base_s:,.1f} ms"
    report(
        case, f"{1e3 * ours_s:,.1f} ms", theirs, f"{ratio:.1f}x, at most {times}x", ratio <= times
    )


def seconds(job, arguments=range(5)):
    times = []
    for argument in arguments:
        start = perf_counter()
        job(argument)
        times.append(perf_counter() - start)
    return median(times)


def process(*command):
    """Its output, seconds and peak megabytes. It runs in a scratch folder: peers write files."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        start = perf_counter()
        child = subprocess.Popen(command, cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        elapsed, child.returncode = perf_counter() - start, status
        if status:
            sys.exit(f"{command} failed")
        output.seek(0)
        return output.read(), elapsed, usage.ru_maxrss / 1e3


def peer_seconds(python, script, *arguments):
    lines = process(python, PEERS / script, *arguments)[0].splitlines()
    return median(json.loads(next(line for line in reversed(lines) if line.endswith("]"))))


def add(rows, columns, dtype, **keywords):
    x = sim.spec((rows, columns), dtype)
    return sim.simulate("add", x, x, **keywords)


def matmul(rows, columns, job=sim.simulate):
    return job("matmul", sim.spec((rows, columns), "fp16"), sim.spec((columns, columns), "fp16"))


def compile_bytecode(python):
    """Of every package in that environment, so that neither side is timed compiling its source."""
    job = "import compileall as c, sysconfig as s; c.compile_dir(s.get_path('purelib'), quiet=2)"
    subprocess.run([python, "-c", job], check=False)


def against_tilesim(python):
    compile_bytecode(python)
    compile_bytecode(sys.executable)
    for package in (sim, sim.configs, sim.ops, sim.reports, sim.simulator):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    for case, op, columns, job in (
        ("add bf16 4096x7168, tile chosen", "add", 7168, lambda rows: add(rows, 7168, "bf16")),
        ("matmul fp16 4096 cubed, tile chosen", "matmul", 4096, lambda rows: matmul(rows, 4096)),
    ):
        theirs = peer_seconds(python, "time_tilesim.py", op, *(f"{n},{columns}" for n in NEW_ROWS))
        faster(case, seconds(job, NEW_ROWS), "TileSim", theirs, 10)
    operand = "4096x7168:bf16"
    ours = min(process(COMMAND, "run", "add", operand, operand)[1:] for _ in range(5))
    theirs = min(
        process(python, PEERS / "time_tilesim.py", "add", "4096,7168")[1:] for _ in range(5)
    )
    faster("ascendsim run, whole process", ours[0], "TileSim", theirs[0], 3)
    report(
        "  its memory",
        f"{ours[1]:.0f} MB",
        f"TileSim {theirs[1]:.0f} MB",
        "less",
        ours[1] < theirs[1],
    )


def against_pypto(theirs):
    ours = seconds(lambda rows: add(rows, 4096, "fp16", tile=(64, 256)), NEW_ROWS)
    faster("add fp16 4096x4096, tile (64, 256)", ours, "PyPTO", theirs, 300)
    x = sim.spec((4096, 4096), "fp16")
    faster("tune add 4096x4096", seconds(lambda _: sim.tune("add", x, x), [0]), "PyPTO", theirs, 1)
    faster(
        "tune matmul 4096 cubed",
        seconds(lambda n: matmul(n, n, sim.tune), [4096]),
        "PyPTO",
        theirs,
        1,
    )


def kernel_run(name, heads):
    """Its seconds, and the megabytes of its whole process."""
    runs = [process(sys.executable, HERE / "attention.py", name, str(heads)) for _ in range(3)]
    return min((float(output), megabytes) for output, _, megabytes in runs)


def kernels(pypto_s):
    for name in ("flash", "paged"):
        (ours, peak_mb), (tenfold, _) = kernel_run(name, 1), kernel_run(name, 10)
        if pypto_s:
            faster(f"{name} attention from shapes", ours, "PyPTO's add", pypto_s, 2)
        report(
            "  its memory, whole process", f"{peak_mb:.0f} MB", "", "under 300 MB", peak_mb < 300
        )
        at_most("  ten times the heads", tenfold, name, ours, 3)


@pypto.frontend.jit
def doubled(x: pypto.Tensor([pypto.DYNAMIC, 1024], pypto.DT_FP32), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 1024)
    for row in pypto.loop(0, x.shape[0], 32):
        out[row:, :] = x[row : row + 32] * 2.0


def long_runs():
    def loop(iterations):
        return lambda n: sim.simulate(
            doubled, *[sim.spec((32 * (iterations + n), 1024), "fp32")] * 2
        )

    for few in (100, 1000):
        case = f"a loop of {100 * few:,} iterations"
        at_most(case, seconds(loop(100 * few)), f"{few:,}", seconds(loop(few)), 2)
    for heads, kv_heads in ((32, 8), (1, 1)):
        q, kv = (sim.spec((1, 65536, n, 128), "bf16") for n in (heads, kv_heads))
        took_s = seconds(lambda _, q=q, kv=kv: sim.simulate("attention", q, kv, kv, causal=True))
        case = f"causal attention, 65,536 tokens, {heads} heads"
        report(case, f"{1e3 * took_s:,.1f} ms", "", "at most 300 ms", took_s <= 0.3)


def scaling():
    def xor(shape):
        return lambda n: sim.simulate(
            "bitwise_xor", *[sim.spec((shape[0] - 4 * n, shape[1]), "int8")] * 2, tile=(4, 32)
        )

    at_most(
        "xor int8 32768x65535, tile (4, 32)",
        seconds(xor((32768, 65535))),
        "1024x1023",
        seconds(xor((1024, 1023))),
        3,
    )
    operand = "32768x65535:int8"
    peak_mb = process(COMMAND, "run", "bitwise_xor", operand, operand, "--tile", "4,32")[2]
    report("  its memory, whole process", f"{peak_mb:.0f} MB", "", "under 150 MB", peak_mb < 150)
    small, large = (
        seconds(lambda n, size=size: matmul(size + 128 * n, size)) for size in (4096, 16384)
    )
    at_most("matmul 16384 cubed", large, "4096 cubed", small, 3)
    x = sim.spec((4096, 4096), "fp16")
    check_s = seconds(lambda n: sim.check("add", x, x, tile=(n, 256)), range(1, 400))
    print(f"{'check, one call':<62}{1e3 * check_s:>17.2f} ms")


def values():
    rng = np.random.default_rng(0)
    ints = rng.integers(-999, 999, (2, 4096, 4096), np.int16)
    floats = rng.random((4096, 4096), np.float32)
    square = floats[:1024, :1024].copy()
    cases = [
        ("matmul", [square, square], np.matmul, {"cube_tile": cube_tile})
        for cube_tile in (((128, 128), (32, 128), (128, 128)), None)
    ]
    for tile in ((4, 16), (64, 128), None):
        cases += [
            ("bitwise_xor", ints, np.bitwise_xor, {"tile": tile}),
            ("exp", [floats], np.exp, {"tile": tile}),
        ]
        cases += [
            ("sum", [floats], lambda x, d=dim: x.sum(d), {"tile": tile, "dim": dim})
            for dim in (-1, 0)
        ]
    for op, arrays, reference, keywords in cases:
        case = f"values: {op} {' '.join(f'{k}={v}' for k, v in keywords.items())}"
        ours = seconds(lambda _: sim.simulate(op, *arrays, **keywords))  # noqa: B023
        at_most(case, ours, "NumPy", seconds(lambda _: reference(*arrays)), 4)  # noqa: B023
        tracemalloc.start()
        output = sim.simulate(op, *arrays, **keywords).output
        extra_mb = (tracemalloc.get_traced_memory()[1] - output.nbytes) / 1e6
        tracemalloc.stop()
        if extra_mb > 100:
            report(
                "  its memory beyond the output", f"{extra_mb:.0f} MB", "", "at most 100 MB", False
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilesim", type=os.path.abspath)
    parser.add_argument("--pypto", type=os.path.abspath)
    peers = parser.parse_args()
    add(8, 8, "fp16")  # Loads the device, as the peers' imports load theirs.
    if peers.tilesim:
        against_tilesim(peers.tilesim)
    if pypto_s := peers.pypto and peer_seconds(peers.pypto, "time_pypto.py"):
        against_pypto(pypto_s)
    kernels(pypto_s)
    long_runs()
    scaling()
    values()
    sys.exit(bool(missed))
