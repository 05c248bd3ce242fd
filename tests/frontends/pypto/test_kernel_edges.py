"""Kernels at their edges: partly valid tensors, aliases, rarer names and where errors point."""

import sys

import numpy as np
import pytest

import ascendsim as sim
from ascendsim import pypto as p
from ascendsim.configs.errors import InputError, SimError

F = p.DT_FP32


def ramp(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


X = ramp(4, 8)


def run(body, *inputs, shape=(4, 8), tile=(4, 8), **options):
    """Gives the output, which starts as zeros, and the codes of the traps."""

    def kernel(a, b, c, out):
        p.set_vec_tile_shapes(*tile)
        result = body(*(a, b, c)[: len(inputs)], out)
        if result is not None:
            out[:] = result

    out = np.zeros(shape, np.float32)
    with sim.profile(**options) as profile:
        p.frontend.jit(kernel)(*(*inputs, None, None, None)[:3], out)
    findings = profile.results[0].to_dict()["findings"]
    return out, {f["code"] for f in findings} & TRAPS


TRAPS = {"unwritten_read", "write_past_end", "concat_gap", "carried_value_shrinks"}


def gives(expected, body, *inputs, traps=(), **options):
    out, found = run(body, *inputs, shape=expected.shape, **options)
    np.testing.assert_array_equal(out, expected)
    assert found == set(traps)


@pytest.mark.parametrize("exact", [False, True])
def test_a_sum_over_the_gaps_in_a_reshaped_partial_view_is_refused(exact):
    def body(x, out):
        return p.sum(p.reshape(p.view(x, [2, 4, 8], [0, 0, 0]), [8, 8]), 0, True)

    x = ramp(2, 3, 8)
    with pytest.raises(sim.RuleError, match="unwritten_read"):
        run(body, x, shape=(1, 8), exact=exact)
    gives(x.sum((0, 1))[None], body, x, traps=["unwritten_read"], exact=exact, force=True)


def test_a_write_through_a_reshape_arrives_or_is_refused():
    def strided(x, out):
        p.reshape(out[:, 0:4], [16], inplace=True)[:] = p.reshape(x[0:2], [16])

    def partial(x, out):
        p.reshape(out, [8, 4], valid_shape=[4, 4], inplace=True)[0:, 0:] = p.reshape(x[:2], [4, 4])

    with pytest.raises(InputError, match="would be lost"):
        run(strided, X)
    gives(X * (np.arange(4) < 2)[:, None], partial, X)


def test_a_write_extends_the_valid_part_of_a_temporary():
    def body(x, out):
        t = p.tensor([4, 8], F)
        t[:] = p.view(x, [4, 8], [2, 0]) + 0.0
        t[1:, 0:] = x[1:] + 0.0
        return t

    gives(X[[2, 1, 2, 3]], body, X)


@pytest.mark.parametrize(
    ("a", "b", "quotient", "rest"),
    [(7, 2, 3, 1), (-7, 2, -3, -1), (7, -2, -3, 1), (-7, -2, 3, -1), (0, -2, 0, 0)],
)
def test_symbolic_scalars_divide_toward_zero(a, b, quotient, rest):
    for x, y in ((p.symbolic_scalar(a), b), (a, p.symbolic_scalar(b))):
        assert (int(x / y), int(x // y), int(x % y)) == (quotient, quotient, rest)


def test_concat_keeps_what_is_valid():
    def joined(*starts):
        return lambda x, out: p.concat([p.view(x, [4, 8], [at, 0]) for at in starts], 0)

    gives(np.vstack([X, 0 * X]), joined(0, 4), X)
    gives(np.vstack([X, X[2:], 0 * X[2:]]), joined(0, 2), X)
    with pytest.raises(sim.RuleError, match="concat_gap"):
        run(joined(2, 0), X, shape=(8, 8))


def test_a_carried_value_that_shrinks_is_refused():
    def summing(prepare):
        def body(x, out):
            acc = p.zeros([4, 8], F)
            for i in p.loop(0, x.shape[0], 4):
                acc[:] = acc * 1.0 + prepare(p.view(x, [4, 8], [i, 0]))
            return acc

        return body

    def reusing(x, out):
        t = p.tensor([4, 8], F)
        for i in p.loop(0, 6, 4):
            t[:] = p.view(x, [4, 8], [i, 0]) + 0.0
            out[i:, :] = t

    x = ramp(6, 8)
    with pytest.raises(sim.RuleError, match="carried_value_shrinks"):
        run(summing(lambda t: t), x)
    gives(x[:4] + np.vstack([x[4:], 0 * x[4:]]), summing(p.fillpad), x)
    gives(x[:2], summing(lambda t: t), x[:2])
    gives(x, reusing, x)


def test_an_annotation_with_a_status_covers_the_leading_axes():
    @p.frontend.jit
    def kernel(x: p.Tensor([p.DYNAMIC, 4], F), out):
        p.set_vec_tile_shapes(1, 4, 8)
        out[:] = x + 1.0

    x, out = ramp(2, 4, 8), np.zeros((2, 4, 8), np.float32)
    kernel(x, out)
    np.testing.assert_array_equal(out, x + 1)
    for wrong in (ramp(8), ramp(2, 3, 8)):
        with pytest.raises(InputError, match="annotated"):
            kernel(wrong, out)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x, out: p.full([4, 8], -sys.float_info.max, F), X - np.inf),
        (lambda x, out: p.where(p.greater(x, 9.0), x, 0.0), X * (X > 9)),
        (lambda x, out: p.where(x.greater(9.0), x, 0.0), X * (X > 9)),
        (lambda x, out: (x + 0.0).fill_(3.0), 0 * X + 3),
        (lambda x, out: (x + 0.0).triu_(1), np.triu(X, 1)),
        (lambda x, out: (x + 0.0).tril_(), np.tril(X)),
        (lambda x, out: +x, X),
        (lambda x, out: p.lrelu(other=-x, negative_slope=0.5), -X / 2),
    ],
)
def test_rarer_spellings(body, expected):
    gives(expected, body, X)


@pytest.mark.parametrize("name", ["view", "reshape", "unsqueeze", "expand_clone"])
def test_a_view_of_no_tensor_is_an_input_error(name):
    with pytest.raises(InputError, match="a tensor"):
        run(lambda out: getattr(p, name)([1], [1]))


def test_atomic_add_takes_a_partial_last_tile():
    def adding(shift):
        def body(x, out):
            for i in p.loop(0, 7, 3):
                p.atomic_add(p.view(x, [3, 8], [i, 0]) + 0.0, [i + shift, 0], out)

        return body

    gives(X, adding(0), X)
    with pytest.raises(SimError, match=r"overhangs|outside"):
        run(adding(1), X)


def test_index_add_pairs_its_index_with_dim():
    def body(x, i, out):
        p.index_add_(out, 1, p.view(i, [8], [0]), p.view(x, [8, 8], [0, 0], valid_shape=[8, 6]))

    x, i, expected = ramp(8, 8), np.int32([7, 0, 3, 3, 1, 5]), np.zeros((8, 8), np.float32)
    np.add.at(expected, (slice(None), i), x[:, :6])
    gives(expected, body, x, i, tile=(8, 8))


def test_topk_of_fewer_valid_elements_than_k():
    x, expected = ramp(1, 40), np.zeros((1, 16), np.float32)
    expected[0, :8] = x[0, :31:-1]
    gives(expected, lambda x, out: p.topk(p.view(x, [1, 32], [0, 32]), 16, -1)[0], x, tile=(1, 32))


def test_an_index_counts_only_in_valid_rows():
    def gather(x, i, out):
        return p.gather(index=i, dim=1, input=p.view(x, [8, 8], [0, 0]))

    def scatter(x, i, out):
        p.scatter_(p.view(out, [8, 8], [0, 0]), 1, i, x)

    def scatter_nothing(x, i, out):
        return p.scatter(x, 1, p.view(i, [4, 8], [8, 0]), 1.0)

    i = np.tile(np.arange(8, dtype=np.int32)[::-1], (8, 1))
    gives(X[:, ::-1], gather, X, i)
    gives(X[:, ::-1], scatter, ramp(8, 8), i)
    gives(X, scatter_nothing, X, i)


def test_rebinding_warns_only_where_a_result_is_lost(capsys):
    @p.frontend.jit
    def loses(x, y, out):
        p.set_vec_tile_shapes(4, 8)
        y[:] = x
        out = out + x

    @p.frontend.jit
    def keeps(x: p.Tensor(), b: p.Tensor(), out: p.Tensor()):
        p.set_vec_tile_shapes(4, 8)
        b = p.reshape(b, [1, 8], inplace=True)
        x = x * 2.0
        out[:] = x

    keeps(X, ramp(8), 0 * X)
    assert not capsys.readouterr().err
    loses(X, 0 * X, 0 * X)
    assert "out = out + x" in capsys.readouterr().err


@pytest.mark.parametrize("exact", [False, True])
def test_an_error_in_the_values_points_at_its_op(exact):
    def body(x, good, bad, out):
        first = p.gather(x, 1, good)
        second = p.gather(x, 1, bad)
        return first + p.gather(second, 1, good)

    good = np.zeros((4, 8), np.int32)
    with pytest.raises(InputError, match="out of range") as raised:
        run(body, X, good, good + 8, exact=exact)
    assert raised.value.place.endswith("second = p.gather(x, 1, bad)")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        lambda a: p.view(a, [4, 8], [0, 0]),
        lambda a: a[0:4, 0:8],
        lambda a: p.reshape(p.reshape(a, [32]), [4, 8]),
        lambda a: p.unsqueeze(a, 0)[0],
    ],
)
def test_a_move_rebinds_a_view_and_spares_its_source(window, exact):
    def body(a, out):
        t = window(a)
        t[:] = t * 3.0
        p.assemble(t + a, [0, 0], out)
        t.move(p.cast(t, p.DT_FP16))
        t[:, :] = p.cast(t, F) + 1.0
        out[2:, 0:] = t[2:]

    a = np.ones((4, 8), np.float32)
    gives(4 * a, body, a, exact=exact)
    assert (a == 1).all()


def test_a_moved_view_no_longer_follows_its_source():
    def body(x, out):
        t = out[0:2]
        t[:] = x[2:4]
        out[0:, 0:] = x + 0.0
        out[0:, 0:] = t

    gives(X[[2, 3, 2, 3]], body, X)
