"""`ascendsim model --engine transformers`, and the reading of configs."""

import json
import subprocess
import sys
import tomllib

import pytest
from support import DATA
from typer.testing import CliRunner

import ascendsim as sim
from ascendsim.cli.main import app
from ascendsim.configs import extras

pytest.importorskip("transformers")
MODELS = DATA / "models"
GIB = 1 << 30


def model(name, *flags):
    run = CliRunner().invoke(
        app,
        ["model", str(MODELS / name), "--engine", "transformers", *flags, "--json"],
        catch_exceptions=False,
    )
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    ("name", "millions"),
    [("qwen3-8b", 8191), ("qwen3-30b-a3b", 30532), ("gpt2", 124), ("bert", 109), ("resnet-50", 26)],
)
def test_no_op_is_missing(name, millions):
    report = model(name, "--batch", "4", "--device", "950dt")
    assert round(report["step"]["parameters"] / 1e6) == millions
    assert report["results"]["950dt"]["missing"] == []
    assert sim.load_report(report).to_dict() == report


def test_a_decode_step_is_near_the_measured_one():
    measured_us = 20_577  # The total of the profile that data/README.md calls qwen7b_decode.
    report = model("qwen-7b-as-llama", "--context", "638", "--device", "910B3")
    assert report["results"]["910B3"]["time_us"] == pytest.approx(measured_us, rel=0.2)


def test_the_cache_counts_towards_the_dies():
    report = model("qwen3-8b", "--batch", "128", "--context", "8192", "--device", "a2")
    assert report["step"]["kv_cache_bytes"] == 128 * 8192 * 36 * 2 * 8 * 128 * 2 == 144 * GIB
    fit = report["products"]["a2"]
    assert (fit["fits"], fit["dies"]) == (False, 4)  # With 15 GiB of weights, 2 x 64 are too few.
    assert fit["tokens_per_s"] == pytest.approx(128e6 / fit["step_us"])
    assert any("extrapolated" in note for note in report["notes"])


def test_narrow_weights_are_faster_where_the_product_has_them():
    wide, narrow = (
        model("qwen3-8b", "--weights", x, "--device", "a2,950pr") for x in ("bf16", "fp8")
    )
    ends = 2 * 151936 * 4096  # The embeddings and the head stay bf16.
    matrices = (wide["step"]["parameters"] - ends) * (1 + 1 / 32)  # A byte of scale for each 32.
    assert narrow["step"]["weight_bytes"] == pytest.approx(matrices + 2 * ends, rel=1e-3)
    assert narrow["results"]["950pr"]["time_us"] < 0.8 * wide["results"]["950pr"]["time_us"]
    assert "has no fp8e4m3" in narrow["refused"]["a2"]["findings"][0]["message"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"model_type": "nonesuch", "auto_map": {"AutoConfig": "x.Y"}}', "knows no architecture"),
        ('{"model_type": ', "cannot read the config"),
        ('{"model_type": "gpt2", "n_positions": 64}', "has 64 positions"),
        (None, "has no config.json"),
        ("[1]", "no JSON object"),
        ("{}", "has no model_type"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size.*expected int"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000}', "Give 1 to 1,024 layers"),
        ('{"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 5}', "5 heads"),
        ('{"model_type": "rwkv", "num_hidden_layers": 2}', "a state of its own"),
        ('{"model_type": "wav2vec2", "num_hidden_layers": 1}', "takes input_values"),
    ],
)
def test_a_bad_config_gets_one_message(config, words, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(sim.InputError, match=words):
        model(tmp_path, "--context", "65")


SMALL = {
    "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1024,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0,
}  # fmt: skip
TOKEN_BYTES = 2 * 2 * 64 * 2  # In one layer: keys and values of two heads, in bf16.
MLA = SMALL | {
    "model_type": "deepseek_v3", "num_key_value_heads": 4, "kv_lora_rank": 128, "q_lora_rank": 128,
}  # fmt: skip
EXPERTS = SMALL | {"model_type": "mixtral", "num_local_experts": 4}
LLAMA4 = SMALL | {"model_type": "llama4_text", "attention_chunk_size": 100, "num_local_experts": 2}
T5 = {"model_type": "t5", "num_layers": 1, "num_heads": 2, "d_kv": 64, "vocab_size": 1024}


@pytest.fixture
def step(tmp_path):
    """Gives the step of a config and its result on A2, and checks that no op is missing."""

    def run(config, flags=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        report = model(tmp_path, *flags.split(), "--device", "a2")
        assert report["results"]["a2"]["missing"] == []
        return report["step"], sim.load_report(report).results["a2"]

    return run


def share(result, op):
    return next(x for x in result.by_op if x.name == op)


@pytest.mark.parametrize(
    ("config", "sequence_bytes"),
    [
        (SMALL | {"model_type": "mistral", "sliding_window": 100}, 2 * 100 * TOKEN_BYTES),
        (SMALL | {"model_type": "gemma2", "sliding_window": 100}, (100 + 300) * TOKEN_BYTES),
        (MLA, 2 * 300 * (128 + 64) * 2),
        (LLAMA4, 2 * 100 * TOKEN_BYTES),
        ({"model_type": "opt", "num_hidden_layers": 1}, 300 * 2 * 768 * 2),
        ({"model_type": "bloom", "n_layer": 1, "vocab_size": 1024}, 300 * 2 * 64 * 2),
        (T5, (300 + 300) * TOKEN_BYTES),  # Its own keys, and the encoder's.
        (
            {"model_type": "llava", "text_config": SMALL | {"model_type": "llama"}},
            2 * 300 * TOKEN_BYTES,
        ),
        # 512 channels, each with 4 inputs of its conv in bf16 and 16 states in fp32.
        (
            {"model_type": "mamba", "hidden_size": 256, "num_hidden_layers": 1, "vocab_size": 1024},
            512 * (4 * 2 + 16 * 4),
        ),
    ],
    ids=lambda x: x["model_type"] if isinstance(x, dict) else "",
)
def test_the_cache_is_what_a_server_holds(step, config, sequence_bytes):
    found, _ = step(config, "--batch 3 --context 300")
    assert (found["kind"], found["kv_cache_bytes"]) == ("decode", 3 * sequence_bytes)


def test_mla_decodes_from_its_latents(step):
    found, result = step(MLA, "--batch 32 --context 4096")
    call = share(result, "attention").longest
    assert "32x4096x1x192:bf16" in call
    assert "value_size=128" in call
    assert share(result, "mm").gm_bytes < found["kv_cache_bytes"] / 4  # None is expanded again.


def test_a_window_shortens_a_prefill(step):
    def attention_us(window):
        config = SMALL | {"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": window}
        return share(step(config, "--batch 8 --tokens 8192")[1], "attention").time_us

    pairs = 1024**2 / 2 + (8192 - 1024) * 1024
    assert attention_us(1024) / attention_us(None) == pytest.approx(pairs / (8192**2 / 2), rel=0.25)


def test_a_chunk_sees_only_its_own_keys(step):
    assert "1x8x2x64" in share(step(LLAMA4, "--context 208")[1], "attention").longest
    prefill = share(step(LLAMA4, "--tokens 330 --context 350")[1], "attention")
    assert prefill.launches == 2 * 3  # 80 queries end a chunk, two chunks are whole, and 50 remain.


def test_an_eager_step_waits_for_the_host(step):
    """A chip decodes Llama-2-7B eagerly at about 60 ms a token."""
    fit = model("llama-2-7b", "--device", "a2")["products"]["a2"]
    assert (fit["bound"], fit["step_us"]) == ("host", pytest.approx(60_000, rel=0.25))
    config = SMALL | {"model_type": "llama"}
    result = step(config, "--launch graph")[1]
    assert result.step_us == pytest.approx(result.time_us + sim.device("a2").host.replay_us)


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({"model_type": "deepseek_v4", "num_hidden_layers": 1}, "", "Use --engine server"),
        ({"model_type": "mamba", "num_hidden_layers": 64}, "--tokens 60000", "over 200,000 ops"),
        ({"model_type": "gpt2", "n_layer": 1}, "--kv int8", "Leave --kv out"),
        ({"model_type": "gpt2", "n_layer": 1}, "--draft 1", "Leave --draft out"),
    ],
)
def test_what_only_a_server_does_is_refused(step, config, flags, words):
    with pytest.raises(sim.InputError, match=words):
        step(config, flags)


@pytest.mark.parametrize(
    ("declared", "matrix_bytes", "other_bytes"),
    [({"torch_dtype": "float32"}, 4, 4), ({"quantization_config": {"bits": 4}}, 0.5 + 2 / 128, 2)],
)
def test_the_configs_own_types_hold(step, declared, matrix_bytes, other_bytes):
    found, _ = step(EXPERTS | declared | {"tie_word_embeddings": True})
    matrices = 2 * 256 * (2 * 256 + 2 * 128 + 4 * 3 * 256 + 4)
    others = 1024 * 256 + 5 * 256
    assert found["weight_bytes"] == matrices * matrix_bytes + others * other_bytes


LLAMA = SMALL | {"model_type": "llama"}
LAYER_WEIGHTS = 256 * (2 * 256 + 2 * 128 + 3 * 256)
LLAMA_BYTES = 2 * (2 * LAYER_WEIGHTS + 2 * 1024 * 256 + 5 * 256)


@pytest.fixture
def laid_out(tmp_path):
    def run(config, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        found = sim.model(tmp_path, engine="transformers", device="a2", context=64, **flags)
        return found.step, found.products["a2"], found.results["a2"]

    return run


def test_replicas_share_the_batch(laid_out):
    whole, fit, result = laid_out(LLAMA, batch=7, dp=4)
    assert result.step_us == laid_out(LLAMA, batch=2)[2].step_us
    sequence_bytes = 2 * 64 * TOKEN_BYTES
    assert (whole.kv_cache_bytes, fit.memory.kv_cache_bytes) == (
        7 * sequence_bytes,
        2 * sequence_bytes,
    )


def test_tp_cuts_by_the_classs_plan(laid_out):
    whole, fit, result = laid_out(LLAMA | {"tie_word_embeddings": True}, batch=3, tp=2)
    matrices, norms = 2 * LAYER_WEIGHTS + 1024 * 256, 5 * 256
    assert whole.weight_bytes == 2 * (matrices + norms)
    assert fit.memory.weight_bytes == 2 * (matrices / 2 + norms)
    assert fit.memory.kv_cache_bytes == whole.kv_cache_bytes / 2
    sums, logits = share(result, "all_reduce"), share(result, "all_gather")
    assert sums.launches == 1 + 2 * 2  # After the embedding, and each o_proj and down_proj.
    assert sums.longest == f"all_reduce({3 * 256}:bf16, dies=2)"
    assert logits.longest == f"all_gather({3 * 512}:bf16, dies=2)"


def test_training_sums_and_optimises_once_for_all_micro_batches(laid_out):
    windowed = LLAMA | {"model_type": "mistral", "sliding_window": 16}
    for count in (1, 3):
        _, fit, result = laid_out(windowed, train=True, dp=2, batch=4 * count, micro_batch=2)
        assert share(result, "mm").launches == count * 3 * (2 * 7 + 1)  # Two gradients for each.
        assert share(result, "attention_backward").launches == count * 2 * 2  # In two parts.
        assert share(result, "all_reduce").launches == 2  # The first MiB, and the rest.
        assert share(result, "_foreach_sqrt").launches == 1
        memory = fit.memory
        assert (memory.gradient_bytes, memory.optimiser_bytes) == (2 * LLAMA_BYTES, 2 * LLAMA_BYTES)
        # The first bucket is summed while the layers before it are at work.
        assert fit.split.communication_us < 0.7 * share(result, "all_reduce").time_us


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (LLAMA, {"pp": 2}, "only a served step has --pp"),
        (LLAMA, {"tp": 4}, "divide the 2 KV heads.*nearest legal layout is --tp 2"),
        (LLAMA, {"tp": 2, "train": True}, "trains with --dp alone"),
        (EXPERTS, {"tp": 2}, "only a served step cuts experts"),
        (T5, {"tp": 2}, "no tp_plan"),
        (LLAMA | {"architectures": ["LlamaModel"]}, {"train": True}, "has no loss"),
    ],
)
def test_a_layout_that_a_class_lacks_is_refused(laid_out, config, flags, words):
    with pytest.raises(sim.InputError, match=words):
        laid_out(config, **flags)


def test_an_encoder_runs_only_in_the_first_step(step):
    def encodes(flags):
        return any(x.name.startswith("encoder") for x in step(T5, flags)[1].by_layer)

    assert encodes("--context 16 --tokens 16")
    assert not encodes("--context 16")


def test_narrow_experts_and_tied_embeddings(step):
    found, result = step(EXPERTS | {"tie_word_embeddings": True}, "--weights int8 --batch 8")
    matrices = 2 * 256 * (2 * 256 + 2 * 128 + 4 * 3 * 256 + 4)  # Attention, experts and router.
    others = 1024 * 256 + 5 * 256
    columns = 2 * (2 * 256 + 2 * 128 + 4 * 3 * 256 + 4)  # Each has a scale in fp32.
    assert (found["parameters"], found["weight_bytes"]) == (
        matrices + others,
        matrices + 4 * columns + 2 * others,
    )
    assert share(result, "dynamic_quant").launches == 2 * 5  # q, k and v share one.


def test_the_named_class_is_built(step):
    config = SMALL | {"model_type": "qwen3", "architectures": ["Qwen3Model"]}
    found, _ = step(config, "--context 16")
    assert (found["model"], found["kind"], found["kv_cache_bytes"]) == ("Qwen3Model", "encode", 0)


def test_the_usual_context_yields_to_a_shorter_one(step):
    towers = {"num_hidden_layers": 1}
    found, _ = step({"model_type": "clip", "text_config": towers, "vision_config": towers})
    assert found["context"] == 77


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saves_it(encoding, tmp_path):
    (path := tmp_path / "mine.json").write_text('{"model_type": "gpt2", "n_layer": 1}', encoding)
    assert model(path, "--device", "a2")["step"]["kv_cache_bytes"] == 512 * 2 * 768 * 2


def configured(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return model(folder, "--device", "a2", *flags)


TINY = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 1,
}
HUB_WATCH = """
import sys, kernels, transformers.integrations.hub_kernels as hub
from ascendsim.cli.main import main
def fetch(repository, *arguments, **keywords):
    print("FETCHED", repository)
    raise OSError
kernels.get_kernel = hub.get_kernel_hub = fetch
main()
"""


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "attn_implementation": "kernels-community/flash-attn2", **TINY},
        {"model_type": "llava", "text_config": {"model_type": "llama", "_attn_implementation": "flash_attention_2", **TINY}},
        {"model_type": "gpt_neo"},  # Its module asks for a kernel when it is imported.
    ],
)  # fmt: skip
def test_no_code_is_fetched_from_the_hub(config, tmp_path):
    pytest.importorskip("kernels")
    (tmp_path / "config.json").write_text(json.dumps(config))
    line = [sys.executable, "-c", HUB_WATCH, "model", tmp_path, "--device", "a2"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, "FETCHED" in done.stdout) == (0, False), done.stderr


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llava", "text_config": {"model_type": "llama", "num_hidden_layers": 10**6}},
        {"model_type": "bart", "encoder_layers": 10**6},
        {"model_type": "resnet", "depths": [3, 4, 10**6, 3]},
        {"model_type": "qwen2_vl", "vision_config": {"depth": 10**6}},
    ],
)
def test_a_million_layers_are_refused_wherever_they_are_counted(config, tmp_path):
    with pytest.raises(sim.InputError, match=r"is 1,000,000\. Give 1 to 1,024 layers"):
        configured(tmp_path, config)


def test_mla_caches_its_latents_and_tied_weights_count_once(tmp_path):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
    step = configured(tmp_path, config, "--context", "1024")["step"]
    assert step["kv_cache_bytes"] == 4 * 1024 * (512 + 64) * 2
    assert model("gpt2", "--device", "a2")["step"]["weight_bytes"] == 2 * 124_439_808


def test_a_release_below_the_declared_floor_gets_one_message(monkeypatch):
    declared = tomllib.loads((MODELS.parents[2] / "pyproject.toml").read_text())
    floors = [f"{name}>={oldest}" for name, oldest in extras.OLDEST.items()]
    assert [
        x.partition(",")[0] for x in declared["project"]["optional-dependencies"]["model"]
    ] == floors
    monkeypatch.setattr(extras, "version", {"torch": "2.13.0+cpu", "transformers": "5.10.0"}.get)
    with pytest.raises(sim.InputError, match=r"transformers 5\.20 or later, which is 5\.10\.0"):
        model("gpt2")
