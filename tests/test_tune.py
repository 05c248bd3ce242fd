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
