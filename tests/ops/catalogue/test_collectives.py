"""The values of collectives, and the calls that they refuse."""

import numpy as np
import pytest

import ascendsim as sim


def arrays(dies, shape, dtype=np.int32):
    return list(np.random.default_rng(dies).integers(-99, 99, (dies, *shape)).astype(dtype))


@pytest.mark.parametrize(
    ("device", "dies"), [("a2", 1), ("a2", 3), ("a2", 24), ("a2", 72), ("a3", 32), ("950dt", 16)]
)
def test_each_gives_what_numpy_gives(device, dies):
    given = arrays(dies, (2 * dies, 3))
    every = np.stack(given)
    expected = {
        "all_reduce": [every.sum(0)] * dies,
        "reduce_scatter": every.sum(0).reshape(dies, 2, 3),
        "all_gather": [every.reshape(-1, 3)] * dies,
        "all_to_all": every.reshape(dies, dies, 2, 3).swapaxes(0, 1).reshape(every.shape),
        "broadcast": [given[0]] * dies,
    }
    for op, outputs in expected.items():
        found = np.stack(sim.simulate(op, given, device=device).outputs)
        np.testing.assert_array_equal(found, np.array(outputs, np.int32), op, strict=True)


def test_a_send_leaves_the_first_dies_array_on_both():
    given = arrays(2, (5,))
    np.testing.assert_array_equal(sim.simulate("send", given).outputs, [given[0]] * 2)


# From 2,048 on fp16 holds only even numbers, and a tie goes to the multiple of 4. So a 1 that is
# added to 2,048 alone is lost, and two that have met before are kept. Die 0 owns the share.
@pytest.mark.parametrize(
    ("algorithm", "terms", "total"),
    [
        ("direct", (2048, 1, 1, 0), 2048),  # ((a + b) + c) + d
        ("direct", (1, 1, 2048, 0), 2050),
        ("ring", (2048, 1, 1, 0), 2050),  # ((b + c) + d) + a
        ("ring", (1, 1, 0, 2048), 2048),
        ("halving", (2048, 1, 0, 1), 2050),  # (a + c) + (b + d)
        ("halving", (2048, 0, 1, 1), 2048),
        ("nhr", (2048, 0, 1, 1), 2050),  # (a + b) + (c + d)
        ("nhr", (2048, 1, 0, 1), 2048),
    ],
)
def test_a_sum_is_rounded_in_its_algorithms_order(tmp_path, algorithm, terms, total):
    (tmp_path / "s.toml").write_text(f'extends = "a2"\nlevels.server.algorithm = "{algorithm}"')
    given = [np.full(4, x, np.float16) for x in terms]
    assert sim.simulate("reduce_scatter", given, system=tmp_path / "s.toml").outputs[0] == [total]


@pytest.mark.parametrize(
    ("op", "ones", "total"),
    [
        ("all_reduce", (9, 10), 2050),  # They meet inside the second server.
        ("all_reduce", (1, 9), 2048),
        ("reduce_scatter", (9, 10), 2048),  # A small one begins across the servers.
        ("reduce_scatter", (1, 9), 2050),
    ],
)
def test_a_sum_goes_level_by_level(op, ones, total):
    given = np.zeros((16, 16), np.float16)
    given[0], given[list(ones)] = 2048, 1
    assert sim.simulate(op, list(given)).outputs[0][0] == total


def test_tokens_reach_their_experts_and_come_back_weighted():
    x = [np.array([[1], [2]], np.float32), np.array([[3], [4]], np.float32)]
    chosen = [np.array([[3, 0], [1, 0]], np.int32), np.array([[0, 2], [1, 3]], np.int32)]
    held = sim.simulate("moe_dispatch", x, chosen, experts=4).outputs
    assert [rows.ravel().tolist() for rows in held] == [[1, 2, 3, 2, 4], [3, 1, 4]]
    # Expert e multiplies by 10 to the e.
    worked = [
        held[0] * np.float32([[1, 1, 1, 10, 10]]).T,
        held[1] * np.float32([[100, 1e3, 1e3]]).T,
    ]
    weights = [np.array([[1, 2], [3, 4]], np.float32)] * 2
    back = sim.simulate("moe_combine", worked, chosen, weights, experts=4).outputs
    assert np.ravel(back).tolist() == [1000 + 2, 60 + 8, 3 + 600, 120 + 16000]


X, IDS = sim.spec((6, 8), "fp16"), sim.spec((6, 2), "int32")


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "named"),
    [
        ("all_reduce", [X], {}, "needs dies"),
        ("all_reduce", [X], {"dies": 0}, "dies"),
        ("all_reduce", [X], {"dies": 2, "tile": (8,)}, "Leave tile out"),
        ("all_reduce", [X], {"dies": 1 << 17}, "spans 131,072 dies"),
        ("all_reduce", [X], {"dies": 2, "system": "a4"}, "unknown system"),
        ("all_reduce", [sim.spec(8, "bool")], {"dies": 2}, "does not take bool"),
        ("all_reduce", [[]], {}, "an array for each die"),
        ("all_reduce", [arrays(2, (4,))], {"dies": 3}, "2 arrays for 3 dies"),
        ("all_reduce", [arrays(1, (4,)) + arrays(1, (5,))], {}, "on die 1"),
        ("all_gather", [sim.spec(1 << 32, "fp32")], {"dies": 8}, "do not fit a die"),
        ("reduce_scatter", [X], {"dies": 4}, r"Pad it to\s+8"),
        ("send", [X], {"dies": 3}, "joins 2 dies"),
        ("moe_dispatch", [X, IDS], {"dies": 4, "experts": 6}, "cannot share 6 experts"),
        ("moe_dispatch", [arrays(2, (6, 8)), arrays(2, (6, 2))], {"experts": 4}, "from 0 to 3"),
        ("add", [X, X], {"system": "a3"}, "runs on one die"),
    ],
)
def test_a_bad_call_is_refused_by_name(op, operands, keywords, named):
    with pytest.raises((sim.InputError, sim.RuleError), match=named):
        sim.simulate(op, *operands, **keywords)


@pytest.mark.parametrize(("dies", "there_us", "back_us"), [(8, 132, 126), (32, 153, 151)])
def test_the_fused_kernels_take_what_sgl_kernel_npu_measured(dies, there_us, back_us):
    chosen, how = sim.spec((128, 8), "int32"), {"dies": dies, "experts": 256, "device": "a3"}
    there = sim.simulate("moe_dispatch", sim.spec((128, 7168), "int8"), chosen, **how)
    rows, weights = sim.spec((1024, 7168), "bf16"), sim.spec((128, 8), "fp32")
    back = sim.simulate("moe_combine", rows, chosen, weights, **how)
    assert (there.time_us, back.time_us) == pytest.approx((there_us, back_us), rel=0.05)
