"""The replay of a profile's collectives."""

import json

import pytest

import ascendsim as sim
from ascendsim.configs.system_loader import load_system
from ascendsim.simulator.measured.attributes import parse_given
from ascendsim.simulator.measured.reading import read_measurements
from ascendsim.simulator.measured.replay import replay

HEADER = "Name,Type,Accelerator Core,Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types"


def replayed(folder, lines, sent_mb=None, assume=(), system=None):
    (path := folder / "kernel_details.csv").write_text("\n".join([HEADER, *lines]))
    if sent_mb:
        entries = {
            f"{name}@5862276093215481612": {
                "Communication Bandwidth Info": {x: {"Transit Size(MB)": mb} for x, mb in links.items()}
            }
            for name, links in sent_mb.items()
        }  # fmt: skip
        (folder / "communication.json").write_text(json.dumps({"step1": {"collective": entries}}))
    rows = read_measurements(path, list(map(parse_given, assume)))
    return replay("", rows, {}, sim.device("a2"), None, lambda *_: None, system)


def hcom(kind, number=1, time_us=100):
    return f"hcom_{kind}__097_{number}_1,hcom_{kind}_,COMMUNICATION,{time_us},N/A,N/A,N/A,N/A"


def test_sizes_come_from_the_file_beside_the_table(tmp_path):
    # As msinsight's profile of two dies measured them. Half of a tensor crosses in each step.
    rows = {"allReduce": (622.329856, 34624), "reduceScatter": (311.164928, 18589), "allGather": (155.582464, 8496)}  # fmt: skip
    sent = {f"hcom_{x}__097_1_1": {"HCCS": mb, "SDMA": mb} for x, (mb, _) in rows.items()}
    lines = [hcom(kind, 1, us) for kind, (_, us) in rows.items()]
    found = replayed(tmp_path, [*lines, hcom("allReduce", 2)], sent, ["dies=2"])
    assert [x.predicted_us for x in found.rows[:3]] == pytest.approx([34624, 18589, 8496], rel=0.07)
    assert "states its size" in found.rows[3].skipped
    assert (found.whole[0].kept_us, found.core_time) == ({"collectives": 100}, None)


def test_traffic_inside_and_between_servers_adds_up_and_a_type_has_its_own_dies(tmp_path):
    # An all_reduce of 16 MB on 16 dies sends 2 x 14 MB inside and 2 x 1 MB across.
    sent = {"hcom_allReduce__097_1_1": {"SDMA": 28, "RDMA": 2}, "hcom_allGather__097_1_1": {"SDMA": 3}}  # fmt: skip
    lines, assume = [hcom("allReduce"), hcom("allGather")], ["dies=4", "hcom_allReduce_.dies=16"]
    found = replayed(tmp_path, lines, sent, assume, load_system("a3")).rows
    assert [x.call for x in found] == ["all_reduce(8000000:bf16, dies=16)", "all_gather(500000:bf16, dies=4)"]  # fmt: skip
    on_a3 = sim.simulate("all_reduce", sim.spec(8_000_000, "bf16"), dies=16, device="a3", cache="in-model")  # fmt: skip
    assert found[0].predicted_us == pytest.approx(on_a3.time_us)


def test_a_row_with_shapes_states_its_size_and_may_run_on_the_vector_cores(tmp_path):
    line = 'x,hcom_allReduce_,HCCL,50,"16,4096",DT_BF16,"16,4096",DT_BF16'
    (usual,), (given,) = (
        replayed(tmp_path, [line], None, ["dies=8", *x]).rows for x in ([], ["aiv=true"])
    )
    assert usual.call == "all_reduce(16x4096:bf16, dies=8)"
    assert "it runs without the vector cores (aiv)" in usual.assumes
    assert given.predicted_us < usual.predicted_us / 2


def test_the_experts_dies_are_read_from_a_dispatchs_counts(tmp_path):
    lines = [
        'd,MoeDistributeDispatchV2,MIX_AIV,40,"12,2048;12,8",DT_BF16;INT32,"768,2048;768;98304;16;128",INT8;FLOAT;INT32;INT64;INT32',
        'c,MoeDistributeCombineV2,MIX_AIV,40,"768,2048;12,8",DT_BF16;INT32,"12,2048",DT_BF16',
    ]
    dispatch, combine = replayed(tmp_path, lines).rows
    assert dispatch.call.startswith("moe_dispatch(12x2048:int8, 12x8:int32, dies=8")
    assert combine.call.startswith("moe_combine(768x2048:bf16, 12x8:int32, 12x8:fp32, dies=8")


@pytest.mark.parametrize(
    ("line", "assume", "reason"),
    [
        (hcom("allReduce"), [], "--assume dies=N"),
        (hcom("allReduce"), ["dies=100000"], "spans 100,000 dies"),
        (hcom("batchSendRecv"), [], "is not modelled"),
    ],
)
def test_a_row_that_cannot_be_replayed_says_why(tmp_path, line, assume, reason):
    (row,) = replayed(tmp_path, [line], {line.split(",")[0]: {"SDMA": 1}}, assume).rows
    assert (row.predicted_us, row.kept_as) == (None, "collectives")
    assert reason in row.skipped


@pytest.mark.parametrize("text", ["{", "[]", '{"step": {"collective": {"hcom_x": {}}}}'])
def test_a_broken_file_of_sizes_is_named(tmp_path, text):
    (tmp_path / "communication.json").write_text(text)
    with pytest.raises(sim.InputError, match=r"communication\.json is not"):
        replayed(tmp_path, [hcom("allReduce")])
