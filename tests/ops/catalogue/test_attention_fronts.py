"""What makes the queries and keys of DeepSeek's attention: MLA's prolog, and the compressor."""

import ml_dtypes
import numpy as np
import pytest

import ascendsim as sim

EVERY_WAY = pytest.mark.parametrize(
    ("device", "exact"), [("a2", False), ("a2", True), ("950dt", False), ("950dt", True)]
)


def normal(*shape, seed=0, size=1.0):
    return (size * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float16)


def rms_norm(x, gamma):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma


def prolog_operands(tokens=5, hidden=48, heads=3):
    angles = np.tile(normal(tokens, 8), 2)
    weights = (hidden, 32), (32, heads * (16 + 16)), (heads, 16, 24), (hidden, 24 + 16)
    return [
        normal(tokens, hidden), *(normal(*shape, size=0.2) for shape in weights),
        1 + normal(32, size=0.2), 1 + normal(24, size=0.2), np.cos(angles), np.sin(angles),
    ]  # fmt: skip


def prolog(*operands):
    x, w_dq, w_uq_qr, w_uk, w_dkv_kr, gamma_q, gamma_kv, cos, sin = map(np.float64, operands)

    def turned(y, angle):
        z = (y[..., ::2] + 1j * y[..., 1::2]) * angle
        return np.concatenate([z.real, z.imag], -1)

    q = (rms_norm(x @ w_dq, gamma_q) @ w_uq_qr).reshape(len(x), len(w_uk), -1)
    kv, angle = x @ w_dkv_kr, (cos + 1j * sin)[:, :8]
    return (
        np.einsum("tnd,ndc->tnc", q[..., :16], w_uk), turned(q[..., 16:], angle[:, None]),
        rms_norm(kv[:, :24], gamma_kv), turned(kv[:, 24:], angle),
    )  # fmt: skip


def assert_near(result, expected, atol):
    for found, wanted in zip(result.outputs, expected, strict=True):
        assert found.shape == wanted.shape
        np.testing.assert_allclose(found.astype(np.float64), wanted, atol=atol)


@EVERY_WAY
def test_the_prolog_gives_absorbed_queries_and_latent_keys(device, exact):
    operands = prolog_operands()
    result = sim.simulate("mla_prolog", *operands, device=device, exact=exact)
    assert_near(result, prolog(*operands), 6e-3)


@pytest.mark.parametrize(
    ("device", "codes", "atol"),
    [("a2", np.int8, 0.04), ("950dt", ml_dtypes.float8_e4m3fn, 0.15)],
)
def test_the_prolog_takes_quantised_weights(device, codes, atol):
    """The tolerance is that of quantising the normalised low-rank queries."""
    operands, scales = prolog_operands(), {}
    meant = list(operands)
    for place, name in ((0, "x_scale"), (1, "dq_scale"), (2, "uq_qr_scale"), (4, "dkv_kr_scale")):
        scale = np.abs(operands[place]).max(int(place == 0), keepdims=True).astype(np.float32) / 127
        operands[place] = np.rint(operands[place] / scale).astype(codes)
        meant[place], scales[name] = operands[place].astype(np.float32) * scale, scale.ravel()
    result = sim.simulate("mla_prolog", *operands, **scales, device=device)
    assert_near(result, prolog(*meant), atol)


@EVERY_WAY
@pytest.mark.parametrize(
    ("tokens", "ratio", "series"), [(18, 4, 2), (4, 4, 2), (19, 8, 1), (3, 4, 2)]
)
def test_the_compressor_pools_each_group(tokens, ratio, series, device, exact):
    x, gamma, bias = normal(2, tokens, 48), 1 + normal(16, size=0.2), normal(ratio, series * 16)
    w_kv, w_gate = (normal(series * 16, 48, seed=n, size=0.2) for n in (1, 2))
    result = sim.simulate(
        "compressor", x, w_kv, w_gate, bias, gamma, ratio=ratio, device=device, exact=exact
    )
    values, gates = (x.astype(np.float64) @ w.T.astype(np.float64) for w in (w_kv, w_gate))
    weights, keys = np.exp(gates + bias[np.arange(tokens) % ratio]), []
    for start in range(0, tokens - ratio + 1, ratio):
        parts = [np.s_[:, start : start + ratio, -16:]]
        parts += [np.s_[:, start - ratio : start, :16]] if series == 2 and start else []
        total = sum(weights[at].sum(1) for at in parts)
        keys.append(rms_norm(sum((weights * values)[at].sum(1) for at in parts) / total, gamma))
    state = [y[:, -(series * ratio + tokens % ratio) :] for y in (values, gates)]
    assert_near(result, [np.stack(keys, 1), *state] if keys else state, 3e-3)


@pytest.mark.parametrize(
    ("place", "wrong", "message"),
    [
        (2, normal(32, 90), r"Make N\*\(D\+R\) 96"),
        (7, normal(4, 16), "Make T 5"),
        (1, np.ones((48, 32), np.int8), "Quantise all of them or none"),
    ],
)
def test_a_bad_prolog_is_explained(place, wrong, message):
    operands = prolog_operands()
    operands[place] = wrong
    with pytest.raises(sim.SimError, match=message):
        sim.simulate("mla_prolog", *operands)


def test_a_bad_compressor_is_explained():
    x, w = normal(1, 8, 16), normal(48, 16)
    with pytest.raises(sim.SimError, match="or twice as many"):
        sim.simulate("compressor", x, w, w, normal(4, 48), normal(16), ratio=4)
    with pytest.raises(sim.SimError, match="Make ratio 2"):
        sim.simulate("compressor", x, w, w, normal(4, 48), normal(48), ratio=2)
