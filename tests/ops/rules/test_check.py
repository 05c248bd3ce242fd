"""Verdicts against the real compiler's, and the promises that `check` makes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, codes, devices, json_lines

import ascendsim as sim

CAUSES = {"other": {"tile", "attr"}}


def verdict_of(case):
    pairs = zip(case["inputs"], case["dtypes"], strict=True)
    operands = [sim.spec([int(n) for n in shape.split("x")], dtype) for shape, dtype in pairs]
    operands += [] if case["scalar"] is None else [case["scalar"]]
    cube_tile = case["cube_tile"] and [case["cube_tile"][axis] for axis in "mkn"]
    return sim.check(case["op"], *operands, tile=case["tile"], cube_tile=cube_tile, **case["attrs"])


@pytest.mark.parametrize(
    "path", sorted(DATA.glob("pypto_verdicts*.jsonl")), ids=lambda path: path.stem
)
def test_agreement_with_the_compiler(path):
    cases, misses = json_lines(path.name), []
    for case in cases:
        verdict = verdict_of(case)
        found = {finding.code for finding in verdict.findings if finding.basis == "compiler"}
        wanted = CAUSES.get(case["cause"], {case["cause"]})
        if verdict.compiles != case["accepted"] or not (case["accepted"] or found & wanted):
            misses.append((case["id"], found))
    assert len(misses) <= len(cases) // 500, misses


extents = st.sampled_from([1, 3, 16, 33, 64, 100, 256, 1000, 4096, 30000])
VECTOR_CALLS = [
    ("add", "fp16 fp16"), ("add", "bf16 bf16"), ("bitwise_xor", "int8 int8"), ("exp", "fp32"),
    ("sin", "fp16"), ("pow", "fp16 fp16"), ("lt", "fp32 fp32"), ("where", "bool bf16 bf16"),
    ("floor_div", "int8 int8"), ("sum", "bf16"), ("amax", "fp16"), ("prod", "int32"), ("mean", "fp16"),
    ("softmax", "fp32"), ("layer_norm", "bf16"), ("gelu", "fp16"), ("tanh", "bf16"),
]  # fmt: skip


def assert_promises_hold(op, operands, key, tile, **keywords):
    verdict = sim.check(op, *operands, **{key: tile}, **keywords)
    again = sim.check(op, *operands, **{key: verdict.suggestion}, **keywords)
    assert again.ok
    assert {f.rule for f in again.findings if f.basis != "advice"} <= {
        "tolerated_dtype",
        "one_stretched_axis",
    }
    for passing in [verdict.suggestion] + [tile] * verdict.ok:
        run = sim.simulate(op, *operands, **{key: passing}, **keywords)._run
        assert all(use.peak_bytes <= use.capacity_bytes for use in run.memory.values())


@settings(max_examples=200)
@given(
    st.sampled_from(VECTOR_CALLS),
    st.lists(extents, min_size=1, max_size=2),
    st.lists(extents | st.just(0), min_size=1, max_size=3),
    devices,
    st.data(),
)
def test_vector_suggestions_pass_and_what_passes_simulates(call, shape, tile, device, data):
    op, dtypes = call
    shape = [2] * data.draw(st.integers(0, 1)) + shape
    keywords = (
        {"dim": data.draw(st.integers(-len(shape), -1))}
        if op in ("sum", "amax", "prod", "softmax")
        else {}
    )
    operands = [sim.spec(shape, dtype) for dtype in dtypes.split()]
    assert_promises_hold(op, operands, "tile", tuple(tile), device=device, **keywords)


levels = st.tuples(
    st.sampled_from([0, 8, 16, 40, 64, 128, 256, 512]), st.sampled_from([1, 1, 2, 8, 1.5])
)


@settings(max_examples=120)
@given(
    st.tuples(extents, extents, extents),
    st.tuples(levels, levels, levels),
    st.sampled_from(["fp16", "fp32", "int8"]),
    st.booleans(),
    devices,
)
def test_cube_suggestions_pass_and_what_passes_simulates(mkn, tile, dtype, biased, device):
    m, k, n = (min(extent, 4096) for extent in mkn)
    bias = sim.spec((n,), "int32" if dtype == "int8" else "fp32") if biased else None
    tile = tuple((inner, int(inner * times)) for inner, times in tile)
    operands = [sim.spec((m, k), dtype), sim.spec((k, n), dtype)]
    assert_promises_hold("matmul", operands, "cube_tile", tile, device=device, bias=bias)


def test_an_overflow_shows_its_sum_and_the_line_to_paste():
    x = sim.spec((1024, 100), "bf16")
    text = " ".join(str(sim.check("add", x, x, tile=(256, 100))).split())
    # Promoted to fp32, a row of 400 B is padded to 416, so each operand takes 256 x 416 B.
    for part in ("212,992 B", "196,608 B", "106,496 B", "promoted to fp32", "padding", "axis 0"):
        assert part in text
    assert f"pypto.set_vec_tile_shapes({196608 // 2 // 416}, 112)" in text


@pytest.mark.parametrize(
    ("shape", "tile", "code"),
    [
        ((4096, 4096), (8, 4096), "single_buffer"),
        ((1024, 4096), (128, 16), "short_burst"),
        ((2048, 4112), (16, 256), "misaligned_burst"),
        ((64, 4096), (4, 4096), "idle_cores"),
        ((49, 4096), (1, 4096), "uneven_wave"),
        ((6000, 1024), (1, 1024), "tile_count"),
        ((4096, 4096), (12, 4096), "ub_reserved"),
    ],
)
def test_advice(shape, tile, code):
    x = sim.spec(shape, "fp16")
    verdict = sim.check("add", x, x, tile=tile)
    assert verdict.ok
    assert code in codes(verdict, "warning")
    assert not sim.check("add", x, x, tile=tile, strict=True).ok


def test_a_good_tile_draws_no_finding():
    x = sim.spec((5952, 1024), "fp16")
    assert sim.check("add", x, x, tile=(1, 1024), strict=True).findings == ()


def test_levels():
    x, row = sim.spec((4, 32, 64), "fp32"), sim.spec((1, 1, 64), "fp32")
    lifted = sim.check("add", x, row, tile=(2, 32, 64))
    assert (lifted.ok, lifted.compiles) == (True, False)
    assert codes(sim.check("softmax", sim.spec((8, 64), "fp16"), tile=(8, 64)), "warning") == {
        "dtype"
    }
    assert "950PR" in str(sim.check("exp", x, tile=(1, 1, 64), device="950pr")).split("Note")[1]


def test_force_leaves_only_physical_capacities():
    x = sim.spec((1 << 20,), "int64")
    assert not sim.check("add", x, x, tile=(1024,), device="950pr").ok
    # Two 128 KiB buffers fill the 950's physical UB, of which PyPTO is offered 8 KiB less.
    assert [
        sim.check("add", x, x, tile=(n,), device="950pr", force=True).ok for n in (16384, 16388)
    ] == [True, False]


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "count"),
    [
        ("attention", (1, 128, 2, 64), "fp16", 3),
        ("attention", (1, 4, 2, 8192), "fp16", 3),
        ("matmul", (64, 64), "fp8e4m3", 2),
    ],
)
def test_no_verdict_of_pypto_is_claimed_where_it_cannot_be_asked(op, shape, dtype, count):
    operands = [sim.spec(shape, dtype)] * count
    verdicts = [sim.check(op, *operands, cube_tile=((64, 64),) * 3)]
    try:
        sim.simulate(op, *operands)
    except sim.RuleError as error:
        verdicts.append(error.verdict)
    for verdict in verdicts:
        assert not verdict.compiles
        assert "PyPTO" not in str(verdict).splitlines()[0]
