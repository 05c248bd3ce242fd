"""Stored times, traffic and verdicts of ops, kernels, Paddle calls, torch modules and table rows.

They say nothing of what is right. They prove that a change which should move no number has not.
After one that should, renew them and read the difference: uv run python tests/pinned.py
"""

import json
import random
from hashlib import sha256
from importlib.util import find_spec
from itertools import product

import moving
import numpy as np
from cases import random_call, random_tiled_call
from sample_kernels import flash, paged, pages_of, random_kernel
from support import DATA, PRODUCTS, ROOT

import ascendsim as sim
from ascendsim import paddle
from ascendsim.ops.ir.program import Loop, Region
from ascendsim.ops.stacks.stack import stack_of
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.replay import replay

FILE, TORCH_FILE = DATA / "pinned.jsonl", DATA / "pinned_torch.jsonl"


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
    kernel = explainer.trace.alone
    programs = stack_of(kernel.options).lower(kernel, explainer.device)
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


def _row(result):
    return {
        "call": f"{result._run.call} on {result.device}",
        "time_us": float(f"{result.time_us:.6g}"),
        "hbm_bytes": result.traffic.hbm_bytes,
    }


def _chain(module, x):
    for _ in range(8):
        x = module.abs(x)
    return module.sum(module.matmul(x, x), 0) if module is not paddle else x


def _paddle_rows():
    for device, side, cache in product(("a2", "950pr"), (64, 1024, 4096), ("cold", "in-model")):
        with sim.profile(device, cache=cache) as profile:
            _chain(paddle, sim.spec((side, side), "fp32"))
        yield from map(_row, profile.results[::7])


def _table_rows():
    for file in ("kernels.csv", "operators.csv", "profiles.csv", "pypto_kernels.csv"):
        rows = read_measurements(ROOT / "data" / file)[::24]
        for row in replay(file, rows, {}, sim.device("a2"), None, lambda *done: None).rows:
            yield {
                "call": f"{row.id}: {row.call}",
                "time_us": float(f"{row.predicted_us or 0:.6g}"),
            }


def _verdict_rows():
    rng = random.Random(8)
    for number in range(60):
        op, operands, keywords = random_tiled_call(rng)
        if "tile" in keywords:
            keywords["tile"] = tuple(
                n * (1 + number % 7 * 9) + number % 2 for n in keywords["tile"]
            )
        check = sim.check(op, *operands, **keywords).to_dict()
        codes = [finding["code"] for finding in check["findings"]]
        yield {name: check[name] for name in ("call", "ok", "compiles", "suggestion")} | {
            "codes": codes
        }


def current():
    rows = [_row(result) | {"programs": _digest(result)} for result in _results()]
    return [*rows, *_paddle_rows(), *_table_rows(), *_verdict_rows()]


def current_with_torch():
    import torch

    meta = {"device": "meta", "dtype": torch.bfloat16}
    layer = torch.nn.TransformerEncoderLayer(1024, 8, batch_first=True, **meta)
    conv = torch.nn.Sequential(
        torch.nn.Conv2d(32, 64, 3, **meta), torch.nn.BatchNorm2d(64, **meta), torch.nn.ReLU()
    )
    tokens, images = torch.empty(4, 512, 1024, **meta), torch.empty(8, 32, 56, 56, **meta)
    cases = [(layer, tokens), (conv, images), (lambda x: layer(x).sum().backward(), tokens)]
    cases += [
        (lambda x: _chain(torch, x), torch.empty(n, n, device="meta")) for n in (64, 1024, 4096)
    ]
    return [
        _row(sim.simulate(subject, x, device=device, fused=fused))
        for (subject, x), device, fused in product(cases, ("a2", "950pr"), (False, True))
    ]


if __name__ == "__main__":
    for file, rows in ((FILE, current), (TORCH_FILE, current_with_torch)):
        if file is FILE or find_spec("torch"):
            file.write_text("".join(f"{json.dumps(row)}\n" for row in rows()))
