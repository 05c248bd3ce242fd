"""Values of the layout, index, scan and sort ops, against NumPy and PyPTO's pages."""

import numpy as np
import pytest
from moving import CASES, assert_outputs, random_settings, stable_order
from support import json_lines, recorded_array

import ascendsim as sim

BOTH_MODES = pytest.mark.parametrize("exact", [False, True])
EXAMPLES = [x for x in json_lines("pypto_doc_examples.jsonl") if x["op"] in CASES]


@pytest.mark.parametrize("op", CASES)
def test_random_calls_match_numpy(op):
    for seed in range(14):
        rng = np.random.default_rng(seed)
        case = CASES[op](rng)
        result = sim.simulate(op, *case.operands, **random_settings(rng, op, case))
        assert_outputs(result, case.expected)
    assert op in str(result)


@pytest.mark.parametrize("op", CASES)
def test_the_tuned_tile_gives_the_same_values(op):
    case = CASES[op](np.random.default_rng(3))
    best = sim.tune(op, *case.operands, top=1, **case.keywords).best
    assert_outputs(sim.simulate(op, *case.operands, tile=best.tile, **case.keywords), case.expected)


@BOTH_MODES
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example["id"])
def test_the_pages_examples(example, exact):
    operands = [*map(recorded_array, example["inputs"]), *filter(None, [example["scalar"]])]
    result = sim.simulate(example["op"], *operands, **example["attrs"], device="950pr", exact=exact)
    expected = map(recorded_array, (example["expected"], *example.get("expected_rest", ())))
    for actual, wanted in zip(result.outputs, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, strict=True)


@BOTH_MODES
@pytest.mark.parametrize(("shape", "dim"), [((2, 70_001), 1), ((4097,), 0), ((2, 1100, 3), 1)])
def test_rows_longer_than_ub_are_merged_stably(shape, dim, exact):
    x = np.random.default_rng(0).integers(-500, 500, shape).astype(np.float32)
    result = sim.simulate("argsort", x, dim, True, exact=exact)
    assert_outputs(result, [stable_order(x, dim, True)])


@BOTH_MODES
@pytest.mark.parametrize("k", [1, 50, 4096, 5000, 20_011])
@pytest.mark.parametrize("dim", [0, 1])
def test_topk_of_long_rows_on_either_axis(dim, k, exact):
    x = np.random.default_rng(k).integers(-5000, 5000, (20_011, 2)).astype(np.float32)
    x = x.swapaxes(0, dim)
    order = stable_order(x, dim, True).take(range(k), dim)
    result = sim.simulate("topk", x, k, dim, exact=exact, force=dim == 0)
    assert_outputs(result, [np.take_along_axis(x, order, dim), order])


def test_nan_sorts_last_and_zeros_tie_but_keep_their_sign():
    x = np.array([0.0, np.nan, -0.0, -np.inf, 0.0, np.inf, -np.nan, -1e-45], np.float32)
    found, order = sim.simulate("topk", x, 8, largest=False).outputs
    assert order.tolist() == [3, 7, 0, 2, 4, 5, 1, 6]
    assert np.signbit(found[:6]).tolist() == [True, True, False, True, False, False]
    assert np.isnan(found[6:]).all()


@BOTH_MODES
def test_a_scan_longer_than_ub_carries_and_rounds_as_one_loop_would(exact):
    x = np.random.default_rng(0).random((3, 100_003), np.float32)
    assert_outputs(sim.simulate("cumsum", x, 1, exact=exact), [x.cumsum(1)])


def test_integer_sums_do_not_wrap_at_32_bits():
    x = np.full(40, 2**31 - 1, np.int32)
    assert sim.simulate("cumsum", x, 0, tile=(8,)).output[-1] == 40 * (2**31 - 1)


@BOTH_MODES
@pytest.mark.parametrize("bad", [-1, 4, 2**40])
@pytest.mark.parametrize(
    "op", ["gather", "index_select", "scatter", "index_add_", "index_put_", "scatter_update"]
)
def test_an_index_out_of_range_is_an_input_error(op, bad, exact):
    x, index = np.zeros((4, 4), np.float32), np.array([0, 1, bad, 3])
    operands = {
        "gather": (1, index[None]), "index_select": (0, index), "scatter": (1, index[None], 1.0),
        "index_add_": (1, index, x), "index_put_": ([index * 0, index], x[0]),
        "scatter_update": (-2, index[None], x),
    }[op]  # fmt: skip
    with pytest.raises(sim.SimError, match=rf"index {bad:,} is out of range.*0 to 3"):
        sim.simulate(op, x, *operands, exact=exact)


@BOTH_MODES
def test_one_index_named_by_every_core_gets_every_addition(exact):
    x, index = np.zeros((2, 8), np.int32), np.ones(500, np.int32)
    source = np.ones((500, 8), np.int32)
    result = sim.simulate("index_add_", x, 0, index, source, tile=(3, 8), exact=exact)
    assert result.output.tolist() == [[0] * 8, [500] * 8]
    assert not x.any()


def test_force_shuffles_64_bit_lanes():
    x = np.arange(32).reshape(2, 16) << 40
    assert_outputs(sim.simulate("gathermask", x, 5, force=True), [x[:, 2::4]])
    halves = sim.simulate("interleave", x, -x, force=True).outputs
    assert halves[0][0, :4].tolist() == [0, 0, 1 << 40, -1 << 40]
    assert_outputs(sim.simulate("deinterleave", *halves, force=True), [x, -x])
