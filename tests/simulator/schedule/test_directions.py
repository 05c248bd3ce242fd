"""Changes whose effect was measured on chips, as docs/runtime.md lists them. Most name no chip,
so the direction is what must hold."""

import pytest
from sample_kernels import delta_rule, delta_rule_operands, flash, paged, pages_of

import ascendsim as sim
from ascendsim import pypto

FP32, FP16, BF16 = pypto.DT_FP32, pypto.DT_FP16, pypto.DT_BF16


def test_a_large_matmul_gains_from_blocks_that_stay_in_l2():
    def cores_us(rows, columns):
        @pypto.frontend.jit
        def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
            pypto.set_cube_tile_shapes([128, 128], [64, 256], [256, 256])
            for i in pypto.loop(0, 6144, rows):
                for j in pypto.loop(0, 6144, columns):
                    out[i:, j:] = pypto.matmul(a[i : i + rows], b[:, j : j + columns], FP16)

        return sim.simulate(kernel, *[sim.spec((6144, 6144), "fp16")] * 3).aicore_us

    whole, looped = cores_us(6144, 6144), cores_us(768, 1024)
    assert (whole, looped) == pytest.approx((2100, 1600), rel=0.15)
    assert whole > 1.15 * looped


def test_a_narrow_matmul_gains_from_folding_its_rows():
    def cores_us(width, tile_rows, reuse):
        @pypto.frontend.jit(pass_options={"cube_l1_reuse_setting": reuse})
        def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
            pypto.set_cube_tile_shapes([tile_rows] * 2, [width] * 2, [width] * 2)
            out[:] = pypto.matmul(a, b, BF16)

        rows = sim.spec((884736 * 16 // width, width), "bf16")
        return sim.simulate(kernel, rows, sim.spec((width, width), "bf16"), rows).aicore_us

    folded = cores_us(64, 512, {-1: 9})
    assert folded == pytest.approx(40, rel=0.5)
    assert cores_us(16, 128, None) > 2 * folded


def test_stitching_more_iterations_helps_the_cores_but_delays_their_start():
    q, kv = sim.spec((128, 1, 16, 128), "fp16"), sim.spec((512, 128, 1, 128), "fp16")
    one, some, many = (
        sim.simulate(
            pypto.frontend.jit(paged.__wrapped__, runtime_options={"stitch_function_max_num": n}),
            q, kv, kv, *pages_of(128, 512), q,
        )
        for n in (1, 128, 512)
    )  # fmt: skip
    assert one.aicore_us > 3 * some.aicore_us > 3 * many.aicore_us
    assert many.time_us - many.aicore_us > some.time_us - some.aicore_us


def test_weights_gain_from_bypassing_l2_and_results_lose():
    def cores_us(*bypassing):
        @pypto.frontend.jit
        def layer(
            x: pypto.Tensor(),
            up: pypto.Tensor(),
            down: pypto.Tensor(),
            hidden: pypto.Tensor(),
            out: pypto.Tensor(),
        ):
            for name, tensor in {"weights": up, "more": down, "results": hidden}.items():
                tensor.set_cache_policy(pypto.CachePolicy.NONE_CACHEABLE, name in bypassing)
            pypto.set_cube_tile_shapes([16, 16], [64, 512], [128, 128])
            hidden[:] = pypto.matmul(x, up, BF16)
            out[:] = pypto.matmul(hidden, down, BF16)

        shapes = (16, 4096), (4096, 12288), (12288, 4096), (16, 12288), (16, 4096)
        return sim.simulate(layer, *(sim.spec(x, "bf16") for x in shapes)).aicore_us

    assert cores_us("weights", "more") < cores_us() < cores_us("results")


def test_merging_cube_tasks_too_far_loses():
    def cores_us(each):
        @pypto.frontend.jit(
            pass_options={"cube_l1_reuse_setting": {-1: each}, "cube_nbuffer_setting": {-1: each}}
        )
        def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
            pypto.set_cube_tile_shapes([128, 128], [64, 128], [128, 128])
            out[:] = pypto.matmul(a, b, FP16, b_trans=True)

        rows = sim.spec((8192, 128), "fp16")
        return sim.simulate(kernel, rows, rows, sim.spec((8192, 8192), "fp16")).aicore_us

    assert cores_us(8) < min(cores_us(1), cores_us(32))


def test_the_delta_rule_gains_from_one_task_for_each_head():
    plain, tuned = (
        sim.simulate(delta_rule, *delta_rule_operands(), tuned=x, device="910B3")
        for x in (False, True)
    )
    assert tuned.to_dict()["cores"]["tasks"] == {"cube": 0, "vector": 128}
    assert 36 / 1.5 < tuned.aicore_us < 36 * 1.5
    assert plain.aicore_us > 1.5 * tuned.aicore_us


def test_both_clocks_are_shown_and_the_bound_is_the_writers():
    x = sim.spec((1, 256, 128), "fp16")
    result = sim.simulate(flash, x, x, x, x)
    assert 44 < result.time_us - result.aicore_us < 57
    assert "on the cores" in str(result).splitlines()[0]
    assert result.bound != "launch"


def test_an_order_that_rests_on_an_assumed_figure_names_it():
    q, kv = sim.spec((2, 1, 16, 128), "fp16"), sim.spec((16, 128, 1, 128), "fp16")
    notes = sim.compare(paged, q, kv, kv, *pages_of(2, 1024), q, devices=["a2", "950dt"])._notes
    assert "runtime.startup_us" in notes[0]
    x = sim.spec((8192, 8192), "fp16")
    assert not sim.compare("add", x, x, devices=["a2", "950dt"])._notes
