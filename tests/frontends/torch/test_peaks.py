"""No torch op and no replayed row beats the chip's peak arithmetic or bandwidth.

Each case gives its own least work, from its shapes. The peaks are from the device's data sheet.
"""

import json
import os
import random
from math import prod

import pytest
from support import command

import ascendsim as sim

torch = pytest.importorskip("torch")
functional = torch.nn.functional

SEEDS = range(int(os.environ.get("SEEDS", "2")))
DEVICES = "a2", "950dt"
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def assert_within_peaks(time_us, device, macs, read_bytes, written_bytes):
    """L2 starts empty. It may keep what is written, as far as it has room."""
    chip = sim.device(device)
    macs_per_us = chip.cube_cores * chip.cube.macs_per_cycle["fp16"] * chip.clock_mhz
    hbm_bytes = read_bytes + max(0, written_bytes - chip.memory.l2_bytes)
    assert time_us >= macs / macs_per_us
    assert time_us >= hbm_bytes / chip.bandwidth.hbm_peak_gb_s / 1e3
    assert (
        time_us >= max(read_bytes, written_bytes) / chip.bandwidth.l2_peak_gb_s / 1e3
    )  # Each way.


def sizes(rng):
    """A small count and three sides, of which some are ragged."""
    return rng.randint(2, 9), *(rng.choice((512, 1000, 2048, 3001, 4096)) for _ in range(3))


def index(*shape):
    return torch.empty(shape, dtype=torch.int64, device="meta")


def attention(q, k, mask=None, **keywords):
    return functional.scaled_dot_product_attention(q, k, k, mask, **keywords)


# Each gives a function, the shapes of its operands, and its multiply-adds. It reads them all.
WHOLE = {
    "mm": lambda b, m, k, n: (torch.mm, [(m, k), (k, n)], m * k * n),
    "addbmm": lambda b, m, k, n: (torch.addbmm, [(m, n), (b, m, k), (b, k, n)], b * m * k * n),
    "addbmm_": lambda b, m, k, n: (
        torch.Tensor.addbmm_, [(m, n), (b, m, k), (b, k, n)], b * m * k * n),
    "shared matrix": lambda b, m, k, n: (
        lambda x, y: torch.bmm(x.expand(b, m, k), y), [(1, m, k), (b, k, n)], b * m * k * n),
    "einsum": lambda b, m, k, n: (
        lambda x, y: torch.einsum("mbk,nkb->nm", x, y), [(m, b, k), (n, k, b)], b * m * k * n),
    "addmm_activation": lambda b, m, k, n: (
        torch._addmm_activation, [(n,), (m, k), (k, n)], m * k * n),
    "addr": lambda b, m, k, n: (torch.addr, [(m, n), (m,), (n,)], m * n),
    "mv": lambda b, m, k, n: (torch.mv, [(b * m, k), (k,)], b * m * k),
    "cdist": lambda b, m, k, n: (
        lambda x, y: torch.cdist(x.float(), y.float()), [(m, k), (n, k)], m * k * n),
    "cdist p=1": lambda b, m, k, n: (
        lambda x, y: torch.cdist(x.float(), y.float(), 1), [(m, 64), (n, 64)], m * 64 * n),
    "bilinear": lambda b, m, k, n: (functional.bilinear, [(m, k), (m, n), (b, k, n)], b * m * k * n),
    "conv": lambda b, m, k, n: (
        functional.conv1d, [(b, 256, m), (n, 256, 3)], b * (m - 2) * n * 256 * 3),
    "conv_tbc": lambda b, m, k, n: (
        lambda *x: torch.conv_tbc(*(y.contiguous() for y in x)), [(m, b, k), (3, k, n), (n,)],
        b * (m - 2) * n * k * 3),
    "conv_transpose": lambda b, m, k, n: (
        functional.conv_transpose1d, [(b, 256, m), (256, n, 3)], b * m * n * 256 * 3),
    "attention": lambda b, m, k, n: (
        attention, [(b, 8, m, 128), (b, 8, n, 128)], 2 * b * 8 * m * n * 128),
    "causal, more queries": lambda b, m, k, n: (
        lambda q, k: attention(q, k, is_causal=True), [(b, 8, m + n, 128), (b, 8, n, 128)],
        2 * b * 8 * (m * n + n * n // 2) * 128),
    "float mask": lambda b, m, k, n: (
        attention, [(b, 2, m, 64), (b, 2, n, 64), (b, 1, m, n)], 2 * b * 2 * m * n * 64),
    "solve": lambda b, m, k, n: (
        lambda x, y: torch.linalg.solve_triangular(x.float(), y.float(), upper=True),
        [(m, m), (m, n)], m * m * n // 2),
    "exp": lambda b, m, k, n: (torch.exp, [(b, m, n)], 0),
    "an op that is missing": lambda b, m, k, n: (torch.logaddexp, [(b, m, n), (b, m, n)], 0),
    "a missing op that writes little": lambda b, m, k, n: (
        lambda x: torch.isin(x.flatten()[:8], x), [(b, m, n)], 0),
    "mixed dtypes": lambda b, m, k, n: (lambda x, y: x - y.float(), [(b, m, n), (m, n)], 0),
    "sum": lambda b, m, k, n: (lambda x: x.sum(1), [(b, m, n)], 0),
    "median": lambda b, m, k, n: (lambda x: x.median(-1)[0], [(b, m, n)], 0),
    "cat": lambda b, m, k, n: (lambda *x: torch.cat(x, 1), [(b, m, n), (b, k, n)], 0),
    "scatter": lambda b, m, k, n: (lambda x: x.scatter(1, index(b, 1, 1), 0), [(b, m, n)], 0),
    "index_add": lambda b, m, k, n: (
        lambda x, y: x.index_add(1, index(1), y), [(b, m, n), (b, 1, n)], 0),
    "index_put": lambda b, m, k, n: (
        lambda x, y: x.index_put((index(1), index(1)), y), [(b, m, n), (1, n)], 0),
    "slice_scatter": lambda b, m, k, n: (
        lambda x, y: x.slice_scatter(y, 1, 0, 1), [(b, m, n), (b, 1, n)], 0),
    "avg_pool": lambda b, m, k, n: (lambda x: functional.avg_pool2d(x, 2), [(b, 16, 512, 512)], 0),
    "rms_norm": lambda b, m, k, n: (lambda x: functional.rms_norm(x, [n]), [(b, m, n)], 0),
    "foreach": lambda b, m, k, n: (lambda *x: torch._foreach_neg(x), [(m, n)] * b, 0),
}  # fmt: skip


def in_some_layout(rng, shape, dtype):
    """Dense, transposed, or every other element of its rows."""
    *outer, columns = shape
    match rng.randrange(4):
        case 0 if outer:
            return torch.empty(*outer[:-1], columns, outer[-1], dtype=dtype, device="meta").mT
        case 1:
            return torch.empty(*outer, 2 * columns, dtype=dtype, device="meta")[..., ::2]
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", WHOLE)
def test_no_torch_op_beats_the_peaks(name, seed):
    rng, device = random.Random(f"{name} {seed}"), DEVICES[seed % 2]
    function, shapes, macs = WHOLE[name](*sizes(rng))
    dtype = rng.choice(list(HALVES.values()))
    operands = [in_some_layout(rng, shape, dtype) for shape in shapes]
    made = function(*operands)
    written_bytes = sum(x.nbytes for x in (made if isinstance(made, tuple) else [made]))
    result = sim.simulate(function, *operands, device=device, cache="cold")
    assert_within_peaks(result.time_us, device, macs, 2 * sum(map(prod, shapes)), written_bytes)


@pytest.mark.parametrize("cache", ["cold", "in-model"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [torch.clone, torch.exp, torch.sum, lambda x: x + 1])
def test_a_column_costs_a_request_for_each_element(function, device, cache):
    """2^21 requests of 128 B are more than L2 holds, so little of them can be there already."""
    column = torch.empty(1 << 21, 64, dtype=torch.bfloat16, device="meta")[:, 0]
    result = sim.simulate(function, column, device=device, cache=cache)
    assert_within_peaks(result.time_us, device, 0, 128 << 21, 0)


def test_l2_does_not_keep_a_column_of_a_matrix_that_it_cannot_hold():
    """The column is 8 MiB, but its requests are 512 MiB."""
    column = torch.empty(1 << 22, 64, dtype=torch.bfloat16, device="meta")[:, 0]
    once, twice = (
        sim.simulate(lambda x, n=n: [x.clone() for _ in range(n)], column, cache="cold").time_us
        for n in (1, 2)
    )
    assert twice == pytest.approx(2 * once, rel=0.05)


# Each gives the shapes of a row's inputs and outputs, its multiply-adds and the elements it reads.
ROWS = {
    "MatMulV2": lambda b, m, k, n: ([(m, k), (n, k)], [(m, n)], m * k * n, (m + n) * k),
    "BatchMatMulV2": lambda b, m, k, n: (
        [(b, m, k), (b, k, n)], [(b, m, n)], b * m * k * n, b * (m + n) * k),
    "Conv2D": lambda b, m, k, n: (
        [(b, 256, 56, 56), (n, 256, 3, 3)], [(b, n, 56, 56)], b * 55 * 55 * n * 256 * 9, n * 2304),
    "Add": lambda b, m, k, n: ([(b, m, n), (m, n)], [(b, m, n)], 0, (b + 1) * m * n),
    "Transpose": lambda b, m, k, n: ([(b, m, n + 1)], [(b, n + 1, m)], 0, b * m * n),
    "Slice": lambda b, m, k, n: ([(b * m * 64, 64)], [(b * m * 64, 1)], 0, b * m * 64 * 64),
    "BroadcastTo": lambda b, m, k, n: ([(1, m, n)], [(8 * b, m, n)], 0, m * n),
    "ConcatD": lambda b, m, k, n: ([(b, m, n), (b, k, n)], [(b, m + k, n)], 0, b * (m + k) * n),
    "SoftmaxV2": lambda b, m, k, n: ([(b, m, n)], [(b, m, n)], 0, b * m * n),
    "RmsNorm": lambda b, m, k, n: ([(b, m, n), (n,)], [(b, m, n)], 0, b * m * n),
    "ReduceSum": lambda b, m, k, n: ([(b, m, n)], [(b, 1, n)], 0, b * m * n),
    "Index": lambda b, m, k, n: (
        [(b, m, n), [2], [3], [m // 2]], [(b, m // 2, n)], 0, b * (m // 2) * n),
    "ForeachNeg": lambda b, m, k, n: ([(m, n)] * b, [(m, n)] * b, 0, b * m * n),
}  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_no_replayed_row_beats_the_peaks(seed, tmp_path):
    """A shape that is a list is of whole numbers. A profile's row may find its inputs in L2."""
    rng, device = random.Random(seed), DEVICES[seed % 2]
    cases = {name: case(*sizes(rng)) for name, case in ROWS.items()}
    lines = ["Name,Type,Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types"]
    for name, (*sides, _, _) in cases.items():
        cells = [name, name, "10"]
        for shapes in sides:
            cells.append('"' + ";".join(",".join(map(str, x)) for x in shapes) + '"')
            cells.append(";".join("INT64" if isinstance(x, list) else "DT_BF16" for x in shapes))
        lines.append(",".join(cells))
    (tmp_path / "kernel_details.csv").write_text("\n".join(lines))
    replayed = command("replay", tmp_path / "kernel_details.csv", "-d", device, "--json")
    rows = json.loads(replayed.stdout)["rows"]
    chip = sim.device(device)
    resident_bytes = chip.cache.in_model_resident_share * chip.memory.l2_bytes
    for row, (_, outputs, macs, elements) in zip(rows, cases.values(), strict=True):
        read_bytes = max(0, 2 * elements - resident_bytes)
        assert_within_peaks(
            row["predicted_us"], device, macs, read_bytes, 2 * sum(map(prod, outputs))
        )
