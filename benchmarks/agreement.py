"""How close the folded run is to the exact one, and the unasked tile to the tuned one.

Usage: uv run python benchmarks/agreement.py [FOLDING CASES] [TUNING CASES] [SEED]
"""

import random
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import ascendsim as sim

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from cases import random_call, random_tiled_call

MOST_EXACT_TILES = 20_000


def describe(op, operands, keywords):
    return f"{op} {' '.join(map(str, operands))} {keywords}"


def folding(count, rng):
    errors, slowest = [], (0, "")
    while len(errors) < count:
        op, operands, keywords = random_tiled_call(rng, most=4096)
        start = perf_counter()
        folded = sim.simulate(op, *operands, **keywords)
        slowest = max(slowest, (perf_counter() - start, describe(op, operands, keywords)))
        if (
            folded.cycles * folded._run.cores.used < 2e7
            and folded._run.cores.tiles < MOST_EXACT_TILES
        ):
            exact = sim.simulate(op, *operands, **keywords, exact=True)
            errors.append(
                (abs(folded.time_us / exact.time_us - 1), describe(op, operands, keywords))
            )
    errors.sort(reverse=True)
    print(f"folded against exact, {count} cases: median {median(e for e, _ in errors):.3%}, worst:")
    for error, case in errors[:3]:
        print(f"  {error:.2%} {case}")
    print(f"slowest folded run: {1e3 * slowest[0]:.0f} ms, {slowest[1]}")
    return errors[0][0] <= 0.02


def tuning(count, rng):
    losses = []
    for _ in range(count):
        op, operands, keywords = random_call(rng, most=8192)
        unasked, best = (
            sim.simulate(op, *operands, **keywords),
            sim.tune(op, *operands, top=1, **keywords).best,
        )
        case = f"{describe(op, operands, keywords)}: {unasked.tile} against {best.tile}"
        losses.append((unasked.time_us / best.time_us - 1, case))
    near = sum(loss <= 0.05 for loss, _ in losses)
    print(f"unasked tile within 5% of the tuned best: {near} of {count} cases, worst:")
    for loss, case in sorted(losses, reverse=True)[: max(3, count - near)]:
        print(f"  {loss:.1%} {case}")
    return near >= 0.9 * count


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    folding_cases, tuning_cases, seed = given + [1000, 200, 7][len(given) :]
    met = [
        not n or job(n, random.Random(seed))
        for job, n in ((folding, folding_cases), (tuning, tuning_cases))
    ]
    sys.exit(not all(met))
