"""Holds `plan` against simulating a whole grid, and times a step on 8 dies against one on 768.

    python benchmarks/plan_search.py [MODEL CONTEXT TPOT_MS MAX_DIES [DEVICE...]]

The grid has every legal layout of the plan's numbers of dies. Each is simulated at every size of
micro-batch in SIZES until one fails, and then between those two until the largest is found.
"""

import subprocess
import sys
import time
from pathlib import Path

import ascendsim as sim
from ascendsim.models.asked import parse_asked
from ascendsim.models.layouts import layouts_of, usual_counts
from ascendsim.models.planning.points import Point, Points
from ascendsim.models.verbs import config_of, subject_of

MODELS = Path(__file__).parent.parent / "tests/data/models"
SIZES = (1, 2, 4, 8, *(n << k for k in range(3, 14) for n in (2, 3)))
STEP = """
import sys, time, ascendsim as sim
sim.model(sys.argv[1], devices="a3", context=128)  # It pays for the imports.
dies = int(sys.argv[2])
start = time.process_time()
sim.model(sys.argv[1], devices="a3", context=4096, {flags})
print(time.process_time() - start)
"""
SCALED = {
    "qwen3-32b": "batch=16 * dies, tp=8, dp=dies // 8",
    "deepseek-r1": "batch=16 * dies, ep=min(dies, 256), pp=max(1, dies // 256)",
    "llama-2-13b": "train=True, batch=8 * dies, tp=2, pp=4, dp=dies // 8",
}


def best_rate(points, layout, limit_us):
    rates = [0]

    def passes(size):
        point = Point(layout, size * layout.dp * layout.pp)
        if not points.fits(point) or (step_us := points.simulate(point).step_us) > limit_us:
            return False
        rates.append(point.batch / step_us * 1e6 / layout.dies)
        return True

    high = next(size for size in SIZES if not passes(size))
    low = max((size for size in SIZES if size < high), default=0)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if passes(middle) else (low, middle)
    return max(rates)


def against_the_grid(model="deepseek-r1", context=4096, tpot_ms=100, max_dies=64, *devices):
    start, config, context, max_dies = (
        time.perf_counter(),
        MODELS / model,
        int(context),
        int(max_dies),
    )
    found = sim.plan(
        config, context=context, tpot_ms=float(tpot_ms), max_dies=max_dies, devices=devices or None
    )
    plan_s = time.perf_counter() - start
    print(f"plan, with its imports: {plan_s:.1f} s")
    subject = subject_of(*config_of(config), parse_asked(context=context))
    layouts = [
        x for n in usual_counts(max_dies) for x in layouts_of(n) if not subject.rule_against(x)
    ]
    for name, own in found.products.items():
        points = Points(subject, sim.device(name))
        rates = {layout: best_rate(points, layout, 1e3 * float(tpot_ms)) for layout in layouts}
        best, planned = max(rates, key=rates.get), own.best.tokens_per_s_per_die if own.best else 0
        print(
            f"{name}: {len(points.runs):,} steps give {rates[best]:,.1f} with {best}; the plan's "
            f"{own.simulated} give {planned:,.1f} ({planned / (rates[best] or 1):.1%})",
            flush=True,
        )
    print(f"the grid took {(time.perf_counter() - start - plan_s) / plan_s:.0f} times as long")


def many_dies():
    """Each is timed in a new process, so that neither finds the other's kernels."""
    for model, flags in SCALED.items():
        command = [sys.executable, "-c", STEP.format(flags=flags), MODELS / model]
        few, many = (float(subprocess.check_output([*command, str(n)])) for n in (8, 768))
        print(f"{model}: {few:.2f} s on 8 dies and {many:.2f} s on 768, or {many / few:.1f} times")


if __name__ == "__main__":
    against_the_grid(*sys.argv[1:])
    if not sys.argv[1:]:
        many_dies()
