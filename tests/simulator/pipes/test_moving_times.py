"""What permutes, gathers, sorts and long rows cost, by arithmetic and against silicon."""

import numpy as np
import pytest

import ascendsim as sim
from ascendsim.configs.dtypes import DType
from ascendsim.configs.loader import published_device, with_figures
from ascendsim.ops.ir.bursts import bursts
from ascendsim.ops.ir.program import Region
from ascendsim.ops.ir.tensors import View, dense_strides, indexed


def dense(*shape):
    return View(shape, DType.FP32, strides=dense_strides(shape))


def time_us(op, *operands, **keywords):
    specs = (sim.spec(*operand) for operand in operands)
    return sim.simulate(op, *specs, force=True, **keywords).time_us


def test_a_stored_run_ends_where_the_order_in_ub_differs():
    swapped = Region(dense(3, 5, 16).permuted((1, 0, 2)), (5, 3, 16))
    assert bursts(swapped, sim.device("a2"), from_ub=True)[:2] == (15, 64)
    turned = Region(dense(3, 5, 16).permuted((0, 2, 1)), (3, 16, 5))
    assert bursts(turned, sim.device("a2"), from_ub=True)[:2] == (1, 960)


@pytest.mark.parametrize(("rows", "dim"), [(13, 0), (4096, 0), (13, 1)])
def test_a_warp_makes_as_many_requests_as_random_picks_do(rows, dim):
    shape, table = (64, 1024), dense(rows if dim == 0 else 64, 1024)
    picks = np.random.default_rng(0).integers(table.shape[dim], size=shape)
    at = list(np.indices(shape))
    at[dim] = picks
    requests = (at[0] * 1024 + at[1]) * 4 // 128
    counted = sum(len(set(warp)) for warp in requests.reshape(-1, 32).tolist())
    region = Region(indexed(table, range(dim, dim + 1), (shape[dim],), by_element=True), shape)
    assert bursts(region, sim.device("950pr")).runs == pytest.approx(counted, rel=0.01)
    assert bursts(region, sim.device("a2")).runs == picks.size


# From cann-bench, on a 950PR and a 910B2. Figures were set from such rows, so this guards the
# mechanisms and is no measure of accuracy. Without its mechanism each is off by half or more.
MEASURED = [
    ("950pr", "gather", [((2048, 2048), "fp32"), ((1024, 2048), "int64")], {"dim": 0}, 78.01),
    ("950pr", "gather", [((8192, 8192), "int32"), ((4096, 8192), "int32")], {"dim": 0}, 4170.72),
    ("950pr", "permute", [((3, 7, 11, 13, 1013), "int64")], {"perm": (4, 3, 2, 1, 0)}, 176.53),
    ("910b2", "permute", [((4096, 8192), "int64")], {"perm": (1, 0)}, 814.896),
    ("950pr", "topk", [((2049, 513), "fp16")], {"k": 256}, 50.11),
    ("910b2", "dynamic_quant", [((11, 13, 17, 67, 67), "bf16")], {}, 608.15),
]


SET_FROM_THEM = (
    "transfer.short_store_cycles",
    "transfer.padded_row_cycles",
    "vector.scalar_read_ns",
)


@pytest.mark.parametrize(("device", "op", "operands", "keywords", "measured_us"), MEASURED)
def test_against_silicon(device, op, operands, keywords, measured_us):
    unfitted = published_device(device).figures()
    device = with_figures(sim.device(device), {key: unfitted[key] for key in SET_FROM_THEM}, "")
    found_us = time_us(op, *operands, device=device, **keywords)
    assert found_us == pytest.approx(measured_us, rel=0.25)


@pytest.mark.parametrize(
    ("operand", "runtime", "general"),
    [
        (((512, 512), "fp16"), "static", False),
        (((511, 512), "fp16"), "static", True),
        (((512, 512), "fp32"), "static", True),
        (((512, 512), "fp32"), "pypto", False),
    ],
)
def test_which_transposes_take_the_general_routine(operand, runtime, general):
    a2 = sim.device("a2")
    slower = with_figures(a2, {"vector.instructions.reorder.repeat_cycles.fp32": 1000.0}, "a test")
    before, after = (
        time_us("permute", operand, perm=(1, 0), tile=(64, 64), device=device, runtime=runtime)
        for device in (a2, slower)
    )
    assert (after > before) == general


def test_each_row_pays_the_sorters_start_up_on_a_register_unit():
    chip, key = sim.device("950pr"), "vector.instructions.sort.startup_cycles"
    slower = with_figures(chip, {key: chip.figures()[key] + 100}, "a test")
    before, after = (
        time_us("argsort", ((50, 32), "fp32"), tile=(50, 32), device=device)
        for device in (chip, slower)
    )
    assert (after - before) * chip.clock_mhz == pytest.approx(50 * 100)  # One pass over 50 rows.


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("device", ["a2", "950pr"])
@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("softmax", softmax),
        ("var", lambda x: x.var(-1, ddof=1)),
        ("argmax", lambda x: x.argmax(-1)),
    ],
)
def test_a_long_row_is_split_over_cores(device, op, reference):
    x = np.random.default_rng(0).standard_normal((1, 152_065)).astype(np.float32)
    x[0, [70_000, 140_000]] = 6  # A tie between two cores goes to the first.
    split = sim.simulate(op, x, dim=-1, device=device, tile=(1, 4096), exact=True)
    np.testing.assert_allclose(split.output, reference(x.astype(float)), rtol=5e-6)
    alone = sim.simulate(op, x, dim=-1, device=device, tile=(1, 4096), cores=1)
    assert split.time_us < alone.time_us
