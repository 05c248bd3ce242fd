"""Every verb and view on a collective, alone and among ops."""

import json
from dataclasses import replace

import pytest

import ascendsim as sim
from ascendsim.api.subjects import subject_of
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Launch, Storages
from ascendsim.ops.stacks.library.ai_cpu import CpuWork, cpu_kernel
from ascendsim.reports.results.loading import load_report

X = sim.spec((4096, 4096), "bf16")


def test_a_saved_report_opens_in_every_view(tmp_path):
    result = sim.simulate("all_reduce", X, dies=16)
    result.save(tmp_path / "r.json")
    again = load_report(tmp_path / "r.json")
    assert str(again) == str(result)
    assert [x.title for x in again._sections()][1:] == ["Where the time goes", "Timeline"]
    assert again._rows()[0]["Task Type"] == "COMMUNICATION"
    again.save_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    lanes = {x["args"]["name"] for x in events if x["name"] == "thread_name"}
    assert lanes == {"links: server", "links: network"}


def test_a_system_takes_the_place_of_each_devices_own():
    usual = sim.compare("all_reduce", X, dies=16, devices=["a2", "a3"])
    linked = sim.compare("all_reduce", X, dies=16, devices=["a2", "950dt"], system="a3")
    assert "same figures" not in str(usual)
    assert [x.time_us for x in linked.results.values()] == pytest.approx(
        [usual.results["a3"].time_us] * 2
    )


def test_a_sweep_takes_the_dies_or_a_figure_of_the_links():
    swept = sim.sweep("all_gather", X, over="dies", values=[2, 4], devices=["a2"]).points
    assert [x.results["a2"].traffic.sent_bytes for x in swept.values()] == [32 << 20, 96 << 20]
    swept = sim.sweep("send", X, over="server.bandwidth_gb_s", values=[8, 16], devices=["a2"])
    slow, fast = (x.results["a2"].time_us for x in swept.points.values())
    assert slow - fast == pytest.approx((32 << 20) / 16e3)


class Mixed(Subject):
    """An op on a poor tile, a collective, and a kernel on the AI CPU."""

    def trace(self, device, choices, need):
        x = sim.spec((256, 512), "fp16")
        add = subject_of("add", [x, x], {"tile": (1, 16)}).trace(device, None, Need.VERDICT)
        linked = subject_of("all_reduce", [x], {"dies": 2}).trace(device, None, Need.VERDICT)
        on_cpu = cpu_kernel(CpuWork("sort", "int64", 10, 1, 80, 80), device, add.options)
        launches = *add.launches, *linked.launches, Launch(on_cpu, "sort")
        return replace(add, launches=launches, storages=Storages())


def test_ops_are_tuned_beside_kernels_that_have_no_tile():
    tuning = sim.tune(Mixed())
    own, best = ({x.name: x.time_us for x in y.by_op} for y in (tuning.own, tuning.best))
    assert best["add"] < own["add"] / 2
    assert best["all_reduce"] == own["all_reduce"]
    compared = sim.compare(Mixed(), devices=["a2"], tune=True).results["a2"]
    assert compared.time_us == tuning.best.time_us
    with pytest.raises(sim.InputError, match="no tile to tune"):
        sim.tune("all_reduce", X, dies=8)
