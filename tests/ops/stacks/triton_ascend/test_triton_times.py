"""The time of a Triton launch follows from its blocks, its transfers and its pipes."""

import numpy as np
import pytest
from support import random_array
from triton_kernels import example, stored

import ascendsim as sim
from ascendsim import triton
from ascendsim.triton import language as tl

N = 1 << 22
X = sim.spec(N, "fp32")


def traffic(result):
    found = result.to_dict()["traffic"]
    return found["gm_read_bytes"], found["gm_write_bytes"]


def test_only_what_a_mask_keeps_is_moved():
    result = sim.simulate(stored.add[(100,)], X, X, X, 90_500, BLOCK=1000)
    assert traffic(result) == (2 * 4 * 90_500, 4 * 90_500)


def test_a_matmul_reads_each_operand_once_for_each_block_of_the_other():
    a = sim.spec((512, 512), "fp16")
    result = sim.simulate(stored.matmul[(4, 2)], a, a, a, 512, 512, 512, 128, 256, 128)
    assert traffic(result) == ((2 + 4) * 512 * 512 * 2, 512 * 512 * 2)


def test_cube_and_vector_halves_meet_through_global_memory():
    a, bias = sim.spec((256, 256), "fp16"), sim.spec(256, "fp16")
    result = sim.simulate(stored.matmul_bias_silu[(2, 2)], a, a, bias, a, 256, 256, 128, 128, 256)
    assert traffic(result)[1] == 256 * 256 * (4 + 2)  # The sums in fp32, and then the result.


def test_tiny_blocks_take_as_long_as_handing_them_out():
    result = sim.simulate(stored.add[(60_000,)], X, X, X, N, BLOCK=8)
    assert result.time_us == pytest.approx(60 * sim.device("a2").triton.dispatch_ns, rel=0.01)
    assert result.bound == "DISPATCH"


def test_blocks_that_hide_their_handing_out_are_not_bound_by_it():
    x = sim.spec((4096, 1000), "fp32")
    assert sim.simulate(example("softmax")[(512,)], x, x, 4096, 1000, 8, 1024).bound == "VECTOR"


def test_blocks_run_in_rounds_over_the_cores():
    wide = sim.spec(N, "int64")  # Scalar work, so that the cores do not compete for memory.
    one, full, over = (
        sim.simulate(stored.add[(n,)], wide, wide, wide, N, BLOCK=8192).time_us for n in (1, 48, 49)
    )
    assert full < 1.2 * one
    assert over == pytest.approx(2 * one, rel=0.15)


def test_multibuffer_overlaps_loads_with_work():
    single, double = (
        sim.simulate(stored.add_loop[(4,)], X, X, X, N, BLOCK=4096, multibuffer=x).time_us
        for x in (False, True)
    )
    assert double < 0.85 * single


def test_a_stride_costs_time():
    dense, strided = (
        sim.simulate(stored.strided_copy[(48,)], X, X, step, BLOCK=4096).time_us for step in (1, 7)
    )
    assert strided > 3 * dense


def test_a_folded_grid_takes_as_long_as_one_that_runs_every_instruction():
    q = sim.spec((8, 512, 64), "fp16")
    call = example("flash")[(8, 8)], q, q, q, q, 512, 0.1, 64, 64, 64
    exact = sim.simulate(*call, exact=True).time_us
    assert sim.simulate(*call).time_us == pytest.approx(exact, rel=0.03)


def test_a_long_uneven_grid_is_timed_from_a_few_rounds_within_five_percent(monkeypatch):
    @triton.jit
    def ragged(x, lengths, out):
        row, total = tl.program_id(0), tl.zeros([1024], tl.float32)
        for start in range(0, tl.load(lengths + row), 1024):
            total += tl.load(x + row * 16384 + start + tl.arange(0, 1024))
        tl.store(out + row, tl.sum(total))

    lengths = random_array(0, 960, "int32", 0, 16384)
    call = ragged[(960,)], sim.spec(960 * 16384, "fp32"), lengths, X
    monkeypatch.setattr("ascendsim.simulator.pipes.stage._LEAST_SAMPLED_INSTRUCTIONS", 0)
    sampled = sim.simulate(*call).time_us
    monkeypatch.setattr("ascendsim.simulator.pipes.stage._LEAST_SAMPLED_INSTRUCTIONS", 1 << 60)
    assert 0 < abs(sampled / sim.simulate(*call).time_us - 1) < 0.05


def test_lengths_in_the_data_decide_the_time():
    @triton.jit
    def walk(x, lengths):
        for n in range(tl.load(lengths + tl.program_id(0))):
            at = (tl.program_id(0) * 100 + n) * 256 + tl.arange(0, 256)
            tl.store(x + at, tl.zeros([256], tl.float32))

    result = sim.simulate(walk[(3,)], X, np.array([0, 100, 7], np.int32))
    assert traffic(result)[1] == 107 * 256 * 4
    with pytest.raises(sim.SimError, match="lengths"):
        sim.simulate(walk[(3,)], X, sim.spec(3, "int32"))


def test_a_script_gets_each_launch_its_own_time_however_often_it_repeats():
    calls = [
        (n, block, device)
        for n in (N, N // 2)
        for block in (4096, 8192)
        for device in ("a2", "950pr")
    ]
    chips = {name: sim.device(name) for name in ("a2", "950pr")}
    for n, block, device in calls * 2:
        with sim.profile(chips[device]) as opened:
            stored.add[(1024,)](X, X, X, n, block)
        assert (
            opened.time_us
            == sim.simulate(stored.add[(1024,)], X, X, X, n, block, device=device).time_us
        )


def test_an_op_as_a_triton_kernel_costs_about_what_its_source_does():
    source = sim.simulate(stored.add[(N // 4096,)], X, sim.spec(N, "fp32"), X, N, BLOCK=4096)
    op = sim.simulate("add", X, X, tile=(4096,), runtime="triton")
    assert op.time_us == pytest.approx(source.time_us, rel=0.2)


@pytest.mark.parametrize("dim", [-1, 0, None])
def test_an_op_as_a_triton_kernel_has_its_values(dim):
    x = random_array(0, (50, 300), "int32", -9, 9)
    result = sim.simulate("sum", x, dim=dim, tile=(8, 64), runtime="triton", grid=16)
    np.testing.assert_array_equal(result.output, x.sum(dim))


def test_an_op_under_triton_is_not_sent_to_pypto():
    assert "--tile" in (text := str(sim.check("add", X, X, tile=(N,), runtime="triton")))
    assert "pypto" not in text.lower()
