"""`ascendsim model`. The configs hold the sizes that each model's makers have published."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ascendsim as sim
from ascendsim.cli.main import app

pytest.importorskip("transformers")
MODELS = Path(__file__).parent.parent / "data" / "models"
GIB = 1 << 30


def model(name, *flags):
    run = CliRunner().invoke(
        app, ["model", str(MODELS / name), *flags, "--json"], catch_exceptions=False
    )
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    ("name", "millions"),
    [("qwen3-8b", 8191), ("qwen3-30b-a3b", 30532), ("gpt2", 124), ("bert", 109), ("resnet-50", 26)],
)
def test_no_op_is_missing(name, millions):
    report = model(name, "--batch", "4", "--device", "950dt")
    assert round(report["step"]["parameters"] / 1e6) == millions
    assert "missing" not in report["results"]["950dt"]
    assert sim.load_report(report).to_dict() == report


def test_a_decode_step_is_near_the_measured_one():
    measured_us = 20_577  # The total of the profile that data/README.md calls qwen7b_decode.
    report = model("qwen-7b-as-llama", "--context", "638", "--device", "910B3")
    assert report["results"]["910B3"]["time_us"] == pytest.approx(measured_us, rel=0.2)


def test_the_cache_counts_towards_the_dies():
    report = model("qwen3-8b", "--batch", "128", "--context", "8192", "--device", "a2")
    assert report["step"]["kv_cache_bytes"] == 128 * 8192 * 36 * 2 * 8 * 128 * 2 == 144 * GIB
    fit = report["products"]["a2"]
    assert (fit["fits"], fit["dies"]) == (False, 3)  # With 15 GiB of weights, on dies of 64.
    assert fit["tokens_per_s"] == pytest.approx(128e6 / report["results"]["a2"]["time_us"])


def test_narrow_weights_are_faster_where_the_product_has_them():
    wide, narrow = (
        model("qwen3-8b", "--weights", x, "--device", "a2,950pr") for x in ("bf16", "fp8")
    )
    ends = 2 * 151936 * 4096  # The embeddings and the head stay bf16.
    assert narrow["step"]["weight_bytes"] == pytest.approx(
        wide["step"]["parameters"] + ends, rel=1e-3
    )
    assert narrow["results"]["950pr"]["time_us"] < 0.8 * wide["results"]["950pr"]["time_us"]
    assert "has no fp8e4m3" in narrow["refused"]["a2"]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"model_type": "nonesuch", "auto_map": {"AutoConfig": "x.Y"}}', "knows no architecture"),
        ('{"model_type": ', "cannot read the config"),
        ('{"model_type": "gpt2", "n_positions": 64}', "has 64 positions"),
        (None, "has no config.json"),
    ],
)
def test_a_bad_config_gets_one_message(config, words, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(sim.InputError, match=words):
        model(tmp_path)
