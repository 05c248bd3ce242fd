"""`ascendsim model` as a server runs a config."""

import csv
import json
import random
from itertools import pairwise
from statistics import median

import pytest
from support import DATA
from typer.testing import CliRunner

import ascendsim as sim
from ascendsim.cli.main import app
from ascendsim.models.asked import Asked
from ascendsim.models.served.dispatch import group_sizes
from ascendsim.models.served.families import FAMILIES
from ascendsim.models.verbs import config_of, subject_of

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
MODELS = DATA / "models"
GIB = 1 << 30
SMALL = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
    "vocab_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
    "pad_token_id": 0,
}  # fmt: skip
TOKEN_BYTES = 2 * 2 * 64 * 2  # In one layer: keys and values of two heads, in bf16.
ATTENTION, MLP = 2 * 256 * (2 * 256 + 2 * 128), 2 * 3 * 256 * 512  # Of both layers.
OTHERS = 2 * 1024 * 256 + 5 * 256  # The embeddings, the head and the norms.


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return save


@pytest.fixture
def held(saved):
    """The step of a config, with no timing."""
    return lambda config, **flags: subject_of(*config_of(saved(config)), Asked(**flags)).step()


def on_a2(config, **flags):
    found = sim.model(config, device="a2", **flags)
    return found.results["a2"], found.products["a2"]


def share(result, op):
    return next(x for x in result.by_op if x.name == op)


NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "ministral": {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_served_form_has_the_parameters_of_its_class(held, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    given = {"num_hidden_layers": 6, "vocab_size": 64, "pad_token_id": 0} | NEEDED.get(kind, {})
    config = transformers.CONFIG_MAPPING[kind](**given)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with torch.device("meta"):
        builder = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
        real = sum(x.numel() for x in builder.from_config(config).parameters())
    if not (has_head or getattr(config, "tie_word_embeddings", False)):
        real += 64 * config.hidden_size
    step = held(given | {"model_type": kind})
    # Sinks and the like, a few numbers a layer, are left out.
    assert (step.engine, step.parameters) == ("server", pytest.approx(real, abs=6 * 256))


@pytest.mark.parametrize(
    ("name", "billions"),
    [("deepseek-r1", 671.0), ("kimi-k2", 1026.4), ("deepseek-v4-flash", 284.3), ("gemma-4-26b-a4b", 25.8)],
)  # fmt: skip
def test_published_sizes(name, billions):
    step = subject_of(*config_of(MODELS / name), Asked()).step()
    assert (step.engine, round(step.parameters / 1e9, 1)) == ("server", billions)


INT4 = 0.5 + 2 / 128  # With a scale in 16 bits for each 128.
WEIGHTS_4 = {"config_groups": {"0": {"weights": {"num_bits": 4, "type": "int", "group_size": 128}}}}


@pytest.mark.parametrize(
    ("declared", "name", "attention", "mlp", "others"),
    [
        ({}, "bf16", 2, 2, 2),
        ({"torch_dtype": "float32"}, "fp32", 4, 4, 4),
        ({"dtype": "float16"}, "fp16", 2, 2, 2),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}, "int4", INT4, INT4, 2),
        ({"quantization_config": {"quant_method": "awq", "w_bit": 4, "q_group_size": 64}}, "int4", 0.5 + 2 / 64, 0.5 + 2 / 64, 2),
        ({"quantization_config": {"load_in_4bit": True}}, "int4", 0.5 + 2 / 64, 0.5 + 2 / 64, 2),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8", 1 + 1 / 32, 1 + 1 / 32, 2),
        ({"quantization_config": WEIGHTS_4 | {"ignore": ["re:.*self_attn.*", "lm_head"]}}, "int4", 2, INT4, 2),
        ({"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}, "fp4", 2, 0.5 + 1 / 32, 2),
        ({"quantization_config": WEIGHTS_4 | {"ignore": ["model.layers.1.mlp"]}}, "int4", INT4, (2 + INT4) / 2, 2),
    ],
)  # fmt: skip
def test_weights_are_held_as_the_config_says(held, declared, name, attention, mlp, others):
    step = held(SMALL | declared)
    assert (step.weights, step.parameters) == (name, ATTENTION + MLP + OTHERS)
    assert step.weight_bytes == ATTENTION * attention + MLP * mlp + OTHERS * others
    assert held(SMALL | declared, weights="bf16").weight_bytes == 2 * step.parameters


def test_a_tower_may_declare_its_quantisation(held):
    text = SMALL | {"quantization_config": {"bits": 4}}
    assert held({"model_type": "llava", "text_config": text}).weights == "int4"


def test_a_70b_model_in_4_bits_fits_one_die(saved):
    config = {
        "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "quantization_config": {"quant_method": "awq", "bits": 4},
    }  # fmt: skip
    assert on_a2(saved(config))[1].fits
    assert on_a2(saved(config), weights="bf16")[1].dies == 4  # 128.5 GiB, and 2 offer 110.


def test_whole_numbers_stand_in_for_a_configs_fp8_but_not_for_the_flags(saved):
    config = saved(SMALL | {"quantization_config": {"quant_method": "fp8"}})
    found = sim.model(config, devices=["a2", "950pr"])
    assert ":int8" in share(found.results["a2"], "matmul").longest
    assert ":fp8e4m3" in share(found.results["950pr"], "scaled_mm").longest
    assert "On A2, with no floats under 16 bits, it is timed with int8 weights" in str(found)
    assert list(sim.model(config, weights="fp8", devices=["a2", "950pr"]).refused) == ["a2"]


LATENT = {"model_type": "deepseek_v3", "num_hidden_layers": 2}
HYBRID = json.loads((MODELS / "qwen3.5-9b/config.json").read_text())


@pytest.mark.parametrize(
    ("config", "flags", "sequence_bytes"),
    [
        (SMALL, {}, 2 * 300 * TOKEN_BYTES),
        (SMALL, {"kv": "int8"}, 300 * TOKEN_BYTES),
        (SMALL, {"draft": 2}, 3 * 300 * TOKEN_BYTES),  # The draft layer has a cache too.
        (SMALL | {"dtype": "float32"}, {}, 4 * 300 * TOKEN_BYTES),
        (SMALL | {"model_type": "gemma2", "sliding_window": 100}, {}, (100 + 300) * TOKEN_BYTES),
        (LATENT, {}, 2 * 300 * (512 + 64) * 2),
        (LATENT | {"model_type": "deepseek_v32"}, {}, 2 * 300 * (512 + 64 + 128) * 2),
        # 8 layers with keys, and 24 with a state in fp32 and three inputs of their conv.
        (HYBRID, {}, 8 * 300 * 2 * 4 * 256 * 2 + 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)),
    ],
)
def test_the_cache_is_what_a_server_holds(held, config, flags, sequence_bytes):
    assert held(config, batch=3, context=300, **flags).kv_cache_bytes == 3 * sequence_bytes


@pytest.mark.parametrize(("engine", "widths"), [("server", 3), ("transformers", 3)])
def test_activations_count_towards_what_fits(saved, engine, widths):
    """The gate, the up-projection and their product are held at once."""
    config = saved(SMALL | {"intermediate_size": 65536, "max_position_embeddings": 8192})
    fit = on_a2(config, batch=32, tokens=8192, engine=engine, tp=1)[1]
    wanted_bytes = 32 * 8192 * widths * 65536 * 2
    assert fit.memory.activation_bytes == pytest.approx(wanted_bytes, rel=0.01) == 96 * GIB
    assert fit.memory.weight_bytes + fit.memory.kv_cache_bytes < GIB
    assert not fit.fits


def test_what_is_held_back_counts_too():
    """A server is offered 90% of 60.97 GiB, so 15.3 of weights leave room for 39.6 of cache."""
    below, above = (on_a2(MODELS / "qwen3-8b", batch=n, context=8192)[1] for n in (35, 36))
    assert below.memory.kv_cache_bytes / GIB == 39.375
    assert above.memory.kv_cache_bytes / GIB == 40.5 / 2
    assert (below.fits, above.fits, above.dies) == (True, False, 2)


def test_a_token_reads_only_its_own_experts(saved):
    config = {"model_type": "llama4_text", "num_hidden_layers": 1, "num_local_experts": 128}
    result = on_a2(saved(config), context=8200)[0]
    assert share(result, "grouped_matmul").gm_bytes == pytest.approx(3 * 5120 * 8192 * 2, rel=0.1)
    assert "1x8x8x128" in share(result, "attention").longest  # The 8 keys of its own chunk.


def test_as_many_experts_are_read_as_random_routing_picks():
    generator = random.Random(0)
    picked = [
        len({x for _ in range(16) for x in generator.sample(range(128), 8)}) for _ in range(500)
    ]
    sizes = group_sizes(128, 8, 16, 16, 1)
    assert sum(map(bool, sizes)) == pytest.approx(sum(picked) / 500, abs=1)
    assert (sum(sizes), len(sizes)) == (16 * 8, 128)


def test_a_narrow_cache_is_read_narrow(saved):
    wide, narrow = (on_a2(saved(SMALL), batch=64, context=32768, kv=x)[0] for x in ("bf16", "int8"))
    cache_bytes = 64 * 32768 * 2 * TOKEN_BYTES
    assert wide.traffic.hbm_bytes == pytest.approx(cache_bytes, rel=0.05)
    assert narrow.traffic.hbm_bytes == pytest.approx(cache_bytes / 2, rel=0.05)


def test_layers_add_up_though_few_are_simulated(saved):
    few, more, most = (on_a2(saved(SMALL | {"num_hidden_layers": n}))[0] for n in (2, 3, 1002))
    assert share(most, "attention").launches == 1002
    assert most.time_us - few.time_us == pytest.approx(1000 * (more.time_us - few.time_us))
    assert sum(x.time_us for x in most.by_layer) == pytest.approx(most.time_us)


def test_the_host_bounds_an_eager_step_of_a_small_model(saved):
    config, host = saved(SMALL | {"num_hidden_layers": 200}), sim.device("a2").host
    (result, graph), (launched, eager) = (on_a2(config, launch=x) for x in ("graph", "eager"))
    assert (graph.bound, eager.bound) == ("device", "host")
    assert graph.step_us == pytest.approx(host.server_step_us + host.replay_us + result.time_us)
    calls = sum(x.launches for x in launched.by_op)
    busy_us = calls * host.launch_us + (calls - 200) * host.call_us + 200 * host.triton_call_us
    assert eager.step_us == pytest.approx(host.server_step_us + busy_us, abs=20)


def test_drafts_cost_a_pass_each_and_give_their_tokens(saved):
    result, fit = on_a2(saved(SMALL), batch=4, draft=3, accepted=1.5)
    assert share(result, "attention").launches == 2 + 3
    assert "4x4x4x64" in share(result, "attention").longest
    assert fit.tokens_per_s == pytest.approx(4 * 2.5e6 / fit.step_us)


@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4-flash"])
def test_sparse_attention_does_not_grow_with_the_context(name):
    short, long = (on_a2(MODELS / name, batch=8, context=n, tp=1)[0] for n in (16384, 131072))
    assert (
        share(long, "lightning_indexer").gm_bytes > 7 * share(short, "lightning_indexer").gm_bytes
    )
    assert share(long, "sparse_attention").time_us < 2 * share(short, "sparse_attention").time_us


def test_deepseek_v4_makes_its_keys_on_a_second_stream(tmp_path):
    found = sim.model(MODELS / "deepseek-v4-flash", batch=4, tp=1, weights="bf16", device="950dt")
    result, fit = found.results["950dt"], found.products["950dt"]
    assert fit.split.communication_us == 0
    assert fit.split.compute_us + fit.split.host_us == pytest.approx(fit.step_us)
    # Four short kernels of each of the 43 layers run beside others, and one is partly waited for.
    assert 43 * 3 * 2 < result.time_us - fit.split.compute_us < 43 * 4 * 10
    found.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    products = (
        x for x in events if x["name"] == "matmul" and lanes[x["tid"]] in ("kernels", "overlapped")
    )
    on_the_cube = pairwise(sorted((x["ts"], x["ts"] + x["dur"]) for x in products))
    assert all(first[1] <= second[0] + 1e-3 for first, second in on_the_cube)


@pytest.mark.parametrize(
    ("device", "codes", "quantiser", "launches"),
    [("a3", "int8", "swiglu_quant", 58), ("950dt", "fp8e4m3", "quant_mx", 61 * 2 + 3 * 2 + 58 * 3)],
)
def test_experts_get_their_tokens_quantised_by_the_dispatch(device, codes, quantiser, launches):
    """Of 61 layers, 58 have experts. Attention quantises twice, as does an MLP or a shared expert."""
    result = sim.model(MODELS / "deepseek-r1", batch=32, ep=32, device=device).results[device]
    assert share(result, "moe_dispatch").longest.startswith(f"moe_dispatch(1x7168:{codes},")
    assert share(result, quantiser).launches == launches


def test_a_decode_in_fp8_takes_about_as_long_as_in_int8():
    """Both read a byte for each weight, and fp8 a 32nd more for its scales."""
    fp8, int8 = (
        sim.model(MODELS / "qwen3-32b", batch=4, weights=x, device="950pr").products["950pr"]
        for x in ("fp8", "int8")
    )
    assert fp8.step_us == pytest.approx(int8.step_us, rel=0.12)


def test_a_long_prefill_of_a_hybrid(saved):
    """The sizes of Qwen3.5-27B. In int8 on a 950PR, a chip takes at most 20 s."""
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    sizes |= {"num_attention_heads": 24, "linear_num_value_heads": 48}
    config = saved(HYBRID | sizes | {"layer_types": HYBRID["layer_types"] * 2})
    found = sim.model(config, tokens=64000, weights="int8", device="950pr")
    assert 2 * 24e9 * 64000 / 865e12 < found.products["950pr"].step_us / 1e6 < 20


def test_served_decode_steps_are_near_the_measured_ones():
    with (DATA.parents[1] / "data/steps.csv").open() as file:
        rows = [x for x in csv.DictReader(file) if (x["dies"], x["phase"]) == ("1", "decode")]
    errors = []
    for row in (x for x in rows if not x["engine"].startswith("transformers")):
        sizes = {name: int(row[name]) for name in ("batch", "context")}
        found = sim.model(
            MODELS / row["model"].lower(), launch=row["mode"], device=row["device"], tp=1, **sizes
        )
        errors.append(abs(found.products[row["device"]].step_us / 1e3 / float(row["step_ms"]) - 1))
    assert len(errors) == 9
    assert median(errors) < 0.08
    assert max(errors) < 0.3


@pytest.mark.parametrize("seed", range(12))
def test_no_config_beats_the_chips_peaks(saved, seed):
    pick = random.Random(seed).choice
    hidden, width, heads, layers = pick([1024, 5120]), pick([2048, 12288]), pick([8, 32]), 24
    kind, kv_heads = pick(["llama", "qwen3", "qwen3_moe", "gemma3_text"]), pick([1, 8])
    batch, tokens, context = pick([1, 7, 300]), pick([1, 1, 333, 4096]), pick([4096, 50_000])
    name = pick(["a2", "910B4", "950pr", "950dt"])
    weights = pick(["bf16", "int8", "int4", *["fp8", "fp4"] * name.startswith("950")])
    config = {
        "model_type": kind, "hidden_size": hidden, "num_hidden_layers": layers, "head_dim": 128,
        "intermediate_size": width, "moe_intermediate_size": width // 8, "vocab_size": 1024,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "sliding_window": 1 << 20,
    }  # fmt: skip
    kv = pick(["bf16", "int8"])
    flags = {"batch": batch, "tokens": tokens, "context": context, "weights": weights, "kv": kv}
    found, device = sim.model(saved(config), device=name, tp=1, **flags), sim.device(name)
    matrices = layers * hidden * (2 * 128 * (heads + kv_heads) + 3 * width)  # That a token meets.
    pairs = tokens * (context - tokens / 2) * heads * layers
    rates = device.cube.macs_per_cycle
    rate = rates[{"fp8": "fp8e4m3", "fp4": "fp4_e2m1", "int4": "bf16"}.get(weights, weights)]
    cycles = batch * (tokens * matrices / rate + pairs * 2 * 128 / rates["bf16"])
    read_bytes = matrices * int(weights.lstrip("bfpint")) / 8
    read_bytes += batch * (context - tokens) * layers * 2 * kv_heads * 128 * (1 + (kv == "bf16"))
    time_us = found.results[name].time_us
    assert time_us > cycles / device.cube_cores / device.clock_mhz
    assert time_us > read_bytes / device.bandwidth.hbm_peak_gb_s / 1e3


def test_an_architecture_with_no_served_form_is_traced():
    found = sim.model(MODELS / "gpt2", device="a2")
    assert (found.step.engine, found.step.launch) == ("transformers", "graph")
    assert "GPT2LMHeadModel has no served form" in str(found)


def test_the_report_the_page_and_the_trace(saved, tmp_path):
    config = saved(SMALL | {"architectures": ["<script>XForCausalLM"]})
    page, trace = tmp_path / "page.html", tmp_path / "trace.json"
    line = ["model", str(config), "--device", "a2,950dt", "--launch", "eager", "--json"]
    run = CliRunner().invoke(app, [*line, "--report", str(page), "--trace", str(trace)])
    report = json.loads(run.stdout)
    assert sim.load_report(report).to_dict() == report
    assert all(x in page.read_text("utf-8") for x in ("Time by block", "Memory by part"))
    assert "<script>X" not in page.read_text("utf-8")
    events = [x for x in json.loads(trace.read_text())["traceEvents"] if x["pid"] == 1]
    lanes = {x["args"]["name"]: x["tid"] for x in events if x["name"] == "thread_name"}
    host, kernels = (
        [x for x in events if x["ph"] == "X" and x["tid"] == lanes[lane]]
        for lane in ("host", "kernels")
    )
    assert {"blocks", "CUBE", "MTE2"} < lanes.keys()
    assert all(x["ts"] + x["dur"] <= y["ts"] + 1e-3 for x, y in zip(host[1:], kernels, strict=True))
    assert sum(x["dur"] for x in kernels) == pytest.approx(
        report["results"]["a2"]["time_us"], abs=0.1
    )
    end_us = kernels[-1]["ts"] + kernels[-1]["dur"]
    assert end_us == pytest.approx(report["products"]["a2"]["step_us"], abs=0.01)


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ({}, {"engine": "sever"}, "Did you mean 'server'"),
        ({}, {"accepted": 1}, "from 0 to --draft"),
        ({}, {"draft": 2, "accepted": float("nan")}, "from 0 to --draft"),
        ({}, {"draft": 2, "tokens": 64}, "drafts belong to a decode"),
        ({}, {"draft": 3, "context": 2}, "Make it 4 or more"),
        ({}, {"batch": 0}, "--batch must be a whole number"),
        ({"num_key_value_heads": 3}, {}, "4 heads cannot share 3"),
        ({"intermediate_size": 0}, {}, "intermediate_size is 0"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, {}, "cannot pick 9 of 8"),
        ({"quantization_config": {"bits": 3}}, {}, "have 3 bits.*Give --weights"),
        ({"quantization_config": {"quant_method": "vptq"}}, {}, "does not say its bits"),
        ({"quantization_config": {"bits": 4, "ignore": ["re:(.*)*x"]}}, {}, "repeats too much"),
        ({"dtype": "float32"}, {"kv": "int8"}, "needs a model in 16 bits"),
    ],
)
def test_bad_input_gets_one_message(saved, config, flags, words):
    with pytest.raises(sim.InputError, match=words):
        sim.model(saved(SMALL | config), device="a2", **flags)
