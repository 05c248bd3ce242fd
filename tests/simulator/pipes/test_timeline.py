"""Small timelines whose cycles are worked out by hand, on tests/data/round_chip.toml."""

from dataclasses import replace

import numpy as np
import pytest
from support import DATA, problem_of, random_array

import ascendsim as sim
from ascendsim.ops.ir.program import Flag
from ascendsim.simulator.pipes.stage import DeadlockError
from ascendsim.simulator.schedule.timing import cost_program, time_program
from ascendsim.simulator.search.trial import Trial
from ascendsim.simulator.values.driver import results_of

CHIP = sim.device(DATA / "round_chip.toml")
LAUNCH = 1000
# A tile of 2048 fp32 is 8192 B or 32 repeats.
LOAD, LOAD_LATENCY = 8192 // 128, 100
STORE, STORE_LATENCY = 8192 // 64, 50
ADD, EXP = 20 + 2 * 32, 30 + 10 * 32


def cycles(op, tiles, operands=1, **options):
    x = sim.spec((tiles * 2048,), "fp32")
    return sim.simulate(op, *[x] * operands, device=CHIP, tile=(2048,), **options).cycles


@pytest.fixture(params=[False, True], ids=["folded", "exact"])
def exact(request):
    return request.param


def test_one_tile(exact):
    # The second load's latency is the only one that shows.
    expected = LAUNCH + 2 * LOAD + LOAD_LATENCY + ADD + STORE + STORE_LATENCY
    assert cycles("add", 1, 2, exact=exact) == expected


def test_a_single_buffer_waits_for_its_store(exact):
    # The next exp needs the output buffer back, and that takes longer than the next load.
    period = EXP + STORE + STORE_LATENCY
    assert (
        cycles("exp", 50, cores=1, buffers=1, exact=exact)
        == LAUNCH + LOAD + LOAD_LATENCY + 50 * period
    )


def test_double_buffers_hide_the_transfers(exact):
    expected = LAUNCH + LOAD + LOAD_LATENCY + 50 * EXP + STORE + STORE_LATENCY
    assert cycles("exp", 50, cores=1, exact=exact) == expected


def test_cores_share_hbm(exact):
    # Eight cores ask for 8 x 128 B a cycle and HBM has 256, so a load takes four times as long.
    expected = LAUNCH + 4 * LOAD + LOAD_LATENCY + EXP + STORE + STORE_LATENCY
    assert cycles("exp", 8, exact=exact) == expected
    assert cycles("exp", 8, cache="warm", exact=exact) == expected - 3 * LOAD


def test_shares_are_recomputed_when_a_transfer_ends(exact):
    # Three cores get 256 / 3 B a cycle until the half tile is in; the other two then get 128 each.
    x = sim.spec((2 * 2048 + 1024,), "fp32")
    loading = 4096 / (256 / 3) + 4096 / 128
    expected = LAUNCH + loading + LOAD_LATENCY + EXP + STORE + STORE_LATENCY
    assert sim.simulate("exp", x, device=CHIP, tile=(2048,), exact=exact).cycles == expected


@pytest.mark.parametrize(
    ("columns", "width", "charged"),
    [(1024, 128, 512), (1024, 8, 128), (1028, 128, 512 + 512 * 31 / 32)],
    ids=["aligned", "rounded up to a request", "straddling lines"],
)
def test_bursts(columns, width, charged):
    # With a pitch of 4112 B, rows start at each multiple of 16 B in a line, and one in 32 is aligned.
    problem = problem_of("exp", sim.spec((64, columns), "fp32"), device=CHIP)
    load = Trial.of(problem, (64, width)).stages[0].bodies[0][0]
    assert load.cost.cycles == pytest.approx(64 * charged / 128)


def test_one_matmul_block(exact):
    x = sim.spec((64, 64), "fp16")  # 8192 B
    to_l0 = 8192 // 128 + 28  # B is the later and the slower of the two.
    multiply = (64 // 16) ** 3
    expected = LAUNCH + 2 * LOAD + LOAD_LATENCY + to_l0 + multiply + STORE + STORE_LATENCY
    assert (
        sim.simulate("matmul", x, x, device=CHIP, cube_tile=((64, 64),) * 3, exact=exact).cycles
        == expected
    )


def run_changed(change):
    """Runs an add exactly, after `change` has been applied to its stage."""
    a, b = random_array(0, (16, 2048), "fp32"), random_array(1, (16, 2048), "fp32")
    problem = problem_of("add", a, b, device=CHIP, exact=True, cores=1, buffers=1)
    program = problem.program((1, 2048))
    program = replace(program, stages=(change(program.stages[0]),))
    rounds = cost_program(program, CHIP, problem.options)
    timing = time_program(program, rounds, CHIP, problem.options, record=True)
    return np.array_equal(results_of(program, timing, [a, b])[0], a + b)


def with_body(change):
    return lambda stage: replace(
        stage, classes=(replace(stage.classes[0], body=change(stage.classes[0].body)),)
    )


@pytest.mark.parametrize(
    ("name", "state"), [("add", "filled"), ("store", "filled"), ("load input", "free")]
)
def test_removing_a_dependency_corrupts_the_values(name, state):
    def without(body):
        return tuple(
            replace(i, waits=tuple(f for f in i.waits if f.state != state)) if i.name == name else i
            for i in body
        )

    assert run_changed(lambda stage: stage)
    assert not run_changed(with_body(without))


def test_overlapping_buffers_corrupt_the_values():
    def overlap(stage):
        first, second, *rest = stage.buffers
        return replace(stage, buffers=(first, replace(second, addresses=(4096,)), *rest))

    assert not run_changed(overlap)


def test_a_deadlock_is_an_error():
    def wait_for_the_output_first(body):
        return (replace(body[0], waits=(Flag(2, "filled"),)), *body[1:])

    with pytest.raises(DeadlockError):
        run_changed(with_body(wait_for_the_output_first))
