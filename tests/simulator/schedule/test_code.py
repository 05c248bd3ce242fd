"""A kernel's code: fetched by every core that works, unless it is still in L2."""

import json
from math import inf

import pytest
from support import command

import ascendsim as sim
from ascendsim.simulator.measured.library.table import workload_of
from ascendsim.simulator.measured.replay import predict
from ascendsim.simulator.schedule.code import code_ages_bytes

A2 = sim.device("a2")


def fetch_us(op, *operands, **keywords):
    cold, cached = (
        sim.simulate(op, *operands, cache=state, force=True, **keywords).time_us
        for state in ("in-model", "in-loop")
    )
    return cold - cached


def test_an_age_counts_the_bytes_since_that_code_last_began():
    launches = [("add", 10), ("mul", 200), ("add", 3000), ("add", 1), ("mul", 1)]
    assert list(code_ages_bytes(launches)) == [inf, inf, 210, 3000, 3201]


def test_each_core_that_is_launched_fetches_the_code():
    x, launch = sim.spec(10 * 1024, "fp32"), A2.launch
    for cores, launched in ((None, 10), (40, 40)):  # There are ten tiles.
        wanted = launch.code_fetch_us + (launched - 1) * launch.code_fetch_per_core_us
        assert fetch_us("add", x, x, cores=cores, tile=(1024,)) == pytest.approx(wanted)


def test_a_reduction_has_longer_code():
    x, how = sim.spec((64, 128), "fp32"), {"cores": 8, "tile": (8, 128)}
    flat = fetch_us("mul", x, x, **how)
    assert fetch_us("mul", x, sim.spec(128, "fp32"), **how) == pytest.approx(flat)
    long = fetch_us("sum", x, dim=1, **how)
    assert long == pytest.approx(flat * A2.launch.strided_fetch_factor)


def test_an_operand_of_one_element_needs_no_set_up_for_strides():
    x, how = sim.spec((64, 128), "fp32"), {"cores": 8, "tile": (8, 128), "force": True}
    flat, by_one, by_row = (
        sim.simulate("mul", x, y, **how)._run.breakdown.launch_us
        for y in (x, sim.spec(1, "fp32"), sim.spec(128, "fp32"))
    )
    assert flat == pytest.approx(by_one) == pytest.approx(by_row - A2.launch.strided_setup_us)


@pytest.mark.parametrize(
    ("shapes", "blocks"),
    [([12288, 12288], 12), ([4608, 1], 5), ([256, 256], 1), ([(32, 128), 128], 32)],
)
def test_the_library_launches_as_many_blocks_as_profiles_show(shapes, blocks):
    inputs = [sim.spec(shape, "fp32") for shape in shapes]
    problem = workload_of("Mul", inputs, inputs[:1]).kernel(A2).problem
    assert problem.options.cores == blocks


def test_a_general_kernel_is_slow_to_set_up():
    x = sim.spec(512, "bf16")
    general, plain = (
        predict(workload_of(kind, [x, x], [x]), A2, True).time_us
        for kind in ("ViewCopy", "TensorMove")
    )
    assert general - plain == pytest.approx(A2.launch.operator_setup_us)


def test_a_profiles_kernel_finds_its_code_until_much_has_passed(tmp_path):
    small, huge = (
        'x,Add,48,"49152;49152",FLOAT;FLOAT,49152,FLOAT,5',
        "x,Relu,48,{0},FLOAT,{0},FLOAT,5",
    )
    header = (
        "Name,Type,Block Dim,Input Shapes,Input Data Types,Output Shapes,Output Data Types,"
        "Duration(us)"
    )
    rows = [header, small, huge.format(1 << 20), small, huge.format(1 << 26), small]
    (path := tmp_path / "kernel_details.csv").write_text("\n".join(rows))
    report = json.loads(command("replay", path, "--json").stdout)
    first, _, soon, _, late = (row["predicted_us"] for row in report["rows"])
    fetch = A2.launch.code_fetch_us + 47 * A2.launch.code_fetch_per_core_us
    assert first == late == pytest.approx(soon + fetch)
