"""The same ops among others in one graph, on strided views that alias."""

import numpy as np
import pytest
from moving import pick, stable_order, whole, window

import ascendsim as sim
from ascendsim.configs.dtypes import DType
from ascendsim.ops.ir.binding import bind
from ascendsim.ops.ir.graph import Builder, Graph
from ascendsim.ops.ir.op import find_op
from ascendsim.ops.ir.options import Options
from ascendsim.ops.lowering.plan import Plan
from ascendsim.simulator.schedule.timing import cost_program, time_program
from ascendsim.simulator.values.driver import results_of
from ascendsim.simulator.values.memory import window as array_of


class Kernel:
    def __init__(self, tile=None):
        self.graph, self.inputs = Builder(), {}
        self.graph.tile = tile

    def given(self, array):
        view = self.graph.allocate(sim.spec(array.shape, array.dtype))
        self.inputs[view] = array.copy()
        return view

    def __call__(self, op, *operands, **keywords):
        return self.graph.add(bind(find_op(op), operands, keywords)[0])[0]

    def run(self, outputs, device="a2", **settings):
        built, device, options = self.graph, sim.device(device), Options(**settings)
        graph = Graph(
            tuple(built.nodes), tuple(built.storage_bytes), tuple(self.inputs), tuple(outputs)
        )
        self.program = Plan(graph, device, options, False).lower()
        timing = time_program(
            self.program,
            cost_program(self.program, device, options),
            device,
            options,
            record=options.exact,
        )
        return results_of(self.program, timing if options.exact else None, self.inputs.values())


def random_step(rng, kernel, pool):
    """Applies one op to tensors of the pool, in the graph and in NumPy. Views alias in both."""
    view, x = pick(rng, pool[-2:] + pool)
    twin, y = pick(rng, [pair for pair in pool if pair[1].shape == x.shape])
    dim = whole(rng, 0, 1)
    index = rng.integers(0, x.shape[dim], x.shape).astype(np.int32)
    line = index.take(0, 1 - dim)
    match whole(rng, 0, 14):
        case 0:
            return kernel("add", view, twin), x + y
        case 1:
            return kernel("transpose", view, 0, 1), x.T.copy()
        case 2:
            starts, extents, cuts = window(rng, x.shape)
            return kernel("view", view, extents, starts), x[cuts]
        case 3 if x.size < 500:
            return kernel("concat", [view, twin], dim), np.concatenate([x, y], dim)
        case 4:
            return kernel("cumsum", view, dim), x.cumsum(dim)
        case 5:
            total = kernel("sum", view, dim, True)
            return kernel("expand_clone", total, x.shape), x.sum(dim, keepdims=True) + 0 * x
        case 6:
            computed = kernel("sub", kernel.given(index + 1), 1)
            return kernel("gather", view, dim, computed), np.take_along_axis(x, index, dim)
        case 7:
            return kernel("index_select", view, dim, kernel.given(line)), x.take(line, dim)
        case 8:
            order = kernel("argsort", view, dim)
            return kernel("gather", twin, dim, order), np.take_along_axis(
                y, stable_order(x, dim, False), dim
            )
        case 9:
            np.add.at(x.swapaxes(0, dim), line, y.swapaxes(0, dim).copy())
            return kernel("index_add_", view, dim, kernel.given(line), twin), x
        case 10:
            x[...] = y.copy()
            return kernel("assemble", twin, (0, 0), view), x
        case 11:
            x += y.copy()
            return kernel("atomic_add", twin, (0, 0), view), x
        case 12:
            starts, extents, cuts = window(rng, x.shape)
            x[cuts] = y[: extents[0], : extents[1]].copy()
            return kernel("assemble", kernel("view", twin, extents, (0, 0)), starts, view), x
        case 13 if x.shape[1] % 2 == 0:
            return kernel("gathermask", view, 2), x[:, 1::2].copy()
    return kernel("pad", view, (0, 1), value=1), np.pad(x, ((0, 0), (0, 1)), constant_values=1)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_match_numpy(seed):
    rng = np.random.default_rng(seed)
    kernel = Kernel(pick(rng, (None, (2, 8), (5, 8), (3, 32))))
    arrays = rng.integers(-1, 2, (2, whole(rng, 1, 11), whole(rng, 1, 27))).astype(np.float32)
    pool = [(kernel.given(x), x) for x in arrays]
    for _ in range(7):
        pool.append(random_step(rng, kernel, pool))
    views, expected = zip(*pool[:2], pick(rng, pool), pool[-1], strict=True)
    settings = {"cores": pick(rng, (None, 2)), "buffers": pick(rng, (None, 1))}
    for exact in (False, True):
        outputs = kernel.run(views, pick(rng, ("a2", "950pr")), exact=exact, **settings)
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("exact", [False, True])
def test_a_lookup_a_scan_and_a_scatter_fuse_with_their_neighbours(exact):
    table, index = np.arange(600, dtype=np.float32).reshape(20, 30), np.arange(12) % 5
    kernel = Kernel((4, 8))
    rows, out = kernel.given(index), kernel.given(0 * table)
    picked = kernel("index_select", kernel.given(table), 0, rows)
    kernel("index_add_", out, 0, rows, kernel("cumsum", kernel("mul", picked, 2.0), 1))
    expected = 0 * table
    np.add.at(expected, index, (2 * table[index]).cumsum(1))
    np.testing.assert_array_equal(kernel.run([out], exact=exact)[0], expected)
    assert len(kernel.program.stages) == 1


@pytest.mark.parametrize("exact", [False, True])
def test_sums_of_stretched_and_scanned_rows_count_every_tile(exact):
    kernel = Kernel((2, 8))
    stretched = kernel("expand_clone", kernel.given(np.ones((2, 1), np.float32)), (2, 64))
    sums = [kernel("sum", x, 1) for x in (stretched, kernel("cumsum", stretched, 1))]
    assert [x.tolist() for x in kernel.run(sums, exact=exact)] == [[64] * 2, [64 * 65 / 2] * 2]
    assert kernel.run(sums[:1], exact=exact, cores=1)[0].tolist() == [64] * 2


def test_a_store_does_not_overtake_the_load_of_what_it_overwrites():
    x = np.arange(64 * 512, dtype=np.float32).reshape(64, 512)
    kernel = Kernel((4, 512))
    view = kernel.given(x)
    wave = kernel("sin", view)
    kernel("assemble", kernel("full", x.shape, 1.0, "fp32"), (0, 0), view)
    found, ones = kernel.run([wave, view], exact=True, cores=1, buffers=1)
    np.testing.assert_allclose(found, np.sin(x), atol=1e-4)
    assert (ones == 1).all()
    (stage,) = kernel.program.stages
    load, *_, overwrite = stage.classes[0].body
    assert (load.write.buffer, "filled") in overwrite.waits


@pytest.mark.parametrize("exact", [False, True])
def test_indexed_steps_after_a_matmul(exact):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (48, 48)).astype(np.float32) for _ in range(2))
    index = rng.integers(0, 48, 48)
    kernel = Kernel()
    rows, out, table = kernel.given(index), kernel.given(0 * a), kernel.given(b)
    product = kernel("matmul", kernel.given(a), table, out_dtype="fp32")
    kernel(
        "index_add_", out, 0, rows, kernel("add", product, kernel("index_select", table, 0, rows))
    )
    expected = 0 * a
    np.add.at(expected, index, a @ b + b[index])
    np.testing.assert_array_equal(kernel.run([out], exact=exact)[0], expected)


def test_views_said_to_lie_apart_share_no_byte():
    rng, apart = np.random.default_rng(0), 0
    whole_view, memory = Builder().allocate(sim.spec((4, 5, 6), "int16")), np.zeros(240, np.uint8)
    for _ in range(500):
        first, second = (whole_view.sliced(*map(tuple, window(rng, (4, 5, 6))[:2])) for _ in "ab")
        second = second.reinterpreted(pick(rng, (DType.INT8, DType.INT32))) or second.swapped(0, 2)
        if not first.may_overlap(second):
            apart += 1
            assert not np.shares_memory(array_of(memory, first), array_of(memory, second))
    assert apart > 200
