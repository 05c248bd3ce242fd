"""A range is quoted only where something like the call was measured."""

import pytest

import ascendsim as sim
from ascendsim.configs.loader import with_figures
from ascendsim.simulator.measured.calibration import Conditions, FittedRow
from ascendsim.simulator.measured.ranges import error_ranges

X = sim.spec((4096, 4096), "fp32")


def trust(op, *operands, device="950dt", **options):
    return sim.simulate(op, *(operands or [X]), device=device, **options)._run.trust


@pytest.mark.parametrize("op", ["exp", "softmax", "bitwise_not"])
def test_a_call_like_the_measured_ones_gets_a_range(op):
    run = sim.simulate(op, sim.spec(X.shape, "int16") if "bit" in op else X, device="950dt")._run
    assert run.trust.low_us < run.time_us < run.trust.high_us
    assert "sources left out" in run.trust.basis
    assert "extrapolated" not in run.trust.basis


@pytest.mark.parametrize(
    ("arguments", "options", "said"),
    [
        (("atan2", X, X), {}, "atan2 was not measured"),
        (("exp",), {"tile": (1, 8)}, "short transfers"),
        (("exp",), {"tile": (1024, 8)}, "short transfers"),
        (("matmul", X, X), {"cube_tile": ((16, 16),) * 3}, "extrapolated"),
        (("exp",), {"cache": "in-model"}, "cache=in-model"),
        (("exp",), {"runtime": "pypto"}, "not calibrated on 950DT"),
        (("exp", sim.spec((1 << 15, 1 << 15), "fp32")), {"cores": 1}, "that were measured took"),
        (("cumsum",), {"dim": 0}, "extrapolated"),
        (("softmax",), {"device": "a2", "cache": "warm"}, "cache=warm"),
        (("exp",), {"device": with_figures(sim.device("950dt"), {"vector_cores": 8}, "")}, "were changed"),
    ],
)  # fmt: skip
def test_any_other_is_extrapolated(arguments, options, said):
    found = trust(*arguments, **options)
    assert found.basis.startswith("extrapolated")
    assert said in found.basis
    assert found.low_us is found.high_us is None


def test_a_chip_that_was_not_measured_borrows_its_architectures_range():
    assert trust("exp", device="950DT_9591").basis.startswith("extrapolated to this chip")


def test_the_largest_assumption_is_named():
    result = sim.simulate("exp", X, device="950dt", runtime="pypto")
    assert result.to_dict()["trust"]["assumed_us"]["runtime.startup_us"] == pytest.approx(45)
    assert "assumed figure is runtime.startup_us" in " ".join(str(result).split())


def rows(*sources):
    """The chip takes 1.0 to 2.0 times as long as a fit without its source says."""
    cold = Conditions("exp", "cold", "static")
    return [
        FittedRow("", "", "elementwise", "chip", sources[n % len(sources)], 10 + n, 0, 10 + n, 10, cold)
        for n in range(11)
    ]  # fmt: skip


def test_a_range_is_as_wide_as_the_error_on_unseen_sources():
    assert error_ranges(rows("a", "b"), by_source=True)["elementwise"].high == 1.925
    assert error_ranges(rows("a", "b"), by_source=False)["elementwise"].high == 1
    assert not error_ranges(rows("a"), by_source=True)


def test_a_stored_range_and_stored_launch_figures_still_hold(tmp_path):
    (tmp_path / "old.toml").write_text(
        'extends = "a2"\ngrade = "fitted"\nsource = "mine"\n'
        'accuracy.elementwise = { low = 0.5, high = 2, rows = 9, measured_on = "old" }\n'
        "[launch]\nbase_us = 1\nper_core_us = 0\ncold_code_factor = 2\ncold_code_factor_per_core = 0.25\n"
    )
    x, how = sim.spec(256, "fp32"), {"cache": "in-model", "cores": 4, "tile": 64}
    run = sim.simulate("atan2", x, x, device=tmp_path / "old.toml", **how)._run
    assert run.breakdown.launch_us == pytest.approx(1 + 2 + 4 * 0.25)
    assert run.trust.high_us == 2 * run.time_us
