"""Kernels that compile, but on which the chip would not give what plain Python does."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from support import annotated, called

import ascendsim as sim
from ascendsim import pypto as p
from ascendsim.ops.ir.sites import Line

F = p.DT_FP32
X = np.arange(32 * 64, dtype=np.float32).reshape(32, 64)
ROW = 0


def kernel_of(body, **options):
    return p.frontend.jit(p.options(vec_tile_shapes=[8, 64])(annotated(body)), **options)


def counter(x, out):
    n = 0
    for _ in p.loop(4):
        out[n:] = x[0:8] + 1.0  # here
        n = n + 8


def counter_in_a_list(x, out):
    n = [0]
    for _ in p.loop(4):
        out[n[0] :] = x[0:8] + 1.0  # here
        n[0] += 8


def iterator(x, out):
    rows = itertools.cycle([0, 8, 16, 24])
    for _ in p.loop(4):
        out[next(rows) :] = x[0:8] + 1.0  # here


def _next_row():
    global ROW
    ROW = (ROW + 8) % 32
    return ROW


def global_of_a_helper(x, out):
    for _ in p.loop(4):
        out[_next_row() :] = x[0:8] + 1.0  # here


def added_to_the_index(x, out):
    skew = SimpleNamespace(rows=0)
    for i in p.loop(4):
        out[4 * i + skew.rows :] = x[0:8] + 1.0  # here
        vars(skew)["rows"] += 4


def flag(x, out):
    first = True
    for i in p.loop(4):
        out[8 * i :] = x[0:8] * (2.0 if first else 3.0)  # here
        first = False


def counted_for_later(x, out):
    trips = 0
    for _ in p.loop(4):
        trips += 1
    out[:] = x * float(trips)  # here


def gathered_in_a_list(x, out):
    parts = []
    for i in p.loop(4):
        parts.append(x[8 * i : 8 * i + 8] + 1.0)
    out[0:] = p.concat(parts, 0)  # here


def tensors_in_turn(x, out):
    sources = iter([x + 1.0, x + 2.0, x + 3.0, x + 4.0] * 9)
    for i in p.loop(4):
        out[8 * i :] = next(sources)[0:8] + 1.0  # here


def summing(add):
    def ragged_sum(x, out):
        acc = p.zeros([12, 64], dtype=F)
        for i in p.loop(0, 32, 12):
            acc = add(acc, p.view(x, [12, 64], [i, 0]))
        out[0:] = p.sum(acc, 0, keepdim=True)

    return ragged_sum


def unrolled_in_python(x, out):
    acc = x[0:20] + p.view(x, [20, 64], [20, 0])  # here
    out[0:] = p.amax(p.exp(acc * 0.0), 0, keepdim=True)


def garbage_is_written(x, out):
    out[0:] = x[0:20] * p.view(x, [20, 64], [20, 0])  # here


def open_start(x, out):
    out[:8, :] = x[0:8] + 1.0  # here


def dropped_scatter(x, out):
    out[0 : p.zeros([1, 64], dtype=p.DT_INT32)] = 1.0  # here


def valid_too_far(x, out):
    out[0:] = p.view(x, [32, 64], [8, 0], valid_shape=[32, 64]) + 1.0  # here


def view_astray(x, out):
    for i in p.loop(1):
        out[0:] = p.view(x, [8, 64], [i + 40, 0]) + 1.0  # here


def write_too_far(x, out):
    out[28:] = x[0:8] + 1.0  # here


def half_a_temporary(x, out):
    scratch = p.tensor([32, 64], F, "scratch")
    scratch[0:] = x[0:31] + 0.0
    out[:] = scratch + x  # here


def unrolling(bounds, factors):
    def unrolled(x, out):
        for i, n in p.loop_unroll(*bounds, unroll_list=factors):  # here
            out[i:] = x[i : i + n] + 1.0

    return unrolled


def end_of_an_unrolled_loop(x, out):
    for i, n in p.loop_unroll(0, 8, 1, unroll_list=[4]):
        if p.is_loop_end(i):  # here
            out[i:] = x[i : i + n] + 1.0


def beginning_of_each_factor(x, out):
    for i, n in p.loop_unroll(0, 5, 1, unroll_list=[4]):
        if p.is_loop_begin(i):  # here
            out[i:] = x[i : i + n] + 1.0


def end_of_the_outer_loop(x, out):
    for i in p.loop(4):
        for j in p.loop(2):
            if p.is_loop_end(i):  # here
                out[8 * j :] = x[0:8] + 1.0


STATE = [counter, counter_in_a_list, iterator, global_of_a_helper, added_to_the_index, flag, counted_for_later, gathered_in_a_list, tensors_in_turn]  # fmt: skip
WRONG = [
    *((body, "loop_counter") for body in STATE),
    (summing(lambda acc, tile: acc + tile), "carried_value_shrinks"),
    (summing(lambda acc, tile: tile + acc * 1.0), "carried_value_shrinks"),
    (unrolled_in_python, "partial_operand"), (garbage_is_written, "partial_operand"),
    (open_start, "open_start"), (dropped_scatter, "dropped_scatter"), (valid_too_far, "valid_past_end"),
    (view_astray, "out_of_range"), (write_too_far, "write_past_end"), (half_a_temporary, "unwritten_read"),
    # 0.2.0 gives (0, 5), (5, 3); row 6 twice; a length of 2 for 4; and no ragged last step.
    (unrolling((0, 6, 1), [5, 3]), "unroll_range"), (unrolling((0, 7, 1), [5, 2]), "unroll_range"),
    (unrolling((0, 8, 2), [2]), "unroll_length"), (unrolling((0, 20, 8), [1]), "unroll_range"),
    (end_of_an_unrolled_loop, "loop_end"), (beginning_of_each_factor, "loop_end"),
    (end_of_the_outer_loop, "loop_end"),
]  # fmt: skip


@pytest.mark.parametrize(("body", "code"), WRONG, ids=lambda x: getattr(x, "__name__", x))
def test_it_is_an_error_at_its_line_and_nothing_is_written(body, code):
    kernel, out = kernel_of(body), 0 * X
    with pytest.raises(sim.RuleError) as raised:
        kernel(X, out)
    assert not out.any()
    like = sim.spec(X.shape, "fp32")
    for verdict in (raised.value.verdict, sim.check(kernel, like, like)):
        (found,) = [x for x in verdict.findings if x.level == "error"]
        line = Line(found.file, found.line).text
        assert (found.code, verdict.ok) == (code, False)
        assert line.endswith("# here") or "lambda acc, tile" in line


def harmless_state(x, out):
    offsets, seen, trips = [0, 0], [], 0
    for i in p.loop(4):
        offsets[0] = 8 * i
        seen.append(offsets[0])
        trips += 1  # noqa: SIM113
        scale = 2.0 if p.is_loop_end(i) else 1.0
        p.assemble(p.view(x, [8, 64], offsets) * scale, offsets, out)


def padding_is_dropped(x, out):
    scratch = p.tensor([40, 64], F)
    scratch[0:] = x + 0.0
    out[:] = (scratch * 2.0)[0:32]


def partial_operand_first(x, out):
    weights = p.full([12, 64], 2.0, F)
    for i in p.loop(0, 32, 12):
        out[i:] = p.view(x, [12, 64], [i, 0]) * weights


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (harmless_state, X * (1 + (np.arange(32) >= 24))[:, None]),
        (padding_is_dropped, 2 * X),
        (partial_operand_first, 2 * X),
        (
            summing(lambda acc, tile: acc + p.fillpad(tile)),
            X.sum(0) * (np.arange(32) == 0)[:, None],
        ),
        (unrolling((0, 32, 1), [12, 6, 2]), X + 1),
    ],
)
def test_their_sound_twins_run(body, expected):
    called(kernel := kernel_of(body), X, out := 0 * X)
    np.testing.assert_array_equal(out, expected)
    assert sim.check(kernel, X, out).ok


def test_what_only_the_old_release_gets_wrong_runs_where_it_would_not_compile():
    kernel = kernel_of(unrolling((4, 32, 1), [5, 3]), new_ir=True)
    findings = called(kernel, X, out := 0 * X)._run.findings
    np.testing.assert_array_equal(out[4:], X[4:] + 1)
    assert ("unroll_range", "warning") in [(x.code, x.level) for x in findings]


def test_a_rebound_name_is_carried_only_by_the_new_front_end():
    body = summing(lambda acc, tile: acc + p.fillpad(tile))
    assert "0.2.0 does not" in str(sim.check(kernel_of(body), X, X.copy()))
    with pytest.raises(sim.RuleError, match="rebound_in_loop"):
        kernel_of(body, new_ir=False)(X, 0 * X)


def stale_reshape(x, out):
    flat = p.reshape(out[:, 0:32], [16, 64], inplace=True)
    out[0:] = x + 1.0
    x[0:] = flat + 0.0


def stale_update(x, out):
    part = out[0:8]
    out[0:] = x + 1.0
    p.axpy_(part, x[0:8], 2.0)


@pytest.mark.parametrize("body", [stale_reshape, stale_update])
def test_an_alias_that_is_held_as_a_copy_is_not_used_once_it_differs(body):
    with pytest.raises(sim.InputError, match=r"view again|after that write"):
        kernel_of(body)(X.copy(), 0 * X)


def test_parallel_iterations_may_not_each_replace_one_whole_tensor():
    @p.frontend.jit
    def kernel(x: p.Tensor(), out: p.Tensor()):
        p.set_vec_tile_shapes(8, 8)
        for i in p.loop(4, parallel=True):
            out[:] = x[i * 8 : i * 8 + 8] * 2.0

    verdict = sim.check(kernel, sim.spec((32, 8), "fp32"), sim.spec((8, 8), "fp32"))
    assert [x.code for x in verdict.findings if x.level == "error"] == ["parallel_overlap"]
