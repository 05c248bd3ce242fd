"""ascendsim.paddle against results computed by Paddle 3.3.1."""

import operator

import numpy as np
import pytest
from support import PRODUCTS, json_lines, recorded_array

import ascendsim as sim
from ascendsim import paddle

OPERATORS = {
    "elementwise_add": operator.add, "elementwise_sub": operator.sub, "elementwise_mul": operator.mul,
    "elementwise_div": operator.truediv, "elementwise_pow": operator.pow, "floor_div": operator.floordiv,
    "equal": operator.eq, "less_than": operator.lt,
}  # fmt: skip


def evaluate(case):
    tensors = [paddle.to_tensor(recorded_array(x)) for x in case["inputs"]]
    if case["scalar"] is not None:
        operands = [tensors[0], case["scalar"]][:: -1 if case.get("scalar_side") == "left" else 1]
        return OPERATORS[case["op"]](*operands)
    if case["op"] == "floor_div":
        return tensors[0] // tensors[1]
    return getattr(paddle, case["op"])(
        *([tensors] if case["op"] == "sum" else tensors), **case["attrs"]
    )


@pytest.mark.parametrize("device", PRODUCTS)
def test_golden_cases(device):
    cases = json_lines("paddle_golden.jsonl")
    assert len(cases) == 161
    for case in cases:
        with sim.profile(device=device, exact=device in ("a3", "950dt")) as profile:
            actual = evaluate(case).numpy()
        expected = recorded_array(case["expected"])
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case["id"]
        tolerance = {"fp32": 1e-5, "fp16": 2e-3}.get(case["expected"]["dtype"], 0)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=case["id"])
        assert {result.device for result in profile.results} == {sim.device(device).name}


def test_integer_matmul_runs_on_the_vector_cores():
    a, b = np.arange(12, dtype=np.int32).reshape(3, 4) + 2**24, np.int32([1, -1, 2, 3])
    with sim.profile() as profile:
        np.testing.assert_array_equal(paddle.matmul(a, b).numpy(), a @ b)
    pipes = profile.results[0].to_dict()["pipes"]
    assert pipes["CUBE"]["busy_us"] == 0 < pipes["VECTOR"]["busy_us"]


def test_scalars_on_the_left_activations_and_long_sums():
    x = paddle.to_tensor([1.0, 2.0, 4.0])
    assert (8 / x).numpy().tolist() == [8, 4, 2]
    assert (9 // x).numpy().tolist() == [9, 4, 2]
    assert paddle.elementwise_sub(x, paddle.to_tensor([2.0]), act="relu").numpy().tolist() == [
        0,
        0,
        2,
    ]
    assert paddle.sum([x] * 20).numpy().tolist() == [20, 40, 80]
    assert (paddle.reduce_sum(x) * 2).shape == []


@pytest.mark.parametrize(
    "call",
    [
        lambda: paddle.to_tensor([1], "int32") + paddle.to_tensor([1.0]),
        lambda: paddle.to_tensor([1]) // 0,
        lambda: paddle.sum([paddle.to_tensor([1.0]), paddle.to_tensor([1.0, 2.0])]),
        lambda: paddle.elementwise_add(
            paddle.to_tensor([[1.0]]), paddle.to_tensor([1.0, 2.0]), axis=2
        ),
    ],
)
def test_what_paddle_refuses(call):
    with pytest.raises(sim.SimError):
        call()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32"])
def test_integer_matmul_wraps(dtype):
    a = np.full((2, 40), 120, dtype)
    assert np.array_equal(paddle.matmul(a, a.T).numpy().astype(dtype), a @ a.T)


def test_true_division_takes_a_scalar_that_the_dtype_cannot_hold():
    quotient = paddle.to_tensor([1, 50], "int8") / 1000
    np.testing.assert_allclose(quotient.numpy(), np.float32([0.001, 0.05]), rtol=1e-6)


@pytest.mark.parametrize("use", [bool, float, lambda x: paddle.equal(x, x, cond=3)])
def test_a_misused_tensor_is_an_input_error(use):
    with pytest.raises(sim.InputError):
        use(paddle.to_tensor([1, 2]))
