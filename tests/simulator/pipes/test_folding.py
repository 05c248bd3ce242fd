"""The folded run against exact=True, and what every timeline must obey."""

import random
from itertools import pairwise
from math import prod
from statistics import median

import pytest
from cases import random_tiled_call

import ascendsim as sim
from ascendsim.ops.ir.program import Region
from ascendsim.simulator.pipes.stage import Folding, run_stage
from ascendsim.simulator.search.trial import Trial


def test_folding_does_not_change_the_answer():
    rng, errors = random.Random(1), []
    for _ in range(120):
        op, operands, keywords = random_tiled_call(rng, most=1024)
        folded, exact = (
            sim.simulate(op, *operands, **keywords, exact=x)._run for x in (False, True)
        )
        errors.append(abs(folded.time_us / exact.time_us - 1))
        assert errors[-1] < 0.02, (op, operands, keywords)
        for name, use in exact.pipes.items():
            assert folded.pipes[name].utilization == pytest.approx(use.utilization, abs=0.04)
    assert median(errors) < 0.005
    assert max(errors) > 0  # Some loops were really skipped.


def test_the_traffic_reported_is_what_the_exact_run_moves():
    rng = random.Random(4)
    for _ in range(30):
        op, operands, keywords = random_tiled_call(rng, most=256)
        result = sim.simulate(op, *operands, **keywords)
        problem, moved = result._explainer.trace.alone.problem, [0, 0]
        for costed in Trial.of(problem, result._explainer.trace.alone.tile).stages:
            for event in run_stage(costed, problem.device, Folding.NOTHING, record=True).events:
                for side, place in enumerate((event.instruction.reads[0], event.instruction.write)):
                    if isinstance(place, Region):
                        moved[side] += prod(place.shape) * place.view.dtype.size_bytes
        traffic = result._run.traffic
        workspace = 2 * (traffic.gm_write_bytes - moved[1]) * ("token_scale" in keywords)
        assert traffic.gm_read_bytes + traffic.gm_write_bytes == sum(moved) + workspace
        assert traffic.gm_write_bytes == moved[1] or workspace


def test_invariants():
    rng = random.Random(2)
    for _ in range(80):
        op, operands, keywords = random_tiled_call(rng)
        result = sim.simulate(op, *operands, **keywords)
        run, device = result._run, sim.device(keywords["device"])
        assert run == sim.simulate(op, *operands, **keywords)._run
        assert run.traffic.gm_read_bytes >= sum(x.size_bytes for x in operands)
        assert all(0 <= use.utilization <= 1 for use in run.pipes.values())
        assert all(use.peak_bytes <= use.capacity_bytes for use in run.memory.values())
        parts = vars(run.breakdown).values()
        assert min(parts) >= 0
        assert sum(parts) == pytest.approx(run.time_us)
        if keywords["cache"] == "cold":
            sustained = device.bandwidth.hbm_peak_gb_s * device.bandwidth.hbm_efficiency
            assert run.time_us > sum(x.size_bytes for x in operands) / sustained / 1e3
        if op == "matmul":
            macs = operands[0].elements * operands[1].shape[-2 if keywords["b_trans"] else -1]
            assert (
                run.cycles
                > macs / device.cube_cores / device.cube.macs_per_cycle[operands[0].dtype]
            )
        trial = result._explainer.trace.alone
        bound = Trial.of(trial.problem, trial.tile).bound_cycles(trial.problem)
        assert bound <= run.cycles + 1


def test_no_pipe_does_two_things_at_once():
    rng = random.Random(3)
    for _ in range(20):
        op, operands, keywords = random_tiled_call(rng, most=256)
        explainer = sim.simulate(op, *operands, **keywords)._explainer.trace.alone
        trial = Trial.of(explainer.problem, explainer.tile)
        for stage in trial.folded(explainer.problem, record=True).stages:
            held = {id(step.instruction): step.cost.cycles for step, _ in stage.costed.steps()}
            by_pipe = {}
            for event in stage.events:
                by_pipe.setdefault(
                    (event.core, event.instruction.helper, event.instruction.pipe), []
                ).append(event)
            for events in by_pipe.values():
                for first, second in pairwise(events):
                    assert first.start + held[id(first.instruction)] <= second.start + 1e-3


def test_bytes_are_conserved_on_thirty_million_tiles():
    x = sim.spec((32768, 65535), "int8")
    report = sim.simulate("bitwise_xor", x, x, tile=(4, 32)).to_dict()
    assert (
        report["traffic"]["gm_read_bytes"]
        == 2 * report["traffic"]["gm_write_bytes"]
        == 2 * 32768 * 65535
    )
    with pytest.raises(sim.InputError, match="Leave exact out"):
        sim.simulate("bitwise_xor", x, x, tile=(4, 32), exact=True)
