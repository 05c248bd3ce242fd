import json
import random
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import pytest
from cases import random_call

import ascendsim as sim


def best_of(op, operands, key, tiles, **keywords):
    legal = (tile for tile in tiles if sim.check(op, *operands, **{key: tile}, **keywords).ok)
    return min(sim.simulate(op, *operands, **{key: tile}, **keywords).time_us for tile in legal)


@pytest.mark.parametrize(
    ("op", "shape", "keywords"),
    [
        ("sin", (37, 200), {}),
        ("sum", (24, 330), {"dim": 0, "cores": 5}),
        ("softmax", (30, 96), {"device": "950dt"}),
    ],
)
def test_the_best_of_a_small_space(op, shape, keywords):
    operands = [sim.spec(shape, "fp32")]
    tiles = product(range(1, shape[0] + 1), range(8, shape[1] + 8, 8))
    assert sim.tune(op, *operands, **keywords).best.time_us <= 1.01 * best_of(
        op, operands, "tile", tiles, **keywords
    )


def test_no_worse_than_a_coarse_grid_of_cube_tiles():
    operands = [sim.spec((700, 3000), "fp16"), sim.spec((3000, 1500), "fp16")]
    extents = (32, 64, 128, 256)
    tiles = (
        ((m, m), (k, k * times), (n, n))
        for m, k, n, times in product(extents, extents, extents, (1, 4))
    )
    assert sim.tune("matmul", *operands).best.time_us <= 1.01 * best_of(
        "matmul", operands, "cube_tile", tiles
    )


def test_results_are_legal_sorted_and_reproducible():
    x = sim.spec((1000, 3000), "bf16")
    tuning = sim.tune("add", x, x, device="a3", top=4, tile=(4, 16))
    times = [result.time_us for result in tuning.results]
    assert len(times) == 4
    assert times == sorted(times)
    assert [
        sim.simulate("add", x, x, device="a3", tile=r.tile).time_us for r in tuning.results
    ] == times
    assert f"{tuning.own.time_us / times[0]:.2f}x faster" in str(tuning)


def test_the_unasked_tile_is_near_the_best():
    rng, near = random.Random(4), 0
    for _ in range(20):
        op, operands, keywords = random_call(rng, most=4096)
        unasked = sim.simulate(op, *operands, **keywords).time_us
        near += unasked <= 1.05 * sim.tune(op, *operands, top=1, **keywords).best.time_us
    assert near >= 18


def test_sweeps_give_the_same_in_other_processes():
    def sweep(**keywords):
        operand = lambda n: sim.spec((n, 4096), "fp32")  # noqa: E731
        return sim.sweep(
            "exp", operand, over="N", values=[1, 8192], devices=["a2", "950dt"], **keywords
        )

    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as executor:
        assert sweep(executor=executor).to_dict() == sweep().to_dict()


def test_what_if_hbm_were_twice_as_fast():
    x = sim.spec((16384, 8192), "fp32")
    swept = sim.sweep("add", x, x, over="hbm_peak_gb_s", values=[600, 1200], devices=["a2"])
    slow, fast = (point.results["a2"].time_us for point in swept.points.values())
    assert slow / fast == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("shape", [(1000,), (512, 768), (4096, 4096)])
def test_strict_offers_only_tiles_that_strict_passes(shape):
    x = sim.spec(shape, "fp32")
    for tile in (
        sim.check("exp", x, tile=(8192,) * len(shape), strict=True).suggestion,
        sim.simulate("exp", x, strict=True).tile,
        sim.tune("exp", x, strict=True).best.tile,
    ):
        assert sim.check("exp", x, tile=tile, strict=True).ok


@pytest.mark.parametrize("job", [sim.simulate, sim.tune])
def test_strict_refuses_when_every_tile_draws_a_warning(job):
    # To stay below 9,000 tiles, each holds 30,000 elements: too many to double buffer.
    x = sim.spec((16384, 16384), "fp32")
    assert sim.check("exp", x, tile=(512, 512), strict=True).suggestion is None
    with pytest.raises(sim.RuleError, match="Leave strict out"):
        job("exp", x, strict=True)


def test_idle_cores_are_blamed_on_the_tile_only_if_a_smaller_one_helps():
    def advised(op, shape, tile):
        findings = sim.check(op, sim.spec(shape, "fp32"), dim=-1, tile=tile).findings
        return "idle_cores" in {finding.code for finding in findings}

    assert advised("softmax", (64, 1024), (8, 1024))
    assert not advised("softmax", (1, 65536), (1, 2048))


def test_a_reduction_reports_the_steps_within_a_tile():
    result = sim.simulate("sum", sim.spec((96, 4096), "fp32"), dim=-1, tile=(1, 32))
    cores = json.loads(result.to_json())["cores"]
    assert (cores["tiles"], cores["steps_per_tile"]) == (
        96,
        pytest.approx(4096 / 32, abs=2),
    )


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda x: sim.sweep("exp", x, over="ub_bytes", values=[[1, 2]]), "single numbers"),
        (lambda x: sim.compare("exp", x, executor=4), "Executor"),
        (lambda x: sim.simulate("argmax", x, dim=None), "one axis"),
        (lambda x: sim.check("exp", x, cube_tile=((16, 16),) * 3, force=True), "vector cores"),
    ],
)
def test_a_misused_keyword_is_named(call, said):
    with pytest.raises(sim.InputError, match=said):
        call(sim.spec((64, 64), "fp32"))


def test_a_tile_that_no_line_of_pypto_takes_is_given_as_a_flag():
    text = str(sim.tune("conv", *(sim.spec(x, "fp16") for x in ((1, 16, 8, 8), (16, 16, 3, 3)))))
    assert "--cube-tile" in text
    assert "set_cube_tile_shapes" not in text
