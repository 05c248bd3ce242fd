"""Kernels that are written for PyPTO 0.1: pypto.jit, called on tensors from from_torch."""

import numpy as np
import pytest
from support import annotated, random_array

import ascendsim as sim
from ascendsim import pypto as p

X = random_array(0, (20, 64), "fp32")
SQUARE = random_array(1, (64, 64), "fp32")


def codes(verdict):
    return {(x.level, x.code) for x in verdict.findings}


@p.jit(
    pass_options={"vec_nbuffer_mode": 1, "pg_lower_bound": 512},
    runtime_options={"stitch_function_inner_memory": 128, "cfgcache_root_task_num": 10},
    infer_controlflow_shape=lambda *shapes: shapes,
)
def scaled(x: p.Tensor, factor, out, most=1.0):
    p.experimental.set_operation_config(combine_axis=True)
    p.set_runtime_options(device_sched_mode=1)
    p.set_vec_tile_shapes(8, 64)
    for i in p.loop(p.ceil(x.shape[0], 8)):
        rows = p.view(x, [8, 64], [8 * i, 0]) * factor
        if p.cond(i == 0):
            rows = p.ceil(rows)
        p.assemble(p.clip(rows, min_=-1.0, max_=most), [8 * i, 0], out)


@pytest.mark.parametrize("rows", [20, 9])
def test_a_dynamic_axis_takes_its_size_from_each_call(rows, capsys):
    out = np.zeros((rows, 64), np.float32)
    described = [p.from_torch(x, dynamic_axis=[0]) for x in (X[:rows], out)]
    scaled(described[0], 3.0, described[1], most=2.0)
    assert (out == np.clip(np.vstack([np.ceil(3 * X[:8]), 3 * X[8:rows]]), -1, 2)).all()
    assert described[0].ori_shape == [rows, 64]
    assert "refuse" not in capsys.readouterr().err


def test_it_is_judged_as_what_it_is_and_told_that_later_releases_refuse_it():
    rows = sim.spec((4096, 64), "fp32")
    for operand in (rows, p.from_torch(rows, dynamic_axis=[0])):
        verdict = sim.check(scaled, operand, 3.0, operand)
        assert (verdict.ok, verdict.compiles) == (True, False)
        assert codes(verdict) == {("warning", "release")}


def test_a_dynamic_axis_is_unknown_to_the_compiler():
    @p.jit
    def whole(*tensors):
        p.set_vec_tile_shapes(8, 64)
        tensors[1][:] = tensors[0] + 1.0

    out = p.from_torch(np.zeros_like(X))
    assert sim.check(whole, p.from_torch(X), out).ok
    assert ("error", "dynamic") in codes(sim.check(whole, p.from_torch(X, dynamic_axis=[0]), out))


def test_what_only_it_has_is_an_error_in_a_later_kernel_and_a_slip_is_one_in_both():
    def body(x, out):
        p.set_vec_tile_shapes(8, 64)
        out[:] = x + 1.0

    def verdict(jit, **options):
        return sim.check(jit(body, pass_options=options), X, np.zeros_like(X))

    for slip in ({"vec_nbuffer_mode": 3}, {"vec_nbuffer_mode": 1, "vec_nbufer": 1}):
        assert ("error", "option") in codes(verdict(p.jit, **slip))
    annotated(body)
    assert codes(verdict(p.frontend.jit, vec_nbuffer_mode=1)) == {("error", "retired")}


@pytest.mark.parametrize("kind", ["cube_l1_reuse", "cube_nbuffer"])
def test_a_mode_takes_the_time_of_the_setting_that_replaced_it(kind):
    def time_us(suffix, value):
        @p.jit(pass_options={"cube_l1_reuse_setting": {-1: 1}} if kind == "cube_nbuffer" else {})
        def product(a, b, out):
            p.set_pass_options(**{f"{kind}_{suffix}": value})
            p.set_cube_tile_shapes([32, 32], [64, 64], [32, 32])
            out[:] = p.matmul(a, b, p.DT_FP32)

        shapes = (512, 64), (64, 512), (512, 512)
        return sim.simulate(product, *(sim.spec(shape, "fp32") for shape in shapes)).time_us

    assert time_us("mode", 0) == time_us("setting", {-1: 1}) > time_us("mode", 1)
    assert time_us("mode", 1) == time_us("setting", {})


def test_the_fourth_argument_of_a_cube_tile_does_not_split_k():
    splits = []

    @p.jit
    def product(a, b, out, flags):
        p.set_cube_tile_shapes([16, 16], [32, 32], [64, 64], *flags)
        splits.append(p.get_cube_tile_shapes()[-1])
        out[:] = p.matmul(a, b, p.DT_FP32)

    for flags, expected in (((True,), False), ((False, True), True)):
        product(*map(p.from_torch, (X, SQUARE, out := np.zeros_like(X))), flags)
        np.testing.assert_allclose(out, X @ SQUARE, atol=1e-4)
        assert splits[-1] is expected


def test_tuning_leaves_the_setting_whose_form_differs_between_its_releases():
    @p.jit(pass_options={"vec_nbuffer_mode": 0})
    def double(x, out):
        p.set_vec_tile_shapes(1, 64)
        out[:] = x * 2.0

    with pytest.raises(sim.InputError, match="cube_nbuffer_setting") as refused:
        sim.simulate(double, X, np.zeros_like(X), tile={"nowhere": 1})
    assert "vec_nbuffer_setting" not in str(refused.value)  # It lists the sites.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: scaled(x, 1.0, X), "out is a bare tensor"),
        (lambda x: scaled(x, 1.0, out=x), "passed by keyword"),
        (lambda x: scaled(x), "scaled takes x, factor, out, most"),
        (lambda x: scaled(p.from_torch(SQUARE.T), 1.0, x), "x must be contiguous"),
        (lambda x: p.frontend.jit(lambda x: None)(x), "Pass the tensor itself"),
        (lambda x: p.from_torch(X, dynamic_axis=[2]), "is no axis"),
        (lambda x: p.from_torch([1.0]), "takes a torch tensor"),
    ],
)
def test_a_wrong_call_says_why(call, message):
    with pytest.raises(sim.InputError, match=message):
        call(p.from_torch(X))


@pytest.mark.parametrize("to_l1", [False, True])
def test_a_paged_gather_reads_on_from_a_view_to_the_end_of_its_argument(to_l1):
    @p.frontend.jit
    @annotated
    def gather(cache, at, table, out):
        p.set_vec_tile_shapes(2, 64)
        start = p.view(cache, [3, 64], [4, 0])
        if to_l1:
            out[:] = p.experimental.gather_in_l1(start, at, table, 4, 64, True, False)
        else:
            out[:] = p.experimental.gather_in_ub(start, at, table, 4, -2)

    at, out = np.int32([[0, 7, 9]]), np.zeros((3, 64), np.float32)
    gather(X, at, np.int32([[2, 3, 0]]), out)
    assert (out == X[4:][[8, 15, 1]]).all()
    with pytest.raises(sim.InputError, match="within 0 to 15"):
        gather(X, at, np.int32([[4, 3, 0]]), out)
