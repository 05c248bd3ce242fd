"""The times and Programs of a few hundred ops and kernels, as they are stored.

They say nothing of what is right. They prove that a change which should move no number has not.
After one that should, renew them and read the difference: uv run python tests/pinned.py
"""

import json
import random
from hashlib import sha256

import moving
import numpy as np
from cases import random_call, random_tiled_call
from sample_kernels import flash, paged, pages_of, random_kernel
from support import DATA, PRODUCTS

import ascendsim as sim
from ascendsim.ops.ir.program import Loop, Region
from ascendsim.simulator.schedule.batches import lower_blocks

FILE = DATA / "pinned.jsonl"


def _place(x):
    if isinstance(x, Region):
        return x.shape, x.per, x.view.shape, x.view.strides, x.view.offset, x.view.dtype.value
    return repr(x)


def _body(body):
    return [
        (x.axis, x.start, x.step, x.count, _body(x.body))
        if isinstance(x, Loop)
        else (x.pipe, [*map(_place, (*x.reads, x.write))], x.work, x.waits, x.helper)
        for x in body
    ]


def _digest(result):
    explainer = result._explainer
    if hasattr(explainer, "traced"):
        programs = lower_blocks(explainer.traced.trace, explainer.device, explainer.options)
    else:
        programs = [explainer.problem.program(explainer.tile)]
    stages = [
        (
            stage.unit, stage.cores, stage.tile, stage.band, _body(stage.prologue),
            [(b.memory, b.size_bytes, b.addresses) for b in stage.buffers],
            [(c.origin, c.counts, c.shape, _body(c.body)) for c in stage.classes],
        )
        for program in programs
        for stage in program.stages
    ]  # fmt: skip
    return sha256(repr(stages).encode()).hexdigest()[:12]


def _launched(kernel, *operands, **options):
    with sim.profile(**options) as profile:
        kernel(*operands)
    return profile.results[0]


def _results():
    rng = random.Random(7)
    for number in range(200):
        op, operands, keywords = (random_tiled_call if number % 4 else random_call)(rng)
        runtime = "static" if number % 3 else "pypto"
        yield sim.simulate(op, *operands, **keywords, runtime=runtime)
    for _ in range(4):
        op, operands, keywords = random_call(rng, 256)
        yield sim.tune(op, *operands, **keywords, top=2).best
    for number, (op, make) in enumerate(sorted(moving.CASES.items()) * 2):
        case = make(np.random.default_rng(number))
        yield sim.simulate(op, *case.operands, **{"force": True} | case.keywords)
    for seed in range(24):
        kernel, operands, _ = random_kernel(seed, 12)
        runtime = "pypto" if seed % 3 else "static"
        yield _launched(kernel, *operands, device=PRODUCTS[seed % 4], runtime=runtime)
    q, cache = np.zeros((2, 400, 64), np.float16), np.zeros((12, 128, 2, 64), np.float16)
    query = np.zeros((3, 2, 4, 64), np.float16)
    for device in ("a2", "950dt"):
        yield _launched(flash, q, q.copy(), q.copy(), q.copy(), device=device)
        operands = query, cache, cache.copy(), *pages_of(3, 512), query.copy()
        yield _launched(paged, *operands, device=device)


def current():
    return [
        {
            "call": f"{result._run.call} on {result.device}",
            "time_us": float(f"{result.time_us:.6g}"),
            "hbm_bytes": result._run.traffic.hbm_bytes,
            "programs": _digest(result),
        }
        for result in _results()
    ]


if __name__ == "__main__":
    FILE.write_text("".join(f"{json.dumps(row)}\n" for row in current()))
