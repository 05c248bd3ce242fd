"""A tuner keeps a kernel's result: on wide data, to its precision, and with all its steps."""

import numpy as np
import pytest
from support import annotated

import ascendsim as sim
from ascendsim import pypto, triton
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need
from ascendsim.simulator.values.fillings import Filling
from ascendsim.triton import language as tl

N = 1 << 14
X, COUNTS = sim.spec(N, "fp32"), sim.spec(N, "int32")
ROWS = sim.spec((64, 256), "fp32")


def refusal(kernel, operands, own, name, value, **others):
    """Why a tuner may not give the constant this value, along with the others. Empty if it may."""
    wanted, device = {name: value, **others}, sim.device("a2")
    subject = kernel.bind(operands, own).searching({x: (y,) for x, y in wanted.items()})
    sites = subject.trace(device, Choices(), Need.TRIAL).launches[0].kernel.sites
    choices = Choices({x.key: wanted[x.argument] for x in sites if x.argument in wanted})
    assert len(choices) == len(wanted)
    try:
        subject.trace(device, choices, Need.VERDICT)
    except sim.InputError as error:
        return str(error)
    return ""


@triton.jit
def rebased(x, places, out, GROUP: tl.constexpr, BY_GROUP: tl.constexpr):
    at = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    block = tl.load(x + at) + tl.load(x + tl.load(places + at))
    tl.store(out + at, block - tl.min(block, 0) if BY_GROUP else block)


@pytest.mark.parametrize("x", [COUNTS, np.zeros(N, np.int32)], ids=["spec", "zeros"])
@pytest.mark.parametrize("by_group", [False, True])
def test_integers_are_wide_unless_they_are_indices(x, by_group):
    own = {"GROUP": 128, "BY_GROUP": by_group}
    why = refusal(rebased[(N // 128,)], (x, COUNTS, COUNTS), own, "GROUP", 1024)
    assert why == "the kernel then gives another result." * by_group


def test_integers_are_wide_in_pypto_too():
    @pypto.frontend.jit
    @annotated
    def kernel(x, out, group=32):
        pypto.set_vec_tile_shapes(8, 256)
        for i in pypto.loop(0, 64, group):
            rows = pypto.cast(x[i : i + group], pypto.DT_FP32)
            out[i:] = rows - rows.amin(0, True)

    operands = sim.spec((64, 256), "int32"), ROWS
    assert "another result" in refusal(kernel, operands, {}, "group", 64)


@triton.jit
def shifted(x, out, BLOCK: tl.constexpr, HOW: tl.constexpr):
    """Each way lets the block's size show only a little, or only on some data."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.load(x + at).to(tl.float32)
    peak = tl.max(tl.abs(block))
    if HOW == "large":
        block = tl.where(peak > 100, block / peak, block)
    elif HOW == "small":
        block = tl.where(peak < 0.01, block / peak, block)
    else:
        block = block.to(HOW).to(tl.float32) * (1 + BLOCK * 2.0**-22)
    tl.store(out + at, block)


@pytest.mark.parametrize(
    ("how", "given", "is_same"),
    [
        ("large", "fp32", False),
        ("small", "fp32", False),
        (tl.float32, "fp32", False),  # It is off by 1e-4, which fp32 shows.
        (tl.float32, "fp16", False),  # To be loaded from 16 bits rounds nothing.
        (tl.float16, "fp32", True),
    ],
)
def test_floats_have_several_magnitudes_and_the_kernels_precision(how, given, is_same):
    operands, own = (sim.spec(N, given), X), {"BLOCK": 128, "HOW": how}
    assert (not refusal(shifted[(N // 128,)], operands, own, "BLOCK", 512)) == is_same


@pytest.mark.parametrize(("through", "is_same"), [("DT_FP32", False), ("DT_FP16", True)])
def test_the_precision_of_a_pypto_result_is_that_of_its_own_way(through, is_same):
    @pypto.frontend.jit
    @annotated
    def kernel(x, out, narrow, rows=8):
        pypto.set_vec_tile_shapes(8, 256)
        kept = pypto.cast(x, getattr(pypto, through))
        narrow[:] = pypto.cast(x, pypto.DT_FP16)
        for i in pypto.loop(0, 64, rows):
            out[i:] = pypto.cast(kept[i : i + rows], pypto.DT_FP32) * (1 + rows * 2.0**-18)

    operands = ROWS, ROWS, sim.spec((64, 256), "fp16")
    assert (not refusal(kernel, operands, {}, "rows", 32)) == is_same


@triton.jit
def summed(x, out, n, BLOCK: tl.constexpr, WAVES: tl.constexpr):
    total, row = tl.zeros([BLOCK], tl.float32), tl.program_id(0)
    for start in range(0, n, BLOCK):
        total += tl.load(x + row * n + start + tl.arange(0, BLOCK))
    tl.store(out + row, tl.sin(tl.sum(total, 0)) if WAVES else tl.sum(total, 0))


@pytest.mark.parametrize("waves", [False, True])
def test_a_sum_in_another_order_passes_also_where_its_rounding_is_magnified(waves):
    operands, own = (X, sim.spec(16, "fp32"), 1024), {"BLOCK": 8, "WAVES": waves}
    assert not refusal(summed[(16,)], operands, own, "BLOCK", 512)


def test_a_count_of_steps_is_not_lowered_though_no_data_shows_a_difference():
    """Forty steps of Newton's are more than any of the data needs."""

    @pypto.frontend.jit
    @annotated
    def root(x, out, steps=48, rows=32):
        pypto.set_vec_tile_shapes(32, 256)
        for i in pypto.loop(0, 64, rows):
            square = x[i : i + rows].abs() + 1.0
            guess = square * 1.0
            for _ in pypto.loop(steps):
                guess[:] = (guess + square / guess) * 0.5
            out[i:] = guess

    @triton.jit
    def triton_root(x, out, steps: tl.constexpr, rows: tl.constexpr):
        at = tl.program_id(0) * rows + tl.arange(0, rows)
        guess = square = tl.abs(tl.load(x + at)) + 1
        for _ in range(steps):
            guess = (guess + square / guess) * 0.5
        tl.store(out + at, guess)

    for call in (
        (root, (ROWS, ROWS), {}),
        (triton_root[(N // 32,)], (X, X), {"steps": 48, "rows": 32}),
    ):
        assert "leaves out steps" in refusal(*call, "steps", 40, rows=64)
        assert not refusal(*call, "rows", 16)


def test_a_huge_launch_is_checked_in_little_memory(monkeypatch):
    made = []
    between = Filling.between
    monkeypatch.setattr(Filling, "between", lambda x, a, b: made.append(b - a) or between(x, a, b))
    operands = sim.spec((4096, 1 << 16), "fp32"), sim.spec(4096, "fp32"), 1 << 16
    assert not refusal(summed[(4096,)], operands, {"BLOCK": 4096, "WAVES": False}, "BLOCK", 8192)
    assert 0 < sum(made) < operands[0].size_bytes / 50


def test_a_constexpr_that_unrolls_code_is_searched_only_while_that_is_short():
    @triton.jit
    def series(x, out, TERMS: tl.constexpr):
        total = block = tl.load(x + tl.arange(0, 64))
        for k in tl.static_range(TERMS - 1, 0, -1):
            total = total * block * (1.0 / k) + 1.0
        tl.store(out + tl.arange(0, 64), total)

    found = sim.tune(series[(1,)], X, X, TERMS=8, params=["TERMS"])
    assert (found.patch, "16 or 32" in str(found), "1024" in str(found)) == ("", True, False)
