"""`ascendsim plan`."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DATA
from typer.testing import CliRunner

import ascendsim as sim
from ascendsim.cli.main import app

pytest.importorskip("transformers")
CONFIG = DATA / "models/qwen3-32b"
ASKED = {"context": 8192, "max_dies": 4, "devices": "a3"}


@pytest.fixture(scope="module")
def planned():
    return sim.plan(CONFIG, tpot_ms=40, **ASKED)


def repeated(choice):
    done = CliRunner().invoke(app, [*shlex.split(choice.command)[1:], "--json"])
    return json.loads(done.stdout)["products"]["a3"]


def test_its_commands_repeat_its_steps(planned):
    own = planned.products["a3"]
    assert len({x.layout for x in (own.best, *own.runners_up)}) == 3
    for choice in (own.best, *own.runners_up):
        fit = repeated(choice)
        assert fit["fits"]
        assert fit["step_us"] == choice.step_us <= 40_000
        assert fit["tokens_per_s"] / fit["layout"]["dies"] == pytest.approx(
            choice.tokens_per_s_per_die
        )
        assert choice.tokens_per_s_per_die <= own.best.tokens_per_s_per_die


def test_nothing_on_a_grid_is_better(planned):
    rates = []
    for tp, pp in ((2, 1), (4, 1), (2, 2)):
        for batch in (8, 16, 24, 32, 40, 48, 64):
            fit = sim.model(CONFIG, context=8192, tp=tp, pp=pp, batch=batch, device="a3").products[
                "a3"
            ]
            if not fit.fits or fit.step_us > 40_000:
                break
            rates.append(fit.tokens_per_s / fit.dies)
    assert len(rates) > 3
    assert planned.products["a3"].best.tokens_per_s_per_die > 0.98 * max(rates)
    assert planned.products["a3"].best.limit == "latency"


def test_its_report_opens_again_and_draws_the_curve(planned, tmp_path):
    best = planned.to_dict()["products"]["a3"]["best"]
    assert best.keys() >= set("dies tp dp pp ep batch step_us tokens_per_s_per_die".split())
    for name in ("plan.json", "plan.csv", "plan.html"):
        planned.save(tmp_path / name)
    assert str(sim.load_report(tmp_path / "plan.json")) == str(planned)
    assert "Throughput against latency" in (tmp_path / "plan.html").read_text()
    curve = [(x.step_us, x.tokens_per_s_per_die) for x in planned.products["a3"].frontier]
    assert len(curve) > 4
    assert [list(x) for x in zip(*curve, strict=True)] == [
        sorted(x) for x in zip(*curve, strict=True)
    ]


def test_an_executor_changes_nothing(planned):
    with ThreadPoolExecutor(1) as executor:
        assert (
            sim.plan(CONFIG, tpot_ms=40, executor=executor, **ASKED).to_dict() == planned.to_dict()
        )


def test_a_batch_that_fills_the_matmuls_blocks_is_tried():
    """Of the batches from 240 to 300, each simulated alone, 256 serves most."""
    found = sim.plan(CONFIG, context=4096, tpot_ms=50, tp=4, pp=1, max_dies=4, device="950dt")
    assert found.products["950dt"].best.batch == 256


def test_the_search_goes_on_to_the_largest_batch_within_the_target():
    """Its first estimate stops at 56."""
    asked = {"context": 4096, "tp": 4, "pp": 1, "device": "a3"}
    best = sim.plan(CONFIG, tpot_ms=40, max_dies=4, **asked).products["a3"].best
    larger = sim.model(CONFIG, batch=best.batch + 1, **asked).products["a3"]
    assert best.step_us <= 40_000 < larger.step_us


def test_with_no_target_memory_holds_the_batch():
    best = sim.plan(CONFIG, tp=2, pp=1, **ASKED).products["a3"].best
    # Of 54.9 GiB, the weights take 30.5 and the library's buffer 0.4. A sequence takes 1.
    assert (best.tp, best.batch, best.limit) == (2, 23, "memory")


def test_a_target_that_nothing_meets_gives_the_nearest():
    found = sim.plan(CONFIG, tpot_ms=1, **ASKED)
    own = found.products["a3"]
    assert (own.best, own.nearest.tp, own.nearest.batch) == (None, 4, 1)
    assert str(found).startswith("Nothing meets the target")
    assert repeated(own.nearest)["step_us"] == own.nearest.step_us


def test_too_few_dies_say_how_many_would_do():
    own = sim.plan(CONFIG, **ASKED | {"max_dies": 1}).products["a3"]
    assert (own.best, own.nearest) == (None, None)
    assert "2 do, with tp 2" in own.cause


def test_the_first_token_rules_out_layouts_that_prefill_slowly():
    asked = ASKED | {"context": 2048}
    slow, fast = (
        sim.model(CONFIG, tokens=2048, tp=tp, device="a3").products["a3"].step_us / 1e3
        for tp in (2, 4)
    )
    own = sim.plan(CONFIG, tpot_ms=500, ttft_ms=(slow + fast) / 2, **asked).products["a3"]
    assert (own.best.tp, own.best.ttft_ms, own.runners_up) == (4, fast, ())
    alone = sim.plan(CONFIG, ttft_ms=1.1 * slow, **asked).products["a3"].best
    assert "--tokens 2048" in alone.command
    assert alone.step_us / 1e3 == alone.ttft_ms <= 1.1 * slow


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"context": None}, "Give --context"), ({"tpot_ms": -1}, "Give milliseconds"),
        ({"ttft_ms": float("nan")}, "Give milliseconds"), ({"max_dies": 0}, "--max-dies"),
        ({"max_dies": 10**6}, "at most 8,192"), ({"tpot": 5}, "unknown keyword"),
        ({"train": True}, "Give --batch"), ({"tokens": 64, "tpot_ms": 5}, "Use --ttft-ms"),
        ({"executor": 2}, "executor"), ({"tp": 3}, "tp must divide the 64 query heads"),
        ({"tp": 8}, "Raise --max-dies"), ({"jobs": 0}, "--jobs"),
    ],
)  # fmt: skip
def test_bad_input(flags, said):
    with pytest.raises(sim.InputError, match=said):
        sim.plan(CONFIG, **ASKED | flags)


def test_flags_that_are_kept_leave_the_others_open():
    asked = ASKED | {"context": 512, "max_dies": 8, "batch": 8}
    best = sim.plan(DATA / "models/qwen3-30b-a3b", dp=2, ep=8, **asked).products["a3"].best
    assert (best.tp, best.dp, best.ep, best.limit) == (4, 2, 8, "batch")


def test_training_gets_the_micro_batch_that_fills_the_cores():
    asked = ASKED | {"context": 256, "max_dies": 1, "batch": 8}
    best = sim.plan(DATA / "models/qwen3-0.6b", train=True, **asked).products["a3"].best
    assert best.micro_batch == 8
    assert repeated(best)["step_us"] == best.step_us
