"""ascendsim.paddle against results computed by Paddle 3.3.1."""

import copy
import math
import operator
import re

import numpy as np
import pytest
from support import PRODUCTS, json_lines, recorded_array

import ascendsim as sim
from ascendsim import paddle
from ascendsim.configs.dtypes import DType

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


def filled(shape, dtype="float32"):
    """The operand `T(shape, dtype)` of the recorded calls."""
    k = np.arange(math.prod(shape))
    values = ((k * 5 + 2) % 7 + 1) * np.where((k % 3 == 1) & (dtype != "uint8"), -1, 1)
    values = k % 3 != 1 if dtype == "bool" else values / 2 if "float" in dtype else values
    return paddle.to_tensor(values.reshape(shape), dtype)


def run(call):
    names = {"T": filled, "np": np, "nan": math.nan, "inf": math.inf, "x": filled([2, 3])}
    return eval(call, vars(paddle) | names | {"paddle": paddle})


def refusal(call):
    with pytest.raises(sim.InputError) as caught:
        run(call)
    assert not re.search("PyPTO|tile|page|_trans|cannot run", str(caught.value)), call
    return str(caught.value)


@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_recorded_edges(device):
    for case in json_lines("paddle_edges.jsonl"):
        call = case["call"]
        with sim.profile(device=device, strict=True, inplace=device == "a2") as profile:
            if case.get("refused"):
                refusal(call)
                continue
            actual = run(call).numpy()
        assert (actual.dtype.name, list(actual.shape)) == (case["dtype"], case["shape"]), call
        if "float" in case["dtype"]:
            tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 8e-3}[case["dtype"]]
            expected = np.array(case["values"], float)
            np.testing.assert_allclose(
                actual.astype(float).ravel(), expected, tolerance, tolerance, err_msg=call
            )
        else:
            assert actual.ravel().tolist() == case["values"], call
        assert actual.size or not profile.results, call


@pytest.mark.parametrize(
    ("call", "ops"),
    [
        ("T([2, 0]) @ T([0, 3])", ["full"]),
        ("matmul(T([0, 2], 'float16'), T([0, 3]), True, alpha=2)", ["full"]),
        ("reduce_sum(T([0, 3], 'int32'), 0)", ["full"]),
        ("reduce_mean(T([0]))", ["full"]),
        ("T([0, 2]) @ T([2, 3], 'float16')", []),
        ("elementwise_add(T([0, 1]), T([3], 'float16'), act='gelu')", []),
        ("elementwise_mul(T([2, 0]), T([2]), axis=0)", []),
        ("sum([T([0])] * 20)", []),
    ],
)
def test_what_an_empty_operand_launches(call, ops):
    with sim.profile() as profile:
        run(call)
    assert [result.op for result in profile.results] == ops


@pytest.mark.parametrize("device", ["a2", "950pr"])
@pytest.mark.parametrize("dtype", [x for x in DType if not x.is_low_precision])
def test_every_dtype_runs_where_paddle_has_no_cpu_kernel(device, dtype):
    a = np.array([[1, 2, 3], [3, 1, 2]]).astype(dtype.numpy)
    x, wide = paddle.to_tensor(a), a.astype(float)
    logic = (lambda v: v != 0) if dtype == "bool" else (lambda v: v)
    with sim.profile(device=device, strict=True):
        pairs = [
            (paddle.abs(x), wide), (paddle.round(x), wide), (paddle.ceil(x), wide), (paddle.floor(x), wide),
            (paddle.square(x), wide**2), (x * x, wide**2), (x**x, wide**wide), (x**2, wide**2), (x - x, 0 * wide),
            (x // x, wide // wide), (x / x, wide / wide), (x < 2, wide < 2), (a.T @ x, wide.T @ wide),
            (paddle.sum([x, x]), logic(2 * wide)), (paddle.elementwise_max(x, 2), np.maximum(wide, 2)),
            (paddle.elementwise_min(x, x, act="relu"), wide), (paddle.reduce_sum(x), wide.sum()),
            (paddle.reduce_prod(x), wide.prod()), (paddle.reduce_mean(x, 1), wide.mean(1)),
            (paddle.reduce_min(x, 0), wide.min(0)), (paddle.reduce_max(x, 0), wide.max(0)),
            (paddle.reduce_prod(filled([0], dtype.numpy_name)), 1), (-(-x), wide),  # noqa: B002
        ]  # fmt: skip
        for act in ("sigmoid", "tanh", "gelu", "silu", "exp", "sqrt"):
            assert np.all(paddle.elementwise_mul(x, x, act=act).numpy() > 0.5)
    for number, (actual, expected) in enumerate(pairs):
        np.testing.assert_array_equal(actual.numpy().astype(float), expected, str(number))


@pytest.mark.parametrize("rank", [8, 9])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_the_highest_ranks(rank, dtype):
    x, y = filled([2] * rank, dtype), filled([2, 1] * 3 + [2, 2], dtype)
    a, b, odd = x.numpy(), y.numpy(), tuple(range(1, rank, 2))
    np.testing.assert_array_equal((x @ y).numpy(), a @ b)
    np.testing.assert_array_equal((y - x).numpy(), b - a)
    np.testing.assert_array_equal(
        paddle.reduce_sum(x, odd, True).numpy(), a.sum(odd, keepdims=True)
    )
    assert paddle.reduce_sum(filled([2] * (rank - 1) + [0]), -1, True).ndim == rank


def test_a_device_that_is_too_small_is_an_input_error(tmp_path):
    (tmp_path / "small.toml").write_text('extends = "a2"\n[memory]\nhbm_bytes = 1048576\n')
    with sim.profile(device=tmp_path / "small.toml"), pytest.raises(sim.InputError, match="HBM"):
        filled([1024, 1]) + filled([1024])


@pytest.mark.parametrize(
    ("call", "mend"),
    [
        *((call, r"paddle\.sum\(\[x, y\]\).*reduce_sum") for call in ("sum(x, x)", "sum(x, 0)", "sum(x, axis=0)", "sum()")),
        ("reduce_sum(x, axis=0)", "Use dim"),
        ("reduce_max(x, keepdim=True)", "Use keep_dim"),
        ("reduce_mean(x=x)", "Use input"),
        ("reduce_sum(x, dtype='float16')", "astype"),
        ("reduce_sum(x, 0, 'float16')", "keep_dim must be"),
        ("round(x, 2)", "no decimals"),
        ("round(x, decimals=2)", "no decimals"),
        ("exp(x, out=x)", r"exp\(x, name=None\)"),
        ("matmul(x, x, False, True, 'product')", "alpha"),
        ("matmul(x, x, 'no')", "transpose_x"),
        ("x[0]", "NumPy"),
        ("x % 2", "NumPy"),
        ("(x < 1) & (x > 0)", "NumPy"),
        ("x + None", "cannot make a tensor"),
        ("x.item(9)", "no element"),
    ],
)  # fmt: skip
def test_a_call_in_todays_paddle_names_its_mend(call, mend):
    assert re.search(mend, refusal(call))


@pytest.mark.parametrize(
    ("call", "mend"),
    [("x.sum()", "reduce_sum"), ("paddle.mean(x)", "reduce_mean"), ("paddle.add_n", r"sum\(\[")],
)
def test_a_name_of_todays_paddle_names_its_mend(call, mend):
    with pytest.raises(AttributeError, match=mend):
        run(call)


def test_sum_of_a_bare_tensor_warns_at_the_caller():
    x = paddle.to_tensor([1.0, 2.0])
    with pytest.warns(UserWarning, match="fluid.*reduce_sum") as caught:
        assert paddle.sum(x).tolist() == [1, 2]
    assert [warning.filename for warning in caught] == [__file__]
    assert paddle.sum([x]).tolist() == [1, 2]  # A warning here would fail the test.


def test_pythons_builtins_take_a_tensor():
    x, one = paddle.to_tensor([-1.5, 2.0]), paddle.to_tensor(2.5)
    assert (len(x), x.size, abs(+x).tolist(), x.item(1)) == (2, 2, [1.5, 2], 2)
    assert (int(one), f"{one:.2f}") == (2, "2.50")
    assert paddle.to_tensor([one, one]).tolist() == [2.5, 2.5]
    assert paddle.to_tensor([paddle.to_tensor(3)] * 2).tolist() == [3, 3]
    assert list(range(paddle.to_tensor(2))) == [0, 1]
    assert copy.deepcopy(x).tolist() == [-1.5, 2]


def test_a_divisor_beyond_fp16_is_infinite_as_in_paddle():
    assert (paddle.to_tensor([50000.0], "float16") / 100_000).tolist() == [0]


def test_an_exponent_beyond_the_dtype_keeps_its_value():
    assert (paddle.to_tensor([3, 5], "uint8") ** 300).tolist() == [3**300 % 256, 5**300 % 256]
    assert (paddle.to_tensor([3], "int8") ** 200).astype("uint8").tolist() == [3**200 % 256]


def test_specs_give_shapes_and_times_but_no_values():
    x = paddle.to_tensor(sim.spec((1 << 15, 1 << 15), "fp16"))
    with sim.profile() as profile:
        total = paddle.reduce_sum(paddle.exp(x), dim=0)
    assert total.shape == [1 << 15]
    assert profile.results[0].traffic.gm_read_bytes == 2 << 30
    with pytest.raises(sim.InputError, match="no values"):
        total.numpy()


@pytest.mark.parametrize("given", [np.ones((512, 512), np.float32), sim.spec((512, 512), "fp32")])
def test_a_fused_profile_writes_only_the_result(given):
    with sim.profile() as eager, sim.profile(fused=True) as fused:
        result = paddle.sqrt(paddle.to_tensor(given) * 3 + 1)
    assert [x.traffic.gm_write_bytes for x in eager.results] == [1 << 20] * 3
    assert [x.traffic.gm_write_bytes for x in fused.results] == [1 << 20]
    assert fused.time_us < eager.time_us
    if isinstance(given, np.ndarray):
        assert (result.numpy() == 2).all()


def test_a_fused_launch_keeps_to_the_cores_that_were_asked_for():
    def time_us(**options):
        with sim.profile(fused=True, **options) as profile:
            paddle.tanh(paddle.exp(sim.spec((2048, 2048), "fp32")))
        return profile.time_us

    assert time_us(cores=2) > 10 * time_us()


def test_a_call_finds_in_l2_what_the_one_before_it_wrote():
    with sim.profile() as profile:
        paddle.abs(paddle.abs(sim.spec((1024, 1024), "fp32")))
    assert [result.traffic.hbm_bytes for result in profile.results] == [4 << 20, 0]
