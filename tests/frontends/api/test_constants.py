"""Searching a kernel's constants, and the next steps that its report gives."""

import gc
import subprocess
import textwrap
import weakref

import numpy as np
import pytest
from support import annotated
from triton_kernels import example

import ascendsim as sim
from ascendsim import pypto, triton
from ascendsim.api import advising, site_tuner, trying
from ascendsim.configs.loader import with_figures
from ascendsim.host.scripts import named_kernel, run_script, tune_script
from ascendsim.ops.ir.compile_cost import CompileCost
from ascendsim.ops.ir.sites import Choices
from ascendsim.ops.ir.subject import Need
from ascendsim.simulator.search.descent import with_least_change
from ascendsim.simulator.values.fillings import Filling
from ascendsim.simulator.values.sameness import ROUNDING, error_of, last_place
from ascendsim.triton import language as tl

X = sim.spec((2048, 256), "fp32")
NORM = """
import numpy as np
import pypto

{head}

@pypto.frontend.jit
def norm(x: pypto.Tensor(), out: pypto.Tensor(){parameter}):
    {first}
    pypto.set_vec_tile_shapes(8, 256)
    for i in pypto.loop(0, 2048, {step}):
        rows = x[i : i + {step}]
        out[i:] = rows * (rows * rows).sum({axis}, True).rsqrt()

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(2048, 256)).astype(np.float32)
    out = np.zeros_like(x)
    norm(x, out)
    np.testing.assert_allclose(out, x / np.linalg.norm(x, axis=1, keepdims=True), rtol=1e-2)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(site_tuner, "_LEAST_WORK", 0.1)
    monkeypatch.setattr(site_tuner, "_CONSTANT_WORK", 0.3)

    def write(text=NORM, head="CHUNK = 2", parameter="", first="pass", step="CHUNK", axis=-1):
        filled = text.format(head=head, parameter=parameter, first=first, step=step, axis=axis)
        (path := tmp_path / "s.py").write_text(textwrap.dedent(filled))
        return path

    return write


def tuned(path, **params):
    with named_kernel(f"{path}::norm") as kernel:
        return sim.tune(kernel, X, X, params=params)


def patched_us(path, patch):
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=path.parent, check=True)
    with sim.profile() as profile:
        assert run_script(path, ()) == 0  # Its own assertion holds.
    return profile.time_us


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"head": "CHUNK = OTHER = 2", "first": "assert OTHER == 2"},
        {"head": "OTHER, CHUNK = 5, 2"},
        {"head": "CHUNK: int = 1\nSTEP = 2 * CHUNK", "step": "STEP"},
        {"head": "CHUNK = 2", "parameter": ", step=CHUNK", "step": "step"},
        {"head": "CHUNK = 2\ndef step():\n    return CHUNK", "step": "step()"},
        {"head": "", "parameter": ", CHUNK=2"},
        {"head": "", "first": "CHUNK = 2"},
        {"head": "class Sizes:\n    CHUNK = 2", "step": "Sizes.CHUNK"},
        {
            "head": "SIZES = {'CHUNK': 2}\nSTEP = SIZES['CHUNK']",
            "step": "(STEP + SIZES['CHUNK']) // 2",
        },
        {"head": "", "first": "CHUNK = other = 2; assert other == 2"},
    ],
    ids=repr,
)
def test_the_patch_of_a_constant_takes_the_time_that_was_found(script, form):
    found = tuned(path := script(**form), CHUNK=[64])
    assert found.best.aicore_us < found.own.aicore_us / 3
    assert "CHUNK" in str(found)
    assert patched_us(path, found.patch) == found.best.time_us


def test_sizes_are_searched_unlisted_and_in_a_script_and_can_be_simulated(script):
    path = script()
    found = tune_script(path, (), "a2", {}, {"CHUNK": None}, 60, None)
    assert found.best.tile["s.py:5 constant CHUNK"] >= 8
    with named_kernel(f"{path}::norm") as kernel:
        assert sim.simulate(kernel, X, X, tile=found.best.tile).time_us == found.best.time_us
        assert sim.simulate(kernel, X, X).time_us == found.own.time_us  # Nothing stays changed.


def test_a_constant_of_the_function_that_built_it_is_searched_too():
    def built(rows):
        @pypto.frontend.jit
        @annotated
        def kernel(x, out):
            pypto.set_vec_tile_shapes(8, 256)
            for i in pypto.loop(0, 2048, rows):
                out[i:] = x[i : i + rows] * 2.0

        return kernel

    found = sim.tune(built(2), X, X, params={"rows": [64]})
    assert [x for key, x in found.best.tile.items() if key.endswith(" rows")] == [64]
    assert (found.patch, "by hand" in str(found)) == ("", True)


@pytest.mark.parametrize(
    ("text", "form", "value"),
    [
        (NORM, {"axis": 0}, 64),  # It sums down a chunk, so the chunk decides the result.
        (NORM.replace("i : i + {step}", "i : i + 2"), {}, 64),  # Rows are passed over.
        (NORM.replace("0, 2048, {step}", "0, 2048 // {step} * {step}, {step}"), {}, 300),  # A tail.
        (NORM.replace("2048, {step}", "2048 // {step} * 2, 2").replace("+ {step}", "+ 2"), {}, 64),
    ],
)
def test_a_value_that_changes_the_result_or_writes_less_is_dropped(script, text, form, value):
    found = tuned(script(text, **form), CHUNK=[value])
    assert "CHUNK" not in str(found.best.tile) + "".join(x[:7] for x in found.patch.split("\n+"))


def test_a_result_that_differs_only_at_the_end_of_a_long_output_is_seen(script):
    text = NORM.replace(
        "        out[i:] =",
        "        if pypto.is_loop_end(i):\n            rows = -rows\n        out[i:] =",
    )
    assert "CHUNK" not in str(tuned(script(text), CHUNK=[64]).best.tile)


@pytest.mark.parametrize(
    ("head", "name", "said"),
    [
        ("CHUNK = 2", "CHUNKS", r"Did you mean 'CHUNK'\? Choose from: CHUNK.$"),
        ("CHUNK = 2", "STEP", "To search a bare number, assign it to a name"),
        ("CHUNK = 2\nEPS = 0.5", "EPS", "List its values"),
    ],
)
def test_a_name_that_cannot_be_searched(script, head, name, said):
    with pytest.raises(sim.InputError, match=said):
        tuned(script(head=head, first="print(EPS)" if "EPS" in head else "pass"), **{name: None})


def test_tune_without_the_constant_points_to_it(script):
    assert "add --param CHUNK" in " ".join(str(tuned(script())).split())


def test_the_work_and_not_the_clock_ends_a_search(script, monkeypatch):
    path, ticks = script(), iter(range(0, 10**9, 1))
    quick = tuned(path, CHUNK=None)
    monkeypatch.setattr("ascendsim.simulator.search.trials.monotonic", lambda: next(ticks) / 2)
    slow = tuned(path, CHUNK=None)
    assert (slow.patch, slow.tried) == (quick.patch, quick.tried)
    monkeypatch.setattr("ascendsim.simulator.search.trials.monotonic", lambda: next(ticks) * 100)
    assert "The budget cut the search short" in str(tuned(path, CHUNK=None))


def test_a_slower_compile_must_gain_more_than_the_models_error(script, monkeypatch):
    def chosen(slow_s):
        def cost(kernels, device):
            is_slow = any((x.choices or {}).get("s.py:5 constant CHUNK") == 4 for x in kernels)
            return CompileCost(slow_s if is_slow else 1, 0)

        monkeypatch.setattr(trying, "compile_cost_of", cost)
        return "s.py:5 constant CHUNK" in tuned(script(), CHUNK=[4]).best.tile

    # It gains about a half, which pays for one doubling beyond 6 s and not for eight.
    assert (chosen(12), chosen(6 * 2**8)) == (True, False)


TWO_SHAPES = """
import numpy as np
import pypto

@pypto.frontend.jit
def norm(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(32, 256)
    powers = x.exp().reshape([4, 131072])
    out[:] = (powers * 2.0).sqrt().reshape([2048, 256])

if __name__ == "__main__":
    x = np.random.default_rng(0).normal(size=(2048, 256)).astype(np.float32)
    norm(x, out := np.zeros_like(x))
    np.testing.assert_allclose(out, np.sqrt(2 * np.exp(x)), rtol=1e-4)
"""


def test_a_patch_adds_a_setter_where_the_shapes_change(script, monkeypatch):
    monkeypatch.setattr(site_tuner, "_LEAST_WORK", 1)
    found = tuned(path := script(TWO_SHAPES))
    assert "s.py:9 vec_tile new" in found.best.tile
    assert patched_us(path, found.patch) == found.best.time_us
    assert path.read_text().count("set_vec_tile_shapes") == 2


def test_a_setter_that_only_a_constants_shapes_call_for_can_be_simulated(script):
    text = TWO_SHAPES.replace("[4, 131072]", "[ROWS, 524288 // ROWS]").replace(
        "\n@", "ROWS = 2048\n@"
    )
    choices = {"s.py:4 constant ROWS": 4, "s.py:9 vec_tile new": (1, 8192)}
    with named_kernel(f"{script(text)}::norm") as kernel:
        chosen = sim.simulate(kernel, X, X, tile=choices)
    text = text.replace("    out[:] =", "    pypto.set_vec_tile_shapes(1, 8192)\n    out[:] =")
    with named_kernel(f"{script(text.replace('ROWS = 2048', 'ROWS = 4'))}::norm") as kernel:
        assert sim.simulate(kernel, X, X).time_us == chosen.time_us


def test_a_script_is_told_to_set_an_imported_constant_by_hand(script):
    (path := script(head="from sizes import CHUNK")).with_name("sizes.py").write_text("CHUNK = 2")
    found = tune_script(path, (), "a2", {}, {"CHUNK": (64,)}, 60, None)
    assert (found.patch, found.best.tile["sizes.py:1 constant CHUNK"]) == ("", 64)
    assert "set these by hand" in " ".join(str(found).split())


def steps_of(result):
    fields = result.to_dict()
    return [fields["next_step"], *fields["later_steps"]]


def test_a_report_names_the_constant_its_cause_and_a_time_that_is_simulated(script):
    with named_kernel(f"{script()}::norm") as kernel:
        result = sim.simulate(kernel, X, X, against="rms_norm")
        steps = steps_of(result)
        assert (steps[0]["source"], steps[0]["constant"]) == ("s.py:5", "CHUNK")
        assert steps[0]["cause"] == "its 1,024 tasks are too small for their dispatch"
        assert [x["time_us"] for x in steps] == sorted(x["time_us"] for x in steps)
        for step in (x for x in steps if not x["is_bound"]):
            assert sim.simulate(kernel, X, X, tile=step["choices"]).time_us == step["time_us"]
    library = sim.simulate("rms_norm", X, force=True)
    said = " ".join(str(result).split())
    assert f"This takes {result.time_us / library.time_us:.1f} times as long" in said
    assert "`ascendsim tune --param CHUNK`" in said
    assert str(sim.load_report(result.to_dict())) == str(result)


@pytest.mark.parametrize(
    ("head", "step", "source", "name"),
    [
        ("from sizes import CHUNK", "CHUNK", "sizes.py:2", "CHUNK"),
        ("import sizes", "sizes.CHUNK", "sizes.py:2", "CHUNK"),
        ("import types\nown = types.SimpleNamespace(rows=2)", "own.rows", "s.py:6", "rows"),
        ("TILE = 2, 256\nCHUNK = TILE[0]", "CHUNK", "s.py:6", "CHUNK"),
        ("", "2", "s.py:11", ""),
    ],
)
def test_a_report_points_to_where_the_step_is_set(script, monkeypatch, head, step, source, name):
    monkeypatch.setattr(advising, "_WORK", 0.3)
    (path := script(head=head, step=step)).with_name("sizes.py").write_text("\nCHUNK = 2\n")
    with named_kernel(f"{path}::norm") as kernel:
        first = steps_of(sim.simulate(kernel, X, X))[0]
    assert (first["source"], first["constant"]) == (source, name)
    assert ("step is too small" in first["cause"]) == (not name)


def test_of_values_that_gain_alike_the_nearest_is_taken(script):
    """A step of 64 already takes all rows at once."""
    text = NORM.replace("x[i : i + {step}]", "pypto.view(x, [{step}, 256], [i, 0])")
    with named_kernel(f"{script(text.replace('0, 2048,', '0, 64,'))}::norm") as kernel:
        x = sim.spec((64, 256), "fp32")
        subject, device = kernel.bind((x, x), {}).searching({"CHUNK": None}), sim.device("a2")
        bench = trying.Bench(subject, subject.trace(device, None, Need.VERDICT), device, None)
        (site,), trials = bench.constants, bench.begin([], 1, 60, lambda *_: None)
        assert 2 < with_least_change(trials, Choices({site.key: 1024}), site, 2)[site.key] <= 64


def test_a_report_never_advises_a_constant_that_changes_the_result(script):
    with named_kernel(f"{script(axis=0)}::norm") as kernel:
        assert "CHUNK" not in str(steps_of(sim.simulate(kernel, X, X)))


def test_a_launch_is_advised_as_it_was_and_keeps_no_array_alive():
    rows = 2

    @pypto.frontend.jit
    @annotated
    def kernel(x, out):
        pypto.set_vec_tile_shapes(8, 256)
        for i in pypto.loop(0, 1024, rows):
            out[i:] = x[i : i + rows] * 2.0

    with sim.profile() as profile:
        kernel(x := np.ones((1024, 256), np.float32), np.zeros_like(x))
    alive, x, rows = weakref.ref(x), None, 1024
    assert steps_of(profile.results[0])[0]["constant"] == "rows"
    assert rows == 1024
    gc.collect()
    assert alive() is None


def kinds_of(body, *operands, **options):
    kernel = pypto.frontend.jit(annotated(body))
    return {x["kind"]: x for x in steps_of(sim.simulate(kernel, *operands, **options))}


def test_a_tensor_that_is_read_again_from_hbm_is_told_with_its_line():
    def twice(x, out):
        pypto.set_vec_tile_shapes(4, 4096)
        for n in pypto.loop(2):
            for i in pypto.loop(16):
                out[n, i * 2048 :] = x[i * 2048 : i * 2048 + 2048].amax(-1, True)

    shapes = (32768, 4096), (2, 32768, 1)
    # At this efficiency it is at its roofline, which counts both reads.
    device = with_figures(sim.device("a2"), {"bandwidth.hbm_efficiency": 0.99}, "")
    operands = (sim.spec(x, "fp32") for x in shapes)
    step = kinds_of(twice, *operands, runtime="static", device=device)["reread"]
    assert step["source"].endswith(f":{twice.__code__.co_firstlineno + 4}")
    assert step["cause"].startswith("512 MiB come from HBM again")


def test_narrow_rows_are_told():
    def column(x, out):
        pypto.set_vec_tile_shapes(1024, 8)
        out[:] = x[:, :8] * 2.0

    operands = sim.spec((1 << 18, 256), "fp32"), sim.spec((1 << 18, 8), "fp32")
    assert kinds_of(column, *operands, runtime="static")["narrow"]["is_bound"]


def test_a_triton_kernel_is_told_its_constexpr():
    x = sim.spec((4096, 1000), "fp32")
    result = sim.simulate(example("softmax")[(4096,)], x, x, 4096, 1000, ROWS=1, BLOCK=1024)
    step = steps_of(result)[0]
    assert ("ROWS" in step["advice"], step["kind"]) == (True, "dispatch")
    assert step["time_us"] < result.time_us / 3


@pytest.mark.parametrize("device", ["a2", "950pr"])
def test_a_triton_kernel_hands_its_products_to_the_vector_cores(device):
    x, launch = sim.spec((1, 256, 128), "fp16"), example("flash")[(4, 1)]
    result = sim.simulate(launch, x, x, x, x, 256, 0.1, BM=64, BN=64, WIDTH=128, device=device)
    assert all(result.pipes[name].busy_us for name in ("CUBE", "FIXP", "VECTOR"))
    roofline = result._run.roofline  # The softmax is more work than the products.
    assert roofline.compute_us > 2 * roofline.cube_us > 0


def test_the_roofline_is_the_more_work_of_the_two_kinds_of_core_whichever_is_busier():
    def floor_us(cube_rows, depth):
        @pypto.frontend.jit
        @annotated
        def kernel(x, w, product, out):
            pypto.set_vec_tile_shapes(32, 512)
            out[:] = x.exp()
            if cube_rows:
                pypto.set_cube_tile_shapes([cube_rows] * 2, [depth, depth], [cube_rows] * 2)
                product[:] = pypto.matmul(w, w, pypto.DT_FP32)

        x, w = sim.spec((2048, 512), "fp32"), sim.spec((256, 256), "fp16")
        result = sim.simulate(kernel, x, w, sim.spec((256, 256), "fp32"), x)
        return result._run.cores.unit, result._run.roofline.compute_us

    vector_us = floor_us(0, 0)[1]
    assert floor_us(16, 16) == ("cube", vector_us)
    assert floor_us(128, 128) == ("vector", vector_us)


def test_a_loss_is_not_told_as_the_most_that_a_rewrite_gains():
    @triton.jit
    def doubled(x, out, BLOCK: tl.constexpr):
        row = tl.program_id(0) * 1024
        if BLOCK:
            tl.store(out + row + tl.arange(0, BLOCK), 2 * tl.load(x + row + tl.arange(0, BLOCK)))
        else:
            for n in range(1024):
                tl.store(out + row + n, 2 * tl.load(x + row + n))

    x = sim.spec((48, 1024), "fp32")
    slow, rewritten = (sim.simulate(doubled[(48,)], x, x, BLOCK=n) for n in (0, 1024))
    said = " ".join(str(slow).split())
    floor_us = float(said.partition("as far as the roofline: ")[2].split()[0])
    assert floor_us < rewritten.time_us < steps_of(slow)[0]["time_us"]
    assert "with this cost alone gone" in said


def test_a_step_that_needs_another_fixed_grid_says_so():
    x, launch = sim.spec((4096, 1000), "fp32"), example("softmax")[(4096,)]
    step = steps_of(sim.simulate(launch, x, x, 4096, 1000, ROWS=1, BLOCK=1024))[0]
    rows = next(x for key, x in step["choices"].items() if key.endswith("ROWS"))
    assert f"with grid {4096 // rows} at " in step["advice"]
    again = sim.simulate(launch, x, x, 4096, 1000, ROWS=1, BLOCK=1024, tile=step["choices"])
    assert again.time_us == step["time_us"]


SQUARES = """
import pypto

STEP = 64

@pypto.frontend.jit
def norm(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 2048)
    total = pypto.full([32, 1], 0.0, pypto.DT_FP32)
    for k in pypto.loop(x.shape[1] // STEP):
        part = pypto.cast(pypto.view(x, [32, STEP], [0, k * STEP]), pypto.DT_FP32)
        total[:] = total + pypto.sum(part * part, -1, keepdim=True)
    out[:] = pypto.cast(pypto.sqrt(total), pypto.DT_BF16)
"""


def test_a_value_that_skips_a_little_of_the_input_is_dropped_with_the_reason(script):
    """4,096 leaves out 64 of 4,160 columns, which moves the norm by less than bf16 shows."""
    with named_kernel(f"{script(SQUARES)}::norm") as kernel:
        given = sim.spec((32, 4160), "bf16"), sim.spec((32, 1), "bf16")
        found = sim.tune(kernel, *given, params={"STEP": [320, 4096]})
    assert "+STEP = 320" in found.patch
    assert "STEP cannot be 4096: the kernel then reads other parts" in " ".join(str(found).split())


def test_values_that_leave_a_loop_empty_do_not_hide_the_constant(script):
    with named_kernel(f"{script(SQUARES)}::norm") as kernel:
        result = sim.simulate(kernel, sim.spec((32, 4096), "bf16"), sim.spec((32, 1), "bf16"))
        assert result.to_dict()["next_step"]["constant"] == "STEP"


def agree(wanted, found, dtype):
    return error_of(wanted, found, dtype, last_place(dtype)).is_within(ROUNDING)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_rounding_passes_for_the_same_result_and_coarser_groups_do_not(dtype):
    kind = sim.spec(1, dtype).dtype
    size_bytes = kind.bytes_of(1 << 16)
    x = Filling(kind, size_bytes, 0).between(0, size_bytes).view(kind.numpy).astype(np.float32)

    def quantised(group):
        scales = np.abs(x.reshape(-1, group)).max(1, keepdims=True) / 127
        return (np.rint(x.reshape(-1, group) / scales) * scales).ravel().astype(kind.numpy)

    def summed(order):
        return np.cumsum(x.reshape(-1, 64)[:, ::order], 1)[:, -1].astype(kind.numpy)

    assert agree(summed(1), summed(-1), kind)
    assert not agree(quantised(32), quantised(8192), kind)


def test_one_large_result_excuses_no_error_in_the_others():
    wanted = np.float16([200, *[0.5] * 999])
    assert not agree(wanted, np.float16([200, 0, *[0.5] * 998]), sim.spec(1, "fp16").dtype)


SECOND_KERNEL = """CHUNK = 2
ROWS = 4 * CHUNK

def helper(x):
    return x[:ROWS]

@pypto.frontend.jit
def other(x: pypto.Tensor(), out: pypto.Tensor()):
    out[:] = helper(x)
"""


def test_a_constant_that_another_kernel_reads_is_neither_searched_nor_advised(script):
    path = script(head=SECOND_KERNEL)
    with pytest.raises(sim.InputError, match="the kernel other reads CHUNK too"):
        tuned(path, CHUNK=[64])
    with named_kernel(f"{path}::norm") as kernel:
        assert "CHUNK" not in str(sim.simulate(kernel, X, X))


def test_a_constant_that_sizes_the_scripts_data_is_told(script):
    found = tuned(script(head="CHUNK = 2\nN = CHUNK * 8\ny = np.zeros(N)"), CHUNK=[64])
    assert "Line 7 uses CHUNK outside the kernel" in " ".join(str(found).split())


def test_a_word_among_a_numbers_values_is_refused(script):
    with pytest.raises(sim.InputError, match="CHUNK is a number, and 'abc' is not"):
        tuned(script(), CHUNK=["abc", 16])


@pytest.mark.parametrize(
    ("value", "said"),
    [(0, "s.py:11: a loop's step cannot be 0."), (300, "s.py:7: 12% of the output out is never")],
)
def test_a_value_at_which_the_kernel_goes_wrong_is_told_with_line_and_cause(script, value, said):
    text = NORM.replace("0, 2048, {step}", "0, 2048 // max(1, {step}) * {step}, {step}")
    found = tuned(script(text), CHUNK=[value])
    assert f"CHUNK cannot be {value}: {said}" in " ".join(str(found).split())


CHAINS = """
import pypto

@pypto.frontend.jit
def norm(x: pypto.Tensor(), out: pypto.Tensor()):
    pypto.set_vec_tile_shapes(8, 256)
    for i in pypto.loop(0, {step}, 8):
        total = x[i : i + 8] * 1.0
        for _ in pypto.loop(30):
            total[:] = total * 0.5
        out[i:] = total
"""


@pytest.mark.parametrize(("rows", "is_tried"), [(64, False), (256, True)])
def test_longer_batches_are_tried_on_a_long_kernel_and_pay_for_a_later_start(
    script, rows, is_tried
):
    x, device = sim.spec((rows, 256), "fp32"), sim.device("a2")
    with named_kernel(f"{script(CHAINS, step=rows)}::norm") as kernel:
        subject = kernel.bind((x, x), {}).searching({})
        bench = trying.Bench(subject, subject.trace(device, None, Need.VERDICT), device, None)
        keys = [x.key for x in bench.sites if x.kind == "stitch_function_max_num"]
        assert bool(keys) == is_tried
        for key in keys:
            trials = bench.begin([], 1, 60, lambda *_: None)
            own_us, score = trials.score(Choices()), trials.score(Choices({key: 256}))
            time_us = trials.outcomes[frozenset({(key, 256)})].time_us
            # PyPTO's guide: with 512 in place of 128, 977 - 150 us lie outside the cores, not 803 - 180.
            assert score - time_us == pytest.approx(((977 - 150) - (803 - 180)) / 3)
            assert time_us < own_us
