"""Findings on whole kernels: their lines, their mends, and what they do to a run."""

import json
import re
import textwrap

import numpy as np
import pytest
from support import annotated, called, command

import ascendsim as sim
from ascendsim import pypto as p

FP32 = p.DT_FP32
X = np.arange(32 * 64, dtype=np.float32).reshape(32, 64)


def jit(body):
    return p.frontend.jit(annotated(body))


def told(kernel, findings):
    """Each code, with its line counted from the kernel's decorator."""
    return [(x.code, x.line - kernel.__wrapped__.__code__.co_firstlineno) for x in findings]


def test_every_mistake_comes_at_once_also_from_a_branch_not_taken():
    @jit
    def kernel(x: p.Tensor([p.DYNAMIC, 64], FP32), half, out):
        p.set_vec_tile_shapes(8, 64)
        whole = x + 1.0
        for i in p.loop(4):
            rows = x[8 * i : 8 * i + 8]
            if i == 99:
                out[8 * i :] = rows + half[0:8]
            else:
                out[8 * i :] = rows.abs()
            half[0:] = p.cast(rows, np.float16, colour=1)
        return whole

    verdict = sim.check(kernel, X, X.astype(np.float16), 0 * X)
    expected = [("dynamic", 3), ("dtype", 7), ("missing", 9), ("return", 11)]
    assert set(expected) <= set(told(kernel, verdict.findings))
    assert (verdict.ok, verdict.compiles) == (False, False)
    with pytest.raises(sim.RuleError):
        sim.simulate(kernel, X, X.astype(np.float16), 0 * X)


def test_a_call_says_what_pypto_would_refuse_once_and_goes_on(capsys):
    @jit
    def kernel(x: p.Tensor([p.DYNAMIC, 64], FP32), out):
        p.set_vec_tile_shapes(8, 64)
        out[:] = x + 1.0

    out = 0 * X
    kernel(X, out)
    kernel(X, out)
    assert (out == X + 1).all()
    assert capsys.readouterr().err.count("PyPTO would refuse this: test_kernel_checks.py:") == 1


def test_a_refusal_of_one_release_is_a_warning_that_a_run_only_counts():
    @jit
    def kernel(x, out):
        p.set_vec_tile_shapes(8, 64)
        for i in range(4):
            if i == 1:
                break
            out[:] = x + 1.0

    verdict = sim.check(kernel, X, X)
    assert (verdict.ok, verdict.compiles) == (True, False)
    assert "Only PyPTO 0.2.0" in str(verdict)
    assert not sim.check(kernel, X, X, strict=True).ok
    shown = str(sim.simulate(kernel, X, 0 * X))
    assert "Only PyPTO" not in shown
    assert "1 more warning" in shown


def test_a_suggested_tile_passes_every_op_under_its_setter():
    def norm(rows):
        @jit
        def kernel(x, out):
            p.set_vec_tile_shapes(*rows)
            out[:] = p.cast(p.cast(x, FP32) * p.cast(x, FP32) + p.cast(x, FP32), p.DT_BF16)

        return kernel

    x = sim.spec((64, 7168), "bf16")
    with pytest.raises(sim.RuleError) as raised:
        norm((8, 7168))(x, x)
    tile = raised.value.verdict.suggestion
    assert tile == (3, 7168)  # Two rows of fp32 are 57,344 B, and UB holds 196,608.
    assert sim.check(norm(tile), x, x).ok
    messages = [finding.message for finding in sim.check(norm((8, 7168)), x, x).findings]
    assert set(re.findall(r"set_vec_tile_shapes\((.*?)\)", " ".join(messages))) == {"3, 7168"}


def rebinds_a_view(x, out):
    part = p.view(out, [8, 64], [0, 0])
    part[:] = x[0:8] + 1.0


def overflows(x, out):
    out[:] = p.cast(p.cast(x * 64.0, p.DT_FP16), FP32)


def reads_past_the_last_tile(x, out):
    for i in p.loop(5):
        out[8 * i :] = p.view(x, [8, 64], [8 * i, 0]) + 1.0


@pytest.mark.parametrize(
    ("body", "code", "line"),
    [(rebinds_a_view, "rebound_view", 2), (overflows, "overflow", 1), (reads_past_the_last_tile, "out_of_range", 2)],
)  # fmt: skip
def test_what_compiles_but_misleads_is_told_at_its_line(body, code, line, capsys):
    kernel = p.frontend.jit(p.options(vec_tile_shapes=[8, 64])(annotated(body)))
    found = {x.code: x for x in called(kernel, X, 0 * X)._run.findings}
    assert (found[code].level, found[code].line) == ("warning", body.__code__.co_firstlineno + line)
    assert found[code].message in capsys.readouterr().err
    assert "nothing_written" not in found


@pytest.mark.parametrize("values", [True, False])
def test_parallel_writes_that_only_touch_draw_no_warning(values):
    def findings(step):
        @jit
        def kernel(x, out):
            p.set_vec_tile_shapes(8, 64)
            for i in p.loop(4, parallel=True):
                out[step * i :] = x[0:8] + 1.0

        return [x.code for x in called(kernel, X, 0 * X, values=values)._run.findings]

    assert findings(8) == []
    with pytest.raises(sim.RuleError, match="parallel_overlap"):
        findings(7)


def test_a_cache_update_and_an_overflow_that_cancels_are_not_printed(capsys):
    @jit
    def update(x, slot, cache):
        p.set_vec_tile_shapes(8, 64)
        cache[slot[0] :] = p.reciprocal(p.exp(x[0:1] * 100.0) + 1.0)

    result = called(update, X, np.int32([5]), 0 * X)
    assert {x.code for x in result._run.findings} == {"unwritten_output", "overflow"}
    assert not capsys.readouterr().err


def test_what_shipped_kernels_do_is_not_refused():
    @jit
    def kernel(x, cache, slots, rows, sums, product, flat):
        p.set_vec_tile_shapes(8, 64)
        p.set_cube_tile_shapes([32, 32], [64, 64], [32, 32])
        cache[:] = p.scatter_update(cache, -2, slots, rows)
        sums[:] = p.sum(p.cast(x[0:1], p.DT_FP16), -1, True)
        product[:] = p.matmul(x, x, p.DT_BF16, b_trans=True)
        scratch = p.tensor([32, 64], FP32)
        scratch[:] = p.tensor([32, 64], FP32)
        flat.move(x * 2.0)

    cache, rows, sums = (
        np.zeros((8, 64), np.int8),
        np.ones((1, 64), np.int8),
        np.zeros((1, 1), np.float16),
    )
    product, flat = (
        np.zeros((32, 32), sim.spec(1, "bf16").dtype.numpy),
        np.zeros(X.size, np.float32),
    )
    sim.simulate(kernel, X, cache, np.int32([[3]]), rows, sums, product, flat)
    assert cache.sum(1).tolist() == [0, 0, 0, 64, 0, 0, 0, 0]
    assert sums.item() == sum(range(64))
    np.testing.assert_allclose(product.astype(float), X @ X.T, 2**-8)
    assert (flat == 2 * X.ravel()).all()


SCRIPT = """
    import sys
    import numpy as np
    import pypto

    @pypto.frontend.jit
    def first(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(int(sys.argv[1]), 512)
        out[:] = x + 1.0

    @pypto.frontend.jit
    def second(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 64)
        out[:] = x.abs() if "abs" in sys.argv else pypto.abs(x)

    x = np.ones((512, 512), np.float32)
    print("mine")
    first(x, out := x.copy())
    assert (out == 2).all()
    second(x, x.copy())
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "s.py").write_text(textwrap.dedent(SCRIPT))
    return lambda line: command(*line.split(), cwd=tmp_path)


def test_check_judges_every_launch_of_a_script(run):
    refused = run("check --json s.py -- 512 abs")
    report = json.loads(refused.stdout)
    assert (refused.returncode, report["ok"], report["compiles"]) == (1, False, False)
    assert [(x["code"], x["file"], x["line"]) for x in report["findings"]] == [
        ("ub_overflow", "s.py", 9),
        ("missing", "s.py", 14),
    ]
    assert run("check s.py 8").returncode == 0


def test_strict_is_a_gate_and_plain_kernel_is_not(run):
    plain = run("kernel s.py 8 abs")
    assert (plain.returncode, "PyPTO would refuse this: s.py:14" in plain.stderr) == (0, True)
    assert run("kernel --strict s.py 8 abs").returncode == 1
    assert run("kernel --strict s.py 8").returncode == 0


@pytest.mark.parametrize(
    ("line", "text", "said"),
    [
        ("kernel t.py", "def test_a():\n    pass\n", "pytest --ascendsim a2 t.py"),
        ("check t.py", "print(1)\n", "launched no kernel"),
        ("kernel --strict t.py", "print(1)\n", "launched no kernel"),
        ("check t.py", "1 / 0\n", "not checked to its end"),
    ],
)
def test_a_gate_does_not_pass_what_it_has_not_seen(run, tmp_path, line, text, said):
    (tmp_path / "t.py").write_text(text)
    done = run(line)
    assert (done.returncode, said in done.stderr) == (2, True)


HEAD = """
import numpy as np, pypto

@pypto.frontend.jit
def add(x: pypto.Tensor(), out: pypto.Tensor(), rows):
    pypto.set_vec_tile_shapes(rows, 512)
    out[:] = x + 1.0

x = np.zeros((2048, 512), np.float32)
add(x, out := x.copy(), 8)
"""
BUILT = """
a, b = pypto.tensor([-1, 64], pypto.DT_FP32), pypto.tensor([8, 64], pypto.DT_FP16)
with pypto.function("never run", a, b):
    pypto.set_vec_tile_shapes(8, 64)
    b[:] = a[0:8] + b
"""


@pytest.mark.parametrize(
    ("line", "tail", "status"),
    [
        ("check", "prnt(1)", 2),
        ("check", "if not out.all(): raise SystemExit(1)", 0),
        ("check", "if not out.all(): raise SystemExit(1)\nadd(x, out, 512)", 1),
        ("kernel --strict", "try: add(x, out, 512)\nexcept Exception: pass", 1),
        ("check", BUILT, 1),
        ("kernel --strict", BUILT, 1),
    ],
)
def test_no_refusal_slips_past_a_gate(run, tmp_path, line, tail, status):
    (tmp_path / "t.py").write_text(HEAD + tail)
    assert run(f"{line} t.py").returncode == status


def test_strict_holds_no_advice_for_a_lone_op_against_a_kernel():
    @jit
    def kernel(x, out):
        p.set_vec_tile_shapes(8, 2048)
        out[:] = p.cast(p.sum(x, -1, keepdim=True), p.DT_INT32)

    column = sim.spec((1024, 1), "fp32")
    assert not sim.check("cast", column, out_dtype="int32", tile=(8, 2048), strict=True).ok
    assert sim.check(
        kernel, sim.spec((1024, 2048), "fp32"), sim.spec((1024, 1), "int32"), strict=True
    ).ok


@pytest.mark.parametrize("scale", [np.sqrt, lambda n: n**-0.5])
def test_host_arithmetic_on_a_dynamic_size_is_one_mistake(scale):
    @jit
    def kernel(x: p.Tensor([p.DYNAMIC, 64], FP32), out):
        p.set_vec_tile_shapes(8, 64)
        out[:] = x[0:32] * scale(x.shape[0])

    (finding,) = sim.check(kernel, X, 0 * X).findings
    assert finding.code == "symbolic"
    assert "known only at run time" in finding.message


def test_a_kernel_that_would_not_compile_is_not_headed_ok():
    def body(x, out):
        p.set_vec_tile_shapes(8, 64)
        out[:] = x + 1.0

    assert str(sim.check(jit(body), X, X)).startswith("OK")
    text = str(sim.check(p.jit(body), X, X))
    assert text.startswith("WOULD NOT COMPILE")
    assert "Write pypto.frontend.jit" in " ".join(text.split())


@pytest.mark.parametrize(
    ("options", "by_old", "by_new"),
    [
        ({"vec_nbuffer_setting": {"DEFAULT": 4}}, True, False),
        ({"vec_nbuffer_setting": {-1: 2, "DEFAULT": 4}}, True, True),
        ({"cube_l1_reuse_setting": {-1: (2, "left")}}, True, False),
        ({"sg_set_scope": (1, True, False)}, True, False),
        ({"sg_set_scope": (1, 1, 0)}, True, True),
        ({"ooo_sched_mode": "fast"}, True, True),
        ({"sg_set_ooo_scope": 0}, True, True),
        ({"pg_upper_bound": 5000}, False, True),
        ({"pg_upper_bound": 5000, "ooo_sched_mode": "HLF"}, True, True),
    ],
)
def test_each_release_judges_an_option(options, by_old, by_new):
    """What 9.2 refuses is read from its config.py."""

    def body(x, out):
        p.set_vec_tile_shapes(8, 64)
        out[:] = x + 1.0

    verdict = sim.check(p.frontend.jit(annotated(body), pass_options=options), X, X)
    assert (verdict.compiles, verdict.ok) == (not by_old, not (by_old and by_new))
