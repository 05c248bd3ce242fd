"""Rules and timing of the layout, index, scan and sort ops."""

import numpy as np
import pytest
from support import codes, problem_of

import ascendsim as sim


def f(*shape, dtype="fp32"):
    return sim.spec(shape, dtype)


def i(*shape, dtype="int32"):
    return sim.spec(shape, dtype)


X = f(4, 8)
# The op, a call that passes, one just beyond it, and the finding's code.
BOUNDARIES = [
    ("transpose", (f(2, 3, 4, 8), 0, 2), (f(2, 3, 4, 8), 0, 1), "attr"),
    ("transpose", (f(1, 1, 4, 8), 0, 1), (X, 0, 2), "attr"),
    ("transpose", (i(4, 8), 0, 1), (i(4, 8, dtype="int64"), 0, 1), "dtype"),
    ("permute", (X, (-1, 0)), (X, (1, 1)), "attr"),
    ("permute", (f(*[2] * 5), range(5)), (f(*[2] * 6), range(6)), "rank"),
    ("concat", ([X, f(4, 9)], 1), ([X, f(4, 9)], 0), "broadcast"),
    ("concat", ([X] * 128,), ([X, i(4, 8)],), "dtype"),
    ("reshape", (X, (-1, 16)), (X, (-1, 5)), "attr"),
    ("reshape", (X, (32, -1)), (X, (-1, -1)), "attr"),
    ("unsqueeze", (X, -3), (X, 3), "attr"),
    ("view", (X, (4, 8), (3, 7)), (X, (4, 8), (3, 8)), "attr"),
    ("assemble", (f(2, 2), (2, 6), X), (f(2), (2,), X), "rank"),
    ("atomic_add", (f(2, 2), (2, 6), X), (f(2, 2), (2, 7), X), "attr"),
    ("expand_clone", (f(1, 8), (4, 8)), (f(2, 8), (4, 8)), "broadcast"),
    ("pad", (X, (0, 1, 0, 1)), (X, (1, 1)), "attr"),
    ("pad", (i(8), (0, 1), "constant", 1), (i(8), (0, 1), "constant", 1.5), "dtype"),
    ("fillpad", (X,), (f(2, 4, 8),), "rank"),
    ("fillpad", (X, "constant", 0, (4, 0)), (X, "constant", 0, (5, 8)), "attr"),
    ("unpack", (i(8, dtype="uint8"), "int64"), (i(12, dtype="uint8"), "int64"), "attr"),
    ("gathermask", (f(6), 2), (f(6), 3), "attr"),
    ("gather", (X, 0, i(9, 8)), (X, 0, i(9, 9)), "broadcast"),
    ("gather", (X, 0, i(4, 8, dtype="int64")), (X, 0, i(4, 8, dtype="int16")), "dtype"),
    ("index_select", (X, 0, i(2, 2)), (X, 0, i(2, 2, 2)), "rank"),
    ("scatter", (X, 0, i(2, 2), f(2, 3)), (X, 0, i(2, 2), f(2, 1)), "broadcast"),
    ("scatter_", (X, 0, i(2, 2), 1e30), (X, 0, i(2, 2), float("inf")), "attr"),
    ("scatter_update", (X, -2, i(1, 2), f(2, 8)), (X, 0, i(1, 2), f(2, 8)), "attr"),
    ("index_add_", (X, 0, i(3), f(3, 8)), (X, 0, i(3), f(2, 8)), "broadcast"),
    ("index_put_", (X, [i(3), i(3)], f(3)), (X, [i(3), i(2)], f(3)), "broadcast"),
    ("index_put_", (i(4, dtype="uint8"), [i(3)], i(3, dtype="uint8")), (i(4, dtype="uint8"), [i(3)], i(3, dtype="uint8"), True), "dtype"),
    ("cumprod", (X, -2), (i(4, 8), 0), "dtype"),
    ("topk", (X, 8), (X, 9), "attr"),
    ("topk", (X, 2, 1), (X, 2, 0), "attr"),
    ("topk", (X, 2, 1, True, "MERGE_SORT"), (X, 2, 1, True, "RADIX_SELECT"), "attr"),
    ("argsort", (f(2, 2, 2, 8), 1), (f(2, 2, 2, 8), 0), "attr"),
]  # fmt: skip


@pytest.mark.parametrize(("op", "good", "bad", "code"), BOUNDARIES)
def test_rules_on_both_sides_of_their_boundaries(op, good, bad, code):
    tile = sim.check(op, *good).suggestion
    assert sim.check(op, *good, tile=tile).ok
    assert code in codes(sim.check(op, *bad, tile=tile))
    with pytest.raises(sim.RuleError):
        sim.simulate(op, *bad)


@pytest.mark.parametrize(
    ("op", "operands", "good", "bad"),
    [
        ("interleave", (X, X), (1, 8), (1, 6)),
        ("deinterleave", (X,), (1, 6), (1, 7)),
        ("gathermask", (f(64), 3), (4,), (6,)),
        ("unpack", (i(64, dtype="uint8"), "int64"), (8,), (12,)),
        ("scatter", (X, 0, i(2, 8), 1.0), (4, 8), (3, 8)),
        ("index_add__ub", (X, 0, i(9), f(9, 8)), (9, 8), (8, 8)),
        ("scatter_update", (X, -2, i(1, 4), X), (2, 8), (3, 8)),
        ("scatter_update", (X, -2, i(1, 4), X), (2, 8), (2, 7)),
        ("topk", (f(9000), 16), (16,), (15,)),
        ("topk", (f(9000), 16), (5631,), (5632,)),
        ("argsort", (f(64, 8), 0), (32, 8), (33, 8)),
    ],
)
def test_the_pages_own_tile_rules(op, operands, good, bad):
    call = problem_of(op, *operands).call
    assert [len(list(call.op.page.tile_faults(call, tile))) for tile in (good, bad)] == [0, 1]


def test_a_short_axis_that_becomes_the_last_is_not_cut():
    x = f(32, 3, 224, 224)
    assert sim.simulate("permute", x, (0, 2, 3, 1)).tile[1] == 3


def test_only_the_950_interleaves():
    compared = sim.compare("interleave", X, X)
    assert (set(compared.refused), set(compared.results)) == ({"a2", "a3"}, {"950pr", "950dt"})


@pytest.mark.parametrize(
    ("op", "operands", "keywords", "message"),
    [
        ("concat", ([],), {}, "1 to 128 tensors, not 0"),
        ("concat", [X] * 129, {}, "1 to 128 tensors, not 129"),
        ("concat", ([X, None],), {}, "holds None"),
        ("concat", ([X, 1.0],), {}, "must be a tensor"),
        ("permute", (X,), {"perm": "ab"}, "perm must be whole numbers"),
        ("pad", (X, (0, 1)), {"mode": "reflect"}, "Choose from: constant"),
        ("pad", (X, (0, 1)), {"value": "x"}, "value must be a number"),
        ("scatter", (X, 0, i(4, 8), X), {"reduce": "max"}, "add, multiply"),
        ("gathermask", (X, 8), {}, "1 to 7"),
        ("topk", (X, 0), {}, "k must be a whole number from 1"),
    ],
)
def test_unusable_input_names_its_cause(op, operands, keywords, message):
    with pytest.raises(sim.SimError, match=message):
        sim.check(op, *operands, **keywords)


def test_a_transpose_holds_input_output_and_a_temporary():
    x = f(1024, 1024)  # 3 x 128 x 128 x 4 B fill A2's UB exactly.
    full = sim.check("transpose", x, 0, 1, tile=(128, 128))
    assert full.ok
    assert "ub_overflow" in codes(full, "warning")
    assert "ub_overflow" not in codes(sim.check("transpose", x, 0, 1, tile=(112, 128)), "warning")
    assert codes(sim.check("transpose", x, 0, 1, tile=(129, 128))) == {"ub_overflow"}


def test_a_scan_holds_its_input_and_its_wider_output():
    assert sim.check("cumsum", i(64, 1024), 1, tile=(16, 1024)).ok  # 16 x 1024 x 12 B fill UB.
    assert codes(sim.check("cumsum", i(64, 1024), 1, tile=(17, 1024))) == {"ub_overflow"}


def test_gather_is_warned_when_its_table_cannot_stay_in_ub():
    def warned(columns, rows):
        verdict = sim.check("gather", f(64, columns), 1, i(64, 8), tile=(rows, 8))
        assert verdict.ok
        return "ub_overflow" in codes(verdict, "warning")

    assert [warned(4096, 11), warned(4096, 12), warned(50_000, 1)] == [False, True, True]


@pytest.mark.parametrize(
    "op", ["index_select", "gather", "index_add_", "scatter_", "scatter_update"]
)
def test_time_does_not_grow_with_a_table_that_is_only_indexed(op):
    rows = f(512, 128)
    operands = {
        "index_select": (0, i(512)), "gather": (0, i(512, 128)), "index_add_": (0, i(512), rows),
        "scatter_": (0, i(512, 128), rows), "scatter_update": (-2, i(4, 128), rows),
    }[op]  # fmt: skip
    # Both are several times the size of L2, so no pick finds a line that another has brought.
    small, large = (sim.simulate(op, f(n, 128), *operands) for n in (1_000_000, 10_000_000))
    assert small.time_us == pytest.approx(large.time_us, rel=0.02)


def test_lookups_in_a_small_table_hit_l2():
    small, large = (
        sim.simulate("index_select", f(n, 256), 0, i(16384))._run for n in (64, 1 << 20)
    )
    assert small.traffic.hbm_bytes == 64 * 256 * 4 + 16384 * 4  # The table and the indices, once.
    assert large.traffic.hbm_bytes >= 16384 * 256 * 4
    assert small.time_us < large.time_us


def test_a_transpose_moves_long_bursts_and_pays_the_vector_unit():
    x = sim.spec((64, 512, 512), "fp16")  # Wider types take the library's slower routine.
    plain, turned, outer = (
        sim.simulate("clone", x),
        *(sim.simulate("transpose", x, 1, d) for d in (2, 0)),
    )
    assert plain.time_us < turned.time_us < 1.6 * plain.time_us
    busy = [result.to_dict()["pipes"]["VECTOR"]["busy_us"] for result in (turned, outer)]
    assert busy[0] > 0 == busy[1]


@pytest.mark.parametrize(
    ("op", "operands", "read", "written"),
    [
        ("reshape", (f(64, 64), (-1,)), 0, 0),
        ("concat", (f(64, 64), f(32, 64)), 96 * 256, 96 * 256),
        ("pad", (f(64, 64), (0, 8, 0, 8)), 64 * 256, 72 * 72 * 4),
        ("index_select", (f(1000, 64), 0, i(8)), 8 * 256 + 32, 8 * 256),
        ("topk", (f(8, 512), 4), 8 * 2048, 8 * 4 * 8),
    ],
)
def test_each_byte_moves_once(op, operands, read, written):
    traffic = sim.simulate(op, *operands).to_dict()["traffic"]
    assert (traffic["gm_read_bytes"], traffic["gm_write_bytes"]) == (read, written)


def test_programs_stay_small_as_rows_grow():
    def instructions(op, length):
        program = problem_of(op, f(4, length), 1).program((1, 1024))
        return [len(list(stage.instructions())) for stage in program.stages]

    assert instructions("cumsum", 1 << 14) == instructions("cumsum", 1 << 28)
    assert len(instructions("argsort", 4096 * 4**7)) == 1 + 7  # One pass merges four runs.


def test_a_narrow_tile_is_widened_to_a_run_that_fits():
    x = np.random.default_rng(0).random((16, 4096), np.float32)
    result = sim.simulate("argsort", x, tile=(16, 32), exact=True)
    np.testing.assert_array_equal(result.output, x.argsort(kind="stable"))
    memory = result.to_dict()["memory"]["UB"]
    assert memory["peak_bytes"] <= memory["capacity_bytes"]
