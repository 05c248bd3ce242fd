"""Every op of a kernel, on tiles that are valid only in part."""

import numpy as np
import pytest
from scipy import special

import ascendsim as sim
from ascendsim import pypto as p
from ascendsim.ops.ir.op import REGISTRY

ROWS, COLUMNS = 8, 32
WHOLE = (ROWS, COLUMNS)
PARTS = [(5, 32), (8, 20), (3, 13), (1, 1), (8, 1), (1, 2), (0, 32), (8, 0)]
_rng = np.random.default_rng(0)
X, Y = _rng.uniform(0.1, 0.9, (2, *WHOLE)).astype(np.float32)
M, N = _rng.integers(1, 9, (2, *WHOLE)).astype(np.int32)
ROW, COLUMN = Y[0].copy(), Y[:, 0].copy()
FIRST_ROWS = np.zeros(WHOLE, np.int32)
ORDER = np.arange(ROWS, dtype=np.int32) * 0


def in_a_kernel(body, operands, valid):
    """The valid part of each result. Operands of the whole shape are cut to `valid`."""
    outputs = []

    def run(targets):
        def kernel(a, b, c, first, second, third):
            p.set_vec_tile_shapes(*WHOLE)
            p.set_cube_tile_shapes([16, 16], [32, 32], [16, 16])
            given = [
                p.view(x, list(WHOLE), [0, 0], valid_shape=list(valid))
                if tuple(x.shape) == WHOLE
                else x
                for x in (a, b, c)[: len(operands)]
            ]
            results = body(*given)
            results = results if isinstance(results, tuple) else (results,)
            for result, target in zip(results, (first, second, third), strict=False):
                if target is None:
                    shape = [int(n) for n in result.valid_shape]
                    outputs.append(np.zeros(shape, result._held.dtype.numpy))
                else:
                    p.assemble(result, [0] * result.dim, target)

        with sim.profile(device="950pr"):
            p.frontend.jit(kernel)(
                *[*(x.copy() for x in operands), None, None][:3], *[*targets, None, None, None][:3]
            )

    run([])
    if all(output.size for output in outputs):
        run(list(outputs))
    return outputs


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def interleaved(x, y):
    return tuple(np.split(np.stack([x, y], -1).reshape(len(x), -1), 2, -1))


def deinterleaved(*parts):
    both = np.concatenate(parts, -1)
    end = both.shape[1] // 2 * 2
    return both[:, 0:end:2], both[:, 1:end:2]


def added_to_the_first_row(x, y):
    return np.concatenate([x[:1] + y.sum(0), x[1:]])


def online_softmax(x):
    powers = np.exp(x - x.max(0))
    return powers, x.max(0, keepdims=True), powers.sum(0, keepdims=True)


def unpack(m):
    flat = p.pack(m)
    p.set_vec_tile_shapes(ROWS * COLUMNS)
    return p.unpack(flat, p.DT_INT32)


def prelu_by_channel(x, weight):
    x = p.unsqueeze(x, 2)
    p.set_vec_tile_shapes(ROWS, COLUMNS, 8)
    return p.prelu(x, weight)


def nominal_variance(x, axis):
    """PyPTO's var and rms_norm sum the valid elements, and divide by the nominal count."""
    count = WHOLE[axis]
    return ((x - x.sum(axis, keepdims=True) / count) ** 2).sum(axis, keepdims=True) / (count - 1)


def nominal_rms_norm(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / COLUMNS + 1e-6)


UNARY = {
    "sigmoid": special.expit, "erf": special.erf, "erfc": special.erfc, "clone": np.copy,
    "neg": np.negative, "relu": np.abs, "lrelu": np.abs, "rsqrt": lambda x: x**-0.5,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "asinh": np.arcsinh,
    "atanh": np.arctanh,
    **{
        name: getattr(np, name)
        for name in ["sign", "signbit", "isfinite", "isnan", "tril", "triu", "exp", "sqrt", "log", "reciprocal", "sin", "cos", "tanh", "cosh", "abs", "ceil", "floor", "trunc", "round", "exp2", "expm1", "cbrt", "log2", "log10", "log1p", "tan", "sinh", "logical_not"]
    },
}  # fmt: skip
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "maximum": np.maximum, "minimum": np.minimum, "floor_div": np.floor_divide, "fmod": np.fmod,
    "remainder": np.remainder, "hypot": np.hypot, "atan2": np.arctan2, "eq": np.equal,
    "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "axpy_": np.add,
    "ge": np.greater_equal, "logical_and": np.logical_and, "interleave": interleaved,
    "expand_exp_dif": lambda x, y: np.exp(x - y), "deinterleave": deinterleaved,
    "copysign": np.copysign,
}  # fmt: skip
INTEGER = {
    "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor,
    "bitwise_left_shift": np.left_shift, "bitwise_right_shift": np.right_shift, "gcd": np.gcd,
    "ceil_div": lambda m, n: -(-m // n),
}  # fmt: skip

# By the op's name and a variant: the operands, the kernel's call, and NumPy's on the valid part.
CASES = {
    **{name: ([X], getattr(p, name), f) for name, f in UNARY.items()},
    **{name: ([X, Y], getattr(p, name), f) for name, f in BINARY.items()},
    **{name: ([M, N], getattr(p, name), f) for name, f in INTEGER.items()},
    "acosh": ([X + 1], p.acosh, np.arccosh),
    "bitwise_not": ([M], p.bitwise_not, np.invert),
    "cast": ([X], lambda x: p.cast(x, p.DT_FP16), lambda x: x.astype(np.float16)),
    "clip": ([X], lambda x: p.clip(x, 0.3, 0.6), lambda x: x.clip(0.3, 0.6)),
    "where": ([X > Y, X, Y], p.where, np.where),
    "add row": ([X, ROW[None]], p.add, lambda x, y: x + y[:, : x.shape[1]]),
    "add column": ([X, COLUMN[:, None]], p.add, lambda x, y: x + y[: len(x)]),
    "prelu": ([-X, ROW], p.prelu, lambda x, w: x * w[: x.shape[1]]),
    "rms_norm": ([X], p.rms_norm, nominal_rms_norm),
    "rms_norm gamma": ([X, ROW], p.rms_norm, lambda x, g: nominal_rms_norm(x) * g[: x.shape[1]]),
    "interleave with a whole tile": (
        [X, Y],
        lambda x, y: p.interleave(x, p.fillpad(y)),
        interleaved,
    ),
    "deinterleave one": ([X], p.deinterleave, deinterleaved),
    "topk": ([X], lambda x: p.topk(x, 4), lambda x: (-np.sort(-x)[:, :4], np.argsort(-x)[:, :4])),
    "argsort": ([X], p.argsort, np.argsort),
    "transpose": ([X], lambda x: p.transpose(x, 0, 1), np.transpose),
    "permute": ([X], lambda x: p.permute(x, [1, 0]), np.transpose),
    "unsqueeze": ([X], lambda x: p.unsqueeze(x, 0), lambda x: x[None]),
    "matmul": ([X, Y], lambda x, y: p.matmul(x, y, p.DT_FP32, b_trans=True), lambda x, y: x @ y.T),
    "gather": ([X, FIRST_ROWS], lambda x, i: p.gather(x, 0, i), lambda x, i: x[:1] + 0 * x),
    "index_select": ([X, ORDER], lambda x, i: p.index_select(x, 0, i), lambda x, i: x[i]),
    "experimental.online_softmax": (
        [X],
        lambda x: p.experimental.online_softmax(x, 1.0),
        online_softmax,
    ),
    "one_hot": (
        [M],
        lambda m: (p.set_vec_tile_shapes(8, 32, 16), p.one_hot(m, 16))[1],
        lambda m: np.eye(16)[m],
    ),
    "pad": ([X], lambda x: p.pad(x, (0, 8, 0, 2)), lambda x: np.pad(x, ((0, 2), (0, 8)))),
    "fillpad": (
        [X],
        p.fillpad,
        lambda x: np.pad(x, ((0, ROWS - len(x)), (0, COLUMNS - x.shape[1]))),
    ),
    "pack": ([X], p.pack, lambda x: x.ravel().view(np.uint8)),
    "unpack": ([M.astype(np.uint8)], unpack, lambda m: m.ravel()[: m.size // 4 * 4].view(np.int32)),
    "prelu rank 3": ([-X, ROW], prelu_by_channel, lambda x, w: (x * w[: x.shape[1]])[..., None]),
    "expand_clone": (
        [X],
        lambda x: p.expand_clone(p.amax(x, 0, True), list(WHOLE)),
        lambda x: np.tile(x.max(0), (ROWS, 1)),
    ),
    "atomic_add": ([X, Y], lambda x, y: (p.atomic_add(y, [0, 0], x), x)[1], np.add),
    "scatter_update": (
        [X, FIRST_ROWS[:, :1], 0 * Y],
        lambda x, i, y: p.scatter_update(x, -2, i, y),
        lambda x, i, y: np.concatenate([y[:1], x[1:]]),
    ),
    "experimental.online_softmax_update": (
        [X, ROW[None]],
        lambda x, m: p.experimental.online_softmax_update(m, m, x, m, m, x)[2],
        lambda x, m: 2 * x,
    ),
    "index_put_": (
        [X, ORDER, Y],
        lambda x, i, y: (p.index_put_(x, (i,), y, True), x)[1],
        lambda x, i, y: added_to_the_first_row(x, y),
    ),
}
for _name in ("scatter", "scatter_"):
    CASES[_name] = (
        [X, FIRST_ROWS, Y],
        lambda x, i, y, name=_name: getattr(p, name)(x, 0, i, y, reduce="add"),
        lambda x, i, y: added_to_the_first_row(x, y),
    )
for _name in ("index_add", "index_add_", "index_add_ub", "index_add__ub"):
    CASES[_name] = (
        [X, ORDER, Y],
        lambda x, i, y, name=_name: getattr(p, name)(x, 0, i, y),
        lambda x, i, y: added_to_the_first_row(x, y),
    )
for _mode, (_group, _lane) in enumerate(
    [(2, 0), (2, 1), (4, 0), (4, 1), (4, 2), (4, 3), (1, 0)], 1
):
    CASES[f"gathermask {_mode}"] = (
        [X],
        lambda x, mode=_mode: p.gathermask(x, mode),
        lambda x, g=_group, lane=_lane: x[:, lane : x.shape[1] // g * g : g],
    )
for _axis, _factors in enumerate((ROW, COLUMN)):

    def _along(factors, x, axis=_axis):
        return np.expand_dims(factors[: x.shape[1 - axis]], axis)

    for _name in ("sum", "prod", "amax", "amin", "argmax", "argmin"):
        CASES[f"{_name} {_axis}"] = (
            [X],
            lambda x, name=_name, a=_axis: getattr(p, name)(x, a, True),
            lambda x, name=_name, a=_axis: getattr(np, name)(x, a, keepdims=True),
        )
    for _name, _f in (("cumsum", np.cumsum), ("cumprod", np.cumprod), ("softmax", softmax)):
        CASES[f"{_name} {_axis}"] = (
            [X],
            lambda x, name=_name, a=_axis: getattr(p, name)(x, a),
            lambda x, f=_f, a=_axis: f(x, a),
        )
    CASES[f"var {_axis}"] = (
        [X],
        lambda x, a=_axis: p.var(x, a, keepdim=True),
        lambda x, a=_axis: nominal_variance(x, a),
    )
    CASES[f"quantize {_axis}"] = (
        [100 * X, _factors],
        lambda x, s, a=_axis: p.quantize(x, s, p.DT_INT8, a - 2),
        lambda x, s, along=_along: np.rint(x * along(s, x)),
    )
    CASES[f"dequantize {_axis}"] = (
        [M.astype(np.int8), _factors, _factors],
        lambda x, s, z, a=_axis: p.dequantize(x, s, p.DT_FP32, a - 2, z),
        lambda x, s, z, along=_along: (x - along(z, x)) * along(s, x),
    )
    CASES[f"concat {_axis}"] = (
        [X, Y],
        lambda *xs, a=_axis: p.concat(list(xs), a),
        lambda *xs, a=_axis: np.concatenate(xs, a),
    )


@pytest.mark.parametrize("name", CASES)
def test_the_valid_part_has_numpys_values(name):
    operands, body, reference = CASES[name]
    for rows, columns in PARTS:
        if "interleave" in name and name != "deinterleave one" and columns % 2:
            with pytest.raises(sim.InputError, match="multiple of 2"):
                in_a_kernel(body, operands, (rows, columns))
            continue
        if (
            name.startswith("concat")
            and rows * columns > 0
            and (rows, columns)[int(name[-1])] < WHOLE[int(name[-1])]
        ):
            with pytest.raises(
                sim.RuleError, match="concat_gap"
            ):  # PyPTO joins at nominal offsets.
                in_a_kernel(body, operands, (rows, columns))
            continue
        outputs = in_a_kernel(body, operands, (rows, columns))
        if not rows * columns and name not in ("pad", "fillpad"):
            assert not any(output.size for output in outputs)
            continue
        expected = reference(*(x[:rows, :columns] if x.shape == WHOLE else x for x in operands))
        expected = expected if isinstance(expected, tuple) else (expected,)
        for output, wanted in zip(outputs, expected, strict=True):
            if output.size or wanted.size:
                assert output.shape == wanted.shape, (rows, columns)
                tolerance = 4e-3 if output.dtype.name == "bfloat16" else 2e-5
                np.testing.assert_allclose(
                    output.astype(float), wanted, tolerance, 1e-6, err_msg=f"{rows} x {columns}"
                )


def test_every_op_that_reads_a_tensor_has_a_case():
    ops = {name for name, op in REGISTRY.items() if op.listed and op.operands and hasattr(p, name)}
    windows = {"view", "reshape", "assemble"}  # These are tested with the kernels.
    ops -= {"quant_mx", "conv", "scaled_mm"}  # They need other tiles, and have files of their own.
    assert ops - {name.split()[0] for name in CASES} == windows
