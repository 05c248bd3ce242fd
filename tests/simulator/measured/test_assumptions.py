"""What a profile does not record: attributes that are assumed, and time that is kept."""

import csv
import json

import pytest
from library_rows import Example, write_profile

import ascendsim as sim
from ascendsim.reports.results.replay import Replay
from ascendsim.simulator.measured.attributes import ATTRIBUTES, guesses_work, parse_given
from ascendsim.simulator.measured.profiler import profiled_workload, routing_of
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.replay import replay

PREFILL = Example("PromptFlashAttention", "1x1024x1024 " * 3 + "2048x2048:bool", "1x1024x1024")
PACKED = Example("FusedInferAttentionScore", "1024x8x128 " * 3, "1024x8x128")
PAGED = Example("PagedAttention", "4x32x128 64x128x8x128 64x128x8x128 4x32:int32", "4x32x128")
SHORT = Example("PromptFlashAttention", "8x16x200x128 " * 3, "8x16x200x128")
GROUPED = Example("GroupedMatmul", "4096x1024 4x1024x2048 4:int64", "4096x2048")
IMAGES = "8x64x64x64"
SQUARE_SUM = Example("ReduceSumD", "1024x1024:fp32", "1024:fp32")
SQUARE_WEIGHT = Example("MatMulV2", "16x1024 1024x1024", "16x1024")
SHORTER, LONGER, OTHER = "shorter", "longer", "other"
CHANGES = [
    (PREFILL, "causal=false", LONGER),
    (PREFILL, "head_size=32", LONGER),
    (PACKED, "sequences=8", SHORTER),
    (PAGED, "kv_lengths=256", SHORTER),
    (PAGED, "kv_lengths=4096,4096,4096,2048", LONGER),
    (SHORT, "layout=BSND", OTHER),
    (GROUPED, "group_sizes=128,0,0,0", SHORTER),
    (GROUPED, "routed_share=0.125", SHORTER),
    (Example("GroupNorm", f"{IMAGES} 64 64", IMAGES), "groups=1", OTHER),
    (Example("BatchNormV3", f"{IMAGES} 64 64 64 64", f"{IMAGES} 64 64"), "training=false", SHORTER),
    (Example("SoftmaxV2", "512x4096", "512x4096"), "Softmax.dim=0", OTHER),
    (SQUARE_WEIGHT, "MatMulV2.b_trans=false", OTHER),
]


@pytest.fixture
def replayed(tmp_path):
    def run(rows, *assumed, devices=()):
        path, a2 = write_profile(tmp_path / "profile.csv", rows), sim.device("a2")
        measurements = read_measurements(path, [parse_given(text) for text in assumed])
        named = {name: sim.device(name) for name in devices}
        return Replay(replay(path.name, measurements, named, a2, None, lambda *_: None))

    return run


def test_every_attribute_is_tried():
    of_collectives = {"dies", "aiv"}  # test_communication.py tries these.
    tried = {parse_given(text).attribute for _, text, _ in CHANGES}
    assert tried | of_collectives == ATTRIBUTES.keys()


@pytest.mark.parametrize(("row", "text", "change"), CHANGES, ids=[x[1] for x in CHANGES])
def test_an_attribute_is_stated_and_changes_the_prediction(row, text, change, replayed):
    usual, given = replayed([row]), replayed([row], text)
    assert f"({parse_given(text).attribute})" in str(usual)
    assert f"{text.partition('.')[2] if text[0].isupper() else text}, as given" in str(given)
    before, after = (report.rows[0] for report in (usual, given))
    assert after.call != before.call
    if change != OTHER:
        assert (after.predicted_us < before.predicted_us) == (change == SHORTER)


def test_an_attribute_leaves_alone_what_the_shapes_decide(replayed):
    decided = [
        Example("MatMulV2", "16x1024 512x1024", "16x512"),
        Example("ReduceSum", "64x256:fp32", "64:fp32"),
    ]
    rows = replayed(
        [*decided, SQUARE_WEIGHT, SQUARE_SUM], "MatMul.b_trans=false", "ReduceSum.dim=0"
    ).rows
    assert [row.call for row in rows[:2]] == [row.call for row in replayed(decided).rows]
    assert rows[3].call == "sum(1024x1024:fp32, dim=0)"


def test_an_attribute_for_one_type_wins(replayed):
    rows = replayed([PREFILL, PACKED], "PromptFlashAttention.causal=false", "causal=true").rows
    assert ["causal=True" in row.call for row in rows] == [False, True]


@pytest.mark.parametrize(("row", "text", "said"), [
    (PREFILL, "casual=true", "Did you mean 'causal'"),
    (PREFILL, "causal", "is true or false"),
    (PREFILL, "head_size=100", "must divide 1,024"),
    (PREFILL, "kv_lengths=5", "none has to assume it"),
    (PREFILL, "PromptFlashAtention.causal=true", "unknown op type"),
    (PACKED, "sequences=0", "from 1 up"),
    (PACKED, "sequences=2000", "at most its 1,024 tokens"),
    (PAGED, "kv_lengths=1,2", "one for each of 4"),
    (PAGED, "kv_lengths=5000", "from 1 to 4,096"),
    (PAGED, "kv_lengths=0", "from 1 to"),
    (SHORT, "layout=BSH", "BNSD or BSND, not BSH"),
    (GROUPED, "group_sizes=1,2", "must be 4 numbers"),
    (GROUPED, "routed_share=1.5", "up to 1"),
    (SQUARE_SUM, "dim=0", "needs its op type"),
    (SQUARE_SUM, "ReduceSum.dim=2", "not an axis"),
    (SQUARE_SUM, "ReduceSum.dim=0,1", "does not reduce"),
])  # fmt: skip
def test_a_bad_attribute_is_refused_with_its_cause(row, text, said, replayed):
    with pytest.raises(sim.InputError, match=said):
        replayed([row], text)


def test_only_a_guess_at_the_amount_of_work_keeps_a_row_from_a_fit():
    assert guesses_work(profiled_workload(PAGED.cells))
    assert not guesses_work(profiled_workload(PAGED.cells, {"kv_lengths": 9}))
    assert not guesses_work(profiled_workload(SQUARE_WEIGHT.cells))


def test_a_chips_share_of_the_experts_is_read_from_the_counts_alone():
    gating = Example("MoeGatingTopK", "8x256 256", "8x8 8x8:int32")
    counting = Example("MoeInitRoutingV3", "8x512 8x8:int32", "64x512 64:int32 32:int64 64:fp32")
    first_version = Example(
        "MoeInitRouting", "8x512 8x8:int32 8x8:int32", "64x512 64:int32 64:int32"
    )
    for row, routed in ((counting, 8), (first_version, 64)):
        workload = profiled_workload(row.cells, routing_of([gating.cells, row.cells]))
        assert dict(workload.keywords)["routed"] == routed


def test_what_is_not_simulated_keeps_its_time_in_every_view(replayed, tmp_path):
    cast = Example("Cast", "64x256", "64x256:fp32")
    rows = [
        cast, (Example("hcom_allReduce_", "-", "-"), "HCCL"), (cast, "AI_CPU"),
        (cast._replace(type="MatmulAllReduce"), "MIX_AIC"), cast._replace(type="MyKernel"),
    ]  # fmt: skip
    kinds = ["collectives", "AI CPU", "collectives", "not modelled"]
    result = replayed(rows, devices=("a2", "950pr"))
    text, report = str(result), json.loads(result.to_json())
    kept = [(x["predicted_us"], x["kept_as"]) for x in report["rows"][1:]]
    assert kept == [(None, kind) for kind in kinds]
    for suffix in ("csv", "html"):
        result.save(tmp_path / f"r.{suffix}")
    table = list(csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines()))
    assert [(x["predicted_us"], x["kept_as"]) for x in table[1:]] == [("", x) for x in kinds]
    for whole in report["whole"]:
        assert whole["kept_us"] == {"collectives": 20, "AI CPU": 10, "not modelled": 10}
        assert whole["total_us"] == pytest.approx(
            40 + report["rows"][0]["by_device"][whole["device"]]
        )
        column = [float(x[f"{whole['device']}_whole_us"]) for x in table]
        assert sum(column) == pytest.approx(whole["total_us"], abs=1e-3)
    for view in (text, (tmp_path / "r.html").read_text()):
        assert all(f"Kept: {kind}" in view for kind in kinds)
        assert "MyKernel" in view
