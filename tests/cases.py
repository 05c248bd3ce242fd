"""Seeded random calls on specs, for the tests and benchmarks that need a mix."""

import random

import ascendsim as sim

VECTOR_OPS = {
    "add": 2, "mul": 2, "div": 2, "exp": 1, "sin": 1, "gelu": 1, "sum": 1, "amax": 1, "softmax": 1,
    "rms_norm": 1, "layer_norm": 1, "bitwise_xor": 2,
}  # fmt: skip


def _extent(rng, most):
    extent = round(most ** rng.uniform(0.3, 1))
    return 1 << (extent.bit_length() - 1) if rng.random() < 0.4 else extent


def random_call(rng: random.Random, most=2048):
    """An op, its operands and its keywords, without a tile."""
    keywords = {"device": rng.choice(["a2", "910B4", "950pr", "950dt"])}
    if rng.random() < 0.3:
        m, k, n = _extent(rng, most), _extent(rng, 2 * most), _extent(rng, most)
        dtype, batch = rng.choice(["fp16", "fp16", "fp32", "int8"]), rng.choice([(), (), (3,)])
        if dtype == "int8" and rng.random() < 0.5:
            keywords |= {"scale": sim.spec((n,), "fp32"), "token_scale": sim.spec((m,), "fp32")}
        keywords["b_trans"] = rng.random() < 0.5
        b = (n, k) if keywords["b_trans"] else (k, n)
        return "matmul", [sim.spec((*batch, m, k), dtype), sim.spec((*batch, *b), dtype)], keywords
    op = rng.choice(list(VECTOR_OPS))
    shape = [_extent(rng, most), _extent(rng, 2 * most)]
    shape = [rng.randint(2, 6), max(1, shape[0] // 3), shape[1]] if rng.random() < 0.25 else shape
    dtype = (
        "int16"
        if op == "bitwise_xor"
        else rng.choice(["fp32", "fp32" if op in ("sin", "softmax") else "bf16"])
    )
    operands = [sim.spec(shape, dtype)] * VECTOR_OPS[op]
    if len(operands) == 2 and rng.random() < 0.3:
        shape[rng.randrange(len(shape))] = 1
        operands[1] = sim.spec(shape, dtype)
    if op in ("sum", "amax", "softmax"):
        keywords["dim"] = rng.choice([-1, -1, -2])
    return op, operands, keywords


def random_tiled_call(rng: random.Random, most=2048):
    """The same with a legal tile, and at times a core count, single buffers or a warm cache."""
    op, operands, keywords = random_call(rng, most)
    if op == "matmul":
        inner = [rng.choice([32, 64, 96, 128, 256]) for _ in range(3)]
        key, tile = (
            "cube_tile",
            tuple(
                (n, n * times)
                for n, times in zip(inner, (1, rng.choice([1, 2, 4]), 1), strict=True)
            ),
        )
    else:
        outer = [_extent(rng, 32) for _ in operands[0].shape[1:]]
        key, tile = "tile", (*outer, 16 * _extent(rng, 64))
    keywords[key] = sim.check(op, *operands, **keywords, **{key: tile}).suggestion
    keywords["cores"] = rng.choice([None, None, 1, 3, 7, 20])
    keywords["buffers"] = rng.choice([None, None, 1])
    keywords["cache"] = rng.choice(["cold", "cold", "warm", "in-model"])
    return op, operands, keywords
