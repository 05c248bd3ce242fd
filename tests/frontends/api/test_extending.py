"""A front end and a stack that the source has never heard of get every verb and every report."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from support import DATA

import ascendsim as sim
from ascendsim.ops.ir import options
from ascendsim.ops.ir.dataflow import Dataflow
from ascendsim.ops.ir.finding import Finding
from ascendsim.ops.ir.graph import Builder, Graph
from ascendsim.ops.ir.options import Options
from ascendsim.ops.ir.sites import Line, Site
from ascendsim.ops.ir.subject import Need, Subject
from ascendsim.ops.ir.trace import Kernel, Launch, Trace
from ascendsim.ops.rules.judgement import Judgement
from ascendsim.ops.stacks import stack
from ascendsim.ops.stacks.stack import Stack, register

CHIP = sim.device(DATA / "round_chip.toml")  # 1 GHz, and launch.base_us = 1.
LINE = Line(__file__, 1)
ROWS = Site("rows", LINE, trials=(1, 2, 4, 8))


class SlowStart(NamedTuple):
    def cycles(self, device):
        return {"launch.base_us": device.cycles(7e3 * device.launch.base_us)}


class ToyStack(Stack):
    """It takes seven times as long to start, and refuses tiles of over four rows."""

    name = "toy"

    def judge(self, kernel, device):
        tiles = [kernel.tile] if kernel.tile else [node.tile for node in kernel.graph.nodes]
        findings = tuple(
            Finding("rows", "error", "compiler", f"{tile[0]} rows are too many.")
            for tile in dict.fromkeys(tiles)
            if tile and tile[0] > 4
        )
        return Judgement(ok=not findings, compiles=not findings, findings=findings)

    def startup(self, stages, options, used_cores=1):
        return SlowStart()


class Words(Subject):
    """A language whose programs are words: each is an op, applied to the result before."""

    def __init__(self, text, x, rows=1, runtime="toy", launches=1):
        self.text, self.x, self.rows, self.launches = text, x, rows, launches
        self.options, self.out = Options(runtime=runtime), np.zeros_like(x)

    def trace(self, device, choices, need):
        builder, rows = Builder(), (choices or {}).get(ROWS.key, self.rows)
        builder.tile, builder.source = (rows, 256), LINE.where
        x = result = builder.allocate(sim.spec(self.x.shape, self.x.dtype))
        for word in self.text.split():
            result = builder(word, result)
        graph = Graph(tuple(builder.nodes), tuple(builder.storage_bytes), (x,), (result,))
        kernel = Kernel(
            name="words", call=self.text, options=self.options, dataflow=Dataflow.of(graph),
            lines={LINE.where: LINE}, sites={ROWS: {rows}}, choices=choices,
        )  # fmt: skip
        if self.launches > 1:
            return replace(Trace.of(kernel), launches=(Launch(kernel, "words"),) * self.launches)
        return Trace.of(kernel, {"x": self.x, "out": self.out} if need is Need.VALUES else None)


@pytest.fixture(autouse=True)
def toy_stack():
    known = dict(stack._STACKS)
    register(ToyStack())
    yield
    stack._STACKS.pop("toy")
    options.RUNTIMES[:] = known


X = np.random.default_rng(0).normal(size=(768, 256)).astype(np.float32)


def test_it_is_simulated_with_values_and_with_its_stacks_start_up():
    toy = sim.simulate(Words("abs sqrt", X), device=CHIP)
    static = sim.simulate(Words("abs sqrt", X, runtime="static"), device=CHIP)
    np.testing.assert_array_equal(toy.output, np.sqrt(np.abs(X)))
    assert toy.time_us == pytest.approx(static.time_us + 6)
    assert "nothing was measured under runtime=toy" in str(toy)


def test_an_op_runs_under_the_new_stack_too():
    how = {"tile": (4, 256), "device": CHIP}
    toy, static = (sim.simulate("abs", X, runtime=name, **how) for name in ("toy", "static"))
    assert toy.time_us == pytest.approx(static.time_us + 6)
    assert not sim.check("abs", X, runtime="toy", tile=(8, 256))


def test_its_stack_judges_it():
    assert sim.check(Words("abs", X, rows=4)).ok
    with pytest.raises(sim.RuleError, match="8 rows are too many"):
        sim.simulate(Words("abs", X, rows=8))


def test_it_is_tuned_over_a_site_of_its_own_kind_within_its_stacks_rules():
    x = np.zeros((48 * 64, 256), np.float32)
    times = {n: sim.simulate(Words("abs", x, rows=n)).time_us for n in (1, 2, 4)}
    unjudged = sim.simulate(Words("abs", x, rows=8, runtime="static")).time_us
    assert unjudged < sim.simulate(Words("abs", x, rows=4, runtime="static")).time_us
    tuned = sim.tune(Words("abs", x))
    assert tuned.best.tile == {ROWS.key: 4}
    assert tuned.best.time_us == min(times.values())


def test_launches_that_share_nothing_add_up():
    one, three = (sim.simulate(Words("abs", X, launches=n)) for n in (1, 3))
    assert three.time_us == pytest.approx(3 * one.time_us)
    assert [(share.name, share.launches) for share in three.by_op] == [("words", 3)]


@pytest.mark.parametrize("verb", [sim.simulate, sim.check, sim.tune, sim.compare])
def test_every_report_has_every_view(verb, tmp_path):
    report = verb(Words("abs sqrt", X))
    for name in ("r.json", "r.csv", "r.html"):
        report.save(tmp_path / name)
    assert "abs sqrt" in str(report)
    assert "abs sqrt" in (tmp_path / "r.html").read_text()
    assert str(sim.load_report(tmp_path / "r.json")) == str(report)


def test_it_is_compared_and_traced(tmp_path):
    compared = sim.compare(Words("exp", X), devices=["a2", "950dt"])
    for name, result in compared.results.items():
        assert result.time_us == sim.simulate(Words("exp", X), device=name).time_us
    result.save_trace(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert any("exp" in event["name"] for event in events)
