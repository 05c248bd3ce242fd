"""The cost of compiling, against what the real compilers took."""

import json
from statistics import median

import pytest
from compile_cases import A2, call_of, rows_of, traced

import ascendsim as sim
from ascendsim import pypto
from ascendsim.host.scripts import check_script
from ascendsim.ops.ir.subject import Need
from ascendsim.ops.stacks.pypto.compiler.cost import totals_of
from ascendsim.ops.stacks.stack import stack_of

ROWS = sim.spec((256, 64), "fp32")


def cost_of(kernel):
    return stack_of(kernel.options).compile_cost(kernel, A2)


def first(stack, name):
    return next(row for row in rows_of(stack) if row["kernel"] == name)


def changed(row, **settings):
    return row | {"settings": json.dumps(json.loads(row["settings"]) | settings)}


@pytest.fixture(scope="module")
def compiled():
    """The benchmark takes every row. These have each kernel, and each kind of branch."""
    rows = [x for n, x in enumerate(rows_of("pypto")) if n % 4 == 0 or x["kernel"] == "branches"]
    return [(row, traced("pypto", row)) for row in rows]


def test_graphs_and_their_ops_are_those_that_pypto_made(compiled):
    for row, kernel in compiled:
        totals = totals_of(kernel)
        assert totals.graphs == pytest.approx(int(row["graphs"])), row
        assert totals.ops == pytest.approx(int(row["graph_ops"]), rel=0.35), row


def test_time_and_memory_are_near_pyptos(compiled):
    seconds = [abs(cost_of(x).seconds / float(row["cpu_s"]) - 1) for row, x in compiled]
    memory = [abs(cost_of(x).memory_bytes / int(row["peak_bytes"]) - 1) for row, x in compiled]
    assert median(seconds) < 0.2
    assert max(seconds) < 0.6
    assert max(memory) < 0.25


def test_tritons_time_follows_its_unrolling_and_not_its_blocks():
    rows = [row for row in rows_of("triton") if row["kernel"] == "scale"]
    seconds = [cost_of(traced("triton", row)).seconds for row in rows]
    assert seconds == pytest.approx([float(row["cpu_s"]) for row in rows], rel=0.25)


def test_neither_iterations_nor_valid_shapes_nor_a_survey_change_it():
    row = changed(first("pypto", "softmax"), unroll=[4, 1])
    short = row | {"operands": "5x1024:fp32 5x1024:fp32"}
    cost = cost_of(traced("pypto", row))
    assert cost_of(traced("pypto", short)) == cost == cost_of(traced("pypto", row, Need.VERDICT))


def test_a_condition_that_is_asked_twice_makes_two_paths():
    @pypto.frontend.jit
    def kernel(x: pypto.Tensor(), out: pypto.Tensor()):
        pypto.set_vec_tile_shapes(8, 64)
        for i in pypto.loop(0, 256, 64):
            y = x[i : i + 64] * 2.0
            if pypto.is_loop_end(i):
                y = y.exp()
            if pypto.is_loop_end(i):
                y = y + 1.0
            out[i:] = y

    assert totals_of(kernel.bind([ROWS, ROWS], {}).trace(A2, None, Need.TRIAL).alone).graphs == 2


def test_paths_past_counting_are_reported_in_words():
    row = changed(first("pypto", "branches"), unroll=[64, 1], tests="index")
    kernel, specs, keywords = call_of("pypto", row)
    assert "Compile   over an hour" in str(sim.check(kernel, *specs, **keywords))


def test_a_kernels_reports_have_it_and_an_ops_do_not():
    row = first("pypto", "softmax") | {"operands": "128x1024:fp32 128x1024:fp32"}
    kernel, specs, keywords = call_of("pypto", row)
    for verb in (sim.check, sim.simulate):
        report = verb(kernel, *specs, **keywords)
        stored = report.to_dict()
        assert stored["compile_cost"]["seconds"] == pytest.approx(float(row["cpu_s"]), rel=0.3)
        assert "s of CPU" in str(sim.load_report(stored))
        del stored["compile_cost"]  # As an earlier release wrote it.
        assert "s of CPU" not in str(sim.load_report(stored))
    assert "s of CPU" not in str(sim.check("exp", ROWS, tile=(8, 64), runtime="pypto"))


def test_a_script_pays_once_for_a_kernel_with_a_dynamic_size(tmp_path):
    def cost(sizes):
        (script := tmp_path / f"launches_{len(sizes)}.py").write_text(
            "import numpy as np, pypto\n"
            "def rows(): return pypto.Tensor([pypto.DYNAMIC, 64], pypto.DT_FP32)\n"
            "@pypto.frontend.jit\n"
            "def double(x: rows(), out: rows()):\n"
            "    pypto.set_vec_tile_shapes(8, 64)\n"
            "    for i in pypto.loop(0, x.shape[0], 8):\n"
            "        out[i:, :] = x[i : i + 8, :] * 2.0\n"
            f"for n in {sizes}: double(*np.ones((2, n, 64), np.float32))\n"
        )
        return check_script(script, (), "a2", {}).to_dict()["compile_cost"]

    assert cost([8, 32]) == cost([8]) is not None
