"""Pipes beside a profile's counters, and what a timer adds."""

import csv
import json
from itertools import product

import numpy as np
import pytest
from support import ROOT, command

import ascendsim as sim
from ascendsim.configs.loader import published_device, with_figures
from ascendsim.reports.results.calibration import Calibration
from ascendsim.simulator.measured.calibration import calibrate
from ascendsim.simulator.measured.fitting import Case, Model
from ascendsim.simulator.measured.reading import own_workload, read_measurements
from ascendsim.simulator.measured.replay import predict

A2 = sim.device("a2")
NAMES = "aic_mac aic_mte1 aic_mte2 aic_fixpipe aic_scalar aiv_vec aiv_mte2 aiv_mte3 aiv_scalar"
HEADER = (
    "Name,Type,Duration(us),Block Dim,Input Shapes,Input Data Types,Output Shapes,Output Data Types"
)
MATMUL = 'mm,MatMulV3,{},24,"""3072,4096;4096,4096""",FLOAT16;FLOAT16,"""3072,4096""",FLOAT16'
MAC_US = 3072 * 4096 * 4096 / 4096 / 24 / 1850


def workload(op, inputs, dtypes, **more):
    return own_workload({"op": op, "inputs": inputs, "dtypes": dtypes, **more})


def test_a_matmuls_pipes_are_those_of_the_mean_cube_core():
    pipes = predict(workload("matmul", "3072x4096;4096x4096", "fp16;fp16"), A2, True).pipes_us
    assert list(pipes) == NAMES.split()
    assert pipes["aic_mac"] == pytest.approx(MAC_US, rel=0.01)
    # Each step of 128 x 64 x 256 moves 16 KiB at 256 B a cycle, and 32 KiB at 128. It multiplies for 512.
    assert pipes["aic_mte1"] == pytest.approx(MAC_US * (64 + 256) / 512, rel=0.03)
    assert not any(us for name, us in pipes.items() if name.startswith("aiv"))


def test_a_wait_for_the_scalar_unit_is_on_its_counter():
    norm, slow = workload("rms_norm", "4800x4096;4096", "bf16;bf16"), {"vector.scalar_read_ns": 1e3}
    none, some = (
        predict(norm, with_figures(A2, x, ""), True).pipes_us
        for x in ({"vector.scalar_read_ns": 0}, slow)
    )
    assert some["aiv_scalar"] - none["aiv_scalar"] == pytest.approx(100)  # 100 rows a core.
    assert some["aiv_vec"] == pytest.approx(none["aiv_vec"], rel=0.01)


def test_ragged_rows_of_a_format_change_are_on_the_transfers_counter():
    def storing_us(pixels):
        cells = {"attrs": '{"perm":[0,1,3,2]}', "cores": "32", "cache": "in-loop"}
        change = workload("change_format", f"32x48x{pixels}x8", "fp32", **cells)
        return predict(change, sim.device("910B2"), True).pipes_us["aiv_mte3"]

    # 384 rows a core, in two transfers each of 21 cycles. The chip's counter has 12 and 16 us.
    assert storing_us(169) >= 384 * 2 * 21 / 1800 > storing_us(168)


def test_replay_shows_and_scores_the_counters(tmp_path):
    rows = [
        f"{HEADER},aic_mac_time(us),aic_mte2_time(us),aic_fixpipe_time(us)",
        f"{MATMUL.format(400)},{MAC_US / 1.25},N/A,10",
        f"{MATMUL.format(400)},7041,300,10",  # Garbage, as some versions of msprof write.
    ]
    (tmp_path / "p.csv").write_text("\n".join(rows))
    text = command("replay", "p.csv", "--report", "r.json", cwd=tmp_path).stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert [x["measured_pipes_us"] for x in report["rows"]] == [
        {"aic_mac": pytest.approx(MAC_US / 1.25), "aic_fixpipe": 10},
        None,
    ]
    assert list(report["errors"]["pipe"]) == ["aic_mac", "all"]  # The fixpipe is hardly busy.
    assert report["errors"]["pipe"]["all"]["median"] == pytest.approx(0.25, abs=0.01)
    assert "Pipes against their counters" in text
    command("show", "r.json", "--report", "r.csv", cwd=tmp_path)
    with (tmp_path / "r.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert float(first["predicted_aic_mac_us"]) == pytest.approx(MAC_US, rel=0.01)
    assert float(first["aic_fixpipe_time(us)"]) == 10


def test_a_convs_pipes_are_near_their_counters():
    """As the CNN's profile that data/README.md credits has them, in us."""
    attrs = '{"paddings":[1,1,1,1],"hf32":true}'
    cells = {"attrs": attrs, "cores": "16", "cache": "in-loop"}
    conv = workload("conv", "32x384x13x13;256x384x3x3", "fp32;fp32", **cells)
    pipes = predict(conv, sim.device("910B2"), True).pipes_us
    measured = {"aic_mac": 86, "aic_scalar": 40, "aic_mte1": 43, "aic_mte2": 83}
    assert {name: pipes[name] for name in measured} == pytest.approx(measured, rel=0.25)


def fitted(path, device=A2):
    rows = [(row, device) for row in read_measurements(path)]
    found = calibrate(path.name, rows, False, None, lambda *_: None)
    return found, {x.key: x.after for x in found.figures}


def test_a_counter_is_fitted_where_the_total_says_nothing(tmp_path):
    """These matmuls wait for their loads, whatever the scalar unit takes."""
    board = with_figures(A2, {"scalar.multiply_ns": 0.8 * A2.scalar.multiply_ns}, "")
    lines = ["op,inputs,dtypes,median_us,aic_scalar_time(us)"]
    for k, n in product((4096, 5120, 6144, 7168), (6144, 12288)):
        cells = "matmul", f"16x{k};{k}x{n}", "fp16;fp16"
        ours = predict(workload(*cells), board, True)
        lines.append(",".join([*cells, str(ours.time_us), str(ours.pipes_us["aic_scalar"])]))
    (tmp_path / "t.csv").write_text("\n".join(lines))
    found, figures = fitted(tmp_path / "t.csv")
    assert {x.family for x in found.pipes} == {"aic_scalar"}
    assert "did worse" not in str(Calibration(found))
    assert figures["scalar.multiply_ns"] == pytest.approx(board.scalar.multiply_ns, rel=0.1)


def test_a_collectives_wait_is_no_counter_to_score(tmp_path):
    rows = [
        "op,inputs,dtypes,attrs,median_us,aiv_mte2_time(us)",
        'all_reduce,4096,bf16,"{""dies"":8}",900,850',
    ]
    (tmp_path / "t.csv").write_text("\n".join([*rows, "exp,4096x4096,fp32,,80,60"]))
    report = json.loads(command("replay", "t.csv", "--json", cwd=tmp_path).stdout)
    assert all(x["predicted_us"] for x in report["rows"])
    assert report["errors"]["pipe"]["all"]["rows"] == 1


def test_a_fit_that_does_worse_than_none_says_so(tmp_path):
    """The kernels take what the built-in chip predicts, but for one outlier."""
    lines = ["op,inputs,dtypes,median_us"]
    for size in (10, 12, 14, 16):
        time_us = predict(workload("exp", str(1 << size), "fp32"), A2, True).time_us
        lines.append(f"exp,{1 << size},fp32,{time_us * (3 if size == 10 else 1)}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert "did worse" in str(Calibration(fitted(tmp_path / "t.csv")[0]))


def test_an_estimate_knows_a_pipe_that_was_busiest_in_an_earlier_round():
    """With slow memory a sigmoid waits for its loads, and with fast memory for its arithmetic."""
    model = Model([Case(workload("sigmoid", "8192x8192", "bf16"), A2)])
    column = [x.key for x, _ in model.unknowns].index("bandwidth.hbm_efficiency")
    slow, fast = model.start.copy(), model.start.copy()
    slow[column], fast[column] = np.log([0.5, 0.9])
    model.linearise(slow)
    model.linearise(fast)
    assert model.slopes[0, column] > -0.2
    for point in (slow, fast):
        assert model.by_slopes([0])(point) == pytest.approx(
            model.timeline_cycles(point, [0]), rel=0.05
        )


def test_what_a_timer_adds_is_fitted_apart_from_the_chip(tmp_path):
    lines = ["op,inputs,dtypes,median_us,timer"]
    for size, (timer, added_us) in product(range(8, 20), (("", 0), ("Events", 4))):
        time_us = predict(workload("exp", str(1 << size), "fp32"), A2, True).time_us
        lines.append(f"exp,{1 << size},fp32,{time_us + added_us},{timer}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    _, figures = fitted(tmp_path / "t.csv")
    assert figures["timer.events_us"] == pytest.approx(4, rel=0.05)
    assert figures.get("launch.base_us", A2.launch.base_us) == pytest.approx(
        A2.launch.base_us, rel=0.05
    )
    command("calibrate", "t.csv", "-d", "a2", "--out", "board.toml", cwd=tmp_path)
    assert "timer" not in (tmp_path / "board.toml").read_text()


def test_no_pipe_is_busy_for_longer_than_its_kernel():
    for row in read_measurements(ROOT / "data" / "a3_kernels.csv"):
        ours = predict(row.workload, sim.device(row.device), True)
        assert 0 <= min(ours.pipes_us.values()) < max(ours.pipes_us.values()) <= ours.time_us


@pytest.mark.parametrize("cell", ["abc", "-30", "N/A"])
def test_a_bad_counter_leaves_those_of_other_rows(cell, tmp_path):
    rows = [
        "op,inputs,dtypes,median_us,aiv_vec_time(us)",
        f"exp,64,fp32,90,{cell}",
        "exp,9,fp32,90,50",
    ]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    assert [x.counters_us for x in read_measurements(tmp_path / "t.csv")] == [None, {"aiv_vec": 50}]


def test_a_slip_in_the_title_timer_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("op,inputs,dtypes,median_us,timers\nexp,64,fp32,90,host\n")
    with pytest.raises(sim.SimError, match="timer"):
        read_measurements(tmp_path / "t.csv")


def test_an_unknown_timer_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("op,inputs,dtypes,median_us,timer\nexp,64,fp32,9,event\n")
    with pytest.raises(sim.SimError, match=r"line 2.*events"):
        read_measurements(tmp_path / "t.csv")


def test_each_runtime_keeps_its_own_start_up_in_a_fit():
    device = published_device("a2")
    attrs = (json.dumps({"runtime": x}) for x in ("pypto", "triton"))
    cases = [Case(workload("exp", "4096", "fp32", attrs=x, tile="512"), device) for x in attrs]
    model = Model(cases)
    model.linearise(model.start)
    launches_us = model.launch_cycles(model.start, [0, 1]) / device.clock_mhz
    assert launches_us == pytest.approx([device.runtime.startup_us, device.triton.base_us])


def test_a_kernel_compiled_for_its_shapes_starts_sooner(tmp_path):
    row = 's,ReduceSum,9,48,"""12288;1""",FLOAT;INT64,"""1""",FLOAT'
    times = {}
    for state in ("static", "dynamic"):
        (tmp_path / "p.csv").write_text(f"{HEADER},OP State\n{row},{state}\n")
        (found,) = read_measurements(tmp_path / "p.csv")
        times[state] = predict(found.workload, A2, True).time_us
    # Measured on 48 cores, with their code not in L2: 9.2 us, and 17 to 20.
    assert times == pytest.approx({"static": 9.2, "dynamic": 18.5}, rel=0.25)


def test_a_device_file_with_the_mask_instruction_still_opens(tmp_path):
    (tmp_path / "old.toml").write_text(
        'schema_version = 1\nextends = "a2"\ngrade = "fitted"\nsource = "mine"\n'
        "launch.base_us = 2.0\nvector.instructions.mask.repeat_cycles.fp32 = 86.58\n"
    )
    assert sim.device(tmp_path / "old.toml").launch.base_us == 2
