"""Ops and kernels are timed alike, and L2 carries from one iteration to the next."""

import numpy as np
import pytest
from sample_kernels import flash, paged, pages_of, random_kernel
from support import called

import ascendsim as sim
from ascendsim import pypto
from ascendsim.simulator.schedule import batches

CUBE_TILE = (128, 128), (64, 256), (256, 256)
OPS = {
    "exp": (["4096x4096:fp16"], {}, (16, 1024), (4096, 4096), "fp16"),
    "add": (["8192x8192:fp32", "8192x8192:fp32"], {}, (2, 4096), (8192, 8192), "fp32"),
    "softmax": (["1024x1024:fp32"], {"dim": -1}, (8, 1024), (1024, 1024), "fp32"),
    "sum": (["8x262144:fp32"], {"dim": -1, "keepdim": True}, (1, 8192), (8, 1), "fp32"),
    "transpose": (["2048x512:fp32"], {"dim0": 0, "dim1": 1}, (64, 64), (512, 2048), "fp32"),
    "cumsum": (["512x4096:fp32"], {"dim": 1}, (4, 2048), (512, 4096), "fp32"),
    "rms_norm": (["512x4096:bf16", "4096:bf16"], {}, (2, 4096), (512, 4096), "bf16"),
    "matmul": (["4096x1024:fp16", "1024x2048:fp16"], {"out_dtype": pypto.DT_FP16}, None, (4096, 2048), "fp16"),
}  # fmt: skip


def spec(text):
    shape, dtype = text.split(":")
    return sim.spec([int(n) for n in shape.split("x")], dtype)


@pytest.mark.parametrize("cache", ["cold", "warm", "in-model"])
@pytest.mark.parametrize("runtime", ["static", "pypto"])
@pytest.mark.parametrize("op", OPS)
def test_an_op_and_the_kernel_of_that_op_take_the_same_time(op, runtime, cache):
    texts, keywords, tile, shape, dtype = OPS[op]

    @pypto.frontend.jit
    def kernel(out: pypto.Tensor(), x: pypto.Tensor(), y=None):
        pypto.set_cube_tile_shapes(*CUBE_TILE)
        pypto.set_vec_tile_shapes(*tile or (64, 64))
        out[:] = getattr(pypto, op)(*(x, y)[: len(texts)], **keywords)

    operands, how = list(map(spec, texts)), {"runtime": runtime, "cache": cache}
    tiles = {"tile": tile} if tile else {"cube_tile": CUBE_TILE}
    alone = sim.simulate(op, *operands, **keywords, **tiles, **how)
    whole = called(kernel, sim.spec(shape, dtype), *operands, **how)
    assert whole.time_us == pytest.approx(alone.time_us, rel=0.001)
    assert whole.traffic == alone.traffic


@pypto.frontend.jit
def doubled(x: pypto.Tensor(), out: pypto.Tensor(), rows):
    pypto.set_vec_tile_shapes(2, 4096)
    for i in pypto.loop(0, x.shape[0], rows):
        out[i:] = x[i : i + rows] * 2.0


@pypto.frontend.jit
def product(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor(), rows):
    pypto.set_cube_tile_shapes(*CUBE_TILE)
    for i in pypto.loop(0, a.shape[0], rows):
        out[i:] = a[i : i + rows] @ b


@pytest.mark.parametrize("device", ["a2", "950dt"])
@pytest.mark.parametrize("cache", ["cold", "warm", "in-model"])
@pytest.mark.parametrize(
    ("kernel", "texts", "blocks"),
    [
        (doubled, "16384x4096:fp32 16384x4096:fp32", (16, 128, 2048)),
        (doubled, "2048x4096:fp32 2048x4096:fp32", (8, 128)),
        (product, "4096x1024:fp16 1024x2048:fp16 4096x2048:fp16", (128, 512, 1024)),
    ],
)
def test_a_loop_over_blocks_costs_about_what_the_whole_does(kernel, texts, blocks, cache, device):
    operands, how = (
        list(map(spec, texts.split())),
        {"runtime": "static", "cache": cache, "device": device},
    )
    whole = called(kernel, *operands, operands[0].shape[0], **how)
    for rows in blocks:
        looped = called(kernel, *operands, rows, **how)
        assert looped.time_us == pytest.approx(whole.time_us, rel=0.2)
        assert looped.traffic.hbm_bytes == pytest.approx(whole.traffic.hbm_bytes, rel=0.15)


@pypto.frontend.jit
def thrice(x: pypto.Tensor(), out: pypto.Tensor()):
    """Reads all of x three times, by rows and then by columns."""
    pypto.set_vec_tile_shapes(8, 1024)
    for n in pypto.loop(2):
        for i in pypto.loop(0, x.shape[0], 256):
            out[i:, n:] = x[i : i + 256].sum(1, keepdim=True)
    for j in pypto.loop(0, x.shape[1], 1024):
        out[0:, 2 + j // 1024 :] = x[:, j : j + 1024].sum(1, keepdim=True)


@pytest.mark.parametrize(("rows", "fetches"), [(1024, 1), (32768, 3)])
def test_what_l2_holds_is_fetched_once_and_what_it_cannot_each_time(rows, fetches):
    x = sim.spec((rows, 8192), "fp32")  # 34 MB or 1 GB, and L2 has 201 MB.
    result = called(thrice, x, sim.spec((rows, 10), "fp32"))
    assert result.traffic.hbm_bytes == pytest.approx(fetches * x.size_bytes, rel=0.02)


def test_what_one_loop_writes_the_next_finds_in_l2():
    @pypto.frontend.jit
    def two_loops(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(2, 4096)
        between = pypto.tensor(x.shape, x.dtype)
        for source, target in ((x, between), (between, out)):
            for i in pypto.loop(0, x.shape[0], 256):
                target[i:] = source[i : i + 256].exp()

    small, large = sim.spec((1024, 4096), "fp32"), sim.spec((65536, 4096), "fp32")
    assert called(two_loops, small, small).traffic.hbm_bytes == small.size_bytes
    crossing = called(two_loops, large, large).traffic.hbm_bytes
    assert 4 * large.size_bytes - sim.device("a2").memory.l2_bytes < crossing < 4 * large.size_bytes


@pytest.mark.parametrize("runtime", ["static", "pypto"])
def test_a_sample_of_the_batches_gives_the_time_of_them_all(runtime, monkeypatch):
    q, cache = sim.spec((32, 8, 4, 128), "fp16"), sim.spec((32 * 64, 128, 8, 128), "fp16")
    long, usual = sim.spec((29, 3500, 128), "fp16"), batches.SCHEDULED_TASKS
    for call in (paged, q, cache, cache, *pages_of(32, 8192), q), (flash, *[long] * 4):
        results = []
        for budget in (10**9, usual):
            monkeypatch.setattr(batches, "SCHEDULED_TASKS", budget)
            results.append(sim.simulate(*call, runtime=runtime))
        every, some = (len(result._explainer._timing.batches) for result in results)
        assert some < every
        assert results[1].time_us == pytest.approx(results[0].time_us, rel=0.03)


@pytest.mark.parametrize("seed", range(12))
def test_values_are_right_when_tasks_run_in_the_schedules_order(seed):
    kernel, operands, expected = random_kernel(seed, 8)
    called(kernel, *operands, exact=True, runtime="pypto" if seed % 2 else "static")
    np.testing.assert_allclose(operands[-1], expected(), atol=1e-3, rtol=1e-4)


def test_slabs_of_one_block_hand_on_their_values():
    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
        pypto.set_vec_tile_shapes(4, 64)
        out[:] = (x @ x[:64]).softmax(-1)

    x = np.random.default_rng(0).uniform(-1, 1, (1000, 64)).astype(np.float32)
    weights = np.exp(x @ x[:64])
    found = sim.simulate(kernel, x, np.zeros_like(x), exact=True).output
    np.testing.assert_allclose(found, weights / weights.sum(-1, keepdims=True), rtol=1e-4)


def test_a_dropped_dependence_corrupts_the_values(monkeypatch):
    @pypto.frontend.jit
    def sums(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(64)
        for i in pypto.loop(1, 9):
            out[i] = out[i - 1] + x[i]

    def last_row():
        x = np.ones((9, 64), np.float32)
        called(sums, x, out := np.zeros_like(x), exact=True)
        return out[-1, 0]

    assert last_row() == 8
    found = batches.dependences
    monkeypatch.setattr(batches, "dependences", lambda *given: found(*given)[1:])
    assert last_row() < 8
