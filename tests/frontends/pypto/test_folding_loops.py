"""A kernel timed from its shapes, against the same kernel run iteration by iteration."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from sample_kernels import flash, paged, pages_of, random_kernel
from support import PRODUCTS, called

import ascendsim as sim
from ascendsim import pypto

FP32 = pypto.DT_FP32


def shapes_of(operands):
    return [x if x.dtype.kind == "i" else sim.spec(x.shape, x.dtype) for x in operands]


def assert_alike(kernel, operands, **options):
    """Gives the result from shapes."""
    folded = called(kernel, *shapes_of(operands), **options)
    copies = [x.copy() for x in operands]
    plain = called(kernel, *operands, **options)
    called(kernel, *copies, values=False, **options)  # Its values come from the folded trace.
    for from_folded, from_plain in zip(copies, operands, strict=True):
        np.testing.assert_array_equal(from_folded, from_plain)
    assert folded.time_us == pytest.approx(plain.time_us, rel=0.002)
    assert folded.traffic.hbm_bytes == pytest.approx(plain.traffic.hbm_bytes, rel=0.002)
    assert folded._run.cores.tiles == plain._run.cores.tiles
    # A plain int cannot tell where Python takes it for a number, so only one of them says that.
    told = ([x for x in run._run.findings if x.code != "symbolic"] for run in (folded, plain))
    assert next(told) == next(told)
    return folded


def fell_back(result):
    return any("iteration by iteration" in note for note in result._run.notes)


@pytest.mark.parametrize("seed", range(40))
def test_random_kernels_take_the_same_time_from_shapes_as_with_values(seed):
    kernel, operands, expected = random_kernel(seed, 20)
    runtime = "pypto" if seed % 3 else "static"
    assert not fell_back(assert_alike(kernel, operands, device=PRODUCTS[seed % 4], runtime=runtime))
    np.testing.assert_allclose(operands[-1], expected(), atol=1e-3, rtol=1e-4)


def test_attention_takes_the_same_time_from_shapes_as_with_values():
    assert_alike(flash, [np.zeros((3, 700, 64), np.float16) for _ in range(4)])
    q, cache = np.zeros((5, 2, 4, 64), np.float16), np.zeros((25, 128, 2, 64), np.float16)
    assert_alike(paged, [q, cache, cache.copy(), *pages_of(5, 640), q.copy()])


def test_a_body_runs_once_for_each_kind_of_iteration(capsys):
    @pypto.frontend.jit
    def kernel(x, out):
        pypto.set_vec_tile_shapes(8, 64)
        for h in pypto.loop(x.shape[0]):
            for i in pypto.loop(0, x.shape[1], 8):
                print("body")
                block = x[h, i : i + 8]
                out[h, i:] = block.exp() if pypto.is_loop_begin(i) else block * 2.0

    x = sim.spec((50, 803, 64), "fp32")
    result = called(kernel, x, x)
    assert capsys.readouterr().out.count("body") == 3  # The first, the middle and the ragged one.
    assert result.traffic.gm_read_bytes == result.traffic.gm_write_bytes == x.size_bytes


def test_specs_allocate_nothing_of_a_tensors_size():
    q = sim.spec((8, 2048, 128), "fp16")
    cache = sim.spec((1 << 16, 128, 8, 128), "fp16")  # 17 GB
    sim.simulate(flash, q, q, q, q)
    query = sim.spec((4, 8, 4, 128), "fp16")
    tracemalloc.start()
    sim.simulate(paged, query, cache, cache, *pages_of(4, 1024), query)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6


HIDDEN = SimpleNamespace()


def _keep(name, value):
    setattr(HIDDEN, name, value)


def _kept(name):
    return getattr(HIDDEN, name)


def counter(x, n, out):
    at = 0
    for _ in pypto.loop(12):
        out[at : at + 2] = x[at : at + 2] * 2.0
        at += 2


def running_offset(x, n, out):
    at = pypto.symbolic_scalar(0)
    for b in pypto.loop(8):
        for i in pypto.loop(n[b]):
            out[at + i :] = x[at + i : at + i + 1].exp()
        at = at + n[b]


def counter_in_each(x, n, out):
    for b in pypto.loop(6):
        k = 0
        for _ in pypto.loop(n[b]):
            out[4 * b + k :] = x[k : k + 1].exp()
            k += 1  # noqa: SIM113


def listed(x, n, out):
    rows = []
    for i in pypto.loop(6):
        rows.append(x[i : i + 1] * 2.0)
    out[0:] = pypto.concat(rows, 0)


def enumerated(x, n, out):
    for b in pypto.loop(4):
        for k, i in enumerate(pypto.loop(n[b])):
            out[6 * b + i :] = x[: k + 1].sum(0, keepdim=True)


def swapped(x, n, out):
    for b in pypto.loop(8):
        old, new = x[:1] * 1.0, x[1:2] * 1.0
        for i in pypto.loop(n[b] + 3):
            old, new = new, old + x[i : i + 1]
        out[b:] = old + new


def sometimes(x, n, out):
    for b in pypto.loop(8):
        total = pypto.zeros([1, 64], FP32)
        for i in pypto.loop(n[b] * 4 - 4):
            if (i + b) % 5 == 3:
                total[:] = total.exp() + x[i : i + 1]
        out[b:] = total


def previous_view(x, n, out):
    before = x[:1]
    for i in pypto.loop(1, 20):
        row = x[i : i + 1]
        out[i:] = row - before
        before = row


def last_index(x, n, out):
    for b in pypto.loop(8):
        for i in pypto.loop(n[b]):
            out[b:] = x[i : i + 1].exp()
        out[8 + b :] = x[: i + 1].sum(0, keepdim=True)


def in_place(x, n, out):
    for i in pypto.loop(1, 24):
        out[i:] = out[i // 2 : i // 2 + 1] + x[i : i + 1]


def python_numbers(x, n, out):
    sizes = [1, 2, 3]
    for i in pypto.loop(8):
        rows = min(sizes[i % 3], n[i])
        for k in range(rows):
            out[3 * i + k :] = x[k : k + 1] * (i * 0.5)


def unrolled(x, n, out):
    for b in pypto.loop(8):
        for i, rows in pypto.loop_unroll(n[b] * 5, unroll_list=[4, 2]):
            out[i:] = x[i : i + rows] * 2.0


def backwards(x, n, out):
    for i in pypto.loop(23, -1, -3):
        if pypto.is_loop_end(i):
            continue
        out[i:] = x[(i - 30) % 7 + 6 : (i - 30) % 7 + 7].exp()


def computed_before(x, n, out):
    pypto.set_vec_tile_shapes(8)
    for _ in pypto.loop(1):
        doubled = n * 2
    pypto.set_vec_tile_shapes(4, 64)
    for b in pypto.loop(8):
        for i in pypto.loop(doubled[b]):
            out[i:] = x[i : i + 1].exp()


def index_as_operand(x, n, out):
    for b in pypto.loop(6):
        for i in pypto.loop(n[b]):
            filled = pypto.full([1, 64], 7 * b + i, pypto.DT_INT32)
            out[4 * b + i :] = pypto.cast(filled + n[b], FP32) + x[i : i + 1] * (b - i)


def broken_off(x, n, out):
    for i in pypto.loop(24):
        if i == 9:
            break
        out[i:] = x[i : i + 1].exp()


def hidden_tensor(x, n, out):
    _keep("total", x[:1] * 1.0)
    for i in pypto.loop(10):
        _keep("total", _kept("total") + x[i : i + 1])
    out[0:] = _kept("total")


def hidden_scalar(x, n, out):
    for i in pypto.loop(10):
        _keep("last", i)
    out[0:] = x[: _kept("last")].exp()


def computed_inside(x, n, out):
    for b in pypto.loop(7):
        pypto.set_vec_tile_shapes(8)
        n[b + 1 :] = n[b : b + 1] + 1
        pypto.set_vec_tile_shapes(4, 64)
        out[0:] = x[: n[b]].exp()


FOLDED = [counter, running_offset, counter_in_each, listed, enumerated, swapped, sometimes, previous_view, last_index, in_place, python_numbers, unrolled, backwards, computed_before, index_as_operand]  # fmt: skip
UNFOLDABLE = [broken_off, hidden_tensor, hidden_scalar, computed_inside]


@pytest.mark.parametrize("body", FOLDED + UNFOLDABLE)
def test_under_force_whatever_python_carries_between_iterations_is_followed(body):
    kernel = pypto.frontend.jit(pypto.options(vec_tile_shapes=[4, 64])(body))
    x = np.random.default_rng(0).uniform(-1, 0, (24, 64)).astype(np.float32)
    n = np.int32([3, 1, 4, 1, 2, 4, 3, 2])
    assert fell_back(assert_alike(kernel, [x, n, np.zeros_like(x)], force=True)) == (
        body in UNFOLDABLE
    )


@pytest.mark.parametrize("body", [running_offset, computed_before])
def test_a_spec_that_steers_the_kernel_is_named(body):
    kernel, x = (
        pypto.frontend.jit(pypto.options(vec_tile_shapes=[4, 64])(body)),
        sim.spec((24, 64), "fp32"),
    )
    with pytest.raises(sim.InputError, match=r"(?s)test_folding_loops.py:\d+.*Pass n as an array"):
        called(kernel, x, sim.spec(8, "int32"), x)


def test_a_spec_may_be_scratch_for_values_that_steer():
    @pypto.frontend.jit
    def kernel(x, n, scratch, out, reach):
        pypto.set_vec_tile_shapes(8)
        scratch[0:] = n + 1
        pypto.set_vec_tile_shapes(4, 64)
        out[0:] = x[: scratch[reach]].exp()

    x, n, scratch = sim.spec((24, 64), "fp32"), np.arange(8, dtype=np.int32), sim.spec(16, "int32")
    assert called(kernel, x, n, scratch, x, 7).traffic.gm_write_bytes == 32 + 8 * 256
    with pytest.raises(sim.InputError, match="Pass scratch as an array"):
        called(kernel, x, n, scratch, x, 8)


def test_an_index_out_of_range_in_a_late_iteration_is_found():
    @pypto.frontend.jit
    def kernel(x, table, out):
        pypto.set_vec_tile_shapes(64)
        for i in pypto.loop(100):
            out[i] = x[table[i]].exp()

    x, table = sim.spec((100, 64), "fp32"), np.arange(100, dtype=np.int32)
    table[77] = 512
    with pytest.raises(sim.InputError, match="512"):
        called(kernel, x, table, x)


def test_too_many_iterations_are_refused_at_once():
    q = sim.spec((4096, 32768, 128), "fp16")
    with pytest.raises(sim.InputError, match="5,000,000 iterations"):
        sim.simulate(flash, q, q, q, q)
