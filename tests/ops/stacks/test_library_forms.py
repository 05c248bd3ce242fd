"""The library's kernels, by the rules of their source. forms/*.toml names each file."""

import numpy as np
import pytest

import ascendsim as sim
from ascendsim.configs.loader import with_figures
from ascendsim.ops.ir.op import PARTS, REGISTRY, find_op
from ascendsim.ops.stacks.library.table import library_kernels

A2 = sim.device("a2")


def bf16(*shape):
    return sim.spec(shape, "bf16")


def library(op, *operands, **keywords):
    return sim.simulate(op, *operands, force=True, **keywords)._run


@pytest.mark.parametrize("architecture", ["2201", "3510"])
def test_every_entry_is_of_ops_that_exist_and_names_its_source(architecture):
    find_op("add")  # It loads the catalogue.
    known = {name for op in (*REGISTRY.values(), *PARTS.values()) for name in (op.name, op.family)}
    for kernel in library_kernels(architecture):
        assert set(kernel.ops.split()) <= known
        assert kernel.form.source.startswith(("closed", "ops-", "opbase/"))


@pytest.mark.parametrize(
    ("rows", "columns", "cores", "tile", "form"),
    [
        # 64 rows over 48 cores are 2 each, and so take 32 cores.
        (64, 4096, 32, (1, 4096), "one row a step"),
        (4800, 2001, 48, (1, 2001), "one row a step"),
        # (196,608 - 1,024) // (2000 * 16 + 260) = 6 rows a step, and a core has 96.
        (4608, 2000, 48, (6, 2000), "several rows a step"),
        # Over 12,288 columns, a row is cut into equal pieces.
        (48, 16384, 48, (1, 8192), "one row a step"),
    ],
)
def test_rms_norm_takes_the_cores_and_rows_of_its_source(rows, columns, cores, tile, form):
    run = library("rms_norm", bf16(rows, columns), bf16(columns))
    assert (run.cores.used, tuple(run.tile)) == (cores, tile)
    assert run.form == f"{form} (ops-nn/norm/rms_norm)"


def test_a_longer_row_takes_no_less_time():
    times_us = [
        library("rms_norm", bf16(4096, n), bf16(n)).time_us for n in (10880, 11008, 11520, 12288)
    ]
    assert times_us == sorted(times_us)


def test_a_row_in_pieces_is_read_twice():
    x = bf16(48, 1 << 16)
    assert library("rms_norm", x, bf16(1 << 16)).traffic.gm_read_bytes >= 2 * x.size_bytes


def test_a_norm_of_one_row_a_step_waits_for_the_scalar_unit_at_each():
    operands, slow = (bf16(4800, 4096), bf16(4096)), {"vector.scalar_read_ns": 1160}
    before, after = (
        library("rms_norm", *operands, device=x).time_us for x in (A2, with_figures(A2, slow, ""))
    )
    # 100 rows a core, each 1 us longer.
    assert after - before == pytest.approx(100 * (1160 - A2.vector.scalar_read_ns) / 1e3, rel=0.02)


def test_a_group_stays_on_one_core():
    x, weights = sim.spec((1, 513, 63, 63), "fp32"), sim.spec(513, "fp32")
    assert library("group_norm", x, weights, weights, groups=3).cores.used == 3


def test_a_long_k_with_few_blocks_is_split_over_the_cores():
    split, whole = (library("matmul", bf16(m, 16384), bf16(16384, m)) for m in (256, 2048))
    assert (split.form.split(" (")[0], split.cores.used) == ("K split over the cores", 24)
    assert (whole.form.split(" (")[0], whole.tile[0][1] * whole.tile[2][1]) == (
        "base blocks",
        128 * 256,
    )


@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_a_form_changes_no_value(device):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, x).astype(np.float16) for x in ((32, 16384), (16384, 48)))
    split = sim.simulate("matmul", a, b, out_dtype="fp32", force=True, device=device)
    assert "K" in split._run.form
    np.testing.assert_array_equal(split.output, a.astype(np.float32) @ b.astype(np.float32))

    a, b = (random.integers(-9, 9, x).astype(np.int8) for x in ((40, 64), (64, 48)))
    scale = (2.0 ** random.integers(-3, 3, 48)).astype(np.float32)
    scaled = sim.simulate("matmul", a, b, scale=scale, out_dtype="bf16", force=True, device=device)
    wanted = a.astype(np.int32) @ b.astype(np.int32) * scale
    np.testing.assert_allclose(scaled.output.astype(np.float32), wanted, rtol=2**-8)

    x = random.permutation(8 * 3000).astype(np.int32).reshape(8, 3000)
    values, places = sim.simulate("topk", x, k=5, force=True, device=device).outputs
    np.testing.assert_array_equal(values, -np.sort(-x)[:, :5])
    np.testing.assert_array_equal(places, np.argsort(-x)[:, :5])


@pytest.mark.parametrize("device", ["a2", "950pr"])
@pytest.mark.parametrize("more", [{"bias": sim.spec(128, "fp32")}, {"relu": True}])
def test_a_matmul_that_cannot_be_split_is_still_spread_over_cores(device, more):
    run = library("matmul", bf16(128, 16384), bf16(16384, 128), device=device, **more)
    assert run.cores.used >= 8


@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_picks_along_the_last_axis_are_not_shared_out_as_rows(device):
    def time_us(rows):
        return library(
            "index_select", bf16(rows, 1024), 1, sim.spec(40000, "int32"), device=device
        ).time_us

    assert time_us(32) < 1.2 * time_us(31)


def test_an_int8_matmul_to_bf16_is_scaled_on_a2s_vector_cores():
    a, b, scale = sim.spec((512, 512), "int8"), sim.spec((512, 512), "int8"), sim.spec(512, "fp32")
    fixpipe, vector = (library("matmul", a, b, scale=scale, out_dtype=x) for x in ("fp16", "bf16"))
    assert "VECTOR" not in fixpipe.pipes or not fixpipe.pipes["VECTOR"].busy_us
    assert vector.pipes["VECTOR"].busy_us


def test_a_950_selects_from_long_rows_by_radix():
    forms = [library("topk", bf16(64, n), k=8, device="950pr").form for n in (1024, 1025)]
    assert [x.split(" (")[0] for x in forms] == ["a merge sort", "a radix selection"]


def test_a_conv_pads_no_step_of_whole_channel_blocks():
    x, w = sim.spec((32, 192, 13, 13), "fp32"), sim.spec((384, 192, 3, 3), "fp32")
    run = library("conv", x, w, paddings=(1, 1, 1, 1), hf32=True, cores=16, device="910B2")
    # 169 pixels are 176 in whole fractals. A core does 2,048 MACs a cycle at 1,800 MHz. The chip's counter has 64 us.
    wanted_us = 32 * 176 * 384 * 192 * 9 / 2048 / 16 / 1800
    assert run.pipes["CUBE"].busy_us == pytest.approx(wanted_us, rel=0.03)


def test_each_picked_row_is_a_transfer():
    table, picks = bf16(4096, 16), sim.spec(2048, "int32")
    run = sim.simulate("index_select", table, 0, picks, cores=1, tile=(256, 16))._run
    assert run.pipes["MTE2"].busy_us >= 2048 * A2.transfer.issue_cycles / A2.clock_mhz


@pytest.mark.parametrize(("depth", "is_slower"), [(128, True), (256, False)])
def test_pages_cost_more_where_a_head_is_part_of_a_line(depth, is_slower):
    q, kv = bf16(48, 1, 32, depth), bf16(48, 4096, 8, depth)
    device = with_figures(A2, {"transfer.picked_burst_bytes": 149}, "")
    paged, whole = (
        library("attention", q, kv, kv, page_size=x, device=device).time_us for x in (128, None)
    )
    # A burst of 256 B has an overhead of 41 anyway.
    assert paged / whole == pytest.approx(1 + is_slower * 149 / (256 + 41), rel=0.05)


def test_tune_says_what_a_better_tile_gains_on_the_librarys():
    operands = bf16(4096, 4096), bf16(4096)
    tuned = sim.tune("rms_norm", *operands, force=True)
    assert tuned.own.time_us == library("rms_norm", *operands).time_us > tuned.best.time_us
    assert "Library   1,4096 takes" in str(tuned)
    assert sim.tune("rms_norm", *operands).own is None


def test_advice_on_the_librarys_kernel_holds_when_it_is_taken():
    operands = bf16(4096, 4096), bf16(4096)
    report = sim.simulate("rms_norm", *operands, force=True).to_dict()
    step = report["next_step"]
    tile = tuple(map(int, step["advice"].removeprefix("the tile ").split(",")))
    again = sim.simulate("rms_norm", *operands, tile=tile, **report["options"])
    assert again.time_us == pytest.approx(step["time_us"], rel=0.02)
