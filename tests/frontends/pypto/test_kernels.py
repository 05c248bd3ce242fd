"""Kernels of our own, through ascendsim.pypto, against NumPy."""

import numpy as np
import pytest
from support import PRODUCTS, annotated, assert_close, numpy_dtype, random_array

import ascendsim as sim
from ascendsim import pypto

FP32 = pypto.DT_FP32
Rows = pypto.Tensor([pypto.DYNAMIC, ...], FP32)


def run(kernel, *inputs, shape=None, dtype="fp32", **options):
    """Calls `kernel` with a zeroed output after the inputs. Gives the output and the report."""
    out = np.zeros(inputs[0].shape if shape is None else shape, numpy_dtype(dtype))
    with sim.profile(**options) as profile:
        pypto.frontend.jit(annotated(kernel))(*inputs, out)
    return out, profile.results[0]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def attention(q: Rows, k: Rows, v: Rows, out: Rows):
    """Online softmax over key blocks. Both lengths end in a partial block."""
    queries, keys, depth = q.shape[0], k.shape[0], q.shape[1]
    pypto.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
    pypto.set_vec_tile_shapes(16, 32)
    for i in pypto.loop(pypto.ceildiv(queries, 32), name="queries"):
        rows = pypto.view(
            q, [32, depth], [i * 32, 0], valid_shape=[(queries - i * 32).min(32), depth]
        )
        peak, total, mixed = (pypto.tensor([32, n], FP32) for n in (1, 1, depth))
        for j in pypto.loop(0, keys, 32):
            scores = pypto.matmul(rows, k[j : j + 32], FP32, b_trans=True)
            top = scores.amax(-1, keepdim=True)
            if pypto.is_loop_begin(j):
                weights = (scores - top).exp()
                total[:], mixed[:] = weights.sum(-1, True), weights @ v[j : j + 32]
            else:
                top = pypto.maximum(top, peak)
                weights, fade = (scores - top).exp(), (peak - top).exp()
                total[:] = total * fade + weights.sum(-1, True)
                mixed[:] = mixed * fade + weights @ v[j : j + 32]
            peak[:] = top
            if pypto.cond(pypto.is_loop_end(j)):
                out[i * 32 :, :] = mixed / total


@pytest.mark.parametrize("device", PRODUCTS)
@pytest.mark.parametrize("options", [{}, {"exact": True}, {"runtime": "static"}])
def test_tiled_attention_with_dynamic_axes(device, options):
    q, k, v = (random_array(n, (rows, 48), "fp32", -1, 1) for n, rows in enumerate((70, 100, 100)))
    out, result = run(attention, q, k, v, device=device, **options)
    assert_close(out, softmax(q.astype(np.float64) @ k.T) @ v, "fp32")
    report = result.to_dict()
    assert sum(report["breakdown"].values()) == pytest.approx(result.time_us)
    assert sum(line["share"] for line in report["sources"]) == pytest.approx(1)
    assert {line["label"] for line in report["sources"]} == {"queries"}
    assert {finding["rule"] for finding in report["findings"]} == {"one_release"}


def test_a_chain_fuses_and_is_not_rounded_on_the_way():
    def chain(x, out):
        pypto.set_vec_tile_shapes(8, 64)
        big = x + 2048.0
        out[:] = big - 2048.0

    x = np.full((32, 64), 0.5, np.float16)
    out, result = run(chain, x, dtype="fp16")
    assert (out == 0.5).all()  # In fp16, 2048.5 would be 2048.
    assert (run(chain, x, dtype="fp16", runtime="static")[0] == 0).all()
    traffic = result.to_dict()["traffic"]
    assert traffic["gm_read_bytes"] == traffic["gm_write_bytes"] == x.nbytes


def test_independent_iterations_share_the_cores_and_dependent_ones_wait():
    def independent(x, out):
        pypto.set_vec_tile_shapes(64)
        for i in pypto.loop(1, 97):
            out[i] = x[i] + x[i - 1]

    def dependent(x, out):
        pypto.set_vec_tile_shapes(64)
        for i in pypto.loop(1, 97):
            out[i] = x[i] + out[i - 1]

    x = random_array(0, (97, 64), "fp32")
    (pairs, fast), (sums, slow) = run(independent, x), run(dependent, x)
    np.testing.assert_array_equal(pairs[1:], x[1:] + x[:-1])
    np.testing.assert_array_equal(sums[1:], np.cumsum(x[1:], 0))
    assert slow.aicore_us > 96 * (0.35 + 0.6) > 3 * fast.aicore_us  # A hand-over: start and notice.


def test_vector_work_starts_before_the_matmul_ends():
    def both(x, out):
        pypto.set_cube_tile_shapes([128, 128], [64, 256], [128, 128])
        pypto.set_vec_tile_shapes(2, 1024)
        pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})  # Else tasks go down the columns.
        out[:] = (x @ x[:1024]).softmax(-1)

    timeline = run(both, random_array(0, (2048, 1024), "fp32", -0.1, 0.1))[1]._timeline(10**6)
    starts = {
        unit: [s for t in timeline.tracks if t.unit == unit for s in t.start_us]
        for unit in ("cube", "vector")
    }
    begun = min(starts["cube"])
    assert min(starts["vector"]) - begun < 0.7 * (max(starts["cube"]) - begun)


def test_elements_steer_control_flow_and_views_keep_their_values():
    def shuffle(x, lengths, out):
        pypto.set_vec_tile_shapes(1, 16)
        doubled = lengths * 2
        for i in pypto.loop(x.shape[0]):
            if (lengths[0, i] > 0) & ~(i == 3):
                pypto.assemble(
                    pypto.view(x, [1, 16], [i, 0], valid_shape=[1, doubled[0, i]]) + i, [i, 0], out
                )
        first, second = out[0], out[1]
        out[0], out[1] = second, first

    x, lengths = random_array(0, (9, 16), "fp32"), np.int32([[1, 8, 0, 4, 3, 2, 2, 5, 7]])
    expected = np.where(np.arange(16) < 2 * lengths.T, x + np.float32(np.arange(9))[:, None], 0)
    expected[3] = 0
    np.testing.assert_array_equal(run(shuffle, x, lengths)[0], expected[[1, 0, *range(2, 9)]])


def test_index_ops_reshapes_and_padding():
    def mixed(table, index, out):
        pypto.set_vec_tile_shapes(2, 8)
        flat = pypto.reshape(out, [8, 16], inplace=True)
        flat[0:4, :] = pypto.index_select(table, 0, index)
        part = pypto.view(table, [4, 8], [8, 12])  # Runs past both ends.
        flat[4:, :] = pypto.concat(
            [pypto.fillpad(part, "constant", 0.0), table[:8, :4].transpose(0, 1)], -1
        )

    table, index = random_array(0, (10, 16), "fp32"), np.int32([9, 0, 0, 4])
    lower = np.hstack([np.pad(table[8:, 12:], ((0, 2), (0, 4))), table[:8, :4].T])
    out, _ = run(mixed, table, index, shape=(2, 4, 16))
    np.testing.assert_array_equal(out.reshape(8, 16), np.vstack([table[index], lower]))


def test_loops_scope_their_tiles_and_unroll():
    seen = []

    def scoped(x, out):
        pypto.set_vec_tile_shapes(4, 8)
        for i, n in pypto.loop_unroll(x.shape[0], unroll_list=[4, 2]):
            seen.append((i, n, pypto.get_vec_tile_shapes()))
            pypto.set_vec_tile_shapes(n, 16)
            out[i : i + n] = -x[i : i + n]
        seen.extend(
            [pypto.get_vec_tile_shapes(), pypto.platform.npuarch, pypto.symbolic_scalar(7) / 2]
        )

    x = random_array(0, (11, 16), "fp32")
    np.testing.assert_array_equal(run(scoped, x, device="950dt")[0], -x)
    assert seen == [
        (0, 4, [4, 8]),
        (4, 4, [4, 8]),
        (8, 2, [4, 8]),
        (10, 1, [4, 8]),
        [4, 8],
        "DAV_3510",
        3,
    ]


def test_equal_iterations_share_one_program():
    def rows(x, out):
        pypto.set_vec_tile_shapes(1, 16)
        for i in pypto.loop(500):
            out[i] = x[i] * x[0] + i

    x = random_array(0, (500, 16), "fp32")
    out, result = run(rows, x)
    np.testing.assert_array_equal(out, x * x[0] + np.float32(np.arange(500))[:, None])
    assert (
        len(result._explainer.trace.alone.dataflow.blocks) <= 2
    )  # In the first, both rows are one.


def test_an_error_shows_the_line_and_a_tile_that_fits():
    def too_large(x, out):
        pypto.set_vec_tile_shapes(256, 256)
        out[:] = x + x

    with pytest.raises(sim.RuleError) as raised:
        run(too_large, np.ones((256, 256), np.float32))
    line = too_large.__code__.co_firstlineno + 2
    assert f"test_kernels.py:{line}: out[:] = x + x" in str(raised.value)
    assert raised.value.verdict.suggestion == (96, 256)


def rebinds(x, out):
    pypto.set_vec_tile_shapes(4, 8)
    out = x + 1.0  # noqa: F841


def stops_short(x, out):
    pypto.set_vec_tile_shapes(4, 8)
    out[0:6] = x[:6]


def returns(x, out):
    pypto.set_vec_tile_shapes(4, 8)
    return x + 1.0


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (rebinds, "out = x + 1.0"),
        (stops_short, "25% of the output out"),
        (returns, "returns nothing"),
    ],
)
def test_silent_traps_warn_and_do_not_stop_the_kernel(kernel, said, capsys):
    _, result = run(kernel, np.ones((8, 8), np.float32))
    assert said in capsys.readouterr().err
    assert said in result.to_dict()["findings"][0]["message"]


def unwritten(x, out):
    pypto.set_vec_tile_shapes(4, 8)
    out[:] = x + pypto.tensor([8, 8], FP32)


def misannotated(x: pypto.Tensor[[8, 4], FP32], out):
    pass


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (unwritten, "read before it is written"),
        (misannotated, r"annotated Tensor\(\[8, 4\], DT_FP32\)"),
        (lambda x, out: x + x, "No TileShape"),
        (lambda x, out: pypto.nop(x), "nop is not modelled"),
        (lambda x, out: pypto.sofmax(x), "Did you mean 'softmax'"),
        (lambda x, out: x[8, 0], "outside"),
    ],
)
def test_mistakes_are_named(kernel, said):
    with pytest.raises(sim.SimError, match=said):
        run(kernel, np.ones((8, 8), np.float32))


def test_options_that_are_not_modelled_are_listed():
    options = {}

    @pypto.frontend.jit(runtime_options=options)
    def kernel(x, out):
        pypto.set_pass_options(vec_nbuffer_setting={-1: 2}, enable_slice=False)
        out[:] = x

    options.update(stitch_function_max_num=128, device_sched_mode=0)
    texts = []
    for runtime in ("pypto", "static"):
        with sim.profile(runtime=runtime) as profile:
            kernel(np.ones(8, np.float32), np.ones(8, np.float32))
        texts.append(" ".join(str(profile.results[0]).split()))
    assert "not modelled: device_sched_mode, enable_slice." in texts[0]
    assert "not calibrated" in texts[0]
    assert "enable_slice, stitch_function_max_num, vec_nbuffer_setting" in texts[1]


def test_one_op_pays_for_dispatch_under_pyptos_runtime():
    x = sim.spec((1, 64), "fp32")
    static, tasks = (sim.simulate("exp", x, tile=(1, 64), runtime=r) for r in ("static", "pypto"))
    runtime = sim.device("a2").runtime
    assert tasks.aicore_us - static.aicore_us == pytest.approx(runtime.task_setup_us)
    around_us = runtime.startup_us + runtime.stitch_us + 200 / 3 / 1850 + 0.35 + 0.6
    assert tasks.time_us - tasks.aicore_us == pytest.approx(around_us)
