"""A wrong kernel or launch gets one message, at its line."""

import inspect

import numpy as np
import pytest
from triton_kernels import stored

import ascendsim as sim
from ascendsim import triton
from ascendsim.triton import language as tl


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"test_triton_faults.py:{first + next(n for n, x in enumerate(lines) if text in x)}"


def only_error(verdict):
    (finding,) = (x for x in verdict.findings if x.level == "error")
    return finding


@triton.jit
def shifted(x, out, read_step, write_step):
    at = tl.arange(0, 64)
    block = tl.load(x + tl.program_id(0) * read_step + at)
    tl.store(out + tl.program_id(0) * write_step + at, block)


@pytest.mark.parametrize("given", [sim.spec, np.zeros])
@pytest.mark.parametrize(
    ("sizes", "step", "culprit"),
    [((255, 256), 64, "tl.load"), ((256, 255), 64, "tl.store"), ((256, 256), -64, "tl.load")],
)
def test_an_access_out_of_bounds(given, sizes, step, culprit):
    tensors = [given(n, "float32") for n in sizes]
    assert (
        line_of(shifted, culprit)
        in only_error(sim.check(shifted[(4,)], *tensors, step, 64)).message
    )
    assert sim.check(shifted[(3,)], *tensors, 64, 64).ok


def test_an_index_from_data_that_strays():
    x, out = np.zeros(8, np.float32), np.zeros(4, np.float32)
    with pytest.raises(sim.SimError, match=r"kernels\.py:\d+"):
        stored.gather_elements[(1,)](x, np.array([0, 1, 8, 2], np.int32), out, 4, BLOCK=4)


@pytest.mark.parametrize("size", [1, 4])
def test_a_stray_read_counts_only_if_its_where_takes_it(size):
    @triton.jit
    def previous(ends, out, SKIPPED: tl.constexpr, N: tl.constexpr):
        at = tl.program_id(0) * N + tl.arange(0, N)
        tl.store(out + at, tl.where(at == SKIPPED, -5, tl.load(ends + at - 1, at < 8)))

    ends, out = np.arange(10, 18, dtype=np.int32), np.zeros(8, np.int32)
    previous[(8 // size,)](ends, out, 0, size)
    assert out.tolist() == [-5, *range(10, 17)]
    assert only_error(sim.check(previous[(8 // size,)], ends, out, 1, size)).code == "out_of_bounds"


def test_programs_that_race_on_a_store():
    x, out = np.arange(256, dtype=np.float32), np.zeros(256, np.float32)
    assert (
        line_of(shifted, "tl.store") in only_error(sim.check(shifted[(4,)], x, out, 64, 63)).message
    )
    assert not out.any(), "check writes nothing"
    with pytest.raises(sim.RuleError):
        shifted[(4,)](x, out, 64, 63)
    assert sim.check(shifted[(4,)], x, out, 0, 0).ok, "equal values leave no doubt"


def test_programs_that_add_to_one_place_without_an_atomic_race_whatever_they_add():
    @triton.jit
    def add_one(total):
        tl.store(total, tl.load(total) + 1)

    assert only_error(sim.check(add_one[(2,)], np.zeros(1, np.float32))).code == "race"
    assert sim.check(add_one[(1,)], np.zeros(1, np.float32)).ok


@pytest.mark.parametrize("function", [np.exp, lambda x: x + 1])
def test_a_function_of_the_host_cannot_take_a_block(function):
    @triton.jit
    def kernel(x):
        tl.store(x, function(tl.load(x)))

    assert "no Triton function" in only_error(sim.check(kernel[(1,)], sim.spec(1, "fp32"))).message


def test_a_mask_of_integers_does_not_compile():
    @triton.jit
    def kernel(x):
        tl.store(x + tl.arange(0, 8), 1.0, mask=tl.arange(0, 8) % 2)

    assert not sim.check(kernel[(1,)], sim.spec(8, "fp32")).compiles


def test_an_unsupported_call_fails_by_name_at_its_line():
    @triton.jit
    def kernel(out):
        tl.store(out, tl.inline_asm_elementwise("nop"))

    with pytest.raises(sim.SimError, match="inline_asm_elementwise is not supported") as caught:
        sim.check(kernel[(1,)], sim.spec(1, "fp32"))
    assert line_of(kernel, "inline_asm") in str(caught.value)


def test_shapes_that_do_not_match_are_refused_at_their_line():
    @triton.jit
    def kernel(out):
        tl.store(out + tl.arange(0, 8), tl.arange(0, 8) + tl.arange(0, 16))

    verdict = sim.check(kernel[(1,)], sim.spec(8, "int32"))
    assert not verdict.compiles
    assert line_of(kernel, "tl.store") in only_error(verdict).message


X = sim.spec(64, "fp32")


@pytest.mark.parametrize(
    ("launch", "keywords", "said"),
    [
        (stored.add, {"BLOCK": 64}, "needs its grid"),
        (stored.add[(1, 1, 1, 1)], {"BLOCK": 64}, "one to three whole numbers"),
        (stored.add[(1.5,)], {"BLOCK": 64}, "one to three whole numbers"),
        (stored.add[(1,)], {}, "needs its argument BLOCK"),
        (stored.add[(1,)], {"BLOCK": 64, "multibufer": True}, "multibuffer"),
        (stored.add[(1,)], {"BLOCK": 64, "n": 3}, "n is given twice"),
        (stored.add[(1,)], {"BLOCK": 64, "runtime": "pypto"}, "only under runtime=triton"),
        (stored.add[(1,)], {"BLOCK": 64, "tile": (64,)}, "constexprs"),
    ],
)
def test_a_wrong_launch(launch, keywords, said):
    with pytest.raises(sim.SimError, match=said):
        sim.simulate(launch, X, X, X, 64, **keywords)


def test_a_loop_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr("ascendsim.simulator.values.grid.lanes.MAX_WHILE_ITERATIONS", 100)

    @triton.jit
    def spin(flag):
        while tl.load(flag) == 0:
            tl.store(flag, 0)

    with pytest.raises(sim.SimError, match=line_of(spin, "while")):
        spin[(1,)](np.zeros(1, np.int32))
