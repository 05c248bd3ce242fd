"""How a kernel is cut into tasks. Counts marked 0.2.0 were read off that release's swimlane, less
its two tasks that only hold the graph together; the others are worked out from 9.2's rules."""

import numpy as np
import pytest
from support import assert_close, called, random_array

import ascendsim as sim
from ascendsim import pypto

FP32, FP16 = pypto.DT_FP32, pypto.DT_FP16
ROWS = sim.spec((1024, 256), "fp32")


def launched(body, *operands, device="a2", exact=None, **options):
    return called(
        pypto.frontend.jit(body, pass_options=options), *operands, device=device, exact=exact
    )


def tasks(*arguments, **keywords):
    counts = launched(*arguments, **keywords).to_dict()["cores"]["tasks"]
    return counts["cube"], counts["vector"]


def add(x, y, out):
    pypto.set_vec_tile_shapes(8, 256)
    out[:] = x + y


@pytest.mark.parametrize(
    ("setting", "count"),
    [(None, 128), ({-1: 4}, 128), ({-2: 1, -1: 4}, 32), ({"DEFAULT": 8}, 16)],
    ids=["0.2.0: unset", "0.2.0: no common neighbour", "0.2.0: across", "default"],
)
def test_vector_subgraphs_merge_as_they_are_told(setting, count):
    assert tasks(add, ROWS, ROWS, ROWS, vec_nbuffer_setting=setting) == (0, count)


def test_a_setting_that_merges_nothing_says_so():
    assert "merges nothing" in str(launched(add, ROWS, ROWS, ROWS, vec_nbuffer_setting={-1: 4}))


@pytest.mark.parametrize("device", ["a2", "950dt"])
def test_subgraphs_with_one_producer_merge_towards_48_on_every_chip(device):
    def scaled(x, factor, out):
        pypto.set_vec_tile_shapes(2, 256)
        factor = factor.sum(0, keepdim=True)
        pypto.set_vec_tile_shapes(1, 256)
        out[:] = x * factor

    # 1,024 tiles, 21 to a task, and the one that makes the factor.
    row = sim.spec((2, 256), "fp32")
    assert tasks(scaled, ROWS, row, ROWS, device=device) == (0, 49 + 1)


def product(a, b, out):
    pypto.set_cube_tile_shapes([128, 128], [64, 256], [128, 128])
    out[:] = pypto.matmul(a, b, FP32)


def operands(rows, columns):
    m, n = 128 * rows, 128 * columns
    return sim.spec((m, 256), "fp16"), sim.spec((256, n), "fp16"), sim.spec((m, n), "fp32")


@pytest.mark.parametrize(
    ("rows", "columns", "reuse", "nbuffer", "count"),
    [
        (16, 16, None, None, 52), (1, 128, None, None, 64), (3, 64, None, None, 48), (8, 8, 4, None, 16),
        (8, 8, 3, None, 22), (8, 8, None, 4, 16), (8, 8, 2, 2, 16),
    ],
)  # fmt: skip
def test_matmul_tiles_merge_as_in_0_2_0(rows, columns, reuse, nbuffer, count):
    settings = {"cube_l1_reuse_setting": reuse, "cube_nbuffer_setting": nbuffer}
    settings = {name: x and {-1: x} for name, x in settings.items()}
    assert tasks(product, *operands(rows, columns), **settings) == (count, 0)


def test_l1_reuse_drops_the_repeated_loads():
    panel_bytes = 128 * 256 * 2
    for reuse, panels in ((1, 64 * 2), (4, 16 * (4 + 1))):
        result = launched(product, *operands(8, 8), cube_l1_reuse_setting={-1: reuse})
        assert result.traffic.gm_read_bytes == panels * panel_bytes


def product_then_exp(a, b, out):
    pypto.set_cube_tile_shapes([128, 128], [64, 256], [128, 128])
    pypto.set_vec_tile_shapes(64, 128)
    out[:] = pypto.matmul(a, b, FP32).exp()


@pytest.mark.parametrize(
    ("device", "asked", "counts"),
    [("a2", 0, (32, 64)), ("a2", 1, (32, 64)), ("950pr", 0, (32, 64)), ("950pr", 1, (32, 0))],
)
def test_cube_and_vector_share_a_task_only_on_the_950_and_when_asked(device, asked, counts):
    settings = {"auto_mix_partition": asked, "cube_l1_reuse_setting": {-1: 1}}
    assert tasks(product_then_exp, *operands(4, 8), device=device, **settings) == counts


def test_a_mixed_task_takes_the_vector_cores_that_it_uses():
    def beside(a, b, out, x, y):
        product_then_exp(a, b, out)
        y[:] = x.exp()

    x = sim.spec((64, 128), "fp32")
    settings = {"device": "950pr", "auto_mix_partition": 1, "cube_l1_reuse_setting": {-1: 1}}
    alone = launched(product_then_exp, *operands(4, 8), **settings)
    # 32 mixed tasks hold all 64 vector cores, so one more task, of 1.7 us or more, must wait.
    assert launched(beside, *operands(4, 8), x, x, **settings).aicore_us > alone.aicore_us + 1.7


def chain(length, scope=None):
    def kernel(x, out):
        pypto.set_vec_tile_shapes(32, 256)
        pypto.set_pass_options(sg_set_scope=scope)
        for _ in range(length):
            x = x.abs()
        out[:] = x

    return kernel


@pytest.mark.parametrize(("length", "scope", "count"), [(9, None, 1), (11, None, 2), (30, 1, 1)])
def test_a_subgraph_is_cut_at_the_cap_unless_it_has_a_scope(length, scope, count):
    """An op on 32 KiB counts as 10 + 127 cycles, so 11 fit in 1,536, the load and store included."""
    x = random_array(0, (32, 256), "fp32")
    out = np.zeros_like(x)
    assert tasks(chain(length, scope), x, out, exact=True) == (0, count)
    np.testing.assert_array_equal(out, abs(x))


@pytest.mark.parametrize("scope", [None, 1, (1, True, True)])
@pytest.mark.parametrize("unroll", [None, [4, 2]])
@pytest.mark.parametrize("device", ["a2", "950dt"])
def test_no_option_changes_the_values(scope, unroll, device):
    def kernel(x, w, out):
        pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
        for i in pypto.loop(0, 112, 16, unroll_list=unroll):
            pypto.set_vec_tile_shapes(4, 64)
            mixed = x[i : i + 16] @ w
            pypto.set_pass_options(sg_set_scope=scope)
            centred = mixed - mixed.amax(-1, keepdim=True)
            pypto.set_vec_tile_shapes(16, 32)
            out[i:, :] = centred.exp() * centred.sum(0, keepdim=True)
            pypto.set_pass_options(sg_set_scope=-1)

    x, w = random_array(0, (112, 64), "fp32", -1, 1), random_array(1, (64, 64), "fp32", -1, 1)
    merging = {name: {"DEFAULT": 3} for name in ("vec_nbuffer_setting", "cube_l1_reuse_setting")}
    launched(kernel, x, w, out := np.zeros_like(x), device=device, exact=True, **merging)
    mixed = (x.astype(np.float64) @ w).reshape(7, 16, 64)
    centred = mixed - mixed.max(-1, keepdims=True)
    expected = np.exp(centred) * centred.sum(1, keepdims=True)
    assert_close(out, expected.reshape(112, 64), "fp32", scale=100)


def test_an_unrolled_loop_merges_across_its_iterations():
    def rows(factor):
        def kernel(x, out):
            pypto.set_vec_tile_shapes(8, 256)
            for i in pypto.loop(0, 1024, 8, unroll_list=[factor]):
                out[i:, :] = x[i : i + 8].exp()

        return tasks(kernel, ROWS, ROWS, vec_nbuffer_setting={"DEFAULT": 4})[1]

    assert [rows(1), rows(2), rows(8)] == [128, 64, 32]
