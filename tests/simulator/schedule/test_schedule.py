"""Small schedules whose cycles are worked out by hand, on tests/data/round_chip.toml."""

import numpy as np
import pytest
from support import DATA

import ascendsim as sim
from ascendsim import pypto
from ascendsim.configs.loader import with_figures
from ascendsim.simulator.schedule.scheduler import Scheduler

LAUNCH, START, NOTICE = 1000, 100, 200
RUNTIME = {
    "startup_us": 1, "stitch_us": 0, "scheduler_cycles_per_task": 0, "task_start_us": 0.06,
    "task_setup_us": 0.04, "completion_us": 0.2,
}  # fmt: skip
CHIP = with_figures(sim.device(DATA / "round_chip.toml"), {"runtime": RUNTIME}, "a test")
EXP = 64 + 100 + 350 + 128 + 50  # A row's load, its latency, exp, the store and its latency.
TASK = START + EXP + NOTICE


def cycles(*moves, device=CHIP, **options):
    """Each (source, target) is an iteration that stores the exp of one row in another."""

    @pypto.frontend.jit
    def kernel(x):
        pypto.set_vec_tile_shapes(2048)
        for n in pypto.loop(len(moves)):
            source, target = moves[n]
            x[target] = x[source].exp()

    with sim.profile(device=device, **options) as profile:
        kernel(np.zeros((100, 2048), np.float32))
    return profile.results[0].cycles


def test_one_task_pays_the_launch_and_its_hand_over():
    assert cycles((0, 1)) == LAUNCH + TASK


@pytest.mark.parametrize(
    ("moves", "in_turn"),
    [
        ([(0, 1), (2, 3)], 1),
        ([(0, 1), (0, 2)], 1),
        ([(0, 1), (1, 2)], 2),
        ([(0, 1), (2, 0)], 2),
        ([(0, 1), (2, 1)], 2),
    ],
    ids=["apart", "read after read", "read after write", "write after read", "write after write"],
)
def test_a_task_waits_for_those_that_it_depends_on(moves, in_turn):
    assert cycles(*moves) == LAUNCH + in_turn * TASK


def test_tasks_share_hbm():
    moves = [(n, 50 + n) for n in range(48)]
    assert cycles(*moves) == LAUNCH + START + 48 * 8192 // 256 + NOTICE


def test_a_core_runs_one_task_at_a_time():
    one_core = with_figures(CHIP, {"vector_cores": 1}, "a test")
    assert cycles((0, 1), (2, 3), (4, 5), device=one_core) == LAUNCH + 3 * (START + EXP) + NOTICE


def test_the_schedulers_hand_out_one_task_after_another():
    slow = with_figures(CHIP, {"runtime": {"schedulers": 2, "scheduler_cycles_per_task": 80}}, "")
    assert cycles((0, 1), (2, 3), (4, 5), device=slow) == LAUNCH + 3 * 80 // 2 + TASK


def test_each_cube_tile_is_a_task():
    a, b = sim.spec((64, 64), "fp16"), sim.spec((64, 3 * 64), "fp16")
    how = {"device": CHIP, "cube_tile": ((64, 64),) * 3, "cores": 1}
    tile = sim.simulate("matmul", a, a, **how).cycles - LAUNCH
    tasks = sim.simulate("matmul", a, b, runtime="pypto", **how)
    assert tasks.cycles == LAUNCH + 3 * (START + tile) + NOTICE


def test_a_task_that_is_left_waiting_is_an_error(monkeypatch):
    def with_a_cycle(self, waves, pairs, *others):
        start(self, waves, [*pairs, (len(waves) - 1, len(waves) - 1)], *others)

    start = Scheduler.__init__
    monkeypatch.setattr(Scheduler, "__init__", with_a_cycle)
    with pytest.raises(sim.SimError, match="deadlock: 1 tasks never ran"):
        cycles((0, 1), (1, 2))


def test_a_launch_ends_only_when_the_schedulers_have_settled_their_backlog():
    """They send a task at once, but owe 1,000 cycles for it, and may owe that for one task a core."""
    figures = {"schedulers": 1, "scheduler_cycles_per_task": 1000, "dispatch_cycles": 0}
    slow = with_figures(CHIP, {"runtime": figures}, "a test")
    rows = sim.spec((480, 2048), "fp32")
    result = sim.simulate("exp", rows, tile=(1, 2048), runtime="pypto", device=slow)
    tasks = result.to_dict()["cores"]["tasks"]["vector"]
    assert tasks > 72
    assert result.cycles == LAUNCH + (tasks - 48 - 24) * 1000


def test_a_gather_leaves_in_l2_only_the_rows_that_it_picked():
    @pypto.frontend.jit
    def kernel(
        table: pypto.Tensor(), picks: pypto.Tensor(), picked: pypto.Tensor(), whole: pypto.Tensor()
    ):
        pypto.set_vec_tile_shapes(8, 1024)
        for step in pypto.loop(2):
            if step == 0:
                picked[:] = pypto.index_select(table, 0, picks)
            else:
                whole[:] = table.exp()

    table, picked = sim.spec((256, 1024), "fp32"), sim.spec((64, 1024), "fp32")
    result = sim.simulate(kernel, table, sim.spec((64,), "int32"), picked, table, device=CHIP)
    row_bytes, index_bytes = 4096, 64 * 4
    assert result.traffic.hbm_bytes == index_bytes + 64 * row_bytes + (256 - 64) * row_bytes
