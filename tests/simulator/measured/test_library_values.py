"""The values of the library's expansions against NumPy. A gradient is held to a slope."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import ascendsim as sim
from ascendsim.configs.dtypes import DType

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


X, DY, OTHER, GAMMA, BETA = normal(6, 40) * 2, normal(6, 40), normal(6, 40), *normal(2, 1, 40)
TARGET = np.array([3, 0, 39, 3, 7, 20])
IMAGES, BY_CHANNEL = normal(3, 4, 10), normal(3, 1, 4, 1)
CHANNEL = 0, 2


def ours(op, /, *operands, **keywords):
    copies = (x.copy() for x in operands)
    return sim.simulate(op, *copies, force=True, **keywords).outputs


def assert_all_close(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, np.reshape(y, x.shape), 1e-3, 1e-3)


def slope(function, x, dy):
    """Of sum(function(x) * dy), by central differences."""
    x, steps = np.float64(x), np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    rises = [((function(x + step) - function(x - step)) * dy).sum() for step in steps]
    return np.reshape(rises, x.shape) / 2e-6


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def hard_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


def swiglu(x):
    gate, up = np.split(x, 2, -1)
    return gate * sigmoid(gate) * up


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def softmax(x):
    return np.exp(log_softmax(x))


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def standardised(x, axes=-1):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-6)


def picked_mean(x):
    return -x[np.arange(len(x)), TARGET].mean()


@pytest.mark.parametrize(("op", "operands", "keywords", "wanted"), [
    ("hard_sigmoid", [X], {}, [np.clip(X + 3, 0, 6) / 6]),
    ("hard_swish", [X], {}, [hard_swish(X)]),
    ("softplus", [X * 30], {}, [np.logaddexp(0, X * 30)]),
    ("mish", [X], {}, [X * np.tanh(np.logaddexp(0, X))]),
    ("geglu", [X], {"dim": 1}, [gelu(X[:, :20]) * X[:, 20:]]),
    ("scalar_power", [X], {}, [X * X]),
    ("log_softmax", [X], {"dim": 1}, [log_softmax(X)]),
    ("masked_softmax", [X, DY[0] > 0], {}, [softmax(np.where(DY[0] > 0, -np.inf, X))]),
    ("nll_loss", [X, TARGET], {}, [picked_mean(X)]),
    ("cross_entropy", [X, TARGET], {}, [picked_mean(log_softmax(X)), log_softmax(X)]),
    ("dot", [X[0], OTHER[0]], {}, [X[:1] @ OTHER[0]]),
    ("vector_norm", [X], {"dim": (1,)}, [np.linalg.norm(X, axis=1)]),
    ("add_layer_norm", [X, OTHER, GAMMA, BETA], {}, [standardised(X + OTHER) * GAMMA + BETA, X + OTHER]),
    ("add_rms_norm_cast", [X, OTHER, GAMMA], {}, [*[rms_norm(X + OTHER) * GAMMA] * 2, X + OTHER]),
    ("batch_norm", [IMAGES, *BY_CHANNEL[:2]], {}, [IMAGES * BY_CHANNEL[0] + BY_CHANNEL[1]]),
    ("channel_moments", [IMAGES], {}, [IMAGES.mean(CHANNEL), (IMAGES**2).mean(CHANNEL)]),
    ("batch_norm_training", [IMAGES, *BY_CHANNEL[:2]], {}, [standardised(IMAGES, CHANNEL) * BY_CHANNEL[0] + BY_CHANNEL[1]]),
    ("group_norm_silu", [IMAGES], {"groups": 2}, [(lambda y: y * sigmoid(y))(standardised(IMAGES.reshape(6, 20)))]),
    ("add_combined", [X, DY * 1000, OTHER], {"combine": "mul"}, [X + DY * OTHER]),
    ("add_combined", [X, DY * 1000, OTHER], {"combine": "div"}, [X + DY / OTHER]),
    ("lerp", [X, OTHER, GAMMA], {}, [X + GAMMA * (OTHER - X)]),
    ("lerp", [X, OTHER], {}, [X + 0.1 * (OTHER - X)]),
    ("momentum_step", [X, OTHER * 1000, DY * 1000], {}, [X - 0.9 * OTHER - DY, 900 * OTHER + 1000 * DY]),
    ("dequant", [np.int8(X * 9), GAMMA], {"out_dtype": DType.FP32}, [np.int8(X * 9) * GAMMA]),
    ("static_quant", [X * 50, GAMMA, BETA], {}, [np.clip(np.rint(X * 50 * GAMMA + BETA), -128, 127)]),
    ("window_copy", [X], {"shape": (2, 9)}, [X[:2, :9]]),
    ("split_copy", [X], {"dim": 1, "sizes": (8, 32)}, np.split(X, [8], 1)),
    ("change_format", [IMAGES], {"perm": (0, 2, 1)}, [IMAGES.transpose(0, 2, 1)]),
    ("cache_tokens", [np.arange(6)[::-1], X, DY], {}, [X[::-1], DY[::-1]]),
], ids=lambda x: x if isinstance(x, str) else "")  # fmt: skip
def test_an_expansion_computes_its_op(op, operands, keywords, wanted):
    assert_all_close(ours(op, *operands, **keywords), wanted)


@pytest.mark.parametrize(("op", "function", "reads_result", "keywords"), [
    ("relu_grad", lambda x: np.maximum(x, 0), False, {}),
    ("sigmoid_grad", sigmoid, True, {}),
    ("tanh_grad", np.tanh, True, {}),
    ("gelu_grad", gelu, False, {}),
    ("hard_swish_grad", hard_swish, False, {}),
    ("swiglu_grad", swiglu, False, {"dim": 1}),
    ("softmax_grad", softmax, True, {"dim": 1}),
    ("log_softmax_grad", log_softmax, True, {"dim": 1}),
    ("rms_norm_grad", rms_norm, False, {}),
    ("layer_norm_grad", standardised, False, {}),
])  # fmt: skip
def test_a_gradient_is_the_slope(op, function, reads_result, keywords):
    y = np.float32(function(X))
    dy = DY[:, : y.shape[1]]
    assert_all_close(ours(op, dy, y if reads_result else X, **keywords), [slope(function, X, dy)])


@pytest.mark.parametrize(
    ("op", "norm"), [("rms_norm_grad", rms_norm), ("layer_norm_grad", standardised)]
)
def test_a_norms_gradient_includes_its_weights(op, norm):
    wanted = [slope(lambda x: norm(x) * GAMMA, X, DY), (DY * norm(X)).sum(0), DY.sum(0)]
    assert_all_close(ours(op, DY, X, GAMMA), wanted[: 2 + (norm is standardised)])


def test_batch_norms_gradient_is_the_same_in_one_kernel_or_two():
    dy, gamma, count = normal(*IMAGES.shape), BY_CHANNEL[0], IMAGES[:, 0].size
    wanted = [slope(lambda x: standardised(x, CHANNEL) * gamma, IMAGES, dy)]
    assert_all_close(ours("batch_norm_grad", dy, IMAGES, gamma), wanted)
    mean, factor = IMAGES.mean(CHANNEL, keepdims=True), 1 / IMAGES.std(CHANNEL, keepdims=True)
    of_gamma, of_beta = ours("batch_norm_sums", dy, IMAGES, mean, factor)
    of_x = -gamma * factor**2 * of_gamma / count
    shift = -gamma * factor * of_beta / count - of_x * mean
    assert_all_close(ours("batch_norm_slopes", dy, IMAGES, gamma * factor, of_x, shift), wanted)


def test_the_gradient_of_a_loss_is_its_slope():
    found = ours("nll_loss_grad", TARGET, classes=40, dtype=DType.FP32)
    assert_all_close(found, [slope(picked_mean, X, 1)])
    found = ours("cross_entropy_grad", log_softmax(X), TARGET)
    assert_all_close(found, [slope(lambda x: picked_mean(log_softmax(x)), X, 1)])


def test_an_embeddings_gradient_adds_up_repeated_rows():
    found = ours("embedding_grad", DY, TARGET, rows=41, cleared=False)
    assert_all_close(found, [np.eye(41)[TARGET].T @ DY])


def test_adamw_takes_torchs_first_step():
    m, v = 0.9 * OTHER + 0.1 * DY, 0.999 * X**2 + 0.001 * DY**2
    step = 1e-3 * (m / 0.1) / (np.sqrt(v / 0.001) + 1e-8)
    weights, *moments = ours("adamw", X, OTHER, X**2, DY)
    assert_all_close(moments, [m, v])
    np.testing.assert_allclose(weights, np.float64(X) * (1 - 1e-5) - step, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("kind", "reduce", "padding"), [("max", np.max, -np.inf), ("avg", np.mean, 0)]
)
def test_a_pool_and_its_gradient(kind, reduce, padding):
    def windows(x):  # As [taps..., planes, windows..., channels].
        padded = np.pad(x, ((0, 0), (1, 1), (0, 1), (0, 0)), constant_values=padding)
        return np.moveaxis(sliding_window_view(padded, (3, 2), (1, 2))[:, ::2], (4, 5), (0, 1))

    x, how = normal(2, 6, 5, 4), {"kernel": (3, 2), "strides": (2, 1), "paddings": (1, 1, 0, 1)}
    y = reduce(windows(x), (0, 1))
    assert_all_close(ours(f"{kind}_pool", x, **how), [y])
    dy, mask = normal(*y.shape), [windows(x) == y] * (kind == "max")
    wanted = slope(lambda x: reduce(windows(x), (0, 1)), x, dy)
    assert_all_close(ours(f"{kind}_pool_grad", dy, *mask, shape=x.shape, **how), [wanted])


def test_resampling_weighs_its_taps():
    places, weights = np.int32(RNG.integers(0, 6, (9, 4))), normal(9, 4)
    matrix = (np.eye(6)[places] * weights[..., None]).sum(1)
    assert_all_close(ours("resample", X, places, weights), [matrix @ X])


@pytest.mark.parametrize(("score", "bias"), [(softmax, []), (sigmoid, [GAMMA[0]])])
def test_gating_weighs_the_best_experts(score, bias):
    chosen = np.argsort(-(score(X) + sum(bias)))[:, :4]
    weights = np.take_along_axis(score(X), chosen, 1)
    found = ours("moe_gating", X, *bias, k=4, score=score.__name__)
    assert_all_close(found, [weights / weights.sum(1, keepdims=True), chosen])


def test_tokens_go_to_their_experts_and_back():
    chosen, weights = np.int32(RNG.permutation(12).reshape(6, 2)), normal(6, 2)
    rows, order = ours("moe_permute", X, chosen, routed=12)
    assert_all_close([rows, order], [X[np.argsort(chosen, None) // 2], np.argsort(chosen, None)])
    rows = rows * np.arange(12, dtype=np.float32)[:, None]  # Each expert multiplies by its number.
    wanted = [X * (weights * chosen).sum(1, keepdims=True)]
    assert_all_close(ours("moe_unpermute", rows, chosen, weights), wanted)
    assert_all_close(
        ours("moe_unpermute_few", rows, order // 2, weights.flat[order], tokens=6), wanted
    )

    def combined(rows, weights):
        return (rows[chosen] * weights[..., None]).sum(1)

    slopes = (
        slope(lambda x: combined(x, weights), rows, DY),
        slope(lambda w: combined(rows, w), weights, DY),
    )
    assert_all_close(ours("moe_unpermute_grad", DY, rows, chosen, weights), slopes)


SUMS, CODES, WEIGHTS = np.int32(X * 100), np.int8(X * 9), np.int8(normal(2, 40, 40) * 9)
PRODUCTS = np.concatenate([np.int32(CODES[:2]) @ WEIGHTS[0], np.int32(CODES[2:]) @ WEIGHTS[1]])
SCALE, BY_TOKEN = GAMMA / 100, normal(6, 1)


@pytest.mark.parametrize(("op", "operands", "keywords", "wanted"), [
    ("rms_norm_quant", [X, GAMMA, OTHER], {}, rms_norm(X + OTHER) * GAMMA),
    ("swiglu_quant", [X], {}, swiglu(X)),
    ("swiglu_quant", [SUMS, SCALE, BY_TOKEN], {}, swiglu(SUMS * SCALE * BY_TOKEN)),
    ("grouped_swiglu_quant", [CODES, WEIGHTS, SCALE[0] / 9, BY_TOKEN], {"group_sizes": (2, 4)}, swiglu(PRODUCTS * SCALE / 9 * BY_TOKEN)),
    ("moe_permute_quant", [X, np.int32([[5], [4], [3], [2], [1], [0]])], {"routed": 4}, X[:1:-1]),
], ids=lambda x: x if isinstance(x, str) else "")  # fmt: skip
def test_codes_times_scales_are_within_half_a_step(op, operands, keywords, wanted):
    codes, scales, *_ = ours(op, *operands, **keywords)
    step = abs(wanted).max(1, keepdims=True) / 127
    assert (abs(codes * scales.reshape(-1, 1) - wanted) <= 0.51 * step).all()
